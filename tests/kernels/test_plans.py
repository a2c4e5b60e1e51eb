"""The plans made for GPUs with other memory, no clusters or other multiprocessor counts."""

import pytest

from tests.support import oracle
from tests.support.calls import BF16, FP32, FUSIONS, make_call
from tests.support.compare import check, random_upstream
from tests.support.devices import OTHER_GPUS, plan_for
from tests.support.launches import kernels_must_run
from tests.support.memory import pytorch_activity


@pytest.mark.parametrize("gpu", OTHER_GPUS)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_plans_for_other_gpus_match_the_formula(extension, device, fusion, gpu):
    plan_for(extension, multiprocessors=2, **OTHER_GPUS[gpu])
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


@pytest.mark.parametrize("fusion", ["rms", "channel_rms"])
def test_backward_leaves_multiprocessors_to_other_streams(extension, device, fusion, monkeypatch):
    plan_for(extension, multiprocessors=40)
    width = 4096 if fusion == "rms" else 512
    call = make_call(fusion, (1, 1600, width), BF16, device).requiring_grad(["weight"])
    upstream, blocks = random_upstream(call), {}
    for spare in ("0", "", "16", "1000"):
        monkeypatch.setenv("FUSEDNORM_SPARE_SMS", spare)
        outputs = call()
        with kernels_must_run(), pytorch_activity(device) as activity:
            oracle.gradients(outputs, upstream, call.tensors)
        blocks[spare] = activity.allocated // (4 * width)  # Each has one row of partial sums.
    assert blocks == {"0": 40, "": 39, "16": 24, "1000": 20}
    check(call)
