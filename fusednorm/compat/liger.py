"""In place of the norms in `liger_kernel.transformers`. Outputs have the input's dtype.

One default differs: `LigerRMSNorm`'s `in_place` is False here. Liger's True writes the input's
gradient over the output's, which corrupts that gradient if another branch shares it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..functional import _checks, add_rms_norm, layer_norm, rms_norm

__all__ = ["LigerFusedAddRMSNorm", "LigerLayerNorm", "LigerRMSNorm"]

# Liger takes each mode by name or by number.
_CASTING_MODES = ("llama", "gemma", "none", 0, 1, -1)


class _Liger(nn.Module):
    def __setstate__(self, state: dict[str, Any]) -> None:
        # Format 1 did not store how to initialise.
        init_fn = "zeros" if state.get("offset") else "ones"
        super().__setstate__({"init_fn": init_fn, "random_bias": False} | state)

    def _set_weight(self, hidden_size: int, init_fn: str, present: bool = True) -> None:
        _checks.choice(type(self).__name__, "init_fn", init_fn, ("ones", "zeros"))
        self.init_fn = init_fn
        self.weight: nn.Parameter | None
        self.register_parameter(
            "weight", nn.Parameter(torch.empty(hidden_size)) if present else None
        )

    def reset_parameters(self) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1.0 if self.init_fn == "ones" else 0.0)


class _RMSOptions(_Liger):
    def __init__(self, eps: float, offset: float, casting_mode: str, in_place: bool) -> None:
        super().__init__()
        if casting_mode not in _CASTING_MODES:
            _checks.choice(type(self).__name__, "casting_mode", casting_mode, _CASTING_MODES[:3])
        self.variance_epsilon = eps
        self.offset = offset
        self.casting_mode = casting_mode
        self.in_place = in_place

    def _is_stepwise(self) -> bool:
        """Liger's "none" computes in the input's dtype; the nearest here is fp32 rounded once."""
        return str(self.casting_mode) in ["llama", "0"]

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
        self._set_weight(hidden_size, init_fn, elementwise_affine)
        self.reset_parameters()

    def forward(self, hidden_states: Tensor) -> Tensor:
        return rms_norm(
            hidden_states, hidden_states.shape[-1:], self.weight, self.variance_epsilon,
            weight_offset=float(self.offset),
            rounding="stepwise" if self._is_stepwise() else "once", out_dtype=hidden_states.dtype,
            in_place=self.in_place,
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
        self._set_weight(hidden_size, init_fn)
        self.reset_parameters()

    def forward(self, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        dtype = hidden_states.dtype
        return add_rms_norm(
            hidden_states, residual, hidden_states.shape[-1:], self.weight, self.variance_epsilon,
            weight_offset=float(self.offset),
            rounding="stepwise" if self._is_stepwise() else "once", residual_dtype=dtype,
            out_dtype=dtype, in_place=self.in_place,
        )  # fmt: skip


class LigerLayerNorm(_Liger):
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
        self._set_weight(hidden_size, init_fn)
        self.random_bias = bias
        self.bias = nn.Parameter(torch.empty(hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        (nn.init.normal_ if self.random_bias else nn.init.zeros_)(self.bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(
            hidden_states, hidden_states.shape[-1:], self.weight, self.bias, self.variance_epsilon,
            out_dtype=hidden_states.dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"
