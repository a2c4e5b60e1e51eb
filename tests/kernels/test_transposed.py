"""Inputs and gradients that run across their rows' memory order."""

import pytest
import torch

from tests.support.calls import BF16, DTYPES, FP32, make_call, make_group_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.devices import OTHER_GPUS, plan_for
from tests.support.launches import Kernel, copies
from tests.support.layouts import transposed
from tests.support.pairs import in_pairs


def copied_in_pieces(call, upstream):
    """For each copy, whether it moves several elements at a time. All must be our own."""
    made = copies(call, upstream)
    assert all(isinstance(copy, Kernel) for copy in made), made
    return [kernel.copies_in_pieces for kernel in made]


@in_pairs(
    shape=[(1, 20, 64), (3, 196, 96), (5, 12, 520), (2, 36, 768)],
    fusion=["layer", "rms"],
    which=["x", "gradient", "both"],
    dtype=DTYPES,
)
def test_a_plain_norm_reads_them_in_place(extension, device, shape, fusion, which, dtype):
    plan_for(extension, multiprocessors=1)
    call = make_call(fusion, shape, dtype, device)
    upstream = random_upstream(call)
    expected = run(call, upstream).results
    if which != "gradient":
        call = call.mapped(lambda x: transposed(x, offset=4, padding=8), ["x"])
    if which != "x":
        upstream = {"out": transposed(upstream["out"])}
    results = check(call, upstream).results
    assert_same_bits({name: results[name] for name in ("out", "d_x")}, expected)
    assert copies(call, upstream) == []


@in_pairs(
    dtypes=[(BF16, BF16), (FP32, BF16), (BF16, FP32)],
    width=[8, 16, 384, 1280, 4096],
    gpu=OTHER_GPUS,
)
def test_any_width_and_mix_of_dtypes(extension, device, gpu, width, dtypes):
    dtype, out_dtype = dtypes
    plan_for(extension, multiprocessors=1, **OTHER_GPUS[gpu])
    call = make_call("layer", (3, 20, width), dtype, device, out_dtype=out_dtype)
    check(call.mapped(transposed, ["x"]), {"out": transposed(random_upstream(call)["out"])})


def test_one_row_of_a_block_may_need_another_pass(device):
    call = make_call("layer", (1, 24, 768), FP32, device)
    call.x[0, 5] += 1e4
    call.x[0, 18] *= 1e30
    assert check(call.mapped(transposed, ["x"])).forward[0].reads_transposed


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize(("offset", "padding"), [(0, 0), (4, 8), (1, 0), (0, 2)])
@pytest.mark.parametrize("shape", [(1, 64, 64), (3, 196, 96), (2, 49, 136), (2, 132, 17)], ids=str)
def test_our_own_kernel_copies_them_for_a_fusion(device, shape, offset, padding, dtype):
    layout = {"offset": offset, "padding": padding}
    call = make_call("layer_silu", shape, dtype, device)
    upstream = random_upstream(call)
    expected = check(call, upstream).results
    call = call.mapped(lambda x: transposed(x, **layout), ["x"])
    upstream = {"out": transposed(upstream["out"], **layout)}
    assert_same_bits(check(call, upstream).results, expected)
    in_pieces = offset % 4 == padding % 4 == shape[1] % 4 == shape[2] % 4 == 0
    assert copied_in_pieces(call, upstream) == [in_pieces and dtype != FP32] * 3


@pytest.mark.parametrize(("length", "offset"), [(49, 0), (50, 0), (48, 2)])
def test_a_plain_norm_copies_what_has_no_aligned_pieces(device, length, offset):
    call = make_call("layer", (2, length, 64), BF16, device)
    call = call.mapped(lambda x: transposed(x, offset=offset), ["x"])
    check(call)
    assert copied_in_pieces(call, random_upstream(call)) == [False] * 2


@pytest.mark.parametrize("last", [False, True])
def test_our_own_kernel_copies_an_images_gradient_to_its_format(device, last):
    call = make_group_call((2, 72, 9, 12), 3, BF16, device, last=last)
    other = torch.contiguous_format if last else torch.channels_last
    upstream = {"out": random_upstream(call)["out"].contiguous(memory_format=other)}
    check(call, upstream)
    assert copied_in_pieces(call, upstream) == [True]
