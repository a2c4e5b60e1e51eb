"""Replaces the norms in `liger_kernel.transformers`. Outputs have the input's dtype.

One default differs: `in_place` is always False here. Liger's True writes the input's gradient over
the output's, which corrupts that gradient if another branch shares it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..functional import _checks, add_rms_norm, group_norm, layer_norm, rms_norm
from ._liger_functions import (
    LigerFusedAddRMSNormFunction,
    LigerGroupNormFunction,
    LigerLayerNormFunction,
    LigerModulatedRMSNormFunction,
    LigerRMSNormFunction,
    liger_fused_add_rms_norm,
    liger_group_norm,
    liger_layer_norm,
    liger_modulated_rms_norm,
    liger_rms_norm,
    modulated,
    needs_gathering,
    rounding_of,
)

__all__ = [
    "LigerFusedAddRMSNorm",
    "LigerFusedAddRMSNormFunction",
    "LigerGroupNorm",
    "LigerGroupNormFunction",
    "LigerLayerNorm",
    "LigerLayerNormFunction",
    "LigerModulatedRMSNorm",
    "LigerModulatedRMSNormFunction",
    "LigerRMSNorm",
    "LigerRMSNormForGemma",
    "LigerRMSNormForGemma2",
    "LigerRMSNormForGemma3",
    "LigerRMSNormForGemma4",
    "LigerRMSNormForGlm4",
    "LigerRMSNormForMuseGlimmer",
    "LigerRMSNormForMuseGlimmerTextCentered",
    "LigerRMSNormForOlmo2",
    "LigerRMSNormForQwen3Next",
    "LigerRMSNormFunction",
    "liger_fused_add_rms_norm",
    "liger_group_norm",
    "liger_layer_norm",
    "liger_modulated_rms_norm",
    "liger_rms_norm",
]


class _LigerNorm(nn.Module):
    """The weight and its initialisation, which all of Liger's modules have."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of format 1 lack the attributes that `reset_parameters` reads.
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


class _LigerRMSNormBase(_LigerNorm):
    """The options that Liger's three kinds of RMSNorm share."""

    def __init__(self, eps: float, offset: float, casting_mode: str, in_place: bool) -> None:
        super().__init__()
        rounding_of(type(self).__name__, casting_mode)
        self.variance_epsilon = eps
        self.offset = offset
        self.casting_mode = casting_mode
        self.in_place = in_place

    def _is_stepwise(self) -> bool:
        """Repeats the decision of `rounding_of`, in code that TorchScript can compile."""
        return str(self.casting_mode) in ["llama", "0"]

    def extra_repr(self) -> str:
        shape = "".join(f"{tuple(weight.shape)}, " for weight in self.parameters())
        return (
            f"{shape}eps={self.variance_epsilon}, offset={self.offset}, "
            f"casting_mode={self.casting_mode!r}, in_place={self.in_place}"
        )


class LigerRMSNorm(_LigerRMSNormBase):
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
        # TorchScript skips a branch only if this test is the whole of its condition.
        if not torch.jit.is_scripting():  # noqa: SIM102
            if needs_gathering(hidden_states, self.weight):
                return liger_rms_norm(
                    hidden_states, self.weight, self.variance_epsilon, offset=self.offset,
                    casting_mode=self.casting_mode, in_place=self.in_place,
                )  # fmt: skip
        return rms_norm(
            hidden_states, hidden_states.shape[-1:], self.weight, self.variance_epsilon,
            weight_offset=float(self.offset),
            rounding="stepwise" if self._is_stepwise() else "once", out_dtype=hidden_states.dtype,
            in_place=self.in_place,
        )  # fmt: skip


class LigerFusedAddRMSNorm(_LigerRMSNormBase):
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


