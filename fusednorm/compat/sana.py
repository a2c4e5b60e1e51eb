"""Replaces Sana's `diffusion.model.norms.RMSNorm`, and the switch that picks its kernel."""

import os

import torch
from torch import Tensor, nn

from ..functional import rms_norm

__all__ = ["RMSNorm", "TorchRMSNorm", "get_rmsnorm_class"]


class _SanaNorm(nn.Module):
    def __init__(
        self, dim: int, scale_factor: float = 1.0, eps: float = 1e-6, norm_dim: int = -1
    ) -> None:
        super().__init__()
        self.scale_factor = scale_factor
        self.eps = eps
        self.norm_dim = norm_dim
        self.weight = nn.Parameter(torch.empty(dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, self.scale_factor)

    def extra_repr(self) -> str:
        return f"{self.weight.numel()}, eps={self.eps}, norm_dim={self.norm_dim}"


class RMSNorm(_SanaNorm):
    """`x / sqrt(mean(x * x) + eps) * weight` over `norm_dim`, rounded once to x's dtype.

    `dim` is the size of that dimension, and `scale_factor` is the weight's initial value.
    """

    def forward(self, x: Tensor) -> Tensor:
        weight, dim = self.weight, None if self.norm_dim == -1 else self.norm_dim
        return rms_norm(x, weight.shape, weight, self.eps, dim=dim, out_dtype=x.dtype)


class TorchRMSNorm(_SanaNorm):
    """`RMSNorm` in plain PyTorch, which never runs a fused kernel of ours."""

    def forward(self, x: Tensor) -> Tensor:
        rows = x.movedim(self.norm_dim, -1).to(torch.promote_types(x.dtype, torch.float32))
        normed = rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + self.eps)
        return (normed * self.weight).movedim(-1, self.norm_dim).type_as(x)


def get_rmsnorm_class() -> type[nn.Module]:
    """Returns `RMSNorm`, or `TorchRMSNorm` if SANA_USE_LIGER is 0, false or False."""
    return TorchRMSNorm if os.environ.get("SANA_USE_LIGER") in ("0", "false", "False") else RMSNorm
