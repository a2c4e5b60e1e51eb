"""The `forward` of a patched class: confirmed calls on the kernels, all others on the original."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._build import extension as build
from .._op import route
from .._op.subclasses import has_overriding_mode, is_distributed, is_ordinary
from .._torch.private import (
    is_any_autocast_enabled,
    is_function_mode_enabled,
    is_fx_tracing,
    is_jit_tracing,
)
from . import marks
from .findings import Findings, Kind
from .formula import Formula, evaluate
from .subject import named_arguments

ORIGINAL = "_fusednorm_original"  # On a patched class and on its forward: what each stands for.


def fused_forward(original: type[nn.Module], findings: Findings) -> Callable:
    arguments = named_arguments(original.forward)[:2]
    names = [None if a.kind is a.POSITIONAL_ONLY else a.name for a in arguments]
    second_may_be_none = len(arguments) == 2 and arguments[1].default is None
    weight_name, bias_name = findings.roles
    guards_hold, key = findings.hold_for, marks.key_of(findings)
    are_vectors = all(shape is None or len(shape) == 1 for shape in findings.shapes)
    routes = {tuple(c): _route_for(c, found, are_vectors) for c, found in findings.formulas.items()}

    def fused(module: nn.Module, x: Any, second: Any) -> Any:
        """The hot path: every line costs host time on every call."""
        if not isinstance(x, Tensor) or x.is_nested or not guards_hold(module):
            return None
        parameters = module._parameters  # Module.__getattr__ is slow.
        weight: Any = None
        bias: Any = None
        if weight_name:
            weight = parameters.get(weight_name)
            # Replicas, pruning and parametrizations keep it elsewhere.
            if weight is None or weight_name in module.__dict__:
                weight = getattr(module, weight_name, None)
        if bias_name:
            bias = parameters.get(bias_name)
            if bias is None or bias_name in module.__dict__:
                bias = getattr(module, bias_name, None)

        sizes = x.shape
        found = routes.get((
            len(sizes),
            _autocast(x) if is_any_autocast_enabled() else None,
            x.dtype,
            getattr(weight, "dtype", weight),
            getattr(bias, "dtype", bias),
            None if second is None else second.dtype,
        ))  # fmt: skip
        if found is None:
            return None
        formula, dim, width, plain = found
        if width and sizes[dim] != width:
            return None
        if plain and (extension := build.loaded):
            eps, centre, offset, rounding, out_dtype, any_strides = plain
            if any_strides or x.is_contiguous():
                out = extension.plain(
                    x, sizes[-1], weight, bias, eps, centre, offset, rounding, out_dtype, False
                )
                if out is not None:
                    return out

        if is_compiling():  # The extension has declined this.
            return None
        shape = formula.shape or (sizes[dim],)
        if len(shape) > 1 and sizes[-len(shape) :] != shape:
            return None
        is_usable = is_distributed if is_distributed(x) else is_ordinary
        for t, probed in zip(
            (x, second, weight, bias), (sizes, sizes, *findings.shapes), strict=True
        ):
            if t is not None and not (is_usable(t) and t.shape == probed and t.device == x.device):
                return None
        if route.exceeded_limit(x, shape):
            return None
        return evaluate(route.run, formula, x, weight, bias, second, findings.keep_channels_last)

    def marked(module: nn.Module, out: Any, args: tuple, kwargs: dict) -> Any:
        inputs = _bind(names, second_may_be_none, args, kwargs)
        if inputs is None or not isinstance(inputs[0], Tensor):
            return out
        weight, bias = (
            getattr(module, name) if name else None for name in (weight_name, bias_name)
        )
        autocast = _autocast(inputs[0]) if is_any_autocast_enabled() else None
        return marks.mark(out, key, autocast, inputs[0], weight, bias, inputs[1])

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Inductor fuses the formula into its neighbours, such as a bias add or a rotation. In every
        # model measured, that was worth more than our faster kernels behind an opaque operator.
        if is_dynamo_compiling() or is_fx_tracing() or is_jit_tracing():
            out = original.forward(self, *args, **kwargs)
            return marked(self, out, args, kwargs) if marks.are_wanted() else out
        out = None
        is_watched = is_function_mode_enabled() and has_overriding_mode()
        # Other libraries' hooks may keep this method after `unpatch`.
        if not is_watched and hasattr(type(self), ORIGINAL):
            if len(args) == 1 and not kwargs:
                out = fused(self, args[0], None)
            elif inputs := _bind(names, second_may_be_none, args, kwargs):
                out = fused(self, *inputs)
        return original.forward(self, *args, **kwargs) if out is None else out

    return forward


def _route_for(call: Kind, formula: Formula, are_vectors: bool) -> tuple:
    """(formula, dim, width or 0, the options of the extension's fast path if that serves)."""
    spec, plain = formula.spec, None
    rounding = {None: "once", call.x: "stepwise"}.get(spec.step_dtype)
    is_reshaped = len(formula.shape) > 1 or formula.group_size or spec.groups
    if rounding and are_vectors and spec.dim == -1 and not (is_reshaped or call.second or spec.l2):
        any_strides = formula.layout != "input" and not formula.reorders
        plain = (spec.eps, spec.centre, spec.weight_offset, rounding, spec.out_dtype, any_strides)
    return formula, spec.dim, formula.shape[-1] if formula.shape else 0, plain


def _bind(names: list[Any], second_may_be_none: bool, args: tuple, kwargs: dict) -> tuple | None:
    """(x, second), or None for a call with any other argument."""
    count = len(args) + len(kwargs)
    keywords = names[len(args) : count]
    if not 0 < count <= len(names) or any(name not in kwargs for name in keywords):
        return None
    x, *rest = [*args, *[kwargs[name] for name in keywords]]
    if not rest or (rest[0] is None and second_may_be_none):
        return x, None
    return (x, rest[0]) if isinstance(rest[0], Tensor) else None


def _autocast(x: Tensor) -> str:
    """As `Kind.autocast`. Autocast for another device than x's was never probed."""
    device_type = "cuda" if x.is_cuda else "cpu" if x.is_cpu else None
    return device_type if device_type and torch.is_autocast_enabled(device_type) else "other"
