"""Replaces `mamba_ssm.ops.triton.layernorm_gated`. Outputs have the input's dtype."""

from typing import Any

import torch
from torch import Tensor, nn

from ..functional import gated_layer_norm, gated_rms_norm

__all__ = ["LayerNorm", "RMSNorm", "layernorm_fn", "rmsnorm_fn"]


def layernorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    """`norm(x) * silu(z)`, or without `norm_before_gate`, `norm(x * silu(z))`."""
    first = not norm_before_gate
    if is_rms_norm:
        return gated_rms_norm(x, z, weight, eps, bias=bias, gate_first=first, group_size=group_size)
    return gated_layer_norm(x, z, weight, bias, eps, gate_first=first, group_size=group_size)


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """Works like `layernorm_fn`, with RMSNorm."""
    return layernorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate, is_rms_norm=True)


class _Gated(nn.Module):
    __constants__ = ["_is_rms"]  # TorchScript takes this attribute as a constant.
    _is_rms = False

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        bias = None if self._is_rms else nn.Parameter(torch.empty_like(self.weight))
        self.register_parameter("bias", bias)
        self.reset_parameters()

    def reset_parameters(self: Any) -> None:
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return layernorm_fn(
            x, self.weight, self.bias, z, self.eps,  # type: ignore[arg-type]
            self.group_size, self.norm_before_gate, self._is_rms,
        )  # fmt: skip


class LayerNorm(_Gated):
    """`layernorm_fn` as a module."""


class RMSNorm(_Gated):
    """`rmsnorm_fn` as a module, with no bias."""

    _is_rms = True
