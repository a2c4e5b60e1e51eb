"""layer_norm and rms_norm over widths, dtypes and options."""

import itertools
import re

import pytest
import torch

import fusednorm
from fusednorm._build import toolchain
from tests.support.calls import BF16, DTYPES, FP16, FP32, PLAIN, Call, make_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run

PROMISED_WIDTHS = (
    64, 128, 192, 256, 320, 384, 512, 640, 768, 1024, 1152, 1280, 1536, 1792, 2048, 2240, 2560,
    3072, 3584, 4096, 5120, 6144, 7168, 8192, 12288, 16384,
)  # fmt: skip
AWKWARD_WIDTHS = sorted(
    {*range(1, 20), 24, 72, 100, 200, 769, 1000, 1600, 2520, 4104, 10000, 14336, 24576, 50257}
    | {2**power + step for power in range(5, 18) for step in (-8, -1, 0, 1, 8)}
)


def shape_for(width, device):
    """On a GPU, enough rows to go round the real card's persistent loop several times."""
    elements = 2**22 if device == "cuda" else 2**15
    return (1, min(elements // width, elements // 64) + 3, width)


def test_the_readme_example_normalises_to_the_known_values(device):
    x = torch.tensor([[1.0, 2, 3], [4, 5, 6], [9, 8, 7]], device=device)
    with kernels_must_run():
        out = fusednorm.layer_norm(x, (3,))
    expected = torch.tensor([[-1.2247, 0, 1.2247], [-1.2247, 0, 1.2247], [1.2247, 0, -1.2247]])
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=5e-5)


def test_the_promised_widths_are_tuned():
    assert set(PROMISED_WIDTHS) <= set(fusednorm.TUNED_HIDDEN_SIZES)
    table = (toolchain.CSRC / "families/row/row_tuning.cpp").read_text()
    widths = re.findall(r"^    \{(\d+), +\{", table, re.MULTILINE)
    assert list(fusednorm.TUNED_HIDDEN_SIZES) == [int(width) for width in widths]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", fusednorm.TUNED_HIDDEN_SIZES)
@pytest.mark.parametrize("fusion", PLAIN)
def test_tuned_widths_match_the_formula(device, fusion, width, dtype):
    check(make_call(fusion, shape_for(width, device), dtype, device))


@pytest.mark.parametrize("width", AWKWARD_WIDTHS)
def test_awkward_widths_match_the_formula(device, width):
    shape = (1, 2 + min(35, 2**14 // width), width)
    for fusion, dtype in (("layer", FP32), ("layer", FP16), ("rms", BF16)):
        check(make_call(fusion, shape, dtype, device))


@pytest.mark.parametrize(
    ("fusion", "width", "dtype"),
    [("layer", 2**20 + 1, FP32), ("rms", 2**20 + 8, BF16), ("layer", 2**18, FP16)],
)
def test_very_wide_rows_match_the_formula(device, fusion, width, dtype):
    check(make_call(fusion, (1, 2, width), dtype, device))


@pytest.mark.parametrize("bias_dtype", DTYPES)
@pytest.mark.parametrize("weight_dtype", DTYPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize("fusion", PLAIN)
def test_parameters_may_have_any_dtypes(device, fusion, rounding, dtype, weight_dtype, bias_dtype):
    call = make_call(fusion, (2, 5, 264), FP32, device, operands={"bias": "C"}, rounding=rounding)
    dtypes = {"x": dtype, "weight": weight_dtype, "bias": bias_dtype}
    check(call.with_tensors(**{name: call.tensors[name].to(to) for name, to in dtypes.items()}))


@in_every_family(
    "layer",
    "rms",
    "add_rms",
    "gate_after",
    "channel_rms",
    rounding=["once", "stepwise"],
    weight_offset=[1.0, -0.3],
)
def test_weight_offset_is_added_to_the_weight(case, rounding, weight_offset):
    check(case.call(BF16, weight_offset=weight_offset, rounding=rounding))


def test_weight_offset_is_added_in_fp32(device):
    call = make_call("rms", (1, 4, 256), BF16, device, weight_offset=1.0, out_dtype=FP32)
    check(call.mapped(lambda weight: weight * 2**-10, ["weight"]))  # 1 + w is 1 in bf16


@in_every_family("layer", "rms", "channel_layer")
def test_weight_and_bias_are_each_optional(case):
    for weight, bias in itertools.product(("C", None), repeat=2):
        check(case.call(FP16, operands={"weight": weight, "bias": bias}))


@pytest.mark.parametrize("shape", [(48,), (5, 48), (2, 3, 4, 48), (2, 1, 3, 2, 1, 2, 48)])
@pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])
def test_any_number_of_leading_dimensions(device, function, shape):
    tensors = {"x": torch.randn(shape, device=device), "weight": torch.randn(48, device=device)}
    check(Call(function, tensors, {}))


@pytest.mark.parametrize("normalised", [(4, 6), (3, 4, 6), (2, 3, 4, 6)])
@pytest.mark.parametrize("function", ["layer_norm", "rms_norm", "add_layer_norm"])
def test_normalized_shape_may_span_several_dimensions(device, function, normalised):
    shapes = {"x": (2, 3, 4, 6), "weight": normalised, "bias": normalised}
    if function.startswith("add"):
        shapes["residual"] = shapes["x"]
    tensors = {name: torch.randn(shape, device=device) for name, shape in shapes.items()}
    call = Call(function, tensors, {"normalized_shape": normalised})
    check(call)
    check(call.mapped(lambda t: t.mT.contiguous().mT))


@pytest.mark.parametrize("dtype", DTYPES)
def test_modules_and_autograd_functions_run_the_same_kernels(device, dtype):
    for fusion, module, function in (
        ("layer", fusednorm.LayerNorm, fusednorm.LayerNormFunction),
        ("rms", fusednorm.RMSNorm, fusednorm.RMSNormFunction),
    ):
        call = make_call(fusion, (2, 5, 192), dtype, device, eps=1e-3)
        upstream = random_upstream(call)
        expected = run(call, upstream).results
        leaves = call.requiring_grad().tensors
        x, *parameters = leaves.values()
        norm = module(192, eps=1e-3)
        named = {name: leaf for name, leaf in leaves.items() if name != "x"}
        with kernels_must_run():
            by_module = torch.func.functional_call(norm, named, x)
        with kernels_must_run():
            by_function = function.apply(x, (192,), *parameters, 1e-3)
        for out in (by_module, by_function):
            with kernels_must_run():
                grads = torch.autograd.grad(out, list(leaves.values()), upstream["out"])
            results = {f"d_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
            assert_same_bits(results | {"out": out.detach()}, expected)
