"""Norms over a dimension other than the last."""

import pytest
import torch

import fusednorm
from tests.support.calls import BF16, CHANNEL, DTYPES, FP16, FP32, Call, make_call
from tests.support.compare import assert_same_bits, check, random_upstream
from tests.support.launches import kernels_must_run
from tests.support.layouts import laid_out
from tests.support.pairs import in_pairs


def call_on(x, dim=1, function="layer_norm"):
    weight, bias = torch.randn(2, x.shape[dim], dtype=x.dtype, device=x.device)
    return Call(function, {"x": x, "weight": weight, "bias": bias}, {"dim": dim})


@in_pairs(
    fusion=CHANNEL, channels=[1, 2, 3, 31, 96, 192, 384, 513, 768, 1024, 1536, 5000], dtype=DTYPES
)
def test_any_number_of_channels(device, fusion, channels, dtype):
    check(make_call(fusion, (2, 24 if device == "cpu" else 1000, channels), dtype, device))


@pytest.mark.parametrize("inner", [1, 2, 7, 8, 9, 31, 32, 33, 49, 64, 196, 255, 256, 257, 1032])
def test_any_number_of_positions(device, inner):
    check(make_call("channel_layer", (3, inner, 24), FP32, device))
    check(make_call("channel_rms", (3, inner, 24), FP16, device))


@pytest.mark.parametrize("dim", range(-4, 4))
@pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])
def test_any_dimension(device, function, dim):
    check(call_on(torch.randn(5, 12, 7, 8, device=device), dim, function))


@pytest.mark.parametrize(
    ("shape", "memory_format"),
    [
        ((2, 96, 7, 7), torch.contiguous_format),
        ((2, 96, 7, 7), torch.channels_last),
        ((2, 96, 1, 1), torch.channels_last),
        ((2, 96, 3, 4, 6), torch.contiguous_format),
        ((2, 96, 3, 4, 6), torch.channels_last_3d),
    ],
    ids=str,
)
def test_the_output_keeps_the_memory_format(device, shape, memory_format):
    x = torch.randn(shape, dtype=BF16, device=device).contiguous(memory_format=memory_format)
    results = check(call_on(x)).results
    assert results["out"].is_contiguous(memory_format=memory_format)
    assert results["d_x"].is_contiguous(memory_format=memory_format)


@pytest.mark.parametrize("x_order", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 3, 2)], ids=str)
@pytest.mark.parametrize("grad_order", [(0, 1, 2, 3), (0, 2, 3, 1), (3, 2, 1, 0)], ids=str)
def test_the_gradient_may_have_another_memory_format(device, x_order, grad_order):
    call = call_on(laid_out(torch.randn(3, 40, 4, 8, dtype=FP16, device=device), order=x_order))
    check(call, {"out": laid_out(random_upstream(call)["out"], order=grad_order)})


def test_crops_and_slices_of_a_video(device):
    video = torch.randn(2, 48, 5, 10, 16, device=device)
    for view in (video[:, :, 1:], video[:, 8:40], video[..., 1:-1, 2:-2], video[:, ::2, ::2, ::3]):
        check(call_on(view))


def test_modules_take_dim(device):
    call = make_call("channel_layer", (2, 49, 96), BF16, device)
    norm = fusednorm.LayerNorm(96, dim=1, device=device, dtype=BF16)
    norm.load_state_dict({name: call.tensors[name] for name in ("weight", "bias")})
    with kernels_must_run(), torch.no_grad():
        out = norm(call.x)
    assert_same_bits({"out": out}, call())
