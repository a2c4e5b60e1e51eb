"""Norms that a block writes out in tensor operations, and code that only looks like one."""

import pytest
import torch
import torch.nn.functional as F

from tests.fuse.checks import WIDTH, Block, assert_no_worse, check, fused_and_original
from tests.fuse.spellings import HEADS, SAMPLE, TABLE, X, centred, mean_square, rms, rotated
from tests.support.calls import BF16, FP32
from tests.support.launches import kernels_must_run, recorded_launches


def by_var_mean(x):
    variance, mean = torch.var_mean(x, dim=2, keepdim=True, correction=0)
    return (x - mean).mul((variance + 1e-5) ** -0.5)


def by_variance(x, **options):
    return (x - x.mean(-1, True)) * (x.var(-1, keepdim=True, **options) + 1e-5).rsqrt()


def scaled_by(statistic):
    return lambda x: x * statistic(x)


def mutated_before_scaling(x):
    x = x * 1
    rstd = torch.rsqrt(mean_square(x) + 1e-6)
    x[:, 0].mul_(3)
    return x * rstd


def statistic_without_gradients(x):
    with torch.no_grad():
        rstd = torch.rsqrt(mean_square(x) + 1e-6)
    return x * rstd


@torch.compiler.allow_in_graph
def constant_mean_square(x):
    with torch.no_grad():
        return mean_square(x)


NORMS = {
    "rsqrt": ("rms", rms),
    "large eps": ("rms", lambda x: rms(x, 0.5)),
    "widened": ("rms", lambda x: rms(x.float()).type_as(x)),
    "widened twice": ("rms", lambda x: (x.float() / (mean_square(x.float()) + 1e-5).sqrt()).to(x)),
    "sum": ("rms", scaled_by(lambda x: 1 / ((x * x).sum(-1) / WIDTH + 1e-6).sqrt()[..., None])),
    "in place": ("rms", scaled_by(lambda x: x.square().mean(-1, True).add_(1e-6).rsqrt())),
    "centred": ("layer", centred),
    "var_mean": ("layer", by_var_mean),
    "var": ("layer", lambda x: by_variance(x, unbiased=False)),
}
LOOK_ALIKES = {
    "no eps": lambda x: rms(x, 0),
    "eps outside": lambda x: x / (mean_square(x).sqrt() + 1e-6),
    "eps on both sides": lambda x: x / ((mean_square(x) + 1e-12).sqrt() + 1e-13),
    "tiny term": scaled_by(lambda x: (mean_square(x) + 1e-6).rsqrt() + 1e-13),
    "unbiased": by_variance,
    "centred variance alone": scaled_by(lambda x: (x.var(-1, False, True) + 1e-6).rsqrt()),
    "sum": scaled_by(lambda x: (x.square().sum(-1, True) + 1e-6).rsqrt()),
    "other dimension": scaled_by(lambda x: (x.square().mean(1)[..., None] + 1e-6).rsqrt()),
    "two dimensions": scaled_by(lambda x: (x.square().mean((1, 2), True) + 1e-6).rsqrt()),
    "other power": scaled_by(lambda x: (mean_square(x) + 1e-6) ** -0.501),
    "clamped": scaled_by(lambda x: (mean_square(x) + 1e-6).clamp(max=100).rsqrt()),
    "rounded": lambda x: (x + x.div(99, rounding_mode="trunc")) * (mean_square(x) + 1e-6).rsqrt(),
    "detached": scaled_by(lambda x: (mean_square(x.detach()) + 1e-6).rsqrt()),
    "float64": lambda x: rms(x.double()).to(x.dtype),
    "statistic used again": lambda x: x * (rstd := (mean_square(x) + 1e-6).rsqrt()) + rstd,
    "no rows": lambda x: x * (x[0, 0, :1] + 2).sqrt().mean(0),
    "own derivative": lambda x: x * (constant_mean_square(x) + 1e-6).rsqrt(),
    "ending in place": lambda x: (h := x.detach()).mul_((mean_square(h) + 1e-6).rsqrt()),
    "mutated": mutated_before_scaling,
    "without gradients": statistic_without_gradients,
}


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("spelling", NORMS)
def test_it_takes_in_its_add_and_weight(device, spelling, dtype):
    kind, norm = NORMS[spelling]
    report = check(lambda m, x, r: (norm(h := x + r) * m.gamma) @ h.mT, [X, X], device, dtype)
    assert report.fused == {f"add_{kind}_norm": 1}


@pytest.mark.parametrize("inductor", [False, True])
def test_each_of_a_blocks_norms_takes_in_its_neighbours(device, inductor):
    def block(m, x, scale, q, cos, sin):
        return F.silu(rms(centred(x.sin()) * (1 + scale))), rotated(rms(q.sin()), cos, sin)

    report = check(block, [X, SAMPLE, HEADS, TABLE, TABLE], device, inductor=inductor)
    assert report.fused == {"adaln_modulate": 1, "rms_norm": 1, "rms_norm_rope": 1}


@pytest.mark.parametrize("spelling", ["rsqrt", "large eps", "centred"])
def test_eps_and_changing_sizes_are_kept(device, spelling):
    block = Block(lambda m, x: NORMS[spelling][1](x.sin()))
    fused, original, _ = fused_and_original(block, device)
    for tokens, size in ((3, 1.0), (7, 1e-3), (WIDTH, 1e-6)):
        assert_no_worse(fused, original, [size * torch.randn(2, tokens, WIDTH, device=device)])


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_run_as_they_were(device, name):
    block = Block(lambda m, x: LOOK_ALIKES[name](x.sin()))
    fused, original, report = fused_and_original(block, device)
    x = torch.randn(2, WIDTH, WIDTH, device=device, requires_grad=True)
    with recorded_launches() as launches:
        out = fused(x)
    assert torch.equal(out, original(x))
    assert not (launches or report.missed)


@pytest.mark.parametrize("returned", [False, True])
def test_the_caller_may_modify_its_input_before_backward(device, returned):
    def block(m, x):
        x = x.sin() if returned else x
        return m.linear(centred(x)), x

    def gradient(model):
        leaf = torch.linspace(-1, 2, 2 * WIDTH, device=device).view(2, -1).requires_grad_()
        out, x = model(leaf * 1)
        x += out
        return torch.autograd.grad(x.square().sum(), leaf)[0]

    fused, original, _ = fused_and_original(Block(block), device)
    wanted = gradient(original)
    assert (gradient(fused) - wanted).norm() <= 1e-5 * wanted.norm()


def test_inference_fuses_a_norm_of_the_blocks_input(device):
    fused, original, report = fused_and_original(Block(lambda m, x: rms(x) * m.gamma), device)
    x = torch.randn(X, device=device)
    with torch.no_grad(), kernels_must_run():
        torch.testing.assert_close(fused(x), original(x))
    assert report.fused == {"rms_norm": 1}


def test_a_trial_that_raises_costs_no_other_fusion(device):
    def block(m, x, r):
        h = m.ln(x + r).tanh()
        return h * (h.square().sum_to_size(*X[:2], 1) / WIDTH + 1e-6).rsqrt()

    assert check(block, [X, X], device).fused == {"add_layer_norm": 1}
