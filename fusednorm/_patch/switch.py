"""Switches a module to the kernels, by giving it a subclass of its own class with the same name.

The instance is not changed, so hooks, copies, `DataParallel` replicas and wrappers around
`forward` all keep working, and modules that compute the same thing share their compiled code.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling

from .. import _extension, _route
from .._pipeline import Operands, Spec
from .formula import Formula, evaluate
from .probe import Call, Findings, probe
from .subject import MISSING, Subject, named_arguments, subclass

ORIGINAL = "_fusednorm_original"  # In a patched class's own namespace: the class it stands for.
_classes: dict[tuple, type[nn.Module]] = {}


def original_class(cls: type) -> Any:
    """`cls` without the patch, which may lie under a class that FSDP or a parametrization added."""
    if ORIGINAL in vars(cls):
        return vars(cls)[ORIGINAL]
    if not hasattr(cls, ORIGINAL):
        return cls
    return type(cls)(cls.__name__, tuple(map(original_class, cls.__bases__)), dict(vars(cls)))


def is_patched(module: nn.Module) -> bool:
    return hasattr(type(module), ORIGINAL)


def is_class_forward(value: Any, module: nn.Module) -> bool:
    """Whether `value` is `module.forward` as its class defines it, patched or not."""
    if not isinstance(value, MethodType) or value.__self__ is not module:
        return False
    original = getattr(type(module), ORIGINAL, type(module))
    return getattr(value.__func__, ORIGINAL, value.__func__) is original.forward


def switch_on(module: nn.Module) -> Findings:
    """Patches the module if the probe confirms a formula, and otherwise leaves it unpatched."""
    original = original_class(type(module))
    findings = probe(Subject.of(module, original))
    _set_class(module, patched_class(original, findings) if findings.formulas else original)
    return findings


def switch_off(module: nn.Module) -> None:
    _set_class(module, original_class(type(module)))


def _set_class(module: nn.Module, cls: type[nn.Module]) -> None:
    if type(module) is cls:
        return
    # accelerate's hooks call a bound `forward` that they keep in the instance.
    kept = [name for name, value in vars(module).items() if is_class_forward(value, module)]
    object.__setattr__(module, "__class__", cls)
    vars(module).update(dict.fromkeys(kept, MethodType(cls.forward, module)))


def patched_class(original: type[nn.Module], findings: Findings) -> type[nn.Module]:
    key = (original, original.forward, *findings.formulas.items(), repr(findings[1:]))
    if key in _classes:
        return _classes[key]

    def __reduce_ex__(self: nn.Module, protocol: Any) -> Any:
        from . import _unpickle

        return _unpickle, (original_class(type(self)),), self.__getstate__()

    def __setstate__(self: nn.Module, state: Any) -> None:
        original.__setstate__(self, state)
        switch_on(self)

    def __prepare_scriptable__(self: nn.Module) -> nn.Module:
        switch_off(self)  # TorchScript cannot compile our forward.
        return getattr(self, "__prepare_scriptable__", lambda: self)()

    members = {
        ORIGINAL: original,
        "__reduce_ex__": __reduce_ex__,
        "__setstate__": __setstate__,
        "__prepare_scriptable__": __prepare_scriptable__,
        "forward": _fused_forward(original, findings),
    }
    _classes[key] = subclass(original, members)
    return _classes[key]


def _fused_forward(original: type[nn.Module], findings: Findings) -> Callable:
    """A `forward` that runs confirmed calls on the kernels, and all others on the original."""
    probed = original.forward
    arguments = named_arguments(probed)[:2]
    names = [argument.name for argument in arguments]
    gate_may_be_none = len(arguments) == 2 and arguments[1].default is None
    weight_name, bias_name = findings.roles
    settings, absent = findings.settings, findings.absent
    routes = {tuple(call): _route_for(call, found) for call, found in findings.formulas.items()}

    def fused(module: nn.Module, x: Any, gate: Any) -> Tensor | None:
        """The hot path: every line costs host time on every call."""
        if not isinstance(x, Tensor) or x.is_nested or original.forward is not probed:
            return None
        for name, value in settings:
            if getattr(module, name, MISSING) != value:
                return None
        parameters = module._parameters  # Module.__getattr__ is slow.
        for name in absent:
            if parameters.get(name) is not None:
                return None
        weight = bias = None
        if weight_name:
            weight = parameters.get(weight_name)
            if weight is None:  # Replicas and parametrizations keep it elsewhere.
                weight = getattr(module, weight_name)
        if bias_name:
            bias = parameters.get(bias_name)
            if bias is None:
                bias = getattr(module, bias_name)

        sizes = x.shape
        route = routes.get((
            len(sizes),
            _autocast(x) if _is_any_autocast_enabled() else None,
            x.dtype,
            None if weight is None else weight.dtype,
            None if bias is None else bias.dtype,
            None if gate is None else gate.dtype,
        ))  # fmt: skip
        if route is None:
            return None
        formula, dim, width, plain = route
        if width and sizes[dim] != width:
            return None
        if plain and (extension := _extension.loaded):
            eps, centre, offset, rounding, out_dtype, any_strides = plain
            if any_strides or x.is_contiguous():
                out = extension.plain(
                    x, sizes[-1], weight, bias, eps, centre, offset, rounding, out_dtype, False
                )
                if out is not None:
                    return out

        if len(formula.shape) > 1 and sizes[-len(formula.shape) :] != formula.shape:
            return None
        if gate is not None and (gate.shape != sizes or gate.device != x.device):
            return None
        return evaluate(_pipeline, formula, x, weight, bias, gate)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Inductor fuses the formula into its neighbours, such as a bias add or a rotation. In every
        # model measured, that was worth more than our faster kernels behind an opaque operator.
        if is_compiling():
            return original.forward(self, *args, **kwargs)
        out = None
        # Other libraries' hooks may keep this method after `unpatch`.
        if hasattr(self, ORIGINAL):
            if len(args) == 1 and not kwargs:
                out = fused(self, args[0], None)
            elif inputs := _bind(names, gate_may_be_none, args, kwargs):
                out = fused(self, *inputs)
        return original.forward(self, *args, **kwargs) if out is None else out

    # Dynamo limits the compilations of each code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    functools.update_wrapper(forward, probed, updated=())
    setattr(forward, ORIGINAL, probed)
    return forward


def _route_for(call: Call, formula: Formula) -> tuple:
    """(formula, dim, width or 0, the options of the extension's fast path if that serves)."""
    spec, plain = formula.spec, None
    rounding = {None: "once", call.x: "stepwise"}.get(spec.step_dtype)
    is_reshaped = len(formula.shape) > 1 or formula.group_size
    if rounding and spec.dim == -1 and not is_reshaped and not call.gate:
        any_strides = formula.layout != "input"
        plain = (spec.eps, spec.centre, spec.weight_offset, rounding, spec.out_dtype, any_strides)
    return formula, spec.dim, formula.shape[-1] if formula.shape else 0, plain


def _bind(names: list[str], gate_may_be_none: bool, args: tuple, kwargs: dict) -> tuple | None:
    """(x, gate), or None for a call with any other argument."""
    count = len(args) + len(kwargs)
    keywords = names[len(args) : count]
    if not 0 < count <= len(names) or any(name not in kwargs for name in keywords):
        return None
    x, *rest = [*args, *[kwargs[name] for name in keywords]]
    if not rest or (rest[0] is None and gate_may_be_none):
        return x, None
    return (x, rest[0]) if isinstance(rest[0], Tensor) else None


def _autocast(x: Tensor) -> str:
    """As `Call.autocast`. Autocast for another device than x's was never probed."""
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return device_type if device_type and torch.is_autocast_enabled(device_type) else "other"


def _pipeline(operands: Operands, spec: Spec) -> Tensor:
    return _route.run(operands, spec, False)[0]
