"""The comparison itself: it passes right answers and rejects subtly wrong ones."""

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, DTYPES, FP32, FUSIONS, make_call
from tests.support.compare import assert_matches_formula, check, random_upstream


def answer(call, upstream, worked_from=None):
    """The correctly rounded results of `worked_from`, in the dtypes that `call` should give."""
    dtypes = oracle.result_dtypes(call) | {f"d_{n}": t.dtype for n, t in call.tensors.items()}
    exact = oracle.formula(worked_from or call, upstream, oracle.eager(call).get("summed"))
    return {name: value.to(dtypes[name]) for name, value in exact.items()}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_one_element_off_by_a_few_roundings_is_rejected(fusion, dtype):
    call = make_call(fusion, (2, 6, 64), dtype, "cpu", rounding="once")
    upstream = random_upstream(call)
    right = answer(call, upstream) | oracle.eager(call)
    assert_matches_formula(call, upstream, right)
    for name, values in right.items():
        wrong = values.clone().contiguous()
        at = wrong.abs().argmax()
        wrong.view(-1)[at] *= 1 + (2e-4 if dtype == FP32 else 2 * torch.finfo(dtype).eps)
        with pytest.raises(AssertionError, match="is wrong"):
            assert_matches_formula(call, upstream, right | {name: wrong})


@pytest.mark.parametrize("fusion", FUSIONS)
def test_eager_pytorch_passes_on_tiny_tensors(fusion):
    for width in (1, 2, 3, 5):
        for dtype in DTYPES:
            call = make_call(fusion, (1, 2, width), dtype, "cpu", rounding="stepwise")
            assert_matches_formula(call, {}, oracle.eager(call))


def test_a_nan_is_rejected():
    call = make_call("layer", (2, 6, 64), BF16, "cpu")
    out = oracle.eager(call)["out"]
    out[1, 2, 3] = torch.nan
    with pytest.raises(AssertionError, match="wrong in 1 of"):
        assert_matches_formula(call, {}, {"out": out})


def test_an_unbiased_variance_is_rejected_even_in_bf16():
    call = make_call("layer", (2, 6, 1024), BF16, "cpu", operands={"bias": None})
    weight = call.tensors["weight"].float() * (1023 / 1024) ** 0.5
    out = answer(call, {}, worked_from=call.with_tensors(weight=weight))["out"]
    with pytest.raises(AssertionError, match="out is wrong"):
        assert_matches_formula(call, {}, {"out": out})


def test_pytorchs_own_overflow_excuses_nothing():
    call = make_call("rms", (2, 6, 64), FP32, "cpu").mapped(lambda x: x * 1e25, ["x"])
    with pytest.raises(AssertionError, match="out is wrong"):
        assert_matches_formula(call, {}, {"out": torch.zeros_like(call.x)})


def test_a_fallback_to_pytorch_is_rejected(device):
    with pytest.raises(AssertionError, match="fell back"):
        check(make_call("layer", (2, 6, 64), torch.float64, device))
