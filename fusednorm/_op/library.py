"""The operation as PyTorch operators, for whatever traces, transforms or intercepts a call.

`norm` returns [out, stats], and then summed if there is a residual. `norm_backward` returns the
gradients that were given a dtype, in order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._build import extension as build
from .._torch import private
from . import reference, signature
from .reference import Gradients
from .signature import FP8_DTYPES, KEPT, OPERANDS, Backward, Call, like, operands, replaced

LIBRARY = torch.library.Library("fusednorm", "DEF")
# With dim != -1 the output's layout follows the input's, so Inductor must keep what it traced.
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
LIBRARY.define(f"norm({', '.join(signature.FORWARD_SCHEMA)}) -> Tensor[]", tags=_TAGS)
LIBRARY.define(f"norm_backward({', '.join(signature.BACKWARD_SCHEMA)}) -> Tensor[]", tags=_TAGS)
LIBRARY.define(
    "norm_fp8(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? scale, "
    "bool centre, float eps, float weight_offset, ScalarType? step_dtype, ScalarType out_dtype, "
    "ScalarType? summed_dtype, int? group_size) -> Tensor[]"
)
norm = torch.ops.fusednorm.norm.default
norm_backward = torch.ops.fusednorm.norm_backward.default
norm_fp8 = torch.ops.fusednorm.norm_fp8.default
FP8_NAMES = {"x": "input", "fp8_scale": "scale"}  # As those functions name them.
on_compile: list[Callable[[], None]] = []

MODIFIED_IN_PLACE = (
    "fusednorm: a fused norm's input, or another of its arguments, was modified in place after the "
    "call, and backward needs it. The norm keeps no copy. Write `h = h + ...` for `h += ...`, give "
    "the norm `h.clone()`, or call fusednorm.unpatch on that module."
)


def decompositions() -> dict[Any, Callable[..., list[Tensor]]]:
    """A table for `ExportedProgram.run_decompositions` that leaves no operator of ours.

    The result needs no fusednorm, so it can go on to ONNX or another runtime.
    """
    return {norm: _by_formula, norm_backward: _backward_by_formula, norm_fp8: _as_norm}


def _as_norm(x: Tensor, weight: Any, bias: Any, residual: Any, scale: Any, *options: Any) -> Any:
    """Programs of format 1 hold `norm_fp8`, which has no result for a scale that was given."""
    names = ("centre", "eps", "weight_offset", "step_dtype", "out_dtype", "summed_dtype")
    fields = dict(zip(names, options, strict=False))
    call = Call(x, weight, bias, residual, fp8_scale=scale, fp8_group=options[-1] or 0, **fields)
    values, scales, *summed = norm(*call)
    return [values, *([scales] if scale is None else []), *summed]


def save(ctx: Any, names: Sequence[str], call: Call, outputs: Any) -> None:
    """For an autograd Function, with arguments of these names, that made this call of `norm`."""
    needs = {names[index]: need for index, need in enumerate(ctx.needs_input_grad)}
    ctx.wanted = {name: t.dtype for name, t in operands(call).items() if needs[name]}
    ctx.options = {name: getattr(call, name) for name in Call._fields if name not in OPERANDS}
    # The extension's node keeps the same tensors in the same order. A checkpoint matches them by
    # position, and its two passes may take different routes.
    kept = {name: getattr(call, name) for name in KEPT}
    kept["x"] = call.x if call.residual is None else outputs[2]
    kept["shift"] = None if call.out_activation == "none" else call.shift
    branch = call.x if "branch_scale" in ctx.wanted else None
    ctx.save_for_backward(*[kept.get(name) for name in OPERANDS], outputs[1], branch)


def gradients_of(ctx: Any, grad_out: Any, grad_summed: Any = None) -> Gradients:
    """That Function's backward."""
    try:
        *kept, stats, branch = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(f"{MODIFIED_IN_PLACE} {error}") from None
    call = Call(**dict(zip(OPERANDS, kept, strict=True)), **ctx.options)
    return gradients(Backward(call, grad_out, grad_summed, stats, branch, ctx.wanted))


