"""`residual_out=` of the FP8 functions, which has the rules that it has in `add_rms_norm`."""

import pytest
import torch

import fusednorm
from tests.support import fp8
from tests.support.calls import BF16, FP32, make_call
from tests.support.compare import assert_same_bits
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run, recorded_launches
from tests.support.layouts import LAYOUTS


@in_every_family("add_layer", "add_rms", scaling=fp8.SCALINGS)
def test_the_sum_may_replace_the_residual(case, scaling):
    call = fp8.call_in_family(case, BF16, scaling)
    options, residual = fp8.options_for(scaling, case.device), call.tensors["residual"]
    expected, x = fp8.apply(call, **options), call.x.clone()
    with kernels_must_run() as names:
        results = fp8.apply(call, **options, residual_out=residual)
    assert len(names) == 1 and results["summed"] is residual and residual._version > 0
    assert torch.equal(call.x, x)
    assert_same_bits(results, expected)


@pytest.mark.parametrize("layout", ["chunk", "misaligned"])
@pytest.mark.parametrize("shape", [(32,), (4, 32)])
def test_the_sum_may_go_to_any_tensor_of_its_shape_and_dtype(device, layout, shape):
    call = make_call("add_rms", (3, 4, 32), BF16, device, operands={"weight": None})
    call = call.with_options(normalized_shape=shape, residual_dtype=FP32)
    target = LAYOUTS[layout](torch.zeros_like(call.x, dtype=FP32))
    results = fp8.apply(call, residual_out=target)
    assert results["summed"] is target
    fp8.assert_matches_formula(call, results)


@pytest.mark.parametrize("place", ["empty", "fallback", "meta"])
def test_calls_without_a_launch_take_it_too(device, place):
    x = torch.randn(0 if place == "empty" else 3, 8, device="meta" if place == "meta" else device)
    x = x.double() if place == "fallback" else x
    residual = torch.ones_like(x)
    values, scales, summed = fusednorm.rms_norm_fp8(x, 8, residual=residual, residual_out=residual)
    assert (values.shape, scales.shape) == (x.shape, (len(x), 1)) and summed is residual
    assert x.is_meta or torch.equal(residual, x + 1)


FORBIDDEN = {
    "residual_out overlaps input": lambda m: {"residual_out": m[:8]},
    "residual_out overlaps residual": lambda m: {"residual_out": m[9:17]},
    "residual_out overlaps scale": lambda m: {"residual_out": m[16:24], "scale": m[17, :1]},
    "residual_out overlaps itself": lambda m: {"residual_out": m[16:17].expand(8, 8)},
    "residual_out has shape .* torch.float16": lambda m: {"residual_out": m[16:24].half()},
    "residual_out must be a tensor": lambda m: {"residual_out": []},
    "residual_out is given, but there is no": lambda m: {"residual_out": m[16:], "residual": None},
    "residual_out= records no gradient": lambda m: {
        "residual_out": m[16:].clone().requires_grad_()
    },
}


@pytest.mark.parametrize("message", FORBIDDEN)
def test_what_is_forbidden_is_refused_before_anything_is_written(device, message):
    memory = torch.randn(24, 8, device=device)
    before, options = memory.clone(), {"residual": memory[8:16]} | FORBIDDEN[message](memory)
    with recorded_launches() as names, pytest.raises(ValueError, match=f"rms_norm_fp8: {message}"):
        fusednorm.rms_norm_fp8(memory[:8], 8, **options)
    assert not names
    assert torch.equal(memory, before)


class Serve(torch.nn.Module):
    def forward(self, x, residual, scale):
        options = {"residual": residual, "residual_out": residual}
        static, _, _ = fusednorm.rms_norm_fp8(x, 128, scale=scale, **options)
        values, scales, _ = fusednorm.layer_norm_fp8(x, 128, scale_layout="column_major", **options)
        return static.float(), values.float(), scales


TOOLS = {
    "compile": lambda example: torch.compile(Serve(), fullgraph=True),
    "export": lambda example: torch.export.export(Serve(), example).module(),
    "trace": lambda example: torch.jit.trace(Serve(), example, check_trace=False),
    "vmap": lambda example: torch.vmap(Serve(), in_dims=(0, 0, None)),
}


@pytest.mark.parametrize("tool", TOOLS)
def test_tools_keep_the_write(device, tool):
    x, residual = (torch.randn(2, 3, 128, dtype=BF16, device=device) for _ in range(2))
    scale, expected_residual = torch.full((), 0.01, device=device), residual.clone()
    expected = Serve()(x, expected_residual, scale)
    torch.compiler.reset()
    function = TOOLS[tool]((x, residual.clone(), scale))
    with kernels_must_run():
        results = function(x, residual, scale)
    torch.testing.assert_close((*results, residual), (*expected, expected_residual), rtol=0, atol=0)
