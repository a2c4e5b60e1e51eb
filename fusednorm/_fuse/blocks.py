"""Finds the modules whose calls `fuse` records."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn

from .._patch import switch
from .._torch import tools

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find(modules: dict[str, nn.Module]) -> Iterator[tuple[str, nn.Module, bool]]:
    """Yields the name of each block, the block, and whether it is an *outer* one.

    Blocks are the outermost modules with norms that are listed or repeated, and are no list of
    blocks themselves. Checkpointing, sharding and offloading work on the same modules. A norm that
    lies in none of them makes the module that holds it an outer block.
    """
    classes = Counter(switch.own_class(type(module)) for module in modules.values())
    norm_names = [name for name, module in modules.items() if is_norm(module)]
    norms = Counter(parent for name in norm_names for parent in _parents(name))
    callable_names = [name for name, module in modules.items() if _can_be_block(module)]
    holders = [name for name in callable_names if name and norms[name]]
    listed = {name for name in holders if isinstance(modules[_parents(name)[-1]], _LISTS)}
    stages = {parent for name in listed if norms[name] > 1 for parent in _parents(name)}
    repeated = {name for name in holders if classes[switch.own_class(type(modules[name]))] > 1}
    names = [name for name in holders if name in (listed | repeated) - stages] or callable_names
    chosen = set(names)
    inner = {name for name in names if chosen.isdisjoint(_parents(name))}

    outer = set()
    for name in norm_names:
        if inner.isdisjoint(_parents(name)):
            outer.update([each for each in _parents(name) if _can_be_block(modules[each])][-1:])
    for name, module in modules.items():
        if name in inner or name in outer:
            yield name, module, name in outer


def signature_of(block: nn.Module) -> str:
    """Describes the block's parameters. Blocks of one class and signature are of one kind."""
    return repr([(n, *tools.parameter_shapes(m).values()) for n, m in block.named_modules()])


def is_norm(module: nn.Module) -> bool:
    is_leaf = not module._modules.keys() - {"parametrizations"}
    return bool(switch.findings_of(module)) or (is_leaf and "norm" in type(module).__name__.lower())


def has_compiled_part(module: nn.Module) -> bool:
    """Whether a child, or an item of a child list, is compiled. An `Entry` does not count."""
    for child in module._modules.values():
        if child is not None and (child._compiled_call_impl or "_orig_mod" in child._modules):
            return True
        if isinstance(child, _LISTS) and has_compiled_part(child):
            return True
    return False


def _parents(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:count]) for count in range(len(parts))]


def _can_be_block(module: nn.Module) -> bool:
    cls = type(module)
    reducers = switch.own_class(cls).__reduce_ex__, cls.__reduce__
    pickles = reducers == (object.__reduce_ex__, object.__reduce__)
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return cls.forward is not nn.Module.forward and pickles and not is_norm(module)
