"""An activation on a plain norm's output."""

import pytest
import torch

import fusednorm
from tests.support import oracle
from tests.support.calls import BF16, DTYPES, make_call, make_group_call
from tests.support.compare import assert_same_bits, check
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run

ACTIVATIONS = ("silu", "relu", "leaky_relu", "gelu", "gelu_tanh")
every_activation = pytest.mark.parametrize("activation", ACTIVATIONS)


@in_every_family("layer", "channel_rms", dtype=DTYPES, activation=ACTIVATIONS)
def test_each_activation_matches_the_formula(case, dtype, activation):
    check(case.call(dtype, activation=activation, negative_slope=0.2))


@every_activation
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_rounding_is_the_eager_expressions(device, activation, rounding):
    call = make_call("layer", (2, 16, 512), BF16, device, activation=activation, rounding=rounding)
    ours, eager = check(call).results["out"], oracle.eager(call)["out"]
    # Far out, GELU's value is below the error of erf, in torch too.
    assert ((ours == eager) | (eager.abs() < 1e-3)).float().mean() >= 0.999


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
def test_gelu_and_its_slope_are_rounded_rightly_for_every_number(device, dtype):
    """That holds far into the negative tail, where 1 + erf has lost its digits."""
    every = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    gate = every.where(every.isfinite(), 0).view(-1, 256).requires_grad_()
    with kernels_must_run():
        out = fusednorm.gated_activation(torch.ones_like(gate), gate, activation="gelu")
        (slope,) = torch.autograd.grad(out, gate, torch.ones_like(out))
    y = gate.detach().double()
    share, density = torch.erfc(-y / 2**0.5) / 2, (-y * y / 2).exp() / (2 * torch.pi) ** 0.5
    half_step, least = torch.finfo(dtype).eps / 2, torch.finfo(dtype).tiny
    terms = {"value": (out, y * share, 0), "slope": (slope, share, y * density)}
    for name, (ours, first, second) in terms.items():
        exact, size = first + second, first.abs() + abs(second)
        allowed = half_step * (exact.abs() + least) + 2e-5 * size + 1e-36
        assert ((ours.double() - exact).abs() <= allowed).all(), name


@every_activation
def test_a_huge_output_has_a_finite_gradient(device, activation):
    call = make_call("layer", (1, 4, 64), BF16, device, activation=activation)
    results = check(call.mapped(lambda t: t * 1e12, ["bias"])).results
    assert all(result.isfinite().all() for result in results.values())


@pytest.mark.parametrize("kind", [fusednorm.LayerNorm, fusednorm.RMSNorm])
def test_modules_apply_it_and_refuse_a_residual(device, kind):
    x, module = torch.randn(3, 16, device=device), kind(16, activation="relu", device=device)
    with kernels_must_run(), torch.autocast(device, BF16):
        assert torch.equal(module(x), kind(16, device=device)(x).relu())
        assert module(x.bfloat16()).dtype == BF16
    with pytest.raises(ValueError, match="takes no residual"):
        module(x, x)
    with pytest.raises(ValueError, match='activation must be "silu" or'):
        kind(16, activation="tanh")


def assert_relu_selects(call):
    """A square root's gradient is infinite at 0, and a bias of minus infinity makes y so."""
    call.tensors["bias"][0] = -torch.inf
    call = call.requiring_grad()
    with kernels_must_run():
        out = call()["out"]
        upstream = {"out": torch.where(out == 0, torch.inf, 1.0).to(out.dtype)}
        ours = oracle.gradients({"out": out}, upstream, call.tensors)
    finite = {"out": upstream["out"].nan_to_num(posinf=0.0)}
    assert out.isfinite().all() and (out == 0).any()
    assert_same_bits(ours, oracle.gradients(call(), finite, call.tensors))


@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family("layer", "channel_layer")
def test_relu_ignores_infinities_below_zero(case, dtype):
    assert_relu_selects(case.call(dtype, activation="relu"))


@pytest.mark.parametrize("last", [False, True])
def test_relu_ignores_infinities_below_zero_in_groups(device, last):
    assert_relu_selects(
        make_group_call((2, 8, 8, 8), 2, BF16, device, last=last, activation="relu")
    )
