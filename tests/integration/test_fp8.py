"""FP8 output under PyTorch's compilers, tracers and transforms, and without the kernels."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.export import Dim

import fusednorm
from fusednorm._build import extension as build
from tests.integration.calls import AsModule, OfTuple, small_call, tensors_of
from tests.integration.test_operator import OurCalls
from tests.integration.test_tracing import saved_and_loaded
from tests.support import fp8
from tests.support.calls import BF16, DTYPES
from tests.support.compare import assert_same_bits
from tests.support.launches import kernels_must_run, recorded_launches

OPERATOR = torch.ops.fusednorm.norm.default
every_scaling = pytest.mark.parametrize("scaling", fp8.SCALINGS)
every_kind = pytest.mark.parametrize("fusion", ["rms", "add_layer"])


def fp8_call(fusion, device, batch=2, dtype=BF16):
    return small_call(fusion, device, dtype, (batch, 6, 256))


def as_function(call, scaling):
    """A function of a static scale, which other scalings ignore, and the call's tensors."""
    names, group_size = list(call.tensors), fp8.GROUP if scaling == "group" else None
    function = fusednorm.layer_norm_fp8 if "layer" in call.function else fusednorm.rms_norm_fp8

    def run(scale, x, *others):
        operands = dict(zip(names[1:], others, strict=True))
        scale = scale if scaling == "static" else None
        return function(x, x.shape[-1], scale=scale, group_size=group_size, **operands)

    return run


def arguments_of(call):
    return (0.007 + 0.01 * torch.rand((), device=call.x.device), *tensors_of(call))


def assert_gives_the_eager_bits(function, call, scaling):
    arguments = arguments_of(call)
    with kernels_must_run():
        got = function(*arguments)
    expected = as_function(call, scaling)(*arguments)
    assert len(got) == len(expected)
    assert_same_bits(dict(enumerate(got)), dict(enumerate(expected)))


@every_scaling
@every_kind
def test_opcheck(device, fusion, scaling):
    call = fp8_call(fusion, device).mapped(lambda t: t.mT.contiguous().mT, ["x"])
    with OurCalls() as mode:
        as_function(call, scaling)(*arguments_of(call))
    with kernels_must_run():
        torch.library.opcheck(OPERATOR, mode.arguments[OPERATOR])


@every_scaling
@every_kind
def test_one_dynamic_inductor_graph_serves_every_batch(device, fresh_compiler, fusion, scaling):
    call = fp8_call(fusion, device, 4)
    compiled = torch.compile(as_function(call, scaling), fullgraph=True, dynamic=True)
    assert_gives_the_eager_bits(compiled, call, scaling)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_gives_the_eager_bits(compiled, fp8_call(fusion, device, 5), scaling)


@every_scaling
@pytest.mark.parametrize("strict", [False, True], ids=["python", "dynamo"])
def test_an_exported_program_runs_a_new_batch(device, fresh_compiler, strict, scaling):
    call = fp8_call("add_layer", device)
    arguments, batch = arguments_of(call), Dim("batch")
    shapes = tuple({0: batch} if tensor.dim() > 1 else None for tensor in arguments)
    program = torch.export.export(
        OfTuple(as_function(call, scaling)), (arguments,), dynamic_shapes=(shapes,), strict=strict
    )
    loaded = saved_and_loaded(program).module()
    assert_gives_the_eager_bits(
        lambda *tensors: loaded(tensors), fp8_call("add_layer", device, 5), scaling
    )
    with pytest.raises(RuntimeError, match="weight needs a gradient"):
        loaded(arguments_of(call.requiring_grad(["weight"])))


def test_an_exported_program_runs_where_the_kernels_cannot(device):
    from torch.export.passes import move_to_device_pass

    call = fp8_call("add_layer", device)
    program = torch.export.export(AsModule(as_function(call, "row")), arguments_of(call))
    program = move_to_device_pass(program, "cpu")
    assert "fusednorm.norm" in program.graph_module.code
    if device == "cpu":
        build.install(None)
    call = fp8_call("add_layer", "cpu")
    results = program.module()(*arguments_of(call))
    fp8.assert_matches_formula(
        call, dict(zip(("values", "scales", "summed"), results, strict=True))
    )


def test_symbolic_trace(device):
    def model(scale, x, weight):
        return fusednorm.rms_norm_fp8(x, 256, weight, scale=scale)

    assert_gives_the_eager_bits(torch.fx.symbolic_trace(model), fp8_call("rms", device), "static")


@every_scaling
@pytest.mark.parametrize("batched", ["x", "weight"])
def test_vmap_equals_a_loop(device, batched, scaling):
    call = fp8_call("add_layer", device)
    function, scale = as_function(call, scaling), arguments_of(call)[0]

    def of_one(tensor):
        return function(scale, *tensors_of(call.with_tensors(**{batched: tensor})))

    samples = torch.stack([torch.randn_like(call.tensors[batched]) for _ in range(3)])
    with kernels_must_run():
        got = torch.func.vmap(of_one)(samples)
    looped = map(torch.stack, zip(*map(of_one, samples), strict=True))
    assert_same_bits(dict(enumerate(got)), dict(enumerate(looped)))


