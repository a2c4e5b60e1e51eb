"""Operand shapes beyond the catalogue's, which Python reshapes for the kernels."""

import pytest
import torch

import fusednorm
from tests.integration.calls import fixed_noise
from tests.support.launches import kernels_must_run

B, F, S, C = 2, 3, 4, 16
L = F * S
MODULATION_SHAPES = [
    (C,), (B, C), (1, C), (B, 1, 1), (B, 1, C), (1, L, C), (B, L, C),
    (B, F, 1, C), (1, F, 1, C), (B, 1, 1, C), (B, 1, S, C),
]  # fmt: skip


def per_token(tensor):
    if tensor.dim() == 4:
        return tensor.expand(B, F, S, C).flatten(1, 2)
    return tensor[:, None] if tensor.dim() == 2 else tensor


def assert_same_function(ours, formula, shapes, device):
    tensors = [torch.randn(shape, device=device) for shape in shapes]
    results = []
    for function, dtype in ((ours, torch.float32), (formula, torch.float64)):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in tensors]
        outputs = function(*leaves)
        upstream = [fixed_noise(out, seed) for seed, out in enumerate(outputs)]
        results.append((*outputs, *torch.autograd.grad(outputs, leaves, upstream)))
    torch.testing.assert_close(*results, check_dtype=False, rtol=1.3e-6, atol=1e-5)


@pytest.mark.parametrize("first", MODULATION_SHAPES, ids=str)
@pytest.mark.parametrize("second", [(B, C), (1, L, C), (B, F, 1, C)], ids=str)
def test_adaln_operands_may_differ_in_shape(device, first, second):
    def ours(x, residual, scale, shift, gate):
        return fusednorm.add_adaln_modulate(x, residual, scale, shift, S, branch_scale=gate)

    def formula(x, residual, scale, shift, gate):
        summed = residual + x * per_token(gate)
        normed = torch.nn.functional.layer_norm(summed, (C,), eps=1e-6)
        return normed * (1 + per_token(scale)) + per_token(shift), summed

    with kernels_must_run():
        for shapes in ((first, second, second), (second, second, first)):
            assert_same_function(ours, formula, [(B, L, C), (B, L, C), *shapes], device)


@pytest.mark.parametrize(
    ("shape", "normalized_shape", "scale_shape"),
    [
        *[((B, L, C), (C,), s) for s in [(), (1,), (1, L, C), (B, 1), (B, C), (B, F, 1, C)]],
        *[((B, F, S, C), (C,), s) for s in [(B, 1, S, C), (F, 1, 1)]],
        *[((B, F, S, C), (S, C), s) for s in [(), (C,), (S, 1), (B, 1, 1, 1)]],
    ],
    ids=str,
)
def test_any_branch_scale_that_broadcasts(device, shape, normalized_shape, scale_shape):
    def ours(x, residual, scale):
        return fusednorm.add_rms_norm(x, residual, normalized_shape, eps=1e-6, branch_scale=scale)

    def formula(x, residual, scale):
        summed = residual + x * (per_token(scale) if x.dim() == 3 else scale)
        return torch.nn.functional.rms_norm(summed, normalized_shape, eps=1e-6), summed

    with kernels_must_run():
        assert_same_function(ours, formula, [shape, (1, *shape[1:]), scale_shape], device)


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_a_number_scales_the_branch_with_the_same_rounding(device, rounding):
    x, residual = torch.randn(2, B, L, C, device=device).bfloat16()
    branch = (x if rounding == "stepwise" else x.float()) * 0.3
    out, summed = fusednorm.add_rms_norm(x, residual, C, branch_scale=0.3, rounding=rounding)
    assert out.dtype == torch.bfloat16
    assert torch.equal(summed, (residual + branch).bfloat16())


@pytest.mark.parametrize("length", [B, L])
def test_a_branch_scale_of_two_dimensions_is_per_sample_at_any_length(device, length):
    x, residual = torch.randn(2, B, length, C, device=device)
    scale, per_token = torch.randn(B, C, device=device), torch.randn(L, C, device=device)
    for add in (
        lambda s: fusednorm.add_rms_norm(x, residual, C, branch_scale=s),
        lambda s: fusednorm.add_adaln_modulate(x, residual, scale, branch_scale=s),
    ):
        with kernels_must_run():
            torch.testing.assert_close(add(scale)[1], residual + x * scale[:, None])
        with pytest.raises(ValueError, match=r"per sample.*\[1, L, C\]"):
            add(per_token)
