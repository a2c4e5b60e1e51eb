"""Norms that quantise their output to FP8 for the matrix product that follows, in inference.

A *static* scale is one that the caller gives. A *dynamic* scale is computed from the largest
magnitude in a row, or in a group of its columns, and is returned in place of the statistics.
"""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._op import derivatives, into, route, subclasses
from .._op.reference import Stage, cast, empty_stats
from .._op.signature import (
    FP8_DTYPES,
    SCALE_GROUP,
    ArgumentError,
    Call,
    operands,
    replaced,
)
from . import _checks
from ._common import Rounding, checked_call, merged
from ._tracers import one_node
from .add import residual_fields

# This is the least normal float32 number. Its reciprocal is finite, so a row of zeros stays zeros.
_LEAST_SCALE = 2.0**-126
_MANTISSA_MASK = 2**23 - 1
ScaleLayout = Literal["row_major", "column_major", "column_major_aligned"]
# Each layout maps to its value of `Call.fp8_column_multiple`.
_COLUMN_MULTIPLES = {"row_major": 0, "column_major": 1, "column_major_aligned": 4}


@one_node
def layer_norm_fp8(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    group_size: int | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: ScaleLayout = "row_major",
    power_of_two: bool = False,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(values, scales)`, where `values` is `layer_norm(input, ...) * (1 / scales)` in FP8.

    For inference: an argument that needs a gradient is an error. The norm is rounded to the input's
    dtype first. Values saturate, and a NaN stays a NaN. By default each row has the float32 scale
    that takes its largest magnitude to the format's, and `scales` is [..., 1].

    Args:
        residual: Normalise `summed = residual + input`, and return `(values, scales, summed)`.
        scale: A static scale: one float32 element on the input's device, returned as `scales`.
        group_size: 128 gives each run of 128 columns a scale, and `scales` is [..., C / 128].
        out_dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        scale_layout: With the leading dimensions as M rows, "column_major" gives dynamic scales
            the strides (1, M), and "column_major_aligned" rounds that M up to a multiple of 4.
        power_of_two: Round each dynamic scale up to a power of two.
        residual_out: Where to write `summed`. It may be `residual`; any other overlap is an error.

    The other options are `add_layer_norm`'s.
    """
    return _quantised(
        "layer_norm_fp8", input, normalized_shape, weight, bias, eps, centre=True,
        residual=residual, scale=scale, group_size=group_size, residual_dtype=residual_dtype,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        scale_layout=scale_layout, power_of_two=power_of_two, residual_out=residual_out,
    )  # fmt: skip


@one_node
def rms_norm_fp8(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    group_size: int | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: ScaleLayout = "row_major",
    power_of_two: bool = False,
    residual_out: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`(values, scales)`, where `values` is `rms_norm(input, ...) * (1 / scales)` in FP8.

    For inference only. The options and results are `layer_norm_fp8`'s.
    """
    return _quantised(
        "rms_norm_fp8", input, normalized_shape, weight, bias, eps, centre=False,
        residual=residual, scale=scale, group_size=group_size, residual_dtype=residual_dtype,
        weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        scale_layout=scale_layout, power_of_two=power_of_two, residual_out=residual_out,
    )  # fmt: skip


def _quantised(
    caller: str,
    x: Tensor,
    normalized_shape: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    *,
    residual: Any,
    scale: Any,
    group_size: Any,
    residual_dtype: Any,
    out_dtype: Any,
    scale_layout: Any,
    power_of_two: bool,
    residual_out: Any,
    **options: Any,
) -> tuple[Tensor, ...]:
    """Runs both functions. The `options` go on to `checked_call`."""
    shape, _ = _checks.shape_and_dim(caller, x, normalized_shape)
    _check_options(caller, x, scale, group_size, out_dtype)
    _checks.choice(caller, "scale_layout", scale_layout, list(_COLUMN_MULTIPLES))
    if residual is not None:
        options |= residual_fields(caller, x, residual, residual_dtype)
    elif residual_dtype is not None:
        raise ArgumentError(
            f"{caller}: residual_dtype is {residual_dtype}, but there is no residual"
        )
    elif residual_out is not None:
        raise ArgumentError(f"{caller}: residual_out is given, but there is no residual")
    call = checked_call(caller, x, shape, weight, bias, eps, out_dtype=None, **options)
    _checks.outputs(caller, call, out=None, residual_out=residual_out)
    call = replaced(
        merged(caller, call, shape),
        out_dtype=out_dtype,
        fp8_scale=scale,
        fp8_group=int(group_size or 0),
        fp8_column_multiple=_COLUMN_MULTIPLES[scale_layout],
        fp8_power_of_two=bool(power_of_two),
    )
    derivatives.refuse_fp8_derivatives(call)
    for name, tensor in (operands(call) | {"residual_out": residual_out}).items():
        if subclasses.is_distributed(tensor):
            name = derivatives.FP8_ARGUMENT_NAMES.get(name, name)
            raise ArgumentError(f"{caller}: {name} is a DTensor; pass its local rows")
    if residual_out is None:
        values, scales, summed = route.run(call)
    else:
        (values, scales), summed = into.run_fp8(caller, call, residual_out), residual_out
    if len(shape) > 1:  # The call merged the normalised dimensions, so the results get them back.
        values = values.view(x.shape)
        if summed is not residual_out:
            summed = summed.view(x.shape)
        if scale is None:
            per_row = (*shape[:-1], shape[-1] // group_size) if group_size else (1,) * len(shape)
            scales = scales.unflatten(-1, per_row)
    if scale is not None:
        scales = scale
    return (values, scales) if summed is None else (values, scales, summed)


def _check_options(caller: str, x: Tensor, scale: Any, group_size: Any, out_dtype: Any) -> None:
    if out_dtype not in FP8_DTYPES:
        raise _checks.ArgumentTypeError(
            f"{caller}: out_dtype must be float8_e4m3fn or float8_e5m2, not {out_dtype!r}"
        )
    if scale is not None:
        _checks.operand(caller, "scale", scale, x)
        if scale.dtype != torch.float32 or scale.numel() != 1:
            raise ArgumentError(
                f"{caller}: scale has dtype {scale.dtype} and shape {list(scale.shape)}, but must "
                "be one float32 element"
            )
    if group_size is None:
        return
    if scale is not None:
        raise ArgumentError(f"{caller}: a static scale serves every element; drop it or group_size")
    if not isinstance(group_size, (int, Integral)) or group_size != SCALE_GROUP:
        raise ArgumentError(
            f"{caller}: group_size must be {SCALE_GROUP} or None, not {group_size!r}"
        )
    if x.shape[-1] % SCALE_GROUP:
        raise ArgumentError(
            f"{caller}: the last dimension, {x.shape[-1]}, is not a multiple of "
            f"group_size={SCALE_GROUP}"
        )


def _column_major(call: Call, scales: Tensor) -> Tensor:
    """Copies the scales into the layout of `empty_stats`.

    It pads and restrides, because export could not functionalise a write into that tensor.
    """
    columns = scales.reshape(scales.shape[:-1].numel(), scales.shape[-1]).t()
    padded = F.pad(columns, (0, -columns.shape[1] % call.fp8_column_multiple)).flatten()
    return padded.as_strided(scales.shape, empty_stats(call, scales.shape).stride())


class _Quantise(Stage):
    position = 5

    def applies(self, call: Call) -> bool:
        return call.out_dtype in FP8_DTYPES

    def store(self, call: Call, y: Tensor) -> tuple[Tensor, Tensor]:
        limit, width, size = torch.finfo(call.out_dtype).max, y.shape[-1], call.fp8_group
        y = cast(y, call.x.dtype, call.x).float()  # An unfused norm's output has x's dtype.
        groups = y.unflatten(-1, (width // size, size) if size else (1, width))
        if call.fp8_scale is None:
            scales = _dynamic_scales(call, groups, limit)
            inverse = scales.reciprocal().unsqueeze(-1)
        else:
            scales = y.new_empty((*y.shape[:-1], 0))
            inverse = call.fp8_scale.reciprocal().reshape(())
        return (groups * inverse).clamp(-limit, limit).flatten(-2), scales


def _dynamic_scales(call: Call, groups: Tensor, limit: float) -> Tensor:
    """Returns the scale that takes each group's largest magnitude, ignoring NaNs, to `limit`."""
    magnitudes = groups.abs().nan_to_num(nan=0.0, posinf=torch.inf)
    largest = F.pad(magnitudes, (0, 1)).amax(-1)  # The padding gives an empty row a maximum.
    scales = (largest * (1 / limit)).clamp(min=_LEAST_SCALE)
    if call.fp8_power_of_two:
        # Any mantissa but zero carries into the exponent, which rounds up to a power of two.
        bits = (scales.view(torch.int32) + _MANTISSA_MASK) & ~_MANTISSA_MASK
        scales = bits.view(torch.float32)
    return _column_major(call, scales) if call.fp8_column_multiple else scales
