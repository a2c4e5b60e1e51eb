"""Launches, copies and memory."""

import gc
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, FP32, FUSIONS, make_call
from tests.support.compare import check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run, recorded_launches
from tests.support.memory import bytes_beyond, pytorch_activity


def _without_one_column_scale(call):
    """PyTorch finishes its gradient, from scratch that test_add.py bounds. DropPath needs none."""
    return [name for name, t in call.trainable.items() if t.shape[-1] > 1]


def test_the_activity_monitor_sees_copies_and_allocations(device):
    x = torch.randn(32, 32, device=device)
    with pytorch_activity(device) as activity:
        x.t().contiguous()
    assert "aten::copy_" in activity.work
    assert activity.allocated == x.nbytes


@in_every_family()
def test_one_launch_forward_and_at_most_two_backward(case):
    call = case.call(BF16)
    outcome = run(call, random_upstream(call))
    assert len(outcome.forward) == 1
    assert len(outcome.backward) <= 2


@in_every_family(others=[BF16, FP32])
def test_pytorch_neither_copies_casts_nor_fills(case, others):
    call = case.call(others, out_dtype=others).mapped(lambda x: x.to(BF16), ["x"])
    call = call.requiring_grad(_without_one_column_scale(call))
    upstream = random_upstream(call)
    with kernels_must_run(), pytorch_activity(case.device) as activity:
        oracle.gradients(call(), upstream, call.tensors)
    assert activity.work == []


@in_every_family(mode=["no_grad", "inference_mode"])
def test_inference_allocates_only_the_outputs(case, mode):
    call = case.call(BF16).requiring_grad()
    with kernels_must_run(), getattr(torch, mode)(), pytorch_activity(case.device) as activity:
        outputs = call()
    assert activity.allocated == len(outputs) * call.x.nbytes


@in_every_family()
def test_backward_saves_the_operands_and_at_most_8_bytes_a_row(case):
    call = case.call(BF16).requiring_grad()
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with kernels_must_run(), hooks, pytorch_activity(case.device) as activity:
        outputs = call()
    allowed = dict(call.tensors)
    if "summed" in outputs:
        allowed["residual"] = outputs["summed"]
        if "branch_scale" not in allowed:
            del allowed["x"]
    batch, length, _ = case.shape
    assert 0 < bytes_beyond(saved, allowed.values()) <= 8 * batch * length
    assert activity.allocated <= len(outputs) * call.x.nbytes + 8 * batch * length


@in_every_family()
def test_scratch_does_not_grow_with_the_rows(case, extension):
    case.plan(extension, multiprocessors=3)  # As many as a call has frames, so none is left over.
    _, _, width = case.shape
    scratch = []
    for multiple in (4, 8):  # Either has rows enough for as many blocks as are ever used.
        call = case.call(BF16, (1, multiple * 6 * (1 + 2**14 // width), width))
        call = call.requiring_grad(_without_one_column_scale(call))
        upstream, outputs = random_upstream(call), call()
        with kernels_must_run(), pytorch_activity(case.device) as activity:
            gradients = oracle.gradients(outputs, upstream, call.tensors)
        scratch.append(activity.allocated - bytes_beyond(gradients.values(), ()))
    assert scratch[1] <= scratch[0]


def _resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def _wait_for_autograd_thread(device):
    """It holds a pass's gradients until after the caller has resumed, but not into the next one."""
    nothing = torch.empty(0, device=device, requires_grad=True)
    nothing.clone().backward(torch.empty_like(nothing))


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory use from /proc")
@pytest.mark.parametrize("fusion", ["rms", "add_ada"])
def test_ten_thousand_steps_leak_nothing(extension, device, fusion):
    call = make_call(fusion, (1, 2, 8), FP32, device).requiring_grad()
    upstream = random_upstream(call)

    def use_after(steps):
        for _ in range(steps):
            with kernels_must_run():
                call()  # A graph that is never run must be freed too.
                oracle.gradients(call(), upstream, call.tensors)
        _wait_for_autograd_thread(device)
        gc.collect()
        on_device = torch.cuda.memory_allocated() if device == "cuda" else 0
        return _resident_bytes(), len(gc.get_objects()), on_device

    use = np.array([use_after(steps) for steps in (500, 2000, 2000, 2000, 2000, 2000)])
    # A leak shows in every interval, whereas the driver and the allocator grow now and then.
    host = np.median(np.diff(use[:, 0]))
    _, objects, on_device = use[-1] - use[0]
    assert host < 2000 * 100  # A leaked tensor or autograd node is several hundred bytes.
    assert objects < 100
    assert on_device == 0


@pytest.mark.parametrize("fusion", FUSIONS)
def test_running_out_of_memory_raises_and_the_next_call_works(device, fusion):
    call = make_call(fusion, (1, 1, 2**17), FP32, device)
    batched = [name for name in ("x", "residual", "gate") if name in call.tensors]
    huge = call.mapped(lambda t: t.expand(2**30, -1, -1), batched)  # The output needs 512 TiB.
    error = torch.OutOfMemoryError if device == "cuda" else RuntimeError
    with recorded_launches() as launches, pytest.raises(error, match="memory"):
        huge()
    assert launches == []
    check(make_call(fusion, (2, 3, 64), FP32, device))
