"""The pipeline as a PyTorch operator, for whatever traces, transforms or intercepts a call.

Exported programs store these schemas, so they may only gain trailing arguments with defaults.
Both operators return lists, so that a new stage can add outputs.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from . import _extension, _reference, _toolchain
from ._pipeline import KERNEL_DTYPES, Backward, Operands, Spec, split_arguments

_LIBRARY = torch.library.Library("fusednorm", "DEF")
# With dim != -1 the output's layout follows the input's, so Inductor must keep what it traced.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

# Returns [out, stats], and then summed if there is a residual.
_LIBRARY.define(
    "norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? branch_scale, "
    "Tensor? gate, Tensor? scale, Tensor? shift, Tensor? cos, Tensor? sin, bool centre, "
    "float eps, int dim, float weight_offset, float scale_offset, ScalarType? step_dtype, "
    "ScalarType out_dtype, ScalarType? summed_dtype, str activation, bool gate_first, "
    "bool interleaved) -> Tensor[]",
    tags=_TAGS,
)
# Returns the gradients that were given a dtype, in order.
_LIBRARY.define(
    "norm_backward(Tensor grad_out, Tensor? grad_summed, Tensor saved, Tensor stats, "
    "Tensor? weight, Tensor? bias, Tensor? branch, Tensor? branch_scale, Tensor? gate, "
    "Tensor? scale, Tensor? cos, Tensor? sin, bool centre, float eps, int dim, "
    "float weight_offset, float scale_offset, str activation, bool gate_first, bool interleaved, "
    "ScalarType? grad_x, ScalarType? grad_weight, ScalarType? grad_bias, "
    "ScalarType? grad_residual, ScalarType? grad_branch_scale, ScalarType? grad_gate, "
    "ScalarType? grad_scale, ScalarType? grad_shift, ScalarType? grad_cos, ScalarType? grad_sin) "
    "-> Tensor[]",
    tags=_TAGS,
)
norm = torch.ops.fusednorm.norm.default
norm_backward = torch.ops.fusednorm.norm_backward.default

_MODIFIED_IN_PLACE = (
    "fusednorm: a fused norm's input, or another of its arguments, was modified in place after the "
    "call, and backward needs it. The norm keeps no copy. Write `h = h + ...` for `h += ...`, give "
    "the norm `h.clone()`, or call fusednorm.unpatch on that module."
)
_OPERAND_COUNT = len(Operands._fields)
_X, _RESIDUAL, _BRANCH_SCALE, _SHIFT, _COS = map(
    Operands._fields.index, ("x", "residual", "branch_scale", "shift", "cos")
)


def gradients(call: Backward) -> list[Tensor | None]:
    """One gradient or None per operand, from the kernels unless the call needs the formula."""
    if (
        call.grad_out is None
        or torch.is_grad_enabled()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_batched(call.grad_out)
        or _is_batched(call.grad_summed)
    ):
        return _reference.backward(call)
    dtypes = list(call.grad_dtypes)
    # An operator's outputs may not alias, so a gradient that serves twice is asked for once.
    shared = call.branch_scale is None and dtypes[_X] == dtypes[_RESIDUAL]
    if shared:
        dtypes[_RESIDUAL] = None
    # A shift with a value for every element has the output's own gradient.
    passes_shift = dtypes[_SHIFT] == call.grad_out.dtype and (
        call.scale is not None and call.scale.shape == call.saved.shape
    )
    if passes_shift:
        dtypes[_SHIFT] = None
    computed = iter(norm_backward(*call[:-1], *dtypes))
    grads = [next(computed) if dtype else None for dtype in dtypes]
    if shared:
        grads[_RESIDUAL] = grads[_X]
    if passes_shift:
        grads[_SHIFT] = call.grad_out
    return grads


def saved_tensors(ctx: Any) -> tuple[Any, ...]:
    try:
        return ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(f"{_MODIFIED_IN_PLACE} {error}") from None


def _is_batched(grad: Tensor | None) -> bool:
    """Whether `grad` comes from is_grads_batched=True."""
    compiling = torch.compiler.is_dynamo_compiling()
    return grad is not None and not compiling and is_legacy_batchedtensor(grad)


class Norm(torch.autograd.Function):
    """The operator's derivative and batching rules."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        with torch._C._AutoDispatchBelowAutograd():
            return tuple(norm(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        operands, ctx.spec = split_arguments(inputs)
        x, weight, bias, residual, branch_scale, gate, scale, _, cos, sin = operands
        ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in operands]
        saved = x if residual is None else output[2]
        branch = x if branch_scale is not None and ctx.needs_input_grad[_BRANCH_SCALE] else None
        ctx.save_for_backward(
            saved, output[1], weight, bias, branch, branch_scale, gate, scale, cos, sin
        )
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        spec = ctx.spec
        needs = zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
        call = Backward._make(
            (
                grad_outputs[0],
                grad_outputs[2] if len(grad_outputs) > 2 else None,
                *saved_tensors(ctx),
                *(spec.centre, spec.eps, spec.dim, spec.weight_offset, spec.scale_offset),
                *(spec.activation, spec.gate_first, spec.interleaved),
                [dtype if needed else None for dtype, needed in needs],
            )
        )
        return (*gradients(call), *[None] * len(spec))

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        return tuple(batched(norm, Operands._fields, arguments, in_dims, info.batch_size)), 0


def batched(op: Any, names: tuple, arguments: tuple, in_dims: tuple, size: int) -> list[Tensor]:
    """Maps an operator whose first arguments are `names`. Each output's batch comes first."""
    options = arguments[len(names) :]
    full_size = [name in ("x", "residual", "gate") for name in names]

    def leading(tensor: Any, dim: int | None) -> Any:
        if tensor is None:
            return None
        return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)

    columns: list[Any] = list(zip(arguments, in_dims, full_size, strict=False))
    shared = [t for t, _, full in columns if isinstance(t, Tensor) and not full]
    # Frames and a second pattern take all the row dimensions that the kernels address.
    patterns = {str(t.shape[:-1]) for t in shared if t.dim() > 1}
    has_room = len(patterns) < 2 or arguments[0].dim() - (in_dims[0] is not None) < 4
    if has_room and all(full or dim is None for _, dim, full in columns):
        # The samples share their parameters, so the batch is just more rows.
        return op(*[leading(t, dim) if full else t for t, dim, full in columns], *options)
    samples = [
        op(*[t if dim is None else t.select(dim, index) for t, dim, _ in columns], *options)
        for index in range(size)
    ]
    return [torch.stack(outputs) for outputs in zip(*samples, strict=True)]


