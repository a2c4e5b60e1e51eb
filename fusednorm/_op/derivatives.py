"""Gives the `norm` operator its autograd and `vmap` rules. Importing this file registers them.

`save` and `gradients_of` are the forward and backward halves of any autograd Function that calls
`norm`. First derivatives come from the `norm_backward` operator, and so from the kernels. That
operator has no derivative of its own, so whenever the backward pass is itself differentiated or
batched, the gradients come from the formula in reference.py instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._build import extension as build
from .._torch import private
from . import library, reference, signature
from .library import LIBRARY, norm, norm_backward
from .reference import Gradients
from .signature import FP8_DTYPES, KEPT, OPERANDS, Backward, Call, like, operands, replaced

# The public FP8 functions have other names for these fields of `Call`, and errors must use those.
FP8_ARGUMENT_NAMES = {"x": "input", "fp8_scale": "scale"}

MODIFIED_IN_PLACE = (
    "fusednorm: a fused norm's input, or another of its arguments, was modified in place after the "
    "call, and backward needs it. The norm keeps no copy. Write `h = h + ...` for `h += ...`, give "
    "the norm `h.clone()`, or call fusednorm.unpatch on that module."
)


def save(ctx: Any, names: Sequence[str], call: Call, outputs: Any) -> None:
    """Saves what backward needs, for an autograd Function that got `outputs` from `norm(*call)`.

    `names` names the Function's arguments in order, using `Call`'s names for the tensors.
    """
    needs_grad = {names[index]: need for index, need in enumerate(ctx.needs_input_grad)}
    ctx.wanted = {name: t.dtype for name, t in operands(call).items() if needs_grad[name]}
    ctx.options = {name: getattr(call, name) for name in Call._fields if name not in OPERANDS}
    # The extension's node saves the same tensors in the same order. It must, because a checkpoint
    # matches them by position, and its two passes may take different routes.
    kept = {name: getattr(call, name) for name in KEPT}
    kept["x"] = call.x if call.residual is None else outputs[2]  # Backward starts from the sum.
    # The shift's value affects the gradients only through an activation that follows it.
    kept["shift"] = None if call.out_activation == "none" else call.shift
    # A rotation alone is linear in x, so only the gradients of its tables would need x.
    if not call.normalises and call.cos is not None and not ctx.wanted.keys() & {"cos", "sin"}:
        kept["x"] = None
    stats = outputs[1]
    branch = call.x if "branch_scale" in ctx.wanted else None
    ctx.save_for_backward(*[kept.get(name) for name in OPERANDS], stats, branch)


def gradients_of(ctx: Any, grad_out: Any, grad_summed: Any = None) -> Gradients:
    """Returns the gradients, by operand, in the backward of a Function that called `save`."""
    try:
        *kept, stats, branch = ctx.saved_tensors
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise RuntimeError(f"{MODIFIED_IN_PLACE} {error}") from None
    if kept[0] is None:  # Then x lends only its shape.
        if grad_out is None:
            return {}
        kept[0] = grad_out
    call = Call(**dict(zip(OPERANDS, kept, strict=True)), **ctx.options)
    return _gradients(Backward(call, grad_out, grad_summed, stats, branch, ctx.wanted))


def _gradients(b: Backward) -> Gradients:
    if _backward_needs_formula(b):
        return reference.backward(b)
    # An operator's outputs may alias neither each other nor its inputs. So the operator is not
    # asked for a gradient that equals a tensor which we have anyway, since it would make a copy.
    call, wanted, grads = b.call, dict(b.wanted), {}
    residual_shares_grad = (
        signature.uses_only(call, "weight", "bias", "scale", "scale_offset")
        and "x" in wanted
        and wanted.get("residual") == wanted["x"]
    )
    if residual_shares_grad:
        del wanted["residual"]
    # Except in a group norm, the shift is the last step. If it also has a value for every element,
    # its gradient is the output's.
    if (
        not call.groups
        and "shift" in wanted
        and (wanted["shift"] == b.grad_out.dtype or not call.normalises)
        and like(call, "shift").shape == call.x.shape
    ):
        grads["shift"] = b.grad_out.to(wanted.pop("shift"))
    asked = Backward(call, b.grad_out, b.grad_summed, b.stats, b.branch, wanted)
    computed = norm_backward(*signature.backward_arguments(asked))
    grads |= dict(zip([name for name in OPERANDS if name in wanted], computed, strict=True))
    if residual_shares_grad:
        grads["residual"] = grads["x"]
    return grads


def _backward_needs_formula(b: Backward) -> bool:
    if b.grad_out is None:  # Only the sum was used, so there is no norm to differentiate.
        return True
    if torch.is_grad_enabled() or private.are_transforms_active() or private.has_tangents():
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    # `torch.autograd.grad(is_grads_batched=True)` batches gradients with torch's older vmap.
    return private.is_legacy_batched(b.grad_out) or (
        b.grad_summed is not None and private.is_legacy_batched(b.grad_summed)
    )


class Norm(torch.autograd.Function):
    """The operator as an autograd Function, whose arguments are the fields of `Call`."""

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        with private.below_autograd():
            return tuple(norm(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple[Tensor, ...]) -> None:
        save(ctx, Call._fields, Call(*inputs), output)
        stats = output[1]
        ctx.mark_non_differentiable(stats)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_out: Any, grad_stats: Any, grad_summed: Any = None) -> tuple:  # type: ignore[override]
        grads = gradients_of(ctx, grad_out, grad_summed)
        return tuple(grads.get(name) for name in Call._fields)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        """Runs the batch in one launch if it is just more rows, or else sample by sample."""
        call = Call(*arguments)
        batched = {
            name: getattr(call, name).movedim(dim, 0)
            for name, dim in zip(Call._fields, in_dims, strict=True)
            if dim is not None
        }
        if _batch_is_more_rows(call, batched):
            for name, tensor in operands(call).items():
                if OPERANDS[name].full_size and name not in batched:
                    batched[name] = tensor.expand(info.batch_size, *tensor.shape)
            return tuple(norm(*replaced(call, **batched))), 0
        results = []
        for index in range(info.batch_size):
            sample = {name: tensor[index] for name, tensor in batched.items()}
            results.append(norm(*replaced(call, **sample)))
        return tuple(torch.stack(outputs) for outputs in zip(*results, strict=True)), 0


def _batch_is_more_rows(call: Call, batched: dict[str, Tensor]) -> bool:
    """Whether `vmap`'s dimension can be given to the kernels as one more dimension of rows."""
    # A group norm's dimensions have fixed meanings, and dropout's mask depends on a row's number.
    if call.groups or call.seed is not None:
        return False
    if not all(OPERANDS[name].full_size for name in batched):  # Each sample has its own parameters.
        return False
    # The kernels address three dimensions of rows. If a sample has three, and operands broadcast
    # over them in two different ways, no two may merge, and none is left for the batch.
    patterns = {
        str(list(tensor.shape[:-1]))  # Symbolic sizes cannot be hashed, but their text can.
        for name, tensor in operands(call).items()
        if not OPERANDS[name].full_size and tensor.dim() > 1
    }
    sample_rank = call.x.dim() - 1 if "x" in batched else call.x.dim()
    return len(patterns) < 2 or sample_rank < 4


