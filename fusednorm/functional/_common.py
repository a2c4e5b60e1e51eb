"""What every function does on its way from its arguments to a `Call`."""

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
    promotes: Sequence[Tensor | None] | None = None,
    may_vary: bool = False,
    **fields: Any,
) -> Call:
    """Checks the parameters, whose shape is `shape`, and the options that all functions have.

    Stepwise, the output's dtype is promoted by `promotes`, which by default are the parameters.
    With `may_vary`, the caller answers for any dimensions that they have before those.
    """
    if subclasses.is_expanded(weight) or subclasses.is_expanded(bias):
        own = [getattr(p, "orig_weight", p) for p in (weight, bias)]
        _checks.parameters(caller, x, shape, weight=own[0], bias=own[1])
        weight, bias = subclasses.per_sample(weight, x), subclasses.per_sample(bias, x)
    else:
        _checks.parameters(caller, x, shape, may_vary, weight=weight, bias=bias)
    step_dtype = x.dtype if _checks.is_stepwise(caller, rounding) else None
    _checks.dtype_option(caller, "out_dtype", out_dtype)
    if out_dtype is None and step_dtype:
        out_dtype = promoted(x.dtype, *((weight, bias) if promotes is None else promotes))
    pre_bias = fields.get("pre_bias")
    if step_dtype and pre_bias is not None and pre_bias.dtype == x.dtype and x.element_size() == 2:
        fields["biased_dtype"] = step_dtype
    offset = _checks.number(caller, "weight_offset", weight_offset)
    return Call(
        x, weight, bias, eps=_checks.eps(caller, eps, x), step_dtype=step_dtype,
        weight_offset=0.0 if weight is None else offset, out_dtype=out_dtype or x.dtype, **fields,
    )  # fmt: skip


def promoted(dtype: torch.dtype, *tensors: Tensor | None) -> torch.dtype:
    for tensor in tensors:
        if tensor is not None and tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def merged(caller: str, call: Call, shape: Sequence[int]) -> Call:
    """The call with the dimensions of `shape`, which are its operands' last, as one."""
    if len(shape) == 1:
        return call
    route.check_limits(caller, call.x, shape)
    return mapped(call, lambda t: subclasses.unsharded(t, -len(shape)).flatten(-len(shape)))


def grouped(call: Call, size: int) -> Call:
    """The call with its last dimension in groups of `size`, which each have their statistics."""
    groups = (call.x.shape[-1] // size, size)
    return mapped(call, lambda tensor: subclasses.unsharded(tensor, -1).unflatten(-1, groups))


def reshaped(out: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh output in another shape, and no view: FSDP2 loses its hooks on a view changed in
    place. It gets a version counter of its own, so backward must not need it."""
    if out.dim() == len(shape):
        return out
    if torch.onnx.is_in_onnx_export():
        return out.view(shape)
    return torch.ops.aten._unsafe_view.default(out, shape)
