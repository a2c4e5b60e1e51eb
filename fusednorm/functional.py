"""The functions. In their formulas, `n(x)` is x normalised in float32:

LayerNorm: n(x) = (x - mean(x)) / sqrt(var(x) + eps)
RMSNorm:   n(x) = x / sqrt(mean(x * x) + eps)
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from . import _calls, _extension
from ._tracers import may_trace, one_node, record

__all__ = [
    "adaln_modulate",
    "add_adaln_modulate",
    "add_layer_norm",
    "add_rms_norm",
    "gated_rms_norm",
    "layer_norm",
    "layer_norm_fp8",
    "rms_norm",
    "rms_norm_fp8",
    "rms_norm_rope",
]

_Rounding = Literal["once", "stepwise"]


@one_node
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps) * (weight + weight_offset) + bias`.

    With torch's arguments alone, this behaves as `torch.nn.functional.layer_norm`.

    Args:
        dim: Normalise this one dimension (1 for NCHW), not the trailing ones. The output keeps
            the input's memory format.
        weight_offset: Added to `weight` in float32. Without a weight the scale is 1.
        rounding: "once" computes in float32 and rounds at the end. "stepwise" rounds as the
            eager `weight * n.to(input.dtype) + bias` does, and returns that expression's dtype.
        out_dtype: The output's dtype, at no extra kernel. By default it is the input's, or
            float32 where autocast makes torch's own op return that.
        in_place: Let backward write the input's gradient over the output's. Hazard: if anything
            else reads that gradient, as a residual connection around the norm or a tensor given
            to `backward()` does, it is silently corrupted.
    """
    if dim is None and not is_dynamo_compiling() and (extension := _extension.loaded):
        out = extension.plain(
            input, normalized_shape, weight, bias, eps, True,
            weight_offset, rounding, out_dtype, in_place,
        )  # fmt: skip
        if out is not None:
            return out
    if may_trace(input) and (node := record(layer_norm, locals())) is not None:
        return node
    return _calls.plain(
        input, normalized_shape, weight, bias, eps, True,
        dim, weight_offset, rounding, out_dtype, in_place,
    )  # fmt: skip


@one_node
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor:
    """`input / sqrt(mean(input * input) + eps) * (weight + weight_offset) + bias`.

    With torch's arguments alone, this behaves as `torch.nn.functional.rms_norm`. `eps=None` is
    float32's epsilon (float64's for float64). The options are `layer_norm`'s. Hazard:
    `in_place=True` corrupts an output gradient that anything else reads.
    """
    if dim is None and not is_dynamo_compiling() and (extension := _extension.loaded):
        out = extension.plain(
            input, normalized_shape, weight, bias, eps, False,
            weight_offset, rounding, out_dtype, in_place,
        )  # fmt: skip
        if out is not None:
            return out
    if may_trace(input) and (node := record(rms_norm, locals())) is not None:
        return node
    return _calls.plain(
        input, normalized_shape, weight, bias, eps, False,
        dim, weight_offset, rounding, out_dtype, in_place,
    )  # fmt: skip


@one_node
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    branch_scale: Tensor | float | None = None,
    residual_dtype: torch.dtype | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(summed, ...), summed)`, where `summed = residual + input * branch_scale`.

    What is normalised is the rounded sum. The first output has the input's dtype, so a bfloat16
    branch on a float32 residual stream is ready for the next matrix product.

    Args:
        branch_scale: Fused as [C] (LayerScale), [B, 1, 1] (DropPath) and in `adaln_modulate`'s
            shapes: beside a 3-D input, a 2-D one is per sample. The product is rounded before the
            sum only under "stepwise" rounding.
        residual_dtype: The dtype of `summed`; by default that of `input + residual`.

    The other options are `layer_norm`'s, except that `dim` can only be the last dimension.
    Hazard: `in_place=True` corrupts an output gradient that anything else reads.
    """
    if may_trace(input) and (node := record(add_layer_norm, locals())) is not None:
        return node
    return _calls.add(
        input, residual, normalized_shape, weight, bias, eps, True, branch_scale, residual_dtype,
        dim, weight_offset, rounding, out_dtype, in_place,
    )  # fmt: skip


@one_node
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    branch_scale: Tensor | float | None = None,
    residual_dtype: torch.dtype | None = None,
    dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(summed, ...), summed)`, where `summed = residual + input * branch_scale`.

    The options are `add_layer_norm`'s. Hazard: `in_place=True` corrupts an output gradient that
    anything else reads.
    """
    if may_trace(input) and (node := record(add_rms_norm, locals())) is not None:
        return node
    return _calls.add(
        input, residual, normalized_shape, weight, bias, eps, False, branch_scale, residual_dtype,
        dim, weight_offset, rounding, out_dtype, in_place,
    )  # fmt: skip


@one_node
def adaln_modulate(
    x: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    frame_seqlen: int | None = None,
    eps: float = 1e-6,
    add_one_to_scale: bool = True,
    *,
    norm: Literal["layer", "rms"] = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    rounding: _Rounding = "stepwise",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`(n(x) * weight + bias) * (1 + scale) + shift`, the adaLN of diffusion transformers.

    Args:
        x: [B, L, C].
        scale, shift: Per sample ([B, C] or [B, 1, C]), per token ([B, L, C]), or per frame
            ([B, F, 1, C] with `L = F * frame_seqlen`). B may be 1. Views are read in place.
        add_one_to_scale: If false, the factor is `scale` itself.
        norm: "layer" or "rms".
        rounding: "stepwise" rounds as the eager chain does: the norm's output, `1 + scale`, the
            product, the sum. "once" computes in float32 and rounds at the end.
        out_dtype: The output's dtype; by default x's.
    """
    if may_trace(x) and (node := record(adaln_modulate, locals())) is not None:
        return node
    return _calls.adaln(
        "adaln_modulate", x, None, scale, shift, frame_seqlen, eps, add_one_to_scale,
        None, None, norm, weight, bias, rounding, out_dtype,
    )[0]  # fmt: skip