def gradients(b: Backward) -> Gradients:
    """From the kernels, unless the call needs the formula."""
    is_eager, incoming = not torch.compiler.is_dynamo_compiling(), (b.grad_out, b.grad_summed)
    if (
        b.grad_out is None
        or torch.is_grad_enabled()
        or private.are_transforms_active()
        or private.has_tangents()
        # As under is_grads_batched=True.
        or any(is_eager and g is not None and private.is_legacy_batched(g) for g in incoming)
    ):
        return reference.backward(b)
    # An operator's outputs may not alias, so a gradient that serves twice is asked for once.
    call, wanted, grads = b.call, dict(b.wanted), {}
    is_simple = signature.uses_only(call, "weight", "bias", "scale", "scale_offset")
    shares = is_simple and "x" in wanted and wanted.get("residual") == wanted["x"]
    if shares:
        del wanted["residual"]
    # A shift with a value for every element has the output's own gradient.
    is_last = not call.groups and wanted.get("shift") == b.grad_out.dtype
    if is_last and like(call, "shift").shape == call.x.shape:
        grads["shift"] = b.grad_out
        del wanted["shift"]
    asked = Backward(call, b.grad_out, b.grad_summed, b.stats, b.branch, wanted)
    computed = norm_backward(*signature.backward_arguments(asked))
    grads |= dict(zip([name for name in OPERANDS if name in wanted], computed, strict=True))
    return grads | ({"residual": grads["x"]} if shares else {})


class Norm(torch.autograd.Function):
    """The operator's derivative and batching rules."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        with private.below_autograd():
            return tuple(norm(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        save(ctx, Call._fields, Call(*inputs), output)
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, _: Any, grad_summed: Any = None) -> tuple:  # type: ignore[override]
        grads = gradients_of(ctx, grad_out, grad_summed)
        return tuple(grads.get(name) for name in Call._fields)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        call, size = Call(*arguments), info.batch_size
        dims = {name: d for name, d in zip(Call._fields, in_dims, strict=True) if d is not None}
        batched = {name: getattr(call, name).movedim(dim, 0) for name, dim in dims.items()}
        full = {name: t for name, t in operands(call).items() if OPERANDS[name].full_size}
        # Frames and a second pattern take all the row dimensions that the kernels address.
        shapes = {str([*t.shape[:-1]]) for n, t in operands(call).items() if n not in full} - {"[]"}
        has_room = not call.groups and (len(shapes) < 2 or call.x.dim() - ("x" in dims) < 4)
        if has_room and call.seed is None and dims.keys() <= full.keys():
            # The samples share their parameters, so the batch is just more rows.
            expanded = {name: t.expand(size, *t.shape) for name, t in full.items()}
            return tuple(norm(*replaced(call, **expanded | batched))), 0
        calls = [replaced(call, **{n: t[i] for n, t in batched.items()}) for i in range(size)]
        return tuple(map(torch.stack, zip(*[norm(*each) for each in calls], strict=True))), 0


def needs_derivative(tensor: Tensor) -> bool:
    has_tangent = private.has_tangents() and unpack_dual(tensor).tangent is not None
    return has_tangent or (tensor.requires_grad and torch.is_grad_enabled())


def refuse_derivatives(call: Call) -> None:
    """FP8 output has none."""
    for name, tensor in operands(call).items():
        if needs_derivative(tensor):
            raise signature.ArgumentError(
                f"{'layer' if call.centre else 'rms'}_norm_fp8: {FP8_NAMES.get(name, name)} needs "
                "a gradient, but FP8 output has none. Call this under torch.no_grad() or "
                "torch.inference_mode(), or detach the tensor"
            )


def _with_autograd(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    if call.out_dtype in FP8_DTYPES:
        refuse_derivatives(call)
    elif private.has_tangents():
        return _by_formula(*call)
    elif torch.is_grad_enabled() and any(t.requires_grad for t in operands(call).values()):
        return list(Norm.apply(*call))
    # As in compiled code. A second pass through the dispatcher would take as long as the call.
    wants_float64 = torch.float64 in (call.out_dtype, call.summed_dtype)
    if build.loaded and not wants_float64 and (outputs := build.loaded.forward_if_plain(call)):
        return _as_promised(call, *outputs)
    with private.below_autograd():
        return norm(*call)


def _transformed(*arguments: Any) -> list[Tensor]:
    """Runs ahead of torch.func's transforms, which know autograd Functions but not operators."""
    call = Call(*arguments)
    if call.out_dtype in FP8_DTYPES:
        refuse_derivatives(call)
    # A Function's own jvp rule is not differentiated again, so nested jvp needs the formula.
    needs_formula = private.has_tangents() or private.is_functionalizing()
    return _by_formula(*call) if needs_formula else list(Norm.apply(*call))


