"""The pipeline in plain PyTorch: the fallback, and the source of higher derivatives."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from ._pipeline import Backward, Operands, Quantised, Spec

# The least normal float32 number. Its reciprocal is finite, so a row of zeros stays zeros.
_LEAST_SCALE = 2.0**-126


def forward(operands: Operands, spec: Spec) -> tuple[Tensor, Tensor | None]:
    """(out, summed), rounded where the kernels round. Differentiable to any order."""
    if _is_torchs_own(operands, spec):
        out = _native(operands.x, operands.weight, operands.bias, spec)
        return _cast(out, spec.out_dtype, operands.x).contiguous(), None

    wide = _wide_dtype(*operands)
    value, summed = _normalised_input(operands, spec, wide)
    if _native_serves(spec, value):
        value = _native(value, None, None, spec)
    else:
        value = _normalise(value, spec.centre, spec.eps)[0]

    # Stepwise rounding is eager arithmetic in the operands' own dtypes, so where it applies
    # `value` is narrowed and type promotion does the rest.
    step = spec.step_dtype

    def stepped(value: Tensor) -> Tensor:
        return _cast(value, step, operands.x) if step else value.to(wide)

    if operands.scale is None:
        value = _affine(stepped(value), operands.weight, operands.bias, spec.weight_offset)
    else:
        value = stepped(_affine(value, operands.weight, operands.bias, spec.weight_offset))
        scale = operands.scale if step else operands.scale.to(wide)
        value = value * (scale + spec.scale_offset if spec.scale_offset else scale)
        if operands.shift is not None:
            value = value + operands.shift
        value = stepped(value)
    if operands.gate is not None and not spec.gate_first:
        value = stepped(value * _activate(operands.gate.to(wide), spec.activation))
    if operands.cos is not None and operands.sin is not None:
        value = _rotate(value, operands.cos, operands.sin, spec.interleaved)

    out = _cast(value, spec.out_dtype, operands.x)
    return (out.contiguous() if spec.dim == -1 else out.movedim(-1, spec.dim)), summed


def quantised(call: Quantised) -> tuple[Tensor, Tensor, Tensor | None]:
    """(values, scales, summed)."""
    spec = Spec(
        call.centre, call.eps, -1, call.weight_offset, 0.0,
        call.step_dtype, call.x.dtype, call.summed_dtype,
    )  # fmt: skip
    out, summed = forward(Operands(call.x, call.weight, call.bias, call.residual), spec)
    limit = torch.finfo(call.out_dtype).max
    width, size = out.shape[-1], call.group_size
    groups = out.float().unflatten(-1, (width // size, size) if size else (1, width))
    if call.scale is None:
        # The padding gives a row of no columns a maximum.
        largest = F.pad(groups.abs().nan_to_num(0.0, torch.inf), (0, 1)).amax(-1)
        scales = (largest * (1 / limit)).clamp(min=_LEAST_SCALE)
        inverse = scales.reciprocal().unsqueeze(-1)
    else:
        scales, inverse = call.scale, call.scale.reciprocal().reshape(())
    return (groups * inverse).clamp(-limit, limit).flatten(-2).to(call.out_dtype), scales, summed


def statistics(operands: Operands, spec: Spec) -> Tensor:
    """The row statistics that the kernels save."""
    value, _ = _normalised_input(operands, spec, _wide_dtype(*operands))
    _, mean, rstd = _normalise(value, spec.centre, spec.eps)
    return (rstd if mean is None else torch.cat([mean, rstd], -1)).float().contiguous()


def backward(call: Backward) -> list[Tensor | None]:
    """Gradients of the unrounded formula, one per operand. Differentiable to any order."""
    wide = _wide_dtype(
        call.saved, call.grad_out, call.weight, call.gate, call.scale, call.cos, call.sin
    )
    wanted = dict(zip(Operands._fields, call.grad_dtypes, strict=True))
    grads = {} if call.grad_out is None else _through_norm(call, call.grad_out, wanted, wide)
    if call.grad_summed is not None:
        grads["x"] = grads["x"] + call.grad_summed if grads else call.grad_summed.to(wide)
    if grads:
        grads["residual"] = grad_sum = grads["x"]
        if call.branch_scale is not None:
            grads["x"] = grad_sum * call.branch_scale
            if wanted["branch_scale"] and call.branch is not None:
                product = grad_sum * call.branch
                grads["branch_scale"] = product.sum_to_size(call.branch_scale.shape)
    return [
        grads[name].to(dtype) if dtype and name in grads else None for name, dtype in wanted.items()
    ]


def _through_norm(
    call: Backward, grad_out: Tensor, wanted: dict[str, torch.dtype | None], wide: torch.dtype
) -> dict[str, Tensor]:
    """Walks the stages in reverse. "x" is the gradient of `call.saved`."""
    grads = {}
    grad = _rows(grad_out.to(wide), call.dim)
    value = saved = _rows(call.saved.to(wide), call.dim)
    if call.gate is not None:
        gate = call.gate.to(wide)
        activated, slope = _activate(gate, call.activation), _slope(gate, call.activation)
        if call.gate_first:
            value = saved * activated
    # The saved statistics are constants to autograd, so they are taken afresh.
    normed, _, rstd = _normalise(value, call.centre, call.eps)

    if call.cos is not None and call.sin is not None:
        width = call.cos.shape[-1]
        head = grad.narrow(-1, 0, width)
        if wanted["cos"] or wanted["sin"]:
            value = _affine(normed, call.weight, None, call.weight_offset).narrow(-1, 0, width)
            grads["cos"] = (head * value).sum_to_size(call.cos.shape)
            grads["sin"] = (head * _turn(value, call.interleaved)).sum_to_size(call.sin.shape)
        grad = _with_tail(head * call.cos - _turn(head * call.sin, call.interleaved), grad)
    if call.scale is not None:
        if wanted["shift"]:
            grads["shift"] = grad.sum_to_size(call.scale.shape)
        if wanted["scale"]:
            affine = _affine(normed, call.weight, call.bias, call.weight_offset)
            grads["scale"] = (grad * affine).sum_to_size(call.scale.shape)
        grad = grad * (call.scale.to(wide) + call.scale_offset)
    if call.gate is not None and not call.gate_first:
        grads["gate"] = grad * _affine(normed, call.weight, call.bias, call.weight_offset) * slope
        grad = grad * activated

    if call.bias is not None and wanted["bias"]:
        grads["bias"] = grad.sum_to_size(call.bias.shape)
    if call.weight is not None and wanted["weight"]:
        grads["weight"] = (grad * normed).sum_to_size(call.weight.shape)
    grad = _affine(grad, call.weight, None, call.weight_offset)

    along = normed * (grad * normed).mean(-1, keepdim=True)
    if call.centre:
        along = along + grad.mean(-1, keepdim=True)
    grad = (grad - along) * rstd

    if call.gate is not None and call.gate_first:
        grads["gate"] = grad * saved * slope
        grad = grad * activated
    grads["x"] = grad if call.dim == -1 else grad.movedim(-1, call.dim)
    return grads


def _wide_dtype(*tensors: Tensor | None) -> torch.dtype:
    for tensor in tensors:
        if tensor is not None and tensor.dtype == torch.float64:
            return torch.float64
    return torch.float32


def _cast(value: Tensor, dtype: Any, *likes: Tensor | None) -> Tensor:
    """torch.jit.trace would keep a dtype as a constant, although the model may be cast later."""
    if torch.jit.is_tracing():
        for like in likes:
            if like is not None and like.dtype == dtype:
                return value.type_as(like)
    return value.to(dtype)


def _rows(tensor: Tensor, dim: int) -> Tensor:
    return tensor if dim == -1 else tensor.movedim(dim, -1)


def _normalised_input(
    operands: Operands, spec: Spec, wide: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    """What the statistics are taken of, as wide rows, and the rounded sum if there is one."""
    value, summed = operands.x, None
    if operands.residual is not None:
        if operands.branch_scale is not None:
            value = (value if spec.step_dtype else value.to(wide)) * operands.branch_scale
        if not value.dtype == operands.residual.dtype == spec.summed_dtype:
            value = value.to(wide)
        value = summed = _cast(
            operands.residual + value, spec.summed_dtype, operands.residual, operands.x
        ).contiguous()
    value = _rows(value.to(wide), spec.dim)
    if operands.gate is not None and spec.gate_first:
        value = value * _activate(operands.gate.to(wide), spec.activation)
    return value, summed


def _normalise(value: Tensor, centre: bool, eps: float) -> tuple[Tensor, Tensor | None, Tensor]:
    """(normalised, mean, rstd) along the last dimension."""
    mean = None
    if centre:
        unit = _unit(value, eps)
        value = value / unit
        # The second pass removes the first one's rounding error, so a constant row gives zeros.
        rough = value.mean(-1, keepdim=True)
        value = value - rough
        error = value.mean(-1, keepdim=True)
        value, mean = (value - error) * unit, (rough + error) * unit
    unit = _unit(value, eps)
    value = value / unit
    rstd = torch.rsqrt((value * value).mean(-1, keepdim=True) + eps / unit / unit)
    return value * rstd, mean, rstd / unit


def _unit(value: Tensor, eps: float) -> Tensor:
    """A power of two near each row's size. In that unit no square overflows, and no bit changes."""
    size = value.detach().abs().mean(-1, keepdim=True) + abs(eps) ** 0.5
    return 2 ** size.log2().clamp(-126, 100).floor()


