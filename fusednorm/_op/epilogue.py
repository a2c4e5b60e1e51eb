"""Finishes a convolution in one pass: its bias, and then an activation, a gate or a residual add.

On a GPU, torch adds a convolution's bias in a pass of its own, and a slow one, because the bias is
broadcast. `fuse` runs the convolution without its bias, and then this.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._build import extension as build
from .reference import activated


class Epilogue(NamedTuple):
    activation: str = "none"
    negative_slope: float = 0.0
    # If this is 0 or 1, that half of the channels is activated, and multiplies the other half.
    gating_half: int | None = None

    def formula(self, y: Tensor, residual: Tensor | None) -> Tensor:
        """What follows the bias. `y` has it already."""
        if self.gating_half is not None:
            halves = y.chunk(2, 1)
            gate = activated(halves[self.gating_half], self.activation, self.negative_slope)
            return halves[1 - self.gating_half] * gate
        if residual is not None:
            return y + residual
        return activated(y, self.activation, self.negative_slope)

    def run(self, x: Tensor, bias: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x` is the result without the bias. Only a residual add may need a gradient."""
        given = (t for t in (x, bias, residual) if t is not None)
        if torch.is_grad_enabled() and any(t.requires_grad for t in given):
            return _BiasAndResidual.apply(x, bias, residual)
        extension = build.get(x.device)
        bias = bias if bias.dtype == x.dtype else bias.to(x.dtype)  # As autocast would.
        if (
            extension
            and (out := extension.finish_convolution(x, bias, residual, *self)) is not None
        ):
            return out
        wide = torch.promote_types(x.dtype, torch.float32)
        y = x + bias.to(wide).view(-1, *[1] * (x.dim() - 2))
        return self.formula(y, residual).to(x.dtype)


class _BiasAndResidual(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, residual: Tensor) -> Tensor:
        return Epilogue().run(x, bias, residual)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:  # type: ignore[override]
        of_bias = grad.sum([0, *range(2, grad.dim())]) if ctx.needs_input_grad[1] else None
        return grad, of_bias, grad
