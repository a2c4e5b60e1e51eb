"""Narrow rows of odd width, which a warp moves together."""

import pytest
import torch

from tests.support.calls import BF16, DTYPES, FP16, FP32, PLAIN, make_call, short_name
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.devices import LESSER_GPUS, plan_for
from tests.support.layouts import laid_out

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
# Between them these have every size of window, and from 2 to 32 threads to a row.
WIDTHS = (21, 27, 33, 41, 42, 47, 65, 87, 99, 173, 351, 401)


def ran_spans(outcome):
    return "span" in outcome.forward[0] and "span" in outcome.backward[0]


def per_row(outcome):
    return {name: outcome.results[name] for name in ("out", "d_x")}


@pytest.mark.parametrize("name, dtype", [("fp16", FP16), ("bf16", BF16), ("mixed", FP32)])
def test_every_span_kernel_is_launched_and_checked(extension, device, name, dtype):
    plan_for(extension, multiprocessors=1)
    launched = set()
    for i, width in enumerate(WIDTHS):
        # Enough rows to go round the ring of stages.
        call = make_call(PLAIN[i % 2], (1, 2**15 // width + 3, width), dtype, device)
        for x in (call.x, laid_out(call.x, padding=1)):
            outcome = check(call.with_tensors(x=x))
            assert ran_spans(outcome)
            launched.update((outcome.forward[0], outcome.backward[0]))
    assert launched == {k for k in extension.kernel_names() if "span" in k and f"<{name}" in k}


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=short_name)
@pytest.mark.parametrize("first", range(17, 529, 64))
def test_every_narrow_width_is_right(device, first, dtype):
    for width in range(first, first + 64):
        check(make_call("layer", (1, 3, width), dtype, device))


@every_dtype
@pytest.mark.parametrize("width", [23, 42, 65, 127, 401])
def test_no_layout_changes_a_bit(extension, device, width, dtype):
    plan_for(extension, multiprocessors=2)
    call = make_call("layer", (3, 2**11 // width + 2, width), dtype, device)
    call = call.with_tensors(weight=torch.ones_like(call.tensors["weight"]))
    call.x[0, 1] += 100  # Needs a second pass for its variance.
    grad = 64 + random_upstream(call)["out"]  # A sum's last bit then shows even in 16 bits.
    expected = check(call, {"out": grad})
    for x_layout, grad_layout in (
        ({"offset": 3}, {}),
        ({"offset": 15}, {"offset": 6}),
        ({"padding": 2}, {"offset": 1}),
        ({}, {"step": 2}),
        ({"step": 3}, {"padding": 7}),
    ):
        for in_place in (False, True):
            moved = call.with_tensors(x=laid_out(call.x, **x_layout))
            upstream = {"out": laid_out(grad, **grad_layout)}
            outcome = run(moved.with_options(in_place=in_place), upstream)
            assert ran_spans(outcome)
            assert_same_bits(outcome.results, expected.results)


@every_dtype
@pytest.mark.parametrize("width", [33, 99])
def test_a_row_has_the_same_bits_in_any_batch(device, width, dtype):
    call = make_call("layer", (1, 70, width), dtype, device)
    grad = random_upstream(call)["out"]
    whole = per_row(run(call, {"out": grad}))
    for rows in (slice(0, 1), slice(5, 6), slice(7, 42)):
        part = run(call.with_tensors(x=call.x[:, rows]), {"out": grad[:, rows]})
        assert ran_spans(part)
        assert_same_bits(per_row(part), {name: t[:, rows] for name, t in whole.items()})


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize("gpu", LESSER_GPUS)
def test_less_shared_memory_changes_no_rows_bits(extension, device, gpu, padding):
    call = make_call("layer", (1, 450, 41), FP32, device)
    call, upstream = call.with_tensors(x=laid_out(call.x, padding=padding)), random_upstream(call)
    plan_for(extension, multiprocessors=1)
    expected = run(call, upstream)
    plan_for(extension, multiprocessors=1, **LESSER_GPUS[gpu])
    outcome = check(call, upstream)
    assert ran_spans(outcome)
    assert_same_bits(per_row(outcome), per_row(expected))
