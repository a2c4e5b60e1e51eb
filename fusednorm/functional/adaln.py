"""The adaptive LayerNorm of diffusion transformers."""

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
    _checks.first_tensor("adaln_modulate", "x", x)
    return _modulate(
        "adaln_modulate", x, (scale, shift, None), frame_seqlen, norm, weight=weight, bias=bias,
        eps=eps, scale_offset=float(bool(add_one_to_scale)), rounding=rounding, out_dtype=out_dtype,
    )[0]  # fmt: skip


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
    _checks.first_tensor(caller, "x", x)
    return _modulate(
        caller, x, (scale, shift, branch_scale), frame_seqlen, norm, weight=weight, bias=bias,
        eps=eps, scale_offset=float(bool(add_one_to_scale)), rounding=rounding,
        out_dtype=out_dtype, **residual_fields(caller, x, residual, residual_dtype),
    )  # fmt: skip


def _modulate(
    caller: str, x: Tensor, factors: tuple, frame_seqlen: Any, norm: str, **fields: Any
) -> tuple[Tensor, Any]:
    scale, shift, branch_scale = factors
    if x.dim() < 2 or (x.dim() != 3 and frame_seqlen is not None):
        wanted = "[B, ..., C]" if frame_seqlen is None else "[B, L, C] to have frames"
        raise ArgumentError(f"{caller}: x has shape {list(x.shape)}, but must be {wanted}")
    _checks.choice(caller, "norm", norm, ("layer", "rms"))
    named = {"scale": scale, "shift": shift, "branch_scale": branch_scale}
    frames = _modulation.frame_shape(caller, x, frame_seqlen, named) if x.dim() == 3 else None
    scale = _modulation.line_up(caller, "scale", scale, x, frames)
    if shift is not None:
        shift = _modulation.line_up(caller, "shift", shift, x, frames)
    full = (x.shape[0], *frames, x.shape[2]) if frames else x.shape
    fields["scale"], fields["shift"] = _scale_and_shift(scale, shift, full)
    call = checked_call(caller, x, (x.shape[-1],), promotes=(), centre=norm == "layer", **fields)
    call = _modulation.in_frames(call, frames)
    if branch_scale is not None:
        route.check_limits(caller, x, x.shape[-1:])
        if not _modulation.is_number(branch_scale):
            branch_scale = _modulation.line_up(caller, "branch_scale", branch_scale, x, frames)
        call = _modulation.with_branch_scale(call, branch_scale)
    out, _, summed = route.run(call)
    return reshaped(out, x.shape), summed.flatten(1, 2) if frames and summed is not None else summed


def _scale_and_shift(
    scale: Tensor, shift: Tensor | None, full: Sequence[int]
) -> tuple[Tensor, Tensor | None]:
    """Both in one shape that the kernels address. They must already broadcast against `full`."""
    if shift is not None and shift.shape != scale.shape:
        scale, shift = torch.broadcast_tensors(scale, shift)
    if not _modulation.is_addressable(scale.shape):
        shape = full
    elif scale.shape[-1] != full[-1]:
        shape = (*scale.shape[:-1], full[-1])
    else:
        return scale, shift
    return scale.expand(shape), None if shift is None else shift.expand(shape)


class _Modulate(Stage):
    position, keeps_affine_wide = 2, True

    def applies(self, call: Call) -> bool:
        return call.scale is not None

    def after(self, call: Any, y: Tensor) -> Tensor:
        scale = call.scale if call.step_dtype else call.scale.to(y.dtype)
        y = y * (scale + call.scale_offset if call.scale_offset else scale)
        return round_step(call, y if call.shift is None else y + call.shift)
