"""adaLN modulation."""

import itertools

import pytest
import torch

import fusednorm
from tests.support.calls import BF16, FP16, FP32, make_call
from tests.support.compare import assert_same_bits, check
from tests.support.devices import plan_for
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run
from tests.support.pairs import in_pairs

SPELLINGS = ("BC", "B1C", "BLC", "BF1C", "1C", "11C", "1LC", "1F1C")


@pytest.mark.parametrize("spelling", SPELLINGS)
@in_every_family("add_ada")
def test_every_shape_of_modulation(case, spelling):
    modulation = dict.fromkeys(("scale", "shift", "branch_scale"), spelling)
    check(case.call(FP32, operands=modulation | {"weight": "C", "bias": "C"}))


@pytest.mark.parametrize("norm", ["layer", "rms"])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_shift_weight_and_bias_are_each_optional(device, spelling, norm):
    for shift, weight, bias in itertools.product((spelling, None), ("C", None), ("C", None)):
        operands = {"scale": spelling, "shift": shift, "weight": weight, "bias": bias}
        check(make_call("ada_sample", (2, 6, 136), BF16, device, operands=operands, norm=norm))


@pytest.mark.parametrize(
    "names", list(itertools.permutations(("BC", "BF1C", "BLC", "11C"), 2)), ids="-".join
)
def test_modulation_operands_may_differ_in_shape(device, names):
    first, second = names
    for other in ("shift", "branch_scale"):
        operands = dict.fromkeys(("scale", "shift", "branch_scale"), first) | {other: second}
        check(make_call("add_ada", (2, 6, 136), FP32, device, operands=operands))


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@in_every_family("ada_frame", "ada_token")
def test_scale_may_be_used_as_it_is(case, rounding):
    check(case.call(FP16, add_one_to_scale=False, rounding=rounding))


@pytest.mark.parametrize("width", [64, 1152, 75])
@pytest.mark.parametrize(
    ("batch", "frames", "frame_seqlen"),
    [(1, 1, 1), (1, 1, 301), (1, 21, 13), (5, 7, 1), (67, 1, 2), (2, 3, 50)],
)
def test_frames_may_be_shorter_or_longer_than_a_tile(extension, batch, frames, frame_seqlen, width):
    plan_for(extension)
    shape = (batch, frames * frame_seqlen, width)
    check(make_call("ada_frame", shape, BF16, extension.device_type, frame_seqlen=frame_seqlen))


@in_pairs(
    fusion=["ada_sample", "add_ada"],
    sample=[(16, 256), (4, 1024), (3, 36), (77, 64), (5, 2056)],
    dtype=[BF16, FP32],
)
def test_many_short_samples_need_no_second_launch(extension, device, fusion, sample, dtype):
    length, width = sample
    plan_for(extension, multiprocessors=2)
    call = make_call(fusion, (64, length, width), dtype, device)
    backward = check(call).backward
    assert len(backward) == 1 + backward[0].is_unaligned


@pytest.mark.parametrize("spelling", ["BF1C", "B1C", "1F1C", "C"])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_short_frames_beside_a_branch_scale_of_another_shape_or_dtype(
    extension, device, spelling, dtype
):
    plan_for(extension, multiprocessors=1)
    operands = {"scale": "BF1C", "shift": "BF1C", "branch_scale": spelling}
    call = make_call("add_ada", (8, 12, 72), BF16, device, operands=operands)
    for name in operands:
        check(call.mapped(lambda t: t.to(dtype), [name]))
        check(call, wanted=[name])


@pytest.mark.parametrize("table", [(2, 6), (2, 3, 6), (2, 12, 6)], ids=["sample", "frame", "token"])
@pytest.mark.parametrize(("dtype", "rounding"), [(BF16, "stepwise"), (FP32, "once")])
def test_modulation_may_be_chunks_of_one_projection(device, table, dtype, rounding):
    call = make_call("add_ada", (2, 12, 192), BF16, device, rounding=rounding)
    shift, scale, gate, *_ = torch.randn(*table, 192, dtype=dtype, device=device).chunk(6, dim=-2)
    call = call.with_tensors(scale=scale, shift=shift, branch_scale=gate)
    if table == (2, 3, 6):
        call = call.with_options(frame_seqlen=4)
    if table == (2, 12, 6):
        call = call.mapped(lambda t: t.squeeze(2), ["scale", "shift", "branch_scale"])
    check(call)


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", ["ada_sample", "ada_frame", "add_ada"])
def test_long_sequences_on_the_whole_card(device, fusion):
    check(make_call(fusion, (2, 1560, 1536), BF16, device))


def test_the_module_runs_the_function(device):
    call = make_call("ada_frame", (2, 6, 128), BF16, device)
    norm = fusednorm.AdaLayerNorm(128, elementwise_affine=True, device=device, dtype=BF16)
    norm.load_state_dict({name: call.tensors[name] for name in ("weight", "bias")})
    with kernels_must_run(), torch.no_grad():
        out = norm(call.x, call.tensors["scale"], call.tensors["shift"], frame_seqlen=2)
    assert_same_bits({"out": out}, call())
