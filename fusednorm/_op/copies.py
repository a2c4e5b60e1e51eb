"""Makes a tensor contiguous with our transpose kernel, which is faster than PyTorch's copy.

PyTorch reads a transposed tensor without coalescing: it fetches a 32-byte sector for each element.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._build import extension as build


class _Copy(torch.autograd.Function):
    """Connects a copy that already exists to its source in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, copy: list[Tensor]) -> Tensor:
        # The list hides the copy from autograd, which would return a view of an input.
        return copy[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def connected(copy: Tensor, source: Tensor) -> Tensor:
    """Returns `copy`, which has the values of `source`, with a gradient that goes to `source`."""
    return _Copy.apply(source, [copy]) if source.requires_grad and torch.is_grad_enabled() else copy


def contiguous(x: Tensor) -> Tensor:
    """Returns `x.contiguous()`, and leaves any tensor that the extension declines to torch."""
    if is_dynamo_compiling() or x.is_contiguous() or build.loaded is None:
        return x.contiguous()
    copy = build.loaded.contiguous_copy(x)
    return x.contiguous() if copy is None else connected(copy, x)
