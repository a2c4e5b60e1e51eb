"""The operator for FP8 output, and the choice of who runs a checked call of it.

Exported programs store the schema, so it may only gain trailing arguments with defaults.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from . import _extension, _library, _reference, _route, _subclasses
from ._checks import ArgumentError
from ._pipeline import Quantised

_LIBRARY = torch.library.Library("fusednorm", "FRAGMENT")
# Returns [values], then scales unless one was given, then summed if there is a residual.
_LIBRARY.define(
    "norm_fp8(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, "
    "bool centre, float eps, float weight_offset, ScalarType? step_dtype, ScalarType out_dtype, "
    "ScalarType? summed_dtype, int? group_size) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
norm_fp8 = torch.ops.fusednorm.norm_fp8.default

_TENSORS = ("input", "weight", "bias", "residual", "scale")
_Results = tuple[Tensor, Tensor, Tensor | None]


def function_name(centre: bool) -> str:
    return "layer_norm_fp8" if centre else "rms_norm_fp8"


def run(call: Quantised) -> _Results:
    """(values, scales, summed); summed is None without a residual."""
    _refuse_derivatives(call)
    wants_float64 = call.summed_dtype is torch.float64
    extension = None if is_dynamo_compiling() or wants_float64 else _extension.loaded
    if extension is not None and (results := extension.try_quantise(*call)) is not None:
        return results

    for name, tensor in _tensors(call):
        if _subclasses.is_distributed(tensor):
            raise ArgumentError(
                f"{function_name(call.centre)}: {name} is a DTensor; pass its local rows"
            )
        wants_float64 = wants_float64 or tensor.dtype is torch.float64
    served = not wants_float64 and _route.uses_kernels(call.x.device.type, call.x.device.index)
    # Under vmap, only the operator sees whether a tensor needs a gradient.
    if not served and not torch._C._are_functorch_transforms_active():
        return _reference.quantised(call)
    outputs = norm_fp8(*call)
    scales = outputs[1] if call.scale is None else call.scale
    return outputs[0], scales, None if call.residual is None else outputs[-1]


def _tensors(call: Quantised) -> list[tuple[str, Any]]:
    return [(name, call[i]) for i, name in enumerate(_TENSORS) if call[i] is not None]


def _refuse_derivatives(call: Quantised) -> None:
    backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    if not (backward or forward):
        return
    for name, tensor in _tensors(call):
        has_tangent = forward and forward_ad.unpack_dual(tensor).tangent is not None
        if has_tangent or (backward and tensor.requires_grad):
            raise ArgumentError(
                f"{function_name(call.centre)}: {name} needs a gradient, but FP8 output has none. "
                "Call this under torch.no_grad() or torch.inference_mode(), or detach the tensor"
            )


def _autograd(*arguments: Any) -> list[Tensor]:
    _refuse_derivatives(Quantised(*arguments))
    with torch._C._AutoDispatchBelowAutograd():
        return norm_fp8(*arguments)


def _real(*arguments: Any) -> list[Tensor]:
    call = Quantised(*arguments)
    return outputs(call, _library.extension_for(call[: len(_TENSORS)], call.summed_dtype))


def outputs(call: Quantised, extension: Any) -> list[Tensor]:
    values, scales, summed = extension.quantise(*call) if extension else _reference.quantised(call)
    results = (values, scales if call.scale is None else None, summed)
    return [result.contiguous() for result in results if result is not None]


def _fake(*arguments: Any) -> list[Tensor]:
    if torch._guards.TracingContext.try_get() is not None:
        _library.key_compile_caches()
    call = Quantised(*arguments)
    x = call.x
    outputs = [x.new_empty(x.shape, dtype=call.out_dtype)]
    if call.scale is None:
        groups = x.shape[-1] // call.group_size if call.group_size else 1
        outputs.append(x.new_empty((*x.shape[:-1], groups), dtype=torch.float32))
    if call.residual is not None:
        outputs.append(x.new_empty(x.shape, dtype=call.summed_dtype))
    return outputs


def _vmap(info: Any, in_dims: tuple, *arguments: Any) -> tuple[list[Tensor], list[int]]:
    outputs = _library.batched(norm_fp8, Quantised._fields, arguments, in_dims, info.batch_size)
    return outputs, [0] * len(outputs)


_LIBRARY.impl("norm_fp8", _real, "CompositeExplicitAutograd")
_LIBRARY.impl("norm_fp8", _autograd, "Autograd")
torch.library.register_fake(norm_fp8, _fake, lib=_LIBRARY)
torch.library.register_vmap(norm_fp8, _vmap, lib=_LIBRARY)
