"""The L2 norm of `F.normalize`, which video VAEs use in place of RMSNorm.

It differs from RMSNorm in that it divides by a row's length and not its root mean square, and in
that eps is a floor under that length and is not added to it.
"""

import torch
from torch import Tensor

from .._op import reference
from .._op.signature import Call
from . import _checks
from ._activation import Activation, activation_fields
from ._common import Rounding
from ._tracers import one_node
from .plain import run_plain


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
        _checks.float_tensor("l2_norm", "input", input)
    dim = _checks.negative_dim("l2_norm", input, dim)
    return run_plain(
        "l2_norm", input, (input.size(dim),), centre=False, l2=True,
        weight=_checks.as_vector(weight, input, dim), bias=_checks.as_vector(bias, input, dim),
        eps=_checks.number("l2_norm", "eps", eps), gain=_checks.number("l2_norm", "gain", gain),
        dim=None if dim == -1 else dim, pre_bias=pre_bias, rounding=rounding, out_dtype=out_dtype,
        **activation_fields("l2_norm", activation, negative_slope),
    )  # fmt: skip


class _L2(reference.Stage):
    position = 2

    def applies(self, call: Call) -> bool:
        return call.l2

    def normalise(self, call: Call, x: Tensor) -> tuple[Tensor, None, Tensor]:
        unit = reference.unit_of(x, call.eps * call.eps)
        x = x / unit
        squared_length = (x * x).sum(-1, keepdim=True)
        if call.eps > 0:
            is_clamped = squared_length.sqrt() * unit < call.eps
            # An infinite gradient in the branch that `where` discards would still give a NaN, so
            # the clamped rows take the root of 1.
            unclamped = torch.rsqrt(squared_length.masked_fill(is_clamped, 1))
            factor = torch.where(is_clamped, unit / call.eps, unclamped)
        else:
            factor = torch.rsqrt(squared_length)
        normalised = reference.round_step(call, x * factor) * call.gain
        inverse_length = torch.rsqrt(squared_length) / unit
        return normalised, None, inverse_length