@one_node
def add_adaln_modulate(
    x: Tensor,
    residual: Tensor,
    scale: Tensor,
    shift: Tensor | None = None,
    frame_seqlen: int | None = None,
    eps: float = 1e-6,
    add_one_to_scale: bool = True,
    *,
    branch_scale: Tensor | float | None = None,
    residual_dtype: torch.dtype | None = None,
    norm: Literal["layer", "rms"] = "layer",
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    rounding: _Rounding = "stepwise",
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`(adaln_modulate(summed, ...), summed)`, where `summed = residual + x * branch_scale`.

    `branch_scale` and `residual_dtype` are as in `add_layer_norm`. The first output has x's dtype.
    """
    if may_trace(x) and (node := record(add_adaln_modulate, locals())) is not None:
        return node
    return _calls.adaln(
        "add_adaln_modulate", x, residual, scale, shift, frame_seqlen, eps, add_one_to_scale,
        branch_scale, residual_dtype, norm, weight, bias, rounding, out_dtype,
    )  # fmt: skip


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
    rounding: _Rounding = "once",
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
    if may_trace(x) and (node := record(gated_rms_norm, locals())) is not None:
        return node
    return _calls.gated(
        x, gate, weight, bias, eps, activation, gate_first, group_size,
        dim, weight_offset, rounding, out_dtype, in_place,
    )  # fmt: skip


@one_node
def rms_norm_rope(
    x: Tensor,
    weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    eps: float | None = None,
    *,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    weight_offset: float = 0.0,
    rounding: _Rounding = "once",
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`y * cos + turn(y) * sin`, where `y = rms_norm(x)` and `turn` takes a pair (a, b) to (-b, a).

    Args:
        x: Queries or keys, as [B, S, H, D], [B, H, S, D] or any other shape that ends in the head.
            Views of a packed projection are read in place.
        cos, sin: They end in one entry for each rotated column, and otherwise broadcast to x. If
            `rotary_dim` is given, they may instead have one entry for each pair.
        interleaved: Pairs are adjacent columns (Flux), not `rotary_dim / 2` apart (Qwen3, Gemma3).
        rotary_dim: How many columns are rotated; by default all D. The rest are only normalised.
        rounding: "stepwise" rounds as the eager expression does, with `y = weight * n.to(x.dtype)`,
            and returns that expression's dtype.

    The other options are `rms_norm`'s.
    """
    if may_trace(x) and (node := record(rms_norm_rope, locals())) is not None:
        return node
    return _calls.rope(
        x, weight, cos, sin, eps, interleaved, rotary_dim, weight_offset, rounding, out_dtype
    )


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
    rounding: _Rounding = "once",
    out_dtype: torch.dtype = torch.float8_e4m3fn,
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

    The other options are `add_layer_norm`'s.
    """
    if may_trace(input) and (node := record(layer_norm_fp8, locals())) is not None:
        return node
    return _calls.fp8(
        input, normalized_shape, weight, bias, eps, True, residual, scale, group_size,
        residual_dtype, weight_offset, rounding, out_dtype,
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
    rounding: _Rounding = "once",
    out_dtype: torch.dtype = torch.float8_e4m3fn,
) -> tuple[Tensor, ...]:
    """`(values, scales)`, where `values` is `rms_norm(input, ...) * (1 / scales)` in FP8.

    For inference only. The options and results are `layer_norm_fp8`'s.
    """
    if may_trace(input) and (node := record(rms_norm_fp8, locals())) is not None:
        return node
    return _calls.fp8(
        input, normalized_shape, weight, bias, eps, False, residual, scale, group_size,
        residual_dtype, weight_offset, rounding, out_dtype,
    )  # fmt: skip
