"""The steps that all functions share: building a checked `Call`, and reshaping around it."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._op import route, subclasses
from .._op.signature import Call, mapped
from . import _checks

Rounding = Literal["once", "stepwise"]


def checked_call(
    caller: str,
    x: Tensor,
    shape: Sequence[int],
    weight: Any,
    bias: Any,
    eps: float | None,
    *,
    rounding: str,
    out_dtype: torch.dtype | None,
    weight_offset: float = 0.0,
    promoted_by: Sequence[Tensor | None] | None = None,
    per_head_parameters: bool = False,
    **fields: Any,
) -> Call:
    """Checks the parameters and the options that all functions have, and builds the `Call`.

    Args:
        shape: The normalised shape, which the weight and bias must have.
        promoted_by: Under stepwise rounding, the default output dtype is x's, promoted by these
            tensors'. None stands for the weight and bias.
        per_head_parameters: The parameters may have leading dimensions, which the caller checks.
        fields: Further fields of `Call`, which the caller has checked.
    """
    if subclasses.is_expanded(weight) or subclasses.is_expanded(bias):
        _checks.parameters(
            caller, x, shape,
            weight=getattr(weight, "orig_weight", weight), bias=getattr(bias, "orig_weight", bias),
        )  # fmt: skip
        weight, bias = subclasses.per_sample(weight, x), subclasses.per_sample(bias, x)
    else:
        _checks.parameters(caller, x, shape, per_head_parameters, weight=weight, bias=bias)
    step_dtype = x.dtype if _checks.is_stepwise(caller, rounding) else None
    _checks.dtype_option(caller, "out_dtype", out_dtype)
    if out_dtype is None and step_dtype:
        if promoted_by is None:
            promoted_by = (weight, bias)
        out_dtype = promoted(x.dtype, *promoted_by)
    # Eager code rounds x + pre_bias to 16 bits only if both have the same 16-bit dtype.
    pre_bias = fields.get("pre_bias")
    if step_dtype and pre_bias is not None and pre_bias.dtype == x.dtype and x.element_size() == 2:
        fields["biased_dtype"] = step_dtype
    offset = _checks.number(caller, "weight_offset", weight_offset)
    return Call(
        x, weight, bias, eps=_checks.eps(caller, eps, x), step_dtype=step_dtype,
        weight_offset=0.0 if weight is None else offset, out_dtype=out_dtype or x.dtype, **fields,
    )  # fmt: skip


def promoted(dtype: torch.dtype, *tensors: Tensor | None) -> torch.dtype:
    """Returns the dtype that arithmetic between `dtype` and these tensors has."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def merged(caller: str, call: Call, shape: Sequence[int]) -> Call:
    """Flattens the normalised dimensions into one.

    Every operand must end in `shape`, except for a scale of shape [1], which is left as it is.
    """
    if len(shape) == 1:
        return call
    route.check_limits(caller, call.x, shape)
    first = -len(shape)
    return mapped(
        call, lambda t: t if t.dim() == 1 else subclasses.unsharded(t, first).flatten(first)
    )


def grouped(call: Call, size: int) -> Call:
    """Splits the last dimension into rows of `size`, so that each group has its own statistics."""
    groups = (call.x.shape[-1] // size, size)
    return mapped(call, lambda tensor: subclasses.unsharded(tensor, -1).unflatten(-1, groups))


def reshaped(out: Tensor, shape: Sequence[int]) -> Tensor:
    """Gives a freshly allocated output the caller's shape back, without making it a view.

    FSDP2 loses its hooks on a view that is then changed in place. The result has a version counter
    of its own, so autograd would not notice such a change: backward must not need `out`.
    """
    if out.dim() == len(shape):
        return out
    if torch.onnx.is_in_onnx_export():
        return out.view(shape)
    return torch.ops.aten._unsafe_view.default(out, shape)
