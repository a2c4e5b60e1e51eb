"""The operation in plain PyTorch, which is the fallback and the source of higher derivatives.

`forward` normalises and applies the weight and bias, and names no fusion. Each fusion is a `Stage`,
defined in its feature's file in functional/, whose hooks `forward` calls at fixed points. There is
no hand-written derivative: `backward` differentiates `forward`.

`forward` rounds where the kernels round. It computes in the *wide* dtype, which is float32, or
float64 if an operand is. Under stepwise rounding it narrows the value where eager code would.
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
    """One optional step of the formula, the counterpart of a header in csrc/stages/.

    Defining a subclass registers it. It overrides `applies`, and whichever hooks it needs.
    `prepare` and `branch` get x as the caller passed it. The other hooks get rows: tensors in which
    the normalised dimension has been moved to the end.
    """

    position: int  # Stages run in ascending order of this.
    # Stepwise rounding normally rounds before the weight and bias. If this is set, it rounds after.
    keeps_affine_wide = False

    def __init_subclass__(cls) -> None:
        _stages.append(cls())
        _stages.sort(key=lambda stage: stage.position)

    def applies(self, call: Call) -> bool:
        """Whether the call has this stage."""
        raise NotImplementedError

    def prepare(self, call: Call, x: Tensor) -> Tensor:
        """Returns the tensor that is normalised, and saved for backward, in x's place."""
        return x

    def branch(self, call: Call, x: Tensor) -> Tensor:
        """Returns x's term in the result of `prepare`, which must be x times elementwise factors.

        Backward applies the same factors to the gradient. Its call has no residual any more, so it
        runs this hook on every stage, without asking `applies`.
        """
        return x

    def before(self, call: Call, x: Tensor) -> Tensor:
        """Changes the values before their statistics are taken."""
        return x

    def normalise(self, call: Call, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor] | None:
        """Returns (normalised, mean, rstd) if the stage replaces the norm itself, or else None."""
        return None

    def after(self, call: Call, y: Tensor) -> Tensor:
        """Changes the values after the weight and bias."""
        return y

    def store(self, call: Call, y: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the output before its cast, and any tensor to return instead of statistics."""
        return y, None


def stages_of(call: Call) -> list[Stage]:
    return [stage for stage in _stages if stage.applies(call)]


def prepared(call: Call) -> Tensor:
    """Returns the tensor that is normalised: the sum if there is a residual, and otherwise x."""
    x = call.x
    for stage in stages_of(call):
        x = stage.prepare(call, x)
    return x


def forward(
    call: Call, with_stats: bool = False, native: bool = True, is_summed: bool = False
) -> Outputs:
    """Computes the call, differentiably to any order.

    The statistics are None unless `with_stats` is set, or the call has FP8 scales. `native` allows
    torch's own layer_norm and rms_norm, which are faster, in place of elementary operations. With
    `is_summed`, x is the sum that the call has made before, and the add is not repeated.
    """
    stages = stages_of(call)
    x, stats = call.x if is_summed else prepared(call), None
    native = native and _native_norm_serves(call)
    is_one_op = native and not (stages or call.groups) and _native_norm_does_it_all(call)
    value = x if is_one_op and not with_stats else _as_rows(x.to(wide_dtype(call)), call.dim)
    for stage in stages:
        value = stage.before(call, value)
    if with_stats:
        _, mean, rstd = _normalise(call, stages, _rows_to_groups(call, value.detach()))
        stats = (rstd if mean is None else torch.cat([mean, rstd], -1)).float().contiguous()

    if is_one_op:
        value = _native_norm(call, x, call.weight, call.bias)
    else:
        value = _rows_to_groups(call, value)
        value = _native_norm(call, value) if native else _normalise(call, stages, value)[0]
        value = _groups_to_rows(call, value)
        # Stepwise rounding is eager arithmetic in the operands' own dtypes. So it is enough to
        # narrow `value` once, and type promotion then rounds each later step.
        if call.groups or any(stage.keeps_affine_wide for stage in stages):
            value = round_step(call, affine(call, value))
        else:
            value = affine(call, round_step(call, value))
    for stage in stages:
        value, replacement = stage.store(call, stage.after(call, value))
        if replacement is not None:
            stats = replacement
    out = cast(value, call.out_dtype, call.x)
    out = out.contiguous() if call.dim == -1 else out.movedim(-1, call.dim)
    return Outputs(out, stats, None if call.residual is None else x)


def backward(b: Backward) -> Gradients:
    """Returns the wanted gradients of the unrounded formula, differentiably to any order."""
    wide, names = wide_dtype(b.call), [name for name in b.wanted if name != "residual"]
    call = mapped(b.call, lambda t: t.to(wide) if t.is_floating_point() else t)
    call = replaced(call, step_dtype=None, out_dtype=wide)
    # If there was a residual, `call.x` is now the sum. The saved statistics are constants to
    # autograd, so the formula computes them again.
    primals = {"x": call.x} | {name: like(call, name) for name in names if name != "branch_scale"}
    if "shift" in primals:  # The shift is saved only where its value matters, so zeros will do.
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
        # So far "x" is the sum's gradient. The residual gets that as it is, and the branch gets it
        # times its dropout mask and its scales.
        grads["residual"] = grad = grads["x"]
        for stage in _stages:
            grad = stage.branch(replaced(call, branch_scale=None), grad)
        grads["x"] = grad if call.branch_scale is None else grad * call.branch_scale
        if call.branch_scale is not None and b.branch is not None:
            grads["branch_scale"] = (grad * b.branch).sum_to_size(call.branch_scale.shape)
    return {name: grads[name].to(dtype) for name, dtype in b.wanted.items() if name in grads}


def empty_stats(call: Call, sizes: Sequence[int]) -> Tensor:
    """Allocates the second output. It is contiguous, unless it holds column-major FP8 scales."""
    if not (multiple := call.fp8_column_multiple):
        return call.x.new_empty(sizes, dtype=torch.float32)
    padded_rows = (math.prod(sizes[:-1]) + multiple - 1) // multiple * multiple
    row_strides = call.x.new_empty(sizes[:-1], device="meta").stride()
    memory = call.x.new_empty(padded_rows * sizes[-1], dtype=torch.float32)
    return memory.as_strided(sizes, (*row_strides, padded_rows))


def wide_dtype(call: Call) -> torch.dtype:
    """Returns the dtype of the call's arithmetic."""
    is_double = any(tensor.dtype == torch.float64 for tensor in operands(call).values())
    return torch.float64 if is_double else torch.float32


def activated(y: Tensor, name: str, negative_slope: float = 0.0) -> Tensor:
    if name == "leaky_relu":
        return F.leaky_relu(y, negative_slope)
    if name == "gelu_tanh":
        return F.gelu(y, approximate="tanh")
    return y.sigmoid() if name == "sigmoid" else getattr(F, name)(y)


def round_step(call: Call, value: Tensor) -> Tensor:
    """Rounds an intermediate value if the call's rounding is stepwise."""
    return cast(value, call.step_dtype, call.x) if call.step_dtype else value


def cast(value: Tensor, dtype: Any, *sources: Tensor | None) -> Tensor:
    """Returns `value.to(dtype)`, where the dtype was probably read from one of `sources`.

    torch.jit.trace would record the dtype as a constant, although the traced model may be cast
    later. It records `type_as` instead if a source has that dtype.
    """
    if torch.jit.is_tracing():
        for tensor in sources:
            if tensor is not None and tensor.dtype == dtype:
                return value.type_as(tensor)
    return value.to(dtype)


def _as_rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor if dim == -1 else tensor.movedim(dim, -1)


def _rows_to_groups(call: Call, rows: Tensor) -> Tensor:
    """Reshapes a group norm's rows to [N, groups, elements]. Other norms' rows stay as they are."""
    if not call.groups:
        return rows
    size = math.prod(call.x.shape[1:]) // call.groups
    return rows.movedim(-1, 1).reshape(rows.shape[0], call.groups, size)


def _groups_to_rows(call: Call, groups: Tensor) -> Tensor:
    """Undoes `_rows_to_groups`, and restores x's memory format."""
    if not call.groups:
        return groups
    rows = groups.reshape(call.x.shape).movedim(1, -1)
    is_channels_first = call.x.is_contiguous() or call.x.stride(1) > call.x.stride(-1)
    return rows if is_channels_first else rows.contiguous()


def _normalise(call: Call, stages: list[Stage], value: Tensor) -> tuple[Tensor, Any, Tensor]:
    """Returns (normalised, mean, rstd) along the last dimension. RMSNorm's mean is None."""
    if not call.normalises:
        return value, None, value[..., :0]
    for stage in stages:
        if (own := stage.normalise(call, value)) is not None:
            return own
    mean, eps = None, call.eps
    if call.centre:
        unit = unit_of(value, eps)
        value = value / unit
        # The second pass removes the first one's rounding error, so a constant row gives zeros.
        rough_mean = value.mean(-1, keepdim=True)
        value = value - rough_mean
        error = value.mean(-1, keepdim=True)
        value, mean = (value - error) * unit, (rough_mean + error) * unit
    unit = unit_of(value, eps)
    value = value / unit
    rstd = torch.rsqrt((value * value).mean(-1, keepdim=True) + eps / unit / unit)
    return value * rstd, mean, rstd / unit


def unit_of(value: Tensor, eps: float) -> Tensor:
    """Returns a power of two near each row's magnitude.

    Dividing the row by it is exact, and keeps its squares from overflowing or underflowing.
    """
    size = value.detach().abs().mean(-1, keepdim=True) + abs(eps) ** 0.5
    return 2 ** size.log2().clamp(-126, 100).floor()


def affine(call: Call, value: Tensor) -> Tensor:
    """Returns `value * (weight + weight_offset) + bias`, adding the offset in the wide dtype."""
    weight = call.weight
    if weight is not None and call.weight_offset:
        product = value * (weight.to(wide_dtype(call)) + call.weight_offset)
        value = cast(product, torch.promote_types(value.dtype, weight.dtype), value, weight)
    elif weight is not None:
        value = value * weight
    return value if call.bias is None else value + call.bias


def _native_norm(call: Call, x: Tensor, weight: Tensor | None = None, bias: Any = None) -> Tensor:
    """Normalises the last dimension with torch's own operator."""
    if call.centre:
        return F.layer_norm(x, x.shape[-1:], weight, bias, call.eps)
    if x.is_cuda and private.is_exporting() and torch.onnx.is_in_onnx_export():
        # Before opset 23 the exporter cannot translate CUDA's rms_norm, so we record the CPU's.
        # ONNX has no devices, and drops the moves.
        return _native_norm(call, x.cpu(), None if weight is None else weight.cpu()).to(x.device)
    return F.rms_norm(x, x.shape[-1:], weight, call.eps)


def _native_norm_serves(call: Call) -> bool:
    """Whether torch's own operator may do the normalising step of this call."""
    if call.l2 or not call.normalises:
        return False
    if call.dim != -1 and not call.groups:  # Torch's output would not have x's layout.
        return False
    # Torch's forward-mode rules treat the statistics as constants, so second derivatives are wrong.
    if private.has_tangents():
        return False
    # Under a transform the formula may stand in for the kernels. Torch's squares can overflow, and
    # the kernels' cannot.
    if not torch.compiler.is_dynamo_compiling() and private.are_transforms_active():
        return False
    # The ONNX exporter that works through torch.jit.trace cannot translate rms_norm.
    return call.centre or not torch.jit.is_tracing()


def _native_norm_does_it_all(call: Call) -> bool:
    """Whether torch's operator can also apply the parameters, and be at least as accurate.

    The call must have no stage.
    """
    x = call.x
    if call.step_dtype or call.weight_offset:
        return False
    is_16_bit = x.dtype in (torch.float16, torch.bfloat16)
    if is_16_bit and call.out_dtype != x.dtype:  # Torch would round to x's dtype first.
        return False
    if call.bias is not None and not call.centre:  # Torch's rms_norm has no bias.
        return False
    parameters = [p for p in (call.weight, call.bias) if p is not None]
    if not all(p.dtype == x.dtype and p.dim() == 1 for p in parameters):
        return False
    # On the CPU, layer_norm sums a 16-bit input's parameter gradients in 16 bits. We accept that
    # only in a recorded program, which should hold the operator that torch's own module gives.
    if private.is_exporting() or torch.jit.is_tracing():
        return True
    sums_in_16_bits = is_16_bit and call.centre and x.is_cpu and torch.is_grad_enabled()
    return not (sums_in_16_bits and any(p.requires_grad for p in parameters))
