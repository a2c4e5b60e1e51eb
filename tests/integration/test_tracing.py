"""Every tracer records the maths, never the values that it happened to see."""

import io

import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx

import fusednorm
from fusednorm._build import extension as build
from fusednorm.compat import apex, liger, sana, unicore
from tests.integration.calls import (
    AsModule,
    OfTuple,
    as_function,
    assert_runs_kernels_rightly,
    differentiate,
    every_fusion,
    small_call,
    tensors_of,
)
from tests.stored.write import EveryOperator
from tests.support import compare
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run


def saved_and_loaded(program):
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    buffer.seek(0)
    return torch.export.load(buffer)


@every_fusion
@pytest.mark.parametrize("strict", [False, True], ids=["python", "dynamo"])
def test_an_exported_program_trains_on_a_new_batch(device, fresh_compiler, fusion, strict):
    call = small_call(fusion, device, BF16)
    batch = Dim("batch")
    shapes = tuple({0: batch} if tensor.dim() > 1 else None for tensor in tensors_of(call))
    program = torch.export.export(
        OfTuple(as_function(call)), (tensors_of(call),), dynamic_shapes=(shapes,), strict=strict
    )
    loaded = saved_and_loaded(program).module()
    call = small_call(fusion, device, BF16, (5, 6, 16))
    assert_runs_kernels_rightly(lambda *tensors: loaded(tensors), call)


@every_fusion
def test_an_exported_program_runs_where_the_kernels_cannot(device, fusion):
    from torch.export.passes import move_to_device_pass

    call = small_call(fusion, device)
    program = torch.export.export(AsModule(as_function(call)), tensors_of(call))
    program = move_to_device_pass(program.run_decompositions(), "cpu")
    assert "fusednorm.norm" in program.graph_module.code
    if device == "cpu":
        build.install(None)
    call = small_call(fusion, "cpu")
    upstream = compare.random_upstream(call)
    compare.assert_matches_formula(call, upstream, differentiate(program.module(), call, upstream))


@every_fusion
@pytest.mark.parametrize("mode", ["real", "symbolic"])
def test_make_fx(device, fusion, mode):
    call = small_call(fusion, device, BF16)
    traced = make_fx(as_function(call), tracing_mode=mode)(*tensors_of(call))
    assert_runs_kernels_rightly(traced, small_call(fusion, device, BF16))


def test_make_fx_records_backward(device):
    call, other = small_call("add_ada", device), small_call("add_ada", device)
    upstream = compare.random_upstream(call)

    def train(*tensors):
        return differentiate(as_function(call), call.with_tensors(**tensors[0]), upstream)

    traced = make_fx(train)(call.tensors)
    assert "fusednorm.norm_backward" in traced.code
    with kernels_must_run():
        results = traced(other.tensors)
    compare.assert_matches_formula(other, upstream, results)


@every_fusion
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning")
def test_jit_trace(device, fusion):
    call = small_call(fusion, device, BF16)
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.trace(as_function(call), tensors_of(call)), buffer)
    buffer.seek(0)
    loaded = torch.jit.load(buffer)

    def run(*tensors):
        result = loaded(*tensors)
        return result if isinstance(result, tuple) else (result,)

    assert_runs_kernels_rightly(run, small_call(fusion, device, BF16, (5, 6, 16)))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fusednorm.LayerNorm(16, weight_offset=1.0)
        self.rms = fusednorm.RMSNorm(16)
        self.channel = fusednorm.LayerNorm(6, dim=1)
        self.ada = fusednorm.AdaLayerNorm(16)
        self.gated = fusednorm.GatedRMSNorm(16, group_size=8)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, x):
        normed, summed = self.rms(self.layer(x), x)
        x, summed = fusednorm.add_adaln_modulate(normed, summed, x, branch_scale=x)
        return self.channel(self.gated(self.ada(x, summed), normed))


def test_symbolic_trace(device):
    block = Block().to(device)
    traced = torch.fx.symbolic_trace(block)
    x = torch.randn(2, 6, 16, device=device)
    with kernels_must_run():
        got = traced(x)
    assert torch.equal(got, block(x))


@pytest.mark.parametrize("dynamo", [True, False], ids=["export", "torchscript"])
def test_onnx_export_holds_only_standard_operators(device, tmp_path, dynamo):
    pytest.importorskip("onnxscript", reason="ONNX export needs the onnx and onnxscript packages")
    import onnx.reference

    block, path = Block().to(device).eval(), str(tmp_path / "block.onnx")
    example, x = torch.randn(2, 2, 6, 16, device=device)
    torch.onnx.export(block, (example,), path, dynamo=dynamo, input_names=["x"], opset_version=18)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    (got,) = onnx.reference.ReferenceEvaluator(model).run(None, {"x": x.cpu().numpy()})
    with torch.no_grad():
        ours = block(x).cpu()
        exact = block.double()(x.double()).cpu()
    allowed = 2 * (ours - exact).abs().max() + 8 * torch.finfo().eps * exact.abs().max()
    assert (torch.from_numpy(got) - exact).abs().max() <= allowed


