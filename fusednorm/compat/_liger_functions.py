"""Liger's functions, with its argument names. `fusednorm.compat.liger` exports them."""

from typing import Any

from torch import Tensor

from .._op.signature import ArgumentError
from .._op.subclasses import is_distributed
from ..functional import _checks, adaln_modulate, add_rms_norm, group_norm, layer_norm, rms_norm
from ..functional._common import Rounding

# Liger takes each casting mode by its name or by its number.
_MODE_NAMES = ("llama", "gemma", "none")
_MODES = (*_MODE_NAMES, 0, 1, -1)


def rounding_of(caller: str, casting_mode: Any) -> Rounding:
    """Checks one of Liger's casting modes, and returns our `rounding` for it.

    Liger's "none" computes in the input's dtype. Our nearest is float32, rounded once.
    """
    if casting_mode not in _MODES:
        _checks.choice(caller, "casting_mode", casting_mode, _MODE_NAMES)
    return "stepwise" if casting_mode in ("llama", 0) else "once"


def needs_gathering(x: Tensor, weight: Tensor | None) -> bool:
    """Liger accepts a DTensor input beside a plain weight, and gathers the input."""
    return is_distributed(x) and not is_distributed(weight)


def _on_full_tensor(norm: Any, x: Any, *arguments: Any) -> Tensor:
    """Calls `norm` on the whole of a DTensor.

    As in Liger, the output is a plain tensor. Its gradient may still arrive as a DTensor, and is
    then gathered too.
    """
    out = norm(x.full_tensor(), *arguments)
    if out.requires_grad:
        out.register_hook(lambda grad: grad.full_tensor() if is_distributed(grad) else grad)
    return out


def liger_rms_norm(
    X: Tensor,
    W: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = False,
) -> Tensor:
    """`X / sqrt(mean(X * X) + eps) * (W + offset)`."""
    if needs_gathering(X, W):
        return _on_full_tensor(liger_rms_norm, X, W, eps, offset, casting_mode, in_place)
    return rms_norm(
        X, X.shape[-1:], W, eps, weight_offset=offset, out_dtype=X.dtype, in_place=in_place,
        rounding=rounding_of("liger_rms_norm", casting_mode),
    )  # fmt: skip


def liger_fused_add_rms_norm(
    X: Tensor,
    R: Tensor,
    W: Tensor,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(liger_rms_norm(X + R), X + R)`."""
    return add_rms_norm(
        X, R, X.shape[-1:], W, eps, weight_offset=offset, residual_dtype=X.dtype, out_dtype=X.dtype,
        rounding=rounding_of("liger_fused_add_rms_norm", casting_mode), in_place=in_place,
    )  # fmt: skip


def liger_layer_norm(X: Tensor, W: Tensor, B: Tensor, eps: float) -> Tensor:
    """`(X - mean) / sqrt(var + eps) * W + B`."""
    return layer_norm(X, X.shape[-1:], W, B, eps, out_dtype=X.dtype)


def liger_group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor,
    affine_shifting_bias: Tensor,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    """Applies `group_norm`. `num_channels` is ignored, because X's shape gives it."""
    weight, bias = affine_scaling_weight, affine_shifting_bias
    return group_norm(X, num_groups, weight, bias, eps, out_dtype=X.dtype)


def liger_modulated_rms_norm(
    X: Tensor,
    W: Tensor | None,
    scale: Tensor,
    shift: Tensor | None = None,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting_mode: str = "llama",
    in_place: bool = False,
) -> Tensor:
    """`liger_rms_norm(X) * (1 + scale) + shift`.

    X's rows are divided into as many consecutive runs as `scale` has rows, and each run uses one.
    """
    if needs_gathering(X, W):
        return _on_full_tensor(
            liger_modulated_rms_norm, X, W, scale, shift, eps, offset, casting_mode
        )
    rounding_of("liger_modulated_rms_norm", casting_mode)  # The mode is checked, but has no effect.
    return modulated(X, W, scale, shift, eps, offset)


def modulated(
    x: Tensor, weight: Tensor | None, scale: Tensor, shift: Tensor | None, eps: float, offset: float
) -> Tensor:
    """Computes `liger_modulated_rms_norm` for plain tensors, in code that TorchScript compiles."""
    width = x.shape[-1]
    rows = scale.numel() // width
    if rows == 0 or scale.numel() % width != 0 or x.numel() % scale.numel() != 0:
        raise ArgumentError("liger_modulated_rms_norm: the rows of scale must divide those of X")
    # With a scale for each token, the batch stays the first dimension, as ExpandedWeights need.
    is_per_token = x.dim() == 3 and scale.numel() == x.numel()
    sizes = list(x.shape) if is_per_token else [rows, width]
    if shift is not None:
        shift = shift.reshape(sizes)
    if weight is not None and offset != 0:
        weight = weight.float() + offset
    samples, scale = x if is_per_token else x.reshape(rows, -1, width), scale.reshape(sizes)
    return adaln_modulate(samples, scale, shift, None, eps, norm="rms", weight=weight).view(x.shape)


# Liger's autograd Functions are used only through `apply`, so these classes have nothing else.


class LigerRMSNormFunction:
    @staticmethod
    def apply(*arguments: Any) -> Tensor:
        """Takes `liger_rms_norm`'s six arguments, and then `row_mode`, which has no effect."""
        return liger_rms_norm(*arguments[:6])


class LigerFusedAddRMSNormFunction:
    apply = staticmethod(liger_fused_add_rms_norm)


class LigerLayerNormFunction:
    apply = staticmethod(liger_layer_norm)


class LigerGroupNormFunction:
    apply = staticmethod(liger_group_norm)


class LigerModulatedRMSNormFunction:
    apply = staticmethod(liger_modulated_rms_norm)
