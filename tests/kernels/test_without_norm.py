"""Gates, rotations and scaled adds with no norm."""

import random

import pytest
import torch

import fusednorm
from tests.support.calls import BF16, DTYPES, FP32
from tests.support.devices import l2_bytes
from tests.support.launches import compiled_kernels, kernels_must_run
from tests.support.layouts import LAYOUTS
from tests.support.memory import pytorch_activity
from tests.support.pairs import in_pairs
from tests.support.unnormed import ACTIVATIONS, check, gate, rotation, scaled_add

PROBLEMS = {"gate": gate, "rotation": rotation, "scaled_add": scaled_add}
# The last two are cut into segments.
SHAPES = [(5, 7, 40), (3, 5, 1544), (2, 3, 769), (3, 2, 2), (2, 2, 18440), (2, 1, 9001)]


@in_pairs(shape=SHAPES, dtype=DTYPES, activation=list(ACTIVATIONS))
def test_gates(device, shape, dtype, activation):
    check(gate(shape, dtype, activation), device)


@in_pairs(shape=SHAPES, dtype=DTYPES, interleaved=[False, True], by_pair=[False, True])
def test_rotations(device, shape, dtype, interleaved, by_pair):
    check(rotation(shape, dtype, interleaved, by_pair=by_pair), device)


@in_pairs(width=[2, 24, 32, 62], dtype=DTYPES, interleaved=[False, True])
def test_a_partial_rotation_copies_the_other_columns(device, width, dtype, interleaved):
    check(rotation((5, 3, 64), dtype, interleaved, rotary_dim=width), device)


@in_pairs(shape=SHAPES, dtype=DTYPES, scaled_by=["column", "sample", "element"])
def test_scaled_adds(device, shape, dtype, scaled_by):
    scale_shapes = {"column": shape[-1:], "sample": None, "element": shape}
    check(scaled_add(shape, dtype, scale_shapes[scaled_by]), device)


