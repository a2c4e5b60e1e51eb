"""`layer_norm` and `rms_norm`, the drop-in replacements for torch's functions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._op import into, reference, route, subclasses
from .._op.signature import ArgumentError, Call, replaced, uses_only
from .._torch import private
from . import _checks
from ._activation import Activation, activation_fields
from ._common import Rounding, checked_call, merged, reshaped
from ._tracers import one_node

# With these values of our own options, a call means what it does to torch's function.
_TORCH_OPTIONS = {
    "dim": None, "pre_bias": None, "weight_offset": 0, "rounding": "once", "out_dtype": None,
}  # fmt: skip
# For these pairs of (centre, device type), autocast makes torch's function return float32.
_AUTOCAST_WIDENS = frozenset(
    (centre, device_type)
    for centre, op in ((True, "layer_norm"), (False, "rms_norm"))
    for device_type in ("cuda", "cpu", "xpu", "mps")
    if private.autocast_widens(op, device_type)
)


@one_node
def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    dim: int | None = None,
    pre_bias: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`(input - mean) / sqrt(var + eps) * (weight + weight_offset) + bias`.

    With torch's arguments alone, this behaves as `torch.nn.functional.layer_norm`.

    Args:
        dim: Normalise this one dimension (1 for NCHW), not the trailing ones. The output keeps
            the input's memory format.
        pre_bias: Added to the input first, as a convolution's bias is. It has `weight`'s shape.
            Autocast then has no effect.
        activation: Applied last: "silu", "relu", "leaky_relu" (with `negative_slope`), "gelu" or
            "gelu_tanh". Autocast then has no effect.
        weight_offset: Added to `weight` in float32. Without a weight the scale is 1.
        rounding: "once" computes in float32 and rounds at the end. "stepwise" rounds as the
            eager `weight * n.to(input.dtype) + bias` does, and returns that expression's dtype.
        out_dtype: The output's dtype, at no extra kernel. By default it is the input's, or
            float32 where autocast makes torch's own op return that.
        in_place: Let backward write the input's gradient over the output's. Hazard: if anything
            else reads that gradient, as a residual connection around the norm or a tensor given
            to `backward()` does, it is silently corrupted.
        out: For inference, where to write the result. It may be `input`; any other overlap is an
            error. Autocast then has no effect.
    """
    return run_plain(
        "layer_norm", input, normalized_shape, weight, bias, eps, centre=True, dim=dim,
        pre_bias=pre_bias, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        in_place=in_place, out=out, **activation_fields("layer_norm", activation, negative_slope),
    )  # fmt: skip


