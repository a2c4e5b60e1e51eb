"""Public autograd Functions. `layer_norm` and `rms_norm` run the same kernels in less host time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._op import derivatives, library
from ._torch import private
from .functional import layer_norm, rms_norm
from .functional._common import reshaped
from .functional.plain import plain_call

__all__ = ["LayerNormFunction", "RMSNormFunction"]
_ARGUMENTS = ("x", "normalized_shape", "weight", "bias", "eps")


class _NormFunction(torch.autograd.Function):
    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Tensor:
        """Transforms, tracers, subclasses and several dimensions are left to the functions."""
        is_ordinary = not (
            kwargs
            or torch.jit.is_tracing()
            or private.are_transforms_active()
            or private.has_tangents()
        ) and all(map(_is_ordinary, args))
        function = layer_norm if issubclass(cls, LayerNormFunction) else rms_norm
        return super().apply(*args) if is_ordinary else function(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        grads = derivatives.gradients_of(ctx, grad_out.flatten(ctx.start))
        shapes = {"x": grad_out.shape} | dict.fromkeys(_ARGUMENTS[1:], grad_out.shape[ctx.start :])
        names = _ARGUMENTS[: len(ctx.needs_input_grad)]
        return tuple(grads[n].reshape(shapes[n]) if n in grads else None for n in names)


class LayerNormFunction(_NormFunction):
    """`apply(input, normalized_shape, weight, bias, eps)`: `n(input) * weight + bias`."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        return _forward(ctx, "LayerNormFunction", input, shape, weight, bias, eps, True)


class RMSNormFunction(_NormFunction):
    """`apply(input, normalized_shape, weight, eps)`: `n(input) * weight`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return _forward(ctx, "RMSNormFunction", input, shape, weight, None, eps, False)


def _is_ordinary(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return type(argument) in (Tensor, torch.nn.Parameter) and not argument.is_nested
    return not isinstance(argument, torch.fx.Proxy) and not (
        isinstance(argument, Sequence) and len(argument) > 1
    )


def _forward(ctx: Any, caller: str, input: Tensor, *others: Any) -> Tensor:
    call = plain_call(caller, input, *others, rounding="once", out_dtype=None)
    outputs = library.norm(*call)
    derivatives.save(ctx, _ARGUMENTS, call, outputs)
    ctx.start = call.x.dim() - 1
    return reshaped(outputs[0], input.shape)
