"""Replaces Apex's autograd Functions, which Megatron and its forks call in place of the modules.

As in Apex, autocast does not change the dtype that these return.
"""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from ..functional import layer_norm, rms_norm

_Shape = int | Sequence[int]


class _Function:
    """Has the two methods of an autograd Function that callers use, and no `backward`.

    Our norms record their own gradients, so `ctx` is never read. `forward` must still exist,
    because Megatron reads its signature to learn whether `apply` takes `memory_efficient`.
    """

    forward: ClassVar[Callable[..., Tensor]]

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        """Takes the arguments of `forward` that follow `ctx`."""
        return cls.forward(None, *arguments)


class FusedLayerNormAffineFunction(_Function):
    """LayerNorm, in the input's dtype."""

    @staticmethod
    def forward(
        ctx: None, input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: _Shape,
        eps: float, memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return layer_norm(input, normalized_shape, weight, bias, eps, out_dtype=input.dtype)


class FusedLayerNormAffineMixedDtypesFunction(_Function):
    """LayerNorm, in the weight's dtype."""

    @staticmethod
    def forward(
        ctx: None, input: Tensor, weight: Tensor, bias: Tensor, normalized_shape: _Shape,
        eps: float, memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return layer_norm(input, normalized_shape, weight, bias, eps, out_dtype=weight.dtype)


class FusedLayerNormFunction(_Function):
    """LayerNorm with no weight or bias, in the input's dtype."""

    @staticmethod
    def forward(
        ctx: None, input: Tensor, normalized_shape: _Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return layer_norm(input, normalized_shape, None, None, eps, out_dtype=input.dtype)


class FusedRMSNormAffineFunction(_Function):
    """RMSNorm, in the input's dtype."""

    @staticmethod
    def forward(
        ctx: None, input: Tensor, weight: Tensor, normalized_shape: _Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return rms_norm(input, normalized_shape, weight, eps, out_dtype=input.dtype)


class FusedRMSNormAffineMixedDtypesFunction(_Function):
    """RMSNorm, in the weight's dtype."""

    @staticmethod
    def forward(
        ctx: None, input: Tensor, weight: Tensor, normalized_shape: _Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return rms_norm(input, normalized_shape, weight, eps, out_dtype=weight.dtype)


class FusedRMSNormFunction(_Function):
    """RMSNorm with no weight, in the input's dtype."""

    @staticmethod
    def forward(
        ctx: None, input: Tensor, normalized_shape: _Shape, eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return rms_norm(input, normalized_shape, None, eps, out_dtype=input.dtype)


class FastLayerNormFN(_Function):
    """LayerNorm over the last dimensions, as many as `gamma` has, in `gamma`'s dtype."""

    @staticmethod
    def forward(
        ctx: None, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float,
        memory_efficient: bool = False,
    ) -> Tensor:  # fmt: skip
        return layer_norm(x, gamma.shape, gamma, beta, epsilon, out_dtype=gamma.dtype)
