"""A norm of `residual + dropout(x) * branch_scale`, which also returns that sum.

x is the output of a block's branch, such as its attention, and the residual is the stream that the
branch is added to. Fusing the add saves reading the sum back.
"""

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
        "add_layer_norm", input, residual, normalized_shape, weight, bias, eps, centre=True,
        branch_scale=branch_scale, residual_dtype=residual_dtype, dim=dim,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        in_place=in_place, dropout_p=dropout_p, out=out, residual_out=residual_out,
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
        "add_rms_norm", input, residual, normalized_shape, weight, bias, eps, centre=False,
        branch_scale=branch_scale, residual_dtype=residual_dtype, dim=dim,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        in_place=in_place, dropout_p=dropout_p, out=out, residual_out=residual_out,
    )  # fmt: skip


def _add(
    caller: str,
    input: Tensor,
    residual: Any,
    normalized_shape: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    *,
    branch_scale: Any,
    residual_dtype: Any,
    dim: Any,
    in_place: bool,
    dropout_p: Any,
    out: Any,
    residual_out: Any,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Runs both functions. The `options` go on to `checked_call`."""
    if isinstance(input, Tensor):
        _checks.dim_is_last(caller, input, dim)
    shape, _ = _checks.shape_and_dim(caller, input, normalized_shape, dim)
    dropout_p = _dropout.probability(caller, dropout_p)
    options |= residual_fields(caller, input, residual, residual_dtype, len(shape))
    call = checked_call(caller, input, shape, weight, bias, eps, **options)
    has_given_outputs = out is not None or residual_out is not None
    if has_given_outputs:
        _checks.outputs(caller, call, out, residual_out, branch_scale)
    if branch_scale is not None:
        route.check_limits(caller, input, shape)
        if not _modulation.is_number(branch_scale):
            call, branch_scale = _line_up_branch_scale(caller, call, branch_scale, len(shape))
        call = _modulation.with_branch_scale(call, branch_scale)
    call = _dropout.with_dropout(caller, merged(caller, call, shape), dropout_p)
    if has_given_outputs:
        return into.run(caller, call, input.shape, out, residual_out)
    out, _, summed = route.run(call, in_place)
    if out.dim() == input.dim():
        return out, summed
    # Backward needs the sum, so it must be a true view, which shares its version counter.
    return reshaped(out, input.shape), summed.view(input.shape)


def residual_fields(
    caller: str, x: Tensor, residual: Any, dtype: torch.dtype | None, normalised_dims: int = 1
) -> dict[str, Any]:
    """Checks `residual` and `residual_dtype`, and returns the fields of `Call` that they set."""
    if residual is None:
        # A model's first block has no residual yet. We broadcast one row of -0.0, because adding
        # that changes no bit of x, whereas +0.0 would change x's own negative zeros.
        row_shape = x.shape[-normalised_dims:]
        route.check_limits(caller, x, row_shape)
        if subclasses.is_distributed(x):
            residual = torch.full_like(x, -0.0)
        else:
            residual = x.new_full(row_shape, -0.0)
    residual = _checks.full_size(caller, "residual", residual, x)
    _checks.dtype_option(caller, "residual_dtype", dtype)
    return {"residual": residual, "summed_dtype": dtype or promoted(x.dtype, residual)}


def _line_up_branch_scale(
    caller: str, call: Call, scale: Tensor, normalised_dims: int
) -> tuple[Call, Tensor]:
    """Returns the call, in frames if the scale is per frame, and a scale that broadcasts to it."""
    _checks.operand(caller, "branch_scale", scale, call.x)
    x = call.x
    if x.dim() == 3 and normalised_dims == 1:
        frames = _modulation.frame_shape(caller, x, None, {"branch_scale": scale})
        scale = _modulation.line_up(caller, "branch_scale", scale, x, frames)
        return _modulation.in_frames(call, frames), scale
    if not _checks.broadcasts(scale.shape, x.shape):
        raise _checks.broadcast_error(caller, "branch_scale", scale.shape, x)
    if normalised_dims > 1 and scale.dim() > 0:
        # The normalised dimensions will be flattened into one, so the scale needs them in full.
        scale = scale.expand(scale.shape[:-normalised_dims] + x.shape[-normalised_dims:])
    return call, scale


class _Add(Stage):
    position = 0

    def applies(self, call: Call) -> bool:
        return call.residual is not None

    def prepare(self, call: Call, x: Tensor) -> Tensor:
        residual: Any = call.residual
        x = self.branch(call, x)
        if not x.dtype == residual.dtype == call.summed_dtype:
            x = x.to(wide_dtype(call))  # The sum must be rounded only once, to its own dtype.
        return cast(residual + x, call.summed_dtype, residual, call.x).contiguous()

    def before(self, call: Any, x: Tensor) -> Tensor:
        """With `exact_sum`, the norm takes the sum before it is rounded, and not `prepare`'s."""
        return call.x.to(x.dtype) + call.residual if call.exact_sum else x

    def branch(self, call: Call, x: Tensor) -> Tensor:
        if call.seed is not None:
            x = round_step(call, x * _dropout.factors(call))
        if call.branch_gain != 1:
            x = self._scaled(call, x, call.branch_gain)
        if call.branch_scale is not None:
            x = self._scaled(call, x, call.branch_scale)
        return x

    def _scaled(self, call: Call, x: Tensor, factor: Tensor | float) -> Tensor:
        """Stepwise rounding multiplies in the operands' own dtypes, as eager code does."""
        return x * factor if call.step_dtype else x.to(wide_dtype(call)) * factor
