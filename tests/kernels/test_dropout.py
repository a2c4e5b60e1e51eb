"""Dropout on the residual branch, and scales that are numbers."""

import pytest
import torch

import fusednorm
from fusednorm.functional import _dropout
from tests.support import dropout
from tests.support.calls import BF16, BRANCHES, DTYPES, FP32, make_call
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run, recorded_launches
from tests.support.layouts import LAYOUTS
from tests.support.memory import bytes_beyond, pytorch_activity


def mask(device, share, shape=(512, 256)):
    ones = torch.ones(shape, device=device)
    with kernels_must_run():
        return fusednorm.add_rms_norm(ones, None, shape[-1], dropout_p=share)[1] != 0


@in_every_family(*BRANCHES, dtype=DTYPES, rounding=["once", "stepwise"])
def test_both_directions_match_the_formula(case, dtype, rounding):
    check(case.call(dtype, rounding=rounding))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("fusion", ["dropout", "dropout_drop_path"])
def test_the_mask_does_not_depend_on_the_layout(device, fusion, layout):
    check(make_call(fusion, (3, 6, 40), BF16, device).mapped(LAYOUTS[layout], ["x", "residual"]))


def test_the_mask_is_the_same_where_backward_takes_another_order_and_format(device):
    call = make_call("dropout", (3, 6, 40), BF16, device, operands={"branch_scale": "1LC"})
    check(call, {name: grad.float() for name, grad in random_upstream(call).items()})
    shape = {"weight": None, "bias": None}
    check(make_call("dropout", (3, 6, 5), FP32, device, operands=shape, normalized_shape=(6, 5)))


def test_the_generator_gives_random123s_known_answer():
    counter, key = [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344], [0xA4093822, 0x299F31D0]
    expected = [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]
    assert [int(word) for word in dropout.philox(counter, key)] == expected
    words = _dropout.philox(list(torch.tensor(counter)), list(torch.tensor(key)))
    assert [int(word) for word in words] == expected


def test_the_seed_is_torchs(device):
    torch.manual_seed(1)
    first, second = mask(device, 0.5), mask(device, 0.5)
    torch.manual_seed(1)
    assert torch.equal(mask(device, 0.5), first)
    assert (first == second).double().mean().item() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("share", [0.1, 0.5])
def test_neighbouring_elements_vectors_and_rows_are_independent(device, share):
    dropped = (~mask(device, share)).double()
    noise = 4.5 / dropped.numel() ** 0.5
    standard = (dropped - share) / (share * (1 - share)) ** 0.5
    assert standard.mean().abs() < noise
    for distance in (1, 2, 3, 4, 8, 16, 255, 256, 257, 512):
        assert (standard * standard.flatten().roll(distance).view_as(standard)).mean().abs() < noise
    for dim in (0, 1):
        assert standard.mean(dim).abs().max() < 5 / standard.shape[dim] ** 0.5


def test_no_dropout_draws_nothing_and_full_dropout_leaves_the_residual(device):
    call = make_call("add_layer", (2, 5, 48), BF16, device)
    state = torch.cuda.get_rng_state if device == "cuda" else torch.get_rng_state
    before, (x, residual) = state(), (call.x, call.tensors["residual"])
    assert torch.equal(fusednorm.add_rms_norm(x, residual, 48, dropout_p=0)[1], x + residual)
    assert torch.equal(state(), before)
    results = check(call.with_options(dropout_p=1.0)).results
    assert torch.equal(results["summed"], residual)
    assert not results["d_x"].any()


def test_stepwise_has_the_bits_of_eager_arithmetic(device):
    call = make_call("damped_dropout", (4, 16, 256), BF16, device, rounding="stepwise")
    kept = call.with_tensors(x=torch.ones_like(call.x), residual=call.x * 0)()["summed"] != 0
    expected = call.tensors["residual"] + (call.x.float() * kept * 1.25).to(BF16) * -3
    assert torch.equal(call()["summed"], expected)


@pytest.mark.parametrize("fusion", ["dropout", "damped", "drop_path"])
def test_no_mask_or_scaled_branch_is_stored(device, fusion):
    call = make_call(fusion, (4, 64, 256), BF16, device).requiring_grad(["x", "residual", "weight"])
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with hooks, pytorch_activity(device) as activity:
        outputs = call()
    assert activity.allocated < 2.05 * call.x.nbytes
    assert bytes_beyond(saved, [*call.tensors.values(), *outputs.values()]) < call.x.numel() / 16
    outcome = run(call, random_upstream(call), ["x", "residual", "weight"])
    assert not any(kernel.is_unaligned for kernel in outcome.forward + outcome.backward)


def test_a_second_derivative_has_forwards_mask(device):
    call = make_call("dropout_layer_scale", (2, 5, 44), FP32, device).requiring_grad()
    outputs, upstream = call(), random_upstream(call)
    arguments = (list(outputs.values()), list(call.tensors.values()), list(upstream.values()))
    expected = torch.autograd.grad(*arguments, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(*arguments, create_graph=True), expected)


@pytest.mark.parametrize("share", [-0.1, 1.5, float("nan"), "0.1", None])
def test_a_bad_probability_is_refused(device, share):
    call = make_call("add_rms", (2, 5, 48), BF16, device, dropout_p=share)
    with recorded_launches() as names, pytest.raises((TypeError, ValueError), match="dropout_p"):
        call()
    assert not names
    with pytest.raises((TypeError, ValueError), match="dropout_p"):
        fusednorm.LayerNorm(8, dropout_p=share)


@pytest.mark.parametrize("kind", [fusednorm.LayerNorm, fusednorm.RMSNorm])
def test_a_module_drops_only_a_branch_and_only_in_training(device, kind):
    norm, x = kind(64, dropout_p=0.5, device=device), torch.randn(32, 64, device=device)
    assert 0.4 < (norm(x, 0 * x)[1] == 0).double().mean() < 0.6
    alone = {"out": norm(x)}
    assert torch.equal(norm.eval()(x, 0 * x)[1], x)
    assert_same_bits({"out": norm(x)}, alone)
