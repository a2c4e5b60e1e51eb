"""In place of flash-attention's `ops.triton.layer_norm`, `ops.layer_norm` and `ops.rms_norm`."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .._op.library import needs_derivative
from ..functional import _checks, _dropout, add, plain

__all__ = [
    "DropoutAddLayerNorm",
    "DropoutAddRMSNorm",
    "RMSNorm",
    "dropout_add_layer_norm",
    "dropout_add_layer_norm_parallel_residual",
    "dropout_add_rms_norm",
    "dropout_add_rms_norm_parallel_residual",
    "layer_norm",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "rms_norm",
    "rms_norm_fn",
]


def layer_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """The norm of `dropout(x * rowscale) + dropout(x1) + residual`.

    After it come a second norm if there is a `weight1`, the sum if `prenorm`, and both masks if
    `return_dropout_mask`.
    """
    if x1 is not None and rowscale is not None:
        raise _checks.ArgumentError("layer_norm_fn: rowscale is not supported beside x1")
    outputs, summed, masks = _run(
        _Sum(x, x1, residual, residual_in_fp32, dropout_p, return_dropout_mask, rowscale),
        [(weight, bias)] if weight1 is None else [(weight, bias), (weight1, bias1)],
        is_rms_norm, (out, residual_out), eps=eps, weight_offset=float(zero_centered_weight),
        out_dtype=out.dtype if out is not None else out_dtype or x.dtype,
    )  # fmt: skip
    return _packed(outputs + [summed] * prenorm + masks * return_dropout_mask)


def rms_norm_fn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with no centring."""
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm,
        residual_in_fp32, zero_centered_weight, True, return_dropout_mask, out_dtype, out,
        residual_out,
    )  # fmt: skip


def layer_norm_linear_fn(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    residual: Tensor | None = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """A linear layer on `layer_norm_fn`'s result, then the sum if `prenorm`."""
    kind = x.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype
    terms = _Sum(x, None, residual, residual_in_fp32, 0.0, False)
    [y], summed, _ = _run(terms, [(norm_weight, norm_bias)], is_rms_norm, eps=eps, out_dtype=dtype)
    bias = None if linear_bias is None else linear_bias.to(dtype)
    return _packed([nn.functional.linear(y, linear_weight.to(dtype), bias)] + [summed] * prenorm)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float) -> Tensor:
    """In x's dtype."""
    return plain.layer_norm(x, x.shape[-1], weight, bias, epsilon, out_dtype=x.dtype)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """In x's dtype."""
    return plain.rms_norm(x, x.shape[-1], weight, epsilon, out_dtype=x.dtype)


