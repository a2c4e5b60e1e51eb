"""Each fusion in several spellings."""

import logging

import pytest
import torch
import torch.nn.functional as F

from tests.fuse.checks import WIDTH, Block, assert_no_worse, check, count_fused, fused_and_original
from tests.fuse.spellings import (
    HEADS,
    IMAGE,
    PAIRS,
    SAMPLE,
    TABLE,
    VECTOR,
    X,
    by_assignment,
    by_complex,
    by_halves,
    by_matrices,
    neighbours,
    partly,
    rotated,
)
from tests.support.calls import BF16, FP32
from tests.support.launches import kernels_must_run


def two_streams_by_matrices(m, text, image, matrices):
    heads = [m.llama(text.transpose(1, 2)).to(text), m.rms(image.transpose(1, 2)).to(image)]
    return by_matrices(torch.cat(heads, 2), matrices)


def pre_norm(norm, summed):
    return norm(summed) @ summed.mT, summed


def added_in_place(m, x, r):
    h = m.linear(x)
    h += r
    return m.ln(h)


def by_frame(m, x, scale, shift):
    return (m.bare(x).unflatten(1, (3, 2)) * (1 + scale) + shift).flatten(1, 2)


def widened_block(m, x, branch, gate, scale):
    h = (x.float() + branch * gate.float()).type_as(x)
    return (m.bare(h.float()) * (1 + scale.float()) + gate.float()).type_as(h), h


def reshaped_sum(m, x, r):
    rows = (x + r).reshape(-1, WIDTH)
    return rows + m.linear(m.ln(rows))


def by_channel(norm, x):
    return norm(x.movedim(1, -1)).movedim(-1, 1)


def by_frames_in_turn(m, x):
    frames = torch.cat(
        [m.gn(some) for some in x.transpose(1, 2).flatten(0, 1).contiguous().split(8)]
    )
    return F.silu(frames.unflatten(0, (len(x), -1)).transpose(1, 2))


