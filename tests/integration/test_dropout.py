"""Dropout follows torch's generator through graphs, compilers, checkpoints and transforms."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fusednorm
from tests.support.calls import FP32, make_call
from tests.support.compare import assert_matches_formula, random_upstream
from tests.support.launches import kernels_must_run
from tests.support.oracle import detached, gradients

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def twice(x, uses_norm=True):
    """The squares make backward need what a checkpoint computes again."""
    calls = [fusednorm.add_rms_norm(x, None, 64, dropout_p=0.5) for _ in range(2)]
    return tuple((summed + 0 * out if uses_norm else summed).square() for out, summed in calls)


def assert_differ(first, second):
    assert 0.4 < ((first == 0) == (second == 0)).double().mean() < 0.6


WRAPPERS = {
    "eager": lambda f: f,
    "checkpoint": lambda f: functools.partial(checkpoint, f, use_reentrant=False),
    "reentrant": lambda f: functools.partial(checkpoint, f, use_reentrant=True),
    "compiled": lambda f: torch.compile(f, fullgraph=True),
    "checkpoint_of_compiled": lambda f: functools.partial(
        checkpoint, torch.compile(f, fullgraph=True), use_reentrant=True
    ),
    "compiled_checkpoint": lambda f: torch.compile(
        lambda x: checkpoint(f, x, use_reentrant=False), fullgraph=True
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_call_has_its_own_mask_and_backward_has_forwards(device, wrapper):
    x, function = torch.ones(32, 64, device=device, requires_grad=True), WRAPPERS[wrapper](twice)
    torch.manual_seed(1)
    with kernels_must_run():
        first, second = function(x)
    assert_differ(first, second)
    assert_differ(first, function(x)[0])
    with kernels_must_run():
        (first + 3 * second).sum().backward()
    assert torch.equal(x.grad, 2 * first + 6 * second)
    torch.manual_seed(1)
    assert torch.equal(function(x)[0], first)


def test_the_compiled_formula_has_the_kernels_mask(device):
    """A gradient of the sum alone comes from the formula."""
    x = torch.ones(32, 64, device=device, requires_grad=True)
    with kernels_must_run():
        out = torch.compile(twice, fullgraph=True)(x, False)[0]
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], 2 * out)


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_its_own_mask(device):
    x, graph = torch.ones(32, 64, device=device), torch.cuda.CUDAGraph()
    twice(x)
    with kernels_must_run(), torch.cuda.graph(graph):
        outputs = twice(x)
    replays = []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        graph.replay()
        replays.append(outputs[0].clone())
    assert_differ(*outputs)
    assert_differ(*replays[:2])
    assert torch.equal(replays[0], replays[2])


def test_vmap_obeys_its_randomness(device):
    x = torch.ones(2, 32, 64, device=device)
    assert_differ(*torch.vmap(twice, randomness="different")(x)[0])
    assert torch.equal(*torch.vmap(twice, randomness="same")(x)[0])
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(twice)(x)


def test_an_exported_program_draws_anew(device):
    class Twice(torch.nn.Module):
        def forward(self, x):
            return twice(x)

    x = torch.ones(32, 64, device=device)
    program = torch.export.export(Twice(), (x,))
    results = []
    for each in (program, program.run_decompositions(fusednorm.decompositions())):
        torch.manual_seed(1)
        results.append(each.module()(x)[0])
        assert_differ(results[-1], each.module()(x)[0])
    assert torch.equal(*results)


@pytest.mark.parametrize("fusion", ["dropout_layer_scale", "damped_dropout"])
def test_the_fallback_has_the_kernels_mask(without_kernels, fusion):
    call = make_call(fusion, (3, 5, 21), FP32, "cpu").requiring_grad()
    outputs, upstream = call(), random_upstream(call)
    results = detached(outputs) | gradients(outputs, upstream, call.tensors)
    assert_matches_formula(call, upstream, results)


@pytest.mark.parametrize("budget", [0.0, 0.1, 0.5])
def test_backward_has_forwards_mask_under_a_memory_budget(device, budget):
    x = torch.ones(32, 64, device=device, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget), kernels_must_run():
        function = torch.compile(twice, fullgraph=True)
        torch.manual_seed(1)
        first, second = function(x)
        (first + 3 * second).sum().backward()
        torch.manual_seed(1)
        assert torch.equal(function(x)[0], first)
    assert_differ(first, second)
    assert torch.equal(x.grad, 2 * first + 6 * second)
