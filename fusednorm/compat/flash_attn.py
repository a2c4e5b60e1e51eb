"""In place of flash-attention's `ops.triton.layer_norm`, `ops.layer_norm` and `ops.rms_norm`."""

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
from ._flash_sum import Sum, packed, run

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
    """The norm of `dropout(x * rowscale) + dropout(x1) + residual`.

    After it come a second norm if there is a `weight1`, the sum if `prenorm`, and both masks if
    `return_dropout_mask`.
    """
    if x1 is not None and rowscale is not None:
        raise _checks.ArgumentError("layer_norm_fn: rowscale is not supported beside x1")
    outputs, summed, masks = run(
        Sum(x, x1, residual, residual_in_fp32, dropout_p, return_dropout_mask, rowscale),
        [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)],
        is_rms_norm, (out, residual_out), eps=eps, weight_offset=float(zero_centered_weight),
        out_dtype=out.dtype if out is not None else out_dtype or x.dtype,
    )  # fmt: skip
    return packed(outputs + [summed] * prenorm + masks * return_dropout_mask)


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
    """`layer_norm_fn` with no centring."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, True, return_dropout_mask, out_dtype, out,
        residual_out,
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
    """A linear layer on `layer_norm_fn`'s result, then the sum if `prenorm`."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    terms = Sum(x, None, residual, residual_in_fp32, 0.0, False)
    [y], summed, _ = run(terms, [(norm_weight, norm_bias)], is_rms_norm, eps=eps, out_dtype=dtype)
    bias = None if linear_bias is None else linear_bias.to(dtype)
    return packed([nn.functional.linear(y, linear_weight.to(dtype), bias)] + [summed] * prenorm)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """In x's dtype."""
    return plain.layer_norm(x, x.shape[-1], weight, bias, epsilon, out_dtype=x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """In x's dtype."""
    return plain.rms_norm(x, x.shape[-1], weight, epsilon, out_dtype=x.dtype)


class _Norm(nn.Module):
    __constants__ = ["_is_rms"]  # For TorchScript.
    _is_rms = True
    zero_centered_weight = False
    if TYPE_CHECKING:
        eps: float
        bias: nn.Parameter | None

    def _scripted(self, x: Tensor, has_more: bool, offset: float) -> Tensor:
        if has_more:
            raise RuntimeError(
                "under TorchScript, call the add_ function for a residual or dropout"
            )
        shape, weight = x.shape[-1:], self.weight
        if self._is_rms:
            return plain.rms_norm(
                x, shape, weight, self.eps, weight_offset=offset, out_dtype=x.dtype
            )
        return plain.layer_norm(x, shape, weight, self.bias, self.eps, out_dtype=x.dtype)

    def _create(self, hidden_size: int, has_bias: bool, device: Any, dtype: Any) -> None:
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
        self._create(hidden_size, False, device, dtype)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor:
        share = self.drop.p if self.drop is not None else 0.0
        share = share if self.training else 0.0
        if torch.jit.is_scripting():
            has_more = residual is not None or prenorm or share > 0
            return self._scripted(x, has_more, float(self.zero_centered_weight))
        else:
            return rms_norm_fn(
                x, self.weight, None, residual, eps=self.eps, dropout_p=share, prenorm=prenorm,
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
        self._create(hidden_size, not self._is_rms, device, dtype)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Tensor:
        share = float(self.p) if self.training else 0.0
        if torch.jit.is_scripting():
            return self._scripted(x0, residual is not None or self.prenorm or share > 0, 0.0)
        else:
            function = dropout_add_rms_norm if self._is_rms else dropout_add_layer_norm
            return function(
                x0, residual, self.weight, self.bias, share, self.eps,
                prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32,
            )  # fmt: skip


class DropoutAddRMSNorm(DropoutAddLayerNorm):
    """`dropout_add_rms_norm` as a module."""

    _is_rms = True
