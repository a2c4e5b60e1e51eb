"""flash-attention's `dropout_add_*` functions. `fusednorm.compat.flash_attn` exports them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._op.signature import ArgumentError
from ._flash_sum import Sum, packed, run


def _single(is_rms: bool) -> Any:
    def dropout_add_norm(
        x0: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        epsilon: float,
        rowscale: Tensor | None = None,
        layerscale: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> Any:
        """The norm of `dropout(x0 * rowscale * layerscale) + residual`, its sum and its mask."""
        terms = Sum(
            x0,
            None,
            residual,
            residual_in_fp32,
            dropout_p,
            return_dropout_mask,
            rowscale,
            layerscale,
        )
        outputs, summed, masks = run(
            terms, [(weight, bias)], is_rms, eps=epsilon, out_dtype=x0.dtype
        )
        masks = [_as_bytes(masks[0], x0)] if return_dropout_mask else []
        return packed(outputs + [summed] * prenorm + masks)

    return dropout_add_norm


def _parallel(is_rms: bool) -> Any:
    def dropout_add_norm_parallel_residual(
        x0: Tensor,
        x1: Tensor | None,
        residual: Tensor | None,
        weight0: Tensor,
        bias0: Tensor | None,
        weight1: Tensor | None,
        bias1: Tensor | None,
        dropout_p: float,
        epsilon: float,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> tuple[Any, ...]:
        """As `layer_norm_fn`, but an absent second norm is returned as None."""
        outputs, summed, masks = run(
            Sum(x0, x1, residual, residual_in_fp32, dropout_p, return_dropout_mask),
            [(weight0, bias0)] if weight1 is None else [(weight0, bias0), (weight1, bias1)],
            is_rms, eps=epsilon, out_dtype=x0.dtype,
        )  # fmt: skip
        masks = [_as_bytes(mask, x0) for mask in masks] if return_dropout_mask else []
        return (*[*outputs, None][:2], *[summed] * prenorm, *masks)

    return dropout_add_norm_parallel_residual


def _subset(norm: Any) -> Any:
    def dropout_add_norm_subset(
        x0: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        epsilon: float,
        layerscale: Tensor | None = None,
        x0_subset: Tensor | None = None,
        out_subset: Tensor | None = None,
        rowscale_const: float = 1.0,
        out_numrows: int = 0,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> Any:
        """For DropPath, where x0 and the output hold only some of the sum's rows.

        A subset gives each row of the sum its place there, counted from 1, or else 0.
        """
        options = (prenorm, residual_in_fp32, return_dropout_mask)
        if x0_subset is None and out_subset is None:
            return norm(x0, residual, weight, bias, dropout_p, epsilon, None, layerscale, *options)
        if x0_subset is None or out_subset is None:
            raise ArgumentError("flash_attn: give both x0_subset and out_subset, or neither")
        rows = F.pad(x0.flatten(0, -2), (0, 0, 1, 0))
        x = rows.index_select(0, x0_subset.flatten()).view(-1, *x0.shape[1:])
        scale = (torch.ones_like(weight) if layerscale is None else layerscale).float()
        results = norm(
            x, residual, weight, bias, dropout_p, epsilon, None, scale * rowscale_const, *options
        )
        out, *rest = results if isinstance(results, tuple) else (results,)
        if return_dropout_mask:
            rest[-1] = _chosen(rest[-1], x0_subset, len(rows) - 1)
        return packed([_chosen(out, out_subset, out_numrows), *rest])

    return dropout_add_norm_subset


def _chosen(tensor: Tensor, subset: Tensor, count: int) -> Tensor:
    rows = tensor.new_zeros(count + 1, tensor.shape[-1])
    rows = rows.index_copy(0, subset.flatten().long(), tensor.flatten(0, -2))
    return rows[1:].view(-1, *tensor.shape[1:])


def _as_bytes(mask: Tensor | None, x: Tensor) -> Tensor:
    return torch.ones_like(x, dtype=torch.uint8) if mask is None else mask.to(torch.uint8)


dropout_add_layer_norm, dropout_add_rms_norm = _single(False), _single(True)
dropout_add_layer_norm_parallel_residual = _parallel(False)
dropout_add_rms_norm_parallel_residual = _parallel(True)
dropout_add_layer_norm_subset = _subset(dropout_add_layer_norm)
dropout_add_rms_norm_subset = _subset(dropout_add_rms_norm)
