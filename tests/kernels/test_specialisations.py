"""The planner picks some kernels by a call's size or alignment, which must change no row's bits."""

import functools

import pytest
import torch

from tests.support import fp8
from tests.support.calls import BF16, DTYPES, FP16, FP32, PLAIN, make_call, short_name
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.devices import has_clusters, plan_for
from tests.support.layouts import laid_out
from tests.support.pairs import in_pairs

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=short_name)


def cancelling(call):
    """The call and a gradient for it, where a sum's last bit shows even in a 16-bit result."""
    weight = torch.ones_like(call.tensors["weight"])
    return call.with_tensors(weight=weight), {"out": 64 + random_upstream(call)["out"]}


def per_row(outcome):
    return {name: outcome.results[name] for name in ("out", "d_x")}


def short_and_large(extension, work):
    """Runs the work as planned for a large GPU, on which its rows are few, and for a small one."""
    plan_for(extension, multiprocessors=132, resident_threads=2048)
    short = work()
    plan_for(extension, multiprocessors=1)
    large = work()
    assert short.forward[0].is_short and not large.forward[0].is_short
    return short, large


def many_rows(fusion, row_bytes, dtype, device):
    call = make_call(
        fusion, (1, 2**16 // row_bytes + 5, row_bytes // dtype.itemsize), dtype, device
    )
    call.x[0, 1] += 100  # This row needs a second pass for its variance.
    call.x[0, 2] = 0
    return call


@in_pairs(fusion=PLAIN, row_bytes=[64, 400, 1536, 4096, 6144, 7168, 8192, 16384], dtype=DTYPES)
def test_a_short_call_gives_the_bits_of_a_large_one(extension, device, fusion, row_bytes, dtype):
    call = many_rows(fusion, row_bytes, dtype, device)
    call.tensors["weight"][3] = -0.0
    upstream = random_upstream(call)
    for variation, gradient in (
        (call, upstream),
        (call.with_options(rounding="stepwise"), upstream),
        (call.with_tensors(weight=None, bias=None), upstream),
        cancelling(call),
    ):
        short, large = short_and_large(extension, functools.partial(run, variation, gradient))
        assert not large.backward[0].is_short
        assert (
            short.backward[0].is_short or row_bytes != 8192
        )  # Not every tile has a short backward.
        assert_same_bits(per_row(short), per_row(large))


@in_pairs(
    fusion=["add_rms", "add_layer", "layer_scale", "gate_after", "gate_first", "ada_sample"],
    row_bytes=[2048, 6144, 14336],
    dtype=[BF16, FP16],
    rounding=["once", "stepwise"],
)
def test_so_does_a_short_call_with_a_stage(extension, device, fusion, row_bytes, dtype, rounding):
    call = many_rows(fusion, row_bytes, dtype, device).with_options(rounding=rounding)
    short, large = short_and_large(extension, functools.partial(run, call, {}, wanted=()))
    assert_same_bits(short.results, large.results)


@in_pairs(fusion=["rms", "add_rms", "layer"], row_bytes=[2048, 14336], scaling=fp8.SCALINGS)
def test_so_does_a_short_call_with_fp8_output(extension, device, fusion, row_bytes, scaling):
    call, options = many_rows(fusion, row_bytes, BF16, device), fp8.options_for(scaling, device)
    short, large = short_and_large(extension, functools.partial(fp8.run, call, **options))
    assert_same_bits(short.results, large.results)


@pytest.mark.parametrize("width", [1280, 2048, 2560, 3584, 4104, 5120, 6144, 7168, 12288, 16384])
def test_fp8_rows_have_the_same_statistics_in_any_call(extension, device, width):
    """FP8 would hide their last bit, so the rows are nearly equal and the bias cancels them."""
    call = make_call("layer", (1, 2**16 // width + 12, width), FP16, device)
    call.x[0, :, 8:] = call.x[0, 0, 8:].clone()
    weight, normed = call.tensors["weight"], torch.layer_norm(call.x[0, 0].float(), [width])
    call = call.with_tensors(bias=(-normed * weight).to(weight.dtype))
    work = functools.partial(fp8.run, call, scale=torch.full([1], 2.0**-12, device=device))
    short, large = short_and_large(extension, work)
    assert_same_bits(short.results, large.results)
    misaligned = call.with_tensors(x=laid_out(call.x, offset=1))
    assert_same_bits(fp8.run(misaligned, **work.keywords).results, large.results)


@pytest.mark.parametrize("width", [13679, 18440, 61448])
@pytest.mark.parametrize("fusion", ["layer", "rms", "ada_sample"])
def test_wide_rows_have_one_output_in_any_layout(device, fusion, width):
    call = make_call(fusion, (1, 3, width), BF16, device)
    call.x[0, 1] += 100  # Needs a second pass for its variance.
    expected = check(call)
    moved = check(call.with_tensors(x=laid_out(call.x, offset=1)))
    assert_same_bits({"out": moved.results["out"]}, expected.results)


@every_dtype
@pytest.mark.parametrize("width", [1, 5, 19, 515, 761, 1001, 1521, 6147])
def test_no_misalignment_changes_a_bit_of_any_gradient(extension, device, width, dtype):
    """In place, the input gradient is as misaligned as the output's, and the offset follows."""
    plan_for(extension, multiprocessors=3)
    rows = min(2**14 // width + 11, 1100)
    call, upstream = cancelling(make_call("layer", (1, rows, width), dtype, device))
    expected = check(call, upstream)
    assert not (expected.backward[0].is_streaming and has_clusters(extension))
    for x_offset, grad_offset in ((3, 0), (0, 5), (1, 1), (6, 6), (7, 2)):
        moved = call.with_tensors(x=laid_out(call.x, offset=x_offset)).with_options(in_place=True)
        outcome = run(moved, {"out": laid_out(upstream["out"], offset=grad_offset)})
        assert_same_bits(outcome.results, expected.results)


@in_pairs(
    fusion=["add_layer", "fp32_residual", "gate_after", "gate_first"],
    width=[5, 37, 761, 1001],
    dtype=DTYPES,
)
def test_no_misalignment_changes_a_bit_in_a_stage(extension, device, fusion, width, dtype):
    """In place, the gate's or the fp32 residual's gradient is out of phase with the input's."""
    plan_for(extension, multiprocessors=2)
    rows = min(2**14 // width + 11, 600)
    call = make_call(fusion.replace("fp32_residual", "add_rms"), (1, rows, width), dtype, device)
    if fusion == "fp32_residual":
        call = call.mapped(lambda t: t.to(FP32), ["residual"])
    upstream = random_upstream(call)
    expected = check(call, upstream)
    for offset, others in ((0, 3), (5, 0), (1, 1)):
        moved = call.with_options(in_place=True)
        gradients = {"out": laid_out(upstream["out"], offset=offset)}
        if "gate" in call.tensors:
            gate = laid_out(call.tensors["gate"], offset=others)
            moved = moved.with_tensors(x=laid_out(call.x, offset=offset), gate=gate)
        else:
            gradients["summed"] = laid_out(upstream["summed"], offset=others)
        assert_same_bits(run(moved, gradients).results, expected.results)


@in_pairs(fusion=["layer", "add_layer", "gate_first"], width=[3, 19, 23, 127, 1001], dtype=DTYPES)
def test_an_odd_row_takes_nothing_from_its_neighbours(device, fusion, width, dtype):
    call = make_call(fusion, (1, 17, width), dtype, device)
    upstream = random_upstream(call)
    expected = run(call, upstream).results["d_x"][:, 1::2]
    for tensor in (*call.tensors.values(), *upstream.values()):
        if tensor.shape == call.x.shape:
            tensor[:, ::2] = torch.nan
    assert_same_bits({"d_x": run(call, upstream).results["d_x"][:, 1::2]}, {"d_x": expected})
