"""Checks against a float64 formula that a test writes itself, for calls outside the catalogue."""

import torch

from tests.support.calls import FP32
from tests.support.launches import kernels_must_run


def normalised(x, eps, centre=False, dim=-1):
    x = x.double()
    x = x - x.mean(dim, keepdim=True) if centre else x
    return x / (x.square().mean(dim, keepdim=True) + eps).sqrt()


def assert_near(actual, exact, roundings=1):
    """Within a few roundings to its dtype, or fp32's own noise."""
    allowed = max(roundings * torch.finfo(actual.dtype).eps / 2, 1e-6)
    assert (actual - exact).norm() <= allowed * exact.norm()


def assert_formula(function, formula, shapes, device, dtype=FP32):
    """The output and every gradient."""
    tensors = [(torch.randn(shape, device=device) + 0.3).to(dtype) for shape in shapes]
    upstream, runs = torch.randn(shapes[0], device=device).to(dtype), []
    with kernels_must_run():
        for run, run_dtype in ((function, dtype), (formula, torch.float64)):
            leaves = [t.detach().to(run_dtype).requires_grad_() for t in tensors]
            out = run(*leaves)
            assert out.dtype == run_dtype
            runs.append([out, *torch.autograd.grad(out, leaves, upstream.to(run_dtype))])
    for got, exact in zip(*runs, strict=True):
        assert_near(got, exact, roundings=2)
