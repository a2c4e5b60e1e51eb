"""Norms with FP8 output."""

import pytest
import torch

import fusednorm
from tests.support import fp8
from tests.support.calls import BF16, DTYPES, FP16, FP32, make_call
from tests.support.compare import assert_same_bits
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run, recorded_launches
from tests.support.layouts import LAYOUTS
from tests.support.memory import pytorch_activity
from tests.support.pairs import in_pairs

every_scaling = pytest.mark.parametrize("scaling", fp8.SCALINGS)
every_format = pytest.mark.parametrize("out_dtype", fp8.DTYPES)


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family("layer", "add_rms", combined=True, scaling=fp8.SCALINGS)
def test_values_and_scales_match_the_formula(case, dtype, scaling):
    call = fp8.call_in_family(case, dtype, scaling)
    for out_dtype in fp8.DTYPES:
        fp8.check(call, out_dtype=out_dtype, **fp8.options_for(scaling, case.device))


@every_scaling
@in_every_family("add_layer", combined=True)
def test_every_run_gives_the_same_bits(case, extension, scaling):
    call, options = fp8.call_in_family(case, BF16, scaling), fp8.options_for(scaling, case.device)
    first = fp8.run(call, **options).results
    if case.device == "cpu":
        extension.reverse_threads(True)
    assert_same_bits(fp8.run(call, **options).results, first)


@in_pairs(
    rows=[1, 7, 64],
    width=[128, 256, 384, 640, 4096, 7168],
    dtype=[BF16, FP32],
    scaling=fp8.SCALINGS,
)
def test_few_tokens_of_common_widths_take_one_launch(device, rows, width, dtype, scaling):
    call = make_call("rms", (1, rows, width), dtype, device)
    options = fp8.options_for(scaling, device)
    fp8.check(call, **options)
    with kernels_must_run() as names, pytorch_activity(device) as activity:
        fp8.apply(call, **options)
    assert (len(names), activity.work) == (1, [])


@every_scaling
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize("fusion", fp8.FUSIONS)
def test_the_bits_are_those_of_quantising_the_unfused_norm(device, fusion, rounding, scaling):
    call = make_call(fusion, (2, 48, 1024), BF16, device, rounding=rounding, weight_offset=1.0)
    results = fp8.check(call, **fp8.options_for(scaling, device)).results
    groups = call()["out"].float().unflatten(-1, (-1, 128 if scaling == "group" else 1024))
    scales = results["scales"] if scaling == "static" else groups.abs().amax(-1) * (1 / 448)
    expected = (groups * (1 / scales[..., None])).clamp(-448, 448).to(fp8.E4M3).flatten(-2)
    assert (results["values"].float() == expected.float()).double().mean() >= 0.999
    assert (results["scales"] == scales).double().mean() >= 0.999


@every_scaling
@pytest.mark.parametrize("name", ["weight", "bias", "residual"])
def test_operands_may_be_fp32_beside_a_16_bit_input(device, name, scaling):
    call = make_call("add_layer", (2, 5, 384), BF16, device).mapped(torch.Tensor.float, [name])
    for rounding in ("once", "stepwise"):
        fp8.check(call.with_options(rounding=rounding), **fp8.options_for(scaling, device))


@every_scaling
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_may_be_strided(device, layout, scaling):
    call = make_call("add_layer", (3, 5, 256), FP16, device).mapped(LAYOUTS[layout])
    results = fp8.check(call, **fp8.options_for(scaling, device)).results
    assert all(tensor.is_contiguous() for tensor in results.values())


@every_scaling
def test_normalized_shape_may_have_several_dimensions(device, scaling):
    operands = {"weight": "LC", "bias": "LC"}
    call = make_call("add_layer", (3, 2, 256), BF16, device, operands=operands)
    fp8.check(call.with_options(normalized_shape=(2, 256)), **fp8.options_for(scaling, device))


@every_format
def test_a_static_scale_saturates_and_is_returned(device, out_dtype):
    call = make_call("rms", (1, 4, 64), FP16, device).mapped(lambda t: 1e3 * t.sign(), ["weight"])
    scale, limit = torch.full((1,), 1e-5, device=device), torch.finfo(out_dtype).max
    results = fp8.check(call, scale=scale, out_dtype=out_dtype).results
    assert results["scales"] is scale
    assert results["values"].float().aminmax() == (-limit, limit)
    call.tensors["weight"][0] = torch.inf
    values = fp8.run(call, scale=scale, out_dtype=out_dtype).results["values"]
    assert (values.float()[..., 0].abs() == limit).all()


