"""`l2_norm`: its clamp, its gain and its arguments."""

import pytest
import torch
import torch.nn.functional as F

import fusednorm
from tests.support import oracle
from tests.support.calls import BF16, DTYPES, FP32, make_call
from tests.support.compare import assert_matches_formula, check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run

both_ways = pytest.mark.parametrize("fusion", ["l2", "channel_l2"])


def with_lengths(call, *lengths):
    """The first rows of each sample take these lengths."""
    x = call.x.double()
    rows = x.movedim(call.options.get("dim", -1), -1)
    for row, length in enumerate(lengths[: rows.shape[1]]):
        rows[:, row] = F.normalize(rows[:, row], dim=-1) * length
    return call.with_tensors(x=x.to(call.x.dtype), pre_bias=None)


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family("l2", "channel_l2")
def test_short_rows_are_clamped_in_both_directions(case, dtype):
    check(with_lengths(case.call(dtype, eps=0.5), 0.4, 0, 0.6))


@both_ways
@pytest.mark.parametrize("eps", [1e-12, 1e-30, 0.0])
def test_lengths_whose_squares_leave_float32(device, fusion, eps):
    call = make_call(fusion, (2, 8, 40), FP32, device, eps=eps)
    call = with_lengths(call, 1e30, 1e-25, 1e-13, 1e-11, 3e19)
    check(call)
    upstream = random_upstream(call)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusednorm._op.route, "run", lambda c, _: fusednorm._op.reference.forward(c))
        leaves = call.requiring_grad()
        outputs = leaves()
    gradients = oracle.gradients(outputs, upstream, leaves.tensors)
    assert_matches_formula(call, upstream, oracle.detached(outputs) | gradients)


def test_a_length_of_exactly_eps_is_not_clamped(device):
    x = torch.tensor([[0.0, 1.0, 0.0, 0.0]], device=device, requires_grad=True)
    with kernels_must_run():
        ours = torch.autograd.grad(fusednorm.l2_norm(x, eps=1.0).sum(), x)
    # Either side is a gradient at this kink, and torch's releases differ.
    assert ours[0].tolist() == [[1, 0, 1, 1]]


@both_ways
@pytest.mark.parametrize("gain", [0.0, 1e-25, -2, 1e20])
def test_any_gain(device, fusion, gain):
    check(make_call(fusion, (2, 8, 40), FP32, device, gain=gain, activation=None))


@both_ways
def test_a_nan_spreads_over_its_row_alone(device, fusion):
    call = make_call(fusion, (2, 8, 40), BF16, device)
    call.x[1, 3, 3] = torch.nan
    assert torch.equal(run(call, {}).results["out"].isnan(), oracle.eager(call)["out"].isnan())


@both_ways
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_each_mode_matches_its_eager_chain(device, fusion, rounding):
    call = make_call(fusion, (2, 64, 384), BF16, device, gain=384**0.5, rounding=rounding)
    assert (check(call).results["out"] == oracle.eager(call)["out"]).float().mean() >= 0.999


def test_operands_may_line_up_with_the_input(device):
    x, vector = torch.randn(2, 6, 3, 4, device=device), torch.randn(6, device=device)
    expected = fusednorm.l2_norm(x, vector, dim=1, bias=vector, pre_bias=vector)
    for shape in ((6, 1, 1), (1, 6, 1, 1)):
        shaped = vector.view(shape)
        out = fusednorm.l2_norm(x, shaped, dim=1, bias=shaped, pre_bias=shaped)
        assert torch.equal(out, expected)


def test_autocast_has_no_effect(device):
    x = torch.randn(2, 8, dtype=BF16, device=device)
    with torch.autocast(device, BF16), kernels_must_run():
        assert fusednorm.l2_norm(x).dtype == BF16


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dim": 3}, "dim=3 is out of range"),
        ({"dim": None}, "dim must be one int"),
        ({"weight": (5,)}, r"weight has shape \[5\]"),
        ({"dim": 1, "bias": (6, 1)}, r"bias has shape \[6, 1\]"),
        ({"pre_bias": (2, 4)}, r"pre_bias has shape \[2, 4\]"),
        ({"pre_bias": (4, 1, 1)}, r"pre_bias has shape \[4, 1, 1\]"),
        ({"gain": "2"}, "gain must be a number"),
        ({"eps": None}, "eps must be a number"),
    ],
    ids=str,
)
def test_bad_arguments_are_named(device, arguments, message):
    made = {n: torch.ones(v, device=device) for n, v in arguments.items() if isinstance(v, tuple)}
    with pytest.raises(ValueError, match=f"l2_norm: {message}"):
        fusednorm.l2_norm(torch.ones(2, 6, 4, device=device), **arguments | made)
