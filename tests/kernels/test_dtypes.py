"""Every fusion in every family, in each dtype and in mixes of them."""

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, DTYPES, FP16, FP32, FUSIONS, PLAIN, make_call
from tests.support.compare import assert_matches_formula, check, random_upstream
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run
from tests.support.pairs import in_pairs


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family(combined=True)
def test_training_and_inference_match_the_formula(case, dtype):
    check(case.call(dtype, rounding="once"))
    check(case.call(dtype, rounding="stepwise"), wanted=())


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family(*PLAIN, "channel_layer")
def test_every_pair_of_input_and_parameter_dtypes(case, dtype):
    for other in DTYPES:
        check(case.call(other).mapped(lambda x: x.to(dtype), ["x"]))


@in_every_family()
def test_fp32_operands_beside_a_16_bit_input(case):
    check(case.call(FP32).mapped(lambda x: x.to(BF16), ["x"]))


@in_pairs(fusion=FUSIONS, width=[136, 77], dtypes=[(BF16, FP32), (FP16, BF16), (FP32, FP16)])
def test_each_operand_may_differ_in_dtype_from_the_rest(device, fusion, width, dtypes):
    dtype, other = dtypes
    call = make_call(fusion, (2, 6, width), dtype, device)
    for name, tensor in call.tensors.items():
        check(call.with_tensors(**{name: torch.randn_like(tensor, dtype=other)}))


@in_pairs(fusion=FUSIONS, dtype=DTYPES, rounding=["once", "stepwise"])
def test_out_dtype_may_be_any_dtype(device, fusion, dtype, rounding):
    for out_dtype in DTYPES:
        check(make_call(fusion, (2, 6, 136), dtype, device, out_dtype=out_dtype, rounding=rounding))


@pytest.mark.parametrize("fusion", PLAIN)
def test_autocast_after_a_linear_gives_pytorchs_dtype(device, fusion):
    call = make_call(fusion, (2, 5, 128), FP32, device)
    linear = torch.nn.Linear(128, 128, device=device)
    with torch.autocast(device, BF16):
        call = call.with_tensors(x=linear(call.x)).requiring_grad()
        theirs = getattr(torch.nn.functional, call.function)(call.x, (128,), call.tensors["weight"])
        with kernels_must_run():
            outputs = call()
    assert call.x.dtype == BF16
    expected = call.with_options(out_dtype=theirs.dtype)
    upstream = random_upstream(expected)
    with kernels_must_run():
        results = oracle.detached(outputs) | oracle.gradients(outputs, upstream, call.tensors)
    assert_matches_formula(expected, upstream, results)
