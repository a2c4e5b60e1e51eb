"""Each fusion in several spellings, and code that only looks like one."""

import logging
import random

import pytest
import torch
import torch.nn.functional as F

from tests.fuse.checks import WIDTH, Block, assert_no_worse, check, fused_and_original
from tests.support.calls import BF16, FP32
from tests.support.launches import kernels_must_run

X, SAMPLE, VECTOR = (2, 6, WIDTH), (2, 1, WIDTH), (2, WIDTH)
HEADS, TABLE, PAIRS = (2, 6, 3, WIDTH), (6, 1, WIDTH), (6, 1, WIDTH // 2)
IMAGE = (2, WIDTH, 4, 6)


def halves(y):
    first, second = y.chunk(2, -1)
    return torch.cat([-second, first], -1)


def neighbours(y):
    return torch.stack([-y[..., 1::2], y[..., ::2]], -1).flatten(-2)


def rotated(y, cos, sin, turn=halves):
    return y * cos + turn(y) * sin


def by_halves(y, cos, sin):
    a, b = y.float().chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(y)


def by_assignment(y, cos, sin):
    a, b = y.unflatten(-1, (-1, 2)).unbind(-1)
    out = torch.empty_like(y)
    out[..., 0::2] = a * cos - b * sin
    out[..., 1::2] = a * sin + b * cos
    return out


def by_complex(y, cos, sin):
    turns = torch.complex(cos.double(), sin.double())
    pairs = torch.view_as_complex(y.double().reshape(*y.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(y)


def by_matrices(y, matrices):
    pairs = y.float().reshape(*y.shape[:-1], -1, 1, 2)
    out = matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]
    return out.reshape(y.shape).type_as(y)


def two_streams_by_matrices(m, text, image, matrices):
    heads = [m.llama(text.transpose(1, 2)).to(text), m.rms(image.transpose(1, 2)).to(image)]
    return by_matrices(torch.cat(heads, 2), matrices)


def partly(y, cos, sin):
    return torch.cat([rotated(y[..., :16], cos, sin), y[..., 16:]], -1)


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


def mutated_between(m, x, r):
    r = r * 1
    summed = x + r
    r.mul_(2)
    return m.ln(summed), r


def scale_mutated_between(m, x, a, b):
    a = a * 1
    product = m.ln(x) * a
    a.zero_()
    return product + b, a


def sum_mutated_through_a_view(m, x, r):
    summed = x + r
    summed[:, 0].mul_(3)
    return m.ln(summed)


def overwritten_input(m, x, r):
    alias = x[0]
    x += r
    return m.ln(x), alias * 2


def without_gradients_between(m, x, a):
    y = m.ln(x)
    with torch.no_grad():
        product = y * a
    return product + x


LOOK_ALIKES = {
    "flipped sign": (
        lambda m, x, *t: rotated(m.rms(x), *t, lambda y: -halves(y)),
        [HEADS, TABLE, TABLE],
    ),
    "rolled tokens": (
        lambda m, x, *t: rotated(m.rms(x), *t, lambda y: halves(y).roll(1, 1)),
        [HEADS, TABLE, TABLE],
    ),
    "used again": (lambda m, x, *t: (rotated(y := m.rms(x), *t), y), [HEADS, TABLE, TABLE]),
    "transposed sum": (lambda m, x, r: m.ln(x.mT + r), [(2, WIDTH, 6), X]),
    "nearly one": (lambda m, x, a: (y := m.ln(x)) * a + 1.001 * y, [X, SAMPLE]),
    "squared": (lambda m, x, a: (y := m.ln(x)) * y * a, [X, SAMPLE]),
    "detached": (lambda m, x, a: m.ln(x).detach() * a + x, [X, SAMPLE]),
    "data": (lambda m, x, a: m.ln(x).data * a + x, [X, SAMPLE]),
    "truncated": (lambda m, x, r: m.ln((x + r).int().to(x.dtype)) @ (x + r).mT, [X, X]),
    "sum used early": (lambda m, x, r: (m.linear(h := x + r), m.ln(h)), [X, X]),
    "dropped sum": (lambda m, x, r: m.ln(F.dropout(x + r, 1.0)) @ x.mT, [X, X]),
    "by position": (lambda m, x, a: m.gn(x) * a, [IMAGE, (4, 6)]),
    "other rows": (lambda m, x, r: m.head((x + r).view(2, 12, -1)), [X, X]),
    "reshaped early": (lambda m, x, r: (m.linear(h := (x + r).flatten(0, 1)), m.ln(h)), [X, X]),
    "permuted on": (
        lambda m, x: F.silu(m.ln(x.permute(0, 2, 3, 1)).permute(0, 2, 3, 1)),
        [(2, WIDTH, WIDTH, WIDTH)],
    ),
    "late bias": (lambda m, x: (m.gn(h := m.conv(x)), h), [IMAGE]),
    "mutated between": (mutated_between, [X, X]),
    "sum mutated": (sum_mutated_through_a_view, [X, X]),
    "overwritten input": (overwritten_input, [X, X]),
    "without gradients": (without_gradients_between, [X, SAMPLE]),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_a_look_alike_is_left_alone(device, name):
    assert check(*LOOK_ALIKES[name], device).fused == {}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("used again", "used again"),
        ("mutated between", "modified"),
        ("flipped sign", "no fusion"),
        ("transposed sum", "transposed"),
    ],
)
def test_the_report_says_why(device, name, reason):
    report = check(*LOOK_ALIKES[name], device)
    [(place, given)] = report.missed.items()
    assert reason in given
    assert place in ("(the model).rms", "(the model).ln")
    assert given in str(report)


def test_attention_is_no_missed_neighbour(device):
    def block(m, x):
        y = m.rms(x)
        return F.scaled_dot_product_attention(y, x, x, dropout_p=1e-9)

    fused, _, report = fused_and_original(Block(block), device)
    with kernels_must_run():
        fused(torch.randn(HEADS, device=device))
    assert not report.missed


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


def test_a_scale_is_read_before_it_is_overwritten(device):
    fused, original, _ = fused_and_original(Block(scale_mutated_between), device)
    inputs = [torch.randn(shape, device=device) for shape in (X, SAMPLE, SAMPLE)]
    with torch.no_grad(), kernels_must_run():
        torch.testing.assert_close(fused(*inputs), original(*inputs))


def test_the_sum_is_no_operand_of_its_own_norm(device):
    check(lambda m, x, r, a: m.ln(h := x + r) * a + h, [X, X, X], device)


def test_a_wrong_rewrite_is_caught_by_its_check(device, monkeypatch):
    from fusednorm._fuse import growth

    monkeypatch.setattr(growth, "agree", lambda *arguments: True)
    report = check(*LOOK_ALIKES["flipped sign"], device)
    assert (report.fused, list(report.missed.values())) == (
        {},
        ["the fused call gave other values or gradients"],
    )


def test_dropout_is_absorbed_and_its_check_leaves_the_generator_alone(device):
    def block(m, x, r):
        return pre_norm(m.ln, r + F.dropout(x, 0.25, m.training) * m.gamma)

    fused, original, report = fused_and_original(Block(block), device)
    x, r = torch.randn(2, 8, 32, WIDTH, device=device)
    sums = []
    for _ in range(2):  # The first call captures and checks.
        torch.manual_seed(3)
        with kernels_must_run() as names:
            sums.append(fused(x, r)[1])
    assert torch.equal(*sums)
    assert "drop" in names[0]
    kept = sums[0] != r
    assert kept.double().mean().item() == pytest.approx(0.75, abs=0.02)
    torch.testing.assert_close(sums[0], r + x * kept / 0.75 * fused.gamma)
    assert_no_worse(fused.eval(), original.eval(), [x, r])
    assert report.fused == {"add_layer_norm": 1}


@pytest.mark.parametrize(
    "name", ["add", "widened", "rope transposed", "across heads", "joined", "time"]
)
def test_one_more_graph_serves_every_other_size(device, name):
    function, shapes, _ = FUSED[name]
    fused, original, report = fused_and_original(Block(function), device)
    for step in range(4):
        sizes = (
            {2: 2 + 4 * step, 6: 6 + step, 4: 4 + step}
            if name != "joined"
            else {6: 6 + step, 4: 4 + step}
        )
        inputs = [
            torch.randn([sizes.get(size, size) for size in shape], device=device)
            for shape in shapes
        ]
        report.places.clear()
        assert_no_worse(fused, original, inputs)
        assert (len(report.places), report.missed) == (int(step < 2), {})


STEPS = [
    lambda m, h, t: h + t["other"],
    lambda m, h, t: t["other"] + h * t["sample"],
    lambda m, h, t: h * 0.5 - t["other"],
    lambda m, h, t: h * (1 + t["sample"]),
    lambda m, h, t: h + t["sample"],
    lambda m, h, t: h * m.gamma,
    lambda m, h, t: h * F.silu(t["other"]),
    lambda m, h, t: F.silu(h),
    lambda m, h, t: (h * 1).add_(t["other"]),
    lambda m, h, t: h.float().to(h.dtype),
    lambda m, h, t: h.transpose(0, 1).contiguous().transpose(0, 1),
    lambda m, h, t: rotated(h, t["cos"], t["sin"]),
    lambda m, h, t: rotated(h, t["sin"], t["cos"], neighbours),
    lambda m, h, t: h + t["earlier"],
    *[lambda m, h, t: m.ln(h), lambda m, h, t: m.llama(h), lambda m, h, t: m.rms(h)] * 2,
]


@pytest.mark.parametrize("seed", range(40))
def test_random_blocks(device, seed):
    choose = random.Random(seed)
    steps = [*choose.choices(STEPS, k=3), choose.choice(STEPS[-3:]), *choose.choices(STEPS, k=4)]
    kept, earlier = choose.sample(range(8), choose.randint(0, 2)), choose.randrange(8)

    def block(m, h, *others):
        tensors, outputs = (
            dict(zip(("other", "sample", "cos", "sin"), others, strict=True), earlier=h),
            [],
        )
        for index, step in enumerate(steps):
            h = step(m, h, tensors)
            outputs += [h] * (index in kept)
            tensors["earlier"] = h if index == earlier else tensors["earlier"]
        return h, *outputs

    batch, length = choose.choice([(1, 6), (6, 6), (3, 5)])
    shapes = [(batch, length, WIDTH)] * 2 + [(batch, 1, WIDTH)] + [(length, WIDTH)] * 2
    check(block, shapes, device, choose.choice([BF16, FP32]))


def test_a_norm_whose_result_is_not_in_rows(device):
    def block(m, x):
        return F.rms_norm(x.permute(0, 3, 1, 2), (WIDTH,)), m.ln(x)

    check(block, [(2, 3, WIDTH, WIDTH)], device)


def first_rows_scaled(m, x, a, p):
    y = m.ln(x)
    y[:, :6].mul_(a)
    return y


@pytest.mark.parametrize(
    "block",
    [
        first_rows_scaled,
        lambda m, x, a, p: (m.ln(x) * a).roll(6, 1),
        lambda m, x, a, p: m.ln(F.dropout1d(x, p) + x.sin()),
    ],
)
@torch.no_grad()
def test_what_holds_only_for_the_captured_numbers_is_left_alone(device, block):
    fused, original, _ = fused_and_original(Block(block), device)
    for length in (5, 6, 7):
        inputs = [torch.randn(shape, device=device) for shape in ((2, length, WIDTH), SAMPLE)]
        outputs = []
        for model in (fused, original):
            torch.manual_seed(0)
            outputs.append(model(*inputs, length / 10))
        torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    "norm", [lambda m, h: F.layer_norm(h.float(), (WIDTH,)).to(h.dtype), lambda m, h: m.llama(h)]
)
def test_a_widened_input_may_be_overwritten_later(device, norm):
    def block(m, x):
        h = x + x.sin()
        h += m.linear(norm(m, h))
        return m.ln(h.sin())

    check(block, [X], device, BF16)