@one_node
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    bias: Tensor | None = None,
    dim: int | None = None,
    pre_bias: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    out_dtype: torch.dtype | None = None,
    in_place: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`input / sqrt(mean(input * input) + eps) * (weight + weight_offset) + bias`.

    With torch's arguments alone, this behaves as `torch.nn.functional.rms_norm`. `eps=None` is
    float32's epsilon (float64's for float64). The options are `layer_norm`'s. Hazard:
    `in_place=True` corrupts an output gradient that anything else reads.
    """
    return run_plain(
        "rms_norm", input, normalized_shape, weight, bias, eps, centre=False, dim=dim,
        pre_bias=pre_bias, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        in_place=in_place, out=out, **activation_fields("rms_norm", activation, negative_slope),
    )  # fmt: skip


def run_plain(
    caller: str,
    x: Any,
    normalized_shape: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    *,
    centre: bool,
    in_place: bool = False,
    out: Any = None,
    **options: Any,
) -> Tensor:
    """Checks and runs `layer_norm`, `rms_norm` or `l2_norm`.

    The `options` must include `dim`, `pre_bias` and `out_dtype`, and go on to `checked_call`.
    """
    shape = _checks.as_shape(caller, normalized_shape)
    if out is not None:
        call = _unmerged_call(caller, x, shape, weight, bias, eps, centre, **options)
        _checks.outputs(caller, call, out)
        out, _ = into.run(caller, merged(caller, call, shape), x.shape, out)
        return out
    is_like_torch = _has_only_torch_options(options)
    if isinstance(x, Tensor) and x.is_nested:
        if options["dim"] is None and not subclasses.is_ragged(shape):

            def norm(values: Tensor) -> Tensor:
                return run_plain(
                    caller, values, shape, weight, bias, eps,
                    centre=centre, in_place=in_place, **options,
                )  # fmt: skip

            return subclasses.map_nested(x, norm)
        if centre and is_like_torch:
            return F.layer_norm(x, shape, weight, bias, _checks.eps(caller, eps, x))
        raise ArgumentError(
            f"{caller}: nested tensors take no dim=, and only layer_norm with torch's arguments "
            "alone can normalise over a ragged dimension"
        )
    if isinstance(x, Tensor) and x.is_complex() and is_like_torch and not centre and bias is None:
        return F.rms_norm(x, shape, weight, eps)  # Torch's function takes complex numbers.

    call = plain_call(caller, x, shape, weight, bias, eps, centre, **options)
    if call.dim != -1 and any(p is not None and p.dim() > 1 for p in (call.weight, call.bias)):
        # ExpandedWeights gave each sample its own parameters, which the kernels take only if the
        # last dimension is normalised.
        return reference.forward(call).out
    out, _, _ = route.run(call, in_place)
    return reshaped(out, x.shape)


def _has_only_torch_options(options: dict[str, Any]) -> bool:
    if options["pre_bias"] is not None:  # It is a tensor, which `==` would compare elementwise.
        return False
    for name, value in options.items():
        if name not in _TORCH_OPTIONS or value != _TORCH_OPTIONS[name]:
            return False
    return True


def plain_call(
    caller: str, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool, **options: Any
) -> Call:
    """Checks a plain norm's arguments, and builds a call that is ready to run.

    A call that torch's own function could make gets the output dtype that it has under autocast.
    """
    call = _unmerged_call(caller, x, shape, weight, bias, eps, centre, **options)
    follows_autocast = options["out_dtype"] is None and private.is_any_autocast_enabled()
    if follows_autocast and uses_only(call, "weight", "bias", "dim"):
        call = replaced(call, out_dtype=_under_autocast(call.out_dtype, x, centre))
    return merged(caller, call, _checks.as_shape(caller, shape))


def _unmerged_call(
    caller: str, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool, **options: Any
) -> Call:
    """Builds a checked call whose tensors still have all of their normalised dimensions."""
    shape, options["dim"] = _checks.shape_and_dim(caller, x, shape, options.get("dim"))
    if options.get("pre_bias") is not None:
        if len(shape) == 1:
            options["pre_bias"] = _checks.as_vector(options["pre_bias"], x, options["dim"])
        _checks.parameters(caller, x, shape, pre_bias=options["pre_bias"])
    return checked_call(caller, x, shape, weight, bias, eps, centre=centre, **options)


def _under_autocast(dtype: torch.dtype, input: Tensor, centre: bool) -> torch.dtype:
    """Returns `dtype`, or float32 where autocast makes torch's own function return that."""
    device_type = input.device.type
    if (centre, device_type) in _AUTOCAST_WIDENS and torch.is_autocast_enabled(device_type):
        return torch.promote_types(dtype, torch.float32)
    return dtype


class _PreBias(reference.Stage):
    """Adds `pre_bias` to the input of a plain, L2 or group norm."""

    position = 1

    def applies(self, call: Call) -> bool:
        return call.pre_bias is not None

    def before(self, call: Any, x: Tensor) -> Tensor:
        x = x + call.pre_bias
        if call.biased_dtype is None:
            return x
        # This rounds the sum as eager code does, but leaves its gradient unrounded.
        return x + (reference.cast(x, call.biased_dtype, call.x) - x).detach()
