"""LayerNorm and RMSNorm alone."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._build import extension as build
from .._op import into, reference, route, subclasses
from .._op.deferral import current_tape
from .._op.signature import ArgumentError, Call, replaced, uses_only
from .._torch import private
from .._torch.private import is_function_mode_enabled
from . import _checks
from ._common import Rounding, checked_call, merged, reshaped
from ._tracers import one_node

Activation = Literal["silu", "relu", "leaky_relu", "gelu", "gelu_tanh"]
_TORCHS = {"dim": None, "pre_bias": None, "weight_offset": 0, "rounding": "once", "out_dtype": None}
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
    if dim is pre_bias is activation is out is None and (extension := _fast_path()):
        result = extension.plain(
            input, normalized_shape, weight, bias, eps, True,
            weight_offset, rounding, out_dtype, in_place,
        )  # fmt: skip
        if result is not None:
            return result
    return run_plain(
        "layer_norm", input, normalized_shape, weight, bias, eps, in_place, out,
        dim=dim, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        pre_bias=pre_bias, **activation_fields("layer_norm", activation, negative_slope),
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
    if dim is pre_bias is activation is out is None and (extension := _fast_path()):
        result = extension.plain(
            input, normalized_shape, weight, bias, eps, False,
            weight_offset, rounding, out_dtype, in_place,
        )  # fmt: skip
        if result is not None:
            return result
    return run_plain(
        "rms_norm", input, normalized_shape, weight, bias, eps, in_place, out,
        dim=dim, weight_offset=weight_offset, rounding=rounding, out_dtype=out_dtype,
        pre_bias=pre_bias, **activation_fields("rms_norm", activation, negative_slope),
    )  # fmt: skip


def _fast_path() -> Any:
    """The extension, unless a compiler or a fused block's tape must see the call."""
    if is_dynamo_compiling() or (is_function_mode_enabled() and current_tape()):
        return None
    return build.loaded


def run_plain(
    caller: str,
    x: Any,
    shape: Any,
    weight: Any,
    bias: Any,
    eps: Any,
    in_place: bool,
    out: Any = None,
    **options: Any,
) -> Tensor:
    centre, shape = caller == "layer_norm", _checks.as_shape(caller, shape)
    if out is not None:
        call = _unmerged(caller, x, shape, weight, bias, eps, centre, **options)
        _checks.outputs(caller, call, out)
        return into.run(caller, merged(caller, call, shape), x.shape, out)[0]
    is_torchs = options["pre_bias"] is None and all(
        name in _TORCHS and value == _TORCHS[name] for name, value in options.items()
    )
    if isinstance(x, Tensor) and x.is_nested:
        if options["dim"] is None and not subclasses.is_ragged(shape):
            rest = (shape, weight, bias, eps, in_place)
            return subclasses.map_nested(x, lambda t: run_plain(caller, t, *rest, **options))
        if centre and is_torchs:
            return F.layer_norm(x, shape, weight, bias, _checks.eps(caller, eps, x))
        raise ArgumentError(
            f"{caller}: nested tensors take no dim=, and only layer_norm with torch's arguments "
            "alone can normalise over a ragged dimension"
        )
    if isinstance(x, Tensor) and is_torchs:
        if x.is_complex() and not centre and bias is None:
            return F.rms_norm(x, shape, weight, eps)
        # The fast path declines under autocast until it is told the output's dtype.
        if (extension := _fast_path()) and private.is_any_autocast_enabled():
            dtype = _under_autocast(x.dtype, x, centre)
            out = extension.plain(x, shape, weight, bias, eps, centre, 0, "once", dtype, in_place)
            if out is not None:
                return out

    call = plain_call(caller, x, shape, weight, bias, eps, centre, **options)
    if call.dim != -1 and any(p is not None and p.dim() > 1 for p in (call.weight, call.bias)):
        return reference.forward(call).out  # Per-sample parameters.
    return reshaped(route.run(call, in_place)[0], x.shape)


def plain_call(
    caller: str, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool, **options: Any
) -> Call:
    call = _unmerged(caller, x, shape, weight, bias, eps, centre, **options)
    follows_autocast = options["out_dtype"] is None and private.is_any_autocast_enabled()
    if follows_autocast and uses_only(call, "weight", "bias", "dim"):
        call = replaced(call, out_dtype=_under_autocast(call.out_dtype, x, centre))
    return merged(caller, call, _checks.as_shape(caller, shape))


def _unmerged(
    caller: str, x: Any, shape: Any, weight: Any, bias: Any, eps: Any, centre: bool, **options: Any
) -> Call:
    shape, options["dim"] = _checks.normalised(caller, x, shape, options.get("dim"))
    if options.get("pre_bias") is not None:
        if len(shape) == 1:
            options["pre_bias"] = _checks.without_ones(options["pre_bias"], x, options["dim"])
        _checks.parameters(caller, x, shape, pre_bias=options["pre_bias"])
    return checked_call(caller, x, shape, weight, bias, eps, centre=centre, **options)


def _under_autocast(dtype: torch.dtype, input: Tensor, centre: bool) -> torch.dtype:
    """`dtype`, or float32 where autocast makes torch's own op return that."""
    device_type = input.device.type
    if (centre, device_type) in _AUTOCAST_WIDENS and torch.is_autocast_enabled(device_type):
        return torch.promote_types(dtype, torch.float32)
    return dtype


def activation_fields(caller: str, activation: Any, negative_slope: Any) -> dict[str, Any]:
    if activation is None:
        return {}
    _checks.choice(caller, "activation", activation, get_args(Activation))
    slope = _checks.number(caller, "negative_slope", negative_slope)
    return {"out_activation": activation, "negative_slope": slope}


class _PreBias(reference.Stage):
    position = 1

    def applies(self, call: Call) -> bool:
        return call.pre_bias is not None

    def before(self, call: Any, x: Tensor) -> Tensor:
        x = x + call.pre_bias
        if call.biased_dtype is None:
            return x
        # The gradient passes as it is.
        return x + (reference.cast(x, call.biased_dtype, call.x) - x).detach()


class _Activate(reference.Stage):
    position = 3

    def applies(self, call: Call) -> bool:
        return call.out_activation != "none"

    def after(self, call: Call, y: Tensor) -> Tensor:
        if call.out_activation == "leaky_relu":
            return F.leaky_relu(y, call.negative_slope)
        if call.out_activation == "gelu_tanh":
            return F.gelu(y, approximate="tanh")
        return getattr(F, call.out_activation)(y)
