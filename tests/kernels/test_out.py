"""`out=` and `residual_out=`, as serving engines call them."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fusednorm
from fusednorm._op import overlap
from tests.support.calls import BF16, FP32, make_call
from tests.support.compare import assert_matches_formula, assert_same_bits
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run, recorded_launches
from tests.support.layouts import LAYOUTS
from tests.support.memory import pytorch_activity
from tests.support.pairs import in_pairs

FUSIONS = ("layer", "rms", "layer_silu", "add_rms", "layer_scale", "dropout", "channel_layer")


def over_its_inputs(call):
    given = {"out": call.x} | (
        {"residual_out": call.tensors["residual"]} if "residual" in call.tensors else {}
    )
    return call.with_options(**given), list(given.values())


@in_every_family(*FUSIONS, combined=True)
def test_results_may_replace_the_inputs(case):
    call = case.call(BF16)
    expected, (call, targets) = call(), over_its_inputs(call)
    with kernels_must_run():
        results = call()
    assert all(a is b for a, b in zip(results.values(), targets, strict=True))
    assert_same_bits(results, expected)


@in_pairs(
    shape=[(3, 8, 48), (2, 5, 1), (1, 1, 77)],
    fusion=FUSIONS,
    layout=[name for name in LAYOUTS if not name.startswith("one_")],
)
def test_outputs_may_have_any_strides(device, fusion, layout, shape):
    call = make_call(fusion, shape, BF16, device)
    names = ["out", "residual_out"][: 1 + ("residual" in call.tensors)]
    given = {name: LAYOUTS[layout](torch.zeros_like(call.x)) for name in names}
    with kernels_must_run():
        assert_matches_formula(call, {}, call.with_options(**given)())
    for tensor in given.values():  # The gaps still hold NaN.
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        assert int(whole.isfinite().sum()) == tensor.numel()
    strided = call.mapped(LAYOUTS[layout], ["x", "residual"])
    assert_matches_formula(call, {}, over_its_inputs(strided)[0]())


@pytest.mark.parametrize("layout", [None, "chunk"])
def test_normalized_shape_may_have_several_dimensions(device, layout):
    call = make_call("add_rms", (3, 4, 8), FP32, device, operands={"weight": "LC"})
    call = call.with_options(normalized_shape=(4, 8))
    copy = call.mapped(LAYOUTS.get(layout, torch.clone))
    assert_matches_formula(call, {}, over_its_inputs(copy)[0]())
    mixed = call.mapped(torch.clone).mapped(LAYOUTS["chunk"], ["residual"])
    with kernels_must_run():
        assert_matches_formula(call, {}, over_its_inputs(mixed)[0]())


def test_rows_may_need_more_strides_than_the_kernels_have(device):
    x, residual = torch.randn(2, 3, 3, 3, 3, 8, device=device)[:, :2, :2, :2, :2]
    expected = fusednorm.add_rms_norm(x, residual, 8)
    fusednorm.add_rms_norm(x, residual, 8, out=x, residual_out=residual)
    torch.testing.assert_close((x, residual), expected)


def test_a_compiler_may_share_the_memory_of_a_clone(device):
    def block(x):
        h = x @ x
        first = fusednorm.add_rms_norm(h, x, 8, residual_out=h.clone())
        h = x @ x.t()
        stream = h.clone()
        return first, fusednorm.add_rms_norm(h, stream, 8, out=h, residual_out=stream)

    x = torch.randn(8, 8, device=device)
    torch.testing.assert_close(torch.compile(block, fullgraph=True)(x), block(x))
    with pytest.raises(ValueError, match="out overlaps residual"):
        torch.compile(lambda x, r: fusednorm.add_rms_norm(x, r, 8, out=r))(x, x + 1)


def test_one_output_may_be_given_alone(device):
    call = make_call("add_rms", (2, 3, 64), BF16, device, residual_dtype=FP32)
    expected = call()
    for name, result in (("out", "out"), ("residual_out", "summed")):
        target = torch.empty_like(expected[result])
        results = call.with_options(**{name: target})()
        assert results[result] is target
        assert_same_bits(results, expected)


def test_nothing_is_allocated_and_autograd_sees_the_write(device):
    call, _ = over_its_inputs(make_call("add_rms", (2, 8, 256), BF16, device))
    product = (call.x * torch.ones_like(call.x, requires_grad=True)).sum()
    with kernels_must_run(), pytorch_activity(device) as activity:
        call()
    assert (activity.allocated, activity.work) == (0, [])
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        product.backward()


def test_autocast_leaves_the_dtype_alone(device):
    x = torch.randn(4, 32, dtype=BF16, device=device)
    expected = fusednorm.layer_norm(x, 32)
    with torch.autocast(device, BF16):
        assert torch.equal(fusednorm.layer_norm(x, 32, out=x), expected)


def test_a_copy_on_write_tensors_source_is_spared(device):
    x = torch.randn(4, 32, device=device)
    before = x.clone()
    assert torch.equal(
        fusednorm.rms_norm(x, 32, out=x._lazy_clone()), fusednorm.rms_norm(before, 32)
    )
    assert torch.equal(x, before)


def test_slices_of_one_buffer_may_interleave(device):
    x, residual, out, summed = torch.randn(6, 4, 32, device=device).unbind(1)
    expected = fusednorm.add_rms_norm(x, residual, 32)
    got = fusednorm.add_rms_norm(x, residual, 32, out=out, residual_out=summed)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


FORBIDDEN = {
    "out overlaps residual": lambda m: {"out": m[8:16]},
    "out overlaps input": lambda m: {"out": m[:8].t()},
    "residual_out overlaps input": lambda m: {"residual_out": m[:8]},
    "residual_out overlaps residual": lambda m: {"residual_out": m[9:17]},
    "out overlaps weight": lambda m: {"out": m[24:32]},
    "out overlaps residual_out": lambda m: {"out": m[16:24], "residual_out": m[16:24]},
    "out overlaps itself": lambda m: {"out": m[16:17].expand(8, 8)},
    r"out has shape \[4, 8\]": lambda m: {"out": m[16:20]},
    "residual_out has shape .* torch.float16": lambda m: {"residual_out": m[:8].half()},
    "out must be a tensor": lambda m: {"out": []},
    "out= records no gradient": lambda m: {"out": m[16:24], "bias": m[0].clone().requires_grad_()},
}


@pytest.mark.parametrize("message", FORBIDDEN)
def test_what_is_forbidden_is_refused_before_anything_is_written(device, message):
    memory = torch.randn(32, 8, device=device)
    before = memory.clone()
    with recorded_launches() as names, pytest.raises(ValueError, match=f"add_rms_norm: {message}"):
        fusednorm.add_rms_norm(
            memory[:8], memory[8:16], 8, memory[31], **FORBIDDEN[message](memory)
        )
    assert not names
    assert torch.equal(memory, before)


def test_a_residual_that_is_the_input_cannot_be_overwritten(device):
    x = torch.randn(4, 8, device=device)
    with pytest.raises(ValueError, match="out overlaps residual"):
        fusednorm.add_rms_norm(x, x, 8, out=x)


views = st.tuples(*[st.tuples(st.integers(1, 4), st.integers(0, 12))] * 2, st.integers(0, 20))


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(views, views)
def test_no_overlap_goes_unnoticed(first, second):
    addresses = torch.arange(100)
    a, b = (addresses.as_strided(*zip(*view[:2], strict=True), view[2]) for view in (first, second))
    assert overlap.may_overlap(a, b) or not torch.isin(a.flatten(), b.flatten()).any()
    assert overlap.overlaps_itself(a) or len(a.unique()) == a.numel()


def serve(x, residual, weight):
    fusednorm.add_rms_norm(x, residual, 64, weight, out=x, residual_out=residual)
    return fusednorm.layer_norm(x, 64, weight, out=x)


class Serve(torch.nn.Module):
    def forward(self, x, residual, weight):
        return serve(x, residual, weight)


def captured(example):
    graph, static = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in example]
    with torch.cuda.graph(graph):
        serve(*static)

    def replay(*tensors):
        torch._foreach_copy_(static, tensors)
        graph.replay()
        torch._foreach_copy_(tensors, static)
        return tensors[0]

    return replay


TOOLS = {
    "compile": lambda example: torch.compile(serve, fullgraph=True),
    "dynamic": lambda example: torch.compile(serve, fullgraph=True, dynamic=True),
    "export": lambda example: torch.export.export(Serve(), example).module(),
    "trace": functools.partial(torch.jit.trace, serve, check_trace=False),
    "fx": lambda example: torch.fx.symbolic_trace(serve),
    "vmap": lambda example: torch.vmap(serve, in_dims=(0, 0, None)),
    "graph": captured,
}


@pytest.mark.parametrize(
    "tool", [pytest.param(t, marks=[pytest.mark.gpu] * (t == "graph")) for t in TOOLS]
)
def test_tools_keep_the_writes(device, tool):
    tensors = list(make_call("add_rms", (2, 8, 64), BF16, device).tensors.values())
    example, expected = ([tensor.clone() for tensor in tensors] for _ in range(2))
    serve(*expected)
    torch.compiler.reset()
    with kernels_must_run():
        function = TOOLS[tool](tuple(example))
        out = function(*tensors)
    torch.testing.assert_close([out, *tensors], [expected[0], *expected], rtol=0, atol=0)
    if tool == "compile":
        with pytorch_activity(device) as activity:
            function(*tensors)
        assert activity.allocated == 0


def test_the_fallback_writes_and_refuses_alike():
    x, residual = torch.randn(2, 4, 8, dtype=torch.float64)
    expected = fusednorm.add_layer_norm(x, residual, 8)
    with pytest.raises(ValueError, match="out overlaps residual"):
        fusednorm.add_layer_norm(x, residual, 8, out=residual)
    fusednorm.add_layer_norm(x, residual, 8, out=x, residual_out=residual)
    torch.testing.assert_close((x, residual), expected, rtol=0, atol=0)
