"""Every compiled kernel runs and is right."""

import itertools

import pytest

import fusednorm
from tests.support import fp8
from tests.support.calls import BF16, FP16, FP32, PLAIN, make_call, with_heads
from tests.support.compare import check, random_upstream, run
from tests.support.devices import KIB, OTHER_GPUS, has_clusters, plan_for
from tests.support.families import ROW_FAMILIES, Case, in_every_family
from tests.support.layouts import transposed

FORMATS = {"fp16": FP16, "bf16": BF16, "mixed": FP32}
STAGES = ("layer", "rms", "add_layer", "ada_sample", "add_ada", "gate_first", "rope", "layer_silu")
STAGES += ("rope_layer", "gate_layer", "dropout", "dropout_layer_scale")
# The planner is free to choose any tile, so the kernels are found by trying widths.
WIDTHS = (8, 16, 24, 32, 64, 96, 192, 384, 768, 1024, 1600, 2048, 3072, 4096, 8192, 16384, 32768)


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
    for width in WIDTHS:
        for fusion in STAGES:
            yield fusion, (1, 2, width)
            yield fusion, (1, 2, width - 1)
    plan_for(extension, **OTHER_GPUS["H200"])
    yield "rms", (1, 2, 1024)
    # Too many rows for the small kernels, and then one row, which is never in phase.
    plan_for(extension, multiprocessors=1)
    for width, fusion in itertools.product(WIDTHS, PLAIN):
        yield fusion, (1, 2 + 2**15 // width, width)
    for width in WIDTHS:
        yield "layer", (1, 1, width - 1)


def test_every_kernel_is_of_a_known_format(extension):
    names = extension.kernel_names()
    assert len(names) == len(set(names))
    # test_transposed.py covers the transposing copies.
    others = [name.split("<")[0] for name in names if not any(f"<{f}" in name for f in FORMATS)]
    assert others == ["finalize"] + ["transpose"] * 3


@pytest.mark.parametrize("kernel_format", FORMATS)
def test_every_compiled_kernel_is_launched_and_checked(extension, device, kernel_format):
    unchecked = {name for name in extension.kernel_names() if f"<{kernel_format}" in name}
    # The FP8 kernels are covered below, and the group kernels in test_groups.py.
    unchecked = {name for name in unchecked if "quantise" not in name and "group" not in name}
    unchecked.add("finalize")

    def call_of(shape, fusion, change=lambda call: call):
        return change(make_call(fusion, shape, FORMATS[kernel_format], device))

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


@pytest.mark.parametrize("kernel_format", FORMATS)
def test_every_fp8_kernel_is_launched_and_checked(extension, device, kernel_format):
    launched = set()
    for fusion, family in itertools.product(("rms", "add_rms"), ROW_FAMILIES):
        case = Case(fusion, family, device)
        case.plan(extension)
        launched.update(fp8.check(case.call(FORMATS[kernel_format])).forward)
    plan_for(extension)
    for width in WIDTHS:  # Some of these are held in registers.
        call = make_call("rms", (1, 3, width), FORMATS[kernel_format], device)
        launched.update(fp8.check(call).forward)
    names = [name for name in extension.kernel_names() if "quantise" in name]
    rare = {"row_forward<mixed,add,quantise,unaligned,streaming>"}
    assert launched == rare | {name for name in names if f"<{kernel_format}" in name}


@in_every_family("layer", "add_ada", "gate_first", "rope", "channel_layer", combined=True)
def test_each_familys_problem_reaches_that_family(case, extension):
    if "cluster" in case.family and not has_clusters(extension):
        pytest.skip("this GPU or build has no thread-block clusters")
    call = case.call(BF16)
    outcome = run(call, random_upstream(call))
    for name in (outcome.forward[0], outcome.backward[0]):
        assert ("column" in name) == ("column" in case.family and "tall" not in case.family)
        assert ("streaming" in name) == ("streaming" in case.family)
        assert ("small" in name) == (case.family == "small" and case.fusion == "layer")
        assert "streaming" in name or ("unaligned" in name) == ("unaligned" in case.family)
    dim = call.options.get("dim", -1)
    plan = fusednorm.explain(call.x, call.x.shape[dim], dim=dim)
    assert ("cluster" in plan) == ("cluster" in case.family)