@pytest.mark.parametrize("kernels", [True, False], ids=["kernels", "fallback"])
def test_every_kind_of_derivative_is_refused(device, fresh_compiler, request, kernels):
    if not kernels:
        request.getfixturevalue("without_kernels")
    x = torch.randn(3, 64, device=device if kernels else "cpu")

    def loss(x):
        return fusednorm.rms_norm_fp8(x, 64)[1].sum()

    def dual():
        with forward_ad.dual_level():
            loss(forward_ad.make_dual(x, x))

    for attempt in (
        lambda: torch.func.grad(loss)(x),
        lambda: torch.func.grad(lambda x: torch.func.vmap(loss)(x).sum())(x),
        lambda: torch.func.vmap(loss)(x.clone().requires_grad_()),
        lambda: torch.func.jvp(loss, (x,), (x,)),
        lambda: torch.compile(loss, backend="aot_eager")(x.clone().requires_grad_()),
        dual,
    ):
        with pytest.raises(RuntimeError, match="rms_norm_fp8: input needs a gradient"):
            attempt()


@every_scaling
@every_kind
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fallback_matches_the_formula(without_kernels, dtype, fusion, scaling):
    call = fp8_call(fusion, "cpu", dtype=dtype).mapped(torch.zeros_like, ["bias"])
    call.x[0, 0] = call.tensors.get("residual", call.x)[0, 0] = 0
    for out_dtype in fp8.DTYPES:
        options = fp8.options_for(scaling, "cpu") | {"out_dtype": out_dtype}
        fp8.assert_matches_formula(call, fp8.apply(call, **options), **options)


@every_scaling
def test_the_fallback_gives_the_kernels_values(device, scaling):
    call = fp8_call("rms", device, 16)
    call.x[0, 1, 2] = call.tensors["weight"][3] = torch.nan
    ours = fp8.recovered(fp8.run(call, **fp8.options_for(scaling, device)).results).cpu()
    if device == "cpu":
        build.install(None)
    plain = fp8.recovered(
        fp8.apply(call.mapped(torch.Tensor.cpu), **fp8.options_for(scaling, "cpu"))
    )
    assert torch.equal(ours.isnan(), plain.isnan())
    assert (ours.nan_to_num() == plain.nan_to_num()).double().mean() >= 0.999


@every_scaling
def test_the_fallback_compiles_whole(without_kernels, fresh_compiler, scaling):
    call = fp8_call("add_layer", "cpu")
    function, arguments = as_function(call, scaling), arguments_of(call)
    got = torch.compile(function, backend="aot_eager", fullgraph=True)(*arguments)
    assert_same_bits(dict(enumerate(got)), dict(enumerate(function(*arguments))))


@every_scaling
def test_meta_and_float64_tensors_launch_nothing(device, scaling):
    call = fp8_call("add_layer", device)
    real = fp8.apply(call, **fp8.options_for(scaling, device))
    with recorded_launches() as launches:
        meta = fp8.apply(call.mapped(lambda t: t.to("meta")), **fp8.options_for(scaling, "meta"))
        wide = fp8.apply(call.mapped(torch.Tensor.double), **fp8.options_for(scaling, device))
    assert not launches
    for name, tensor in real.items():
        assert (meta[name].shape, meta[name].dtype) == (tensor.shape, tensor.dtype)
    assert [tensor.dtype for tensor in wide.values()] == [fp8.E4M3, torch.float32, torch.float64]


@pytest.mark.gpu
@every_scaling
def test_a_cuda_graph_replays_on_new_values_and_a_new_scale(device, scaling):
    call = fp8_call("add_layer", device)
    function, arguments = as_function(call, scaling), arguments_of(call)
    function(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), kernels_must_run():
        captured = function(*arguments)
    for tensor, fresh in zip(arguments, arguments_of(fp8_call("add_layer", device)), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_same_bits(dict(enumerate(captured)), dict(enumerate(function(*arguments))))


@pytest.mark.parametrize("shape", [(2, 3, 256), (256,), (0, 256)], ids=str)
def test_every_route_gives_one_scale_layout(device, shape, fresh_compiler):
    def quantise(x):
        options = {"scale_layout": "column_major_aligned", "power_of_two": True}
        return fusednorm.rms_norm_fp8(x, 256, group_size=128, **options)[1]

    x = torch.randn(shape, device=device)
    expected = quantise(x)
    for scales in (torch.compile(quantise, fullgraph=True)(x), quantise(x.double())):
        assert torch.equal(scales, expected)
        assert scales.stride() == expected.stride() or not x.numel()
    with pytest.raises(ValueError, match="scale_layout must be"):
        fusednorm.rms_norm_fp8(x, 256, scale_layout="transposed")