@pytest.mark.parametrize("make", [gate, rotation])
@pytest.mark.parametrize("width", [40, 128, 1544, 18440])
def test_calls_larger_than_l2(device, make, width):
    """Their backward runs in brief blocks, of which the last have fewer rows."""
    check(make((3, l2_bytes(device) // (3 * width * BF16.itemsize) + 3, width), BF16), device)


@pytest.mark.parametrize("seed", range(40))
def test_random_shapes_layouts_and_dtypes(device, seed):
    choose = random.Random(seed)
    width = choose.choice([choose.randint(2, 70), 8 * choose.randint(1, 1500)])
    shape = choose.randint(1, 4), choose.randint(1, 1 + 2**14 // width % 50), width
    problem = choose.choice([*PROBLEMS.values()])(shape, choose.choice(DTYPES))
    if seed % 4 == 0:
        problem = problem._replace(tensors=[t.to(choose.choice(DTYPES)) for t in problem.tensors])
    check(problem, device, lambda t: choose.choice([*LAYOUTS.values(), torch.clone])(t))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kernel_without_a_norm_is_launched_and_checked(extension, device, dtype):
    launched = set()
    for make in PROBLEMS.values():
        for shape in ((3, 5, 256), (3, 5, 259)):
            launched.update(check(make(shape, dtype), device))
    assert {
        k for k in compiled_kernels(extension) if k.has_no_norm and k.format == dtype
    } <= launched


@in_pairs(activation=list(ACTIVATIONS), dtype=DTYPES[:2], gate_dtype=DTYPES)
def test_a_stepwise_gate_rounds_as_eager_code_does(device, activation, dtype, gate_dtype):
    problem = gate((64, 512), FP32, activation, rounding="stepwise")
    x, gates = problem.tensors[0].to(device, dtype), problem.tensors[1].to(device, gate_dtype)
    with kernels_must_run():
        ours = problem.ours(x, gates)
    eager = problem.formula(x, gates)
    assert ours.dtype == eager.dtype
    is_same = ours == eager if ours.element_size() == 2 else (ours - eager).abs() < 1e-5
    assert is_same.float().mean() > 0.995


@in_pairs(dtype=DTYPES[:2], interleaved=[False, True])
def test_a_stepwise_rotation_has_eager_codes_bits(device, dtype, interleaved):
    problem = rotation((9, 4, 128), dtype, interleaved, rounding="stepwise")
    tensors = [t.to(device) for t in (*problem.tensors, *problem.constants)]
    with kernels_must_run():
        assert torch.equal(problem.ours(*tensors), problem.formula(*tensors))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_saturated_gates_stay_finite(device, activation):
    problem = gate((2, 64), FP32, activation)
    problem.tensors[1][:, :6] = torch.tensor([-1e4, -200.0, 0.0, 30.0, 200.0, 1e4])
    check(problem, device)


@pytest.mark.parametrize(
    ("shape", "dim", "memory_format"),
    [
        ((2, 7, 512), -1, torch.contiguous_format),
        ((2, 32, 7, 7), 1, torch.contiguous_format),
        ((2, 32, 7, 7), 1, torch.channels_last),
    ],
)
def test_halves_of_one_tensor_are_read_where_they_lie(device, shape, dim, memory_format):
    packed = torch.randn(shape, device=device).to(BF16, memory_format=memory_format)
    x, gates = packed.chunk(2, dim)
    with kernels_must_run() as names, pytorch_activity(packed.device.type) as activity:
        out = fusednorm.gated_activation(x, gates)
    assert (len(names), activity.work) == (1, [])
    assert out.is_contiguous(memory_format=memory_format)
    torch.testing.assert_close(out, (x.double() * ACTIVATIONS["silu"](gates.double())).to(BF16))


@pytest.mark.parametrize(("name", "count"), [("gate", 2), ("rotation", 0)])
def test_backward_keeps_only_the_inputs_that_it_needs(device, name, count):
    problem, saved = PROBLEMS[name]((4, 6, 64), BF16), []
    tensors = [t.to(device).requires_grad_() for t in problem.tensors]
    with kernels_must_run(), torch.autograd.graph.saved_tensors_hooks(saved.append, id):
        problem.ours(*tensors, *(t.to(device) for t in problem.constants))
    large = [t.data_ptr() for t in saved if t.numel() == tensors[0].numel()]
    assert large == [t.data_ptr() for t in tensors[:count]]


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_fallback_has_right_derivatives_of_both_orders(name):
    problem = PROBLEMS[name]((2, 3, 4), torch.float64)
    tensors = [t.requires_grad_() for t in (*problem.tensors, *problem.constants)]
    torch.testing.assert_close(problem.ours(*tensors), problem.formula(*tensors))
    assert torch.autograd.gradgradcheck(problem.ours, tensors)


@pytest.mark.parametrize("name", PROBLEMS)
def test_second_derivatives_and_those_of_tables_follow_the_kernels(device, name):
    problem, found = PROBLEMS[name]((2, 3, 16), FP32), []
    for function in (problem.ours, problem.formula):
        tensors = [t.to(device).detach().requires_grad_() for t in problem.tensors]
        tensors += [t.to(device).detach().requires_grad_() for t in problem.constants]
        first = torch.autograd.grad(function(*tensors).square().sum(), tensors, create_graph=True)
        found.append([first, torch.autograd.grad(sum(t.square().sum() for t in first), tensors)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


@in_pairs(name=["gate", "rotation"], tool=["compile", "export", "vmap"])
def test_pytorchs_tools_run_the_kernels(device, name, tool):
    problem = PROBLEMS[name]((3, 5, 64), FP32)

    class Module(torch.nn.Module):
        def forward(self, *tensors):
            return problem.ours(*tensors)

    example = tuple(t.to(device) for t in (*problem.tensors, *problem.constants))
    tools = {
        "compile": lambda: torch.compile(Module(), backend="aot_eager", fullgraph=True),
        "export": lambda: torch.export.export(Module(), example).module(),
        "vmap": lambda: torch.vmap(Module()),
    }
    check(problem._replace(ours=tools[tool]()), device)


@pytest.mark.parametrize("shape", [(0, 8), (3, 0, 8)])
def test_empty_tensors(device, shape):
    x = torch.empty(shape, device=device, requires_grad=True)
    for out in (fusednorm.gated_activation(x, x), fusednorm.rope(x, *x.new_ones(2, 8))):
        assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == shape


def test_bad_arguments_are_named(device):
    x = torch.ones(2, 8, device=device)
    with pytest.raises(ValueError, match="gate"):
        fusednorm.gated_activation(x, x[:, :3])
    with pytest.raises(ValueError, match="activation"):
        fusednorm.gated_activation(x, x, activation="tanh")
    with pytest.raises(ValueError, match="rotary_dim"):
        fusednorm.rope(x, x[:, :4], x[:, :4])
    wide = x[0, :1].expand(2**25 + 8)
    with pytest.raises((ValueError, RuntimeError), match="33554432"):
        fusednorm.gated_activation(wide, wide)
