"""The one computation behind all of flash-attention's norm functions.

They all normalise `dropout(x * rowscale * layerscale) + dropout(x1) + residual`, once or twice, and
differ in which terms and results they offer. The usual calls are one kernel of ours. PyTorch does
the rest: a second branch, both scales together, and dropout whose mask must be returned.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._op.derivatives import needs_derivative
from ..functional import _checks, _dropout, add, plain


class Sum(NamedTuple):
    """The terms of the sum that is normalised, under flash-attention's names."""

    x: Tensor
    residual: Tensor | None
    residual_in_fp32: bool  # The sum is float32 if this is set and there is no residual yet.
    x1: Tensor | None = None  # A block with parallel attention and MLP has this second branch.
    dropout_p: float = 0.0
    return_dropout_mask: bool = False
    rowscale: Tensor | None = None
    layerscale: Tensor | None = None


class Results(NamedTuple):
    out: Tensor
    out1: Tensor | None  # This is the second norm, if there is a `weight1`.
    summed: Tensor
    # These are the masks of x and x1. Each is None if PyTorch did not run its dropout.
    mask: Tensor | None
    mask1: Tensor | None


def add_and_norm(
    terms: Sum,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    is_rms: bool,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
    **options: Any,
) -> Results:
    """Adds the terms and normalises their sum. The `options` go on to our functions."""
    x, x1, residual, dropout_p = terms.x, terms.x1, terms.residual, terms.dropout_p
    _checks.has_rows("flash_attn", x)
    width = x.shape[-1]
    if residual is not None:
        summed_dtype = residual.dtype
    else:
        summed_dtype = torch.float32 if terms.residual_in_fp32 else x.dtype

    # The kernels take one scale, and one branch, and store no mask.
    scale, mask, mask1 = terms.layerscale, None, None
    if terms.rowscale is not None:
        rowscale = terms.rowscale.reshape(*x.shape[:-1], 1)
        if scale is None:
            scale = rowscale
        else:
            x = x * rowscale.float()
    has_dropout = _dropout.probability("flash_attn", dropout_p) > 0
    if has_dropout and (terms.return_dropout_mask or x1 is not None):
        x, mask = torch.native_dropout(x.float(), dropout_p, True)
        if x1 is not None:
            x1, mask1 = torch.native_dropout(x1.float(), dropout_p, True)
        dropout_p = 0.0
    if x1 is not None:
        x = x.float() + x1

    # flash-attention writes to `out` and `residual_out` in training too. Our functions do not, so
    # in training the results are copied there afterwards.
    tensors = (x, residual, scale, out, residual_out, weight, bias)
    has_buffers = out is not None or residual_out is not None
    is_training = has_buffers and any(t is not None and needs_derivative(t) for t in tensors)
    direct_out = None if is_training else out
    norm: Any = plain.rms_norm if is_rms else plain.layer_norm
    is_x_alone = residual is None and scale is None and not dropout_p and x is terms.x
    if is_x_alone and x.dtype == summed_dtype:
        summed = x if residual_out is None else residual_out.copy_(x)
        normed = norm(x, width, weight=weight, bias=bias, out=direct_out, **options)
    else:
        add_norm: Any = add.add_rms_norm if is_rms else add.add_layer_norm
        normed, summed = add_norm(
            x, residual, width, weight=weight, bias=bias, branch_scale=scale,
            residual_dtype=summed_dtype, dropout_p=dropout_p,
            out=direct_out, residual_out=None if is_training else residual_out, **options,
        )  # fmt: skip
    if out is not None and out is not normed:
        normed = out.copy_(normed)
    if residual_out is not None and residual_out is not summed:
        summed = residual_out.copy_(summed)
    out1 = None if weight1 is None else norm(summed, width, weight=weight1, bias=bias1, **options)
    return Results(normed, out1, summed, mask, mask1)


def one_or_tuple(results: list) -> Any:
    """flash-attention returns a lone result as it is, and several as a tuple."""
    return results[0] if len(results) == 1 else tuple(results)
