"""Lines up adaLN's scale and shift, and a residual branch's scale, with an input of [B, ..., C].

Such an operand may have a value per sample ([B, C]), per token ([B, L, C]) or per video frame
([B, F, 1, C], where L = F * S). The kernels know only ordinary broadcasting, so the functions here
take views that turn each case into that. For frames, the input itself is viewed as [B, F, S, C],
and `frames` is the pair (F, S). It is None if no operand is per frame.
"""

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
    """Returns (F, S) for an x of [B, L, C] if any of the named operands is per frame, or None."""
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
            continue  # An operand with one frame fits any division into frames.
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
    """Checks an operand, and returns a view that broadcasts against x, or against x in frames."""
    _checks.operand(caller, name, tensor, x)
    shape, rank = tensor.shape, tensor.dim()
    batch, length, width = x.shape[0], x.shape[-2], x.shape[-1]
    if x.dim() != 3 and rank > 2 and rank != x.dim():
        raise ArgumentError(
            f"{caller}: {name} has shape {list(shape)}, but must be [B, C] or have the rank of the "
            f"input's shape {list(x.shape)}"
        )
    if rank == 4 and x.dim() == 3:  # The operand is per frame.
        target = (batch, *(frames or (1, length)), width)
        if not _checks.broadcasts(shape, target):
            raise ArgumentError(
                f"{caller}: {name} has shape {list(shape)}, which does not broadcast to the "
                f"input's shape {list(x.shape)} in frames, {list(target)}"
            )
        return tensor if frames else tensor.squeeze(1)
    if rank == 2:  # The operand is per sample.
        if not _checks.broadcasts(shape, (batch, width)):
            raise ArgumentError(
                f"{caller}: {name} has shape {list(shape)}, and with two dimensions it is per "
                f"sample, but the input has shape {list(x.shape)}. Per token it is "
                f"{'[1, L, C]' if x.dim() == 3 else 'of that rank'}"
            )
        for _ in range(x.dim() - 2):
            tensor = tensor.unsqueeze(1)
    if not _checks.broadcasts(tensor.shape, x.shape):
        raise _checks.broadcast_error(caller, name, shape, x)
    if frames is None or tensor.dim() < 2:
        return tensor
    # Another operand is per frame, so this one's token dimension must become two, as x's will.
    return tensor.unflatten(-2, frames) if tensor.shape[-2] == length else tensor.unsqueeze(-2)


def in_frames(call: Call, frames: tuple[int, int] | None) -> Call:
    """Returns the call with x and the residual viewed as [B, F, S, C], if there are frames."""
    if frames is None:
        return call
    x = subclasses.unsharded(call.x, 1, 2).unflatten(1, frames)
    residual, weight, bias = call.residual, call.weight, call.bias
    if residual is not None:
        residual = subclasses.unsharded(residual, 1, 2).unflatten(1, frames)
    # ExpandedWeights have become [B, 1, C], and need the new dimension too.
    if weight is not None and weight.dim() != 1:
        weight = weight[:, None]
    if bias is not None and bias.dim() != 1:
        bias = bias[:, None]
    return replaced(call, x=x, residual=residual, weight=weight, bias=bias)


def with_branch_scale(call: Call, scale: Any) -> Call:
    """Returns the call with its x multiplied by `scale`, a number or a lined-up tensor.

    The kernels do that where they can address the scale. Otherwise PyTorch multiplies first.
    """
    # Under Dynamo a number may be symbolic, and the operator takes only a constant.
    if isinstance(scale, (int, float)) and not torch.compiler.is_dynamo_compiling():
        return replaced(call, branch_gain=float(scale))
    if isinstance(scale, Tensor) and scale.dim() == 0:
        # In eager code a 0-d tensor does not promote the product, so here it must not either.
        dtype = call.step_dtype or torch.promote_types(call.x.dtype, torch.float32)
        scale = scale.to(dtype).reshape(1)
    if isinstance(scale, Tensor) and is_addressable(scale.shape):
        # The kernels address three dimensions of rows. If x has more, some must merge, which they
        # may not if this scale and adaLN's broadcast in different ways.
        has_one_pattern = call.scale is None or scale.dim() < 2 or call.scale.shape == scale.shape
        if has_one_pattern or call.x.dim() <= 4:
            return replaced(call, branch_scale=scale)
    x = call.x if call.step_dtype else call.x.to(torch.promote_types(call.x.dtype, torch.float32))
    return replaced(call, x=x * scale)


def is_number(branch_scale: Any) -> bool:
    return not isinstance(branch_scale, Tensor) and isinstance(branch_scale, _NUMBERS)


def is_addressable(shape: Sequence[int]) -> bool:
    """Whether the kernels can take a scale or shift of this shape.

    They can if the leading dimensions that it varies along are adjacent. So [B, F, 1, C] is
    addressable, and [B, 1, S, C] is not.
    """
    if len(shape) < 4:
        return len(shape) > 0
    varying = [index for index in range(len(shape) - 1) if shape[index] != 1]
    return not varying or varying[-1] - varying[0] == len(varying) - 1
