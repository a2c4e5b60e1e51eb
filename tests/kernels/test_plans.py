"""The plans made for GPUs with less shared memory, no clusters or other multiprocessor counts."""

import pytest

from tests.support.calls import BF16, FP32, FUSIONS, make_call
from tests.support.compare import check
from tests.support.devices import LESSER_GPUS, plan_for


@pytest.mark.parametrize("gpu", LESSER_GPUS)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_plans_for_lesser_gpus_match_the_formula(extension, device, fusion, gpu):
    plan_for(extension, multiprocessors=2, **LESSER_GPUS[gpu])
    for width, dtype in ((1024, BF16), (4095, FP32), (8192, BF16), (16384, FP32)):
        check(make_call(fusion, (2, 2**14 // width + 1, width), dtype, device))


@pytest.mark.parametrize("multiprocessors", [1, 7, 132])
@pytest.mark.parametrize("fusion", FUSIONS)
def test_any_number_of_multiprocessors(extension, device, fusion, multiprocessors):
    plan_for(extension, multiprocessors)
    check(make_call(fusion, (3, 264, 64), BF16, device))


@pytest.mark.parametrize(
    ("width", "dtype"), [(6401, FP32), (12289, FP32), (15361, FP32), (13825, BF16), (25001, BF16)]
)
@pytest.mark.parametrize("fusion", ["layer", "rms"])
def test_odd_rows_in_clusters_match_the_formula(extension, device, fusion, width, dtype):
    plan_for(extension, multiprocessors=10)
    check(make_call(fusion, (1, 43, width), dtype, device))
