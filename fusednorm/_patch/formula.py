"""A norm that the probe confirmed, and how to run it on the pipeline."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .. import _calls, _checks
from .._pipeline import Operands, Spec

# How the output lies in memory, which later `view` calls and convolutions depend on.
#   "input": dimensions ordered as the input's, as after elementwise operations;
#   "rows": the normalised dimension innermost, as after `F.layer_norm` between two permutes;
#   "contiguous": contiguous, although the normalised dimension is not the last.
Layout = Literal["input", "rows", "contiguous"]
Pipeline = Callable[[Operands, Spec], Tensor]


class Formula(NamedTuple):
    spec: Spec
    shape: tuple[int, ...]  # The input's sizes up to and including `spec.dim`; () for any width.
    group_size: int | None  # Set if `shape` holds several groups, each with its own statistics.
    layout: Layout


def operands_for(
    formula: Formula, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
) -> Operands:
    """The tensors with one normalised dimension, as the pipeline wants them."""
    count = len(formula.shape) or 1
    x, gate = _calls.merged(x, count), _calls.merged(gate, count)
    weight, bias = _flat(weight), _flat(bias)
    _checks.parameters("patched norm", x, (x.shape[formula.spec.dim],), weight, bias)
    operands = Operands(x, weight, bias, None, None, gate)
    if formula.group_size is None:
        return operands
    groups = (x.shape[-1] // formula.group_size, formula.group_size)
    return Operands(*[_calls._grouped(tensor, groups) for tensor in operands])


def evaluate(
    pipeline: Pipeline,
    formula: Formula,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
) -> Tensor:
    """The formula's value, laid out as the original `forward` lays it out."""
    spec = formula.spec
    if spec.dim != -1 and formula.layout == "contiguous":
        x = x.contiguous()
    operands = operands_for(formula, x, weight, bias, gate)
    if spec.dim != -1:
        if formula.layout != "rows":
            return pipeline(operands, spec)
        rows = x.movedim(spec.dim, -1).contiguous()
        return pipeline(Operands(rows, *operands[1:]), _along(spec, -1)).movedim(-1, spec.dim)

    order = None if formula.layout != "input" or x.is_contiguous() else _memory_order(x)
    is_reshaped = len(formula.shape) > 1 or formula.group_size is not None
    if order is not None and gate is None and not is_reshaped:
        dim = order.index(x.dim() - 1) - x.dim()
        out = pipeline(Operands(x.permute(order), *operands[1:]), _along(spec, dim))
        return out.permute([order.index(dim) for dim in range(x.dim())])

    out = pipeline(operands, spec)
    if is_reshaped:
        out = out.view(x.shape)
    return out if order is None else torch.empty_like(x, dtype=out.dtype).copy_(out)


def _memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if that is the order they have."""
    strides, sizes = x.stride(), x.shape
    # The others say nothing about the order, and keep their places.
    telling = [dim for dim in range(len(sizes)) if sizes[dim] != 1 and strides[dim] != 0]
    order = list(range(len(sizes)))
    for dim in telling:
        # Counting, because Dynamo cannot sort by symbolic strides.
        outer = [d for d in telling if strides[d] > strides[dim] or _ties(strides, d, dim)]
        order[telling[len(outer)]] = dim
    return None if order == list(range(len(sizes))) else order


def _ties(strides: tuple[int, ...], dim: int, later: int) -> bool:
    return dim < later and strides[dim] == strides[later]


def _along(spec: Spec, dim: int) -> Spec:
    return Spec(spec.centre, spec.eps, dim, *spec[3:])


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.dim() == 1 else parameter.flatten()
