"""Higher derivatives, forward mode, torch.func and the public Functions."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad

import fusednorm
from tests.integration.calls import (
    as_function,
    assert_as_accurate_as_formula,
    assert_runs_kernels_rightly,
    every_fusion,
    fixed_noise,
    small_call,
    tensors_of,
)
from tests.support.calls import BF16, DTYPES
from tests.support.launches import kernels_must_run, recorded_launches


def as_loss(function):
    def loss(*tensors):
        return sum((out.square() * fixed_noise(out)).sum() for out in function(*tensors))

    return loss


def noise(tensors, seed=1):
    return tuple(fixed_noise(tensor, seed + index) for index, tensor in enumerate(tensors))


def as_leaves(tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


@every_fusion
def test_gradient_penalty(device, fusion):
    def experiment(function, tensors):
        leaves = as_leaves(tensors)
        first = torch.autograd.grad(as_loss(function)(*leaves), leaves, create_graph=True)
        return first, torch.autograd.grad(sum(grad.square().sum() for grad in first), leaves)

    with kernels_must_run():
        assert_as_accurate_as_formula(experiment, small_call(fusion, device))


@every_fusion
def test_gradgradcheck_in_float64(without_kernels, fusion):
    call = small_call(fusion, "cpu", torch.float64, (2, 4, 5))
    function, leaves = as_function(call), as_leaves(tensors_of(call))
    assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, check_fwd_over_rev=True, fast_mode=True)


@every_fusion
def test_forward_mode(device, fusion):
    def experiment(function, tensors):
        with forward_ad.dual_level():
            outputs = function(*map(forward_ad.make_dual, tensors, noise(tensors)))
            return [tuple(forward_ad.unpack_dual(out)) for out in outputs]

    assert_as_accurate_as_formula(experiment, small_call(fusion, device))


@every_fusion
def test_nested_jvp(device, fusion):
    def experiment(function, tensors):
        def slope(*tensors):
            return func.jvp(function, tensors, directions)[1]

        directions = noise(tensors)
        return func.jvp(slope, tensors, noise(tensors, 20))

    assert_as_accurate_as_formula(experiment, small_call(fusion, device))


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_hessian(device, outer, inner):
    def experiment(function, tensors):
        weights = fixed_noise(tensors[0])
        return outer(inner(lambda x: (function(x, *tensors[1:])[0] * weights).sum()))(tensors[0])

    assert_as_accurate_as_formula(experiment, small_call("layer", device, shape=(1, 2, 8)))


@every_fusion
def test_func_grad(device, fusion):
    def experiment(function, tensors):
        return func.grad(as_loss(function), argnums=tuple(range(len(tensors))))(*tensors)

    with kernels_must_run():
        assert_as_accurate_as_formula(experiment, small_call(fusion, device))


@every_fusion
@pytest.mark.parametrize("batched", ["first", "last", "all"])
def test_vmap_equals_a_loop(device, fusion, batched):
    samples = [tensors_of(small_call(fusion, device, BF16)) for _ in range(3)]
    function, count = as_function(small_call(fusion, device)), len(samples[0])
    chosen = {"first": [0], "last": [count - 1], "all": range(count)}[batched]
    dims = tuple(1 if index in chosen else None for index in range(count))
    samples = [[s[i] if i in chosen else samples[0][i] for i in range(count)] for s in samples]
    stacked = [
        torch.stack(column, 1) if dim else column[0]
        for column, dim in zip(zip(*samples, strict=True), dims, strict=True)
    ]
    with kernels_must_run():
        got = func.vmap(function, dims)(*stacked)
    looped = zip(*(function(*sample) for sample in samples), strict=True)
    torch.testing.assert_close(got, tuple(map(torch.stack, looped)))


@every_fusion
def test_per_sample_gradients(device, fusion):
    def experiment(function, tensors):
        weights = fixed_noise(tensors[0])

        def loss(*tensors):
            return sum((out.square() * weights).sum() for out in function(*tensors))

        batch = torch.stack(noise([tensors[0]] * 3))
        gradient = func.grad(loss, argnums=tuple(range(len(tensors))))
        return func.vmap(gradient, (0,) + (None,) * (len(tensors) - 1))(batch, *tensors[1:])

    with kernels_must_run():
        assert_as_accurate_as_formula(experiment, small_call(fusion, device))


@every_fusion
def test_backward_through_vmap(device, fusion):
    def experiment(function, tensors):
        leaves = as_leaves([torch.stack(noise([tensors[0]] * 3)), *tensors[1:]])
        mapped = func.vmap(function, (0,) + (None,) * (len(tensors) - 1))
        return torch.autograd.grad(as_loss(mapped)(*leaves), leaves)

    with kernels_must_run():
        assert_as_accurate_as_formula(experiment, small_call(fusion, device))


@every_fusion
def test_batched_output_gradients(device, fusion):
    def experiment(function, tensors):
        leaves = as_leaves(tensors)
        outputs = function(*leaves)
        upstream = [torch.stack(noise([out] * 3)) for out in outputs]
        return torch.autograd.grad(outputs, leaves, upstream, is_grads_batched=True)

    assert_as_accurate_as_formula(experiment, small_call(fusion, device))


def test_functionalize(device):
    def experiment(function, tensors):
        return func.functionalize(function)(*tensors)

    assert_as_accurate_as_formula(experiment, small_call("add_ada", device))


def through_public_function(call):
    shape = call.options.get("normalized_shape", (call.x.shape[-1],))
    if call.function == "layer_norm":
        return lambda x, w, b: (fusednorm.LayerNormFunction.apply(x, shape, w, b, 1e-5),)
    return lambda x, w: (fusednorm.RMSNormFunction.apply(x, shape, w, None),)


@pytest.mark.parametrize("fusion", ["layer", "rms"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("spelling", ["C", "LC"])
def test_public_functions(device, fusion, dtype, spelling):
    operands = {"weight": spelling, "bias": spelling if fusion == "layer" else None}
    call = small_call(fusion, device, dtype, operands=operands)
    call = call.with_options(normalized_shape=call.tensors["weight"].shape)
    function = through_public_function(call)
    assert_runs_kernels_rightly(lambda *tensors: (function(*tensors)[0].mul_(1),), call)


@pytest.mark.parametrize("fusion", ["layer", "rms"])
def test_public_functions_have_higher_derivatives_and_transform(device, fusion):
    call = small_call(fusion, device, torch.float64, (2, 2, 5))
    function, leaves = through_public_function(call), as_leaves(tensors_of(call))
    with recorded_launches() as launches:
        assert torch.autograd.gradcheck(function, leaves, check_forward_ad=True, fast_mode=True)
        assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)
    assert not launches
    expected = torch.autograd.grad(as_loss(function)(*leaves), leaves[0])[0]
    torch.testing.assert_close(func.grad(as_loss(function))(*leaves), expected)
