"""GroupNorm and InstanceNorm."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import fusednorm
from tests.support import oracle
from tests.support.calls import BF16, DTYPES, FP16, FP32, make_group_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.devices import KIB, has_clusters, large_memory, plan_for, plan_two_visits
from tests.support.launches import compiled_kernels, kernels, kernels_must_run, recorded_launches
from tests.support.layouts import laid_out
from tests.support.memory import pytorch_activity

EVERY_OPERAND = ("weight", "bias", "pre_bias", "scale", "shift")
ACTIVATIONS = (None, "silu", "relu", "leaky_relu", "gelu", "gelu_tanh")
both_formats = pytest.mark.parametrize("last", [False, True], ids=["contiguous", "channels_last"])


def channels_last(tensor):
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


@pytest.fixture(params=["one_visit", "two_visits"])
def visits(request, extension, monkeypatch):
    """Runs a test on each kind of kernel, and fails it if the other kind ran."""
    once = request.param == "one_visit"
    (plan_for if once else plan_two_visits)(extension)
    launched, take = [], extension.take_launches

    def take_and_note():
        names = take()
        launched.extend(names)
        return names

    monkeypatch.setattr(extension, "take_launches", take_and_note)
    yield
    assert {kernel.holds_slab for kernel in kernels(launched) if kernel.is_group} == {once}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_group_kernel_is_launched_and_checked(extension, device, dtype):
    launched = set()
    shapes, plans = [(2, 24, 24, 32), (2, 30, 19, 23)], (plan_for, plan_two_visits)
    for shape, last, plan in itertools.product(shapes, (False, True), plans):
        plan(extension)
        call = make_group_call(shape, 3, dtype, device, EVERY_OPERAND, last, activation="silu")
        outcome = check(call)
        launched.update(outcome.forward + outcome.backward)
        assert outcome.results["out"].stride() == outcome.results["d_x"].stride() == call.x.stride()
    groups = {kernel for kernel in compiled_kernels(extension) if kernel.is_group}
    # The kernels for unaligned channels-last images exist only in the mixed format.
    rare = {kernel for kernel in groups if kernel.is_unaligned and kernel.is_channels_last}
    assert launched & groups == rare | {kernel for kernel in groups if kernel.format == dtype}
    # A contiguous gradient is transposed for a channels-last input.
    assert any(kernel.is_copy for kernel in launched)
    assert all(kernel.is_copy or kernel.is_finalizer for kernel in launched - groups)


@both_formats
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((5, 12), 3),
        ((70, 384, 1, 1), 32),
        ((3, 8, 50), 8),
        ((3, 8, 50), None),
        ((2, 96, 7, 7), 32),
        ((2, 320, 8, 8), 32),
        ((2, 120, 14, 14), 4),
        ((1, 16, 3, 8, 12), 1),
        ((2, 4, 300, 256), 2),
        ((1, 8, 200, 352), 1),
        ((1, 2064, 4), 1032),
    ],
    ids=str,
)
def test_any_rank_and_any_count_of_channels_a_group(device, shape, groups, last):
    check(make_group_call(shape, groups, BF16, device, EVERY_OPERAND, last))


@both_formats
@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [
        ((3, 256, 1, 1), 32),
        ((2, 64, 7, 7), 32),
        ((2, 48, 14, 14), 6),
        ((2, 72, 4, 4), 9),
        ((2, 320, 8, 8), 32),
        ((1, 512, 3), 1),
        ((2, 40, 37, 8), 2),
        ((1, 8, 25, 25), 1),
    ],
    ids=str,
)
def test_a_group_that_fits_in_a_block_is_read_once(extension, device, shape, groups, dtype, last):
    plan_for(extension, clusters=False)
    call = make_group_call(shape, groups, dtype, device, EVERY_OPERAND, last, activation="silu")
    outcome = check(call)
    assert [kernel.holds_slab for kernel in outcome.forward] == [True]
    assert [kernel.holds_slab for kernel in outcome.backward if kernel.is_group] == [True]


@both_formats
@pytest.mark.parametrize("shape", [(2, 64, 7, 7), (2, 64, 4, 4), (2, 64, 16, 16)], ids=str)
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, FP32), (FP32, BF16), (BF16, FP16)])
def test_a_slab_may_change_its_dtype(device, shape, dtype, out_dtype, last):
    outcome = check(make_group_call(shape, 4, dtype, device, last=last, out_dtype=out_dtype))
    assert outcome.forward[0].holds_slab


@both_formats
@pytest.mark.parametrize("mean", [0, 300])
def test_a_cluster_shares_out_positions_that_it_does_not_divide(extension, device, mean, last):
    if not has_clusters(extension):
        pytest.skip("this GPU or build has no thread-block clusters")
    call = make_group_call((2, 32, 101, 8), 2, FP32, device, EVERY_OPERAND, last, activation="silu")
    call.x[:, :16] += mean  # The blocks must agree to take further passes for this group.
    assert "cluster of 5" in fusednorm.explain(call.x, num_groups=2)
    outcome = check(call)
    assert all(k.holds_slab for k in outcome.forward + outcome.backward if k.is_group)


@pytest.mark.parametrize("seed", range(48))
def test_random_calls_match_the_formula(extension, device, seed):
    choose = random.Random(seed).choice
    shared_bytes = choose([KIB // 4, 16 * KIB, 227 * KIB])  # No slab fits in the first.
    plan_for(extension, choose([1, 2, 132]), shared_bytes, clusters=choose([False, True]))
    groups = choose([1, 2, 5, 8])
    spatial = [choose([2, 3, 8, 12, 33]) for _ in range(choose([1, 2, 2, 3]))]
    shape = (choose([1, 2, 3]), groups * choose([1, 3, 4, 8, 10]), *spatial)
    operands = [name for name in EVERY_OPERAND[:4] if choose([True, False])]
    operands += ["shift"] * ("scale" in operands and choose([0, 1]))
    options = {"activation": choose(ACTIVATIONS), "out_dtype": choose([None, None, *DTYPES])}
    call = make_group_call(
        shape, groups, choose(DTYPES), device, operands, choose([0, 1]), **options
    )
    call = call.mapped(lambda t: t[0] if t.dim() == 2 and seed % 3 == 0 else t, operands)
    call = call.mapped(lambda t: t.to(choose([t.dtype, *DTYPES])), operands)
    call = call.mapped(lambda t: laid_out(t, offset=1) if choose([0, 0, 0, 1]) else t)
    upstream = {"out": choose([channels_last, torch.clone])(random_upstream(call)["out"])}
    check(call, upstream, [name for name in call.tensors if choose([True, True, False])])


@both_formats
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize("operands", [EVERY_OPERAND[:2], EVERY_OPERAND], ids=["plain", "fused"])
def test_each_mode_matches_its_eager_chain(device, visits, operands, rounding, activation, last):
    options = {"rounding": rounding, "activation": activation}
    call = make_group_call((2, 32, 24, 24), 4, BF16, device, operands, last, **options)
    ours, eager = run(call, {}).results["out"], oracle.eager(call)["out"]
    # Far out, GELU's value is below the error of erf, in torch too.
    is_tail = (eager.abs() < 1e-3) & ("gelu" in (activation or ""))
    assert ((ours == eager) | is_tail).float().mean() >= 0.999


@both_formats
@pytest.mark.parametrize(
    ("dtype", "mean", "spread"),
    [(FP32, 100, 0.01), (FP16, 940, 2), (FP32, 0, 7e9), (BF16, 0, 1e30), (FP32, 0, 1e-25)],
)
def test_hard_values(device, visits, dtype, mean, spread, last):
    call = make_group_call(
        (2, 8, 40, 64), 2, FP32, device, last=last, eps=min(spread**2, 1e-5) * (spread > 1e-9)
    )
    check(call.mapped(lambda x: (x * spread + mean).to(dtype), ["x"]))


@both_formats
def test_an_outlier_a_constant_and_a_nan_stay_in_their_groups(device, visits, last):
    call = make_group_call((2, 8, 40, 64), 4, FP32, device, last=last)
    call.x[0, 0, 0, 0], call.x[0, 2:4] = 25000, 1000.1
    clean = check(call).results["out"]
    assert torch.equal(clean[0, 2:4], call.tensors["bias"][2:4, None, None].expand(2, 40, 64))
    call.x[1, 5, 3, 3] = torch.nan
    clean[1, 4:6] = torch.nan
    torch.testing.assert_close(run(call, {}).results["out"], clean, rtol=0, atol=0, equal_nan=True)


@both_formats
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("value", "pre_bias"), [(1000.1, 0.0012345), (0.0012345, 1000.1)])
def test_a_constant_group_with_a_pre_bias_gives_the_bias(
    device, visits, last, dtype, value, pre_bias
):
    call = make_group_call((2, 8, 16, 16), 2, dtype, device, EVERY_OPERAND[:3], last)
    call.x.fill_(value)
    call.tensors["pre_bias"].fill_(pre_bias)
    out = check(call).results["out"]
    assert torch.equal(out, call.tensors["bias"][:, None, None].expand_as(out))


@pytest.mark.parametrize("shape", [(1, 4), (1, 4, 1, 1)], ids=str)
def test_the_module_refuses_one_value_a_group_where_torchs_does(device, shape):
    x = torch.randn(shape, device=device)
    for kind in (torch.nn.GroupNorm, fusednorm.GroupNorm):
        with pytest.raises(ValueError, match="more than 1 value per channel"):
            kind(4, 4, device=device)(x)
        assert kind(4, 4, device=device)(torch.cat([x, x])).shape[0] == 2


@both_formats
@pytest.mark.parametrize(
    "shape",
    [(5, 32, 40, 56), (5, 30, 7, 7), (5, 32, 7, 7), (5, 16, 32, 32), (5, 4, 160, 160)],
    ids=str,
)
def test_a_sample_has_the_same_bits_alone_and_on_every_run(extension, device, shape, last):
    call = make_group_call(shape, 2, FP32, device, EVERY_OPERAND, last, activation="silu")
    upstream = random_upstream(call)
    together = run(call, upstream).results
    plan_for(extension, multiprocessors=1)
    assert_same_bits(run(call, upstream).results, together)
    one = call.mapped(lambda t: t[4:] if t.dim() > 1 else t)
    alone = run(one, {"out": upstream["out"][4:]}).results
    names = ("out", "d_x", "d_pre_bias", "d_scale", "d_shift")
    assert_same_bits({name: together[name][4:] for name in names}, alone)


@both_formats
def test_one_visit_needs_no_scratch_in_forward(device, last):
    call = make_group_call((2, 64, 16, 16), 32, BF16, device, last=last)
    with kernels_must_run(), pytorch_activity(device) as activity:
        call()
    assert activity.allocated == call.x.nbytes + 2 * 32 * 8  # The output and the statistics.


@both_formats
def test_nothing_is_copied_and_scratch_is_small(device, last):
    call = make_group_call((2, 64, 64, 64), 32, BF16, device, last=last, activation="silu")
    with kernels_must_run(), pytorch_activity(device) as activity:
        call()
    assert activity.work == [] and activity.allocated < 1.02 * call.x.nbytes
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), lambda _: None):
        call.requiring_grad()()
    assert sum(saved) == sum(t.nbytes for t in call.tensors.values()) + 2 * 32 * 8


@pytest.mark.parametrize("shape", [(0, 8, 4), (2, 8, 0)], ids=str)
def test_an_empty_input_gives_gradients_of_zero(device, shape):
    call = make_group_call(shape, 2, BF16, device, EVERY_OPERAND)
    results = run(call, random_upstream(call)).results
    assert results["out"].shape == shape
    assert not any(result.any() for result in results.values())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "last"),
    [((1, 8, 1024, 2048), False), ((1, 8, 1024, 2048), True), ((70000, 8, 8), False)],
)
def test_long_sums_and_large_batches(device, shape, last):
    call = make_group_call(shape, 2, FP32, device, last=last, activation="silu")
    with large_memory(12):
        check(call.mapped(lambda x: x + 100, ["x"]))


@pytest.mark.gpu
@both_formats
def test_one_sample_past_32_bits(device, last):
    with large_memory(30):
        part = make_group_call((1, 128, 126, 1200), 32, BF16, device, last=last).requiring_grad()
        order = torch.channels_last if last else torch.contiguous_format
        whole = part.mapped(
            lambda x: torch.cat([x.detach()] * 128, 2).contiguous(memory_format=order), ["x"]
        )
        expected, got = (run(call, {"out": call.x.detach()}).results for call in (part, whole))
        for name in ("out", "d_x"):
            torch.testing.assert_close(
                got[name][:, :, -126:], expected[name], atol=1e-4, rtol=2**-7
            )


def test_trailing_ones_follow_from_the_rank(device):
    x, values = torch.randn(4, 4, 4, 4, device=device), torch.randn(4, 4, device=device)
    for given, spelt in ((values, values[:, :, None, None]), (values[0], values[0, :, None, None])):
        expected = F.group_norm(x + spelt, 2) + spelt
        for operand in (given, spelt):
            with kernels_must_run():
                got = fusednorm.group_norm(x, 2, pre_bias=operand, shift=operand)
            torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: fusednorm.group_norm(x, 5), "divisor of the input's 12 channels, not 5"),
        (lambda x: fusednorm.group_norm(x, 0), "positive divisor"),
        (lambda x: fusednorm.group_norm(x[0, :, 0, 0], 3), r"\[12\], but must be \[N, C"),
        (lambda x: fusednorm.instance_norm(x[:, :, 0, 0]), "at least 3 dimensions"),
        (lambda x: fusednorm.group_norm(x, 3, x[0, :6, 0, 0]), r"weight has shape \[6\]"),
        (lambda x: fusednorm.group_norm(x, 3, scale=x), "scale has shape"),
        (lambda x: fusednorm.group_norm(x, 3, pre_bias=x[0, :, :1, 0]), r"\[12, 1\]"),
        (lambda x: fusednorm.group_norm(x, 3, activation="tanh"), "activation must be"),
        (lambda x: fusednorm.group_norm(x.int(), 3), "floating point"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(device, call, message):
    with recorded_launches() as launches, pytest.raises(RuntimeError, match=message):
        call(torch.randn(2, 12, 4, 4, device=device))
    assert not launches
