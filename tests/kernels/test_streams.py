"""Streams, CUDA graphs, host threads and devices."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, FUSIONS, make_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run


def step(call, upstream):
    call = call.requiring_grad()
    outputs = call()
    return oracle.detached(outputs) | oracle.gradients(outputs, upstream, call.tensors)


@pytest.mark.gpu
@in_every_family()
def test_a_captured_step_replays_on_new_values(case):
    """Capture also fails on any synchronisation, and misses a launch on another stream."""
    call = case.call(BF16)
    upstream = random_upstream(call)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(call, upstream)
        with kernels_must_run():
            graph.capture_begin()
            try:
                captured = step(call, upstream)
            finally:
                graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    for tensor in (*call.tensors.values(), *upstream.values()):
        tensor.normal_()
    graph.replay()
    assert_same_bits(captured, run(call, upstream).results)


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", FUSIONS)
def test_work_queues_behind_the_current_stream(device, fusion):
    call = make_call(fusion, (2, 48, 512), BF16, device)
    upstream = random_upstream(call)
    expected = run(call, upstream).results
    late = call.with_tensors(x=torch.zeros_like(call.x))
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(late, upstream)  # Fills this stream's memory pool, since cudaMalloc may wait.
        torch.cuda._sleep(20_000_000)
        late.x.copy_(call.x)
        with kernels_must_run():
            results = step(late, upstream)
    stream.synchronize()
    assert_same_bits(results, expected)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("fusion", FUSIONS)
def test_nothing_synchronises(device, fusion):
    call = make_call(fusion, (2, 6, 128), BF16, device)
    upstream = random_upstream(call)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with kernels_must_run():
            step(call, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_host_threads_on_their_own_streams_get_their_own_results(device):
    widths = (64, 769, 1024, 4096, 20488, 96)
    fusions = ("rms", "layer", "add_ada", "gate_first", "layer", "channel_layer")
    length, repeats = (96, 50) if device == "cuda" else (2, 3)
    calls = [
        make_call(f, (2, length, w), BF16, device) for f, w in zip(fusions, widths, strict=True)
    ]
    upstreams = [random_upstream(call) for call in calls]
    expected = [check(*pair).results for pair in zip(calls, upstreams, strict=True)]

    def work(call, upstream, expected):
        own = (
            torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext()
        )
        with own:
            for results in [step(call, upstream) for _ in range(repeats)][:: repeats // 3]:
                assert_same_bits(results, expected)

    with kernels_must_run(), ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(work, calls, upstreams, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("fusion", FUSIONS)
def test_tensors_on_a_device_that_is_not_current(device, fusion):
    for index in (0, 1):  # A kernel's shared-memory limit is raised on each device separately.
        with torch.cuda.device(1 - index):
            check(make_call(fusion, (2, 48, 8192), BF16, f"cuda:{index}"))
            assert torch.cuda.current_device() == 1 - index
