"""One 16-bit copy of an fp32 result, for the several products that read it under autocast.

Autocast would cast it once for each product, and add their gradients in fp32. Here each product
gets an alias of one copy. The aliases are separate outputs to autograd, so their gradients arrive
apart, and are added in fp32 as well.
"""

from typing import Any

import torch
from torch import Tensor

from .._build import extension as build


def shared_cast(x: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    if build.loaded and x.requires_grad and torch.is_grad_enabled():
        return tuple(build.loaded.share(x.to(dtype), count))
    return _SharedCast.apply(x, dtype, count)


class _SharedCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        copy = x.to(dtype)
        return tuple(copy.detach() for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        terms = [grad for grad in grads if grad is not None]
        return sum(terms[1:], terms[0].float()) if terms else None, None, None
