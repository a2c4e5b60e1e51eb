"""Changes of layout. PyTorch's own copy reads a transposed tensor one sector to an element."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._build import extension as build


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, made: list[Tensor]) -> Tensor:
        return made[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def contiguous(x: Tensor) -> Tensor:
    """As `x.contiguous()`."""
    if is_dynamo_compiling() or x.is_contiguous() or build.loaded is None:
        return x.contiguous()
    copy = build.loaded.contiguous_copy(x)
    if copy is None:
        return x.contiguous()
    return _Copy.apply(x, [copy]) if x.requires_grad else copy