FUSED = {
    "reshaped sum": (reshaped_sum, [HEADS, HEADS], "add_layer_norm"),
    "regrouped sum": (lambda m, x, r: m.llama((x + r).view(3, 4, -1)), [X, X], "add_rms_norm"),
    "by channel": (lambda m, x: F.silu(by_channel(m.llama, m.conv(x))), [IMAGE], "rms_norm"),
    "by channel, widened": (lambda m, x: by_channel(m.ln, x).relu().float(), [IMAGE], "layer_norm"),
    "transposed twice": (lambda m, x: F.gelu(m.ln(x.mT).mT), [(2, WIDTH, WIDTH)], "layer_norm"),
    "add": (lambda m, x, r: pre_norm(m.llama, x + r), [X, X], "add_rms_norm"),
    "post-norm": (lambda m, x, r: m.ln(torch.add(r, x)), [X, X], "add_layer_norm"),
    "add in place": (added_in_place, [X, X], "add_layer_norm"),
    "our module": (lambda m, x, r: m.ours(x + r), [X, X], "add_rms_norm"),
    "function": (lambda m, x, r: F.layer_norm(x + r, (WIDTH,), m.gamma), [X, X], "add_layer_norm"),
    "idle steps": (lambda m, x, r: m.ln((F.dropout(x, 0.0) + r) / 1), [X, X], "add_layer_norm"),
    "layer scale": (lambda m, x, r: pre_norm(m.ln, r + m.gamma * x), [X, X], "add_layer_norm"),
    "drop path": (lambda m, x, r, s: m.rms(r + x * s), [X, X, (2, 1, 1)], "add_rms_norm"),
    "half step": (lambda m, x, r: m.ln(x / 2 + r), [X, X], "add_layer_norm"),
    "alpha": (lambda m, x, r: m.ln(r.add(x, alpha=3)), [X, X], "add_layer_norm"),
    "adaLN": (
        lambda m, x, a, b: m.bare(x) * (1 + a[:, None]) + b[:, None],
        [X, VECTOR, VECTOR],
        "adaln_modulate",
    ),
    "addcmul": (
        lambda m, x, a, b: torch.addcmul(b, m.rms(x), a + 1),
        [X, SAMPLE, SAMPLE],
        "adaln_modulate",
    ),
    "distributed": (lambda m, x, a, b: (y := m.ln(x)) + b + a * y, [X, X, X], "adaln_modulate"),
    "two plus": (lambda m, x, a, b: m.ln(x) * (2 + a) + b, [X, SAMPLE, SAMPLE], "adaln_modulate"),
    "by frame": (by_frame, [X, (2, 3, 1, WIDTH), (2, 3, 1, WIDTH)], "adaln_modulate"),
    "widened": (widened_block, [X, X, SAMPLE, SAMPLE], "add_adaln_modulate"),
    "gate": (lambda m, x, z: m.llama(x) * F.silu(z), [X, X], "gated_rms_norm"),
    "gate first": (lambda m, x, z: m.ln(z.sigmoid() * x), [X, X], "gated_layer_norm"),
    "gelu": (lambda m, x: F.gelu(m.ln(x), approximate="tanh"), [X], "layer_norm"),
    "weight outside": (lambda m, x: F.silu(m.bare(x) * m.gamma), [X], "layer_norm"),
    "cast": (lambda m, x: m.rms(x).half(), [X], "rms_norm"),
    "rope": (lambda m, x, *t: rotated(m.llama(x), *t), [HEADS, TABLE, TABLE], "rms_norm_rope"),
    "rope transposed": (
        lambda m, x, *t: rotated(m.rms(x).transpose(1, 2), *t),
        [HEADS, X[1:], X[1:]],
        "rms_norm_rope",
    ),
    "heads first": (
        lambda m, x, *t: rotated(m.llama(x.transpose(1, 2)), *t),
        [HEADS, X[1:], X[1:]],
        "rms_norm_rope",
    ),
    "square heads": (
        lambda m, x, *t: by_halves(m.rms(x).transpose(1, 2), *t),
        [(2, 6, 6, WIDTH), (6, 16), (6, 16)],
        "rms_norm_rope",
    ),
    "neighbours": (
        lambda m, x, *t: rotated(m.ln(x), *t, neighbours),
        [HEADS, TABLE, TABLE],
        "layer_norm_rope",
    ),
    "signed sine, rolled": (
        lambda m, x, *t: rotated(m.rms(x), *t, lambda y: y.roll(WIDTH // 2, -1)),
        [HEADS, TABLE, TABLE],
        "rms_norm_rope",
    ),
    "signed sine, flipped": (
        lambda m, x, *t: rotated(
            m.rms(x), *t, lambda y: y.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        ),
        [HEADS, TABLE, TABLE],
        "rms_norm_rope",
    ),
    "halves": (lambda m, x, *t: by_halves(m.rms(x), *t), [HEADS, PAIRS, PAIRS], "rms_norm_rope"),
    "complex": (lambda m, x, *t: by_complex(m.rms(x), *t), [HEADS, PAIRS, PAIRS], "rms_norm_rope"),
    "matrices": (
        lambda m, x, t: by_matrices(m.rms(x), t),
        [HEADS, (*PAIRS, 2, 2)],
        "rms_norm_rope",
    ),
    "matrices, heads first": (
        lambda m, x, t: by_matrices(m.llama(x.transpose(1, 2)), t),
        [HEADS, (2, 1, 6, WIDTH // 2, 2, 2)],
        "rms_norm_rope",
    ),
    "matrices, joined": (
        two_streams_by_matrices,
        [(2, 2, 3, WIDTH), (2, 4, 3, WIDTH), (2, 1, 6, WIDTH // 2, 2, 2)],
        "rms_norm_rope",
    ),
    "partly": (lambda m, x, *t: partly(m.rms(x), *t), [HEADS, PAIRS, PAIRS], "rms_norm_rope"),
    "across heads": (
        lambda m, x, *t: by_assignment(m.rms(x).unflatten(2, (2, -1)), *t),
        [X, (6, 1, 8), (6, 1, 8)],
        "rms_norm_rope",
    ),
    "joined": (
        lambda m, a, b, *t: rotated(torch.cat([m.rms(a), m.ln(b)], 1), *t),
        [(2, 2, 3, WIDTH), (2, 4, 3, WIDTH), TABLE, TABLE],
        "rms_norm_rope",
    ),
    "frames in the batch": (by_frames_in_turn, [(2, WIDTH, 3, 4, 6)], "group_norm"),
    "swish": (lambda m, x: (y := m.gn(x)) * torch.sigmoid(y), [IMAGE], "group_norm"),
    "leaky in place": (
        lambda m, x: F.leaky_relu(m.inorm(m.conv(x)), 0.2, inplace=True),
        [IMAGE],
        "instance_norm",
    ),
    "time": (
        lambda m, x, t: F.silu(m.gn(m.conv(x) + t[..., None, None])),
        [IMAGE, VECTOR],
        "group_norm",
    ),
    "film": (
        lambda m, x, a, b: F.silu(m.gn(x) * (1 + a) + b),
        [IMAGE, (2, WIDTH, 1, 1), (2, WIDTH, 1, 1)],
        "group_norm",
    ),
}


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("name", FUSED)
def test_the_neighbours_are_absorbed(device, name, dtype):
    function, shapes, expected = FUSED[name]
    report = check(function, shapes, device, dtype)
    assert (report.fused, report.missed) == ({expected: 1}, {})


@pytest.mark.parametrize("name", ["widened", "rope transposed", "across heads", "joined", "time"])
def test_one_kernel_of_ours_is_all_that_is_left(device, name):
    function, shapes, _ = FUSED[name]
    fused, _, _ = fused_and_original(Block(function), device, BF16)
    inputs = [torch.randn(shape, device=device).to(BF16) for shape in shapes]
    with torch.no_grad():
        fused(*inputs)
        with (
            kernels_must_run() as names,
            torch.autograd.profiler.profile(record_shapes=True) as profile,
        ):
            fused(*inputs)
    assert len(names) == 1 + (name == "joined")
    arithmetic = [
        e for e in profile.function_events if e.name in ("aten::mul", "aten::add", "aten::silu")
    ]
    assert not [
        e.name for e in arithmetic if len(e.input_shapes[0]) > 2 and e.input_shapes[0][-2] > 1
    ]


torch.library.define("fusednorm_tests::narrow_product", "(Tensor x, Tensor scale) -> Tensor")


@torch.library.impl("fusednorm_tests::narrow_product", ["CPU", "CUDA", "Meta"])
def _(x, scale):
    assert x.dtype == BF16
    return (x * scale).to(BF16)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_an_operator_that_insists_on_its_dtypes_logs_no_error(device, caplog, monkeypatch, dtype):
    def block(m, x, r, scale):
        return torch.ops.fusednorm_tests.narrow_product(m.ln(x + r), scale)

    monkeypatch.setattr(
        logging.getLogger("torch._subclasses.fake_tensor"), "handlers", [caplog.handler]
    )
    fused, _, report = fused_and_original(Block(block), device, BF16)
    x = torch.randn(X, device=device)
    with torch.no_grad(), kernels_must_run():
        fused(x.to(BF16), x.to(BF16) * 2, x.to(dtype, copy=True))
    assert report.fused == {"add_layer_norm": 1}
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    "name", ["add", "half step", "widened", "rope transposed", "across heads", "joined", "time"]
)
def test_one_program_serves_every_size(device, programs, name):
    function, shapes, expected = FUSED[name]
    fused, original, report = fused_and_original(Block(function), device)
    for step in range(4):
        sizes = {6: 12 + step, 4: 5 + step} | ({2: 7} if name == "joined" else {2: 7 + 4 * step})
        inputs = [torch.randn([sizes.get(n, n) for n in shape], device=device) for shape in shapes]
        assert_no_worse(fused, original, inputs)
        assert (report.fused, report.missed) == ({expected: 1}, {})
        assert not (programs and step)
        programs.clear()


def test_one_program_serves_every_number(device, programs):
    fused, original, _ = fused_and_original(Block(lambda m, x, r, gain: m.ln(r + x * gain)), device)
    for gain in (0.5, 1e-13, -3.0):
        assert_no_worse(fused, original, [*torch.randn(2, *X, device=device), gain])
    assert len(programs) == 1


@pytest.mark.parametrize("dtype", [torch.complex128, torch.float64])
def test_tables_in_double_precision_reach_the_kernel(device, dtype):
    def block(m, x, cos, sin):
        rotate = by_complex if dtype.is_complex else by_halves
        return rotate(m.rms(x), cos.double(), sin.double())

    fused, original, _ = fused_and_original(Block(block), device)
    inputs = [torch.randn(shape, device=device) for shape in (HEADS, PAIRS, PAIRS)]
    assert_no_worse(fused, original, inputs)
    with kernels_must_run() as names:
        fused(*inputs)
    assert count_fused(names, "rotate") == len(names) == 1


def test_a_sum_of_constants_needs_no_gradient(device):
    fused, _, report = fused_and_original(Block(lambda m, x, r: (m.ln(h := x + r), h)), device)
    assert not fused(*torch.randn(2, *X, device=device))[1].requires_grad
    assert report.fused == {"add_layer_norm": 1}


def test_a_scale_may_be_added_to_itself(device):
    report = check(lambda m, x, a: m.ln(x) * (a + a), [X, SAMPLE], device)
    assert report.fused == {"adaln_modulate": 1}


def test_tables_of_another_dtype_than_autocasts(device):
    fused, original, report = fused_and_original(Block(FUSED["halves"][0]), device)
    inputs = [torch.randn(HEADS, device=device), *torch.randn(2, *PAIRS, device=device).half()]
    with torch.autocast(device, BF16):
        torch.testing.assert_close(fused(*inputs), original(*inputs))
    assert report.fused == {"rms_norm_rope": 1}