def needs_derivative(tensor: Tensor) -> bool:
    """Whether an operation on this tensor must now be differentiable, in either mode."""
    has_tangent = private.has_tangents() and unpack_dual(tensor).tangent is not None
    return has_tangent or (tensor.requires_grad and torch.is_grad_enabled())


def refuse_fp8_derivatives(call: Call) -> None:
    """Raises if an operand of a call with FP8 output needs a derivative, which FP8 cannot give."""
    for name, tensor in operands(call).items():
        if needs_derivative(tensor):
            caller = "layer_norm_fp8" if call.centre else "rms_norm_fp8"
            raise signature.ArgumentError(
                f"{caller}: {FP8_ARGUMENT_NAMES.get(name, name)} needs a gradient, but FP8 output "
                "has none. Call this under torch.no_grad() or torch.inference_mode(), or detach "
                "the tensor"
            )


def _norm_under_autograd(*arguments: Any) -> list[Tensor]:
    """The dispatcher runs this for the operator's Autograd key."""
    call = Call(*arguments)
    if call.out_dtype in FP8_DTYPES:
        refuse_fp8_derivatives(call)
    elif private.has_tangents():
        return library.decompose_norm(*call)
    elif torch.is_grad_enabled() and any(t.requires_grad for t in operands(call).values()):
        return list(Norm.apply(*call))
    # There is nothing to record, which is the usual case in compiled code. A second pass through
    # the dispatcher would take as long as the call, so ordinary tensors go straight to the kernels.
    wants_float64 = torch.float64 in (call.out_dtype, call.summed_dtype)
    if build.loaded and not wants_float64 and (outputs := build.loaded.forward_if_plain(call)):
        return library.operator_outputs(call, *outputs)
    with private.below_autograd():
        return norm(*call)


def _norm_under_transforms(*arguments: Any) -> list[Tensor]:
    """Runs ahead of torch.func's transforms, which know autograd Functions but not operators."""
    call = Call(*arguments)
    if call.out_dtype in FP8_DTYPES:
        refuse_fp8_derivatives(call)
    # A Function's own jvp rule is not differentiated again, so nested jvp needs the formula. So
    # does `functionalize`, which takes no Functions at all.
    needs_formula = private.has_tangents() or private.is_functionalizing()
    return library.decompose_norm(*call) if needs_formula else list(Norm.apply(*call))


def _backward_fallback(
    fields: list[Any],
    grad_out: Tensor | None,
    grad_summed: Tensor | None,
    stats: Tensor,
    branch: Tensor | None,
    dtypes: list[torch.dtype | None],
) -> list[Tensor | None]:
    """The extension's C++ autograd node calls this when it cannot launch the kernels directly.

    `dtypes` and the result have an entry for each operand, which is None if it gets no gradient.
    """
    wanted = {name: dtype for name, dtype in zip(OPERANDS, dtypes, strict=True) if dtype}
    grads = _gradients(Backward(Call(*fields), grad_out, grad_summed, stats, branch, wanted))
    return [grads.get(name) for name in OPERANDS]


LIBRARY.impl("norm", _norm_under_autograd, "Autograd")
LIBRARY.impl("norm", _norm_under_transforms, "FuncTorchDynamicLayerFrontMode")
build.backward_fallback = _backward_fallback
