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
from .snapshot import Shapes, Snapshot

_FINDINGS = "_fusednorm_findings"  # A patched class has its `Findings` under this name.
FUSED_ENTRY = "_fusednorm_entry"  # A block that `fuse` has switched on has this attribute.
# An offloading hook is never one of these, so the search for stored methods does not enter them.
_NOT_HOOKS = nn.Module | Tensor | type | ModuleType | FunctionType | functools.partial


def findings_of(module: nn.Module) -> Findings | None:
    """Returns the findings that the module was patched with, or None if it is not patched."""
    return getattr(type(module), _FINDINGS, None)


def own_class(cls: Any) -> Any:
    """Returns the user's class under our subclass, and under FSDP2's or parametrize's wrappers."""
    if tools.is_wrapper(cls):
        return own_class(cls.__bases__[-1])
    return vars(cls).get(ORIGINAL, cls)


def switch_on(
    module: nn.Module,
    *,
    unsharded: Shapes,
    failures: dict[Snapshot, Findings],
    keep_channels_last: bool,
) -> Findings:
    """Patches the module if the probe confirms a formula, and otherwise leaves it as it is.

    `unsharded` has the true shapes of any parameters that FSDP1 has flattened. `failures` remembers
    the probes that found nothing, so that the caller's equal modules are not probed again.
    """
    original = own_class(type(module))
    snapshot = Snapshot.of(module, original, unsharded)
    # Earlier successes need no cache. Their patched classes live as long as any instance does, and
    # their guards say which other modules they serve.
    for cls in type.__subclasses__(original):
        findings = vars(cls).get(_FINDINGS)
        if findings and _serve(findings, module, snapshot, keep_channels_last):
            _set_class(module, cls)
            return findings
    findings = failures.get(snapshot) or probe(snapshot)
    if not findings.formulas:
        failures[snapshot] = findings
        return findings
    cls = patched_class(original, findings._replace(keep_channels_last=keep_channels_last))
    _set_class(module, cls)
    return findings


def _serve(findings: Findings, module: nn.Module, snapshot: Snapshot, channels_last: bool) -> bool:
    """Whether the findings for some module of this class are true of this module too."""
    shapes: dict[Any, tuple[int, ...]] = snapshot.shapes
    return (
        findings.weight_shape == shapes.get(findings.roles.weight)
        and findings.bias_shape == shapes.get(findings.roles.bias)
        and findings.keep_channels_last == channels_last
        and findings.guards_hold(module)
    )


def switch_off(module: nn.Module) -> None:
    """Undoes both `fuse` and `patch` for this one module."""
    if (entry := vars(module).get(FUSED_ENTRY)) is not None:
        entry.remove_from(module)
    _set_class(module, own_class(type(module)))
    # The user may have derived a class from a patched one. We cannot replace that class by a copy,
    # because its `super()` calls refer to it, so we change its bases in place.
    for cls in type(module).__mro__:
        if any(ORIGINAL in vars(base) for base in cls.__bases__):
            cls.__bases__ = tuple(vars(base).get(ORIGINAL, base) for base in cls.__bases__)


def _set_class(module: nn.Module, inner: type) -> None:
    """Makes `inner` the module's class, beneath any wrapper classes that it has."""
    cls = _rewrapped(type(module), inner)
    if cls is type(module):
        return
    stored = stored_forwards(module)
    object.__setattr__(module, "__class__", cls)
    for attributes, name in stored:  # Hooks would otherwise go on calling the old class's method.
        attributes[name] = MethodType(cls.forward, module)


def _rewrapped(cls: Any, inner: type) -> Any:
    """Returns `cls` with `inner` in place of the class inside its wrappers.

    FSDP2 and parametrize expect their own class on top, so ours must go beneath. They may share
    that class with other modules, so it is copied and not changed.
    """
    if not tools.is_wrapper(cls):
        return inner
    bases = (*cls.__bases__[:-1], _rewrapped(cls.__bases__[-1], inner))
    return cls if bases == cls.__bases__ else tools.subclass(cls, dict(vars(cls)), bases)


def stored_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Finds where the class's `forward` is stored as a bound method, as offloading hooks store it.

    Each place is a `__dict__` and a key. It searches the module, and objects up to two attributes
    away from it.
    """
    forward = own_class(type(module)).forward
    return _search(module, 2, module, forward)


def _search(
    holder: Any, depth: int, module: nn.Module, forward: Any
) -> list[tuple[dict[str, Any], str]]:
    """A closure that called itself would be a cycle, which would keep a deleted module's memory."""
    if isinstance(holder, list):
        return [place for item in holder for place in _search(item, depth, module, forward)]
    attributes, places = getattr(holder, "__dict__", {}), []
    for name, value in attributes.items():
        if isinstance(value, MethodType):
            function = getattr(value.__func__, ORIGINAL, value.__func__)
            # `functools.wraps` sets `__wrapped__` for introspection, and nothing calls that.
            if value.__self__ is module and function is forward and name != "__wrapped__":
                places.append((attributes, name))
        elif depth and not isinstance(value, _NOT_HOOKS):
            places += _search(value, depth - 1, module, forward)
    return places


def patched_class(original: type[nn.Module], findings: Findings) -> type[nn.Module]:
    """Makes the subclass. A pickle or copy of an instance has `original`, and is patched anew."""

    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        from . import _unpickle  # The package imports this file, so this cannot be at the top.

        return _unpickle, (own_class(type(self)), findings.keep_channels_last), self.__getstate__()

    def __setstate__(self: nn.Module, state: Any) -> None:
        original.__setstate__(self, state)
        fresh = switch_on(
            self, unsharded={}, failures={}, keep_channels_last=findings.keep_channels_last
        )
        if not fresh.formulas:
            _set_class(self, own_class(type(self)))

    def __prepare_scriptable__(self: nn.Module) -> nn.Module:
        switch_off(self)  # TorchScript cannot compile our forward.
        prepare_original = getattr(self, "__prepare_scriptable__", None)
        return self if prepare_original is None else prepare_original()

    forward = fused_forward(original, findings)
    # Dynamo limits the compilations of each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, original.forward, updated=())
    setattr(forward, ORIGINAL, original.forward)
    members = {
        ORIGINAL: original,
        _FINDINGS: findings,
        "forward": forward,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__prepare_scriptable__": __prepare_scriptable__,
    }
    return tools.subclass(original, members)