@every_format
@pytest.mark.parametrize("scaling", ["row", "group"])
def test_a_row_of_zeros_gives_zeros_and_a_usable_scale(device, scaling, out_dtype):
    call = make_call("rms", (1, 3, 256), BF16, device)
    call.x[0, 1] = 0
    results = fp8.check(call, out_dtype=out_dtype, **fp8.options_for(scaling, device)).results
    assert (results["values"].float()[0, 1] == 0).all()
    assert (results["scales"] > 0).all()
    assert results["scales"].reciprocal().isfinite().all()


@pytest.mark.parametrize("size", [1e-37, 1e-20, 1e30])
@pytest.mark.parametrize("scaling", ["row", "group"])
def test_dynamic_scales_follow_outputs_of_any_size(device, scaling, size):
    call = make_call("rms", (1, 3, 256), FP32, device).mapped(lambda t: t * size, ["weight"])
    fp8.check(call, **fp8.options_for(scaling, device))


@every_scaling
@every_format
def test_a_nan_stays_a_nan_and_spoils_nothing_else(device, out_dtype, scaling):
    call = make_call("rms", (1, 3, 256), BF16, device)
    options = fp8.options_for(scaling, device) | {"out_dtype": out_dtype}
    call.tensors["weight"][7] = 0
    expected = fp8.recovered(fp8.check(call, **options).results)
    call.x[0, 1, 200] = call.tensors["weight"][7] = expected[0, 1] = expected[..., 7] = torch.nan
    results = fp8.run(call, **options).results
    assert torch.equal(results["values"].float().isnan(), expected.isnan())
    torch.testing.assert_close(fp8.recovered(results), expected, rtol=0, atol=0, equal_nan=True)


