"""Blocks made from a function, and their comparison with an unfused copy."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import fusednorm
from tests.patch import norms
from tests.patch.checks import randomised
from tests.support.launches import kernels_must_run

WIDTH = 32


class Block(nn.Module):
    """`forward(self, *inputs)` is given, and may use any of these."""

    def __init__(self, function, width=WIDTH):
        super().__init__()
        self.function = function
        self.ln, self.bare = nn.LayerNorm(width), nn.LayerNorm(width, elementwise_affine=False)
        self.rms, self.llama = nn.RMSNorm(width, 1e-6), norms.Llama(width)
        self.head, self.ours = nn.RMSNorm(width // 2, 1e-6), fusednorm.RMSNorm(width, 1e-6)
        self.gn, self.inorm = nn.GroupNorm(4, width), nn.InstanceNorm2d(width, affine=True)
        self.linear, self.conv = nn.Linear(width, width), nn.Conv2d(width, width, 1)
        self.gamma = nn.Parameter(torch.ones(width))

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Layer(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.mix, self.norm, self.out = (
            nn.Linear(width, width),
            norms.Llama((width,)),
            nn.Linear(width, width),
        )

    def forward(self, x):
        x = x + self.mix(x).tanh()
        return x + self.out(self.norm(x)).tanh()


def results(model, inputs, upstream=None):
    """The outputs, and the gradients of all that they depend on."""
    inputs = tree_map_only(
        torch.Tensor, lambda t: t.detach().requires_grad_(t.is_floating_point()), inputs
    )
    copies = tree_map_only(torch.Tensor, torch.clone, inputs)
    outputs = tree_leaves(model(*copies))
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(out.shape, generator=generator).bfloat16().to(out) for out in outputs]
    leaves = [
        t for t in (*tree_leaves(inputs), *model.parameters()) if getattr(t, "requires_grad", False)
    ]
    return outputs, torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)


def fused_and_original(model, device, dtype=torch.float32, **options):
    original = randomised(model).to(device, dtype)
    fused = copy.deepcopy(original)
    return fused, original, fusednorm.fuse(fused, **options)


def assert_no_worse(fused, original, inputs):
    """The same dtypes and strides, and no further from a float64 run, within noise."""
    with kernels_must_run():
        ours = results(fused, inputs)
    theirs = results(original, inputs)
    wide = tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, inputs)
    with torch.autocast(ours[0][0].device.type, enabled=False):
        exact = results(copy.deepcopy(original).double(), wide)
    for got, eager in zip(ours[0], theirs[0], strict=True):
        assert torch.equal(
            *(torch.tensor(t.stride()) * (torch.tensor(t.shape) > 1) for t in (got, eager))
        )
    largest = max(t.norm() for t in tree_leaves(exact) if t is not None)
    for got, eager, wanted in zip(*map(tree_leaves, (ours, theirs, exact)), strict=True):
        assert (got is None) == (eager is None)
        if got is not None:
            assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
            rounding = torch.finfo(got.dtype).eps * wanted.norm() + 1e-6 * largest
            assert (got - wanted).norm() <= 2 * (eager - wanted).norm() + rounding


def check(function, shapes, device, dtype=torch.float32, **options):
    """Returns the report."""
    fused, original, report = fused_and_original(Block(function), device, dtype, **options)
    assert_no_worse(
        fused, original, [torch.randn(shape, device=device).to(dtype) for shape in shapes]
    )
    assert not [
        reason for reason in report.missed.values() if "raised" in reason or "as patched" in reason
    ]
    return report