def _affine(value: Tensor, weight: Tensor | None, bias: Tensor | None, offset: float) -> Tensor:
    if weight is not None and offset:
        factor = weight.to(_wide_dtype(value, weight)) + offset
        value = _cast(value * factor, torch.promote_types(value.dtype, weight.dtype), value, weight)
    elif weight is not None:
        value = value * weight
    return value if bias is None else value + bias


def _rotate(value: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    head = value.narrow(-1, 0, cos.shape[-1])
    return _with_tail(head * cos + _turn(head, interleaved) * sin, value)


def _turn(value: Tensor, interleaved: bool) -> Tensor:
    """Each pair (a, b) as (-b, a)."""
    half = value.shape[-1] // 2
    dim, pairs = (-1, (half, 2)) if interleaved else (-2, (2, half))
    first, second = value.reshape(*value.shape[:-1], *pairs).unbind(dim)
    return torch.stack([-second, first], dim).reshape(value.shape)


def _with_tail(head: Tensor, whole: Tensor) -> Tensor:
    """`head`, then the columns of `whole` beyond it."""
    width = head.shape[-1]
    return head if width == whole.shape[-1] else torch.cat([head, whole[..., width:]], -1)


def _activate(gate: Tensor, activation: str) -> Tensor:
    return F.silu(gate) if activation == "silu" else torch.sigmoid(gate)


def _slope(gate: Tensor, activation: str) -> Tensor:
    sigmoid = torch.sigmoid(gate)
    if activation == "silu":
        return sigmoid * (1 + gate * (1 - sigmoid))
    return sigmoid * (1 - sigmoid)


def _native(x: Tensor, weight: Tensor | None, bias: Tensor | None, spec: Spec) -> Tensor:
    if spec.centre:
        return F.layer_norm(x, x.shape[-1:], weight, bias, spec.eps)
    return F.rms_norm(x, x.shape[-1:], weight, spec.eps)


def _native_serves(spec: Spec, x: Tensor) -> bool:
    # Torch's ops would lose x's layout along another dimension. Their forward-mode rules treat
    # the statistics as constants, which makes second derivatives wrong.
    if spec.dim != -1 or forward_ad._current_level >= 0:
        return False
    if not torch.compiler.is_dynamo_compiling() and torch._C._are_functorch_transforms_active():
        return False  # Their squares overflow, which the kernels' do not.
    # The ONNX exporters have no rms_norm: one not at all, and the other not on CUDA.
    exports = torch.compiler.is_exporting() and x.is_cuda and torch.onnx.is_in_onnx_export()
    return spec.centre or not (exports or torch.jit.is_tracing())


def _is_torchs_own(operands: Operands, spec: Spec) -> bool:
    """Whether one call of torch's op computes all of this, at least as accurately."""
    x, weight, bias, residual, _, gate, scale, _, cos, _ = operands
    if residual is not None or gate is not None or scale is not None or cos is not None:
        return False
    if spec.step_dtype or spec.weight_offset or not _native_serves(spec, x):
        return False
    narrow = x.dtype in (torch.float16, torch.bfloat16)
    if (narrow and spec.out_dtype != x.dtype) or (bias is not None and not spec.centre):
        return False
    # On the CPU, layer_norm sums a 16-bit input's parameter gradients in 16 bits.
    trains = torch.is_grad_enabled() and not (
        torch.compiler.is_exporting() or torch.jit.is_tracing()
    )
    sums_narrowly = narrow and spec.centre and x.is_cpu and trains
    for parameter in (weight, bias):
        if parameter is None:
            continue
        if parameter.dtype != x.dtype or parameter.dim() != 1:
            return False
        if sums_narrowly and parameter.requires_grad:
            return False
    return True
