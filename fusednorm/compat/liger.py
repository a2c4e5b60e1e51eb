"""In place of the norms in `liger_kernel.transformers`. Outputs have the input's dtype.

One default differs: `LigerRMSNorm`'s `in_place` is False here. Liger's True writes the input's
gradient over the output's, which corrupts that gradient if another branch shares it.
"""

import torch
from torch import Tensor, nn

from .. import _checks
from ..functional import _Rounding, add_rms_norm, layer_norm, rms_norm

__all__ = ["LigerFusedAddRMSNorm", "LigerLayerNorm", "LigerRMSNorm"]

# Liger takes each mode by name or by number. Its "none" computes in the input's dtype; the nearest
# here is fp32 rounded once.
_ROUNDINGS: dict[str | int, _Rounding] = {
    "llama": "stepwise",
    "gemma": "once",
    "none": "once",
    0: "stepwise",
    1: "once",
    -1: "once",
}


def _weight(module: nn.Module, hidden_size: int, init_fn: str) -> nn.Parameter:
    _checks.choice(type(module).__name__, "init_fn", init_fn, ("ones", "zeros"))
    return nn.Parameter(torch.ones(hidden_size) if init_fn == "ones" else torch.zeros(hidden_size))


class _RMSOptions(nn.Module):
    def __init__(self, eps: float, offset: float, casting_mode: str, in_place: bool) -> None:
        super().__init__()
        if casting_mode not in _ROUNDINGS:
            modes = ("llama", "gemma", "none")
            _checks.choice(type(self).__name__, "casting_mode", casting_mode, modes)
        self.variance_epsilon = eps
        self.offset = offset
        self.casting_mode = casting_mode
        self.in_place = in_place

    def extra_repr(self) -> str:
        shape = "".join(f"{tuple(weight.shape)}, " for weight in self.parameters())
        return (
            f"{shape}eps={self.variance_epsilon}, offset={self.offset}, "
            f"casting_mode={self.casting_mode!r}, in_place={self.in_place}"
        )


class LigerRMSNorm(_RMSOptions):
    """`x / sqrt(mean(x * x) + eps) * (weight + offset)`.

    `casting_mode="llama"` rounds before the weight, and "gemma" and "none" round once. `row_mode`
    picks one of Liger's kernels, and has no effect. Hazard: `in_place=True` corrupts an output
    gradient that anything else reads.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
        row_mode: bool | None = None,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(eps, offset, casting_mode, in_place)
        self.row_mode = row_mode
        self.elementwise_affine = elementwise_affine
        self.weight: nn.Parameter | None
        weight = _weight(self, hidden_size, init_fn) if elementwise_affine else None
        self.register_parameter("weight", weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(
            hidden_states, hidden_states.shape[-1], self.weight, self.variance_epsilon,
            weight_offset=self.offset, rounding=_ROUNDINGS[self.casting_mode],
            out_dtype=hidden_states.dtype, in_place=self.in_place,
        )  # fmt: skip


class LigerFusedAddRMSNorm(_RMSOptions):
    """`(LigerRMSNorm(summed), summed)`, where `summed = hidden_states + residual`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
    ) -> None:
        super().__init__(eps, offset, casting_mode, in_place)
        self.weight = _weight(self, hidden_size, init_fn)

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        dtype = hidden_states.dtype
        return add_rms_norm(
            hidden_states, residual, hidden_states.shape[-1], self.weight, self.variance_epsilon,
            weight_offset=self.offset, rounding=_ROUNDINGS[self.casting_mode],
            residual_dtype=dtype, out_dtype=dtype, in_place=self.in_place,
        )  # fmt: skip


class LigerLayerNorm(nn.Module):
    """`(x - mean) / sqrt(var + eps) * weight + bias`.

    As in Liger there is always a bias: `bias=True` starts it at random values, and False at zero.
    `impl`, `mode` and `backend` pick one of Liger's kernels, and have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
        impl: str | None = None,
        mode: str | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = hidden_size
        self.eps = self.variance_epsilon = eps
        self.impl, self.mode = impl or backend, mode
        self.weight = _weight(self, hidden_size, init_fn)
        self.bias = nn.Parameter(torch.randn(hidden_size) if bias else torch.zeros(hidden_size))

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(
            hidden_states, hidden_states.shape[-1], self.weight, self.bias, self.variance_epsilon,
            out_dtype=hidden_states.dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"
