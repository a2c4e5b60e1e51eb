"""Planning for other GPUs, and sharing this one between xdist workers."""

import contextlib
import gc
import mmap
import tempfile
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import fusednorm

KIB, GIB = 2**10, 2**30
_MOST_SHARED_BYTES = 227 * KIB
OTHER_GPUS = {
    "sm_75": {"shared_bytes": 64 * KIB, "clusters": False},
    "sm_80": {"shared_bytes": 163 * KIB, "clusters": False},
    "sm_120": {"shared_bytes": 99 * KIB, "clusters": True},
    "H200": {"bytes_per_cycle": 19},
}
# In bytes a cycle: so slow that a short backward is long enough for a second crew.
SLOW_MEMORY = 0.125


def plan_for(
    extension,
    multiprocessors=4,
    shared_bytes=_MOST_SHARED_BYTES,
    clusters=True,
    bytes_per_cycle=13,
    resident_threads=256,
):
    """Plans for a GPU so small that few rows wrap every persistent loop, and no abler than ours.

    Its few resident threads leave the short forward kernels to calls of a few rows.
    """
    extension.pretend_device(
        multiprocessors, shared_bytes, clusters, bytes_per_cycle, resident_threads
    )


def plan_two_visits(extension):
    """Plans for a GPU on which no group of a thousand elements fits, so that it is read twice."""
    plan_for(extension, shared_bytes=2 * KIB, clusters=False)


def has_clusters(extension):
    """Whether the GPU, the build and the current plan all allow thread-block clusters."""
    wide_row = torch.empty(1, 2**20, device=extension.device_type)
    return "cluster" in fusednorm.explain(wide_row, wide_row.shape[-1])


@contextlib.contextmanager
def large_memory(gigabytes):
    """Lets one process at a time use this much of the GPU, and skips the test if it cannot."""
    if not torch.cuda.is_available():
        yield
        return
    with FileLock(Path(tempfile.gettempdir()) / "fusednorm-tests-large-memory.lock"):
        torch.cuda.empty_cache()
        free = torch.cuda.mem_get_info()[0] / GIB
        if free < gigabytes:
            pytest.skip(f"needs {gigabytes} GiB of GPU memory, and {free:.0f} GiB is free")
        try:
            yield
        finally:
            gc.collect()
            torch.cuda.empty_cache()


def reserve(elements, dtype, device):
    """Uninitialised memory. On the CPU it is a sparse file, so only the touched pages exist."""
    if device == "cuda":
        return torch.empty(elements, dtype=dtype, device=device)
    with tempfile.TemporaryFile() as file:
        file.truncate(elements * dtype.itemsize)
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=dtype)


EMULATED_L2_BYTES = 2**20


def l2_bytes(device):
    return (
        EMULATED_L2_BYTES if device == "cpu" else torch.cuda.get_device_properties().L2_cache_size
    )
