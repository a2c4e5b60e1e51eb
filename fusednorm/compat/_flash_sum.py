"""The sum and norm that all of flash-attention's functions compute."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._op.derivatives import needs_derivative
from ..functional import _checks, _dropout, add, plain


class Sum(NamedTuple):
    x: Tensor
    x1: Tensor | None
    residual: Tensor | None
    residual_in_fp32: bool
    dropout_p: float
    returns_masks: bool
    rowscale: Tensor | None = None
    layerscale: Tensor | None = None


def run(
    terms: Sum, parameters: list[tuple], is_rms: bool, given: tuple = (None, None), **options: Any
) -> tuple[list, Tensor, list]:
    """(a norm for each weight and bias, the sum, both masks). The usual calls are one kernel."""
    x, x1, residual, in_fp32, share, returns_masks, rowscale, scale = terms
    _checks.has_rows("flash_attn", x)
    width = x.shape[-1]
    masks: list[Any] = [None, None]
    dtype = residual.dtype if residual is not None else torch.float32 if in_fp32 else x.dtype
    if rowscale is not None:
        rowscale = rowscale.reshape(*x.shape[:-1], 1)
        x, scale = (x, rowscale) if scale is None else (x * rowscale.float(), scale)
    if _dropout.probability("flash_attn", share) and (returns_masks or x1 is not None):
        x, masks[0] = torch.native_dropout(x.float(), share, True)
        if x1 is not None:
            x1, masks[1] = torch.native_dropout(x1.float(), share, True)
        share = 0.0
    if x1 is not None:
        x = x.float() + x1

    norm: Any = plain.rms_norm if is_rms else plain.layer_norm
    add_norm: Any = add.add_rms_norm if is_rms else add.add_layer_norm
    first = {"weight": parameters[0][0], "bias": parameters[0][1], **options}
    # Theirs writes to given tensors in training too.
    read = (x, residual, scale, *given, *parameters[0])
    trains = any(t is not None and needs_derivative(t) for t in read)
    if residual is None and scale is None and not share and x is terms.x and x.dtype == dtype:
        summed = x if given[1] is None else given[1].copy_(x)
        out = norm(x, width, **first, out=None if trains else given[0])
    else:
        first |= {"branch_scale": scale, "residual_dtype": dtype, "dropout_p": share}
        first |= {} if trains else {"out": given[0], "residual_out": given[1]}
        out, summed = add_norm(x, residual, width, **first)
    out, summed = (
        result if target is None or target is result else target.copy_(result)
        for target, result in zip(given, (out, summed), strict=True)
    )
    others = [norm(summed, width, weight=w, bias=b, **options) for w, b in parameters[1:]]
    return [out, *others], summed, masks


def packed(results: list) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
