"""Replaces the norms in `unicore.modules`.

Uni-Core casts the parameters to the input's dtype on every call. Our kernels read them as they are.
"""

from collections.abc import Sequence

from torch import Tensor

from ..functional import layer_norm
from ._base import ShapedNorm

__all__ = ["FusedLayerNormFastFunction", "LayerNorm", "RMSNorm"]


class LayerNorm(ShapedNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias`, in the input's dtype."""

    _centre = True


class RMSNorm(ShapedNorm):
    """`x / sqrt(mean(x * x) + eps) * weight`, in the input's dtype."""

    _centre = False


class FusedLayerNormFastFunction:
    """Replaces Uni-Core's LayerNorm Function. Ours takes any width."""

    @staticmethod
    def apply(
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        normalized_shape: int | Sequence[int],
        eps: float,
    ) -> Tensor:
        """`(input - mean) / sqrt(var + eps) * weight + bias`, in the input's dtype."""
        return layer_norm(input, normalized_shape, weight, bias, eps, out_dtype=input.dtype)
