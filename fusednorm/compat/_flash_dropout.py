"""flash-attention's `dropout_add_*` functions. `fusednorm.compat.flash_attn` exports them.

There are three kinds, and each exists for LayerNorm and for RMSNorm with the same arguments. So
each kind is written once, inside a function that makes either version.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._op.signature import ArgumentError
from ._flash_sum import Sum, add_and_norm, one_or_tuple


def _make_single(is_rms: bool) -> Any:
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
        """Returns the norm of `dropout(x0 * rowscale * layerscale) + residual`.

        After it come the sum if `prenorm`, and the mask if `return_dropout_mask`.
        """
        terms = Sum(
            x0, residual, residual_in_fp32, dropout_p=dropout_p,
            return_dropout_mask=return_dropout_mask, rowscale=rowscale, layerscale=layerscale,
        )  # fmt: skip
        results = add_and_norm(terms, weight, bias, is_rms=is_rms, eps=epsilon, out_dtype=x0.dtype)
        outputs = [results.out]
        if prenorm:
            outputs.append(results.summed)
        if return_dropout_mask:
            outputs.append(_byte_mask(results.mask, x0))
        return one_or_tuple(outputs)

    return dropout_add_norm


def _make_parallel(is_rms: bool) -> Any:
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
        """Works like `layer_norm_fn`, but returns an absent second norm as None."""
        terms = Sum(
            x0, residual, residual_in_fp32, x1=x1, dropout_p=dropout_p,
            return_dropout_mask=return_dropout_mask,
        )  # fmt: skip
        results = add_and_norm(
            terms, weight0, bias0, is_rms=is_rms, weight1=weight1, bias1=bias1, eps=epsilon,
            out_dtype=x0.dtype,
        )  # fmt: skip
        outputs = [results.out, results.out1]
        if prenorm:
            outputs.append(results.summed)
        if return_dropout_mask:
            outputs += [_byte_mask(results.mask, x0), _byte_mask(results.mask1, x0)]
        return tuple(outputs)

    return dropout_add_norm_parallel_residual


def _make_subset(dropout_add_norm: Any) -> Any:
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
        """Serves DropPath, where x0 and the output hold only some of the sum's rows.

        `x0_subset` and `out_subset` have an entry for each row of the sum. It is that row's index
        in x0 or in the output, counted from 1, or 0 if the row is not there.
        """
        options = {
            "prenorm": prenorm,
            "residual_in_fp32": residual_in_fp32,
            "return_dropout_mask": return_dropout_mask,
        }
        if x0_subset is None and out_subset is None:
            return dropout_add_norm(
                x0, residual, weight, bias, dropout_p, epsilon, layerscale=layerscale, **options
            )
        if x0_subset is None or out_subset is None:
            raise ArgumentError("flash_attn: give both x0_subset and out_subset, or neither")
        # A row of zeros goes first, where the index 0 finds it.
        rows = F.pad(x0.flatten(0, -2), (0, 0, 1, 0))
        x = rows.index_select(0, x0_subset.flatten()).view(-1, *x0.shape[1:])
        scale = torch.ones_like(weight) if layerscale is None else layerscale
        scale = scale.float() * rowscale_const
        results = dropout_add_norm(
            x, residual, weight, bias, dropout_p, epsilon, layerscale=scale, **options
        )
        out, *rest = results if isinstance(results, tuple) else (results,)
        if return_dropout_mask:
            rest[-1] = _rows_in_subset(rest[-1], x0_subset, count=len(rows) - 1)
        return one_or_tuple([_rows_in_subset(out, out_subset, count=out_numrows), *rest])

    return dropout_add_norm_subset


def _rows_in_subset(tensor: Tensor, subset: Tensor, count: int) -> Tensor:
    """Moves each row to its index in `subset`. Those with index 0 land in a row that is cut off."""
    rows = tensor.new_zeros(count + 1, tensor.shape[-1])
    rows = rows.index_copy(0, subset.flatten().long(), tensor.flatten(0, -2))
    return rows[1:].view(-1, *tensor.shape[1:])


def _byte_mask(mask: Tensor | None, x: Tensor) -> Tensor:
    """These functions return masks as uint8, and a mask of ones if nothing was dropped."""
    return torch.ones_like(x, dtype=torch.uint8) if mask is None else mask.to(torch.uint8)


dropout_add_layer_norm = _make_single(is_rms=False)
dropout_add_rms_norm = _make_single(is_rms=True)
dropout_add_layer_norm_parallel_residual = _make_parallel(is_rms=False)
dropout_add_rms_norm_parallel_residual = _make_parallel(is_rms=True)
dropout_add_layer_norm_subset = _make_subset(dropout_add_layer_norm)
dropout_add_rms_norm_subset = _make_subset(dropout_add_rms_norm)
