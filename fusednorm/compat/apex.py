"""In place of `apex.normalization`, and of the LayerNorm in `apex.contrib.openfold_triton`.

`memory_efficient` is accepted and has no effect. In Apex it recovers the input by dividing the
output by the weight, which loses the gradient of a zero weight.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._op.signature import ArgumentError
from .._torch.private import is_any_autocast_enabled
from ..functional import layer_norm
from ._base import ShapedNorm

__all__ = [
    "FusedLayerNorm",
    "FusedRMSNorm",
    "LayerNormSmallShapeOptImpl",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
]


def _under_autocast(dtype: torch.dtype, input: Tensor) -> torch.dtype:
    # Autocast never narrows float64, and does not exist for meta tensors.
    applies = is_any_autocast_enabled() and dtype != torch.float64 and not input.is_meta
    if applies and torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    return dtype


class _ApexNorm(ShapedNorm):
    __constants__ = ["normalized_shape", "_mixed"]
    _mixed = False  # Whether the output takes the weight's dtype.

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        if self._mixed and not elementwise_affine:
            raise ArgumentError(
                f"{type(self).__name__}: elementwise_affine must be True, "
                "because the output takes the weight's dtype"
            )
        super().__init__(normalized_shape, eps, elementwise_affine)
        self.memory_efficient = memory_efficient

    def _out_dtype(self, input: Tensor) -> torch.dtype:
        dtype, weight = input.dtype, self.weight
        if self._mixed and weight is not None:
            dtype = weight.dtype
        if not torch.jit.is_scripting():
            dtype = _under_autocast(dtype, input)
        return dtype


class FusedLayerNorm(_ApexNorm):
    """`(x - mean) / sqrt(var + eps) * weight + bias`, in the input's dtype, or autocast's."""

    _centre = True


class FusedRMSNorm(_ApexNorm):
    """`x / sqrt(mean(x * x) + eps) * weight`, in the input's dtype, or autocast's."""

    _centre = False


class MixedFusedLayerNorm(FusedLayerNorm):
    """`FusedLayerNorm` with its output in the weight's dtype, or autocast's."""

    _mixed = True


class MixedFusedRMSNorm(FusedRMSNorm):
    """`FusedRMSNorm` with its output in the weight's dtype, or autocast's."""

    _mixed = True


class LayerNormSmallShapeOptImpl:
    """OpenFold's LayerNorm for narrow rows, at any rank and with any strides."""

    @staticmethod
    def apply(
        inputs: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float = 1e-5,
    ) -> Tensor:
        """`(inputs - mean) / sqrt(var + eps) * weight + bias`, in the input's dtype."""
        return layer_norm(inputs, normalized_shape, weight, bias, eps, out_dtype=inputs.dtype)
