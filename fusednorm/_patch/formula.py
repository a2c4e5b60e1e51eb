"""A norm that the probe confirmed, and how to run it on the pipeline."""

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

# How the output lies in memory, which later `view` calls and convolutions depend on.
#   "rows": the normalised dimension innermost, as after `F.layer_norm` between two permutes;
#   "input": dimensions ordered as the input's, as after elementwise operations;
#   "contiguous": contiguous, although the normalised dimension is not the last.
Layout = Literal["rows", "input", "contiguous"]
Pipeline = Callable[[Call], tuple[Tensor, Any, Any]]


class Formula(NamedTuple):
    spec: Call  # Without its tensors.
    shape: tuple[int, ...]  # The input's sizes up to and including `spec.dim`; () for any width.
    group_size: int | None  # Set if `shape` holds several groups, each with its own statistics.
    layout: Layout
    reorders: frozenset[str]  # As in `Trace`.
    same_bits: bool = True  # Else the original rounds in more places, such as its statistics.
    by_frame: bool = False  # A group norm that takes each index of dimension 2 as a sample.
    returns_sum: bool = False  # With a residual, which `spec.summed_dtype` marks.


def evaluate(
    pipeline: Pipeline,
    formula: Formula,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    second: Tensor | None,
    keep_channels_last: bool = False,
) -> Any:
    """The formula's value, laid out as the original's and no view; None if that is not possible."""
    spec, shape, count = formula.spec, x.shape, len(formula.shape) or 1
    if spec.summed_dtype and second is not None:
        if not (x.is_contiguous() and second.is_contiguous()):
            return None
        call = spec._replace(x=x, residual=second, weight=_flat(weight), bias=_flat(bias))
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in operands(call).values())
        if spec.exact_sum and trains:  # Backward needs the sum that was normalised.
            call = call._replace(exact_sum=False, summed_dtype=torch.float32)
        elif trains and formula.returns_sum and pipeline is route.run:
            pipeline = run_with_separate_sum
        out, _, summed = pipeline(call)
        return (out, summed.to(spec.summed_dtype)) if formula.returns_sum else out
    if spec.groups and formula.reorders and not x.is_contiguous():
        return None
    if formula.by_frame:
        inner = formula._replace(spec=spec._replace(dim=spec.dim + 1), by_frame=False)
        frames = contiguous(x.transpose(1, 2)).flatten(0, 1)
        out = evaluate(pipeline, inner, frames, weight, bias, None)
        if out is None:
            return None
        out = out.unflatten(0, (shape[0], shape[2])).transpose(1, 2)
        return out.clone(memory_format=torch.contiguous_format)
    if spec.groups or (keep_channels_last and _has_channels_last(x, spec.dim)):
        laid_out = _for_groups(formula, x, keep_channels_last)
        call = spec._replace(x=laid_out, weight=_flat(weight), bias=_flat(bias))
        return None if laid_out is None else pipeline(call)[0]
    orders = {_order(tensor) for tensor in (x, second) if tensor is not None}
    if orders != {"natural"}:
        # Torch's rms_norm keeps a channels-last layout on some of its paths.
        channels_last = x.dim() in (4, 5) and x.stride(1) <= x.stride(-1)
        if formula.reorders - {"rms_norm"} or (formula.reorders and channels_last):
            return None
        if formula.layout == "input":
            if orders != {"permuted"} or second is not None or count > 1 or formula.group_size:
                return None
            if spec.dim == -1:  # Along any other dimension, the output has the input's layout.
                x, spec = x.unsqueeze(-1), spec._replace(dim=-2)
    if formula.spec.dim != -1 and formula.layout == "contiguous":
        x = contiguous(x)
    elif formula.spec.dim != -1 and formula.layout == "rows":
        x = contiguous(x.movedim(spec.dim, -1)).movedim(-1, spec.dim)

    call = merged("patched norm", spec._replace(x=x, gate=second), formula.shape or (1,))
    call = call._replace(weight=_flat(weight), bias=_flat(bias))
    return reshaped(
        pipeline(grouped(call, formula.group_size) if formula.group_size else call)[0], shape
    )


def _has_channels_last(x: Tensor, dim: int) -> bool:
    return x.dim() in (4, 5) and dim == 1 - x.dim() and x.movedim(1, -1).is_contiguous()


def _for_groups(formula: Formula, x: Tensor, keep_channels_last: bool) -> Any:
    """x in the output's layout. Torch's group_norm keeps the channels last, but not on CUDA."""
    if formula.spec.groups and math.prod(x.shape[1:]) <= formula.spec.groups:
        return None  # Torch refuses some groups of one element.
    keeps = formula.layout == "input" and not x.is_cuda and x.dim() in (4, 5)
    if (keeps or keep_channels_last) and _has_channels_last(x, formula.spec.dim):
        return x
    return None if keeps and not x.is_contiguous() else contiguous(x)


def _order(x: Tensor) -> Literal["natural", "permuted", "ambiguous"]:
    """How the dimensions lie in memory. Each of torch's ops has its own way with a tie."""
    if x.is_contiguous():
        return "natural"
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size != 1]
    if len({0, *strides}) <= len(strides):
        return "ambiguous"
    return "natural" if strides == sorted(strides, reverse=True) else "permuted"


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.dim() == 1 else parameter.flatten()
