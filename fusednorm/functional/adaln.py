"""The adaptive LayerNorm of diffusion transformers, which scales and shifts a norm's output.

The scale and shift are activations, which may differ by sample, frame or token. _modulation.py
lines them up with the input.
"""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._op import route
from .._op.reference import Stage, round_step
from .._op.signature import ArgumentError, Call
from . import _checks, _modulation
from ._common import Rounding, checked_call, reshaped
from ._tracers import one_node
from .add import residual_fields


@one_node
def adaln_modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    frame_seqlen: int | None = None,
    eps: float = 1e-6,
    add_one_to_scale: bool = True,
    *,
    norm: Literal["layer", "rms"] = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    rounding: Rounding = "stepwise",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(n(x) * weight + bias) * (1 + scale) + shift`, the adaLN of diffusion transformers.

    Args:
        x: [B, L, C], or any other rank from 2.
        scale, shift: Per sample ([B, C] or [B, 1, C]), per token ([B, L, C]), or per frame
            ([B, F, 1, C] with `L = F * frame_seqlen`). B may be 1. Views are read in place.
            Beside another rank, a 2-D one is per sample, and one of x's rank broadcasts.
        add_one_to_scale: If false, the factor is `scale` itself.
        norm: "layer" or "rms".
        rounding: "stepwise" rounds as the eager chain does: the norm's output, `1 + scale`, the
            product, the sum. "once" computes in float32 and rounds at the end.
        out_dtype: The output's dtype; by default x's.
    """
    _checks.float_tensor("adaln_modulate", "x", x)
    out, _ = _modulate(
        "adaln_modulate", x, scale=scale, shift=shift, frame_seqlen=frame_seqlen,
        add_one_to_scale=add_one_to_scale, norm=norm, weight=weight, bias=bias, eps=eps,
        rounding=rounding, out_dtype=out_dtype,
    )  # fmt: skip
    return out


@one_node
def add_adaln_modulate(
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    frame_seqlen: int | None = None,
    eps: float = 1e-6,
    add_one_to_scale: bool = True,
    *,
    branch_scale: Tensor | float | None = None,
    residual_dtype: torch.dtype | None = None,
    norm: Literal["layer", "rms"] = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    rounding: Rounding = "stepwise",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(adaln_modulate(summed, ...), summed)`, where `summed = residual + x * branch_scale`.

    `branch_scale` and `residual_dtype` are as in `add_layer_norm`. The first output has x's dtype.
    """
    caller = "add_adaln_modulate"
    _checks.float_tensor(caller, "x", x)
    return _modulate(
        caller, x, scale=scale, shift=shift, frame_seqlen=frame_seqlen,
        add_one_to_scale=add_one_to_scale, norm=norm, weight=weight, bias=bias, eps=eps,
        rounding=rounding, out_dtype=out_dtype, branch_scale=branch_scale,
        **residual_fields(caller, x, residual, residual_dtype),
    )  # fmt: skip


def _modulate(
    caller: str,
    x: Tensor,
    *,
    scale: Any,
    shift: Any,
    frame_seqlen: Any,
    add_one_to_scale: bool,
    norm: str,
    branch_scale: Any = None,
    **options: Any,
) -> tuple[Tensor, Any]:
    """Returns (out, summed) for both functions. The `options` go on to `checked_call`."""
    if x.dim() < 2 or (x.dim() != 3 and frame_seqlen is not None):
        wanted = "[B, ..., C]" if frame_seqlen is None else "[B, L, C] to have frames"
        raise ArgumentError(f"{caller}: x has shape {list(x.shape)}, but must be {wanted}")
    _checks.choice(caller, "norm", norm, ("layer", "rms"))
    named = {"scale": scale, "shift": shift, "branch_scale": branch_scale}
    frames = _modulation.frame_shape(caller, x, frame_seqlen, named) if x.dim() == 3 else None
    scale = _modulation.line_up(caller, "scale", scale, x, frames)
    if shift is not None:
        shift = _modulation.line_up(caller, "shift", shift, x, frames)
    full_shape = (x.shape[0], *frames, x.shape[2]) if frames else x.shape
    scale, shift = _in_one_shape(scale, shift, full_shape)
    call = checked_call(
        caller, x, (x.shape[-1],), promoted_by=(), centre=norm == "layer",
        scale=scale, shift=shift, scale_offset=1.0 if add_one_to_scale else 0.0, **options,
    )  # fmt: skip
    call = _modulation.in_frames(call, frames)
    if branch_scale is not None:
        route.check_limits(caller, x, x.shape[-1:])
        if not _modulation.is_number(branch_scale):
            branch_scale = _modulation.line_up(caller, "branch_scale", branch_scale, x, frames)
        call = _modulation.with_branch_scale(call, branch_scale)
    out, _, summed = route.run(call)
    if frames and summed is not None:
        summed = summed.flatten(1, 2)
    return reshaped(out, x.shape), summed


def _in_one_shape(
    scale: Tensor, shift: Tensor | None, full_shape: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    """Expands the scale and shift to one shape that the kernels can address, with every column.

    Both must already broadcast to `full_shape`, which is the shape that x has in the call.
    """
    if shift is not None and shift.shape != scale.shape:
        scale, shift = torch.broadcast_tensors(scale, shift)
    if not _modulation.is_addressable(scale.shape):
        shape = full_shape
    elif scale.shape[-1] != full_shape[-1]:
        shape = (*scale.shape[:-1], full_shape[-1])
    else:
        return scale, shift
    return scale.expand(shape), None if shift is None else shift.expand(shape)


class _Modulate(Stage):
    position = 2
    keeps_affine_wide = True  # In the eager chain, torch's norm applies the weight and bias itself.

    def applies(self, call: Call) -> bool:
        return call.scale is not None

    def after(self, call: Any, y: Tensor) -> Tensor:
        scale = call.scale if call.step_dtype else call.scale.to(y.dtype)
        y = y * (scale + call.scale_offset if call.scale_offset else scale)
        return round_step(call, y if call.shift is None else y + call.shift)
