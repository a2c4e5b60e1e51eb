"""The public functions as `nn.Module`s, which hold the parameters and the options.

Pickles store these classes' paths and their attributes' names, so neither may change. TorchScript
must be able to compile every `forward`. It does not read the branches that are closed to it by
`torch.jit.is_scripting()`, so anything that it cannot compile goes there.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, cast, overload

import torch
from torch import Tensor, nn

from .functional import (
    _checks,
    _dropout,
    adaln_modulate,
    add_layer_norm,
    add_rms_norm,
    gated_rms_norm,
)
from .functional._activation import Activation, activation_fields
from .functional._common import Rounding
from .functional.group import group_norm
from .functional.plain import layer_norm, rms_norm

__all__ = ["AdaLayerNorm", "GatedRMSNorm", "GroupNorm", "LayerNorm", "RMSNorm"]


class _NormOptions:
    """The options and the initialisation that most of the modules share."""

    weight_offset = 0.0  # Torch's constructors call reset_parameters before an instance has this.
    if TYPE_CHECKING:  # TorchScript would read these annotations, and does not know Literal.
        dim: int | None
        rounding: Rounding
        out_dtype: torch.dtype | None
        in_place: bool

    def _set_options(
        self, *, dim: Any, weight_offset: Any, rounding: Any, out_dtype: Any, in_place: bool
    ) -> None:
        caller = type(self).__name__
        _checks.is_stepwise(caller, rounding)
        _checks.dtype_option(caller, "out_dtype", out_dtype)
        self.dim = dim
        self.rounding = rounding
        self.out_dtype = out_dtype
        self.in_place = in_place
        self.weight_offset = _checks.number(caller, "weight_offset", weight_offset)

    def reset_parameters(self: Any) -> None:
        if self.weight is not None:
            nn.init.constant_(self.weight, 1.0 - self.weight_offset)
        if getattr(self, "bias", None) is not None:  # nn.RMSNorm calls this before there is a bias.
            nn.init.zeros_(self.bias)


class _DropInNorm(_NormOptions):
    """What LayerNorm and RMSNorm add to the torch modules that they derive from."""

    if TYPE_CHECKING:
        _scripted_eps: Any
        _forward_pre_hooks: Any

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of format 1 lack these attributes.
        defaults = {
            "activation": None, "negative_slope": 0.01, "residual_dtype": None, "dropout_p": 0.0,
        }  # fmt: skip
        cast(Any, super()).__setstate__(defaults | state)

    def _set_fusions(
        self, *, activation: Any, negative_slope: float, residual_dtype: Any, dropout_p: Any
    ) -> None:
        caller = type(self).__name__
        activation_fields(caller, activation, negative_slope)  # This checks both.
        _checks.dtype_option(caller, "residual_dtype", residual_dtype)
        self.residual_dtype = residual_dtype
        self.dropout_p = _dropout.probability(caller, dropout_p)
        self.activation = activation
        self.negative_slope = float(negative_slope)

    def __prepare_scriptable__(self: Any) -> Any:
        """Hides the hook `_must_be_called` from TorchScript, which cannot compile it.

        A scripted nn.TransformerEncoderLayer does not look for hooks, so it would bypass this
        module and silently lose its options. We therefore hide `eps` too. That layer reads it, and
        so fails to compile, while our own `forward` reads `_scripted_eps`.
        """
        self._scripted_eps = self.eps
        if _must_be_called in self._forward_pre_hooks.values():
            self._forward_pre_hooks = _HiddenHook(self._forward_pre_hooks)
            self.__constants__ = ["normalized_shape"]
            self.__jit_ignored_attributes__ = ["eps"]
        return self


class _HiddenHook(OrderedDict):
    """A module's dict of hooks that counts `_must_be_called`, but does not yield it.

    Pickles of modules that were scripted store this class's path.
    """

    def values(self) -> Any:
        return [hook for hook in super().values() if hook is not _must_be_called]


class LayerNorm(_DropInNorm, nn.LayerNorm):
    """`torch.nn.LayerNorm` on `fusednorm.layer_norm`, whose options it takes as keywords.

    `y = (x - mean) / sqrt(var + eps) * (weight + weight_offset) + bias`. A fresh module's
    effective scale is 1, whatever its offset. Given a residual, `forward` returns
    `add_layer_norm`'s `(normed, summed)`, with dropout in training mode.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        dim: int | None = None,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        residual_dtype: torch.dtype | None = None,
        dropout_p: float = 0.0,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
        out_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        super().__init__(cast(Any, normalized_shape), eps, elementwise_affine, bias, device, dtype)
        self._set_fusions(
            activation=activation, negative_slope=negative_slope, residual_dtype=residual_dtype,
            dropout_p=dropout_p,
        )  # fmt: skip
        self._set_options(
            dim=dim, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
            in_place=in_place,
        )  # fmt: skip
        if weight_offset or out_dtype or rounding != "once" or dim is not None or activation:
            self.register_forward_pre_hook(_must_be_called)
        self.reset_parameters()

    @overload
    def forward(self, input: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, input: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:  # type: ignore[misc]
        eps = self._scripted_eps if torch.jit.is_scripting() else self.eps
        if residual is None:
            return layer_norm(
                input, self.normalized_shape, self.weight, self.bias, eps,
                dim=self.dim, weight_offset=self.weight_offset, rounding=self.rounding,
                out_dtype=self.out_dtype, in_place=self.in_place,
                activation=self.activation, negative_slope=self.negative_slope,
            )  # fmt: skip
        if self.activation is not None:
            raise ValueError("a norm with an activation takes no residual")
        if torch.jit.is_scripting():
            raise RuntimeError("under TorchScript, call the add_ function for a residual")
        else:
            return add_layer_norm(  # type: ignore[return-value]
                input, residual, self.normalized_shape, self.weight, self.bias, eps,
                dim=self.dim, weight_offset=self.weight_offset, rounding=self.rounding,
                out_dtype=self.out_dtype, in_place=self.in_place,
                residual_dtype=self.residual_dtype,
                dropout_p=self.dropout_p if self.training else 0.0,
            )  # fmt: skip

    def extra_repr(self) -> str:
        return super().extra_repr() + _non_default_options(self, LayerNorm)


class RMSNorm(_DropInNorm, nn.RMSNorm):
    """`torch.nn.RMSNorm` on `fusednorm.rms_norm`, whose options it takes as keywords.

    `y = x / sqrt(mean(x * x) + eps) * (weight + weight_offset) + bias`. A fresh module's
    effective scale is 1, whatever its offset. Given a residual, `forward` returns
    `add_rms_norm`'s `(normed, summed)`, with dropout in training mode.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = False,
        dim: int | None = None,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        residual_dtype: torch.dtype | None = None,
        dropout_p: float = 0.0,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
        out_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        super().__init__(cast(Any, normalized_shape), eps, elementwise_affine, device, dtype)
        self.bias = _parameter(bias and elementwise_affine, self.normalized_shape, device, dtype)
        self._set_fusions(
            activation=activation, negative_slope=negative_slope, residual_dtype=residual_dtype,
            dropout_p=dropout_p,
        )  # fmt: skip
        self._set_options(
            dim=dim, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
            in_place=in_place,
        )  # fmt: skip
        if weight_offset or bias or activation:
            self.register_forward_pre_hook(_must_be_called)
        self.reset_parameters()

    @overload
    def forward(self, x: Tensor, residual: None = None) -> Tensor: ...
    @overload
    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]: ...
    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:  # type: ignore[misc]
        eps = self._scripted_eps if torch.jit.is_scripting() else self.eps
        if residual is None:
            return rms_norm(
                x, self.normalized_shape, self.weight, eps, bias=self.bias,
                dim=self.dim, weight_offset=self.weight_offset, rounding=self.rounding,
                out_dtype=self.out_dtype, in_place=self.in_place,
                activation=self.activation, negative_slope=self.negative_slope,
            )  # fmt: skip
        if self.activation is not None:
            raise ValueError("a norm with an activation takes no residual")
        if torch.jit.is_scripting():
            raise RuntimeError("under TorchScript, call the add_ function for a residual")
        else:
            return add_rms_norm(  # type: ignore[return-value]
                x, residual, self.normalized_shape, self.weight, eps, bias=self.bias,
                dim=self.dim, weight_offset=self.weight_offset, rounding=self.rounding,
                out_dtype=self.out_dtype, in_place=self.in_place,
                residual_dtype=self.residual_dtype,
                dropout_p=self.dropout_p if self.training else 0.0,
            )  # fmt: skip

    def extra_repr(self) -> str:
        bias = "" if self.bias is None else ", bias=True"
        return super().extra_repr() + bias + _non_default_options(self, RMSNorm)


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` on `fusednorm.group_norm`, whose options it takes as keywords.

    `y = act((n(x + pre_bias) * weight + bias) * (1 + scale) + shift)`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Activation | None = None,
        negative_slope: float = 0.01,
        rounding: Rounding = "once",
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        activation_fields("GroupNorm", activation, negative_slope)
        _checks.is_stepwise("GroupNorm", rounding)
        _checks.dtype_option("GroupNorm", "out_dtype", out_dtype)
        self.activation, self.negative_slope = activation, float(negative_slope)
        self.rounding, self.out_dtype = rounding, out_dtype

    def forward(
        self,
        input: Tensor,
        pre_bias: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
    ) -> Tensor:
        if not torch.jit.is_scripting():
            _check_group_size(self, input)
        return group_norm(
            input, self.num_groups, self.weight, self.bias, self.eps, pre_bias=pre_bias,
            scale=scale, shift=shift, activation=self.activation,
            negative_slope=self.negative_slope, rounding=self.rounding, out_dtype=self.out_dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return super().extra_repr() + _non_default_options(self, GroupNorm)


class AdaLayerNorm(_NormOptions, nn.Module):
    """`(n(x) * weight + bias) * (1 + scale) + shift`: `fusednorm.adaln_modulate` as a module.

    It has a weight, and unless `bias=False` a bias, only with `elementwise_affine=True`.
    """

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        elementwise_affine: bool = False,
        *,
        bias: bool = True,
        add_one_to_scale: bool = True,
        norm: Literal["layer", "rms"] = "layer",
        rounding: Rounding = "stepwise",
        out_dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.choice("AdaLayerNorm", "norm", norm, ("layer", "rms"))
        _checks.is_stepwise("AdaLayerNorm", rounding)
        _checks.dtype_option("AdaLayerNorm", "out_dtype", out_dtype)
        self.hidden_size = hidden_size
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.add_one_to_scale = add_one_to_scale
        self.norm = norm
        self.rounding = rounding
        self.out_dtype = out_dtype
        self.weight = _parameter(elementwise_affine, (hidden_size,), device, dtype)
        self.bias = _parameter(elementwise_affine and bias, (hidden_size,), device, dtype)
        self.reset_parameters()

    def forward(
        self, x: Tensor, scale: Tensor, shift: Tensor | None = None, frame_seqlen: int | None = None
    ) -> Tensor:
        if not torch.jit.is_scripting():
            _check_width(self, x)
        return adaln_modulate(
            x, scale, shift, frame_seqlen, self.eps, self.add_one_to_scale, norm=self.norm,
            weight=self.weight, bias=self.bias, rounding=self.rounding, out_dtype=self.out_dtype,
        )  # fmt: skip

    def extra_repr(self) -> str:
        head = f"{self.hidden_size}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"
        return head + _non_default_options(self, AdaLayerNorm)


class GatedRMSNorm(_NormOptions, nn.Module):
    """`rms_norm(x) * act(gate)` or `rms_norm(x * act(gate))`: `gated_rms_norm` as a module."""

    def __init__(
        self,
        hidden_size: int,
        eps: float | None = None,
        *,
        elementwise_affine: bool = True,
        bias: bool = False,
        activation: Literal["silu", "sigmoid"] = "silu",
        gate_first: bool = False,
        group_size: int | None = None,
        dim: int | None = None,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
        out_dtype: torch.dtype | None = None,
        in_place: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.choice("GatedRMSNorm", "activation", activation, ("silu", "sigmoid"))
        _checks.group_size("GatedRMSNorm", group_size, hidden_size)
        self.hidden_size = hidden_size
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.activation = activation
        self.gate_first = gate_first
        self.group_size = group_size
        self._set_options(
            dim=dim, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
            in_place=in_place,
        )  # fmt: skip
        self.weight = _parameter(elementwise_affine, (hidden_size,), device, dtype)
        self.bias = _parameter(elementwise_affine and bias, (hidden_size,), device, dtype)
        self.reset_parameters()

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            _check_width(self, x)
        return gated_rms_norm(
            x, gate, self.weight, self.eps, activation=self.activation, gate_first=self.gate_first,
            group_size=self.group_size, bias=self.bias,
            dim=self.dim, weight_offset=self.weight_offset, rounding=self.rounding,
            out_dtype=self.out_dtype, in_place=self.in_place,
        )  # fmt: skip

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}" + _non_default_options(self, GatedRMSNorm)


def _must_be_called(module: nn.Module, args: tuple) -> None:
    """A hook that does nothing, for a norm whose options change its result.

    nn.TransformerEncoderLayer's inference path reads a norm's weight and bias and applies torch's
    LayerNorm without calling the module, unless some module has a hook. Pickles store this
    function's path.
    """


def _parameter(present: bool, shape: Any, device: Any, dtype: Any) -> nn.Parameter | None:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if present else None


def _check_width(module: Any, x: Tensor) -> None:
    if isinstance(x, Tensor) and x.shape[-1:] != (module.hidden_size,):
        raise _checks.ArgumentError(
            f"{type(module).__name__}: x has shape {list(x.shape)}, but hidden_size is "
            f"{module.hidden_size}"
        )


def _check_group_size(module: Any, x: Tensor) -> None:
    """Torch's module refuses a batch of one whose groups have one value each, in these words."""
    if isinstance(x, Tensor) and x.dim() > 1 and x.numel() == x.shape[1] == module.num_groups:
        raise _checks.ArgumentError(
            "GroupNorm: Expected more than 1 value per channel when training, got input size "
            f"{list(x.shape)} in {module.num_groups} groups"
        )


def _non_default_options(module: nn.Module, cls: Any) -> str:
    """Lists, for `extra_repr`, the keyword-only options of `cls` that the module has changed."""
    text = ""
    for name, default in cls.__init__.__kwdefaults__.items():
        if name in ("bias", "device", "dtype"):  # These are not stored as options.
            continue
        value = getattr(module, name)
        if value != default:
            text += f", {name}={value!r}"
    return text
