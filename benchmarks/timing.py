"""How a kernel is timed, and the limit it is held against.

GPU time comes from replaying a CUDA graph, so it excludes the host. The graph cycles through
several copies of the inputs, more than the L2 cache holds, so every byte comes from memory.
"""

import contextlib
import functools
import gc
import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import torch

Call = Callable[[], object]
ROTATION_BYTES = 400_000_000
RELEASED_BYTES_PER_SECOND = 100e9


def start() -> None:
    """Call before making any tensor. Exits without a GPU, and forbids the fallback."""
    if not torch.cuda.is_available():
        sys.exit("The benchmarks need a CUDA GPU, and torch sees none.")
    os.environ["FUSEDNORM_STRICT"] = "1"
    # The default stream cannot be captured, and a backward runs on the stream of its forward.
    torch.cuda.set_stream(torch.cuda.Stream())


def rotation_length(tensor_bytes: int) -> int:
    """How many copies of the inputs to cycle through. The smallest tensors stay in the cache."""
    return min(max(math.ceil(ROTATION_BYTES / tensor_bytes), 3), 32)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Freeing an earlier contender's graph or handle in the middle of a capture would break it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _release_cache() -> None:
    """Kernels run slower, by 14% on an H100, for a while after memory goes back to the driver.

    A capture would release the cache itself, just before the timing, so this does it and waits.
    """
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / RELEASED_BYTES_PER_SECOND)


@contextlib.contextmanager
def captured(calls: Sequence[Call]) -> Iterator[Callable[[int, Call], float]]:
    """A function that replays them, with the last two arguments and the result of `replay_us`."""
    for _ in range(2):
        for call in calls[:2]:
            call()
    _release_cache()
    graph = torch.cuda.CUDAGraph()
    with _no_collection(), torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        # Held until the capture ends, so that each call writes to memory of its own.
        outputs = [call() for call in calls]

    def replay(samples: int, before: Call) -> float:
        milliseconds = []
        began, ended = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(2 + samples):
            before()
            graph.replay()  # Keeps the GPU busy while the timed replay is being launched.
            began.record()
            graph.replay()
            ended.record()
            ended.synchronize()
            milliseconds.append(began.elapsed_time(ended))
        return 1000 * statistics.median(milliseconds[-samples:]) / len(calls)

    yield replay
    del outputs


def replay_us(calls: Sequence[Call], samples: int = 15, before: Call = lambda: None) -> float:
    """Median GPU microseconds per call. Each of `calls` does the same work on its own copy.

    `before` runs ahead of each sample.
    """
    with captured(calls) as replay:
        return replay(samples, before)


def replay_beside_us(calls: Sequence[Call], alone_us: float) -> float:
    """As replay_us, while an idle kernel on another stream holds part of one multiprocessor."""
    side = torch.cuda.Stream()
    # A sample is two replays. This outlasts them at four times their time, on a clock of 3 GHz.
    cycles = int(2 * len(calls) * alone_us * 4 * 3000)

    def occupy() -> None:
        side.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(cycles)

    microseconds = replay_us(calls, before=occupy)
    side.synchronize()
    return microseconds


def limit_us(bytes_read: int, bytes_written: int, dtype: torch.dtype, copies: int) -> float:
    """Microseconds that a plain elementwise kernel takes to move as many bytes."""
    inputs = 2 if bytes_read > bytes_written else 1
    length = (bytes_read + bytes_written) / (inputs + 1) / dtype.itemsize
    # Lengths within 1% of each other share one measurement, which is then scaled.
    step = 1 << max(int(length).bit_length() - 7, 3)
    measured = max(round(length / step), 1) * step
    return _elementwise_us(measured, inputs, dtype, copies) * length / measured


@functools.cache
def _elementwise_us(length: int, inputs: int, dtype: torch.dtype, copies: int) -> float:
    rotation = [
        [torch.randn(length, dtype=dtype, device="cuda") for _ in range(inputs)]
        for _ in range(copies)
    ]
    kernels = (torch.add,) if inputs == 2 else (torch.neg, torch.clone)
    return min(
        replay_us([functools.partial(kernel, *operands) for operands in rotation])
        for kernel in kernels
    )


def host_us(call: Call, runs: int = 6, calls: int = 300) -> float:
    """Wall microseconds per call in the best run, for work too small to keep the GPU busy."""
    best = math.inf
    for _ in range(runs):
        began = time.perf_counter()
        for _ in range(calls):
            call()
        torch.cuda.synchronize()
        best = min(best, time.perf_counter() - began)
    return 1e6 * best / calls


def peak_bytes(call: Call) -> int:
    """The most GPU memory that `call` holds at once, beyond what was allocated before it."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
