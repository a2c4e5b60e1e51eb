"""The base class of Apex's and Uni-Core's modules, which both take a `normalized_shape`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..functional import _checks, layer_norm, rms_norm


class ShapedNorm(nn.Module):
    """A LayerNorm or RMSNorm whose subclass chooses the output's dtype.

    Like the originals, it is no `nn.LayerNorm`. That matters because trainers use a module's class
    to decide which parameters get weight decay.
    """

    __constants__ = ["normalized_shape"]  # TorchScript takes these attributes as constants.
    _centre = False  # A subclass sets this to be a LayerNorm with a bias, not an RMSNorm without.
    if TYPE_CHECKING:
        weight: nn.Parameter | None
        bias: nn.Parameter | None

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__()
        self.normalized_shape = torch.Size(_checks.as_shape(type(self).__name__, normalized_shape))
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        for name in ("weight", "bias") if self._centre else ("weight",):
            empty = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, empty)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self._centre and self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        shape, out_dtype = self.normalized_shape, self._out_dtype(input)
        if hasattr(self, "bias"):  # TorchScript decides this statically, and compiles one branch.
            return layer_norm(input, shape, self.weight, self.bias, self.eps, out_dtype=out_dtype)
        else:
            return rms_norm(input, shape, self.weight, self.eps, out_dtype=out_dtype)

    def _out_dtype(self, input: Tensor) -> torch.dtype:
        return input.dtype

    def extra_repr(self) -> str:
        shape = tuple(self.normalized_shape)
        return f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