@pytest.mark.parametrize("dynamo", [True, False], ids=["export", "torchscript"])
@pytest.mark.parametrize(
    ("build", "node"),
    [
        (fusednorm.LayerNorm, "LayerNormalization"),
        (fusednorm.RMSNorm, "RMSNormalization"),
        (apex.FusedLayerNorm, "LayerNormalization"),
        (liger.LigerLayerNorm, "LayerNormalization"),
        (liger.LigerRMSNorm, "RMSNormalization"),
        (unicore.RMSNorm, "RMSNormalization"),
        (sana.RMSNorm, "RMSNormalization"),
    ],
    ids=lambda value: getattr(value, "__module__", "").rpartition(".")[2] or value,
)
def test_onnx_export_gives_the_norm_node_where_torchs_modules_do(
    device, tmp_path, build, node, dynamo
):
    onnx = pytest.importorskip("onnx", reason="ONNX export needs the onnx package")
    pytest.importorskip("onnxscript", reason="ONNX export needs the onnxscript package")

    def nodes(module):
        path, x = tmp_path / "norm.onnx", torch.randn(2, 6, 16, device=device)
        version = 23 if dynamo else 18
        torch.onnx.export(module.to(device).eval(), x, path, dynamo=dynamo, opset_version=version)
        return [found.op_type for found in onnx.load(path).graph.node]

    ours = nodes(build(16))
    try:
        theirs = nodes(getattr(torch.nn, node.removesuffix("alization"))(16))
    except RuntimeError:
        theirs = []
    assert ours and (node not in theirs or (node in ours and len(ours) <= len(theirs) + 3))


@every_fusion
def test_decompositions_leave_no_operator_of_ours(device, fusion):
    call = small_call(fusion, device)
    program = torch.export.export(AsModule(as_function(call)), tensors_of(call))
    program = program.run_decompositions(fusednorm.decompositions())
    assert not [node for node in program.graph.nodes if "fusednorm" in str(node.target)]
    call = small_call(fusion, device)
    upstream = compare.random_upstream(call)
    compare.assert_matches_formula(call, upstream, differentiate(program.module(), call, upstream))


def test_decompositions_cover_every_operator(device):
    inputs = tuple(torch.randn(2, 6, 16, device=device) for _ in range(3))
    program = torch.export.export(EveryOperator().to(device), inputs)
    decomposed = program.run_decompositions(fusednorm.decompositions())
    assert not [node for node in decomposed.graph.nodes if "fusednorm" in str(node.target)]
    torch.testing.assert_close(decomposed.module()(*inputs), program.module()(*inputs))


def test_an_exported_program_reaches_onnx(device):
    pytest.importorskip("onnxscript", reason="ONNX export needs the onnxscript package")
    x = torch.randn(2, 6, 16, device=device)
    program = torch.export.export(fusednorm.LayerNorm(16, device=device), (x,))
    program = program.run_decompositions(fusednorm.decompositions())
    graph = torch.onnx.export(program, opset_version=18).model.graph
    assert [node.op_type for node in graph] == ["LayerNormalization"]


def test_a_branch_scale_may_be_a_symbolic_number(device):
    def block(x, residual):
        return fusednorm.add_rms_norm(x, residual, 16, branch_scale=1 / x.shape[1])

    example = tuple(torch.randn(2, 2, 6, 16, device=device))
    shapes = ({1: Dim("length", min=2)},) * 2
    program = torch.export.export(OfTuple(block), (example,), dynamic_shapes=(shapes,))
    inputs = torch.randn(2, 2, 9, 16, device=device)
    with kernels_must_run():
        torch.testing.assert_close(program.module()(tuple(inputs)), block(*inputs))


def test_symbolic_trace_records_a_norm_of_a_buffer(device):
    class Queries(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.queries = fusednorm.RMSNorm(16), torch.nn.Buffer(torch.randn(6, 16))

        def forward(self, x):
            return x + self.norm(self.queries)

    model, x = Queries().to(device), torch.randn(6, 16, device=device)
    traced = torch.fx.symbolic_trace(model)
    torch.nn.init.normal_(model.norm.weight)
    assert torch.equal(traced(x), model(x))
