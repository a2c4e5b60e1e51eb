"""Every kind of call gives up its output's memory, and makes the very same bits again."""

import pytest
import torch

import fusednorm
from tests.recompute.checks import assert_same_bits, forward_launches, memory_of
from tests.support.calls import (
    BF16,
    BRANCHES,
    CHANNEL,
    FP16,
    FP32,
    FUSIONS,
    make_call,
    make_group_call,
)
from tests.support.devices import OTHER_GPUS, plan_for


def is_dropped(function):
    """Whether a reader keeps no memory for `function()`. Either way, it must get its bits back."""
    with fusednorm.recompute():
        out = function()
        factor = torch.ones_like(out, requires_grad=True)
        product, expected, memory = out * factor, out.detach().clone(), memory_of(out)
    del out
    is_freed = memory.expired()
    assert_same_bits(torch.autograd.grad(product, factor, torch.ones_like(product)), expected)
    return is_freed


def is_call_dropped(call):
    call = call.requiring_grad()
    return is_dropped(lambda: call()["out"])


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("fusion", [name for name in FUSIONS | BRANCHES if name != "ada_token"])
def test_each_fusions_output_is_dropped(device, fusion, dtype):
    assert is_call_dropped(make_call(fusion, (2, 24, 64), dtype, device))


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("fusion", [name for name in FUSIONS | BRANCHES if name != "ada_token"])
def test_the_formulas_output_is_dropped_if_it_keeps_its_input(formula, fusion, dtype):
    call = make_call(fusion, (2, 24, 64), dtype, formula).mapped(torch.clone)
    assert is_call_dropped(call) == (fusion not in (*CHANNEL, "l2", "layer_pre_bias"))


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
@pytest.mark.parametrize("width", [64, 768, 1001, 1152, 5120, 16384])
def test_a_norm_after_an_add_is_repeated_from_the_sum(device, width, dtype, rounding):
    # A last bit of the statistics shows in few of a 16-bit row's elements, so many are needed.
    rows = 4096 if device == "cuda" else 8
    for fusion in ("add_layer", "add_rms", "dropout_layer_scale", "add_ada"):
        assert is_call_dropped(
            make_call(fusion, (1, rows, width), dtype, device, rounding=rounding)
        )


@pytest.mark.parametrize("gpu", OTHER_GPUS)
@pytest.mark.parametrize("width", [128, 2048, 40960])
def test_the_sum_serves_in_short_calls_and_on_other_gpus(extension, device, gpu, width):
    plan_for(extension, **OTHER_GPUS[gpu])
    dropped = is_call_dropped(make_call("add_rms", (1, 3, width), FP32, device))
    assert dropped or width == 40960  # There the add may not fit on chip where the norm alone does.


def test_the_repetition_reads_no_residual(kernels):
    call = make_call("dropout", (2, 12, 768), BF16, kernels).requiring_grad()
    with fusednorm.recompute():
        loss = call()["out"].sin().sum()
    with forward_launches() as launched:
        loss.backward()
    assert [kernel.adds for kernel in launched] == [False]


def test_an_add_on_another_kernel_than_its_sum_would_take_is_saved(kernels):
    call = make_call("add_layer", (2, 6, 768), BF16, kernels)
    misaligned = torch.randn(2, 6, 769, dtype=BF16, device=kernels)[..., 1:]
    assert not is_call_dropped(call.with_tensors(x=misaligned))
    wide = call.with_tensors(x=call.x.float()).with_options(residual_dtype=BF16, out_dtype=BF16)
    assert not is_call_dropped(wide)


def test_a_wide_stream_is_repeated_into_a_narrow_output(anywhere):
    call = make_call("add_rms", (2, 12, 1152), BF16, anywhere, out_dtype=BF16)
    assert is_call_dropped(call.mapped(torch.Tensor.float, ["residual", "weight"]))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_a_group_norm_is_dropped(device, dtype, last):
    operands = ("weight", "bias", "pre_bias", "scale", "shift")
    call = make_group_call((2, 32, 8, 8), 4, dtype, device, operands, last, activation="silu")
    assert is_call_dropped(call)


def test_the_formulas_group_norm_is_dropped(formula):
    call = make_group_call((2, 32, 8, 8), 4, BF16, formula, activation="silu")
    assert is_call_dropped(call)


def test_copies_of_strided_and_misaligned_parameters_keep_the_plan(kernels):
    call = make_call("ada_sample", (2, 64, 768), FP32, kernels, operands={"weight": "C"})
    scale, shift, _ = torch.randn(2, 3 * 768, device=kernels).chunk(3, -1)
    weight = torch.randn(769, device=kernels)[1:]
    assert is_call_dropped(call.with_tensors(scale=scale, shift=shift, weight=weight))


def test_a_gated_activation_is_dropped(anywhere):
    both = torch.randn(6, 2 * 768, device=anywhere, requires_grad=True)
    assert is_dropped(lambda: fusednorm.gated_activation(*both.chunk(2, -1)))


def test_queries_and_keys_are_dropped(device):
    q, k = (torch.randn(9, n, 64, dtype=BF16, device=device, requires_grad=True) for n in (4, 2))
    weight, (cos, sin) = torch.randn(64).to(q), torch.randn(2, 9, 1, 64).to(q)
    for index in (0, 1):
        assert is_dropped(lambda i=index: fusednorm.qk_norm_rope(q, k, weight, weight, cos, sin)[i])


def test_a_rotation_is_dropped_only_if_its_input_is_kept(kernels):
    x = torch.randn(9, 4, 64, device=kernels, requires_grad=True)
    cos, sin = torch.randn(2, 9, 1, 64, device=kernels)
    assert not is_dropped(lambda: fusednorm.rope(x, cos, sin))
    assert is_dropped(lambda: fusednorm.rope(x.exp(), cos, sin))
    assert is_dropped(lambda: fusednorm.rope(x, cos.requires_grad_(), sin))


def test_an_output_is_saved_if_repeating_it_would_keep_as_much(kernels):
    assert not is_call_dropped(make_call("ada_token", (2, 6, 64), FP32, kernels))
    x = torch.randn(12, 64, device=kernels)
    assert not is_dropped(lambda: fusednorm.rms_norm(x, 64))  # Nothing needs its gradient.


def test_the_functions_of_autograd_and_a_norm_of_two_dimensions_are_dropped(anywhere):
    x = torch.randn(12, 4, 16, device=anywhere, requires_grad=True)
    assert is_dropped(lambda: fusednorm.LayerNormFunction.apply(x, (16,), None, None, 1e-5))
    assert is_dropped(lambda: fusednorm.rms_norm(x, (4, 16)))


def test_replayed_calls_are_dropped_too(kernels):
    call = make_call("add_layer", (2, 12, 64), BF16, kernels).requiring_grad()
    call()
    assert len(fusednorm.add_layer_norm.memo) == 1
    assert is_dropped(lambda: call()["out"]) and is_dropped(lambda: call()["out"])
    assert len(fusednorm.add_layer_norm.memo) == 1
