"""Every compiled kernel runs and is right."""

import itertools

import pytest

import fusednorm
from tests.support import fp8
from tests.support.calls import BF16, DTYPES, PLAIN, make_call, with_heads
from tests.support.compare import check, random_upstream, run
from tests.support.devices import KIB, OTHER_GPUS, has_clusters, plan_for
from tests.support.families import ROW_FAMILIES, Case, in_every_family
from tests.support.launches import Kernel, compiled_kernels
from tests.support.layouts import transposed

STAGES = ("layer", "rms", "add_layer", "ada_sample", "add_ada", "gate_first", "rope", "layer_silu")
STAGES += ("rope_layer", "gate_layer", "dropout", "dropout_layer_scale")
# The planner is free to choose any tile, so the kernels are found by trying widths.
WIDTHS = (8, 16, 24, 32, 64, 96, 192, 384, 768, 1024, 1600, 2048, 3072, 4096, 8192, 16384, 32768)


def stepwise(call):
    return call.with_options(rounding="stepwise")


def candidates(extension):
    """Yields (fusion, shape) and any change to the call, having set the plan that goes with it."""
    plan_for(extension, shared_bytes=5 * KIB, clusters=False)
    yield "layer", (2, 2, 8203)
    yield "rope", (2, 2, 8203)
    yield "layer_silu", (2, 2, 8203)
    plan_for(extension, clusters=False)
    yield "layer", (1, 2, 18440)
    plan_for(extension)
    yield "channel_layer", (2, 72, 24)
    yield "channel_silu", (2, 72, 24)
    yield "channel_l2", (2, 72, 24)
    yield "channel_layer", (3, 49, 24)
    yield "channel_silu", (3, 49, 24)
    for width in (64, 96, 192, 384):
        yield "layer", (1, 8, width), lambda call: call.mapped(transposed, ["x"])
        yield "rope", (1, 2, width), lambda call: with_heads(call, 2, across=True)
    plan_for(extension, multiprocessors=132)
    for width, fusion in itertools.product((64, 256, 1024, 8192), (*STAGES, "add_rms")):
        yield fusion, (1, 2, width)
        yield fusion, (1, 2, width), stepwise
    plan_for(extension)
    for width in WIDTHS:
        for fusion in STAGES:
            yield fusion, (1, 2, width)
            yield fusion, (1, 2, width - 1)
    plan_for(extension, **OTHER_GPUS["H200"])
    yield "rms", (1, 2, 1024)
    # These have too many rows for the short kernels.
    plan_for(extension, multiprocessors=1)
    for width, fusion in itertools.product(WIDTHS, PLAIN):
        yield fusion, (1, 2 + 2**15 // width, width)
    for fusion, width in itertools.product(STAGES, (512, 3072, 8192)):
        yield fusion, (1, 2 + 2**15 // width, width)
    yield "rope", (1, 66, 512), stepwise
    yield "rope", (1, 66, 512), lambda call: call.with_options(weight_offset=1.0)
    for width in WIDTHS:  # A lone odd row may take another kernel than several do.
        yield "layer", (1, 1, width - 1)


def test_every_kernel_is_of_a_known_format(extension):
    compiled = compiled_kernels(extension)
    assert len(compiled) == len(set(compiled))
    # test_transposed.py covers the transposing copies, and test_elementwise.py the wide sum.
    assert all(k.format or k.is_finalizer or k.is_copy or k.sums_widely for k in compiled)


def test_each_question_about_a_kernel_tells_some_kernels_from_others(extension):
    questions = [name for name, value in vars(Kernel).items() if isinstance(value, property)]
    compiled = compiled_kernels(extension)
    assert questions
    for question in questions:
        assert {getattr(kernel, question) for kernel in compiled} == {False, True}, question
    assert {kernel.format for kernel in compiled} == {None, *DTYPES}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_compiled_kernel_is_launched_and_checked(extension, device, dtype):
    unchecked = {k for k in compiled_kernels(extension) if k.format == dtype or k.is_finalizer}
    # The FP8 kernels are covered below, and the others in files of their own.
    unchecked = {
        k for k in unchecked if not (k.quantises or k.is_group or k.has_no_norm or k.is_epilogue)
    }

    def call_of(shape, fusion, change=lambda call: call):
        return change(make_call(fusion, shape, dtype, device))

    for fusion, (batch, length, width), *change in candidates(extension):
        trial = call_of((batch, length, width), fusion, *change)
        outcome = run(trial, random_upstream(trial))
        if unchecked.intersection(outcome.forward + outcome.backward):
            # As it is, and with enough rows to fill several tiles.
            for rows in (batch, batch + 2 + 2**13 // (length * width)):
                outcome = check(call_of((rows, length, width), fusion, *change))
                unchecked.difference_update(outcome.forward + outcome.backward)
        if not unchecked:
            break
    assert not unchecked, "no call reaches these kernels"


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_fp8_kernel_is_launched_and_checked(extension, device, dtype):
    launched = set()
    for fusion, family in itertools.product(("rms", "add_rms"), ROW_FAMILIES):
        case = Case(fusion, family, device)
        case.plan(extension)
        launched.update(fp8.check(case.call(dtype)).forward)
    plan_for(extension, multiprocessors=2)
    static = fp8.options_for("static", device)
    for fusion, width in itertools.product(("rms", "add_rms"), (512, 1024, 3072, 8192)):
        for rows, options in ((1, {}), (1, static), (2**16 // width, {})):
            call = make_call(fusion, (1, rows, width), dtype, device)
            launched.update(fp8.check(call, **options).forward)
    quantising = {kernel for kernel in compiled_kernels(extension) if kernel.quantises}
    # The one that streams exists only in the mixed format.
    assert launched == {k for k in quantising if k.format == dtype or k.is_streaming}


@in_every_family("layer", "add_ada", "gate_first", "rope", "channel_layer", combined=True)
def test_each_familys_problem_reaches_that_family(case, extension):
    if "cluster" in case.family and not has_clusters(extension):
        pytest.skip("this GPU or build has no thread-block clusters")
    call = case.call(BF16)
    outcome = run(call, random_upstream(call))
    for kernel in (outcome.forward[0], outcome.backward[0]):
        assert kernel.is_column == ("column" in case.family and "tall" not in case.family)
        # The mixed format's vectors need more shared memory than that family's GPU has.
        may_overflow = case.family == "unaligned_cluster" and kernel.format != BF16
        assert kernel.is_streaming == ("streaming" in case.family) or may_overflow
        assert kernel.is_streaming or kernel.is_unaligned == ("unaligned" in case.family)
    if case.fusion == "layer":
        assert (
            outcome.forward[0].is_short == outcome.backward[0].is_short == ("short" in case.family)
        )
    dim = call.options.get("dim", -1)
    plan = fusednorm.explain(call.x, call.x.shape[dim], dim=dim)
    assert ("cluster" in plan) == ("cluster" in case.family)
