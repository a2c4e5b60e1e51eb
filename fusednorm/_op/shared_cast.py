"""One 16-bit copy of an fp32 result, for the several products that read it under autocast.

Autocast would cast it once for each product, and add their gradients in fp32. Here each product
gets an alias of one copy. The aliases are separate outputs to autograd, so their gradients arrive
apart, and are added in fp32 as well.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._build import extension as build
from . import derivatives, library, observer
from .signature import Call


def shared_cast(x: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
    return _SharedCast.apply(x, dtype, count)


def run_shared(call: Call, count: int) -> tuple[tuple[Tensor, ...], None, Tensor | None]:
    """As `route.run`, with `count` aliases of the output. No fp32 result is written at all."""
    outputs = _SharedNorm.apply(*call, count)
    summed = None if call.residual is None else outputs[count]
    observer.show(call, outputs[0], summed, on_kernels=True, aliases=outputs[1:count])
    return outputs[:count], None, summed


def _aliases(tensor: Tensor, count: int) -> tuple[Tensor, ...]:
    return tuple(tensor.detach() for _ in range(count))


def _total(grads: Sequence[Tensor | None]) -> Tensor | None:
    """Adds the gradients in fp32. A lone one is returned as it is."""
    terms = [grad for grad in grads if grad is not None]
    if len(terms) < 2:
        return next(iter(terms), None)
    is_final = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    if is_final and build.loaded and (total := build.loaded.sum_widely(terms)) is not None:
        return total
    return sum(terms[1:], terms[0].float())


class _SharedCast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return _aliases(x.to(dtype), count)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        return _total(grads), None, None


class _SharedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *fields, ctx.count = arguments
        outputs = library.norm(*fields)
        derivatives.save(ctx, (*Call._fields, "count"), Call(*fields), outputs)
        ctx.set_materialize_grads(False)
        return *_aliases(outputs[0], ctx.count), *outputs[2:]

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        found = derivatives.gradients_of(ctx, _total(grads[: ctx.count]), *grads[ctx.count :])
        return *(found.get(name) for name in Call._fields), None
