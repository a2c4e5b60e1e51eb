"""Gates, rotations and scaled adds that have no norm beside them."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.fuse import spellings
from tests.fuse.checks import (
    WIDTH,
    Block,
    assert_agree,
    assert_same_story,
    check,
    count_fused,
    fused_and_original,
)
from tests.fuse.spellings import HEADS, IMAGE, PAIRS, SAMPLE, TABLE, X
from tests.support.calls import BF16, FP32
from tests.support.launches import recorded_launches

GATE, ADD = "gated_activation", "scaled add"
WIDE_IMAGE = (2, WIDTH, 3, 8)


def halves(x, activation, dim=-1):
    value, gate = x.chunk(2, dim)
    return value * activation(gate)


def added_in_place(m, x, a):
    h = m.linear(x)
    h += a * x
    return h


FOUND = {
    "SwiGLU": (lambda m, x, g: m.linear(F.silu(m.linear(g)) * m.linear(x)), [X, X], [GATE]),
    "SiLU written out": (lambda m, x, g: x * (g * g.sigmoid()), [X, X], [GATE]),
    "in fp32": (lambda m, x, g: (F.silu(g.float()) * x.float()).to(x.dtype), [X, X], [GATE]),
    "GeGLU of halves": (lambda m, x: halves(x, F.gelu), [X], [GATE]),
    "tanh GeGLU": (lambda m, x, g: F.gelu(g, approximate="tanh") * x, [X, X], [GATE]),
    "ReGLU": (lambda m, x, g: g.relu() * x, [X, X], [GATE]),
    "over channels": (lambda m, x: halves(x, F.silu, 1), [WIDE_IMAGE], [GATE]),
    "channels last": (
        lambda m, x: halves(
            m.conv(x).contiguous(memory_format=torch.channels_last).sin(), F.silu, 1
        ),
        [IMAGE],
        [GATE],
    ),
    "gate and add": (lambda m, x, g, r: r + x * g.sigmoid(), [X, X, X], [GATE]),
    "LayerScale": (lambda m, x, r: r + m.gamma * x, [X, X], [ADD]),
    "by sample": (lambda m, x, a, r: r + a * x, [X, SAMPLE, X], [ADD]),
    "by token": (lambda m, x, a, r: x * (1 + a) + r, [X, X, X], [ADD]),
    "Wan's": (lambda m, x, a, r: (r.float() + x.float() * a).type_as(r), [X, SAMPLE, X], [ADD]),
    "in place": (added_in_place, [X, SAMPLE], [ADD]),
    "both": (lambda m, x, g, a: x + a * (x * F.silu(g)), [X, X, SAMPLE], [GATE, ADD]),
}


def gate_modified_between(m, x, g):
    g = g.sin()
    activated = g.sigmoid()
    g.mul_(2)
    return x * activated, g


LOOK_ALIKES = {
    "activation used again": (lambda m, x, g: (x * (a := F.silu(g)), a), [X, X]),
    "gate by sample": (lambda m, x, g: x * F.silu(g), [X, SAMPLE]),
    "leaky": (lambda m, x, g: x * F.leaky_relu(g), [X, X]),
    "sum": (lambda m, x, g: (x + F.relu(g)) * x, [X, X]),
    "quick GELU's slope": (lambda m, x, g: (g * 1.702).sigmoid() * x.detach().sum(), [X, X]),
    "other layout": (lambda m, x, g: x * F.silu(g.mT), [X, (2, WIDTH, 6)]),
    "narrow": (lambda m, x, g: x * F.silu(g), [(9, 3), (9, 3)]),
    "modified between": (gate_modified_between, [X, X]),
    "difference": (lambda m, x, a, r: (r - a * x) + r, [X, SAMPLE, X]),
    "tiny constant": (lambda m, x, a, r: r + (a * x + 1e-13), [X, SAMPLE, X]),
    "product used again": (lambda m, x, a, r: (r + (p := a * x), p), [X, SAMPLE, X]),
    "shift by sample": (lambda m, x, a, b: x * a + b, [X, SAMPLE, SAMPLE]),
    # The original then keeps no x for backward.
    "frozen scale": (lambda m, x, a, r: r + a.detach() * x + a, [X, SAMPLE, X]),
    "frozen gate": (lambda m, x, g: x * F.silu(g.detach()), [X, X]),
}


def beside_a_norm(function):
    """`check` wants some kernel to run."""
    return lambda m, *inputs: (function(m, *inputs), m.ln(m.gamma.repeat(2, 1)))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", FOUND)
def test_it_is_found_by_what_it_computes(device, name, dtype):
    function, shapes, wanted = FOUND[name]
    report = check(function, shapes, device, dtype)
    assert list(report.places.values()) == wanted
    assert report.fused == ({GATE: 1} if GATE in wanted else {})


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(device, name):
    function, shapes = LOOK_ALIKES[name]
    assert check(beside_a_norm(function), shapes, device).places == {}


def of_some_tokens(x, cos, sin):
    x = x.sin()
    x[:, 2:] = spellings.rotated(x[:, 2:], cos[2:], sin[2:], spellings.neighbours)
    return x


def transposed(x, cos, sin):
    return spellings.rotated(x.transpose(1, 2), cos[:, 0], sin[:, 0])


ROTATIONS = {
    "halves": (spellings.rotated, [TABLE, TABLE]),
    "transposed heads": (transposed, [TABLE, TABLE]),
    "some tokens": (of_some_tokens, [TABLE, TABLE]),
    "by halves": (spellings.by_halves, [PAIRS, PAIRS]),
    "by assignment": (spellings.by_assignment, [PAIRS, PAIRS]),
    "complex": (spellings.by_complex, [PAIRS, PAIRS]),
    "matrices": (spellings.by_matrices, [(*PAIRS, 2, 2)]),
    "partly": (spellings.partly, [(6, 1, 16)] * 2),
}


def with_constant_tables(function):
    return lambda m, x, *tables: function(x, *(table.detach() for table in tables))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", ROTATIONS)
def test_a_rotation_is_found_by_what_it_computes(device, name, dtype):
    function, tables = ROTATIONS[name]
    report = check(with_constant_tables(function), [HEADS, *tables], device, dtype)
    assert report.fused == {"rope": 1}


@pytest.mark.parametrize(
    "turn",
    [lambda y: -spellings.halves(y), lambda y: spellings.halves(y).roll(1, 1)],
    ids=["flipped sign", "rolled tokens"],
)
def test_a_look_alike_of_a_rotation_is_left_alone(device, turn):
    block = with_constant_tables(lambda *tensors: spellings.rotated(*tensors, turn))
    assert check(beside_a_norm(block), [HEADS, TABLE, TABLE], device).places == {}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("written", ["the half", "the whole", "after the block"])
def test_a_half_of_a_head_stays_a_view(device, written, trains):
    def block(m, x, cos, sin):
        x = x.sin() * 2
        x.sum()  # From here on it is an ordinary tensor.
        first, second = x[..., : WIDTH // 2], x[..., WIDTH // 2 :]
        out = (x * cos + torch.cat([-second, first], -1) * sin).cos()
        if written != "after the block":
            (first if written == "the half" else x).add_(1)
        return out, x, first

    fused, original, _ = fused_and_original(Block(block), device)
    x, *tables = (torch.randn(shape, device=device) for shape in (HEADS, TABLE, TABLE))

    def story(model):
        out, whole, half = model(x.requires_grad_(trains), *tables)
        half.mul_(3)
        loss = out.sum() + whole.square().sum()
        return out, whole, half, trains and torch.autograd.grad(loss, x)

    assert_same_story(fused, original, story)


def test_scaled_adds_before_a_norm_do_not_cost_it_its_neighbours(device):
    def block(m, x, a):
        h = m.linear(x)
        for _ in range(3):
            h = h + m.gamma * m.linear(x)
        return m.bare(h) * (1 + a) + a.sin()

    assert check(block, [X, SAMPLE], device).fused == {"add_adaln_modulate": 1}


def test_the_report_shows_the_latest_call(device):
    fused, _, report = fused_and_original(Block(lambda m, x, g: x * F.silu(g)), device)
    for width, places in ((32, [GATE]), (3, [])):
        fused(*torch.randn(2, 5, width, device=device))
        assert list(report.places.values()) == places


def test_a_gate_keeps_one_tensor_less(device):
    fused, original, _ = fused_and_original(Block(lambda m, x, g: x * F.silu(g)), device)
    inputs, counts = [torch.randn(X, device=device, requires_grad=True) for _ in range(2)], []
    for model in (fused, original):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, id):
            model(*inputs)
        counts.append(len({t.data_ptr() for t in saved if t.numel()}))
    assert counts == [2, 3]


def test_a_sigmoids_input_may_be_modified_before_backward(device):
    fused, original, _ = fused_and_original(Block(lambda m, x, g: x * g.sigmoid()), device)
    x, source = (torch.randn(X, device=device, requires_grad=True) for _ in range(2))

    def story(model):
        out = model(x, gate := source.clone())
        gate.zero_()
        return torch.autograd.grad(out.square().sum(), [x, source])

    assert_same_story(fused, original, story)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_of_a_checkpoint_run_fused(device, reentrant):
    fused, original, _ = fused_and_original(Block(FOUND["both"][0]), device)
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in (X, X, SAMPLE)]

    def story(model):
        leaves = [t.detach().requires_grad_() for t in inputs]
        checkpoint(model, *leaves, use_reentrant=reentrant).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    assert_same_story(fused, original, story)
    with recorded_launches() as names:
        story(fused)
    assert count_fused(names, "no_norm") == 4


def test_one_rewrite_serves_every_width_that_suits_the_kernels(device, programs):
    fused, original, _ = fused_and_original(Block(lambda m, x, g: x * F.silu(g)), device)
    for width, count in ((64, 1), (176, 1), (171, 0), (9000, 1)):
        inputs = torch.randn(2, 3, 5, width, device=device)
        with recorded_launches() as names:
            assert_agree(fused(*inputs), original(*inputs))
        assert count_fused(names, "no_norm") == count
    assert len(programs) == 2
