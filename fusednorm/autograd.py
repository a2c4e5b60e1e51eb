"""Public autograd Functions, for code that is written around `SomeFunction.apply`.

They are thin wrappers of the `norm` operator. `layer_norm` and `rms_norm` run the same kernels in
less host time, because their autograd node is in C++.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._op import derivatives, library, observer
from ._torch import private
from .functional import layer_norm, rms_norm
from .functional._common import reshaped
from .functional.plain import plain_call

__all__ = ["LayerNormFunction", "RMSNormFunction"]
# These name the arguments of `apply`, with `Call`'s names for the tensors. RMSNormFunction has eps
# in the place of the bias, which is harmless because neither then has a gradient.
_ARGUMENTS = ("x", "normalized_shape", "weight", "bias", "eps")


class _NormFunction(torch.autograd.Function):
    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Tensor:
        """Runs an ordinary call as a Function, and leaves the others to `layer_norm` or `rms_norm`.

        Those know how to handle keywords, transforms, tracers, tensor subclasses, and a
        `normalized_shape` of several dimensions.
        """
        is_ordinary = not (
            kwargs
            or torch.jit.is_tracing()
            or private.are_transforms_active()
            or private.has_tangents()
        ) and all(map(_is_ordinary, args))
        # Only the functions' outputs can be recomputed. A subclass may have its own backward.
        if is_ordinary and cls in (LayerNormFunction, RMSNormFunction) and observer.current():
            is_ordinary = False
        function = layer_norm if issubclass(cls, LayerNormFunction) else rms_norm
        return super().apply(*args) if is_ordinary else function(*args, **kwargs)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # Dynamo does not run our `apply`, so the call may have merged several dimensions.
        grads = derivatives.gradients_of(ctx, grad_out.flatten(ctx.first_normalised_dim))
        normalized_shape = grad_out.shape[ctx.first_normalised_dim :]
        results: list[Tensor | None] = []
        for name in _ARGUMENTS[: len(ctx.needs_input_grad)]:
            shape = grad_out.shape if name == "x" else normalized_shape
            results.append(grads[name].reshape(shape) if name in grads else None)
        return tuple(results)


class LayerNormFunction(_NormFunction):
    """`apply(input, normalized_shape, weight, bias, eps)`: `n(input) * weight + bias`."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        return _forward(ctx, "LayerNormFunction", input, shape, weight, bias, eps, centre=True)


class RMSNormFunction(_NormFunction):
    """`apply(input, normalized_shape, weight, eps)`: `n(input) * weight`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return _forward(
            ctx, "RMSNormFunction", input, shape, weight, bias=None, eps=eps, centre=False
        )


def _is_ordinary(argument: Any) -> bool:
    if isinstance(argument, Tensor):
        return type(argument) in (Tensor, torch.nn.Parameter) and not argument.is_nested
    has_several_dims = isinstance(argument, Sequence) and len(argument) > 1
    return not has_several_dims and not isinstance(argument, torch.fx.Proxy)


def _forward(
    ctx: Any, caller: str, input: Tensor, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool
) -> Tensor:
    call = plain_call(
        caller, input, shape, weight, bias, eps, centre, rounding="once", out_dtype=None
    )
    outputs = library.norm(*call)
    derivatives.save(ctx, _ARGUMENTS, call, outputs)
    ctx.first_normalised_dim = call.x.dim() - 1
    return reshaped(outputs[0], input.shape)
