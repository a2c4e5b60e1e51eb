"""Defines the operation as PyTorch operators, for whatever traces, transforms or intercepts a call.

`norm` takes the fields of `Call`. It returns [out, stats], followed by summed if there is a
residual. `norm_backward` returns the gradients that were given a dtype, in the operands' order.

Each has three implementations here: a real one on the kernels, a fake one that only allocates, and
a decomposition into plain PyTorch. A compiler plans with the fake one, so the real one must return
exactly the same shapes and strides. derivatives.py adds autograd and `vmap`.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._build import extension as build
from .._torch import private
from . import reference, signature
from .signature import FP8_DTYPES, KERNEL_DTYPES, OPERANDS, Call, like, operands

LIBRARY = torch.library.Library("fusednorm", "DEF")
# With dim != -1 the output's layout follows the input's, so Inductor must keep the strides that it
# traced with.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
LIBRARY.define(f"norm({', '.join(signature.FORWARD_SCHEMA)}) -> Tensor[]", tags=_TAGS)
LIBRARY.define(f"norm_backward({', '.join(signature.BACKWARD_SCHEMA)}) -> Tensor[]", tags=_TAGS)
# Nothing in the package calls this operator. Programs that were exported in format 1 do.
LIBRARY.define(
    "norm_fp8(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, "
    "bool centre, float eps, float weight_offset, ScalarType? step_dtype, ScalarType out_dtype, "
    "ScalarType? summed_dtype, int? group_size) -> Tensor[]"
)
norm = torch.ops.fusednorm.norm.default
norm_backward = torch.ops.fusednorm.norm_backward.default
norm_fp8 = torch.ops.fusednorm.norm_fp8.default

# These run whenever torch.compile traces `norm`, which is our first sign that it is in use.
on_compile: list[Callable[[], None]] = []
# The seed and the positions are integers, and None is the dtype of an output that is absent.
_EXTENSION_DTYPES = (*KERNEL_DTYPES, *FP8_DTYPES, torch.int32, torch.int64, None)


def decompositions() -> dict[Any, Callable[..., list[Tensor]]]:
    """A table for `ExportedProgram.run_decompositions` that leaves no operator of ours.

    The result needs no fusednorm, so it can go on to ONNX or another runtime.
    """
    return {norm: decompose_norm, norm_backward: _decompose_backward, norm_fp8: _decompose_fp8}


def extension_for(call: Call, *other_dtypes: Any) -> Any:
    """Returns the extension that can run this call, or None.

    The operators must ask, because an exported program may run on another device or in another
    dtype than it was traced with.
    """
    operand_dtypes = (tensor.dtype for tensor in operands(call).values())
    dtypes = (call.out_dtype, call.summed_dtype, *operand_dtypes, *other_dtypes)
    is_served = all(dtype in _EXTENSION_DTYPES for dtype in dtypes)
    return build.get(call.x.device) if is_served else None


def _real_norm(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    if (extension := extension_for(call)) is None:
        return _copied_into(empty_outputs(call), decompose_norm(*call))
    return operator_outputs(call, *extension.forward(call, False))


def operator_outputs(call: Call, out: Tensor, stats: Any, summed: Any) -> list[Tensor]:
    """Turns the extension's results into the list that the fake implementation promises."""
    if call.out_dtype not in FP8_DTYPES:
        stats = stats.contiguous()
    elif stats is None:  # With a static scale there are no scales to return, but a list needs one.
        stats = _empty_stats(call)
    return _without_none([out, stats, summed])


def _fake_norm(*arguments: Any) -> list[Tensor]:
    if private.is_being_compiled():
        for prepare in on_compile:
            prepare()
    return empty_outputs(Call(*arguments))


def empty_outputs(call: Call) -> list[Tensor]:
    x = call.x
    summed = None if call.residual is None else x.new_empty(x.shape, dtype=call.summed_dtype)
    stats = _empty_stats(call)
    return _without_none([empty_output(x, call.dim, call.out_dtype), stats, summed])


