"""Public autograd Functions, for code written against that interface.

`layer_norm` and `rms_norm` run the same kernels with less host time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _calls, _checks, _library, _route
from ._pipeline import Backward, Operands, Spec
from .functional import layer_norm, rms_norm

__all__ = ["LayerNormFunction", "RMSNormFunction"]


class LayerNormFunction(torch.autograd.Function):
    """`apply(input, normalized_shape, weight, bias, eps)`.

    `y = (input - mean) / sqrt(var + eps) * weight + bias`.
    """

    @classmethod
    def apply(  # type: ignore[override]
        cls,
        input: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        apply = super().apply if _is_ordinary(input, weight, bias) else layer_norm
        return apply(input, normalized_shape, weight, bias, eps)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        return _forward(ctx, "LayerNormFunction", input, normalized_shape, weight, bias, eps, True)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs = ctx.needs_input_grad
        grad_input, grad_weight, grad_bias = _backward(ctx, grad_out, needs[:1] + needs[2:4])
        return grad_input, None, grad_weight, grad_bias, None


class RMSNormFunction(torch.autograd.Function):
    """`apply(input, normalized_shape, weight, eps)`.

    `y = input / sqrt(mean(input * input) + eps) * weight`.
    """

    @classmethod
    def apply(  # type: ignore[override]
        cls,
        input: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor:
        apply = super().apply if _is_ordinary(input, weight) else rms_norm
        return apply(input, normalized_shape, weight, eps)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
    ) -> Tensor:
        return _forward(ctx, "RMSNormFunction", input, normalized_shape, weight, None, eps, False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        needs = ctx.needs_input_grad
        grad_input, grad_weight, _ = _backward(ctx, grad_out, needs[:1] + needs[2:3])
        return grad_input, None, grad_weight, None


def _is_ordinary(input: Any, *parameters: Any) -> bool:
    """Transforms, tangents, tracing and subclasses are left to the functions."""
    return (
        type(input) in (Tensor, torch.nn.Parameter)
        and all(p is None or type(p) in (Tensor, torch.nn.Parameter) for p in parameters)
        and not input.is_nested
        and not torch._C._are_functorch_transforms_active()
        and not torch.jit.is_tracing()
        and forward_ad._current_level < 0
    )


def _forward(
    ctx: Any,
    caller: str,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
) -> Tensor:
    _checks.first_tensor(caller, "input", input)
    shape = _checks.as_shape(caller, normalized_shape)
    _checks.normalised_dim(caller, input, shape, None)
    _checks.parameters(caller, input, shape, weight, bias)
    ctx.count, ctx.centre, ctx.eps = len(shape), centre, _checks.eps(caller, eps, input)

    _route.check_limits(caller, input, shape)
    operands = Operands(*[_calls.merged(tensor, ctx.count) for tensor in (input, weight, bias)])
    out_dtype = _calls.under_autocast(input.dtype, input, centre)
    out, stats = _library.norm(*operands, *Spec(centre, ctx.eps, -1, 0.0, 0.0, None, out_dtype))
    ctx.save_for_backward(input, weight, bias, stats)
    # Autograd forbids modifying a view that a Function returns.
    return out if ctx.count == 1 else torch.ops.aten._unsafe_view(out, input.shape)


def _backward(ctx: Any, grad_out: Tensor, needs: tuple[bool, ...]) -> list[Tensor | None]:
    *tensors, stats = _library.saved_tensors(ctx)
    dtypes: list[torch.dtype | None] = [None] * len(Operands._fields)
    for index, needed in enumerate(needs):
        dtypes[index] = tensors[index].dtype if needed else None
    grad_out, x, weight, bias = (_calls.merged(t, ctx.count) for t in (grad_out, *tensors))
    call = Backward(
        grad_out, None, x, stats, weight, bias, None, None, None, None, None, None,
        ctx.centre, ctx.eps, -1, 0.0, 0.0, "silu", False, False, dtypes,
    )  # fmt: skip
    grads = zip(_library.gradients(call), tensors, strict=False)
    return [None if grad is None else grad.reshape(tensor.shape) for grad, tensor in grads]
