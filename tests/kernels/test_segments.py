"""The backward of aligned rows that are too wide for the chip."""

import itertools

import pytest

from tests.support.calls import BF16, DTYPES, FP32, make_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.devices import OTHER_GPUS, plan_for
from tests.support.layouts import laid_out
from tests.support.pairs import in_pairs

WIDTH = 18440  # Its last segment is cut short, in the middle of a warp.


@pytest.fixture(autouse=True)
def _without_clusters(extension):
    plan_for(extension, multiprocessors=8, clusters=False)


def passes(outcome):
    return sum(kernel.is_segmented for kernel in outcome.backward)


@in_pairs(
    shape=[(2, 21, WIDTH), (1, 6, 24576)],
    fusion=["layer", "rms", "add_layer", "add_rms", "ada_sample", "ada_frame"],
    dtype=DTYPES,
)
def test_segments_match_the_formula(device, shape, fusion, dtype):
    assert passes(check(make_call(fusion, shape, dtype, device))) == 2


@pytest.mark.parametrize("gpu", ["sm_75", "sm_80"])
def test_gpus_without_clusters_take_segments(extension, device, gpu):
    plan_for(extension, **OTHER_GPUS[gpu])
    assert passes(check(make_call("add_rms", (1, 5, 16384), BF16, device))) == 2


def test_a_row_may_have_more_segments_than_a_block_has_threads(extension, device):
    plan_for(extension)
    assert passes(check(make_call("layer", (1, 1, 259 * 3072 - 4), FP32, device))) == 2


def test_any_subset_of_the_gradients(device):
    call = make_call("add_layer", (1, 5, WIDTH), BF16, device)
    for size in (1, 2, 3):
        for wanted in itertools.combinations(call.tensors, size):
            assert passes(check(call, wanted=wanted)) == 1 + bool({"x", "residual"} & set(wanted))


def test_rows_may_have_three_strides_and_overwrite_their_gradient(device):
    call = make_call("layer", (2, 6, WIDTH), BF16, device, in_place=True)
    x = laid_out(call.x.unflatten(1, (2, 3)), order=(2, 1, 0, 3), padding=8)
    assert passes(check(call.with_tensors(x=x))) == 2


def test_a_rows_bits_do_not_depend_on_its_batch_or_on_the_threads_order(extension, device):
    call = make_call("layer", (7, 3, WIDTH), BF16, device)
    upstream = random_upstream(call)
    whole = run(call, upstream).results
    if device == "cpu":
        extension.reverse_threads(True)
    alone = run(call.with_tensors(x=call.x[6:]), {"out": upstream["out"][6:]}).results
    assert_same_bits({name: whole[name][6:] for name in ("out", "d_x")}, alone)


def test_a_lone_row_has_its_bits_in_a_batch_though_its_scale_is_full_size(extension, device):
    plan_for(extension, **OTHER_GPUS["sm_75"])
    call = make_call("add_layer", (3, 1, WIDTH), FP32, device, operands={"branch_scale": "11C"})
    upstream = random_upstream(call)
    whole = run(call, upstream, ["x"]).results
    first = {name: grad[:1] for name, grad in upstream.items()}
    alone = run(call.mapped(lambda t: t[:1], ["x", "residual"]), first, ["x"]).results
    assert_same_bits({name: t[:1] for name, t in whole.items()}, alone)
