"""Tells a user what would run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from . import _calls, _checks, _extension
from ._pipeline import KERNEL_DTYPES

#: The widths with a measured tile. Every other width runs fused too.
TUNED_HIDDEN_SIZES: tuple[int, ...] = (
    64, 72, 88, 104, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 1600, 1792,
    2048, 2240, 2560, 3072, 3584, 4096, 5120, 6144, 7168, 8192, 12288, 16384,
)  # fmt: skip


def explain(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    *,
    dim: int | None = None,
    norm: Literal["layer", "rms"] = "layer",
) -> str:
    """One line: the kernel and tile that would normalise `input`, or why PyTorch would."""
    _checks.first_tensor("explain", "input", input)
    shape = _checks.as_shape("explain", normalized_shape)
    dim = _checks.normalised_dim("explain", input, shape, dim)
    _checks.choice("explain", "norm", norm, ("layer", "rms"))
    if input.dtype not in KERNEL_DTYPES:
        return f"PyTorch: the kernels take float16, bfloat16 and float32, not {input.dtype}"
    reason = _extension.why_not(input.device)
    extension = None if reason else _extension.get(input.device)
    if extension is None:
        return f"PyTorch: {' '.join(str(reason).split())}"
    return extension.explain(_calls.merged(input.detach(), len(shape)), dim, norm == "layer")
