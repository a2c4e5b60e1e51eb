"""A first block with no residual, and adaLN at other ranks than three."""

import itertools

import pytest
import torch
import torch.nn.functional as F

import fusednorm
from tests.support.calls import BF16, FP32, make_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.formulas import assert_formula
from tests.support.launches import kernels_must_run


@pytest.mark.parametrize("residual_dtype", [None, FP32])
@pytest.mark.parametrize("fusion", ["add_rms", "layer_scale", "drop_path", "add_ada"])
def test_no_residual_is_a_residual_of_zero(device, fusion, residual_dtype):
    call = make_call(fusion, (2, 6, 72), BF16, device, residual_dtype=residual_dtype)
    call = call.mapped(lambda t: torch.full_like(t, -0.0), ["residual"])
    upstream = random_upstream(call)
    first_block = call.with_tensors(residual=None).with_options(residual=None)
    assert_same_bits(run(first_block, upstream).results, check(call, upstream).results)


def test_the_sum_is_then_a_copy_of_every_bit(device):
    x = torch.tensor([[[-0.0, 0.0], [1.5, -2.0]]], device=device)
    with kernels_must_run():
        summed = fusednorm.add_layer_norm(x, None, (2, 2))[1]
    assert_same_bits({"summed": summed}, {"summed": x})
    assert summed.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("kind", [fusednorm.LayerNorm, fusednorm.RMSNorm])
def test_modules_take_residual_dtype(device, kind):
    x, residual = torch.randn(2, 3, 16, device=device, dtype=BF16)
    normed, summed = kind(16, residual_dtype=FP32, device=device)(x, residual)
    assert normed.dtype == BF16 and torch.equal(summed, x.float() + residual)


def patterns(shape):
    """Each way to broadcast at x's rank, and the two lower ranks that have a meaning."""
    own = [(*sizes, shape[-1]) for sizes in itertools.product(*[(1, n) for n in shape[:-1]])]
    return [*own, (shape[0], shape[-1]), shape[-1:]]


@pytest.mark.parametrize("shape", [(5, 16), (2, 2, 2, 16), (2, 3, 4, 5, 16)], ids=str)
def test_adaln_at_any_rank(device, shape):
    def lined_up(t):
        return t.view(len(t), *[1] * (len(shape) - 2), -1) if t.dim() == 2 else t

    def formula(x, residual, scale, shift, gate):
        summed = residual + x * lined_up(gate)
        return F.layer_norm(summed, (16,), eps=1e-6) * (1 + lined_up(scale)) + lined_up(shift)

    def ours(x, residual, scale, shift, gate):
        return fusednorm.add_adaln_modulate(x, residual, scale, shift, branch_scale=gate)[0]

    for own, gate in itertools.product(patterns(shape), patterns(shape)[1::3]):
        assert_formula(ours, formula, [shape, shape, own, own, gate], device)


def test_adaln_guesses_nothing_at_another_rank(device):
    x = torch.ones(2, 2, 2, 16, device=device)
    with pytest.raises(ValueError, match="or have the rank"):
        fusednorm.adaln_modulate(x, x[0])
    with pytest.raises(ValueError, match="to have frames"):
        fusednorm.adaln_modulate(x, x, frame_seqlen=2)
