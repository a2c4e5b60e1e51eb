"""The registered operators, which compiled and exported programs hold."""

import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusednorm
from fusednorm._op.signature import Call
from tests.integration.calls import (
    as_function,
    assert_runs_kernels_rightly,
    differentiate,
    every_fusion,
    small_call,
    tensors_of,
)
from tests.support import compare
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run, recorded_launches

NORM, BACKWARD = torch.ops.fusednorm.norm.default, torch.ops.fusednorm.norm_backward.default


class OurCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "fusednorm":
            self.arguments[op] = args
        return op(*args, **(kwargs or {}))


def operator_calls(call):
    with OurCalls() as mode:
        differentiate(as_function(call), call, compare.random_upstream(call))
    return mode.arguments


def leaves(arguments, requires_grad):
    return tuple(
        a.detach().requires_grad_(requires_grad) if isinstance(a, torch.Tensor) else a
        for a in arguments
    )


def test_schemas_only_ever_gain_trailing_arguments():
    released = {
        NORM: "fusednorm::norm(Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, "
        "Tensor? branch_scale, Tensor? gate, Tensor? scale, Tensor? shift, Tensor? cos, "
        "Tensor? sin, bool centre, float eps, int dim, float weight_offset, float scale_offset, "
        "ScalarType? step_dtype, ScalarType out_dtype, ScalarType? summed_dtype, str activation, "
        "bool gate_first, bool interleaved) -> Tensor[]",
        BACKWARD: "fusednorm::norm_backward(Tensor grad_out, Tensor? grad_summed, Tensor saved, "
        "Tensor stats, Tensor? weight, Tensor? bias, Tensor? branch, Tensor? branch_scale, "
        "Tensor? gate, Tensor? scale, Tensor? cos, Tensor? sin, bool centre, float eps, int dim, "
        "float weight_offset, float scale_offset, str activation, bool gate_first, "
        "bool interleaved, ScalarType? grad_x, ScalarType? grad_weight, ScalarType? grad_bias, "
        "ScalarType? grad_residual, ScalarType? grad_branch_scale, ScalarType? grad_gate, "
        "ScalarType? grad_scale, ScalarType? grad_shift, ScalarType? grad_cos, "
        "ScalarType? grad_sin) -> Tensor[]",
        torch.ops.fusednorm.norm_fp8.default: "fusednorm::norm_fp8(Tensor x, Tensor? weight, "
        "Tensor? bias, Tensor? residual, Tensor? scale, bool centre, float eps, "
        "float weight_offset, ScalarType? step_dtype, ScalarType out_dtype, "
        "ScalarType? summed_dtype, int? group_size) -> Tensor[]",
    }
    for op, schema in released.items():
        assert op._schema.is_backward_compatible_with(torch._C.parse_schema(schema))


_USES_A_NEW_FIELD = """
import torch, fusednorm
from fusednorm._op.reference import Stage

class Doubles(Stage):
    position = 9
    applies = lambda self, call: call.later is not None
    after = lambda self, call, y: y * call.later * call.times

def norm(x, y, *later):
    options = (False, 1e-6, -1, 0.0, 0.0, None, x.dtype, None, "silu", False, False)
    new = dict(zip(("later", "times"), later))
    return torch.ops.fusednorm.norm(x + y, *[None] * 9, *options, **new)[0]

x, y, grad = torch.randn(3, 2, 4, 8).requires_grad_()
for later in ((), (torch.randn(8, requires_grad=True), 2)):
    want = torch.nn.functional.rms_norm(x + y, (8,), eps=1e-6) * (2 * later[0] if later else 1)
    leaves = (x, y, *later[:1])
    wanted = want, *torch.autograd.grad(want, leaves, grad)
    for run in (norm, torch.compile(norm), torch.vmap(norm, (0, 0, *[None] * len(later)))):
        got = run(x, y, *later)
        torch.testing.assert_close((got, *torch.autograd.grad(got, leaves, grad)), wanted)
"""


def test_a_trailing_field_needs_only_its_declaration(tmp_path):
    ignore = shutil.ignore_patterns("_C.*", "__pycache__")
    shutil.copytree(Path(fusednorm.__file__).parent, tmp_path / "fusednorm", ignore=ignore)
    source = tmp_path / "fusednorm/_op/signature.py"
    fields = "\n    later: Annotated[Tensor | None, Operand()] = None\n    times: int = 1"
    source.write_text(source.read_text().replace("\n\n\nOPERANDS", f"{fields}\n\n\nOPERANDS"))
    subprocess.run([sys.executable, "-c", _USES_A_NEW_FIELD], cwd=tmp_path, check=True)


@every_fusion
def test_opcheck(device, fusion):
    call = small_call(fusion, device, BF16)
    transposed = call.mapped(lambda t: t.mT.contiguous().mT, ["x"])
    arguments = operator_calls(transposed)
    with kernels_must_run():
        torch.library.opcheck(NORM, leaves(arguments[NORM], True))
        torch.library.opcheck(BACKWARD, leaves(arguments[BACKWARD], False))


