"""The fused residual add."""

import pytest
import torch

import fusednorm
from tests.support import oracle
from tests.support.calls import BF16, DTYPES, FP16, FP32, make_call
from tests.support.compare import assert_matches_formula, assert_same_bits, check, random_upstream
from tests.support.devices import plan_for
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run
from tests.support.memory import pytorch_activity
from tests.support.pairs import in_pairs

ADDS = ("add_layer", "add_rms", "layer_scale", "drop_path", "add_ada")


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family("add_layer", "add_rms")
def test_summed_is_bitwise_the_eager_sum(case, dtype):
    for rounding in ("once", "stepwise"):
        call = case.call(dtype, rounding=rounding)
        with kernels_must_run():
            outputs = call()
        assert torch.equal(outputs["summed"], call.x + call.tensors["residual"])


@pytest.mark.parametrize(
    ("dtype", "stream"), [(BF16, BF16), (FP16, FP16), (BF16, FP32), (FP32,) * 2]
)
@in_every_family("layer_scale", "drop_path", "add_ada")
def test_stepwise_rounds_the_scaled_branch_before_adding_it(case, dtype, stream):
    call = case.call(dtype, rounding="stepwise")
    residual = torch.randn_like(call.x, dtype=stream)
    with kernels_must_run():
        outputs = call.with_tensors(residual=residual)()
    assert torch.equal(outputs["summed"], residual + call.x * call.tensors["branch_scale"])


@in_every_family(*ADDS, losses=[("out",), ("summed",)])
def test_a_loss_may_use_only_one_of_the_outputs(case, losses):
    call = case.call(FP32)
    check(call, {name: grad for name, grad in random_upstream(call).items() if name in losses})


@in_every_family("add_rms", "layer_scale")
def test_bf16_activations_on_an_fp32_stream(case):
    results = check(case.call(FP32).mapped(lambda x: x.to(BF16), ["x"])).results
    assert (results["out"].dtype, results["summed"].dtype) == (BF16, FP32)


@in_pairs(fusion=ADDS, dtype=DTYPES, residual_dtype=DTYPES)
def test_the_sum_is_rounded_to_residual_dtype_and_then_normalised(
    device, fusion, dtype, residual_dtype
):
    options = {"residual_dtype": residual_dtype, "out_dtype": FP32, "rounding": "once"}
    check(make_call(fusion, (2, 6, 264), dtype, device, **options))


@pytest.mark.parametrize("spelling", ["C", "1", "11C", "B11", "B1C", "BLC", "BL1", "1LC", "1L1"])
@in_every_family("add_layer")
def test_branch_scale_broadcasts(case, spelling):
    check(case.call(FP32, operands={"branch_scale": spelling}))


@pytest.mark.parametrize("fusion", ["add_layer", "dropout"])
@in_every_family("add_layer", combined=True)
def test_a_scale_for_each_token_has_its_gradient(case, fusion):
    check(make_call(fusion, case.shape, BF16, case.device, operands={"branch_scale": "BL1"}))


@pytest.mark.parametrize("spelling", ["1", "B11", "BL1", "1L1"])
@pytest.mark.parametrize("shape", [(2, 1200, 64), (1200, 2, 64), (64, 64, 64)], ids=str)
def test_the_gradient_of_a_one_column_scale_takes_4_bytes_a_row(extension, device, spelling, shape):
    plan_for(extension, multiprocessors=1)
    call = make_call("add_layer", shape, FP32, device, operands={"branch_scale": spelling})
    check(call)

    def allocated(*wanted):
        trained = call.requiring_grad(wanted)
        upstream, outputs = random_upstream(call), trained()
        with kernels_must_run(), pytorch_activity(device) as activity:
            oracle.gradients(outputs, upstream, trained.tensors)
        return activity.allocated

    more = allocated("weight", "bias", "branch_scale") - allocated("weight", "bias")
    # The gradient itself is allocated twice, and PyTorch's sum may take a little.
    assert more <= 4 * shape[0] * shape[1] + 2 * call.tensors["branch_scale"].nbytes + 1024


def test_branch_scale_varying_along_separate_dimensions_is_still_right(device):
    call = make_call("add_rms", (2, 12, 64), FP32, device)
    call = call.mapped(lambda t: t.unflatten(1, (3, 4)), ["x", "residual"])
    check(call.with_tensors(branch_scale=torch.randn(2, 1, 4, 64, device=device)))


def test_a_dropped_path_passes_the_residual_through(device):
    call = make_call("drop_path", (2, 5, 128), BF16, device)
    keep = torch.tensor([0.0, 2.0], dtype=BF16, device=device).view(2, 1, 1)
    results = check(call.with_tensors(branch_scale=keep), wanted=("x", "residual")).results
    assert torch.equal(results["summed"][0], call.tensors["residual"][0])
    assert not results["d_x"][0].any()


def test_one_tensor_may_be_both_input_and_residual(device):
    call = make_call("add_layer", (2, 5, 128), FP32, device).requiring_grad()
    call = call.with_tensors(residual=call.x)
    upstream = random_upstream(call)
    with kernels_must_run():
        outputs = call()
        (grad,) = torch.autograd.grad(list(outputs.values()), call.x, list(upstream.values()))
    assert_matches_formula(call, upstream, oracle.detached(outputs) | {"d_x": grad / 2})


def test_the_input_and_residual_accumulate_separate_gradients(device):
    call = make_call("add_rms", (2, 5, 128), FP32, device).requiring_grad()
    upstream = {"out": random_upstream(call)["out"]}
    for _ in range(2):
        with kernels_must_run():
            call()["out"].backward(upstream["out"])
    halves = {f"d_{name}": leaf.grad / 2 for name, leaf in call.tensors.items()}
    assert_matches_formula(call, upstream, halves)


@pytest.mark.parametrize(
    ("fusion", "module"), [("add_layer", fusednorm.LayerNorm), ("add_rms", fusednorm.RMSNorm)]
)
def test_modules_take_a_residual(device, fusion, module):
    call = make_call(fusion, (2, 5, 128), BF16, device)
    norm = module(128, device=device, dtype=BF16)
    norm.load_state_dict({name: call.tensors[name] for name in norm.state_dict()})
    with kernels_must_run(), torch.no_grad():
        out, summed = norm(call.x, residual=call.tensors["residual"])
    assert_same_bits({"out": out, "summed": summed}, call())


@pytest.mark.parametrize("rounding", ["once", "stepwise"])
@pytest.mark.parametrize("dtype", [BF16, FP32, torch.float64])
def test_a_scale_with_no_dimensions_takes_no_temporary(device, dtype, rounding):
    x, residual = torch.randn(2, 64, 256, device=device).to(BF16)
    scale = torch.tensor(0.375, dtype=dtype, device=device, requires_grad=True)
    with kernels_must_run(), pytorch_activity(device) as activity:
        outputs = fusednorm.add_rms_norm(x, residual, 256, branch_scale=scale, rounding=rounding)
    assert activity.allocated < 2.5 * x.nbytes
    by_number = fusednorm.add_rms_norm(x, residual, 256, branch_scale=0.375, rounding=rounding)
    assert all(map(torch.equal, outputs, by_number))
    [grad] = torch.autograd.grad(outputs, scale, [torch.zeros_like(x), x])
    torch.testing.assert_close(grad, x.double().square().sum().to(dtype), rtol=2**-7, atol=0)
