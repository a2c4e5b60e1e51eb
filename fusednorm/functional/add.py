"""The residual add before a norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._op import into, route, subclasses
from .._op.reference import Stage, cast, round_step, wide_dtype
from .._op.signature import Call
from . import _checks, _dropout, _modulation
from ._common import Rounding, checked_call, merged, promoted, reshaped
from ._tracers import one_node


@one_node
def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    branch_scale: Tensor | float | None = None,
    residual_dtype: torch.dtype | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
    dropout_p: float = 0.0,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(summed), summed)`, where `summed = residual + dropout(input) * branch_scale`.

    What is normalised is the rounded sum. The first output has the input's dtype, so a bfloat16
    branch on a float32 residual stream is ready for the next matrix product.

    Args:
        residual: None in a model's first block, where `summed` is the branch.
        branch_scale: Fused as [C] (LayerScale), [B, 1, 1] (DropPath) and in `adaln_modulate`'s
            shapes: beside a 3-D input, a 2-D one is per sample. The product is rounded before the
            sum only under "stepwise" rounding.
        residual_dtype: The dtype of `summed`; by default that of `input + residual`.
        dropout_p: The share of `input` to drop; pass 0 outside training. The mask is seeded by
            torch's generator, and backward draws it again.
        out, residual_out: For inference, where to write the results. They may be `input` and
            `residual`, in that order. Any other overlap is an error.

    The other options are `layer_norm`'s, except that `dim` can only be the last dimension.
    Hazard: `in_place=True` corrupts an output gradient that anything else reads.
    """
    return _add(
        "add_layer_norm", input, normalized_shape, (residual, branch_scale, residual_dtype),
        (dropout_p, in_place, dim), (out, residual_out), weight=weight, bias=bias, eps=eps,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
    )  # fmt: skip


@one_node
def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    branch_scale: Tensor | float | None = None,
    residual_dtype: torch.dtype | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
    dropout_p: float = 0.0,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(summed), summed)`, where `summed = residual + dropout(input) * branch_scale`.

    The options are `add_layer_norm`'s. Hazard: `in_place=True` corrupts an output gradient that
    anything else reads.
    """
    return _add(
        "add_rms_norm", input, normalized_shape, (residual, branch_scale, residual_dtype),
        (dropout_p, in_place, dim), (out, residual_out), weight=weight, bias=bias, eps=eps,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
    )  # fmt: skip


def _add(
    caller: str, input: Tensor, sizes: Any, added: tuple, own: tuple, given: tuple, **options: Any
) -> tuple[Tensor, Tensor]:
    (residual, branch_scale, residual_dtype), (dropout_p, in_place, dim) = added, own
    if isinstance(input, Tensor):
        _checks.no_dim(caller, input, dim)
    shape, _ = _checks.normalised(caller, input, sizes, dim)
    share = _dropout.probability(caller, dropout_p)
    options |= residual_fields(caller, input, residual, residual_dtype, len(shape))
    call = checked_call(caller, input, shape, centre="layer" in caller, **options)
    if writes := given[0] is not None or given[1] is not None:
        _checks.outputs(caller, call, given[0], given[1], branch_scale)
    if branch_scale is not None:
        route.check_limits(caller, input, shape)
        if not _modulation.is_number(branch_scale):
            call, branch_scale = _line_up(caller, call, branch_scale, len(shape))
        call = _modulation.with_branch_scale(call, branch_scale)
    call = _dropout.with_dropout(caller, merged(caller, call, shape), share)
    if writes:
        return into.run(caller, call, input.shape, *given)
    out, _, summed = route.run(call, in_place)
    if out.dim() == input.dim():
        return out, summed
    return reshaped(out, input.shape), summed.view(input.shape)


def residual_fields(
    caller: str, x: Tensor, residual: Any, dtype: torch.dtype | None, count: int = 1
) -> dict[str, Any]:
    """`count` dimensions are normalised."""
    if residual is None:  # One row of what changes no bit of a sum.
        route.check_limits(caller, x, x.shape[-count:])
        is_sharded = subclasses.is_distributed(x)
        residual = torch.full_like(x, -0.0) if is_sharded else x.new_full(x.shape[-count:], -0.0)
    residual = _checks.full_size(caller, "residual", residual, x)
    _checks.dtype_option(caller, "residual_dtype", dtype)
    return {"residual": residual, "summed_dtype": dtype or promoted(x.dtype, residual)}


def _line_up(caller: str, call: Call, scale: Tensor, count: int) -> tuple[Call, Tensor]:
    """The call, in frames if the scale is per-frame, and a scale that broadcasts against its x."""
    _checks.operand(caller, "branch_scale", scale, call.x)
    x, shape = call.x, scale.shape
    if x.dim() == 3 and count == 1:
        frames = _modulation.frame_shape(caller, x, None, {"branch_scale": scale})
        scale = _modulation.line_up(caller, "branch_scale", scale, x, frames)
        return _modulation.in_frames(call, frames), scale
    if not _checks.broadcasts(shape, x.shape):
        raise _checks.not_broadcast(caller, "branch_scale", shape, x)
    return call, scale.expand(shape[:-count] + x.shape[-count:]) if count > 1 and shape else scale


class _Add(Stage):
    position = 0

    def applies(self, call: Call) -> bool:
        return call.residual is not None

    def prepare(self, call: Call, x: Tensor) -> Tensor:
        residual: Any = call.residual
        x = self.branch(call, x)
        if not x.dtype == residual.dtype == call.summed_dtype:
            x = x.to(wide_dtype(call))
        return cast(residual + x, call.summed_dtype, residual, call.x).contiguous()

    def before(self, call: Any, x: Tensor) -> Tensor:
        return call.x.to(x.dtype) + call.residual if call.exact_sum else x

    def branch(self, call: Call, x: Tensor) -> Tensor:
        factors: list[Any] = [call.branch_gain] if call.branch_gain != 1 else []
        if call.seed is not None:
            x = round_step(call, x * _dropout.factors(call))
        for factor in factors + ([] if call.branch_scale is None else [call.branch_scale]):
            x = (x if call.step_dtype else x.to(wide_dtype(call))) * factor
        return x
