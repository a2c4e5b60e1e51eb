"""GroupNorm and InstanceNorm, with the steps that surround them in a diffusion model's ResBlock.

These functions have no `Stage` of their own. `Call.groups` changes which elements share their
statistics, and the pre-bias, modulation and activation are the other functions' stages.
"""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._op import route
from .._op.signature import ArgumentError, Call, replaced, uses_only
from .._torch import private
from . import _checks
from ._activation import Activation, activation_fields
from ._common import Rounding, checked_call
from ._tracers import one_node

# On these device types, autocast makes torch's own group_norm return float32.
_AUTOCAST_WIDENS = frozenset(
    device
    for device in ("cuda", "cpu", "xpu", "mps")
    if private.autocast_widens("group_norm", device)
)


@one_node
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`act((n(input + pre_bias) * weight + bias) * (1 + scale) + shift)`, for [N, C, *].

    The statistics span each sample's groups of channels. The output keeps the input's memory
    format. With torch's arguments alone, it has the values and dtype of torch's `group_norm`.

    Args:
        pre_bias, scale, shift: [C], or [N, C] for each sample. Either may have trailing ones up to
            the input's rank, as [C, 1, 1] or [N, C, 1, 1] beside an image.
        rounding: "stepwise" rounds as the eager chain does, but with float32 statistics.

    The other options are `layer_norm`'s.
    """
    call = group_call(
        "group_norm", input, num_groups, weight=weight, bias=bias, eps=eps,
        pre_bias=pre_bias, scale=scale, shift=shift, rounding=rounding, out_dtype=out_dtype,
        **activation_fields("group_norm", activation, negative_slope),
    )  # fmt: skip
    out, _, _ = route.run(call)
    return out


@one_node
def instance_norm(
    input: Tensor,
    *,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    pre_bias: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`group_norm` with a group for each channel. There are no running statistics."""
    call = group_call(
        "instance_norm", input, None, is_instance_norm=True, weight=weight, bias=bias, eps=eps,
        pre_bias=pre_bias, scale=scale, shift=shift, rounding=rounding, out_dtype=out_dtype,
        **activation_fields("instance_norm", activation, negative_slope),
    )  # fmt: skip
    out, _, _ = route.run(call)
    return out


def group_call(
    caller: str,
    x: Any,
    groups: Any,
    *,
    is_instance_norm: bool = False,
    pre_bias: Any = None,
    scale: Any = None,
    shift: Any = None,
    **options: Any,
) -> Call:
    """Checks a group norm's arguments and builds its call. The `options` go to `checked_call`."""
    _checks.float_tensor(caller, "input", x)
    least_rank = 3 if is_instance_norm else 2
    if x.dim() < least_rank:
        raise ArgumentError(
            f"{caller}: the input has shape {list(x.shape)}, but must be [N, C, ...] with at least "
            f"{least_rank} dimensions"
        )
    channels = x.shape[1]
    if is_instance_norm:
        groups = max(int(channels), 1)
    if not isinstance(groups, (int, Integral, torch.SymInt)) or groups <= 0 or channels % groups:
        raise ArgumentError(
            f"{caller}: num_groups must be a positive divisor of the input's {channels} channels, "
            f"not {groups!r}"
        )
    pre_bias = _channels_last(caller, "pre_bias", pre_bias, x)
    scale = _channels_last(caller, "scale", scale, x)
    shift = _channels_last(caller, "shift", shift, x)
    if shift is not None:  # The kernels take a shift only beside a scale of the same shape.
        scale = torch.zeros_like(shift) if scale is None else scale
        scale, shift = torch.broadcast_tensors(scale, shift)
    call = checked_call(
        caller, x, (channels,), promoted_by=(), centre=True, dim=1 - x.dim(), groups=int(groups),
        pre_bias=pre_bias, scale=scale, shift=shift, scale_offset=1.0, **options,
    )  # fmt: skip
    may_follow_autocast = options["out_dtype"] is None and not is_instance_norm
    if may_follow_autocast and private.is_any_autocast_enabled() and _autocast_widens(call):
        return replaced(call, out_dtype=torch.promote_types(x.dtype, torch.float32))
    return call


def _autocast_widens(call: Call) -> bool:
    """Whether torch's own group_norm could make this call, and would now return float32."""
    device_type = call.x.device.type
    return (
        uses_only(call, "weight", "bias", "dim", "groups", "scale_offset")
        and device_type in _AUTOCAST_WIDENS
        and torch.is_autocast_enabled(device_type)
    )


def _channels_last(caller: str, name: str, tensor: Any, x: Tensor) -> Any:
    """Checks an operand of [C] or [N, C], perhaps with trailing ones up to x's rank.

    It returns that as [C] or [N, 1, ..., C], which broadcasts against x with its channels moved
    last, as `Call` requires.
    """
    if tensor is None:
        return None
    _checks.operand(caller, name, tensor, x)
    rank, shape = tensor.dim(), tensor.shape
    samples, channels = x.shape[:2]
    # This counts the dimensions before the trailing ones: 1 for [C], and 2 for [N, C].
    leading = rank if rank < 3 else rank - (x.dim() - 2)
    if (
        leading not in (1, 2)
        or shape[leading - 1] != channels
        or any(size != 1 for size in shape[leading:])
        or (leading == 2 and not _checks.broadcasts(shape[:1], (samples,)))
    ):
        raise ArgumentError(
            f"{caller}: {name} has shape {list(shape)}, but beside an input of "
            f"{list(x.shape)} it must be [C] or [N, C], perhaps with trailing ones"
        )
    if rank == 1:
        return tensor
    if leading == 1:
        return tensor.reshape(channels)
    return tensor.reshape(shape[0], *[1] * (x.dim() - 2), channels)