class LigerModulatedRMSNorm(_LigerRMSNormBase):
    """`LigerRMSNorm(x) * (1 + scale) + shift`. Every `casting_mode` rounds as "gemma" does."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        offset: float = 0.0,
        casting_mode: str = "llama",
        init_fn: str = "ones",
        in_place: bool = False,
        elementwise_affine: bool = True,
    ) -> None:
        super().__init__(eps, offset, casting_mode, in_place)
        self.elementwise_affine = elementwise_affine
        self._set_weight(hidden_size, init_fn, elementwise_affine)
        self.reset_parameters()

    def forward(self, hidden_states: Tensor, scale: Tensor, shift: Tensor | None = None) -> Tensor:
        eps, offset = self.variance_epsilon, float(self.offset)
        if torch.jit.is_scripting():
            return modulated(hidden_states, self.weight, scale, shift, eps, offset)
        else:
            return liger_modulated_rms_norm(hidden_states, self.weight, scale, shift, eps, offset)


class _LigerNormWithBias(_LigerNorm):
    """Liger's LayerNorm and GroupNorm always have a bias, which starts at random or at zero."""

    def _set_parameters(self, size: int, init_fn: str, random_bias: bool) -> None:
        self._set_weight(size, init_fn)
        self.random_bias = random_bias
        self.bias = nn.Parameter(torch.empty(size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.random_bias:
            nn.init.normal_(self.bias)
        else:
            nn.init.zeros_(self.bias)


class LigerGroupNorm(_LigerNormWithBias):
    """`group_norm` as a module. Unlike torch's, it takes the channels before the groups.

    `bias` means what it does for `LigerLayerNorm`.
    """

    def __init__(
        self,
        num_channels: int,
        num_groups: int,
        eps: float = 1e-6,
        bias: bool = False,
        init_fn: str = "ones",
    ) -> None:
        super().__init__()
        self.num_channels, self.num_groups = num_channels, num_groups
        self.eps = self.variance_epsilon = eps
        self._set_parameters(num_channels, init_fn, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, eps = hidden_states, self.variance_epsilon
        return group_norm(x, self.num_groups, self.weight, self.bias, eps, out_dtype=x.dtype)

    def extra_repr(self) -> str:
        return f"num_channels={self.num_channels}, num_groups={self.num_groups}, eps={self.eps}"


class LigerLayerNorm(_LigerNormWithBias):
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
        self._set_parameters(hidden_size, init_fn, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        return layer_norm(
            hidden_states, hidden_states.shape[-1:], self.weight, self.bias, self.variance_epsilon,
            out_dtype=hidden_states.dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.variance_epsilon}"


# Liger has a class for each family of models. They differ only in their arguments and defaults.


class LigerRMSNormForOlmo2(LigerRMSNorm):
    pass


class LigerRMSNormForGlm4(LigerRMSNorm):
    pass


class LigerRMSNormForGemma(LigerRMSNorm):
    def __init__(
        self, hidden_size: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma",
        init_fn: str = "zeros", in_place: bool = False, row_mode: bool | None = None,
    ) -> None:  # fmt: skip
        super().__init__(hidden_size, eps, offset, casting_mode, init_fn, in_place, row_mode)


class LigerRMSNormForGemma2(LigerRMSNormForGemma):
    pass


class LigerRMSNormForQwen3Next(LigerRMSNormForGemma):
    pass


class LigerRMSNormForMuseGlimmerTextCentered(LigerRMSNormForGemma):
    pass


class LigerRMSNormForGemma3(LigerRMSNorm):
    def __init__(
        self, dim: int, eps: float = 1e-6, offset: float = 1.0, casting_mode: str = "gemma",
        init_fn: str = "zeros", in_place: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(dim, eps, offset, casting_mode, init_fn, in_place)


class LigerRMSNormForMuseGlimmer(LigerRMSNorm):
    def __init__(
        self, dim: Any = None, eps: float = 1e-6, offset: float = 0.0, casting_mode: str = "gemma",
        init_fn: str = "ones", in_place: bool = False, with_scale: bool = True,
    ) -> None:  # fmt: skip
        super().__init__(
            dim, eps, offset, casting_mode, init_fn, in_place, elementwise_affine=with_scale
        )
        self.with_scale = with_scale


class LigerRMSNormForGemma4(LigerRMSNormForMuseGlimmer):
    pass
