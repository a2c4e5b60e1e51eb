"""Tells a user what would run."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._build import extension as build
from .._op.reference import wide_dtype
from .._op.signature import Call
from . import _checks
from ._common import checked_call, merged
from .add import residual_fields
from .group import group_call
from .plain import Activation, activation_fields, plain_call

#: The widths with a measured tile. Every other width runs fused too.
TUNED_HIDDEN_SIZES: tuple[int, ...] = (
    64, 72, 88, 104, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 1600, 1792,
    2048, 2240, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 12288, 16384,
)  # fmt: skip


def explain(
    input: Tensor,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dim: int | None = None,
    norm: Literal["layer", "rms"] = "layer",
    num_groups: int | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    rounding: Literal["once", "stepwise"] = "once",
    out_dtype: torch.dtype | None = None,
) -> str:
    """One line: the forward kernel and tile that this call would launch, or why PyTorch would run.

    The arguments are `layer_norm`'s, with a residual `add_layer_norm`'s, or with
    `num_groups` `group_norm`'s.
    """
    _checks.choice("explain", "norm", norm, ("layer", "rms"))
    options: dict[str, Any] = {"rounding": rounding, "out_dtype": out_dtype}
    options |= activation_fields("explain", activation, 0.01)
    if num_groups is not None:
        return _describe(
            group_call("explain", input, num_groups, (weight, bias, 1e-5), (None,) * 3, **options)
        )
    arguments = (input, _checks.as_shape("explain", normalized_shape), weight, bias, None)
    options |= {"centre": norm == "layer", "weight_offset": weight_offset}
    call = plain_call("explain", *arguments, dim=dim, **options)
    if residual is not None:  # An add ignores autocast.
        _checks.no_dim("explain", input, dim)
        options |= residual_fields("explain", input, residual, residual_dtype)
        call = merged("explain", checked_call("explain", *arguments, **options), arguments[1])
    return _describe(call)


def _describe(call: Call) -> str:
    if torch.float64 in (wide_dtype(call), call.out_dtype, call.summed_dtype):
        return "PyTorch: the kernels take float16, bfloat16 and float32, not float64"
    reason = build.why_not(call.x.device)
    extension = None if reason else build.get(call.x.device)
    return (
        extension.forward(call, True) if extension else f"PyTorch: {' '.join(str(reason).split())}"
    )