@every_scaling
@pytest.mark.parametrize("shape", [(2, 0, 128), (2, 3, 0)], ids=str)
def test_empty_inputs_give_empty_values(device, shape, scaling):
    call = make_call("add_rms", shape, BF16, device)
    results = fp8.apply(call, **fp8.options_for(scaling, device))
    assert results["values"].shape == results["summed"].shape == shape
    scales = {"row": (*shape[:2], 1), "group": (*shape[:2], shape[2] // 128), "static": ()}
    assert results["scales"].shape == scales[scaling]
    assert (results["scales"] > 0).all()


@pytest.mark.parametrize("spoil", ["values", "scales"])
def test_the_comparison_rejects_one_wrong_element(device, spoil):
    call = make_call("layer", (1, 3, 256), FP32, device)
    results = fp8.check(call).results
    if spoil == "values":
        results["values"].view(torch.uint8)[0, 1, 2] ^= 1
    else:
        results["scales"][0, 1] *= 1.0001
    with pytest.raises(AssertionError, match=f"{spoil} are wrong"):
        fp8.assert_matches_formula(call, results)


@pytest.mark.parametrize("name", ["x", "weight", "bias", "residual", "scale"])
def test_an_argument_that_needs_a_gradient_is_refused(device, name):
    call = make_call("add_layer", (1, 3, 64), BF16, device).requiring_grad([name])
    scale = torch.tensor(0.01, device=device, requires_grad=name == "scale")
    message = f"layer_norm_fp8: {'input' if name == 'x' else name} needs a gradient.*no_grad"
    with recorded_launches() as launches, pytest.raises(RuntimeError, match=message):
        fp8.apply(call, scale=scale)
    assert not launches
    for mode in (torch.no_grad, torch.inference_mode):
        with mode(), kernels_must_run():
            results = fp8.apply(call, scale=scale)
        fp8.assert_matches_formula(call, results, scale)


def test_bad_options_are_named_before_any_launch(device):
    call = make_call("rms", (1, 3, 192), BF16, device)
    one = torch.ones(1, device=device)
    for options, message in (
        ({"out_dtype": BF16}, "out_dtype must be float8_e4m3fn or float8_e5m2"),
        ({"scale": 0.5}, "scale must be a tensor"),
        ({"scale": one.to(BF16)}, "scale has dtype torch.bfloat16"),
        ({"scale": one.expand(3)}, r"scale has .* shape \[3\]"),
        ({"scale": one.to("meta")}, "scale is on device meta"),
        ({"scale": one, "group_size": 128}, "static scale .* group_size"),
        ({"group_size": 64}, "group_size must be 128 or None, not 64"),
        ({"group_size": 128}, "192, is not a multiple of group_size=128"),
        ({"residual": one.expand(5)}, r"residual has shape \[5\]"),
        ({"residual_dtype": FP32}, "residual_dtype .* no residual"),
        ({"weight": one}, r"weight has shape \[1\]"),
        ({"rounding": "twice"}, "rounding must be"),
    ):
        with recorded_launches() as launches, pytest.raises(RuntimeError, match=message):
            fp8.apply(call, **options)
        assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["row", "static"])
def test_the_results_feed_scaled_mm_as_they_are(device, scaling):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 matrix product")
    call = make_call("rms", (1, 64, 4096), BF16, device).mapped(lambda t: t[0], ["x"])
    call.x[5] = 0
    results = fp8.check(call, **fp8.options_for(scaling, device)).results
    matrix = torch.randn(256, 4096, device=device).to(fp8.E4M3).t()
    matrix_scales = 0.5 + torch.rand((1, 256) if scaling == "row" else (), device=device)
    product = torch._scaled_mm(
        results["values"], matrix, results["scales"], matrix_scales, out_dtype=BF16
    )
    expected = fp8.recovered(results) @ (matrix.double() * matrix_scales)
    # A bf16 result, from tensor cores that accumulate FP8 in fewer bits than fp32 has.
    assert (product - expected).norm() <= torch.finfo(BF16).eps * expected.norm()
    assert (product[5] == 0).all()


@in_every_family(
    "add_rms",
    combined=True,
    layout_and_padding=[("column_major", 1), ("column_major_aligned", 4)],
    scaling=["row", "group"],
)
def test_a_scale_layout_changes_only_the_strides(case, layout_and_padding, scaling):
    layout, padded = layout_and_padding
    call, options = fp8.call_in_family(case, BF16, scaling), fp8.options_for(scaling, case.device)
    results = fp8.run(call, scale_layout=layout, **options).results
    assert_same_bits(results, fp8.run(call, **options).results)
    rows = call.x[..., 0].numel()
    assert results["scales"].stride() == (call.x.shape[1], 1, rows + -rows % padded)


@every_format
@pytest.mark.parametrize("scaling", ["row", "group"])
def test_scales_may_be_rounded_up_to_powers_of_two(device, scaling, out_dtype):
    call = make_call("rms", (2, 9, 384), BF16, device)
    call.x[0, 0] = 0
    options = fp8.options_for(scaling, device) | {"out_dtype": out_dtype}
    results = fp8.run(call, power_of_two=True, **options).results
    exact = fp8.check(call, **options).results["scales"].double()
    assert (results["scales"].frexp().mantissa == 0.5).all()
    assert ((results["scales"] >= exact) & (results["scales"] < 2 * exact)).all()
    groups = call()["out"].float().unflatten(-1, (exact.shape[-1], -1))
    expected = (groups / results["scales"][..., None]).to(out_dtype).flatten(-2)
    assert (results["values"].float() == expected.float()).double().mean() >= 0.999


def test_a_scale_that_is_a_power_of_two_stays(device):
    x, weight = torch.ones(1, 128, device=device), torch.full((128,), 448.0, device=device)
    assert fusednorm.rms_norm_fp8(x, 128, weight, 0.0, power_of_two=True)[1].item() == 1


@pytest.mark.gpu
@pytest.mark.parametrize("power_of_two", [False, True])
@pytest.mark.parametrize("layout", ["column_major", "column_major_aligned"])
def test_group_scales_feed_torchs_matrix_product(device, layout, power_of_two):
    if torch.cuda.get_device_capability() != (9, 0) or torch.version.cuda < "12.9":
        pytest.skip("torch takes scales for groups of 128 only on sm_90, from CUDA 12.9 on")
    x = torch.randn(256, 1024, device=device) * torch.rand(1024, device=device).mul(4).exp()
    weight = torch.randn(512, 1024, device=device).to(fp8.E4M3)
    weight_scales = torch.rand(4, 8, device=device) + 0.5
    values, scales = fusednorm.rms_norm_fp8(
        x.to(BF16), 1024, group_size=128, scale_layout=layout, power_of_two=power_of_two
    )
    product = torch._scaled_mm(values, weight.t(), scales, weight_scales.t(), out_dtype=FP32)
    whole = weight.double() * weight_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    expected = fp8.recovered({"values": values, "scales": scales}) @ whole.t()
    assert (product - expected).norm() < 1e-3 * expected.norm()
