"""An activation on a plain norm's output."""

import pytest
import torch

import fusednorm
from tests.support import oracle
from tests.support.calls import BF16, DTYPES, make_call
from tests.support.compare import check
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run

every_activation = pytest.mark.parametrize(
    "activation", ["silu", "relu", "leaky_relu", "gelu", "gelu_tanh"]
)


@every_activation
@pytest.mark.parametrize("dtype", DTYPES)
@in_every_family("layer", "channel_rms")
def test_each_activation_matches_the_formula(case, dtype, activation):
    check(case.call(dtype, activation=activation, negative_slope=0.2))


@every_activation
@pytest.mark.parametrize("rounding", ["once", "stepwise"])
def test_rounding_is_the_eager_expressions(device, activation, rounding):
    call = make_call("layer", (2, 16, 512), BF16, device, activation=activation, rounding=rounding)
    ours, eager = check(call).results["out"], oracle.eager(call)["out"]
    # Far out, GELU's value is below the error of erf, in torch too.
    assert ((ours == eager) | (eager.abs() < 1e-3)).float().mean() >= 0.999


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
