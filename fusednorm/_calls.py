"""Turns each public function's arguments into one checked call of the pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _checks, _extension, _fp8, _modulation, _reference, _route, _subclasses
from ._checks import ArgumentError
from ._pipeline import Operands, Quantised, Spec

# The (centre, device type) pairs whose torch op autocast runs in float32. It varies by release.
_AUTOCAST_WIDENS = frozenset(
    (centre, device_type)
    for centre, op in ((True, "aten::layer_norm"), (False, "aten::rms_norm"))
    for device_type in ("cuda", "cpu", "xpu", "mps")
    if torch._C._dispatch_has_kernel_for_dispatch_key(op, f"Autocast{device_type.upper()}")
)


def plain(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: str = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor:
    """layer_norm or rms_norm."""
    caller = "layer_norm" if centre else "rms_norm"
    if isinstance(input, Tensor):
        if input.is_nested:
            options = (eps, centre, dim, weight_offset, rounding, out_dtype, in_place)
            shape = _checks.as_shape(caller, normalized_shape)
            if _subclasses.is_ragged(shape):
                if not centre or options[2:-1] != (None, 0.0, "once", None):
                    raise ArgumentError(
                        f"{caller}: only layer_norm with torch's arguments alone can normalise "
                        "over a ragged dimension"
                    )
                return F.layer_norm(input, shape, weight, bias, _checks.eps(caller, eps, input))
            return _subclasses.map_nested(
                caller, input, dim, lambda x: plain(x, normalized_shape, weight, bias, *options)
            )
        if input.is_complex() and not centre:
            options_given = weight_offset or out_dtype or rounding != "once"
            if bias is None and dim is None and not options_given:
                return F.rms_norm(input, _checks.as_shape(caller, normalized_shape), weight, eps)
        eager = not is_dynamo_compiling()
        if eager and out_dtype is None and dim is None and rounding == "once":
            # The fast path declines under autocast until it is told the output's dtype.
            extension = _extension.loaded
            if extension is not None and torch._C._is_any_autocast_enabled():
                out = extension.plain(
                    input, normalized_shape, weight, bias, eps, centre,
                    weight_offset, rounding, under_autocast(input.dtype, input, centre), in_place,
                )  # fmt: skip
                if out is not None:
                    return out

    operands, spec = plain_call(
        caller, input, normalized_shape, weight, bias, eps, centre,
        dim, weight_offset, rounding, out_dtype,
    )  # fmt: skip
    if spec.dim != -1 and any(p is not None and p.dim() > 1 for p in operands[1:3]):
        return _reference.forward(operands, spec)[0]  # Per-sample parameters.
    return reshaped(_route.run(operands, spec, in_place)[0], input.shape)


def plain_call(
    caller: str,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
    dim: int | None,
    weight_offset: float,
    rounding: str,
    out_dtype: torch.dtype | None,
) -> tuple[Operands, Spec]:
    _checks.first_tensor(caller, "input", input)
    shape = _checks.as_shape(caller, normalized_shape)
    dim = _checks.normalised_dim(caller, input, shape, dim)
    weight, bias = _parameters(caller, input, shape, weight, bias)
    step_dtype = input.dtype if _checks.is_stepwise(caller, rounding) else None
    _checks.dtype_option(caller, "out_dtype", out_dtype)
    if out_dtype is None:
        out_dtype = _promoted(step_dtype, weight, bias) if step_dtype else input.dtype
        out_dtype = under_autocast(out_dtype, input, centre)
    eps = _checks.eps(caller, eps, input)
    offset = _weight_offset(caller, weight, weight_offset)
    spec = Spec(centre, eps, dim, offset, 0.0, step_dtype, out_dtype)
    if len(shape) == 1:
        return Operands(input, weight, bias), spec
    _route.check_limits(caller, input, shape)
    return Operands(*[merged(tensor, len(shape)) for tensor in (input, weight, bias)]), spec


def with_residual(
    caller: str,
    input: Tensor,
    operands: Operands,
    spec: Spec,
    residual: Tensor,
    residual_dtype: torch.dtype | None,
    out_dtype: torch.dtype | None,
) -> tuple[Operands, Spec]:
    """A `plain_call` as the add that has the same arguments, which ignores autocast."""
    _checks.no_dim(caller, input, spec.dim)
    residual = _checks.full_size(caller, "residual", residual, input).reshape(operands.x.shape)
    out_dtype = out_dtype or _promoted(input.dtype, *(operands[1:3] if spec.step_dtype else ()))
    summed_dtype = _summed_dtype(caller, input, residual, residual_dtype)
    spec = spec._replace(out_dtype=out_dtype, summed_dtype=summed_dtype)
    return operands._replace(residual=residual), spec


def add(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
    branch_scale: Any,
    residual_dtype: torch.dtype | None,
    dim: int | None,
    weight_offset: float,
    rounding: str,
    out_dtype: torch.dtype | None,
    in_place: bool,
) -> tuple[Tensor, Tensor]:
    """add_layer_norm or add_rms_norm."""
    caller = "add_layer_norm" if centre else "add_rms_norm"
    _checks.first_tensor(caller, "input", input)
    residual = _checks.full_size(caller, "residual", residual, input)
    shape = _checks.as_shape(caller, normalized_shape)
    _checks.no_dim(caller, input, dim)
    _checks.normalised_dim(caller, input, shape, dim)
    weight, bias = _parameters(caller, input, shape, weight, bias)
    options = _options(caller, input, weight, eps, weight_offset, rounding, out_dtype, weight, bias)
    spec = Spec(centre, *options, _summed_dtype(caller, input, residual, residual_dtype))
    if branch_scale is None and len(shape) == 1:
        return _route.run(Operands(input, weight, bias, residual), spec, in_place)

    _route.check_limits(caller, input, shape)
    x, count = input, len(shape)
    if branch_scale is not None and not _modulation.is_number(branch_scale):
        x, branch_scale = _line_up_branch_scale(caller, input, branch_scale, count)
        if x is not input:
            residual = residual.unflatten(1, x.shape[1:3])
    x, branch_scale = _modulation.scaled_branch(x, branch_scale, spec.step_dtype is not None)
    operands = Operands(x, weight, bias, residual, branch_scale)
    if count > 1:
        operands = Operands(*[merged(tensor, count) for tensor in operands])
    out, summed = _route.run(operands, spec, in_place)
    if out.dim() == input.dim():
        return out, summed
    return reshaped(out, input.shape), summed.view(input.shape)


def adaln(
    caller: str,
    x: Tensor,
    residual: Tensor | None,
    scale: Tensor,
    shift: Tensor | None,
    frame_seqlen: int | None,
    eps: float | None,
    add_one_to_scale: bool,
    branch_scale: Any,
    residual_dtype: torch.dtype | None,
    norm: str,
    weight: Tensor | None,
    bias: Tensor | None,
    rounding: str,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Any]:
    """adaln_modulate or add_adaln_modulate."""
    _checks.first_tensor(caller, "x", x)
    if x.dim() != 3:
        raise ArgumentError(f"{caller}: x has shape {list(x.shape)}, but must be [B, L, C]")
    weight, bias = _parameters(caller, x, (x.shape[2],), weight, bias)
    _checks.choice(caller, "norm", norm, ("layer", "rms"))
    stepwise = _checks.is_stepwise(caller, rounding)
    _checks.dtype_option(caller, "out_dtype", out_dtype)
    summed_dtype = None
    if caller == "add_adaln_modulate":
        residual = _checks.full_size(caller, "residual", residual, x)
        summed_dtype = _summed_dtype(caller, x, residual, residual_dtype)
    spec = Spec(
        norm == "layer",
        _checks.eps(caller, eps, x),
        -1,
        0.0,
        1.0 if add_one_to_scale else 0.0,
        x.dtype if stepwise else None,
        out_dtype or x.dtype,
        summed_dtype,
    )

    named = {"scale": scale, "shift": shift, "branch_scale": branch_scale}
    frames = _modulation.frame_shape(caller, x, frame_seqlen, named)
    _checks.operand(caller, "scale", scale, x)
    scale = _modulation.line_up(caller, "scale", scale, x, frames)
    if shift is not None:
        _checks.operand(caller, "shift", shift, x)
        shift = _modulation.line_up(caller, "shift", shift, x, frames)
    if branch_scale is not None and not _modulation.is_number(branch_scale):
        _checks.operand(caller, "branch_scale", branch_scale, x)
        branch_scale = _modulation.line_up(caller, "branch_scale", branch_scale, x, frames)
    if branch_scale is not None:
        _route.check_limits(caller, x, x.shape[-1:])
    shape = x.shape
    if frames:
        weight, bias = (p if p is None or p.dim() == 1 else p[:, None] for p in (weight, bias))
        x = _subclasses.whole(x, 1, 2).unflatten(1, frames)
        if residual is not None:
            residual = _subclasses.whole(residual, 1, 2).unflatten(1, frames)
    scale, shift = _modulation.scale_and_shift(scale, shift, x)
    x, branch_scale = _modulation.scaled_branch(x, branch_scale, stepwise)

    operands = Operands(x, weight, bias, residual, branch_scale, None, scale, shift)
    out, summed = _route.run(operands, spec, False)
    if frames:
        return reshaped(out, shape), None if summed is None else summed.flatten(1, 2)
    return out, summed


def gated(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    activation: str,
    gate_first: bool,
    group_size: int | None,
    dim: int | None,
    weight_offset: float,
    rounding: str,
    out_dtype: torch.dtype | None,
    in_place: bool,
) -> Tensor:
    caller = "gated_rms_norm"
    _checks.first_tensor(caller, "x", x)
    _checks.has_rows(caller, x)
    width = x.shape[-1]
    gate = _checks.full_size(caller, "gate", gate, x)
    _checks.no_dim(caller, x, dim)
    weight, bias = _parameters(caller, x, (width,), weight, bias)
    _checks.choice(caller, "activation", activation, ("silu", "sigmoid"))
    _checks.group_size(caller, group_size, width)
    factors = (weight, bias) if gate_first else ()
    options = _options(caller, x, weight, eps, weight_offset, rounding, out_dtype, *factors)
    spec = Spec(False, *options, None, activation, bool(gate_first))
    operands = Operands(x, weight, bias, None, None, gate)
    if group_size is None or group_size == width:
        return _route.run(operands, spec, in_place)[0]
    groups = (width // group_size, group_size)
    operands = Operands(*[grouped(tensor, groups) for tensor in operands])
    return reshaped(_route.run(operands, spec, in_place)[0], x.shape)


def rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None,
    interleaved: bool,
    rotary_dim: int | None,
    weight_offset: float,
    rounding: str,
    out_dtype: torch.dtype | None,
) -> Tensor:
    caller = "rms_norm_rope"
    _checks.first_tensor(caller, "x", x)
    _checks.has_rows(caller, x)
    _checks.parameters(caller, x, (x.shape[-1],), weight, None)
    width = _checks.rotary_width(caller, x, cos, sin, rotary_dim)
    if cos.shape[-1] != width:
        _route.check_limits(caller, x, x.shape[-1:])
        cos, sin = (_per_column(table, interleaved) for table in (cos, sin))
    options = _options(caller, x, weight, eps, weight_offset, rounding, out_dtype, weight, cos, sin)
    spec = Spec(False, *options, interleaved=bool(interleaved))
    if width == 0:
        return _route.run(Operands(x, weight), spec, False)[0]
    if x.dim() != 4 or x.stride(1) >= x.stride(2):
        return _route.run(Operands(x, weight, cos=cos, sin=sin), spec, False)[0]
    # Heads transposed out of a projection. In memory order, cos and sin stay in cache.
    operands = Operands(_transposed(x), weight, cos=_transposed(cos), sin=_transposed(sin))
    return _transposed(_route.run(operands, spec, False)[0])


def fp8(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    centre: bool,
    residual: Tensor | None,
    scale: Tensor | None,
    group_size: int | None,
    residual_dtype: torch.dtype | None,
    weight_offset: float,
    rounding: str,
    out_dtype: torch.dtype,
) -> tuple[Tensor, ...]:
    """layer_norm_fp8 or rms_norm_fp8."""
    caller = _fp8.function_name(centre)
    _checks.first_tensor(caller, "input", input)
    shape = _checks.as_shape(caller, normalized_shape)
    _checks.normalised_dim(caller, input, shape, None)
    _checks.parameters(caller, input, shape, weight, bias)
    _checks.fp8_options(caller, input, scale, group_size, out_dtype)
    summed_dtype = None
    if residual is not None:
        residual = _checks.full_size(caller, "residual", residual, input)
        summed_dtype = _summed_dtype(caller, input, residual, residual_dtype)
    elif residual_dtype is not None:
        raise ArgumentError(
            f"{caller}: residual_dtype is {residual_dtype}, but there is no residual"
        )
    _route.check_limits(caller, input, shape)
    count = len(shape)
    values, scales, summed = _fp8.run(
        Quantised(
            merged(input, count), merged(weight, count), merged(bias, count),
            merged(residual, count), scale, centre, _checks.eps(caller, eps, input),
            _weight_offset(caller, weight, weight_offset),
            input.dtype if _checks.is_stepwise(caller, rounding) else None,
            out_dtype, summed_dtype, group_size,
        )
    )  # fmt: skip
    if count > 1:
        values = values.view(input.shape)
        summed = None if summed is None else summed.view(input.shape)
        if scale is None:
            per_row = (*shape[:-1], shape[-1] // group_size) if group_size else (1,) * count
            scales = scales.unflatten(-1, per_row)
    return (values, scales) if summed is None else (values, scales, summed)


def under_autocast(dtype: torch.dtype, input: Tensor, centre: bool) -> torch.dtype:
    """`dtype`, or float32 where autocast makes torch's own op return that."""
    device_type = input.device.type
    if (centre, device_type) in _AUTOCAST_WIDENS and torch.is_autocast_enabled(device_type):
        return torch.promote_types(dtype, torch.float32)
    return dtype


