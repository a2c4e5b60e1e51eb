"""The operation in plain PyTorch: the fallback, and the source of higher derivatives.

Each feature's file holds its own `Stage`.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._torch import private
from .signature import Backward, Call, Outputs, like, mapped, operands, replaced

Gradients = dict[str, Tensor]
_stages: list["Stage"] = []


class Stage:
    """The hooks of csrc/stages/stage.cuh. But for the first two, their values are rows."""

    position: int  # In the formula.
    keeps_affine_wide = False  # Whether stepwise rounding waits until after the weight and bias.

    def __init_subclass__(cls) -> None:
        _stages.append(cls())
        _stages.sort(key=lambda stage: stage.position)

    def applies(self, call: Call) -> bool:
        raise NotImplementedError

    def prepare(self, call: Call, x: Tensor) -> Tensor:
        """What is normalised, and saved, in x's place."""
        return x

    def branch(self, call: Call, x: Tensor) -> Tensor:
        """x's share of that, which is linear in x. Backward has no residual, and still asks."""
        return x

    def before(self, call: Call, x: Tensor) -> Tensor:
        return x

    def normalise(self, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor] | None:
        """(normalised, mean, rstd), from a stage that has a norm of its own."""
        return None

    def after(self, call: Call, y: Tensor) -> Tensor:
        return y

    def store(self, call: Call, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """The output before its cast, and what replaces the statistics."""
        return y, None


def stages_of(call: Call) -> list[Stage]:
    return [stage for stage in _stages if stage.applies(call)]


def prepared(call: Call) -> Tensor:
    """What is normalised, and saved, in x's place: the sum, if there is a residual."""
    x = call.x
    for stage in stages_of(call):
        x = stage.prepare(call, x)
    return x


def forward(call: Call, with_stats: bool = False, native: bool = True) -> Outputs:
    """Rounds where the kernels round. Differentiable to any order."""
    stages = stages_of(call)
    x, stats = prepared(call), None
    native = native and _native_serves(call)
    is_own = native and not (stages or call.groups) and _is_torchs_own(call)
    value = x if is_own and not with_stats else _rows(x.to(wide_dtype(call)), call.dim)
    for stage in stages:
        value = stage.before(call, value)
    if with_stats:
        _, mean, rstd = _normalise(call, stages, _sets(call, value.detach()))
        stats = (rstd if mean is None else torch.cat([mean, rstd], -1)).float().contiguous()

    if is_own:
        value = _native(call, x, call.weight, call.bias)
    else:
        sets = _sets(call, value)
        sets = _native(call, sets) if native else _normalise(call, stages, sets)[0]
        value = _as_rows(call, sets)
        # Stepwise rounding is eager arithmetic in the operands' own dtypes, so where it applies
        # `value` is narrowed and type promotion does the rest.
        late = call.groups or any(stage.keeps_affine_wide for stage in stages)
        value = stepped(call, affine(call, value)) if late else affine(call, stepped(call, value))
    for stage in stages:
        value, replacement = stage.store(call, stage.after(call, value))
        stats = stats if replacement is None else replacement
    out = cast(value, call.out_dtype, call.x)
    out = out.contiguous() if call.dim == -1 else out.movedim(-1, call.dim)
    return Outputs(out, stats, None if call.residual is None else x)


def backward(b: Backward) -> Gradients:
    """The wanted gradients of the unrounded formula. Differentiable to any order."""
    wide, names = wide_dtype(b.call), [name for name in b.wanted if name != "residual"]
    call = mapped(b.call, lambda t: t.to(wide) if t.is_floating_point() else t)
    call = replaced(call, step_dtype=None, out_dtype=wide)
    # Backward starts from the sum, and has the statistics only as constants, so they are retaken.
    primals = {"x": call.x} | {name: like(call, name) for name in names if name != "branch_scale"}
    if "shift" in primals:  # It is kept only where its value matters.
        primals["shift"] = torch.zeros_like(primals["shift"]) if call.shift is None else call.shift

    def formula(*tensors: Tensor) -> Tensor:
        return forward(replaced(call, **dict(zip(primals, tensors, strict=True))), native=False).out

    grads: Gradients = {}
    if b.grad_out is not None:
        found = private.vjp(formula, list(primals.values()), b.grad_out.to(wide))
        grads = dict(zip(primals, found, strict=True))
    if b.grad_summed is not None:
        grads["x"] = grads["x"] + b.grad_summed if grads else b.grad_summed.to(wide)
    if grads:
        grads["residual"] = grad = grads["x"]
        for stage in _stages:
            grad = stage.branch(replaced(call, branch_scale=None), grad)
        grads["x"] = grad if call.branch_scale is None else grad * call.branch_scale
        if call.branch_scale is not None and b.branch is not None:
            grads["branch_scale"] = (grad * b.branch).sum_to_size(call.branch_scale.shape)
    return {name: grads[name].to(dtype) for name, dtype in b.wanted.items() if name in grads}


def empty_stats(call: Call, sizes: Sequence[int]) -> Tensor:
    """In the layout that the call asks of its FP8 scales."""
    if not (multiple := call.fp8_column_multiple):
        return call.x.new_empty(sizes, dtype=torch.float32)
    padded = (math.prod(sizes[:-1]) + multiple - 1) // multiple * multiple
    strides = call.x.new_empty(sizes[:-1], device="meta").stride()
    memory = call.x.new_empty(padded * sizes[-1], dtype=torch.float32)
    return memory.as_strided(sizes, (*strides, padded))


def wide_dtype(call: Call) -> torch.dtype:
    is_double = any(tensor.dtype == torch.float64 for tensor in operands(call).values())
    return torch.float64 if is_double else torch.float32


def stepped(call: Call, value: Tensor) -> Tensor:
    return cast(value, call.step_dtype, call.x) if call.step_dtype else value


def cast(value: Tensor, dtype: Any, *likes: Tensor | None) -> Tensor:
    """torch.jit.trace would keep a dtype as a constant, although the model may be cast later."""
    if torch.jit.is_tracing():
        for tensor in likes:
            if tensor is not None and tensor.dtype == dtype:
                return value.type_as(tensor)
    return value.to(dtype)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor if dim == -1 else tensor.movedim(dim, -1)


def _sets(call: Call, rows: Tensor) -> Tensor:
    """With the elements that share their statistics along the last dimension."""
    if not call.groups:
        return rows
    size = math.prod(call.x.shape[1:]) // call.groups
    return rows.movedim(-1, 1).reshape(rows.shape[0], call.groups, size)


def _as_rows(call: Call, sets: Tensor) -> Tensor:
    """The way back, to x's memory format."""
    if not call.groups:
        return sets
    rows = sets.reshape(call.x.shape).movedim(1, -1)
    return (
        rows
        if call.x.is_contiguous() or call.x.stride(1) > call.x.stride(-1)
        else rows.contiguous()
    )


def _normalise(call: Call, stages: list[Stage], value: Tensor) -> tuple[Tensor, Any, Tensor]:
    """(normalised, mean, rstd) along the last dimension."""
    for stage in stages:
        if (own := stage.normalise(call, value)) is not None:
            return own
    mean, eps = None, call.eps
    if call.centre:
        unit = unit_of(value, eps)
        value = value / unit
        # The second pass removes the first one's rounding error, so a constant row gives zeros.
        rough = value.mean(-1, keepdim=True)
        value = value - rough
        error = value.mean(-1, keepdim=True)
        value, mean = (value - error) * unit, (rough + error) * unit
    unit = unit_of(value, eps)
    value = value / unit
    rstd = torch.rsqrt((value * value).mean(-1, keepdim=True) + eps / unit / unit)
    return value * rstd, mean, rstd / unit


def unit_of(value: Tensor, eps: float) -> Tensor:
    """A power of two near each row's size. In that unit no square overflows, and no bit changes."""
    size = value.detach().abs().mean(-1, keepdim=True) + abs(eps) ** 0.5
    return 2 ** size.log2().clamp(-126, 100).floor()


def affine(call: Call, value: Tensor) -> Tensor:
    weight = call.weight
    if weight is not None and call.weight_offset:
        product = value * (weight.to(wide_dtype(call)) + call.weight_offset)
        value = cast(product, torch.promote_types(value.dtype, weight.dtype), value, weight)
    elif weight is not None:
        value = value * weight
    return value if call.bias is None else value + call.bias


def _native(call: Call, x: Tensor, weight: Tensor | None = None, bias: Any = None) -> Tensor:
    if call.centre:
        return F.layer_norm(x, x.shape[-1:], weight, bias, call.eps)
    if x.is_cuda and private.is_exporting() and torch.onnx.is_in_onnx_export():
        # Before opset 23 the exporter cannot translate CUDA's rms_norm. ONNX drops the moves.
        return _native(call, x.cpu(), None if weight is None else weight.cpu()).to(x.device)
    return F.rms_norm(x, x.shape[-1:], weight, call.eps)


def _native_serves(call: Call) -> bool:
    # Torch's ops would lose x's layout along another dimension. Their forward-mode rules treat
    # the statistics as constants, which makes second derivatives wrong.
    if (call.dim != -1 and not call.groups) or call.l2 or private.has_tangents():
        return False
    if not torch.compiler.is_dynamo_compiling() and private.are_transforms_active():
        return False  # Their squares overflow, which the kernels' do not.
    return call.centre or not torch.jit.is_tracing()  # That ONNX exporter has no rms_norm.


def _is_torchs_own(call: Call) -> bool:
    """Whether one call of torch's op computes a norm with no stage, at least as accurately."""
    x = call.x
    if call.step_dtype or call.weight_offset:
        return False
    narrow = x.dtype in (torch.float16, torch.bfloat16)
    if (narrow and call.out_dtype != x.dtype) or (call.bias is not None and not call.centre):
        return False
    # On the CPU, layer_norm sums a 16-bit input's parameter gradients in 16 bits.
    is_recorded = private.is_exporting() or torch.jit.is_tracing()
    sums_narrowly = narrow and call.centre and x.is_cpu and torch.is_grad_enabled()
    return all(
        p.dtype == x.dtype
        and p.dim() == 1
        and (is_recorded or not (sums_narrowly and p.requires_grad))
        for p in (call.weight, call.bias)
        if p is not None
    )
