"""Finds a model's blocks, and gives each a subclass of its own class, as `patch` does a norm."""

from collections import Counter
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .._patch import switch
from .._patch.forward import ORIGINAL
from .._torch import tools
from .capture import MISSED, Kind
from .report import FuseReport

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """The outermost modules with norms that are listed or repeated, and are no list of blocks.

    Traced whole, some libraries take slower paths, and equal blocks would not share a graph.
    """
    classes = Counter(switch.own_class(type(module)) for module in modules.values())
    norms: Counter[str] = Counter()
    for name, module in modules.items():
        if switch.findings_of(module) or "norm" in type(module).__name__.lower():
            norms.update(_parents(name) if not _is_block(module) else ())
    blocks = [name for name, module in modules.items() if _is_block(module)]
    holders = [name for name in blocks if name and norms[name]]
    listed = {name for name in holders if isinstance(modules[_parents(name)[-1]], _LISTS)}
    stages = {parent for name in listed if norms[name] > 1 for parent in _parents(name)}
    repeated = {name for name in holders if classes[switch.own_class(type(modules[name]))] > 1}
    names = [name for name in holders if name in (listed | repeated) - stages] or blocks
    return {name: modules[name] for name in names if set(_parents(name)).isdisjoint(names)}


def _parents(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts))]


def _is_block(module: nn.Module) -> bool:
    cls = type(module)
    is_leaf = not module._modules.keys() - {"parametrizations"}
    is_norm = switch.findings_of(module) or (is_leaf and "norm" in cls.__name__.lower())
    reducers = switch.own_class(cls).__reduce_ex__, cls.__reduce__
    pickles = reducers == (object.__reduce_ex__, object.__reduce__)
    return cls.forward is not nn.Module.forward and pickles and not is_norm


class Fusion:
    """One call of `fuse`. A copy of the model has a fresh one, and captures again."""

    def __init__(self, inductor: bool, keep_channels_last: bool) -> None:
        self.inductor, self.keep_channels_last = bool(inductor), bool(keep_channels_last)
        self.report = FuseReport()
        self._classes: dict[tuple[type, str], type] = {}

    def __reduce__(self) -> Any:
        from . import _fresh_fusion

        return _fresh_fusion, (self.inductor, self.keep_channels_last)

    def switch_on(self, block: nn.Module, name: str) -> None:
        shapes = [(n, *tools.parameter_shapes(m).values()) for n, m in block.named_modules()]
        original = switch.own_class(type(block))
        switch.set_class(block, self.fused_class(original, name, repr(shapes)))

    def fused_class(self, original: Any, name: str, signature: str) -> type:
        if (original, signature) in self._classes:
            return self._classes[original, signature]
        kind = Kind(original, name, self)

        def forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
            # Other libraries' hooks may keep this method after `unpatch`.
            is_on = not is_dynamo_compiling() and hasattr(type(block), ORIGINAL)
            out = kind.run(block, args, kwargs) if is_on else MISSED
            return original.forward(block, *args, **kwargs) if out is MISSED else out

        def __reduce_ex__(block: nn.Module, protocol: Any) -> Any:
            from . import _unpickle

            return _unpickle, (original, self, name, signature), block.__getstate__()

        cls = switch.switched_class(original, forward, {"__reduce_ex__": __reduce_ex__})
        return self._classes.setdefault((original, signature), cls)
