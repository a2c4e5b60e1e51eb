"""Under autocast, a norm that only products read writes their dtype, once."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fusednorm
from fusednorm._build import extension as build
from tests.fuse.checks import WIDTH, Block, assert_no_worse, fused_and_original
from tests.fuse.spellings import rotated
from tests.support.launches import kernels, recorded_launches
from tests.support.memory import bytes_beyond

SHAPE = (4, 64, WIDTH)


class Readers(Block):
    """It runs under autocast, unless it has been cast to float64."""

    def __init__(self, function, count=3):
        super().__init__(function)
        self.readers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count))

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype != torch.float64):
            return self.function(self, x)

    def read(self, h):
        return tuple(reader(h) for reader in self.readers)


@pytest.fixture(params=["extension", "python"])
def either(request, monkeypatch):
    """A device whose shared casts and switches are the extension's, or those written in Python."""
    if request.param == "extension":
        return request.getfixturevalue("device")
    monkeypatch.setattr(build, "loaded", None)
    return "cpu"


def plain(m, x):
    h = m.ln(x)
    return m.read(h)


def after_an_add(m, x):
    x = x + m.linear(x)
    h = m.llama(x)
    return *m.read(h), x + 1


def also_in_fp32(m, x):
    h = m.ln(x)
    return *m.read(h), h.square()


def returned(m, x):
    h = m.ln(x + m.linear(x))
    return *m.read(h), h


def modified_between_readers(m, x):
    h = m.ln(x)
    first = m.linear(h if h.dtype == torch.float32 else h.clone())  # Stock saves a cast of it.
    h += x
    return first, m.rms(h), *m.read(h)


def accumulated_into(m, x):
    """Autocast does not narrow a product that is written in place."""
    return m.ln(x).baddbmm_(x[..., :2], x[:, :2])


def first_without_gradients(m, x):
    h = x + m.llama(x)
    normed = m.ln(h)
    with torch.no_grad():
        first = m.linear(h)
    return first * normed, *m.read(h)


def viewed(m, x):
    h = m.ln(x).transpose(0, 1)
    return m.read(h)


def in_two_dtypes(m, x):
    h = m.ln(x)
    with torch.autocast(x.device.type, torch.float16, enabled=x.dtype != torch.float64):
        first = m.linear(h)
    return first, *m.read(h), h @ h.mT


