"""Tells a user what would run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from . import _calls, _checks, _extension

#: The widths with a measured tile. Every other width runs fused too.
TUNED_HIDDEN_SIZES: tuple[int, ...] = (
    64, 72, 88, 104, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 1600, 1792,
    2048, 2240, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 12288, 16384,
)  # fmt: skip


def explain(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dim: int | None = None,
    norm: Literal["layer", "rms"] = "layer",
    residual: Tensor | None = None,
    residual_dtype: torch.dtype | None = None,
    weight_offset: float = 0.0,
    rounding: Literal["once", "stepwise"] = "once",
    out_dtype: torch.dtype | None = None,
) -> str:
    """One line: the forward kernel and tile that this call would launch, or why PyTorch would run.

    The arguments are `layer_norm`'s, or with a residual `add_layer_norm`'s.
    """
    _checks.choice("explain", "norm", norm, ("layer", "rms"))
    with torch.no_grad():
        operands, spec = _calls.plain_call(
            "explain", input, normalized_shape, weight, bias, None, norm == "layer",
            dim, weight_offset, rounding, out_dtype,
        )  # fmt: skip
        if residual is not None:
            operands, spec = _calls.with_residual(
                "explain", input, operands, spec, residual, residual_dtype, out_dtype
            )
    dtypes = [tensor.dtype for tensor in operands if tensor is not None]
    if torch.float64 in (*dtypes, spec.out_dtype, spec.summed_dtype):
        return "PyTorch: the kernels take float16, bfloat16 and float32, not float64"
    reason = _extension.why_not(input.device)
    extension = None if reason else _extension.get(input.device)
    if extension is None:
        return f"PyTorch: {' '.join(str(reason).split())}"
    return extension.explain(*operands, *spec, False)
