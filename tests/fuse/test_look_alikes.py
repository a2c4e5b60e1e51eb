"""Code that only looks like a fusion, or would be unsafe as one."""

import pytest
import torch
import torch.nn.functional as F

from tests.fuse.checks import WIDTH, Block, assert_no_worse, check, fused_and_original
from tests.fuse.spellings import HEADS, IMAGE, SAMPLE, TABLE, X, halves, rotated
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run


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


class ClipsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e4, 1e4)


@torch.compiler.allow_in_graph
def clipping(x):
    return ClipsItsGradient.apply(x)


LOOK_ALIKES = {
    "own derivative": (lambda m, x, r: m.ln(clipping(x + r)), [X, X]),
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
    "tiny constant": (lambda m, x: m.ln(x + m.gamma + 1e-13), [X]),
    "groups of a transposed matrix": (lambda m, x: m.gn(x.t()).t(), [(WIDTH, 6)]),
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


def test_a_tiny_factor_is_not_rounded_away(device):
    fused, original, _ = fused_and_original(Block(lambda m, x, y: m.ln(x + 1e-13 * y * y)), device)
    x, y = torch.randn(2, *X, device=device)
    assert_no_worse(fused, original, [x, 1e7 * y])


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


def test_a_scale_is_read_before_it_is_overwritten(device):
    fused, original, _ = fused_and_original(Block(scale_mutated_between), device)
    inputs = [torch.randn(shape, device=device) for shape in (X, SAMPLE, SAMPLE)]
    with torch.no_grad(), kernels_must_run():
        torch.testing.assert_close(fused(*inputs), original(*inputs))


@pytest.mark.parametrize(
    "roll",
    [lambda y: y.roll(WIDTH, 1), lambda y: y.roll(y.shape[1], 2)],
    ids=["along the tokens", "by their number"],
)
def test_a_roll_that_does_nothing_at_one_length(device, roll):
    fused, original, _ = fused_and_original(Block(lambda m, x, a: roll(m.ln(x)) * a), device)
    for tokens in (5, WIDTH, 7):
        inputs = [torch.randn(shape, device=device) for shape in ((2, tokens, WIDTH), SAMPLE)]
        assert_no_worse(fused, original, inputs)


@pytest.mark.parametrize("lengths", [(6, 9, 12), (12, 9, 6), (9, 27, 15)], ids=str)
def test_a_shuffle_that_does_nothing_at_one_length(device, lengths):
    def shuffled(y):
        return y.view(2, 3, -1, WIDTH).transpose(1, 2).contiguous().view(2, -1, WIDTH)

    block = Block(lambda m, x, a: shuffled(shuffled(m.ln(x))) * a)
    fused, original, _ = fused_and_original(block, device)
    for tokens in lengths:
        inputs = [torch.randn(shape, device=device) for shape in ((2, tokens, WIDTH), SAMPLE)]
        assert_no_worse(fused, original, inputs)


def test_the_sum_is_no_operand_of_its_own_norm(device):
    check(lambda m, x, r, a: m.ln(h := x + r) * a + h, [X, X, X], device)


def test_a_wrong_rewrite_is_caught_by_its_check(device, monkeypatch):
    from fusednorm._fuse import growth

    monkeypatch.setattr(growth, "agree", lambda *arguments: True)
    report = check(*LOOK_ALIKES["flipped sign"], device)
    assert (report.fused, list(report.missed.values())) == (
        {},
        ["the fused call gave other values"],
    )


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
