"""Replaces flash-attention's `ops.triton.layer_norm`, `ops.layer_norm` and `ops.rms_norm`."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..functional import _checks, plain
from ._flash_dropout import (
    dropout_add_layer_norm,
    dropout_add_layer_norm_parallel_residual,
    dropout_add_layer_norm_subset,
    dropout_add_rms_norm,
    dropout_add_rms_norm_parallel_residual,
    dropout_add_rms_norm_subset,
)
from ._flash_sum import Sum, add_and_norm, one_or_tuple

__all__ = [
    "DropoutAddLayerNorm",
    "DropoutAddRMSNorm",
    "RMSNorm",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_layer_norm_subset",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "dropout_add_rms_norm_subset",
    "layer_norm",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "rms_norm",
    "rms_norm_fn",
]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Returns the norm of `dropout(x * rowscale) + dropout(x1) + residual`.

    After it come a second norm if there is a `weight1`, the sum if `prenorm`, and both masks if
    `return_dropout_mask`.
    """
    if x1 is not None and rowscale is not None:
        raise _checks.ArgumentError("layer_norm_fn: rowscale is not supported beside x1")
    terms = Sum(
        x, residual, residual_in_fp32, x1=x1, dropout_p=dropout_p,
        return_dropout_mask=return_dropout_mask, rowscale=rowscale,
    )  # fmt: skip
    if out is not None:
        out_dtype = out.dtype
    results = add_and_norm(
        terms, weight, bias, is_rms=is_rms_norm, weight1=weight1, bias1=bias1,
        out=out, residual_out=residual_out, eps=eps, out_dtype=out_dtype or x.dtype,
        weight_offset=1.0 if zero_centered_weight else 0.0,
    )  # fmt: skip
    outputs: list[Tensor | None] = [results.out]
    if weight1 is not None:
        outputs.append(results.out1)
    if prenorm:
        outputs.append(results.summed)
    if return_dropout_mask:
        outputs += [results.mask, results.mask1]
    return one_or_tuple(outputs)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Works like `layer_norm_fn`, with RMSNorm."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, is_rms_norm=True,
        return_dropout_mask=return_dropout_mask, out_dtype=out_dtype, out=out,
        residual_out=residual_out,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """Applies a linear layer to `layer_norm_fn`'s result, and also returns the sum if `prenorm`."""
    device_type = x.device.type
    is_autocast = torch.is_autocast_enabled(device_type)
    dtype = torch.get_autocast_dtype(device_type) if is_autocast else x.dtype
    results = add_and_norm(
        Sum(x, residual, residual_in_fp32), norm_weight, norm_bias, is_rms=is_rms_norm, eps=eps,
        out_dtype=dtype,
    )  # fmt: skip
    bias = None if linear_bias is None else linear_bias.to(dtype)
    out = nn.functional.linear(results.out, linear_weight.to(dtype), bias)
    return (out, results.summed) if prenorm else out


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """Applies LayerNorm to the last dimension. The output has x's dtype, even under autocast."""
    return plain.layer_norm(x, x.shape[-1], weight, bias, epsilon, out_dtype=x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Applies RMSNorm to the last dimension. The output has x's dtype, even under autocast."""
    return plain.rms_norm(x, x.shape[-1], weight, epsilon, out_dtype=x.dtype)


class _Norm(nn.Module):
    """The parameters, and the TorchScript path, that flash-attention's modules share."""

    __constants__ = ["_is_rms"]  # TorchScript takes this attribute as a constant.
    _is_rms = True
    zero_centered_weight = False
    if TYPE_CHECKING:
        eps: float
        bias: nn.Parameter | None

    def _scripted_forward(self, x: Tensor, needs_sum: bool, offset: float) -> Tensor:
        """A scripted `forward` has one return type, so it supports only the norm by itself."""
        if needs_sum:
            raise RuntimeError(
                "under TorchScript, call the add_ function for a residual or dropout"
            )
        shape, weight = x.shape[-1:], self.weight
        if self._is_rms:
            return plain.rms_norm(
                x, shape, weight, self.eps, weight_offset=offset, out_dtype=x.dtype
            )
        return plain.layer_norm(x, shape, weight, self.bias, self.eps, out_dtype=x.dtype)

    def _create_parameters(self, hidden_size: int, has_bias: bool, device: Any, dtype: Any) -> None:
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty_like(self.weight)) if has_bias else None
        )
        self.reset_parameters()

    def reset_parameters(self: Any) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class RMSNorm(_Norm):
    """`rms_norm_fn` as a module."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self._create_parameters(hidden_size, has_bias=False, device=device, dtype=dtype)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor:
        dropout_p = self.drop.p if self.drop is not None else 0.0
        if not self.training:
            dropout_p = 0.0
        if torch.jit.is_scripting():
            needs_sum = residual is not None or prenorm or dropout_p > 0
            return self._scripted_forward(x, needs_sum, offset=float(self.zero_centered_weight))
        else:
            return rms_norm_fn(
                x, self.weight, None, residual, eps=self.eps, dropout_p=dropout_p, prenorm=prenorm,
                residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
            )  # fmt: skip


class DropoutAddLayerNorm(_Norm):
    """`dropout_add_layer_norm` as a module."""

    _is_rms = False

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self._create_parameters(hidden_size, has_bias=not self._is_rms, device=device, dtype=dtype)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Tensor:
        dropout_p = float(self.p) if self.training else 0.0
        if torch.jit.is_scripting():
            needs_sum = residual is not None or self.prenorm or dropout_p > 0
            return self._scripted_forward(x0, needs_sum, offset=0.0)
        else:
            function = dropout_add_rms_norm if self._is_rms else dropout_add_layer_norm
            return function(
                x0, residual, self.weight, self.bias, dropout_p, self.eps,
                prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32,
            )  # fmt: skip


class DropoutAddRMSNorm(DropoutAddLayerNorm):
    """`dropout_add_rms_norm` as a module."""

    _is_rms = True