def test_a_sum_of_constants_needs_no_gradient(device):
    fused, _, report = fused_and_original(Block(lambda m, x, r: (m.ln(h := x + r), h)), device)
    assert not fused(*torch.randn(2, *X, device=device))[1].requires_grad
    assert report.fused == {"add_layer_norm": 1}


@torch.no_grad()
def test_a_write_is_seen_through_another_operand(device):
    def block(m, x, scale):
        alias = (h := m.linear(x)).view_as(h)
        h *= scale
        return m.ln(h + alias)

    fused, original, _ = fused_and_original(Block(block), device)
    inputs = [torch.randn(shape, device=device) for shape in (X, SAMPLE)]
    torch.testing.assert_close(fused(*inputs), original(*inputs))


def test_tables_of_integers_are_left_alone(device):
    def block(m, x, cos, sin):
        return rotated(m.rms(x), cos.round().long(), sin > 0)

    assert check(block, [HEADS, TABLE, TABLE], device).fused == {}


def test_a_scale_may_be_added_to_itself(device):
    report = check(lambda m, x, a: m.ln(x) * (a + a), [X, SAMPLE], device)
    assert report.fused == {"adaln_modulate": 1}


def test_tables_of_another_dtype_than_autocasts(device):
    fused, original, report = fused_and_original(Block(FUSED["halves"][0]), device)
    inputs = [torch.randn(HEADS, device=device), *torch.randn(2, *PAIRS, device=device).half()]
    with torch.autocast(device, BF16):
        torch.testing.assert_close(fused(*inputs), original(*inputs))
    assert report.fused == {"rms_norm_rope": 1}
