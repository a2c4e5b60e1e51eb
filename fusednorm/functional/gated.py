"""A product with an activation of a second tensor, the gate: before a norm, after it, or alone."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .._op import route, subclasses
from .._op.permutations import inverse
from .._op.reference import Stage, activated, round_step, wide_dtype
from .._op.signature import MAX_WIDTH_WITHOUT_NORM, Call, replaced
from . import _checks
from ._common import Rounding, checked_call, grouped, reshaped
from ._tracers import one_node

GateActivation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu"]


@one_node
def gated_rms_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: Literal["silu", "sigmoid"] = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    bias: Tensor | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor:
    """`rms_norm(x) * act(gate)` (Qwen3-Next), or with `gate_first`, `rms_norm(x * act(gate))`.

    Args:
        gate: None leaves the norm alone, in its groups.
        activation: "silu" or "sigmoid", taken in float32.
        group_size: Gives each group of this many channels its own statistics (Mamba2).
        rounding: "stepwise" is `((weight * n.to(x.dtype)) * act(gate.float())).to(x.dtype)`, or
            with `gate_first`, `weight * n.to(x.dtype)`.

    The other options are `rms_norm`'s, except that `dim` can only be the last dimension.
    Hazard: `in_place=True` corrupts an output gradient that anything else reads.
    """
    return _gated(
        "gated_rms_norm", x, gate, centre=False, weight=weight, bias=bias, eps=eps,
        activation=activation, gate_first=gate_first, group_size=group_size, dim=dim,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, in_place=in_place,
    )  # fmt: skip


@one_node
def gated_layer_norm(
    x: Tensor,
    gate: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Literal["silu", "sigmoid"] = "silu",
    gate_first: bool = False,
    group_size: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor:
    """`layer_norm(x) * act(gate)`, or with `gate_first`, `layer_norm(x * act(gate))`.

    The options are `gated_rms_norm`'s.
    """
    return _gated(
        "gated_layer_norm", x, gate, centre=True, weight=weight, bias=bias, eps=eps,
        activation=activation, gate_first=gate_first, group_size=group_size, dim=None,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype, in_place=in_place,
    )  # fmt: skip


@one_node
def gated_activation(
    x: Tensor,
    gate: Tensor,
    *,
    activation: GateActivation = "silu",
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x * act(gate)`, as in SwiGLU and GeGLU. Backward recomputes the activation.

    Args:
        x, gate: They have one shape. Halves of a packed projection are read where they lie, and the
            result has x's memory format.
        activation: "silu", "sigmoid", "gelu", "gelu_tanh" or "relu".
        rounding: "stepwise" rounds as the eager expression does, and returns its dtype.
    """
    caller = "gated_activation"
    _checks.has_rows(caller, x)
    _checks.choice(caller, "activation", activation, get_args(GateActivation))
    gate = _checks.full_size(caller, "gate", gate, x)
    call = checked_call(
        caller, x, (x.shape[-1],), None, None, 0.0, rounding=rounding, out_dtype=out_dtype,
        promoted_by=(gate,), gate=gate, activation=activation, normalises=False,
    )  # fmt: skip
    if subclasses.is_distributed(x):
        return route.run(call)[0]
    if x.stride(-1) == 1 or x.dim() == 1:
        return in_longer_rows(route.run, call)
    order = _by_falling_stride(x)
    out = in_longer_rows(route.run, replaced(call, x=x.permute(order), gate=gate.permute(order)))
    return out.permute(inverse(order))


def in_longer_rows(run: Callable[[Call], Any], call: Any) -> Tensor:
    """Runs a call of x and a gate alone. It joins rows that are short, or not whole vectors."""
    x, gate = call.x, call.gate
    while x.dim() > 1 and (x.shape[-1] % 8 or x.shape[-1] < 64) and _can_merge(x, gate):
        x, gate = x.flatten(-2), gate.flatten(-2)
    return reshaped(run(replaced(call, x=x, gate=gate))[0], call.x.shape)


def _by_falling_stride(x: Tensor) -> list[int]:
    """This is an insertion sort, because Dynamo cannot trace `sorted` over symbolic strides."""
    order: list[int] = []
    for dim in range(x.dim()):
        order.insert(len([d for d in order if x.stride(d) >= x.stride(dim)]), dim)
    return order


def _can_merge(x: Tensor, gate: Tensor) -> bool:
    is_short = x.shape[-2] * x.shape[-1] <= MAX_WIDTH_WITHOUT_NORM
    return is_short and all(t.stride(-2) == t.shape[-1] * t.stride(-1) for t in (x, gate))


def _gated(
    caller: str,
    x: Tensor,
    gate: Any,
    *,
    activation: Any,
    gate_first: bool,
    group_size: Any,
    dim: Any,
    in_place: bool,
    **options: Any,
) -> Tensor:
    """Runs both functions. The `options` go on to `checked_call`."""
    _checks.has_rows(caller, x)
    _checks.dim_is_last(caller, x, dim)
    _checks.choice(caller, "activation", activation, ("silu", "sigmoid"))
    _checks.group_size(caller, group_size, x.shape[-1])
    if gate is not None:
        options["gate"] = _checks.full_size(caller, "gate", gate, x)
        options["activation"] = activation
        options["gate_first"] = bool(gate_first)
        if not gate_first:  # The eager expression then ends in a cast to x's dtype.
            options["promoted_by"] = ()
    call = checked_call(caller, x, (x.shape[-1],), **options)
    if group_size is not None and group_size != x.shape[-1]:
        call = grouped(call, group_size)
    out, _, _ = route.run(call, in_place)
    return reshaped(out, x.shape)


class _Gate(Stage):
    position = 1

    def applies(self, call: Call) -> bool:
        return call.gate is not None

    def before(self, call: Call, x: Tensor) -> Tensor:
        return x * self._factor(call) if call.gate_first else x

    def after(self, call: Any, y: Tensor) -> Tensor:
        if call.step_dtype and not call.normalises:
            return y * activated(call.gate, call.activation)
        return y if call.gate_first else round_step(call, y * self._factor(call))

    def _factor(self, call: Any) -> Tensor:
        return activated(call.gate.to(wide_dtype(call)), call.activation)
