"""A norm of attention's queries or keys, followed by the rotary position embedding (RoPE).

RoPE rotates pairs of a head's columns by angles that depend on the token's position. The caller
passes the angles' cosines and sines, which this file calls the *tables*.
"""

from typing import Any

import torch
from torch import Tensor

from .._op import route, subclasses
from .._op.reference import Stage
from .._op.signature import ArgumentError, Call, replaced
from . import _checks
from ._common import Rounding, checked_call, reshaped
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
    across_heads: bool = False,
) -> Tensor:
    """`y * cos + turn(y) * sin`, where `y = rms_norm(x)` and `turn` takes a pair (a, b) to (-b, a).

    Args:
        x: Queries or keys, as [B, S, H, D], [B, H, S, D] or any other shape that ends in the head.
            Views of a packed projection are read in place.
        weight: [D], or one for each head, broadcast as the tables are.
        cos, sin: They end in one entry for each rotated column, and otherwise broadcast to x. If
            `rotary_dim` is given, they may instead have one entry for each pair.
        interleaved: Pairs are adjacent columns (Flux), not `rotary_dim / 2` apart (Qwen3, Gemma3).
        rotary_dim: How many columns are rotated; by default all D. The rest are only normalised.
        rounding: "stepwise" rounds as the eager expression does, with `y = weight * n.to(x.dtype)`,
            and returns that expression's dtype.
        across_heads: x is [..., H, D], the statistics span H * D, and `weight` is [H * D] (Wan,
            OLMo 2). Every head is rotated by the same tables.

    The other options are `rms_norm`'s.
    """
    return _rotated(
        "rms_norm_rope", x, centre=False, weight=weight, bias=None, cos=cos, sin=sin, eps=eps,
        interleaved=bool(interleaved), rotary_dim=rotary_dim, weight_offset=weight_offset,
        rounding=rounding, out_dtype=out_dtype, across_heads=across_heads,
    )  # fmt: skip


@one_node
def layer_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float = 1e-5,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    across_heads: bool = False,
) -> Tensor:
    """`y * cos + turn(y) * sin`, where `y = layer_norm(x)`.

    `bias` has any shape that `weight` may. The other arguments are `rms_norm_rope`'s.
    """
    return _rotated(
        "layer_norm_rope", x, centre=True, weight=weight, bias=bias, cos=cos, sin=sin, eps=eps,
        interleaved=bool(interleaved), rotary_dim=rotary_dim, weight_offset=weight_offset,
        rounding=rounding, out_dtype=out_dtype, across_heads=across_heads,
    )  # fmt: skip


def _rotated(
    caller: str,
    x: Tensor,
    *,
    weight: Any,
    bias: Any,
    cos: Any,
    sin: Any,
    rotary_dim: Any,
    across_heads: bool,
    **options: Any,
) -> Tensor:
    """Runs both functions. The `options` go on to `checked_call`."""
    _checks.has_rows(caller, x)
    width = _rotary_width(caller, x, cos, sin, rotary_dim)
    if across_heads:
        _check_heads_share_tables(caller, x, cos, sin)
    else:
        _check_per_head_parameters(caller, x, weight=weight, bias=bias)
    shape = (x.shape[-2] * x.shape[-1],) if across_heads else (x.shape[-1],)
    call = checked_call(
        caller, x, shape, weight, bias, promoted_by=(weight, bias, cos, sin),
        per_head_parameters=not across_heads, **options,
    )  # fmt: skip
    route.check_limits(caller, x, shape)
    if cos.shape[-1] != width:
        cos, sin = _per_column(cos, call.interleaved), _per_column(sin, call.interleaved)
    if across_heads:  # All heads become one row, in which the rotation restarts at each head.
        cos, sin = (table.squeeze(-2) if table.dim() > 1 else table for table in (cos, sin))
        call = replaced(call, x=subclasses.unsharded(x, -2).flatten(-2))
    if width:
        call = replaced(call, cos=cos, sin=sin, head_size=x.shape[-1] if across_heads else 0)
    # An x of [B, H, S, D] is often a transposed view of [B, S, H, D]. Visiting its rows in memory
    # order keeps a token's heads together, so their row of the tables stays in the cache.
    if x.dim() == 4 and x.stride(1) < x.stride(2) and width > 0 and not across_heads:
        call = replaced(
            call, x=_transposed(x), cos=_transposed(cos), sin=_transposed(sin),
            weight=_transposed(call.weight), bias=_transposed(call.bias),
        )  # fmt: skip
        out, _, _ = route.run(call)
        return _transposed(out)
    out, _, _ = route.run(call)
    return reshaped(out, x.shape)


