"""Compares a patched module with an unpatched copy."""

import copy

import torch

import fusednorm
from tests.support.launches import kernels_must_run, recorded_launches


def randomised(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(0.5, 1.0)
    return module


def patched_and_original(module, device="cpu", dtype=torch.float32):
    original = randomised(module).to(device, dtype)
    patched = copy.deepcopy(original)
    report = fusednorm.patch(patched)
    assert report.patched and not report.skipped, report
    return patched, original


def _results(module, inputs, grad):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    out = module(*leaves)
    return out, *torch.autograd.grad(out, [*leaves, *module.parameters()], grad.to(out.dtype))


def assert_fused_and_same(patched, original, *inputs):
    """The kernels give the original's output, and gradients as near to the unrounded ones."""
    grad = torch.randn_like(inputs[0])
    with kernels_must_run():
        ours = _results(patched, inputs, grad)
    theirs = _results(original, inputs, grad)
    with torch.autocast(grad.device.type, enabled=False):
        exact = _results(copy.deepcopy(original).double(), [t.double() for t in inputs], grad)

    assert ours[0].stride() == theirs[0].stride()
    if ours[0].dtype != torch.float32:
        assert (ours[0] == theirs[0]).float().mean() > 0.99
    for got, eager, wanted in zip(ours, theirs, exact, strict=True):
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        rounding = max(torch.finfo(got.dtype).eps, 1e-6) * wanted.norm()
        assert (got - wanted).norm() <= 2 * (eager - wanted).norm() + rounding


def assert_runs_original(patched, original, *args, **kwargs):
    with recorded_launches() as launches:
        out = patched(*args, **kwargs)
    assert not launches
    torch.testing.assert_close(out, original(*args, **kwargs), rtol=0, atol=0)


def assert_fused_and_no_worse(patched, original, x):
    """The original may round its statistics, so the bits are not compared."""
    grad = torch.randn_like(x)
    with kernels_must_run():
        ours = _results(patched, [x], grad)
    theirs = _results(original, [x], grad)
    exact = _results(copy.deepcopy(original).float(), [x.float().contiguous()], grad.contiguous())
    assert ours[0].stride() == theirs[0].stride()
    for got, eager, wanted in zip(ours, theirs, exact, strict=True):
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        rounding = max(torch.finfo(got.dtype).eps, 1e-6) * wanted.norm()
        assert (got - wanted).norm() <= 2 * (eager - wanted).norm() + rounding
