"""Values on which norm kernels go wrong."""

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, DTYPES, FP16, FP32, FUSIONS, PLAIN, make_call
from tests.support.compare import check, random_upstream, run
from tests.support.families import in_every_family

CENTRED = ("layer", "add_layer", "ada_frame", "channel_layer")
ONE_OF_EACH = (
    *PLAIN,
    "add_rms",
    "ada_frame",
    "gate_after",
    "gate_first",
    "channel_layer",
    "channel_rms",
)


def with_values(call, change):
    """Changes what is normalised, whether or not that is a sum."""
    call = call.mapped(torch.zeros_like, ["residual"])
    return call.with_tensors(x=change(call.x.float() - 0.5).to(call.x.dtype))


@pytest.mark.parametrize(("mean", "spread"), [(2000, 1), (100, 0.01)])
@in_every_family(*CENTRED)
def test_a_mean_that_dwarfs_the_spread_does_not_cancel(case, mean, spread):
    check(with_values(case.call(FP32), lambda x: x * spread + mean))


@pytest.mark.parametrize("width", [1, 3, 4, 17, 769, 32768])
@pytest.mark.parametrize("fusion", CENTRED)
def test_padding_lanes_stay_out_of_the_variance(device, fusion, width):
    for dtype in (FP32, FP16):
        check(with_values(make_call(fusion, (1, 3, width), dtype, device), lambda x: x + 1000))


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family("layer", "add_layer", "channel_layer")
def test_a_constant_row_gives_the_bias(case, dtype):
    call = with_values(case.call(dtype), lambda x: torch.full_like(x, 1000.1))
    out = check(call).results["out"]
    assert torch.equal(out, oracle.aligned(call, call.tensors)["bias"].expand_as(out))


def _outliers(x):
    return x.where(torch.rand_like(x) > 0.01, 25000.0)


EXTREMES = {
    "fp16_300": (FP16, lambda x: x + 300, {}),
    "fp16_largest": (FP16, lambda x: x.sign() * 8000, {}),
    "bf16_outliers": (BF16, _outliers, {}),
    "fp32_7e9": (FP32, lambda x: (x + 7) * 1e9, {}),
    "squares_overflow_fp32": (FP32, lambda x: x * 1e25, {}),
    "squares_overflow_bf16": (BF16, lambda x: x * 1e25, {}),
    "squares_underflow": (FP32, lambda x: x * 1e-25, {"eps": 0.0}),
}


@pytest.mark.parametrize("extreme", EXTREMES)
@in_every_family(*ONE_OF_EACH)
def test_squares_neither_overflow_nor_underflow(case, extreme):
    dtype, change, options = EXTREMES[extreme]
    check(with_values(case.call(dtype, **options), change))


@in_every_family(*PLAIN, "channel_layer")
def test_huge_rows_may_sit_among_ordinary_ones(case):
    call = case.call(FP32)
    call.x.movedim(call.options.get("dim", -1), -1)[:, 1::3] *= 1e25
    check(call)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_eps_has_its_documented_default_and_may_be_zero(device, fusion, dtype):
    for spread in (0.058, 1e-3):
        call = make_call(fusion, (2, 4, 32), dtype, device, out_dtype=FP32, rounding="once")
        call = with_values(call, lambda x, spread=spread: x * spread)
        check(call)
        check(call.with_options(eps=0))
        check(call.with_options(eps=0.25))


@pytest.mark.parametrize("fusion", ["rms", "add_rms", "gate_after", "channel_rms"])
def test_eps_none_is_the_epsilon_of_float32(device, fusion):
    call = make_call(fusion, (2, 4, 32), BF16, device, eps=None, out_dtype=FP32)
    check(with_values(call, lambda x: x * 3e-4))


@in_every_family(*ONE_OF_EACH)
def test_rows_of_zeros_match_the_formula(case):
    check(with_values(case.call(BF16), torch.zeros_like))


@pytest.mark.parametrize("fusion", FUSIONS)
def test_parameter_gradients_are_summed_in_fp32(device, fusion):
    shape = (1, 65536, 128) if device == "cuda" else (1, 4096, 16)
    call = make_call(fusion, shape, BF16, device)
    # Terms of one sign soon stop moving a 16-bit accumulator.
    check(call, {name: grad.abs() for name, grad in random_upstream(call).items()})


@in_every_family()
def test_a_scale_of_zero_keeps_every_gradient(case):
    call = case.call(FP32)
    for name, zero in (("weight", 0), ("scale", -1), ("gate", 0), ("branch_scale", 0)):
        if name in call.tensors:
            call.tensors[name][..., :: 2 if name == "weight" else 3] = zero
    check(call)


@in_every_family(*ONE_OF_EACH, poison=[torch.nan, torch.inf])
def test_a_non_finite_element_shows_in_its_own_row_and_no_other(case, poison):
    call = case.call(BF16)
    upstream = random_upstream(call)
    clean = run(call, upstream).results
    dim = call.options.get("dim", -1)
    call.x.movedim(dim, -1)[0, 1, -1] = poison
    dirty = run(call, upstream).results
    for name in ("out", "d_x"):
        got, expected = dirty[name].movedim(dim, -1), clean[name].movedim(dim, -1)
        assert got[0, 1, -1].isnan(), name
        got[0, 1] = expected[0, 1]
        assert torch.equal(got, expected), name
