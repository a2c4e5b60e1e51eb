"""The `forward` of a patched class, which runs confirmed calls on the kernels.

A call passes three tests: the guards must hold, the probe must have confirmed its rank and dtypes,
and its shapes and strides must be ones that the formula can serve. Each function here returns None
if a test fails, and then the original `forward` runs.

This is the hot path of a patched model. Every line costs host time on every call, so as much as
possible is decided when the class is made. The third test and the formula are replayed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._op import route
from .._op.deferral import current_tape
from .._op.replay import replayed
from .._op.subclasses import has_overriding_mode, is_distributed, is_ordinary
from .._torch.private import (
    is_any_autocast_enabled,
    is_function_mode_enabled,
    is_fx_tracing,
    is_jit_tracing,
)
from . import recomputation
from .findings import CallKind, Findings
from .formula import Formula, Runner, evaluate
from .lookups import TORCH_NORMS
from .snapshot import named_arguments

# A patched class has its original class under this name, and its `forward` the original `forward`.
ORIGINAL = "_fusednorm_original"


class PatchedNorm:
    """The formula that was confirmed for one kind of call, ready to run."""

    def __init__(self, original: Any, findings: Findings, kind: CallKind) -> None:
        formula = findings.formulas[kind]
        self.formula: Formula = formula
        # This is set if the original is one of torch's own modules, and not a norm written out.
        self.is_torchs = original.forward.__module__ in TORCH_NORMS
        self._findings = findings
        # This takes (x, weight, bias, second), and returns None if the original must run.
        self.run = replayed(self._run)

    def _run(self, x: Tensor, weight: Any, bias: Any, second: Any) -> Any:
        # Under export or compilation the original is to be traced.
        if is_compiling():
            return None
        # The tensors must be all DTensors, or all ordinary.
        is_usable = is_distributed if is_distributed(x) else is_ordinary
        if not all(t is None or is_usable(t) for t in (x, weight, bias, second)):
            return None
        return self.evaluate(route.run, x, weight, bias, second)

    def evaluate(self, run: Runner, x: Tensor, weight: Any, bias: Any, second: Any) -> Any:
        """Computes the formula with `run`, or returns None for sizes or devices not probed."""
        formula, findings, sizes = self.formula, self._findings, x.shape
        dim = formula.spec.dim
        shape = formula.shape or (sizes[dim],)
        sizes_up_to_dim = sizes if dim == -1 else sizes[: dim + 1]
        if sizes_up_to_dim[-len(shape) :] != shape:
            return None
        expected = ((second, sizes), (weight, findings.weight_shape), (bias, findings.bias_shape))
        for tensor, its_shape in expected:
            if tensor is not None and (tensor.shape != its_shape or tensor.device != x.device):
                return None
        if route.exceeded_limit(x, shape):
            return None
        return evaluate(run, formula, x, weight, bias, second, findings.keep_channels_last)


def fused_forward(original: type[nn.Module], findings: Findings) -> Callable:
    """Makes the `forward` of a patched subclass of `original`."""
    arguments = named_arguments(original.forward)[:2]
    keywords = [None if a.kind is a.POSITIONAL_ONLY else a.name for a in arguments]
    second_may_be_none = len(arguments) == 2 and arguments[1].default is None
    weight_name, bias_name = findings.roles
    guards_hold = findings.guards_hold
    norms = {tuple(kind): PatchedNorm(original, findings, kind) for kind in findings.formulas}

    def fused(module: nn.Module, x: Any, second: Any, tape: Any = None) -> Any:
        """Runs the call, or gives it to `fuse`'s tape. None leaves it to the original."""
        # A lazy tensor of the tape's takes long to answer `isinstance`.
        is_tensor = (tape is not None and type(x) is tape.lazy_type) or isinstance(x, Tensor)
        if not is_tensor or x.is_nested or not guards_hold(module):
            return None
        parameters = module._parameters  # Module.__getattr__ is slow.
        weight: Any = None
        bias: Any = None
        if weight_name:
            weight = parameters.get(weight_name)
            # DataParallel's replicas, pruning and parametrizations keep the tensor elsewhere.
            if weight is None or weight_name in module.__dict__:
                weight = getattr(module, weight_name, None)
        if bias_name:
            bias = parameters.get(bias_name)
            if bias is None or bias_name in module.__dict__:
                bias = getattr(module, bias_name, None)

        # The key has the fields of `CallKind`, as a plain tuple because that is faster to build. A
        # parameter that is no tensor stands for itself, so None matches and anything else misses.
        norm = norms.get((
            x.dim(),
            _autocast_device(x) if is_any_autocast_enabled() else None,
            x.dtype,
            getattr(weight, "dtype", weight),
            getattr(bias, "dtype", bias),
            None if second is None else second.dtype,
        ))  # fmt: skip
        if norm is None:
            return None
        if tape is None:
            return norm.run(x, weight, bias, second)
        return tape.call_patched(module, norm, (x, weight, bias, second))

    def under_a_mode(module: nn.Module, x: Any, second: Any) -> Any:
        """Takes the place of `fused` while any TorchFunctionMode is active."""
        if tape := current_tape():
            return tape.unrecorded(fused, module, x, second, tape)
        if has_overriding_mode():  # Someone else's mode expects to see the original's operations.
            recomputation.note_original_call(module)
            return None
        return None if recomputation.repeats_original_call(module) else fused(module, x, second)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A tracer gets the original. Inductor fuses that into its neighbours, such as a bias add or
        # a rotation, and in every model measured that was worth more than our faster kernels behind
        # an opaque operator.
        if is_dynamo_compiling() or is_fx_tracing() or is_jit_tracing():
            return original.forward(self, *args, **kwargs)
        out = None
        # Another library's hook may still hold this method after `unpatch`, so we check the class.
        if hasattr(type(self), ORIGINAL):
            run = under_a_mode if is_function_mode_enabled() else fused
            if len(args) == 1 and not kwargs:
                out = run(self, args[0], None)
            elif inputs := _bind_inputs(keywords, second_may_be_none, args, kwargs):
                out = run(self, *inputs)
        return original.forward(self, *args, **kwargs) if out is None else out

    return forward


def _bind_inputs(
    keywords: list[Any], second_may_be_none: bool, args: tuple, kwargs: dict
) -> tuple | None:
    """Returns (x, second) from a call's arguments, or None if it has any others.

    `keywords` names the one or two inputs of `forward`, with None for a positional-only one.
    """
    count = len(args) + len(kwargs)
    by_keyword = keywords[len(args) : count]
    if not 0 < count <= len(keywords) or any(name not in kwargs for name in by_keyword):
        return None
    x, *rest = [*args, *[kwargs[name] for name in by_keyword]]
    if not rest or (rest[0] is None and second_may_be_none):
        return x, None
    return (x, rest[0]) if isinstance(rest[0], Tensor) else None


def _autocast_device(x: Tensor) -> str:
    """Returns `CallKind.autocast`, given that autocast is on for some device type.

    The probe never tries autocast for another device than x's, and "other" matches no kind of call.
    """
    if x.is_cuda:
        return "cuda" if torch.is_autocast_enabled("cuda") else "other"
    return "cpu" if x.is_cpu and torch.is_autocast_enabled("cpu") else "other"
