"""GroupNorm and InstanceNorm."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .._op import route
from .._op.signature import ArgumentError, Call, replaced, uses_only
from .._torch import private
from . import _checks
from ._common import Rounding, checked_call
from ._tracers import one_node
from .plain import Activation, activation_fields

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
    return route.run(group_call(
        "group_norm", input, num_groups, (weight, bias, eps), (pre_bias, scale, shift),
        rounding=rounding, out_dtype=out_dtype,
        **activation_fields("group_norm", activation, negative_slope),
    ))[0]  # fmt: skip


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
    return route.run(group_call(
        "instance_norm", input, None, (weight, bias, eps), (pre_bias, scale, shift),
        rounding=rounding, out_dtype=out_dtype,
        **activation_fields("instance_norm", activation, negative_slope),
    ))[0]  # fmt: skip


def group_call(
    caller: str, x: Any, groups: Any, affine: tuple, others: tuple, **fields: Any
) -> Call:
    _checks.first_tensor(caller, "input", x)
    least = 3 if caller == "instance_norm" else 2
    if x.dim() < least:
        raise ArgumentError(
            f"{caller}: the input has shape {list(x.shape)}, but must be [N, C, ...] with at least "
            f"{least} dimensions"
        )
    channels = x.shape[1]
    if caller == "instance_norm":
        groups = max(int(channels), 1)
    if not isinstance(groups, (int, Integral, torch.SymInt)) or groups <= 0 or channels % groups:
        raise ArgumentError(
            f"{caller}: num_groups must be a positive divisor of the input's {channels} channels, "
            f"not {groups!r}"
        )
    names = ("pre_bias", "scale", "shift")
    pre_bias, scale, shift = (
        _by_channel(caller, n, t, x) for n, t in zip(names, others, strict=True)
    )
    if shift is not None:
        scale = torch.zeros_like(shift) if scale is None else scale
        scale, shift = torch.broadcast_tensors(scale, shift)
    call = checked_call(
        caller, x, (channels,), *affine, promotes=(), centre=True, dim=1 - x.dim(),
        groups=int(groups), pre_bias=pre_bias, scale=scale, shift=shift, scale_offset=1.0, **fields,
    )  # fmt: skip
    if (
        fields["out_dtype"] is None
        and caller != "instance_norm"
        and private.is_any_autocast_enabled()
    ):
        is_torchs = uses_only(call, "weight", "bias", "dim", "groups", "scale_offset")
        if (
            is_torchs
            and x.device.type in _AUTOCAST_WIDENS
            and torch.is_autocast_enabled(x.device.type)
        ):
            return replaced(call, out_dtype=torch.promote_types(x.dtype, torch.float32))
    return call


def _by_channel(caller: str, name: str, tensor: Any, x: Tensor) -> Any:
    """As [C], or as [N, 1, ..., C], which broadcasts against x with its channels moved last."""
    if tensor is None:
        return None
    _checks.operand(caller, name, tensor, x)
    rank, (samples, channels) = tensor.dim(), x.shape[:2]
    leading = rank if rank < 3 else rank - x.dim() + 2
    fits = leading in (1, 2) and tensor.shape[leading - 1] == channels
    if (
        not fits
        or any(size != 1 for size in tensor.shape[leading:])
        or (leading == 2 and not _checks.broadcasts(tensor.shape[:1], (samples,)))
    ):
        raise ArgumentError(
            f"{caller}: {name} has shape {list(tensor.shape)}, but beside an input of "
            f"{list(x.shape)} it must be [C] or [N, C], perhaps with trailing ones"
        )
    if rank == 1:
        return tensor
    return (
        tensor.reshape(channels)
        if leading == 1
        else tensor.reshape(tensor.shape[0], *[1] * (x.dim() - 2), channels)
    )
