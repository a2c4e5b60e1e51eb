"""A norm that the probe has confirmed, and how to compute it with the original's memory layout.

A patched module must return the strides that the original would, because later `view` calls and
convolutions depend on them. Most of `evaluate` is about that. Where it cannot be sure of those
strides it returns None, and the original `forward` runs.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .._op import route
from .._op.copies import contiguous
from .._op.signature import Call, operands
from .._op.sums import run_with_separate_sum
from ..functional._common import grouped, merged, reshaped

# The original's output lies in memory in one of these ways:
#   "rows" has the normalised dimension innermost, as after `F.layer_norm` between two permutes;
#   "input" has its dimensions in the input's order, as after elementwise operations;
#   "contiguous" is contiguous, although the normalised dimension is not the last.
Layout = Literal["rows", "input", "contiguous"]
# A patched module computes a call with `route.run`, and the probe with `reference.forward`.
Runner = Callable[[Call], tuple[Tensor, Any, Any]]


class Formula(NamedTuple):
    spec: Call  # This has the call's options, and none of its tensors.
    # These are the input's normalised sizes, which end at `spec.dim`. () stands for any width.
    shape: tuple[int, ...]
    group_size: int | None  # If set, `shape` holds several groups, each with its own statistics.
    layout: Layout
    # The original uses these operations, whose output's layout is known only for the usual input.
    layout_sensitive_ops: frozenset[str]
    # If this is false, the original rounds in more places than we do, such as its statistics.
    same_bits: bool = True
    by_frame: bool = False  # If set, a group norm takes each index of dimension 2 as a sample.
    # If `spec.summed_dtype` is set, the second input is a residual. The sum may then be returned.
    returns_sum: bool = False
    # Whether the original begins with torch's `layer_norm`, and so saves its very input.
    starts_with_layer_norm: bool = False


def evaluate(
    run: Runner,
    formula: Formula,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    second: Tensor | None,
    keep_channels_last: bool = False,
) -> Any:
    """Returns the formula's value with the original's strides, or None if it cannot promise those.

    The value is no view of another tensor. `second` is the gate or the residual, if there is one.
    """
    spec = formula.spec
    if weight is not None and weight.dim() != 1:
        weight = weight.flatten()
    if bias is not None and bias.dim() != 1:
        bias = bias.flatten()
    if spec.summed_dtype and second is not None:
        return _with_residual(run, formula, x, weight, bias, second)
    if spec.groups and formula.layout_sensitive_ops and not x.is_contiguous():
        return None
    if formula.by_frame:
        return _frame_by_frame(run, formula, x, weight, bias)
    if keep_channels_last and _is_channels_last(x, spec.dim):
        if spec.groups and _has_groups_of_one(x, spec.groups):
            return None
        return run(spec._replace(x=x, weight=weight, bias=bias))[0]
    if spec.groups:
        return _group_norm(run, formula, x, weight, bias)
    return _row_norm(run, formula, x, weight, bias, second)


def _with_residual(
    run: Runner, formula: Formula, x: Tensor, weight: Any, bias: Any, residual: Tensor
) -> Any:
    if not (x.is_contiguous() and residual.is_contiguous()):
        return None
    spec = formula.spec
    call = spec._replace(x=x, residual=residual, weight=weight, bias=bias)
    trains = torch.is_grad_enabled() and any(t.requires_grad for t in operands(call).values())
    if trains and spec.exact_sum:
        # Backward needs the very sum that was normalised, so we store it unrounded and cast later.
        call = call._replace(exact_sum=False, summed_dtype=torch.float32)
    elif trains and formula.returns_sum and run is route.run:
        run = run_with_separate_sum  # The caller can reach the sum, and may ask for its gradient.
    out, _, summed = run(call)
    return (out, summed.to(spec.summed_dtype)) if formula.returns_sum else out


def _frame_by_frame(run: Runner, formula: Formula, x: Tensor, weight: Any, bias: Any) -> Any:
    """Applies a group norm to a video of [N, C, T, ...] as if it were images of [N * T, C, ...]."""
    spec = formula.spec._replace(dim=formula.spec.dim + 1)
    images = contiguous(x.transpose(1, 2)).flatten(0, 1)
    out = _group_norm(run, formula._replace(spec=spec), images, weight, bias)
    if out is None:
        return None
    out = out.unflatten(0, (x.shape[0], x.shape[2])).transpose(1, 2)
    return out.clone(memory_format=torch.contiguous_format)


def _group_norm(run: Runner, formula: Formula, x: Tensor, weight: Any, bias: Any) -> Any:
    """Our output has its input's layout, so x is first given the layout of torch's output."""
    spec = formula.spec
    if _has_groups_of_one(x, spec.groups):
        return None
    # Torch's group_norm keeps an image's channels last, except on CUDA.
    torch_keeps_layout = formula.layout == "input" and not x.is_cuda and x.dim() in (4, 5)
    if not torch_keeps_layout:
        x = contiguous(x)
    elif not (x.is_contiguous() or _is_channels_last(x, spec.dim)):
        return None
    return run(spec._replace(x=x, weight=weight, bias=bias))[0]


def _has_groups_of_one(x: Tensor, groups: int) -> bool:
    """Torch refuses some inputs whose groups have one element, so the original must decide."""
    return math.prod(x.shape[1:]) <= groups


def _row_norm(run: Runner, formula: Formula, x: Tensor, weight: Any, bias: Any, gate: Any) -> Any:
    spec, shape = formula.spec, x.shape
    order = _memory_order(x)
    if order != "natural" or (gate is not None and _memory_order(gate) != "natural"):
        if _layout_is_unknown(formula, x):
            return None
        if formula.layout == "input":
            is_simple = gate is None and len(formula.shape) <= 1 and not formula.group_size
            if order != "permuted" or not is_simple:
                return None
            # Our output follows the input's layout only if `dim` is not the last dimension. So we
            # add a last dimension of size 1.
            if spec.dim == -1:
                x, spec = x.unsqueeze(-1), spec._replace(dim=-2)
    # For the same reason, giving x the layout that the output should have is enough here.
    if formula.spec.dim != -1 and formula.layout == "contiguous":
        x = contiguous(x)
    elif formula.spec.dim != -1 and formula.layout == "rows":
        x = contiguous(x.movedim(spec.dim, -1)).movedim(-1, spec.dim)

    call = merged("patched norm", spec._replace(x=x, gate=gate), formula.shape or (1,))
    call = call._replace(weight=weight, bias=bias)  # These are flat already.
    if formula.group_size:
        call = grouped(call, formula.group_size)
    return reshaped(run(call)[0], shape)


def _layout_is_unknown(formula: Formula, x: Tensor) -> bool:
    """Whether the probe cannot vouch for the original's strides when an input is out of order."""
    if formula.layout_sensitive_ops == {"rms_norm"}:
        # Torch's rms_norm is predictable, except that some of its paths keep the channels last.
        return x.dim() in (4, 5) and x.stride(1) <= x.stride(-1)
    return bool(formula.layout_sensitive_ops)


def _is_channels_last(x: Tensor, dim: int) -> bool:
    """Whether x is a channels-last image or video, and `dim` is its channels."""
    return x.dim() in (4, 5) and dim == 1 - x.dim() and x.movedim(1, -1).is_contiguous()


def _memory_order(x: Tensor) -> Literal["natural", "permuted", "ambiguous"]:
    """Tells whether x's strides descend, as a contiguous or sliced tensor's do.

    A zero or repeated stride makes the order ambiguous, and torch's operations each resolve that in
    their own way.
    """
    if x.is_contiguous():
        return "natural"
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]
    if 0 in strides or len(set(strides)) < len(strides):
        return "ambiguous"
    return "natural" if strides == sorted(strides, reverse=True) else "permuted"