def attended(m, x):
    def heads(t):
        return t.unflatten(-1, (2, -1)).transpose(1, 2)

    q, k, v = map(heads, m.read(m.ln(x)))
    angles = torch.arange(x.shape[1] * WIDTH // 2, device=x.device).view(x.shape[1], -1).to(x.dtype)
    q, k = (rotated(t, angles.cos(), angles.sin()) for t in (q, k))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def convolved(m, x):
    return m.conv(F.silu(m.gn(x.mT.contiguous().unflatten(-1, (8, 8)))))


BLOCKS = [
    *(plain, after_an_add, also_in_fp32, returned, modified_between_readers, viewed),
    *(accumulated_into, first_without_gradients, in_two_dtypes, attended, convolved),
]


@pytest.mark.parametrize(
    ("function", "count"), [*((block, 3) for block in BLOCKS), (plain, 1), (after_an_add, 10)]
)
def test_results_are_no_worse_than_stocks(device, function, count):
    fused, original, _ = fused_and_original(Readers(function, count), device)
    x = torch.randn(SHAPE, device=device)
    assert_no_worse(fused, original, [x])
    with torch.no_grad():
        for _ in range(3):
            assert_close(fused(x), original(x), rtol=0.03, atol=0.1)


def saved_bytes(model, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    return bytes_beyond([t for t in saved if t.numel() >= x.numel()], [x])


@pytest.mark.parametrize("count", [1, 5])
def test_the_readers_keep_one_copy_which_the_norm_wrote(device, count):
    fused, original, _ = fused_and_original(Readers(plain, count), device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    assert saved_bytes(original, x) == count * 2 * x.numel()
    for _ in range(3):
        assert saved_bytes(fused, x) == 2 * x.numel()
    fused(x)
    with recorded_launches() as names, torch.profiler.profile(record_shapes=True) as profile:
        outputs = fused(x)
        torch.autograd.grad(outputs, x, [torch.ones_like(each) for each in outputs])
    casts = [e for e in profile.events() if e.name == "aten::_to_copy"]
    assert casts and not [e for e in casts if e.input_shapes[0] == list(SHAPE)]
    assert sum(kernel.sums_widely for kernel in kernels(names)) == (count > 1)


def test_a_rotation_writes_the_dtype_of_attention(device):
    fused, _, _ = fused_and_original(Readers(attended), device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)
    fused(x), fused(x)
    with torch.profiler.profile(record_shapes=True) as profile:
        fused(x)
    casts = [e.input_shapes[0] for e in profile.events() if e.name == "aten::_to_copy"]
    assert casts and [4, 2, 64, WIDTH // 2] not in casts


def test_the_readers_gradients_are_added_in_fp32(either):
    """In bf16, the small gradient would be lost between the two large ones."""
    model = Readers(plain).to(either)
    for reader in model.readers:
        nn.init.eye_(reader.weight)
    fused = copy.deepcopy(model)
    fusednorm.fuse(fused)
    x = torch.randn(SHAPE, device=either, requires_grad=True)
    large, small = (torch.randn(SHAPE, device=either).bfloat16() for _ in range(2))
    for upstream in ([large * 512, small, large * -512], [large, small, small]):
        expected = torch.autograd.grad(model(x), x, upstream)
        for _ in range(2):
            assert_close(torch.autograd.grad(fused(x), x, upstream), expected, rtol=1e-4, atol=1e-4)


def test_a_readers_hook_gets_fp32_values_with_their_whole_gradient(either):
    fused, original, _ = fused_and_original(Readers(after_an_add), either)
    x = torch.randn(SHAPE, device=either, requires_grad=True)
    fused(x), fused(x)
    found = []
    for model in (fused, original):
        seen = []
        model.readers[1].register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0]))
        loss = sum(out.float().sum() for out in model(x))
        found.append((seen[0], *torch.autograd.grad(loss, seen[0])))
    assert found[0][0].dtype == torch.float32
    assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("function", [plain, after_an_add, also_in_fp32, attended, convolved])
def test_a_recomputation_shares_the_copy_as_its_forward_pass_did(device, function, reentrant):
    fused, _, _ = fused_and_original(Readers(function), device)
    x = torch.randn(SHAPE, device=device, requires_grad=True)

    def gradient(run):
        x.grad = None
        sum(out.float().square().sum() for out in run(x)).backward()
        return x.grad

    for _ in range(3):
        found = gradient(lambda x: checkpoint(fused, x, use_reentrant=reentrant))
        expected = gradient(fused)
        assert (found - expected).norm() <= 1e-2 * expected.norm()


def test_a_selective_checkpoint_sees_the_same_casts_in_both_passes(either):
    def function(m, x):
        h = m.ln(x)
        return torch.matmul(h, other=h.mT), F.linear(input=h, weight=m.linear.weight)

    fused, original, _ = fused_and_original(Readers(function), either)
    x = torch.randn(SHAPE, device=either, requires_grad=True)
    saved = [torch.ops.aten.mm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    found = []
    for model in (fused, fused, original):
        outputs = checkpoint(model, x, use_reentrant=False, context_fn=contexts)
        found += torch.autograd.grad(sum(out.float().square().sum() for out in outputs), x)
    assert all((each - found[-1]).norm() <= 1e-2 * found[-1].norm() for each in found[:-1])


def returned_late(m, x):
    h = m.llama(x + m.linear(x))
    return *m.read(h), h


@pytest.mark.parametrize("function", [after_an_add, returned_late])
def test_second_derivatives(either, function):
    fused, original, _ = fused_and_original(Readers(function), either)
    x = torch.randn(SHAPE, device=either, requires_grad=True)
    found = []
    for model in (fused, fused, original):
        loss = sum(out.float().square().sum() for out in model(x))
        [first] = torch.autograd.grad(loss, x, create_graph=True)
        found += torch.autograd.grad(loss + first.square().sum(), x)
    assert all((each - found[-1]).norm() <= 2e-2 * found[-1].norm() for each in found[:-1])
