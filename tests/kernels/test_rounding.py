"""Each rounding mode rounds where its eager expression does."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import oracle
from tests.support.calls import BF16, FP16, FP32, FUSIONS, make_call
from tests.support.compare import errors_beside_pytorch
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run


def share_equal_to(expected, call):
    with kernels_must_run():
        out = call()["out"]
    assert out.dtype == expected.dtype
    return (out == expected).double().mean().item()


def enough_to_count(case):
    """Enough elements that a few ties in one row are far below a thousandth of them."""
    batch, length, width = case.shape
    elements = 2**22 if case.device == "cuda" else 2**17
    return (batch, max(elements // (batch * width), length), width)


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@in_every_family()
def test_each_mode_matches_its_eager_expression(case, rounding):
    call = case.call(BF16, enough_to_count(case), rounding=rounding)
    assert share_equal_to(oracle.eager(call)["out"], call) >= 0.999


@pytest.mark.parametrize(("dtype", "others"), [(FP16, FP16), (BF16, FP32), (BF16, FP16)])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_stepwise_follows_type_promotion(device, fusion, dtype, others):
    call = make_call(fusion, (2, 96, 1024), others, device, rounding="stepwise")
    if oracle.activates(call):  # No two implementations of exp agree in all of fp32's bits.
        call = call.with_options(activation="leaky_relu")
    call = call.mapped(lambda x: x.to(dtype), ["x"])
    assert share_equal_to(oracle.eager(call)["out"], call) >= 0.999


@pytest.mark.parametrize("fusion", FUSIONS)
def test_the_modes_are_told_apart(device, fusion):
    call = make_call(fusion, (2, 6, 1024), BF16, device, rounding="once")
    assert share_equal_to(oracle.eager(call.with_options(rounding="stepwise"))["out"], call) < 0.9


def test_stepwise_is_llamas_norm(device):
    call = make_call("rms", (1, 1024 if device == "cuda" else 64, 4096), BF16, device, eps=1e-6)
    x = call.x.float()
    normalised = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    expected = call.tensors["weight"] * normalised.to(BF16)
    assert share_equal_to(expected, call.with_options(rounding="stepwise")) >= 0.999


def test_adaln_by_default_is_the_eager_bf16_chain(device):
    operands = {"weight": None, "bias": None}
    call = make_call("ada_frame", (2, 60, 1536), BF16, device, operands=operands, frame_seqlen=20)
    x, scale, shift = call.tensors.values()
    frames = F.layer_norm(x, (1536,), eps=1e-6).unflatten(1, (3, 20))
    assert share_equal_to((frames * (1 + scale) + shift).flatten(1, 2), call) >= 0.999


def test_adaln_rounded_once_with_fp32_modulation_is_wans(device):
    call = make_call("ada_token", (2, 60, 1536), FP32, device, norm="layer", rounding="once")
    call = call.with_tensors(x=call.x.to(BF16), weight=None)
    x, scale, shift = call.tensors.values()
    expected = (F.layer_norm(x.float(), (1536,), eps=1e-6) * (1 + scale) + shift).to(BF16)
    assert share_equal_to(expected, call) >= 0.999


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_the_largest_error_is_within_twice_pytorchs_and_a_rounding(device, fusion, dtype):
    call = make_call(fusion, (2, 768 if device == "cuda" else 24, 1024), dtype, device)
    for name, (ours, theirs, rounding) in errors_beside_pytorch(call).items():
        assert ours <= 2 * theirs + rounding, name
