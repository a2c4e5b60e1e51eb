"""The rotary position embedding (RoPE) of attention's queries or keys, after a norm or alone.

RoPE rotates pairs of a head's columns by angles that depend on the token's position. The caller
passes the angles' cosines and sines, which this file calls the *tables*.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._op import pair, route, subclasses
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


@one_node
def qk_norm_rope(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    *,
    positions: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    across_heads: bool = False,
) -> tuple[Tensor, Tensor]:
    """`rms_norm_rope(q, q_weight, cos, sin), rms_norm_rope(k, k_weight, cos, sin)`, in one launch.

    Args:
        q, k: They may differ in their number of heads, their strides and their address.
        positions: int32 or int64, which broadcast to the leading dimensions of q and k, as [T, 1]
            does beside [T, H, D]. The tables are then [P, entries], and the call is that with
            `cos[positions]` and `sin[positions]`. A position outside [0, P) makes its rows NaN.
        out: Two tensors to write the results to, without gradients. Each may be its own input, or
            a slice of a larger tensor.

    The other options are `rms_norm_rope`'s.
    """
    caller = "qk_norm_rope"
    _check_alike(caller, q, k)
    if positions is not None:
        positions = _positions_as_column(caller, positions, q, k)
    calls = [
        _rotating_call(
            caller, x, centre=False, weight=weight, bias=None, cos=cos, sin=sin, eps=eps,
            positions=positions, interleaved=bool(interleaved), rotary_dim=rotary_dim,
            weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
            across_heads=across_heads,
        )
        for x, weight in ((q, q_weight), (k, k_weight))
    ]  # fmt: skip
    if out is None:
        orders = [_MemoryOrder(x, call) for x, call in zip((q, k), calls, strict=True)]
        new_q, new_k = pair.run(orders[0].call, orders[1].call)
        return orders[0].restored(new_q), orders[1].restored(new_k)
    if not isinstance(out, (tuple, list)) or len(out) != 2 or out[0] is None or out[1] is None:
        raise _checks.ArgumentTypeError(f"{caller}: out must be a pair of tensors, for q and k")
    for x, call, given in zip((q, k), calls, out, strict=True):
        _checks.outputs(caller, replaced(call, x=x), given)
    pair.run_into(caller, calls, list(out))
    return out[0], out[1]


@one_node
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x * cos + turn(x) * sin`, where `turn` takes a pair (a, b) to (-b, a).

    This is `rms_norm_rope` without the norm, and has its arguments. Backward keeps no copy of x.
    """
    call = _rotating_call(
        "rope", x, weight=None, bias=None, cos=cos, sin=sin, eps=0.0, interleaved=bool(interleaved),
        rotary_dim=rotary_dim, rounding=rounding, out_dtype=out_dtype, across_heads=False,
        normalises=False,
    )  # fmt: skip
    if call.cos is None:  # No column is rotated.
        return x.to(call.out_dtype, memory_format=torch.contiguous_format, copy=True)
    order = _MemoryOrder(x, call)
    return order.restored(route.run(order.call)[0])


def _rotated(caller: str, x: Tensor, **arguments: Any) -> Tensor:
    order = _MemoryOrder(x, _rotating_call(caller, x, **arguments))
    return order.restored(route.run(order.call)[0])


def _rotating_call(
    caller: str,
    x: Tensor,
    *,
    weight: Any,
    bias: Any,
    cos: Any,
    sin: Any,
    rotary_dim: Any,
    across_heads: bool,
    positions: Any = None,
    **options: Any,
) -> Call:
    """Checks the arguments of any of the functions. The `options` go on to `checked_call`."""
    _checks.has_rows(caller, x)
    width = _rotary_width(caller, x, cos, sin, rotary_dim, positions)
    by_row = {"cos": cos, "sin": sin} if positions is None else {"positions": positions}
    if across_heads:
        _check_heads_share_tables(caller, x, *by_row.values())
    else:
        _check_per_head_parameters(caller, x, weight=weight, bias=bias)
    shape = (x.shape[-2] * x.shape[-1],) if across_heads else (x.shape[-1],)
    call = checked_call(
        caller, x, shape, weight, bias, promoted_by=(weight, bias, cos, sin),
        per_head_parameters=not across_heads, **options,
    )  # fmt: skip
    route.check_limits(caller, x, shape)
    if across_heads:  # All heads become one row, in which the rotation restarts at each head.
        by_row = {name: t.squeeze(-2) if t.dim() > 1 else t for name, t in by_row.items()}
        call = replaced(call, x=subclasses.unsharded(x, -2).flatten(-2))
    if not width:
        return call
    rotation: dict[str, Any] = {"cos": cos, "sin": sin, **by_row}
    if cos.shape[-1] != width:
        cos, sin = packed(rotation["cos"]), packed(rotation["sin"])
        rotation |= {"cos": cos, "sin": sin, "pair_tables": True}
    return replaced(call, head_size=x.shape[-1] if across_heads else 0, **rotation)


def packed(table: Tensor) -> Tensor:
    """Copies a table that has gaps between its entries, which would need the slowest kernels."""
    return table if table.stride(-1) == 1 else table.contiguous()