def merged(tensor: Any, count: int) -> Any:
    """The last `count` dimensions as one. None stays None."""
    if tensor is None or count == 1:
        return tensor
    return _subclasses.whole(tensor, -count).flatten(-count)


def reshaped(out: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh output in another shape, and no view: FSDP2 loses its hooks on a view changed in
    place. It gets a version counter of its own, so backward must not need it."""
    if out.dim() == len(shape):
        return out
    if torch.onnx.is_in_onnx_export():
        return out.view(shape)
    return torch.ops.aten._unsafe_view.default(out, shape)


def grouped(tensor: Any, groups: tuple[int, int]) -> Any:
    return None if tensor is None else _subclasses.whole(tensor, -1).unflatten(-1, groups)


def _parameters(
    caller: str, x: Tensor, shape: tuple[int, ...], weight: Any, bias: Any
) -> tuple[Tensor | None, Tensor | None]:
    """Both checked. One that collects per-sample gradients becomes a copy for each sample."""
    if not (_subclasses.is_expanded(weight) or _subclasses.is_expanded(bias)):
        _checks.parameters(caller, x, shape, weight, bias)
        return weight, bias
    _checks.parameters(caller, x, shape, *[getattr(p, "orig_weight", p) for p in (weight, bias)])
    return _subclasses.per_sample(weight, x), _subclasses.per_sample(bias, x)


def _options(
    caller: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float | None,
    weight_offset: float,
    rounding: str,
    out_dtype: torch.dtype | None,
    *factors: Tensor | None,
) -> tuple[float, int, float, float, torch.dtype | None, torch.dtype]:
    """Spec's fields from `eps` to `out_dtype`, checked. Stepwise, `factors` promote the output."""
    stepwise = _checks.is_stepwise(caller, rounding)
    _checks.dtype_option(caller, "out_dtype", out_dtype)
    return (
        _checks.eps(caller, eps, x),
        -1,
        _weight_offset(caller, weight, weight_offset),
        0.0,
        x.dtype if stepwise else None,
        out_dtype or (_promoted(x.dtype, *factors) if stepwise else x.dtype),
    )


def _per_column(table: Tensor, interleaved: bool) -> Tensor:
    """A table with one entry a pair, with each entry given to both of its columns."""
    return torch.stack([table, table], -1 if interleaved else -2).flatten(-2)


def _transposed(tensor: Tensor) -> Tensor:
    """Swaps the two dimensions before the last, as they are once broadcast."""
    return tensor.transpose(-3, -2) if tensor.dim() > 2 else tensor.unsqueeze(-2)


def _promoted(dtype: torch.dtype, *tensors: Tensor | None) -> torch.dtype:
    for tensor in tensors:
        if tensor is not None and tensor.dtype != dtype:
            dtype = torch.promote_types(dtype, tensor.dtype)
    return dtype


def _summed_dtype(
    caller: str, x: Tensor, residual: Tensor, requested: torch.dtype | None
) -> torch.dtype:
    _checks.dtype_option(caller, "residual_dtype", requested)
    return requested or _promoted(x.dtype, residual)


def _weight_offset(caller: str, weight: Tensor | None, offset: Any) -> float:
    offset = _checks.number(caller, "weight_offset", offset)
    return 0.0 if weight is None else offset


def _line_up_branch_scale(
    caller: str, x: Tensor, branch_scale: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """x, in frames if branch_scale is per-frame, and a branch_scale that broadcasts against it."""
    _checks.operand(caller, "branch_scale", branch_scale, x)
    shape = branch_scale.shape
    if x.dim() == 3 and count == 1:
        frames = _modulation.frame_shape(caller, x, None, {"branch_scale": branch_scale})
        branch_scale = _modulation.line_up(caller, "branch_scale", branch_scale, x, frames)
        return (x.unflatten(1, frames) if frames else x), branch_scale
    if not _checks.broadcasts(shape, x.shape):
        raise _checks.not_broadcast(caller, "branch_scale", shape, x)
    if count > 1 and shape:
        branch_scale = branch_scale.expand(shape[:-count] + x.shape[-count:])
    return x, branch_scale