@every_fusion
def test_the_operator_returns_the_same_with_and_without_a_dispatch_mode(device, fusion):
    call = small_call(fusion, device, BF16).mapped(lambda t: t.mT.contiguous().mT, ["x"])
    arguments = leaves(operator_calls(call)[NORM], True)
    with torch.no_grad(), kernels_must_run():
        direct = NORM(*arguments)
        with OurCalls() as mode:
            dispatched = NORM(*arguments)
    assert NORM in mode.arguments
    assert [(t.stride(), t.requires_grad) for t in direct] == [
        (t.stride(), False) for t in dispatched
    ]
    compare.assert_same_bits(dict(enumerate(direct)), dict(enumerate(dispatched)))


def test_backward_outputs_never_alias(device):
    arguments = list(operator_calls(small_call("add_rms", device))[BACKWARD])
    names = [argument.name for argument in BACKWARD._schema.arguments]
    arguments[names.index("grad_residual")] = arguments[names.index("grad_x")]
    grad_x, _, grad_residual = BACKWARD(*leaves(arguments, False))
    assert torch.equal(grad_x, grad_residual)
    assert grad_x.data_ptr() != grad_residual.data_ptr()


@every_fusion
def test_dispatch_modes_see_the_operator_and_the_kernels_run(device, fusion):
    call = small_call(fusion, device, BF16)
    with OurCalls() as mode:
        assert_runs_kernels_rightly(as_function(call), call)
    assert set(mode.arguments) == {NORM, BACKWARD}


def test_a_mode_entered_only_for_backward_still_runs_the_kernels(device):
    call = small_call("add_layer", device).requiring_grad()
    loss = sum(output.square().sum() for output in call().values())
    with OurCalls() as mode, kernels_must_run():
        loss.backward()
    assert set(mode.arguments) == {BACKWARD}


def test_flop_counter_and_function_modes_work(device):
    call = small_call("layer", device)
    for mode in (FlopCounterMode(display=False), torch.device(device)):
        with mode:
            assert_runs_kernels_rightly(as_function(call), call)


@every_fusion
def test_fake_tensors_launch_nothing_and_predict_the_layout(device, fusion):
    call = small_call(fusion, device, BF16).mapped(lambda t: t.mT.contiguous().mT, ["x"])
    with FakeTensorMode() as mode, recorded_launches() as launches:
        fakes = as_function(call)(*map(mode.from_tensor, tensors_of(call)))
    assert not launches
    for fake, real in zip(fakes, call().values(), strict=True):
        assert (fake.shape, fake.dtype, fake.stride()) == (real.shape, real.dtype, real.stride())


@pytest.mark.filterwarnings("error")
def test_fake_cuda_tensors_need_no_gpu():
    with FakeTensorMode(), OurCalls() as mode:
        out = fusednorm.rms_norm(torch.empty(4, 8, device="cuda"), 8)
    assert out.is_cuda
    assert NORM in mode.arguments


def test_wrapper_subclasses_reach_the_kernels(device):
    first, second = (torch.randn(3, 16, device=device) for _ in range(2))
    with kernels_must_run():
        out = fusednorm.layer_norm(TwoTensor(first, second), 16)
    assert torch.equal(out.a, fusednorm.layer_norm(first, 16))
    assert torch.equal(out.b, fusednorm.layer_norm(second, 16))


def test_plain_subclasses_keep_their_type(device):
    class Image(torch.Tensor):
        pass

    x = torch.randn(3, 16, device=device)
    with kernels_must_run():
        out = fusednorm.layer_norm(x.as_subclass(Image), 16)
    assert type(out) is Image
    assert torch.equal(out, fusednorm.layer_norm(x, 16))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_nested_tensors_are_normalised_part_by_part(device, layout):
    parts = [torch.randn(length, 16, device=device, requires_grad=True) for length in (3, 5)]
    weight = torch.randn(16, device=device)
    nested = torch.nested.as_nested_tensor(parts, layout=layout)
    with kernels_must_run():
        out = fusednorm.layer_norm(nested, (16,), weight)
    got = (out + nested).unbind()
    expected = [fusednorm.layer_norm(part, (16,), weight) + part for part in parts]
    torch.testing.assert_close(list(got), expected, rtol=0, atol=0)
    grads = [torch.autograd.grad(torch.cat(list(o)).square().sum(), parts) for o in (got, expected)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize(
    ("option", "name"),
    [("out_activation", "sigmoid"), ("activation", "relu"), ("activation", "none")],
)
def test_an_activation_that_the_kernels_lack_is_refused(device, option, name):
    x = torch.randn(3, 16, device=device)
    call = Call(x, gate=x if option == "activation" else None, **{option: name})
    with (
        recorded_launches() as names,
        pytest.raises(RuntimeError, match="activation (must|cannot)"),
    ):
        NORM(*call)
    assert not names


@every_fusion
@pytest.mark.parametrize("counted_pass", ["forward", "backward"])
def test_a_checkpoints_passes_may_take_different_routes(device, fusion, counted_pass):
    call = small_call(fusion, device, BF16)
    function, upstream = as_function(call), compare.random_upstream(call)

    def route(name):
        return FlopCounterMode(display=False) if name == counted_pass else nullcontext()

    def checkpointed(*tensors):
        contexts = (route("forward"), route("backward"))
        return checkpoint(function, *tensors, use_reentrant=False, context_fn=lambda: contexts)

    torch.manual_seed(0)
    expected = differentiate(function, call, upstream)
    torch.manual_seed(0)
    with kernels_must_run():
        compare.assert_same_bits(differentiate(checkpointed, call, upstream), expected)