def _single(is_rms: bool) -> Any:
    def dropout_add_norm(
        x0: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        dropout_p: float,
        epsilon: float,
        rowscale: Tensor | None = None,
        layerscale: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> Any:
        """The norm of `dropout(x0 * rowscale * layerscale) + residual`, its sum and its mask."""
        terms = _Sum(
            x0,
            None,
            residual,
            residual_in_fp32,
            dropout_p,
            return_dropout_mask,
            rowscale,
            layerscale,
        )
        outputs, summed, masks = _run(
            terms, [(weight, bias)], is_rms, eps=epsilon, out_dtype=x0.dtype
        )
        masks = [_as_bytes(masks[0], x0)] if return_dropout_mask else []
        return _packed(outputs + [summed] * prenorm + masks)

    return dropout_add_norm


def _parallel(is_rms: bool) -> Any:
    def dropout_add_norm_parallel_residual(
        x0: Tensor,
        x1: Tensor | None,
        residual: Tensor | None,
        weight0: Tensor,
        bias0: Tensor | None,
        weight1: Tensor | None,
        bias1: Tensor | None,
        dropout_p: float,
        epsilon: float,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
        return_dropout_mask: bool = False,
    ) -> tuple[Any, ...]:
        """As `layer_norm_fn`, but an absent second norm is returned as None."""
        outputs, summed, masks = _run(
            _Sum(x0, x1, residual, residual_in_fp32, dropout_p, return_dropout_mask),
            [(weight0, bias0)] if weight1 is None else [(weight0, bias0), (weight1, bias1)],
            is_rms, eps=epsilon, out_dtype=x0.dtype,
        )  # fmt: skip
        masks = [_as_bytes(mask, x0) for mask in masks] if return_dropout_mask else []
        return (*[*outputs, None][:2], *[summed] * prenorm, *masks)

    return dropout_add_norm_parallel_residual


dropout_add_layer_norm, dropout_add_rms_norm = _single(False), _single(True)
dropout_add_layer_norm_parallel_residual = _parallel(False)
dropout_add_rms_norm_parallel_residual = _parallel(True)


class _Sum(NamedTuple):
    x: Tensor
    x1: Tensor | None
    residual: Tensor | None
    residual_in_fp32: bool
    dropout_p: float
    returns_masks: bool
    rowscale: Tensor | None = None
    layerscale: Tensor | None = None


def _run(
    terms: _Sum, parameters: list[tuple], is_rms: bool, given: tuple = (None, None), **options: Any
) -> tuple[list, Tensor, list]:
    """(a norm for each weight and bias, the sum, both masks). The usual calls are one kernel."""
    x, x1, residual, in_fp32, share, returns_masks, rowscale, scale = terms
    _checks.has_rows("flash_attn", x)
    width = x.shape[-1]
    masks: list[Any] = [None, None]
    dtype = residual.dtype if residual is not None else torch.float32 if in_fp32 else x.dtype
    if rowscale is not None:
        rowscale = rowscale.reshape(*x.shape[:-1], 1)
        x, scale = (x, rowscale) if scale is None else (x * rowscale.float(), scale)
    if _dropout.probability("flash_attn", share) and (returns_masks or x1 is not None):
        x, masks[0] = torch.native_dropout(x.float(), share, True)
        if x1 is not None:
            x1, masks[1] = torch.native_dropout(x1.float(), share, True)
        share = 0.0
    if x1 is not None:
        x = x.float() + x1

    norm: Any = plain.rms_norm if is_rms else plain.layer_norm
    add_norm: Any = add.add_rms_norm if is_rms else add.add_layer_norm
    first = {"weight": parameters[0][0], "bias": parameters[0][1], **options}
    # Theirs writes to given tensors in training too.
    read = (x, residual, scale, *given, *parameters[0])
    trains = any(t is not None and needs_derivative(t) for t in read)
    if residual is None and scale is None and not share and x is terms.x and x.dtype == dtype:
        summed = x if given[1] is None else given[1].copy_(x)
        out = norm(x, width, **first, out=None if trains else given[0])
    else:
        first |= {"branch_scale": scale, "residual_dtype": dtype, "dropout_p": share}
        first |= {} if trains else {"out": given[0], "residual_out": given[1]}
        out, summed = add_norm(x, residual, width, **first)
    out, summed = (
        result if target is None or target is result else target.copy_(result)
        for target, result in zip(given, (out, summed), strict=True)
    )
    others = [norm(summed, width, weight=w, bias=b, **options) for w, b in parameters[1:]]
    return [out, *others], summed, masks


def _as_bytes(mask: Tensor | None, x: Tensor) -> Tensor:
    return torch.ones_like(x, dtype=torch.uint8) if mask is None else mask.to(torch.uint8)


def _packed(results: list) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


class _Norm(nn.Module):
    __constants__ = ["_is_rms"]  # For TorchScript.
    _is_rms = True
    zero_centered_weight = False
    if TYPE_CHECKING:
        eps: float
        bias: nn.Parameter | None

    def _scripted(self, x: Tensor, has_more: bool, offset: float) -> Tensor:
        if has_more:
            raise RuntimeError(
                "under TorchScript, call the add_ function for a residual or dropout"
            )
        shape, weight = x.shape[-1:], self.weight
        if self._is_rms:
            return plain.rms_norm(
                x, shape, weight, self.eps, weight_offset=offset, out_dtype=x.dtype
            )
        return plain.layer_norm(x, shape, weight, self.bias, self.eps, out_dtype=x.dtype)

    def _create(self, hidden_size: int, has_bias: bool, device: Any, dtype: Any) -> None:
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty_like(self.weight)) if has_bias else None
        )
        self.reset_parameters()

    def reset_parameters(self: Any) -> None:
        nn.init.constant_(self.weight, 0.0 if self.zero_centered_weight else 1.0)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class RMSNorm(_Norm):
    """`rms_norm_fn` as a module."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0 else None
        self._create(hidden_size, False, device, dtype)

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor:
        share = self.drop.p if self.drop is not None else 0.0
        share = share if self.training else 0.0
        if torch.jit.is_scripting():
            has_more = residual is not None or prenorm or share > 0
            return self._scripted(x, has_more, float(self.zero_centered_weight))
        else:
            return rms_norm_fn(
                x, self.weight, None, residual, eps=self.eps, dropout_p=share, prenorm=prenorm,
                residual_in_fp32=residual_in_fp32, zero_centered_weight=self.zero_centered_weight,
            )  # fmt: skip


class DropoutAddLayerNorm(_Norm):
    """`dropout_add_layer_norm` as a module."""

    _is_rms = False

    def __init__(
        self,
        hidden_size: int,
        prenorm: bool = False,
        p: float = 0.0,
        eps: float = 1e-5,
        residual_in_fp32: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.prenorm, self.p, self.eps, self.residual_in_fp32 = prenorm, p, eps, residual_in_fp32
        self._create(hidden_size, not self._is_rms, device, dtype)

    def forward(self, x0: Tensor, residual: Tensor | None = None) -> Tensor:
        share = float(self.p) if self.training else 0.0
        if torch.jit.is_scripting():
            return self._scripted(x0, residual is not None or self.prenorm or share > 0, 0.0)
        else:
            function = dropout_add_rms_norm if self._is_rms else dropout_add_layer_norm
            return function(
                x0, residual, self.weight, self.bias, share, self.eps,
                prenorm=self.prenorm, residual_in_fp32=self.residual_in_fp32,
            )  # fmt: skip


class DropoutAddRMSNorm(DropoutAddLayerNorm):
    """`dropout_add_rms_norm` as a module."""

    _is_rms = True
