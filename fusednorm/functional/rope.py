"""QK-norm followed by the rotary position embedding."""

from typing import Any

import torch
from torch import Tensor

from .._op import route
from .._op.reference import Stage
from .._op.signature import (
    ArgumentError,
    Call,
)
from . import _checks
from ._common import Rounding, checked_call
from ._tracers import one_node


@one_node
def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`y * cos + turn(y) * sin`, where `y = rms_norm(x)` and `turn` takes a pair (a, b) to (-b, a).

    Args:
        x: Queries or keys, as [B, S, H, D], [B, H, S, D] or any other shape that ends in the head.
            Views of a packed projection are read in place.
        cos, sin: They end in one entry for each rotated column, and otherwise broadcast to x. If
            `rotary_dim` is given, they may instead have one entry for each pair.
        interleaved: Pairs are adjacent columns (Flux), not `rotary_dim / 2` apart (Qwen3, Gemma3).
        rotary_dim: How many columns are rotated; by default all D. The rest are only normalised.
        rounding: "stepwise" rounds as the eager expression does, with `y = weight * n.to(x.dtype)`,
            and returns that expression's dtype.

    The other options are `rms_norm`'s.
    """
    caller = "rms_norm_rope"
    _checks.has_rows(caller, x)
    width = _rotary_width(caller, x, cos, sin, rotary_dim)
    if cos.shape[-1] != width:  # Both columns of a pair get its entry.
        route.check_limits(caller, x, x.shape[-1:])
        cos, sin = (torch.stack([t, t], -1 if interleaved else -2).flatten(-2) for t in (cos, sin))
    # Heads transposed out of a projection go in memory order, where the tables stay in cache.
    transposes = x.dim() == 4 and x.stride(1) < x.stride(2) and width > 0
    if transposes:
        x, cos, sin = _transposed(x), _transposed(cos), _transposed(sin)
    call = checked_call(
        caller, x, (x.shape[-1],), weight, None, eps, rounding=rounding, out_dtype=out_dtype,
        weight_offset=weight_offset, promotes=(weight, cos, sin), interleaved=bool(interleaved),
        cos=cos if width else None, sin=sin if width else None,
    )  # fmt: skip
    out = route.run(call)[0]
    return _transposed(out) if transposes else out


def _rotary_width(caller: str, x: Tensor, cos: Any, sin: Any, rotary_dim: Any) -> int:
    """Checks both tables, and returns how many columns they rotate."""
    for name, table in (("cos", cos), ("sin", sin)):
        _checks.operand(caller, name, table, x)
        if table.dim() == 0 or not _checks.broadcasts(table.shape[:-1], x.shape[:-1]):
            raise _checks.not_broadcast(caller, name, table.shape, x)
    entries, head = cos.shape[-1], x.shape[-1]
    shapes = f"{caller}: cos has shape {list(cos.shape)} and sin {list(sin.shape)}"
    if sin.shape[-1] != entries or entries > head:
        raise ArgumentError(f"{shapes}, but both must end in one width of at most {head}")
    if rotary_dim is None and entries != head:
        raise ArgumentError(
            f"{shapes}, narrower than the head's {head} columns. Pass rotary_dim={entries} if they "
            f"have one entry a column, or rotary_dim={2 * entries} if they have one a pair"
        )
    width = head if rotary_dim is None else rotary_dim
    if not _checks.is_size(width) or width % 2 or not 0 <= width <= head:
        raise ArgumentError(
            f"{caller}: rotary_dim must be an even int of at most the head's {head}, not {width!r}"
        )
    if entries != width and 2 * entries != width:
        raise ArgumentError(
            f"{shapes}, but rotary_dim={width} needs {width} entries (one a column) or "
            f"{width // 2} (one a pair)"
        )
    return width


def _transposed(tensor: Tensor) -> Tensor:
    """Swaps the two dimensions before the last, as they are once broadcast."""
    return tensor.transpose(-3, -2) if tensor.dim() > 2 else tensor.unsqueeze(-2)


class _Rotate(Stage):
    position = 4

    def applies(self, call: Call) -> bool:
        return call.cos is not None

    def after(self, call: Any, y: Tensor) -> Tensor:
        width = call.cos.shape[-1]
        head = y.narrow(-1, 0, width)
        head = head * call.cos + _turn(head, call.interleaved) * call.sin
        return head if width == y.shape[-1] else torch.cat([head, y[..., width:]], -1)


def _turn(value: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    half = value.shape[-1] // 2
    dim, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    first, second = value.reshape(*value.shape[:-1], *pairs).unbind(dim)
    return torch.stack([-second, first], dim).reshape(value.shape)