class _MemoryOrder:
    """Makes a call visit the rows of x as they lie in memory, and gives its result that order.

    An x of [B, H, S, D] is often a transposed view of [B, S, H, D]. In memory order a token's heads
    stay together, and so their row of the tables stays in the cache.
    """

    def __init__(self, x: Tensor, call: Call) -> None:
        self.call, self._shape = call, x.shape
        rotates_heads = call.cos is not None and not call.head_size
        self._is_swapped = rotates_heads and x.dim() == 4 and x.stride(1) < x.stride(2)
        if self._is_swapped:
            by_row = ("cos", "sin") if call.positions is None else ("positions",)
            names = ("x", "weight", "bias", *by_row)
            self.call = replaced(call, **{name: _transposed(getattr(call, name)) for name in names})

    def restored(self, out: Tensor) -> Tensor:
        return _transposed(out) if self._is_swapped else reshaped(out, self._shape)


def _check_alike(caller: str, q: Any, k: Any) -> None:
    _checks.has_rows(caller, q, "q")
    _checks.operand(caller, "k", k, q)
    differences = sum([a != b for a, b in zip(q.shape, k.shape, strict=False)])
    if k.dim() != q.dim() or k.shape[-1] != q.shape[-1] or differences > 1 or k.dtype != q.dtype:
        raise ArgumentError(
            f"{caller}: q has shape {list(q.shape)} and dtype {q.dtype}, and k {list(k.shape)} and "
            f"{k.dtype}, but they may differ only in their number of heads"
        )


def _check_heads_share_tables(caller: str, x: Tensor, *tables: Tensor) -> None:
    """Positions count as a table of one column."""
    if x.dim() < 2 or any(table.dim() > 1 and table.shape[-2] != 1 for table in tables):
        raise ArgumentError(
            f"{caller}: across_heads needs x as [..., H, D] and tables as [..., 1, D], or "
            f"positions as [..., 1], but x has shape {list(x.shape)}, and they have "
            f"{[list(table.shape) for table in tables]}"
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


def _positions_as_column(caller: str, positions: Any, q: Tensor, k: Tensor) -> Tensor:
    """Checks the positions, and gives them a last dimension of 1, as `Call` has them."""
    if not isinstance(positions, Tensor) or positions.dtype not in (torch.int32, torch.int64):
        kind = getattr(positions, "dtype", type(positions).__name__)
        raise _checks.ArgumentTypeError(f"{caller}: positions must be int32 or int64, not {kind}")
    if positions.device != q.device:
        raise ArgumentError(f"{caller}: positions is on {positions.device}, but q is on {q.device}")
    for x in (q, k):
        if not _checks.broadcasts(positions.shape, x.shape[:-1]):
            raise ArgumentError(
                f"{caller}: positions has shape {list(positions.shape)}, which does not broadcast "
                f"to the leading dimensions {list(x.shape[:-1])}"
            )
    return positions.unsqueeze(-1)


def _rotary_width(
    caller: str, x: Tensor, cos: Any, sin: Any, rotary_dim: Any, positions: Any
) -> int:
    """Checks both tables, and returns how many columns they rotate."""
    for name, table in (("cos", cos), ("sin", sin)):
        _checks.operand(caller, name, table, x)
        fits = table.dim() > 0 and _checks.broadcasts(table.shape[:-1], x.shape[:-1])
        if positions is None and not fits:
            raise _checks.broadcast_error(caller, name, table.shape, x)
    if positions is not None and not (cos.dim() == sin.dim() == 2 and len(cos) == len(sin) > 0):
        raise ArgumentError(
            f"{caller}: with positions, cos and sin must both be [P, entries] with P > 0, but they "
            f"have shapes {list(cos.shape)} and {list(sin.shape)}"
        )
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
        cos, sin = call.cos, call.sin
        if call.positions is not None:
            is_valid = (call.positions >= 0) & (call.positions < cos.shape[0])
            rows = torch.where(is_valid, call.positions, 0).squeeze(-1)
            cos, sin = F.embedding(rows, cos), F.embedding(rows, sin)
            y = y * torch.where(is_valid, 1.0, torch.nan).to(y.dtype)
        if call.pair_tables:
            cos, sin = _per_column(cos, call.interleaved), _per_column(sin, call.interleaved)
        width = cos.shape[-1]
        if size := call.head_size:
            y = y.unflatten(-1, (y.shape[-1] // size, size))
            cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
        head = y.narrow(-1, 0, width)
        head = head * cos + _turn(head, call.interleaved) * sin
        y = head if width == y.shape[-1] else torch.cat([head, y[..., width:]], -1)
        return y.flatten(-2) if size else y


def _per_column(table: Tensor, interleaved: bool) -> Tensor:
    """Widens a table with one entry for each pair, so that both columns of the pair have it."""
    both = table.unsqueeze(-1 if interleaved else -2)
    sizes = (*table.shape, 2) if interleaved else (*table.shape[:-1], 2, table.shape[-1])
    return both.expand(sizes).reshape(*table.shape[:-1], 2 * table.shape[-1])


def _turn(value: Tensor, interleaved: bool) -> Tensor:
    """Turns each pair of columns (a, b) into (-b, a), which is a rotation by a right angle."""
    half = value.shape[-1] // 2
    dim, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    first, second = value.reshape(*value.shape[:-1], *pairs).unbind(dim)
    return torch.stack([-second, first], dim).reshape(value.shape)
