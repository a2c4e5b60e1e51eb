"""RMSNorm with a gate before or after it."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._op import route
from .._op.reference import Stage, stepped, wide_dtype
from .._op.signature import (
    Call,
)
from . import _checks
from ._common import Rounding, checked_call, grouped, reshaped
from ._tracers import one_node


@one_node
def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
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
        activation: "silu" or "sigmoid", taken in float32.
        group_size: Gives each group of this many channels its own statistics (Mamba2).
        rounding: "stepwise" is `((weight * n.to(x.dtype)) * act(gate.float())).to(x.dtype)`, or
            with `gate_first`, `weight * n.to(x.dtype)`.

    The other options are `rms_norm`'s, except that `dim` can only be the last dimension.
    Hazard: `in_place=True` corrupts an output gradient that anything else reads.
    """
    caller = "gated_rms_norm"
    _checks.has_rows(caller, x)
    gate = _checks.full_size(caller, "gate", gate, x)
    _checks.no_dim(caller, x, dim)
    _checks.choice(caller, "activation", activation, ("silu", "sigmoid"))
    _checks.group_size(caller, group_size, x.shape[-1])
    call = checked_call(
        caller, x, (x.shape[-1],), weight, bias, eps, rounding=rounding, out_dtype=out_dtype,
        weight_offset=weight_offset, promotes=None if gate_first else (),
        gate=gate, activation=activation, gate_first=bool(gate_first),
    )  # fmt: skip
    if group_size is not None and group_size != x.shape[-1]:
        call = grouped(call, group_size)
    return reshaped(route.run(call, in_place)[0], x.shape)


class _Gate(Stage):
    position = 1

    def applies(self, call: Call) -> bool:
        return call.gate is not None

    def before(self, call: Call, x: Tensor) -> Tensor:
        return x * self._factor(call) if call.gate_first else x

    def after(self, call: Call, y: Tensor) -> Tensor:
        return y if call.gate_first else stepped(call, y * self._factor(call))

    def _factor(self, call: Any) -> Tensor:
        gate = call.gate.to(wide_dtype(call))
        return F.silu(gate) if call.activation == "silu" else torch.sigmoid(gate)
