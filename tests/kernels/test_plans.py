"""The plans made for GPUs with other memory, no clusters or other multiprocessor counts."""

import pytest

from tests.support import oracle
from tests.support.calls import BF16, FP32, FUSIONS, make_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.devices import OTHER_GPUS, SLOW_MEMORY, plan_for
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


def blocks_of_backward(call, device):
    """Each has one row of partial sums."""
    call = call.requiring_grad(["weight"])
    outputs, upstream = call(), random_upstream(call)
    with kernels_must_run(), pytorch_activity(device) as activity:
        oracle.gradients(outputs, upstream, call.tensors)
    return activity.allocated // (4 * call.tensors["weight"].numel())


@pytest.mark.parametrize(
    ("environment", "blocks"),
    [
        ({}, 39),
        ({"FUSEDNORM_SPARE_SMS": "0"}, 40),
        ({"FUSEDNORM_SPARE_SMS": "8"}, 32 + 7 * 6),
        ({"FUSEDNORM_SPARE_SMS": "1000"}, 20 + 19 * 6),
        ({"MASTER_ADDR": "peer"}, 30 + 9 * 6),
        ({"MASTER_ADDR": "peer", "WORLD_SIZE": "8"}, 30 + 9 * 6),
        ({"MASTER_ADDR": "peer", "WORLD_SIZE": "1"}, 39),
        ({"MASTER_ADDR": "peer", "FUSEDNORM_SPARE_SMS": "1"}, 39),
    ],
)
@pytest.mark.parametrize(("fusion", "width"), [("rms", 4096), ("channel_rms", 512)])
def test_backward_makes_room_for_other_streams(
    extension, device, fusion, width, environment, blocks, monkeypatch
):
    plan_for(extension, multiprocessors=40, bytes_per_cycle=SLOW_MEMORY)
    for name in ("FUSEDNORM_SPARE_SMS", "MASTER_ADDR", "WORLD_SIZE"):
        monkeypatch.setenv(name, environment.get(name, ""))
    call = make_call(fusion, (1, 1600 * 4096 // width, width), BF16, device)
    assert blocks_of_backward(call, device) == blocks


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 2999, 64), BF16), ((2, 333, 768), FP32), ((1, 501, 1001), BF16), ((1, 61, 16384), BF16)],
)
@pytest.mark.parametrize("fusion", FUSIONS)
def test_a_second_crew_matches_the_formula(extension, device, fusion, shape, dtype, monkeypatch):
    monkeypatch.setenv("FUSEDNORM_SPARE_SMS", "3")
    plan_for(extension, multiprocessors=8, bytes_per_cycle=SLOW_MEMORY)
    check(make_call(fusion, shape, dtype, device))


@pytest.mark.parametrize("fusion", ["layer", "ada_sample", "channel_layer"])
def test_a_second_crew_changes_only_the_sums_order(extension, device, fusion, monkeypatch):
    plan_for(extension, multiprocessors=8, bytes_per_cycle=SLOW_MEMORY)
    call = make_call(fusion, (2, 1000, 256), FP32, device)
    upstream, results = random_upstream(call), []
    for spare in ("0", "3", "3"):
        monkeypatch.setenv("FUSEDNORM_SPARE_SMS", spare)
        results.append(run(call, upstream).results)
    alone, first, second = results
    assert_same_bits(first, second)
    assert {name for name in alone if not alone[name].equal(first[name])} == alone.keys() - {
        "out",
        "d_x",
    }


def test_backward_does_not_read_the_environment(extension, device, monkeypatch):
    """It runs on autograd's thread, where that would race with a change to `os.environ`."""
    plan_for(extension, multiprocessors=8, bytes_per_cycle=SLOW_MEMORY)
    call = make_call("layer", (2, 1000, 256), FP32, device).requiring_grad()
    upstream, results = random_upstream(call), []
    for spare_in_backward in ("0", "3"):
        monkeypatch.setenv("FUSEDNORM_SPARE_SMS", "0")
        outputs = call()
        monkeypatch.setenv("FUSEDNORM_SPARE_SMS", spare_in_backward)
        results.append(oracle.gradients(outputs, upstream, call.tensors))
    assert_same_bits(*results)
