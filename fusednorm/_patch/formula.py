"""A norm that the probe confirmed, and how to run it on the pipeline."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from torch import Tensor

from .. import _calls, _checks
from .._pipeline import Operands, Spec

# How the output lies in memory, which later `view` calls and convolutions depend on.
#   "rows": the normalised dimension innermost, as after `F.layer_norm` between two permutes;
#   "input": dimensions ordered as the input's, as after elementwise operations;
#   "contiguous": contiguous, although the normalised dimension is not the last.
Layout = Literal["rows", "input", "contiguous"]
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
    return Operands(*[_calls.grouped(tensor, groups) for tensor in operands])


def evaluate(
    pipeline: Pipeline,
    formula: Formula,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
) -> Tensor | None:
    """The formula's value, laid out as the original's, or None if the kernels cannot write that."""
    spec = formula.spec
    if spec.dim != -1 and formula.layout == "contiguous":
        x = x.contiguous()
    operands = operands_for(formula, x, weight, bias, gate)
    if spec.dim != -1:
        if formula.layout != "rows":
            return pipeline(operands, spec)
        rows = x.movedim(spec.dim, -1).contiguous()
        return pipeline(Operands(rows, *operands[1:]), spec._replace(dim=-1)).movedim(-1, spec.dim)

    is_reshaped = len(formula.shape) > 1 or formula.group_size is not None
    order = _memory_order(x) if formula.layout == "input" else None
    if order is None:
        if gate is not None and formula.layout == "input" and _memory_order(gate):
            return None
        out = pipeline(operands, spec)
        return out.view(x.shape) if is_reshaped else out
    if gate is not None or is_reshaped:
        return None
    dim = order.index(x.dim() - 1) - x.dim()
    out = pipeline(Operands(x.permute(order), *operands[1:]), spec._replace(dim=dim))
    return out.permute([order.index(dim) for dim in range(x.dim())])


def _memory_order(x: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, or None if that is the order they have."""
    if x.is_contiguous():
        return None
    strides, sizes = x.stride(), x.shape
    order = list(range(len(sizes)))
    # The others say nothing about the order, and keep their places.
    places = [dim for dim in order if sizes[dim] != 1 and strides[dim] != 0]
    by_stride = sorted(places, key=lambda dim: -strides[dim])
    for place, dim in zip(places, by_stride, strict=True):
        order[place] = dim
    return None if by_stride == places else order


def _flat(parameter: Tensor | None) -> Tensor | None:
    return parameter if parameter is None or parameter.dim() == 1 else parameter.flatten()