def _norm_autograd(*arguments: Any) -> list[Tensor]:
    if forward_ad._current_level >= 0:
        return by_reference(*split_arguments(arguments))
    if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments[:_OPERAND_COUNT]):
        return list(Norm.apply(*arguments))
    with torch._C._AutoDispatchBelowAutograd():
        return norm(*arguments)


def _norm_transformed(*arguments: Any) -> list[Tensor]:
    """Runs ahead of torch.func's transforms, which know autograd Functions but not operators."""
    transforms = [interpreter.key() for interpreter in get_interpreter_stack() or ()]
    # A Function's own jvp rule is not differentiated again, so nested jvp needs the formula.
    if forward_ad._current_level >= 0 or TransformType.Functionalize in transforms:
        return by_reference(*split_arguments(arguments))
    return list(Norm.apply(*arguments))


def by_reference(operands: Operands, spec: Spec) -> list[Tensor]:
    out, summed = _reference.forward(operands, spec)
    stats = _reference.statistics(operands, spec).detach()
    return [out, stats] if summed is None else [out, stats, summed]


def extension_for(tensors: tuple, *dtypes: torch.dtype | None) -> Any:
    """An exported program may run where the kernels cannot."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype not in KERNEL_DTYPES:
            return None
    return None if torch.float64 in dtypes else _extension.get(tensors[0].device)


def _norm_real(*arguments: Any) -> list[Tensor]:
    operands, spec = split_arguments(arguments)
    extension = extension_for(operands, spec.out_dtype, spec.summed_dtype)
    if extension is None:
        return _copied(_norm_outputs(operands, spec), by_reference(operands, spec))
    out, summed, stats = extension.forward(*arguments, True)
    stats = stats.contiguous()
    return [out, stats] if summed is None else [out, stats, summed]


def _norm_fake(*arguments: Any) -> list[Tensor]:
    if torch._guards.TracingContext.try_get() is not None:
        _register_rewrites()
        key_compile_caches()
    return _norm_outputs(*split_arguments(arguments))


def key_compile_caches() -> None:
    """A cached graph holds our derivatives, shapes and rewrites, which an upgrade may change."""
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions["fusednorm"] = _source_digest()


@functools.cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{sys.modules[__package__].__version__} {digest} {_toolchain.stamp()['sources']}"


@functools.cache
def _register_rewrites() -> None:
    """Waits for the first compilation, because importing Inductor takes seconds."""
    try:
        with _disable_current_modes():
            importlib.import_module("._inductor", __package__)
    except ImportError as error:
        warnings.warn(
            f"fusednorm cannot fuse neighbouring adds under this torch's Inductor: {error}",
            RuntimeWarning,
            stacklevel=1,
        )


def _norm_outputs(operands: Operands, spec: Spec) -> list[Tensor]:
    x = operands.x
    rows = list(x.shape)
    del rows[spec.dim]
    outputs = [
        _like_input(x, spec.dim, spec.out_dtype),
        x.new_empty((*rows, 2 if spec.centre else 1), dtype=torch.float32),
    ]
    if operands.residual is not None:
        outputs.append(x.new_empty(x.shape, dtype=spec.summed_dtype))
    return outputs


def as_backward(arguments: tuple) -> Backward:
    return Backward._make((*arguments[:-_OPERAND_COUNT], list(arguments[-_OPERAND_COUNT:])))


def _backward_real(*arguments: Any) -> list[Tensor]:
    call = as_backward(arguments)
    extension = extension_for(call[: Backward._fields.index("centre")], *call.grad_dtypes)
    if extension is None:
        grads = [grad for grad in _reference.backward(call) if grad is not None]
        return _copied(_backward_fake(*arguments), grads)
    # Tables that train are rare, and get their gradients from the formula.
    others, tables = call.grad_dtypes[:_COS], call.grad_dtypes[_COS:]
    grads = extension.backward(*call[:-1], [*others, None, None], False)
    if any(tables):
        by_formula = _reference.backward(call._replace(grad_dtypes=[*[None] * _COS, *tables]))
        grads[_COS:] = [None if grad is None else grad.contiguous() for grad in by_formula[_COS:]]
    if grads[_X] is not None and grads[_RESIDUAL] is grads[_X]:
        grads[_RESIDUAL] = grads[_X].clone()
    return [grad for grad in grads if grad is not None]


def _backward_fake(*arguments: Any) -> list[Tensor]:
    call = as_backward(arguments)
    saved, scale = call.saved, call.scale
    likes: list[Any] = [
        saved,
        call.weight,
        call.bias,
        saved,
        call.branch_scale,
        saved,
        scale,
        scale,
        call.cos,
        call.sin,
    ]
    return [
        _like_input(saved, call.dim, dtype) if index == _X else _like_input(like, -1, dtype)
        for index, (like, dtype) in enumerate(zip(likes, call.grad_dtypes, strict=True))
        if dtype
    ]


def _like_input(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype) if dim == -1 else torch.empty_like(x, dtype=dtype)


def _copied(buffers: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    """`values` in the layouts that the fake implementations promise."""
    return [buffer.copy_(value) for buffer, value in zip(buffers, values, strict=True)]


def _backward_fallback(*arguments: Any) -> list[Tensor | None]:
    return gradients(Backward(*arguments[: len(Backward._fields)]))


_LIBRARY.impl("norm", _norm_real, "CompositeExplicitAutograd")
_LIBRARY.impl("norm", _norm_autograd, "Autograd")
_LIBRARY.impl("norm", _norm_transformed, "FuncTorchDynamicLayerFrontMode")
_LIBRARY.impl("norm_backward", _backward_real, "CompositeExplicitAutograd")
torch.library.register_fake(norm, _norm_fake, lib=_LIBRARY)
torch.library.register_fake(norm_backward, _backward_fake, lib=_LIBRARY)
_extension.on_load(lambda extension: extension.set_backward_fallback(_backward_fallback))
