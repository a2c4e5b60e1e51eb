"""Modules of the form `forward(x, residual=None)`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusednorm
from tests.patch.checks import assert_runs_original, patched_and_original
from tests.support.calls import BF16, DTYPES, FP32
from tests.support.compare import assert_same_bits
from tests.support.families import in_every_family
from tests.support.launches import kernels, kernels_must_run


class Serving(nn.Module):
    """As serving engines write it: what is normalised is the sum before it is rounded."""

    def __init__(self, width=64):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), 1e-6

    def forward(self, x, residual=None):
        wide = x.float() if residual is None else self.add(x, residual)
        out = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + self.eps)).to(x.dtype)
        out = out * self.weight
        return out if residual is None else self.results(out, wide.to(x.dtype))

    def add(self, x, residual):
        return x.float() + residual.float()

    def results(self, out, summed):
        return out, summed


class Rounded(Serving):
    def add(self, x, residual):
        return (x + residual).float()


class PostNorm(Rounded):
    def results(self, out, summed):
        return out


class WideStream(nn.LayerNorm):
    def __init__(self):
        super().__init__(64)

    def forward(self, x, residual):
        summed = residual.float() + x
        return F.layer_norm(summed, (64,), self.weight.float(), self.bias.float()).to(
            x.dtype
        ), summed


def results(module, x, residual, grads):
    leaves = [x.detach().requires_grad_(), residual.detach().requires_grad_()]
    outputs = module(leaves[0], residual=leaves[1])
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    grads = [grad.to(out.dtype) for grad, out in zip(grads, outputs, strict=False)]
    return outputs, torch.autograd.grad(outputs, [*leaves, *module.parameters()], grads)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [Serving, Rounded, PostNorm, WideStream])
def test_the_add_is_fused_with_the_originals_bits(device, kind, dtype):
    patched, original = patched_and_original(kind(), device, dtype)
    assert "residual added first" in fusednorm.patch(patched).patched[""]
    x, residual, *grads = torch.randn(4, 3, 40, 64, device=device, dtype=dtype)
    with kernels_must_run() as names:
        ours = results(patched, x, residual, grads)
    assert kernels(names)[0].adds
    theirs = results(original, x, residual, grads)
    for got, expected in zip(ours[0], theirs[0], strict=True):
        torch.testing.assert_close(
            got, expected, **({} if dtype == FP32 else {"rtol": 0.02, "atol": 0.02})
        )
        assert dtype == FP32 or (got == expected).double().mean() > 0.99
    exact = results(original.float(), x.float(), residual.float(), grads)[1]
    for got, eager, wanted in zip(ours[1], theirs[1], exact, strict=True):
        rounding = max(torch.finfo(got.dtype).eps, 1e-6) * wanted.norm()
        assert (got - wanted).norm() <= 2 * (eager - wanted).norm() + rounding


@in_every_family("add_rms", combined=True)
def test_an_unrounded_sum_is_normalised_in_every_family(case):
    patched, original = patched_and_original(Serving(case.shape[-1]), case.device, BF16)
    x, residual = torch.randn(2, *case.shape, device=case.device, dtype=BF16)
    with kernels_must_run(), torch.no_grad():
        out, summed = patched(x, residual)
    assert_same_bits({"summed": summed}, {"summed": x + residual})
    assert (out == original(x, residual)[0]).double().mean() > 0.99


@pytest.mark.parametrize("trains", [False, True])
def test_an_unrounded_sum_may_exceed_the_inputs_dtype(device, trains):
    patched, original = patched_and_original(Serving(), device, torch.float16)
    x, residual = (4e4 + 4e3 * torch.randn(2, 5, 64, device=device)).half()
    with kernels_must_run(), torch.set_grad_enabled(trains):
        out = patched(x, residual)[0]
    torch.testing.assert_close(out, expected := original(x, residual)[0], rtol=2e-3, atol=0)
    if trains:
        grads = [
            torch.autograd.grad(y.sum(), m.weight)[0]
            for y, m in ((out, patched), (expected, original))
        ]
        torch.testing.assert_close(*grads, rtol=2e-3, atol=0)


LOOK_ALIKES = {
    "scaled": {"add": lambda self, x, residual: x.float() + 1.5 * residual},
    "subtracted": {"add": lambda self, x, residual: x.float() - residual},
    "swapped": {"results": lambda self, out, summed: (summed, out)},
    "other_stream": {"results": lambda self, out, summed: (out, summed * 2)},
    "listed": {"results": lambda self, out, summed: [out, summed]},
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_keeps_its_forward_and_the_report_says_so(device, name):
    patched, original = patched_and_original(type(name, (Serving,), LOOK_ALIKES[name])(), device)
    assert "NOT fused if given `residual`" in fusednorm.patch(patched).patched[""]
    assert_runs_original(patched, original, *torch.randn(2, 3, 64, device=device))


def test_a_residual_that_broadcasts_or_is_permuted_keeps_the_forward(device):
    patched, original = patched_and_original(Serving(), device)
    x = torch.randn(5, 64, device=device)
    assert_runs_original(patched, original, x, x[:1])
    assert_runs_original(patched, original, x, x.t().contiguous().t())
    with kernels_must_run():
        torch.testing.assert_close(patched(x, None), original(x))


@pytest.mark.parametrize("kind", [Serving, Rounded])
def test_the_gradient_of_the_returned_sum_has_the_path_through_the_norm(device, kind):
    x, residual, upstream = torch.randn(3, 4, 64, device=device)

    def gradients(module):
        leaves = [x.clone().requires_grad_(), residual.clone().requires_grad_()]
        out, summed = module(*leaves)
        loss = (out * upstream).sum() + summed.sin().sum()
        return torch.autograd.grad(loss, [summed, *leaves, module.weight])

    patched, original = patched_and_original(kind(), device)
    with kernels_must_run() as names:
        torch.testing.assert_close(gradients(patched), gradients(original))
    assert [kernel.adds for kernel in kernels(names) if kernel.is_forward] == [True]
