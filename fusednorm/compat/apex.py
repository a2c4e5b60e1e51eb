"""Replaces `apex.normalization`, and the norms in `apex.contrib`.

`memory_efficient` is accepted and has no effect. In Apex it recovers the input by dividing the
output by the weight, which loses the gradient of a zero weight.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._op.signature import ArgumentError
from .._torch.private import is_any_autocast_enabled
from ..functional import _checks, group_norm, layer_norm, rms_norm
from ._apex_functions import (
    FastLayerNormFN,
    FusedLayerNormAffineFunction,
    FusedLayerNormAffineMixedDtypesFunction,
    FusedLayerNormFunction,
    FusedRMSNormAffineFunction,
    FusedRMSNormAffineMixedDtypesFunction,
    FusedRMSNormFunction,
)
from ._base import ShapedNorm

__all__ = [
    "FastLayerNorm",
    "FastLayerNormFN",
    "FusedLayerNorm",
    "FusedLayerNormAffineFunction",
    "FusedLayerNormAffineMixedDtypesFunction",
    "FusedLayerNormFunction",
    "FusedRMSNorm",
    "FusedRMSNormAffineFunction",
    "FusedRMSNormAffineMixedDtypesFunction",
    "FusedRMSNormFunction",
    "GroupNorm",
    "LayerNormSmallShapeOptImpl",
    "MixedFusedLayerNorm",
    "MixedFusedRMSNorm",
    "fused_layer_norm",
    "fused_layer_norm_affine",
    "fused_rms_norm",
    "fused_rms_norm_affine",
    "mixed_dtype_fused_layer_norm_affine",
    "mixed_dtype_fused_rms_norm_affine",
]
_Shape = int | Sequence[int]


def _under_autocast(dtype: torch.dtype, input: Tensor) -> torch.dtype:
    """Returns `dtype`, or autocast's if that is on: Apex's norms narrow, where torch's widen."""
    # Autocast never narrows float64, and does not exist for meta tensors.
    applies = is_any_autocast_enabled() and dtype != torch.float64 and not input.is_meta
    if applies and torch.is_autocast_enabled(input.device.type):
        return torch.get_autocast_dtype(input.device.type)
    return dtype


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: _Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`FusedLayerNorm` as a function."""
    dtype = _under_autocast(input.dtype, input)
    return layer_norm(input, normalized_shape, weight, bias, eps, out_dtype=dtype)


def fused_layer_norm(
    input: Tensor, normalized_shape: _Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`FusedLayerNorm` with no weight or bias, as a function."""
    dtype = _under_autocast(input.dtype, input)
    return layer_norm(input, normalized_shape, None, None, eps, out_dtype=dtype)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: _Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`MixedFusedLayerNorm` as a function."""
    dtype = _under_autocast(weight.dtype, input)
    return layer_norm(input, normalized_shape, weight, bias, eps, out_dtype=dtype)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: _Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`FusedRMSNorm` as a function."""
    dtype = _under_autocast(input.dtype, input)
    return rms_norm(input, normalized_shape, weight, eps, out_dtype=dtype)


def fused_rms_norm(
    input: Tensor, normalized_shape: _Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """`FusedRMSNorm` with no weight, as a function."""
    dtype = _under_autocast(input.dtype, input)
    return rms_norm(input, normalized_shape, None, eps, out_dtype=dtype)


def mixed_dtype_fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: _Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """`MixedFusedRMSNorm` as a function."""
    dtype = _under_autocast(weight.dtype, input)
    return rms_norm(input, normalized_shape, weight, eps, out_dtype=dtype)


class _ApexNorm(ShapedNorm):
    __constants__ = ["normalized_shape", "_mixed"]
    _mixed = False  # If this is set, the output takes the weight's dtype and not the input's.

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


class FastLayerNorm(nn.Module):
    """`MixedFusedLayerNorm` over the last dimension, as in `apex.contrib.layer_norm`."""

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__()
        self.epsilon, self.memory_efficient = eps, memory_efficient
        self.weight = nn.Parameter(torch.ones(hidden_size))
        self.bias = nn.Parameter(torch.zeros(hidden_size))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        dtype = self.weight.dtype
        if not torch.jit.is_scripting():
            dtype = _under_autocast(dtype, x)
        return layer_norm(x, x.shape[-1:], self.weight, self.bias, self.epsilon, out_dtype=dtype)


class GroupNorm(nn.Module):
    """The GroupNorm of `apex.contrib.group_norm`. The output has the input's dtype.

    `act` is "" for no activation, or "silu", which Apex also calls "swish". Like the original, this
    is no `nn.GroupNorm`, because trainers use a module's class to decide on weight decay.
    """

    if TYPE_CHECKING:
        weight: nn.Parameter | None
        bias: nn.Parameter | None

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True,
        device: Any = None, dtype: torch.dtype | None = None, act: str | None = "",
    ) -> None:  # fmt: skip
        super().__init__()
        if num_groups <= 0 or num_channels % num_groups:
            raise ArgumentError(
                f"GroupNorm: num_groups must be a positive divisor of the {num_channels} channels, "
                f"not {num_groups}"
            )
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine
        self.act = (act or "").lower()
        _checks.choice("GroupNorm", "act", self.act, ("", "silu", "swish"))
        for name in ("weight", "bias"):
            empty = torch.empty(num_channels, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None and self.bias is not None:
            nn.init.ones_(self.weight)
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps,
            activation="silu" if self.act != "" else None, out_dtype=input.dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        text = f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}"
        return text + (f", act={self.act}" if self.act else "")


class LayerNormSmallShapeOptImpl:
    """Replaces Apex's LayerNorm for OpenFold's narrow rows. Ours takes any rank and strides."""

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
