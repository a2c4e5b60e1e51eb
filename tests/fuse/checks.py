"""Blocks made from a function, and their comparison with an unfused copy."""

import copy

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import fusednorm
from tests.patch import norms
from tests.support.launches import kernels, kernels_must_run, recorded_launches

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


def stack(device, depth=3, **options):
    """(fused, original, report, an input)."""
    model = nn.Sequential(*[Layer() for _ in range(depth)])
    return *fused_and_original(model, device, **options), torch.randn(2, 5, WIDTH, device=device)


def count_fused(launches, stage="add"):
    """How many of the forward kernels have that stage."""
    return sum(kernel.is_forward and stage in kernel.words for kernel in kernels(launches))


def adds(model, *inputs):
    """How many fused adds a later call makes."""
    model(*inputs)
    with recorded_launches() as names:
        model(*inputs)
    return count_fused(names)


def assert_agree(ours, theirs):
    """Within the rounding of fp32, relative to each tensor's size."""
    for got, wanted in zip(tree_leaves(ours), tree_leaves(theirs), strict=True):
        if isinstance(wanted, torch.Tensor):
            assert_close(got, wanted, rtol=0, atol=1e-4 * float(wanted.detach().abs().max()) + 1e-7)
        else:
            assert got == wanted


def assert_same_story(fused, original, story, times=3):
    """`story(model)` returns the same for both, with one seed, in early and in later calls."""
    for _ in range(times):
        found = []
        for model in (fused, original):
            torch.manual_seed(1)
            model.zero_grad()
            found.append(story(model))
        assert_agree(*found)


def parameter_gradients(model):
    return [parameter.grad for parameter in model.parameters()]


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
    """Matrices keep their usual random start, since larger ones would amplify rounding errors."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() < 2:
                parameter.normal_(0.5, 1.0)
    original = model.to(device, dtype)
    fused = copy.deepcopy(original)
    return fused, original, fusednorm.fuse(fused, **options)


def assert_no_worse(fused, original, inputs):
    """The first call explores, the second leaves shortcuts, and the third takes them."""
    earlier = [results(fused, inputs) for _ in range(2)]
    with kernels_must_run():
        later = results(fused, inputs)
    for ours in (*earlier, later):
        _assert_no_worse(ours, original, inputs)


def _assert_no_worse(ours, original, inputs):
    """The same dtypes and strides, and no further from a float64 run, within noise."""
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