def _listed(outputs: Iterable[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in outputs if tensor is not None]


def _by_formula(*arguments: Any) -> list[Tensor]:
    return _listed(reference.forward(Call(*arguments), with_stats=True))


def _backward_by_formula(*arguments: Any) -> list[Tensor]:
    b = signature.as_backward(*arguments)
    grads = reference.backward(b).values()
    return [grad.contiguous() if b.call.dim == -1 else grad for grad in grads]


def extension_for(call: Call, *dtypes: Any) -> Any:
    """An exported program may run where the kernels cannot."""
    dtypes += (call.out_dtype, call.summed_dtype, *(t.dtype for t in operands(call).values()))
    served = all(
        dtype in (*signature.KERNEL_DTYPES, *FP8_DTYPES, torch.int64, None) for dtype in dtypes
    )
    return build.get(call.x.device) if served else None


def _real(*arguments: Any) -> list[Tensor]:
    call = Call(*arguments)
    if (extension := extension_for(call)) is None:
        return _copied(_empty_outputs(call), _by_formula(*call))
    return _as_promised(call, *extension.forward(call, False))


def _as_promised(call: Call, out: Tensor, stats: Any, summed: Any) -> list[Tensor]:
    """By the fake implementation."""
    if call.out_dtype not in FP8_DTYPES:
        stats = stats.contiguous()
    return _listed([out, _empty_outputs(call)[1] if stats is None else stats, summed])


def _fake(*arguments: Any) -> list[Tensor]:
    for prepare in on_compile if private.is_being_compiled() else ():
        prepare()
    return _empty_outputs(Call(*arguments))


def _empty_outputs(call: Call) -> list[Tensor]:
    x, rows, count = call.x, list(call.x.shape), 2 if call.centre else 1
    width = rows.pop(call.dim)
    if call.groups:
        rows = [x.shape[0], call.groups]
    if call.out_dtype in FP8_DTYPES:
        count = width // call.fp8_group if call.fp8_group else int(call.fp8_scale is None)
    summed = None if call.residual is None else x.new_empty(x.shape, dtype=call.summed_dtype)
    stats = reference.empty_stats(call, (*rows, count))
    return _listed([empty_output(x, call.dim, call.out_dtype), stats, summed])


def _backward_real(*arguments: Any) -> list[Tensor]:
    b = signature.as_backward(*arguments)
    extension = extension_for(b.call, b.grad_out.dtype, *b.wanted.values())
    if extension is None:
        return _copied(_backward_fake(*arguments), _backward_by_formula(*arguments))
    rare = {name: dtype for name, dtype in b.wanted.items() if OPERANDS[name].by_formula}
    dtypes = [None if name in rare else b.wanted.get(name) for name in OPERANDS]
    grads = dict(zip(OPERANDS, extension.backward(*b[:-1], dtypes), strict=True))
    if rare:
        grads |= {n: g.contiguous() for n, g in reference.backward(Backward(*b[:-1], rare)).items()}
    if grads["x"] is not None and grads["residual"] is grads["x"]:
        grads["residual"] = grads["x"].clone()
    return _listed(grads.values())


def _backward_fake(*arguments: Any) -> list[Tensor]:
    call, *_, wanted = signature.as_backward(*arguments)
    return [
        empty_output(like(call, name), call.dim if name == "x" else -1, dtype)
        for name, dtype in wanted.items()
    ]


def empty_output(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype) if dim == -1 else torch.empty_like(x, dtype=dtype)


def _copied(buffers: list[Tensor], values: list[Tensor]) -> list[Tensor]:
    """`values` in the layouts that the fake implementations promise."""
    return [buffer.copy_(value) for buffer, value in zip(buffers, values, strict=True)]


def _backward_fallback(fields: list[Any], *others: Any) -> list[Tensor | None]:
    """For the extension's own autograd node."""
    *incoming, dtypes = others
    wanted = {name: dtype for name, dtype in zip(OPERANDS, dtypes, strict=True) if dtype}
    grads = gradients(Backward._make([Call(*fields), *incoming, wanted]))
    return [grads.get(name) for name in OPERANDS]


LIBRARY.impl("norm", _real, "CompositeExplicitAutograd")
LIBRARY.impl("norm", _with_autograd, "Autograd")
LIBRARY.impl("norm", _transformed, "FuncTorchDynamicLayerFrontMode")
LIBRARY.impl("norm_backward", _backward_real, "CompositeExplicitAutograd")
LIBRARY.impl("norm_fp8", _as_norm, "CompositeImplicitAutograd")
torch.library.register_fake(norm, _fake, lib=LIBRARY)
torch.library.register_fake(norm_backward, _backward_fake, lib=LIBRARY)
build.backward_fallback = _backward_fallback