def empty_output(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """An output is contiguous if the last dimension is normalised, and otherwise has x's layout."""
    return x.new_empty(x.shape, dtype=dtype) if dim == -1 else torch.empty_like(x, dtype=dtype)


def _empty_stats(call: Call) -> Tensor:
    """Allocates the second output, which holds each row's statistics, or its FP8 scales."""
    rows = list(call.x.shape)
    width = rows.pop(call.dim)
    if call.groups:
        rows = [call.x.shape[0], call.groups]
    if not call.normalises:
        per_row = 0
    elif call.out_dtype not in FP8_DTYPES:
        per_row = 2 if call.centre else 1
    elif call.fp8_group:
        per_row = width // call.fp8_group
    else:
        per_row = 1 if call.fp8_scale is None else 0
    return reference.empty_stats(call, (*rows, per_row))


def decompose_norm(*arguments: Any) -> list[Tensor]:
    return _without_none(reference.forward(Call(*arguments), with_stats=True))


def _real_backward(*arguments: Any) -> list[Tensor]:
    b = signature.as_backward(*arguments)
    extension = extension_for(b.call, b.grad_out.dtype, *b.wanted.values())
    if extension is None:
        return _copied_into(_fake_backward(*arguments), _decompose_backward(*arguments))
    # The kernels have no gradient for operands that are seldom trained, such as RoPE's tables.
    by_formula = {name: dtype for name, dtype in b.wanted.items() if OPERANDS[name].by_formula}
    dtypes = [None if name in by_formula else b.wanted.get(name) for name in OPERANDS]
    computed = extension.backward(b.call, b.grad_out, b.grad_summed, b.stats, b.branch, dtypes)
    grads = dict(zip(OPERANDS, computed, strict=True))
    if by_formula:
        for name, grad in reference.backward(b._replace(wanted=by_formula)).items():
            grads[name] = grad.contiguous()
    if grads["x"] is not None and grads["residual"] is grads["x"]:
        grads["residual"] = grads["x"].clone()  # An operator's outputs may not alias each other.
    return _without_none(grads.values())


def _fake_backward(*arguments: Any) -> list[Tensor]:
    b = signature.as_backward(*arguments)
    return [
        empty_output(like(b.call, name), b.call.dim if name == "x" else -1, dtype)
        for name, dtype in b.wanted.items()
    ]


def _decompose_backward(*arguments: Any) -> list[Tensor]:
    b = signature.as_backward(*arguments)
    grads = reference.backward(b).values()
    return [grad.contiguous() if b.call.dim == -1 else grad for grad in grads]


def _decompose_fp8(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    scale: Tensor | None,
    centre: bool,
    eps: float,
    weight_offset: float,
    step_dtype: torch.dtype | None,
    out_dtype: torch.dtype,
    summed_dtype: torch.dtype | None,
    group_size: int | None,
) -> list[Tensor]:
    """Runs `norm_fp8` as `norm`. Unlike that, it has no second result if a scale was given."""
    call = Call(
        x, weight, bias, residual, centre=centre, eps=eps, weight_offset=weight_offset,
        step_dtype=step_dtype, out_dtype=out_dtype, summed_dtype=summed_dtype,
        fp8_scale=scale, fp8_group=group_size or 0,
    )  # fmt: skip
    values, scales, *summed = norm(*call)
    return [values, scales, *summed] if scale is None else [values, *summed]


def _without_none(outputs: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in outputs if tensor is not None]


def _copied_into(buffers: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    """Gives the formula's results the layouts that a fake implementation has promised."""
    return [buffer.copy_(value) for buffer, value in zip(buffers, values, strict=True)]


LIBRARY.impl("norm", _real_norm, "CompositeExplicitAutograd")
LIBRARY.impl("norm_backward", _real_backward, "CompositeExplicitAutograd")
LIBRARY.impl("norm_fp8", _decompose_fp8, "CompositeImplicitAutograd")
torch.library.register_fake(norm, _fake_norm, lib=LIBRARY)
torch.library.register_fake(norm_backward, _fake_backward, lib=LIBRARY)
