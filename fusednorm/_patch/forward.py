"""The `forward` of a patched class: confirmed calls on the kernels, all others on the original."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._build import extension as build
from .._op import route
from .._op.deferral import current_tape
from .._op.subclasses import has_overriding_mode, is_distributed, is_ordinary
from .._torch.private import (
    is_any_autocast_enabled,
    is_function_mode_enabled,
    is_fx_tracing,
    is_jit_tracing,
)
from . import recomputation
from .findings import Findings, Kind
from .formula import Formula, Pipeline, evaluate
from .lookups import TORCH_NORMS
from .subject import named_arguments

ORIGINAL = "_fusednorm_original"  # On a patched class and on its forward: what each stands for.


class PatchedNorm:
    """The formula that was confirmed for one kind of call, ready to run."""

    def __init__(self, original: Any, findings: Findings, kind: Kind) -> None:
        self.formula: Formula = findings.formulas[kind]
        self.is_torchs = original.forward.__module__ in TORCH_NORMS
        self._findings = findings
        formula, spec = self.formula, self.formula.spec
        self._width = formula.shape[-1] if formula.shape else None
        self._plain: tuple | None = None  # The options of the extension's fast path, if it serves.
        self._takes_any_strides = formula.layout != "input" and not formula.reorders
        rounding = {None: "once", kind.x: "stepwise"}.get(spec.step_dtype)
        are_vectors = all(shape is None or len(shape) == 1 for shape in findings.shapes)
        is_reshaped = len(formula.shape) > 1 or formula.group_size or spec.groups
        is_plain = are_vectors and spec.dim == -1 and not (is_reshaped or kind.second or spec.l2)
        if rounding and is_plain:
            self._plain = (spec.eps, spec.centre, spec.weight_offset, rounding, spec.out_dtype)

    def __call__(self, x: Tensor, weight: Any, bias: Any, second: Any = None) -> Any:
        """The hot path. It returns None if the original `forward` must run."""
        extension = build.loaded
        if self._plain and extension and (self._takes_any_strides or x.is_contiguous()):
            out = extension.plain(x, self._width or x.shape[-1], weight, bias, *self._plain, False)
            if out is not None:
                return out
        if is_compiling():  # The extension has declined this.
            return None
        is_usable = is_distributed if is_distributed(x) else is_ordinary
        if not all(t is None or is_usable(t) for t in (x, weight, bias, second)):
            return None
        return self.evaluate(route.run, x, weight, bias, second)

    def evaluate(self, pipeline: Pipeline, x: Tensor, weight: Any, bias: Any, second: Any) -> Any:
        """None if the tensors' sizes or devices are not those that were probed."""
        formula, sizes = self.formula, x.shape
        shape = formula.shape or (sizes[formula.spec.dim],)
        if sizes[: formula.spec.dim + 1 or None][-len(shape) :] != shape:
            return None
        probed = (sizes, *self._findings.shapes)
        for tensor, expected in zip((second, weight, bias), probed, strict=True):
            if tensor is not None and (tensor.shape != expected or tensor.device != x.device):
                return None
        if route.exceeded_limit(x, shape):
            return None
        keeps = self._findings.keep_channels_last
        return evaluate(pipeline, formula, x, weight, bias, second, keeps)


def fused_forward(original: type[nn.Module], findings: Findings) -> Callable:
    arguments = named_arguments(original.forward)[:2]
    names = [None if a.kind is a.POSITIONAL_ONLY else a.name for a in arguments]
    second_may_be_none = len(arguments) == 2 and arguments[1].default is None
    weight_name, bias_name = findings.roles
    guards_hold = findings.hold_for
    norms = {tuple(kind): PatchedNorm(original, findings, kind) for kind in findings.formulas}

    def fused(module: nn.Module, x: Any, second: Any, tape: Any = None) -> Any:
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

        norm = norms.get((
            x.dim(),
            _autocast(x) if is_any_autocast_enabled() else None,
            x.dtype,
            getattr(weight, "dtype", weight),
            getattr(bias, "dtype", bias),
            None if second is None else second.dtype,
        ))  # fmt: skip
        if norm is None:
            return None
        if tape is None:
            return norm(x, weight, bias, second)
        return tape.call_patched(module, norm, (x, weight, bias, second))

    def under_a_mode(module: nn.Module, x: Any, second: Any) -> Any:
        if tape := current_tape():
            return tape.unrecorded(fused, module, x, second, tape)
        if has_overriding_mode():
            recomputation.note_original_call(module)
            return None
        return None if recomputation.repeats_original_call(module) else fused(module, x, second)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Inductor fuses the formula into its neighbours, such as a bias add or a rotation. In every
        # model measured, that was worth more than our faster kernels behind an opaque operator.
        if is_dynamo_compiling() or is_fx_tracing() or is_jit_tracing():
            return original.forward(self, *args, **kwargs)
        out = None
        # Other libraries' hooks may keep this method after `unpatch`.
        if hasattr(type(self), ORIGINAL):
            run = under_a_mode if is_function_mode_enabled() else fused
            if len(args) == 1 and not kwargs:
                out = run(self, args[0], None)
            elif inputs := _bind(names, second_may_be_none, args, kwargs):
                out = run(self, *inputs)
        return original.forward(self, *args, **kwargs) if out is None else out

    return forward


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
