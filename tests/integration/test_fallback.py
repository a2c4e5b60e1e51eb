"""CPU, meta and float64 tensors use plain PyTorch, with the same options and rounding points."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fusednorm
from tests.integration.calls import as_function, differentiate, every_fusion, small_call, tensors_of
from tests.patch.norms import T5
from tests.support import compare, oracle
from tests.support.calls import BF16, DTYPES, FP32
from tests.support.launches import recorded_launches

pytestmark = pytest.mark.filterwarnings("error")


@every_fusion
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_outputs_and_gradients_match_the_formula(without_kernels, fusion, dtype):
    call = small_call(fusion, "cpu", dtype, rounding="once")
    if "residual" in call.tensors:
        call = call.with_options(residual_dtype=FP32)
    upstream = compare.random_upstream(call)
    compare.assert_matches_formula(call, upstream, differentiate(as_function(call), call, upstream))


@every_fusion
@pytest.mark.parametrize("others", [BF16, FP32], ids=str)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_rounds_as_the_eager_expression(without_kernels, fusion, others, rounding):
    call = small_call(fusion, "cpu", others, (2, 96, 128), rounding=rounding)
    call = call.with_tensors(x=call.x.to(BF16))
    if not (oracle.is_modulated(call) or oracle.is_l2(call)):
        call = call.with_options(weight_offset=0.5)
    results, expected = call(), oracle.eager(call)
    for name, got in results.items():
        assert got.dtype == expected[name].dtype
        assert (got == expected[name]).float().mean() >= 0.999


@every_fusion
def test_float64_is_computed_in_float64_and_silently(device, fusion):
    call = small_call(fusion, device, torch.float64, eps=1e-6)
    with recorded_launches() as launches:
        results = call()
    assert not launches
    torch.testing.assert_close(results, oracle.formula(call, {}), rtol=1e-12, atol=1e-12)


@every_fusion
def test_meta_tensors_give_shapes_and_dtypes(device, fusion):
    call = small_call(fusion, device, BF16)
    on_meta = as_function(call)(*(tensor.to("meta") for tensor in tensors_of(call)))
    for got, real in zip(on_meta, call().values(), strict=True):
        assert got.is_meta
        assert (got.shape, got.dtype, got.stride()) == (real.shape, real.dtype, real.stride())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_plain_calls_give_torchs_own_bits(without_kernels, dtype):
    x, weight, bias = (torch.randn(shape).to(dtype) for shape in [(5, 96), 96, 96])
    ours = fusednorm.layer_norm(x, (96,), weight, bias)
    assert torch.equal(ours, F.layer_norm(x, (96,), weight, bias))
    assert torch.equal(fusednorm.rms_norm(x, (96,), weight), F.rms_norm(x, (96,), weight))


def test_parameter_gradients_are_summed_in_float32(without_kernels):
    call = small_call("layer", "cpu", BF16, (1, 8192, 32))
    upstream = compare.random_upstream(call)
    compare.assert_matches_formula(call, upstream, differentiate(as_function(call), call, upstream))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_channel_norm_keeps_the_memory_format(without_kernels, memory_format):
    x = torch.randn(2, 8, 3, 5).contiguous(memory_format=memory_format)
    assert fusednorm.layer_norm(x, 8, torch.randn(8), torch.randn(8), dim=1).stride() == x.stride()


def test_t5_rounds_to_the_weights_dtype(without_kernels):
    x, weight = torch.randn(9, 64), torch.randn(64).to(BF16)
    module = T5((64,)).to(BF16)
    module.weight.data = weight
    assert fusednorm.patch(module).patched
    assert torch.equal(module(x), weight * F.rms_norm(x, (64,), eps=1e-6).to(BF16))


def test_explain_says_why_pytorch_would_run(without_kernels):
    assert fusednorm.explain(torch.ones(2, 8), 8).startswith("PyTorch: ")
    assert "float64" in fusednorm.explain(torch.ones(2, 8, dtype=torch.float64), 8)


def test_importing_and_calling_load_no_compiler():
    program = (
        "import sys, torch, fusednorm; fusednorm.LayerNorm(4)(torch.ones(2, 4)); "
        "print([m for m in ('torch._dynamo', 'torch._inductor', 'torch.distributed.tensor', "
        "'torch.utils.cpp_extension') if m in sys.modules], torch.cuda.is_initialized())"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.strip() == "[] False"
