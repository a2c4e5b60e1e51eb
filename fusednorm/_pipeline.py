"""The one operation that every public function is a call of.

    x -> (residual + x * branch_scale) -> (gate) -> normalise -> weight, bias
      -> (modulate | gate | rotate | quantise)

The extension, the custom op and the reference all take these fields, in this order. FP8 output
has no derivative and other results, so it has an operator of its own, with `Quantised`'s fields.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_GROUP = 128
MAX_WIDTH = 2**30
MAX_ROWS = 2**31 - 1


class Operands(NamedTuple):
    """Each broadcasts, right-aligned, against `x.movedim(dim, -1)`."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None  # x's shape
    branch_scale: Tensor | None = None  # varies along adjacent leading dimensions only
    gate: Tensor | None = None  # x's shape; excludes residual and scale
    scale: Tensor | None = None  # ends in x's width; otherwise as branch_scale
    shift: Tensor | None = None  # scale's shape
    cos: Tensor | None = None  # ends in an even width up to x's; only RMSNorm and weight precede it
    sin: Tensor | None = None  # ends in cos's width


class Spec(NamedTuple):
    centre: bool  # LayerNorm if set, else RMSNorm
    eps: float
    dim: int  # negative; other than -1 only with weight and bias alone
    weight_offset: float
    scale_offset: float
    step_dtype: torch.dtype | None  # what stepwise rounding rounds to; None rounds once
    out_dtype: torch.dtype
    summed_dtype: torch.dtype | None = None
    activation: str = "silu"
    gate_first: bool = False
    interleaved: bool = False


class Quantised(NamedTuple):
    """A call with FP8 output."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    residual: Tensor | None
    scale: Tensor | None  # the static scale: one float32 element
    centre: bool
    eps: float
    weight_offset: float
    step_dtype: torch.dtype | None
    out_dtype: torch.dtype
    summed_dtype: torch.dtype | None
    group_size: int | None  # without a static scale, None gives each row one


class Backward(NamedTuple):
    """What the gradients are computed from."""

    grad_out: Tensor | None
    grad_summed: Tensor | None
    saved: Tensor  # summed if there was a residual, else x
    stats: Tensor  # per row: (mean, rstd), or (rstd,) without centring
    weight: Tensor | None
    bias: Tensor | None
    branch: Tensor | None  # x, needed only for branch_scale's gradient
    branch_scale: Tensor | None
    gate: Tensor | None
    scale: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    centre: bool
    eps: float
    dim: int
    weight_offset: float
    scale_offset: float
    activation: str
    gate_first: bool
    interleaved: bool
    grad_dtypes: list[torch.dtype | None]  # one per operand; None where no gradient is wanted


def split_arguments(arguments: tuple) -> tuple[Operands, Spec]:
    count = len(Operands._fields)
    return Operands(*arguments[:count]), Spec(*arguments[count:])
