"""A fused add whose sum has an autograd node of its own.

A fused call is one node with two outputs, so a gradient that is asked for at its sum lacks the path
through the norm. Where the user wrote an add and a norm and can still reach the sum, forward stays
one kernel, but the graph has the two nodes that the user wrote.
"""

from typing import Any

import torch
from torch import Tensor

from .._torch import private
from . import derivatives, library, observer, reference, route, subclasses
from .signature import Backward, Call, operands

_ADDS = ("x", "residual", "branch_scale")


def run_with_separate_sum(call: Call, unshared: bool = False) -> tuple[Tensor, None, Tensor]:
    """As `route.run`, for a call with a residual and no dropout.

    With `unshared`, autograd keeps an alias of the sum, and nothing refers to the returned object.
    """
    norm = call._replace(residual=None, branch_scale=None, branch_gain=1.0, summed_dtype=None)
    is_plain = all(map(subclasses.is_ordinary, operands(call).values()))
    is_eager = not (private.are_transforms_active() or private.has_tangents())
    if not (is_plain and is_eager and library.extension_for(call)):
        summed = reference.prepared(call)
        x = _Alias.apply(summed) if unshared else summed
        return route.run(norm._replace(x=x))[0], None, summed
    with torch.no_grad():
        out, stats, summed = library.norm(*call)
    summed = _ComputedSum.apply(call, [summed], *(getattr(call, name) for name in _ADDS))
    x = _Alias.apply(summed) if unshared else summed
    out = _ComputedNorm.apply(*norm._replace(x=x), [out, stats])
    observer.show(call, out, x, on_kernels=True)
    return out, None, summed


class _Alias(torch.autograd.Function):
    """The same memory and version counter. Unlike a view, it does not refer to its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return grad


class _ComputedSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, made: list[Tensor], *terms: Any) -> Tensor:
        needs = zip(_ADDS, terms, ctx.needs_input_grad[2:], strict=True)
        ctx.wanted = {name: term.dtype for name, term, is_needed in needs if is_needed}
        ctx.gain = call.branch_gain
        ctx.save_for_backward(call.branch_scale, call.x if "branch_scale" in ctx.wanted else None)
        return made[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        scale, branch = ctx.saved_tensors
        if scale is None and ctx.gain == 1:
            grads = dict.fromkeys(ctx.wanted, grad)
        else:
            call = Call(grad, branch_scale=scale, branch_gain=ctx.gain)
            grads = reference.backward(Backward(call, None, grad, grad, branch, ctx.wanted))
        return None, None, *(grads.get(name) for name in _ADDS)


class _ComputedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *fields, outputs = arguments
        derivatives.save(ctx, (*Call._fields, "outputs"), Call(*fields), outputs)
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        grads = derivatives.gradients_of(ctx, grad)
        return *(grads.get(name) for name in Call._fields), None
