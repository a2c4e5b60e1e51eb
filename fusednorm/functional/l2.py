"""The L2 norm of `F.normalize`."""

import torch
from torch import Tensor

from .._op import reference
from .._op.signature import Call
from . import _checks
from ._common import Rounding
from ._tracers import one_node
from .plain import Activation, activation_fields, run_plain


@one_node
def l2_norm(
    input: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-12,
    *,
    dim: int = -1,
    gain: float = 1.0,
    bias: Tensor | None = None,
    pre_bias: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`act(x / max(‖x‖, eps) * gain * weight + bias)` along `dim`, with `x = input + pre_bias`.

    That is `F.normalize`, with its clamp's gradient too. Autocast has no effect.

    Args:
        weight, bias, pre_bias: [C]. From three dimensions on they may have the ones that line them
            up with the input, as [C, 1, 1] or [1, C, 1, 1] beside an image.
        rounding: "stepwise" rounds as the eager chain does, but with a float32 length.

    The other options are `layer_norm`'s.
    """
    if not getattr(input, "is_nested", False):
        _checks.first_tensor("l2_norm", "input", input)
    dim = _checks.dimension("l2_norm", input, dim)
    weight, bias = (_checks.without_ones(t, input, dim) for t in (weight, bias))
    return run_plain(
        "l2_norm", input, (input.size(dim),), weight, bias, _checks.number("l2_norm", "eps", eps),
        False, dim=None if dim == -1 else dim, l2=True, pre_bias=pre_bias, rounding=rounding,
        gain=_checks.number("l2_norm", "gain", gain), out_dtype=out_dtype,
        **activation_fields("l2_norm", activation, negative_slope),
    )  # fmt: skip


class _L2(reference.Stage):
    position = 2

    def applies(self, call: Call) -> bool:
        return call.l2

    def normalise(self, call: Call, x: Tensor) -> tuple[Tensor, None, Tensor]:
        unit = reference.unit_of(x, call.eps * call.eps)
        x = x / unit
        square = (x * x).sum(-1, keepdim=True)
        if call.eps > 0:  # Neither branch of a `where` may have an infinite gradient.
            is_clamped = square.sqrt() * unit < call.eps
            kept = torch.rsqrt(square.masked_fill(is_clamped, 1))
            factor = torch.where(is_clamped, unit / call.eps, kept)
        else:
            factor = torch.rsqrt(square)
        return reference.round_step(call, x * factor) * call.gain, None, torch.rsqrt(square) / unit
