"""torch.compile."""

import pytest
import torch
from torch import nn

import fusednorm
from tests.integration.calls import (
    as_function,
    assert_runs_kernels_rightly,
    differentiate,
    every_fusion,
    small_call,
    tensors_of,
)
from tests.support import compare, oracle
from tests.support.calls import BF16, FP32, FUSIONS
from tests.support.launches import kernels_must_run

pytestmark = pytest.mark.usefixtures("fresh_compiler")
aten = torch.ops.aten
CAST = torch.ops.prims.convert_element_type.default


@every_fusion
def test_one_dynamic_graph_serves_every_batch_and_length(device, fusion):
    call = small_call(fusion, device, BF16, (4, 6, 16))
    compiled = torch.compile(as_function(call), backend="aot_eager", fullgraph=True, dynamic=True)
    assert_runs_kernels_rightly(compiled, call)
    with torch.compiler.set_stance("fail_on_recompile"):
        frames = {"frame_seqlen": 2} if "frame_seqlen" in call.options else {}
        larger = small_call(fusion, device, BF16, (5, 14, 16), **frames)
        assert_runs_kernels_rightly(compiled, larger)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_gives_the_eager_bits_for_every_fusion(device, dynamic):
    calls = [small_call(fusion, device, BF16).requiring_grad() for fusion in FUSIONS]
    functions, arguments = list(map(as_function, calls)), list(map(tensors_of, calls))

    def everything(arguments):
        return [out for f, tensors in zip(functions, arguments, strict=True) for out in f(*tensors)]

    leaves = [tensor for tensors in arguments for tensor in tensors if tensor.requires_grad]
    expected = everything(arguments)
    upstream = [torch.randn_like(out) for out in expected]
    with kernels_must_run():
        got = torch.compile(everything, fullgraph=True, dynamic=dynamic)(arguments)
    with kernels_must_run():
        got += torch.autograd.grad(got, leaves, upstream)
    expected += torch.autograd.grad(expected, leaves, upstream)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_another_rank_width_and_layout_recompile_rightly(device):
    def norm(x, weight):
        return fusednorm.rms_norm(x, weight.shape, weight)

    compiled = torch.compile(norm, fullgraph=True)
    for x in (torch.randn(4, 32), torch.randn(2, 3, 40), torch.randn(17, 5).t()):
        x, weight = x.to(device), torch.randn(x.shape[-1], device=device)
        with kernels_must_run():
            got = compiled(x, weight)
        assert torch.equal(got, norm(x, weight))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_rows_may_depend_on_data(device):
    def norm_of_some(x, keep):
        return fusednorm.add_rms_norm(x[keep], x[keep] * 2, 16)

    x = torch.randn(6, 16, device=device)
    keep = torch.arange(6, device=device) % 3 > 0
    with kernels_must_run():
        got = torch.compile(norm_of_some, backend="aot_eager", fullgraph=True)(x, keep)
    torch.testing.assert_close(got, norm_of_some(x, keep), rtol=0, atol=0)


def test_modules_and_functions_compile_whole(device):
    layer, rms = fusednorm.LayerNorm((3, 8), weight_offset=1.0), fusednorm.RMSNorm(8, bias=True)
    ada, gated = fusednorm.AdaLayerNorm(8), fusednorm.GatedRMSNorm(8, group_size=4)
    modules = nn.ModuleList([layer, rms, ada, gated]).to(device)

    def model(x):
        normed, summed = rms(layer(x), x)
        x = gated(ada(normed, summed, x), x)
        x = fusednorm.LayerNormFunction.apply(x, (3, 8), layer.weight, layer.bias, 1e-5)
        return fusednorm.RMSNormFunction.apply(x, (8,), rms.weight, None)

    x, upstream = torch.randn(2, 2, 3, 8, device=device)
    results = []
    for function in (torch.compile(model, backend="aot_eager", fullgraph=True), model):
        with kernels_must_run():
            out = function(x)
        results.append((out, torch.autograd.grad(out, list(modules.parameters()), upstream)))
    torch.testing.assert_close(*results)


@every_fusion
def test_the_fallback_compiles_whole(without_kernels, fusion):
    call = small_call(fusion, "cpu")
    compiled = torch.compile(as_function(call), backend="aot_eager", fullgraph=True)
    upstream = compare.random_upstream(call)
    compare.assert_matches_formula(call, upstream, differentiate(compiled, call, upstream))


def test_a_bad_argument_is_still_named(device):
    compiled = torch.compile(fusednorm.rms_norm, backend="aot_eager")
    with pytest.raises(RuntimeError, match=r"weight has shape \[4\]"):
        compiled(torch.ones(2, 8, device=device), 8, torch.ones(4, device=device))


def test_transforms_compile(device):
    call = small_call("layer", device)
    x, weight, bias = tensors_of(call)

    def loss(weight, x):
        return as_function(call)(x, weight, bias)[0].sin().sum()

    per_sample = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))
    with kernels_must_run():
        got = torch.compile(per_sample, backend="aot_eager", fullgraph=True)(weight, x)
    torch.testing.assert_close(got, per_sample(weight, x))


