"""GroupNorm under PyTorch's machinery."""

import copy

import pytest
import torch
from torch.testing import assert_close

import fusednorm
from tests.integration.calls import (
    AsModule,
    as_function,
    assert_as_accurate_as_formula,
    assert_runs_kernels_rightly,
    differentiate,
    tensors_of,
)
from tests.integration.test_operator import BACKWARD, NORM, leaves, operator_calls
from tests.kernels.test_groups import EVERY_OPERAND, both_formats
from tests.support import compare
from tests.support.calls import BF16, FP32, make_group_call
from tests.support.launches import Kernel, kernels_must_run


def fused_call(device, dtype=BF16, last=False, shape=(2, 12, 4, 6)):
    return make_group_call(shape, 3, dtype, device, EVERY_OPERAND, last, activation="silu")


@both_formats
def test_the_fallback_matches_the_formula_and_keeps_the_format(without_kernels, last):
    call = fused_call("cpu", last=last)
    upstream = compare.random_upstream(call)
    results = differentiate(as_function(call), call, upstream)
    compare.assert_matches_formula(call, upstream, results)
    assert results["out"].stride() == call.x.stride()


@both_formats
def test_opcheck(device, last):
    arguments = operator_calls(fused_call(device, last=last))
    with kernels_must_run():
        torch.library.opcheck(NORM, leaves(arguments[NORM], True))
        torch.library.opcheck(BACKWARD, leaves(arguments[BACKWARD], False))


@both_formats
def test_one_compiled_graph_serves_every_size(device, fresh_compiler, last):
    call = fused_call(device, last=last)
    compiled = torch.compile(as_function(call), fullgraph=True, dynamic=True)
    assert_runs_kernels_rightly(compiled, call)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_runs_kernels_rightly(compiled, fused_call(device, BF16, last, (5, 12, 7, 8)))


def test_export_and_decompositions(device):
    call = fused_call(device, FP32)
    program = torch.export.export(AsModule(as_function(call)), tensors_of(call))
    assert_runs_kernels_rightly(program.module(), fused_call(device, FP32))
    portable = program.run_decompositions(fusednorm.decompositions())
    assert not [node for node in portable.graph.nodes if "fusednorm" in str(node.target)]
    assert_close(portable.module()(*tensors_of(call)), program.module()(*tensors_of(call)))


def test_second_derivatives_and_transforms(device):
    def experiment(function, tensors):
        def loss(*tensors):
            return function(*tensors)[0].square().sum()

        inputs = [tensor.detach().requires_grad_() for tensor in tensors]
        grads = torch.autograd.grad(loss(*inputs), inputs, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in grads), inputs)
        mapped = torch.vmap(torch.func.grad(loss), (0, *[None] * 5))
        return second, mapped(torch.stack([tensors[0], -tensors[0]]), *tensors[1:])

    with kernels_must_run():
        assert_as_accurate_as_formula(experiment, fused_call(device, FP32))


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_autocast_gives_torchs_dtype_unless_something_is_fused(device, dtype):
    x = torch.randn(2, 8, 5, device=device, dtype=dtype)
    with torch.autocast(device, BF16), kernels_must_run():
        assert fusednorm.group_norm(x, 2).dtype == torch.nn.functional.group_norm(x, 2).dtype
        assert fusednorm.instance_norm(x).dtype == torch.nn.functional.instance_norm(x).dtype
        assert fusednorm.group_norm(x, 2, activation="silu").dtype == dtype


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_module_is_torchs_with_options(device):
    theirs = torch.nn.GroupNorm(2, 8, device=device)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = fusednorm.GroupNorm(2, 8, device=device, activation="silu")
    ours.load_state_dict(theirs.state_dict())
    x, time = torch.randn(3, 8, 5, device=device), torch.randn(3, 8, device=device)
    expected = torch.nn.functional.silu(theirs(x + time[..., None]))
    for module in (copy.deepcopy(ours), torch.jit.script(ours), torch.jit.trace(ours, (x, time))):
        with kernels_must_run():
            assert_close(module(x, time), expected)
    assert repr(ours) == repr(theirs)[:-1] + ", activation='silu')"
    kernel = Kernel.parse(fusednorm.explain(x, num_groups=2))
    assert kernel.is_group and kernel.is_forward and kernel.format == x.dtype
