"""Lines up per-sample, per-frame and per-token operands with an input of [B, ..., C]."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from .._op import subclasses
from .._op.signature import ArgumentError, Call, replaced
from . import _checks

_NUMBERS = (float, int, Real, torch.SymFloat, torch.SymInt)


def frame_shape(
    caller: str, x: Tensor, frame_seqlen: Any, operands: dict[str, Any]
) -> tuple[int, int] | None:
    """(F, frame_seqlen) if any operand is per-frame, which makes x be viewed as [B, F, S, C]."""
    length = x.shape[1]
    if frame_seqlen is not None and (
        not _checks.is_size(frame_seqlen) or frame_seqlen <= 0 or length % frame_seqlen
    ):
        raise ArgumentError(
            f"{caller}: the input has shape {list(x.shape)}, and its length {length} is not a "
            f"multiple of frame_seqlen={frame_seqlen!r}"
        )
    for name, tensor in operands.items():
        if not isinstance(tensor, Tensor) or tensor.dim() != 4:
            continue
        if frame_seqlen is not None:
            return length // frame_seqlen, frame_seqlen
        frames = tensor.shape[1]
        if frames == 1:
            continue  # It fits any division into frames.
        if frames == 0 or length % frames:
            raise ArgumentError(
                f"{caller}: {name} has shape {list(tensor.shape)}, but the length of the input's "
                f"shape {list(x.shape)} is not a multiple of its {frames} frames"
            )
        return frames, length // frames
    return None


def line_up(
    caller: str, name: str, tensor: Tensor, x: Tensor, frames: tuple[int, int] | None
) -> Tensor:
    """A view of `tensor` that broadcasts against x, or against x's frames if there are any."""
    _checks.operand(caller, name, tensor, x)
    shape, rank = tensor.shape, tensor.dim()
    batch, length, width = x.shape[0], x.shape[-2], x.shape[-1]
    if x.dim() != 3 and rank > 2 and rank != x.dim():
        raise ArgumentError(
            f"{caller}: {name} has shape {list(shape)}, but must be [B, C] or have the rank of the "
            f"input's shape {list(x.shape)}"
        )
    if rank == 4 and x.dim() == 3:
        target = (batch, *(frames or (1, length)), width)
        if not _checks.broadcasts(shape, target):
            raise ArgumentError(
                f"{caller}: {name} has shape {list(shape)}, which does not broadcast to the "
                f"input's shape {list(x.shape)} in frames, {list(target)}"
            )
        return tensor if frames else tensor.squeeze(1)
    if rank == 2:
        if not _checks.broadcasts(shape, (batch, width)):
            raise ArgumentError(
                f"{caller}: {name} has shape {list(shape)}, and with two dimensions it is per "
                f"sample, but the input has shape {list(x.shape)}. Per token it is "
                f"{'[1, L, C]' if x.dim() == 3 else 'of that rank'}"
            )
        for _ in range(x.dim() - 2):
            tensor = tensor.unsqueeze(1)
    if not _checks.broadcasts(tensor.shape, x.shape):
        raise _checks.not_broadcast(caller, name, shape, x)
    if frames is None or tensor.dim() < 2:
        return tensor
    return tensor.unflatten(-2, frames) if tensor.shape[-2] == length else tensor.unsqueeze(-2)


def in_frames(call: Call, frames: tuple[int, int] | None) -> Call:
    """With x and the residual as [B, F, S, C]."""
    if frames is None:
        return call
    x, residual = (
        t if t is None else subclasses.unsharded(t, 1, 2).unflatten(1, frames)
        for t in (call.x, call.residual)
    )
    weight, bias = (
        p if p is None or p.dim() == 1 else p[:, None] for p in (call.weight, call.bias)
    )
    return replaced(call, x=x, residual=residual, weight=weight, bias=bias)


def with_branch_scale(call: Call, scale: Any) -> Call:
    """A scale that the kernels cannot address is multiplied here."""
    if isinstance(scale, (int, float)) and not torch.compiler.is_dynamo_compiling():
        return replaced(call, branch_gain=float(scale))
    if isinstance(scale, Tensor) and scale.dim() == 0:
        # It must not widen the product, as it would not in eager code.
        dtype = call.step_dtype or torch.promote_types(call.x.dtype, torch.float32)
        scale = scale.to(dtype).reshape(1)
    if isinstance(scale, Tensor) and is_addressable(scale.shape):
        # Two patterns over four dimensions of rows may need more than three strides.
        is_alone = call.scale is None or scale.dim() < 2 or call.scale.shape == scale.shape
        if is_alone or call.x.dim() <= 4:
            return replaced(call, branch_scale=scale)
    x = call.x if call.step_dtype else call.x.to(torch.promote_types(call.x.dtype, torch.float32))
    return replaced(call, x=x * scale)


def is_number(branch_scale: Any) -> bool:
    return not isinstance(branch_scale, Tensor) and isinstance(branch_scale, _NUMBERS)


def is_addressable(shape: Sequence[int]) -> bool:
    """Whether the leading dimensions that an operand varies along are adjacent."""
    if len(shape) < 4:
        return len(shape) > 0
    varying = [index for index in range(len(shape) - 1) if shape[index] != 1]
    return not varying or varying[-1] - varying[0] == len(varying) - 1