def test_compiled_autograd(device):
    call = small_call("add_layer", device).requiring_grad()
    upstream = compare.random_upstream(call)
    outputs = call()
    compiler = torch.compile(backend="aot_eager")
    with torch._dynamo.compiled_autograd._enable(compiler), kernels_must_run():
        gradients = oracle.gradients(outputs, upstream, call.tensors)
    compare.assert_matches_formula(call, upstream, oracle.detached(outputs) | gradients)


def test_compiled_autograd_captures_equal_steps_once(device):
    from torch._dynamo.utils import counters

    call = small_call("add_layer", device).requiring_grad()
    upstream, before = compare.random_upstream(call), counters["compiled_autograd"]["captures"]
    for step in range(12):
        # Other calls in between leave other bytes on the stack.
        fusednorm.group_norm(torch.randn(2, 4, step + 1, device=device), 2, eps=step / 7)
        outputs = call()
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            oracle.gradients(outputs, upstream, call.tensors)
    assert counters["compiled_autograd"]["captures"] - before == 1


@pytest.mark.gpu
def test_reduce_overhead_replays_with_new_inputs(device):
    from torch._dynamo.utils import counters

    skips = counters["inductor"]["cudagraph_skips"]
    call = small_call("add_ada", device, BF16)
    compiled = torch.compile(as_function(call), mode="reduce-overhead", fullgraph=True)
    with kernels_must_run():
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            call = small_call("add_ada", device, BF16)
            upstream = compare.random_upstream(call)
            compare.assert_matches_formula(call, upstream, differentiate(compiled, call, upstream))
    assert counters["inductor"]["cudagraph_skips"] == skips


def inductor_graphs(function, *leaves):
    """Trains one step. Returns the results and the operators left in each of Inductor's graphs."""
    graphs = []

    def record(graph):
        graphs.append([node.target for node in graph.nodes if node.op == "call_function"])

    with torch._inductor.config.patch(post_grad_custom_post_pass=record), kernels_must_run():
        results = step(torch.compile(function, fullgraph=True), leaves)
    return results, graphs


def step(function, leaves):
    outputs = function(*leaves)
    torch.manual_seed(1)
    upstream = [torch.randn_like(out) for out in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, upstream)


def random_leaves(device, *specs):
    return [torch.randn(s, dtype=dtype, device=device, requires_grad=True) for s, dtype in specs]


@pytest.mark.parametrize("branch_dtype", [FP32, BF16], ids=["one dtype", "autocast"])
def test_inductor_folds_the_adds_and_casts_around_a_norm(device, branch_dtype):
    def unfused(branch, stream, weight):
        summed = stream + branch
        return fusednorm.layer_norm(summed, 32, weight).to(branch_dtype), summed

    def fused(branch, stream, weight):
        return fusednorm.add_layer_norm(branch, stream, 32, weight)

    leaves = random_leaves(device, ((6, 32), branch_dtype), ((6, 32), FP32), (32, FP32))
    results, (forward, backward) = inductor_graphs(unfused, *leaves)
    assert not {aten.add.Tensor, CAST} & {*forward, *backward}
    torch.testing.assert_close(results, step(fused, leaves), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_keeps_transposed_heads_and_the_adds_around_a_rotation(device, dynamic):
    cos, sin = torch.randn(2, 5, 16, device=device)

    def rotated(a, b, weight):
        summed = a + b
        heads_first = fusednorm.rms_norm_rope(
            summed.transpose(1, 2), weight, cos, sin, rotary_dim=16
        )
        tokens_first = fusednorm.rms_norm_rope(
            summed, weight, cos[:, None], sin[:, None], rotary_dim=16
        )
        return heads_first, tokens_first.to(BF16), summed

    leaves = random_leaves(device, ((2, 5, 3, 32), FP32), ((2, 5, 3, 32), FP32), (32, FP32))
    with kernels_must_run():
        got = step(torch.compile(rotated, fullgraph=True, dynamic=dynamic), leaves)
    torch.testing.assert_close(got, step(rotated, leaves), check_stride=True)


def test_inductor_leaves_adds_that_it_must_not_fold(device):
    def awkward(a, b, row):
        early = a + b
        early_scale = early.mean(1)
        transposed = a.mT + b.mT
        weight = row * 2
        return (
            fusednorm.adaln_modulate(early, early_scale),
            fusednorm.rms_norm(a + row, 8, weight),
            fusednorm.rms_norm(torch.add(a, b, alpha=3), 8),
            fusednorm.layer_norm(b + a, 8, dim=1),
            fusednorm.rms_norm(transposed, 8),
            transposed,
        )

    leaves = random_leaves(device, ((2, 8, 8), FP32), ((2, 8, 8), FP32), (8, FP32))
    results, (forward, _) = inductor_graphs(awkward, *leaves)
    assert forward.count(aten.add.Tensor) == 5
    torch.testing.assert_close(results, step(awkward, leaves))
