"""Autocast, checkpointing, inference mode and CUDA graphs."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.utils import checkpoint

import fusednorm
from tests.integration.calls import (
    as_function,
    assert_runs_kernels_rightly,
    differentiate,
    every_fusion,
    small_call,
    tensors_of,
)
from tests.support import compare
from tests.support.calls import BF16, DTYPES, FP32
from tests.support.launches import kernels_must_run


@pytest.mark.parametrize("fusion", ["layer", "rms"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.filterwarnings("ignore:Mismatch dtype between input and weight")
def test_autocast_gives_torchs_dtype_with_no_cast(device, fusion, dtype):
    call = small_call(fusion, device)
    call = call.with_tensors(x=call.x.to(dtype))
    x, *parameters = tensors_of(call)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.autocast(device, BF16):
        theirs = getattr(F, call.function)(x, x.shape[-1:], *parameters)
        with torch.profiler.profile(activities=activities) as profile, kernels_must_run():
            ours = call()["out"]
    assert ours.dtype == theirs.dtype
    assert not {"aten::_to_copy", "aten::copy_"} & {event.name for event in profile.events()}
    under_autocast = torch.autocast(device, BF16)(as_function(call))
    assert_runs_kernels_rightly(under_autocast, call.with_options(out_dtype=theirs.dtype))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_cuda_autocast_dtype_is_known_when_tracing(name):
    was_enabled = torch.is_autocast_enabled("cuda")
    torch.set_autocast_enabled("cuda", True)  # torch.autocast declines to without a GPU.
    try:
        with FakeTensorMode():
            x = torch.empty(4, 8, dtype=BF16, device="cuda")
            assert getattr(fusednorm, name)(x, (8,)).dtype == getattr(F, name)(x, (8,)).dtype
            assert getattr(fusednorm, name)(x, (8,), out_dtype=BF16).dtype == BF16
    finally:
        torch.set_autocast_enabled("cuda", was_enabled)


@pytest.mark.parametrize("fusion", ["add_layer", "ada_frame", "gate_after"])
def test_autocast_leaves_the_fusions_alone(device, fusion):
    call = small_call(fusion, device, BF16).mapped(lambda t: t.to(FP32), ["weight", "bias"])
    assert_runs_kernels_rightly(torch.autocast(device, BF16)(as_function(call)), call)


@every_fusion
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing_changes_no_bit(device, fusion, kind):
    call = small_call(fusion, device, BF16)
    function, upstream = as_function(call), compare.random_upstream(call)
    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        kept = [torch.ops.fusednorm.norm.default]
        options["context_fn"] = lambda: checkpoint.create_selective_checkpoint_contexts(kept)
    leaves = call.requiring_grad().tensors
    outputs = checkpoint.checkpoint(function, *leaves.values(), **options)
    with kernels_must_run():
        torch.autograd.backward(outputs, list(upstream.values()))
    gradients = {f"d_{name}": leaf.grad for name, leaf in leaves.items() if leaf.requires_grad}
    compare.assert_same_bits(gradients, differentiate(function, call, upstream))


@every_fusion
def test_activations_can_be_offloaded(device, fusion):
    call = small_call(fusion, device, BF16)
    with torch.autograd.graph.save_on_cpu(pin_memory=device == "cuda"):
        assert_runs_kernels_rightly(as_function(call), call)


@every_fusion
def test_inference_mode(device, fusion):
    call = small_call(fusion, device, BF16).requiring_grad()
    with torch.inference_mode(), kernels_must_run():
        call = call.with_tensors(x=call.x.clone())
        outputs = call()
    assert all(out.is_inference() and not out.requires_grad for out in outputs.values())
    compare.assert_matches_formula(call.mapped(lambda t: t.detach().clone()), {}, outputs)


@pytest.mark.gpu
@every_fusion
def test_a_cuda_graph_replays_both_directions_on_new_values(device, fusion):
    call = small_call(fusion, device, BF16, (2, 48, 256))
    function, upstream = as_function(call), compare.random_upstream(call)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        differentiate(function, call, upstream)
    with torch.cuda.graph(graph, stream=stream), kernels_must_run():
        results = differentiate(function, call, upstream)
    for tensor in (*tensors_of(call), *upstream.values()):
        tensor.normal_()
    graph.replay()
    compare.assert_same_bits(results, differentiate(function, call, upstream))
