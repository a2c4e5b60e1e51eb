"""Switches a module to the kernels, by giving it a subclass of its own class with the same name.

The instance is not changed, so hooks, copies, `DataParallel` replicas and wrappers around
`forward` all keep working, and modules that compute the same thing share their compiled code.
"""

import functools
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from .._torch import tools
from .findings import Findings
from .forward import ORIGINAL, fused_forward
from .probe import probe
from .subject import Shapes, Subject

_FINDINGS = "_fusednorm_findings"
FUSED_ENTRY = "_fusednorm_entry"  # The attribute of a block that `fuse` has switched on.


def findings_of(module: nn.Module) -> Findings | None:
    return getattr(type(module), _FINDINGS, None)


def own_class(cls: Any) -> Any:
    """`cls` without the patch, and without the classes that torch's tools put around it."""
    return own_class(cls.__bases__[-1]) if tools.is_wrapper(cls) else vars(cls).get(ORIGINAL, cls)


def switch_on(
    module: nn.Module,
    unsharded: Shapes,
    failures: dict[Subject, Findings],
    keep_channels_last: bool,
) -> Findings:
    """Patches the module if the probe confirms a formula, and otherwise leaves it as it is."""
    original = own_class(type(module))
    subject = Subject.of(module, original, unsharded)
    # These live as long as their instances do, and their guards say which modules they serve.
    for cls in type.__subclasses__(original):
        findings = vars(cls).get(_FINDINGS)
        fits = findings and findings.shapes == tuple(map(subject.shapes.get, findings.roles))
        if (
            findings
            and fits
            and findings.keep_channels_last == keep_channels_last
            and findings.hold_for(module)
        ):
            break
    else:
        findings = failures.get(subject) or probe(subject)
        if not findings.formulas:
            return failures.setdefault(subject, findings)
        cls = patched_class(original, findings._replace(keep_channels_last=keep_channels_last))
    set_class(module, cls)
    return findings


def switch_off(module: nn.Module) -> None:
    if (entry := vars(module).get(FUSED_ENTRY)) is not None:
        entry.remove_from(module)
    set_class(module, own_class(type(module)))
    # A user's subclass of a patched class cannot be copied, as its `super()` calls name it.
    for cls in type(module).__mro__:
        if any(ORIGINAL in vars(base) for base in cls.__bases__):
            cls.__bases__ = tuple(vars(base).get(ORIGINAL, base) for base in cls.__bases__)


def set_class(module: nn.Module, inner: type) -> None:
    def wrapped(cls: Any) -> Any:
        """Those tools look for their own class on top, and may share it with other modules."""
        if not tools.is_wrapper(cls):
            return inner
        bases = (*cls.__bases__[:-1], wrapped(cls.__bases__[-1]))
        return cls if bases == cls.__bases__ else tools.subclass(cls, dict(vars(cls)), bases)

    if (cls := wrapped(type(module))) is not type(module):
        kept = kept_forwards(module)
        object.__setattr__(module, "__class__", cls)
        for attributes, name in kept:
            attributes[name] = MethodType(cls.forward, module)


def kept_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the module, or an offloading hook on it, keeps the `forward` of its class, bound."""
    forward = own_class(type(module)).forward

    def search(holder: Any, depth: int) -> list[tuple[dict[str, Any], str]]:
        if isinstance(holder, list):
            return [place for item in holder for place in search(item, depth)]
        attributes, places = getattr(holder, "__dict__", {}), []
        for name, value in attributes.items():
            if isinstance(value, MethodType):
                function = getattr(value.__func__, ORIGINAL, value.__func__)
                if value.__self__ is module and function is forward and name != "__wrapped__":
                    places.append((attributes, name))
            elif depth and not isinstance(value, _NO_HOOKS):
                places += search(value, depth - 1)
        return places

    return search(module, 2)


_NO_HOOKS = nn.Module | Tensor | type | ModuleType | FunctionType | functools.partial


def patched_class(original: type[nn.Module], findings: Findings) -> type[nn.Module]:
    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        from . import _unpickle

        return _unpickle, (own_class(type(self)), findings.keep_channels_last), self.__getstate__()

    def __setstate__(self: nn.Module, state: Any) -> None:
        original.__setstate__(self, state)
        if not switch_on(self, {}, {}, findings.keep_channels_last).formulas:
            set_class(self, own_class(type(self)))

    def __prepare_scriptable__(self: nn.Module) -> nn.Module:
        switch_off(self)  # TorchScript cannot compile our forward.
        return getattr(self, "__prepare_scriptable__", lambda: self)()

    forward = fused_forward(original, findings)
    # Dynamo limits the compilations of each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, original.forward, updated=())
    setattr(forward, ORIGINAL, original.forward)
    methods = (__reduce_ex__, __setstate__, __prepare_scriptable__)
    members = {ORIGINAL: original, _FINDINGS: findings, "forward": forward}
    return tools.subclass(original, members | {method.__name__: method for method in methods})