def _per_column(table: Tensor, interleaved: bool) -> Tensor:
    """Widens a table with one entry for each pair, so that both columns of the pair have it."""
    return torch.stack([table, table], -1 if interleaved else -2).flatten(-2)


def _check_heads_share_tables(caller: str, x: Tensor, cos: Tensor, sin: Tensor) -> None:
    if x.dim() < 2 or any(table.dim() > 1 and table.shape[-2] != 1 for table in (cos, sin)):
        raise ArgumentError(
            f"{caller}: across_heads needs x as [..., H, D] and tables as [..., 1, D], but x has "
            f"shape {list(x.shape)}, cos {list(cos.shape)} and sin {list(sin.shape)}"
        )


def _check_per_head_parameters(caller: str, x: Tensor, **parameters: Any) -> None:
    """Checks that the parameters, taken together, vary along at most one leading dimension."""
    varying = set()
    for name, tensor in parameters.items():
        if not isinstance(tensor, Tensor) or tensor.dim() < 2:
            continue
        if not _checks.broadcasts(tensor.shape, x.shape):
            raise _checks.broadcast_error(caller, name, tensor.shape, x)
        varying |= {dim for dim in range(-tensor.dim(), -1) if tensor.shape[dim] != 1}
        if len(varying) > 1:
            raise ArgumentError(
                f"{caller}: {name} has shape {list(tensor.shape)}, but the parameters may differ "
                "only from head to head, as [H, D] or [H, 1, D]"
            )


def _rotary_width(caller: str, x: Tensor, cos: Any, sin: Any, rotary_dim: Any) -> int:
    """Checks both tables, and returns how many columns they rotate."""
    for name, table in (("cos", cos), ("sin", sin)):
        _checks.operand(caller, name, table, x)
        if table.dim() == 0 or not _checks.broadcasts(table.shape[:-1], x.shape[:-1]):
            raise _checks.broadcast_error(caller, name, table.shape, x)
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


def _transposed(tensor: Any) -> Any:
    """Swaps the two dimensions before the last, as they are once broadcast."""
    if tensor is None or tensor.dim() == 1:
        return tensor
    return tensor.transpose(-3, -2) if tensor.dim() > 2 else tensor.unsqueeze(-2)


class _Rotate(Stage):
    position = 4

    def applies(self, call: Call) -> bool:
        return call.cos is not None

    def after(self, call: Any, y: Tensor) -> Tensor:
        width, cos, sin = call.cos.shape[-1], call.cos, call.sin
        if size := call.head_size:
            y = y.unflatten(-1, (y.shape[-1] // size, size))
            cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
        head = y.narrow(-1, 0, width)
        head = head * cos + _turn(head, call.interleaved) * sin
        y = head if width == y.shape[-1] else torch.cat([head, y[..., width:]], -1)
        return y.flatten(-2) if size else y


def _turn(value: Tensor, interleaved: bool) -> Tensor:
    """Turns each pair of columns (a, b) into (-b, a), which is a rotation by a right angle."""
    half = value.shape[-1] // 2
    dim, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    first, second = value.reshape(*value.shape[:-1], *pairs).unbind(dim)
    return torch.stack([-second, first], dim).reshape(value.shape)
