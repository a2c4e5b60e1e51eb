"""`explain`, which tells a user which kernel a call would launch, without launching it."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._build import extension as build
from .._op.reference import wide_dtype
from .._op.signature import Call
from . import _checks
from ._activation import Activation, activation_fields
from ._common import checked_call, merged
from .add import residual_fields
from .group import group_call
from .plain import plain_call

#: The kernels' launch shapes were tuned at these widths. Every other width runs fused too.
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
    """Names the forward kernel and tile that this call would launch, or why PyTorch would run.

    The arguments are `layer_norm`'s, with a residual `add_layer_norm`'s, or with
    `num_groups` `group_norm`'s.
    """
    _checks.choice("explain", "norm", norm, ("layer", "rms"))
    options: dict[str, Any] = {"rounding": rounding, "out_dtype": out_dtype}
    options |= activation_fields("explain", activation, 0.01)
    if num_groups is not None:
        call = group_call(
            "explain", input, num_groups, weight=weight, bias=bias, eps=1e-5, **options
        )
        return _describe(call)
    shape = _checks.as_shape("explain", normalized_shape)
    options |= {"weight": weight, "bias": bias, "eps": None}
    options |= {"centre": norm == "layer", "weight_offset": weight_offset}
    call = plain_call("explain", input, shape, dim=dim, **options)
    if residual is not None:  # The call is built again, because an add ignores autocast.
        _checks.dim_is_last("explain", input, dim)
        options |= residual_fields("explain", input, residual, residual_dtype)
        call = merged("explain", checked_call("explain", input, shape, **options), shape)
    return _describe(call)


def _describe(call: Call) -> str:
    if torch.float64 in (wide_dtype(call), call.out_dtype, call.summed_dtype):
        return "PyTorch: the kernels take float16, bfloat16 and float32, not float64"
    reason = build.why_not(call.x.device)
    extension = None if reason else build.get(call.x.device)
    if extension is None:
        reason_on_one_line = " ".join(str(reason).split())
        return f"PyTorch: {reason_on_one_line}"
    return extension.forward(call, True)  # True asks for a description instead of a launch.
