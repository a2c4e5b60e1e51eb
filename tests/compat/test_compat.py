"""The migration classes have their originals' arguments, keys, dtypes and values."""

import inspect
import pickle

import pytest
import torch
from torch import nn

from fusednorm.compat import apex, liger, sana, unicore
from tests.patch.checks import randomised
from tests.support.formulas import assert_near, normalised
from tests.support.launches import kernels_must_run, recorded_launches

WIDTH = 48
BF16, FP32 = torch.bfloat16, torch.float32
SHAPED = {"eps": 1e-5, "elementwise_affine": True}
APEX = SHAPED | {"memory_efficient": False}
LIGER = {"eps": 1e-6, "offset": 0.0, "casting_mode": "llama", "init_fn": "ones", "in_place": False}
LIGER_LAYER = {"eps": 1e-6, "bias": False, "init_fn": "ones"}
SANA = {"scale_factor": 1.0, "eps": 1e-6, "norm_dim": -1}
# class: (first argument, the others' defaults in order, whether it centres and has a bias)
CLASSES = {
    apex.FusedLayerNorm: ("normalized_shape", APEX, True),
    apex.FusedRMSNorm: ("normalized_shape", APEX, False),
    apex.MixedFusedLayerNorm: ("normalized_shape", APEX, True),
    apex.MixedFusedRMSNorm: ("normalized_shape", APEX, False),
    unicore.LayerNorm: ("normalized_shape", SHAPED, True),
    unicore.RMSNorm: ("normalized_shape", SHAPED, False),
    sana.RMSNorm: ("dim", SANA, False),
    liger.LigerRMSNorm: (
        "hidden_size",
        LIGER | {"row_mode": None, "elementwise_affine": True},
        False,
    ),
    liger.LigerLayerNorm: (
        "hidden_size",
        LIGER_LAYER | dict.fromkeys(["impl", "mode", "backend"]),
        True,
    ),
    liger.LigerFusedAddRMSNorm: ("hidden_size", LIGER, False),
}
ONE_INPUT = [cls for cls in CLASSES if cls is not liger.LigerFusedAddRMSNorm]
MIXED = (apex.MixedFusedLayerNorm, apex.MixedFusedRMSNorm)


def assert_same_bits_almost_everywhere(actual, expected):
    assert actual.dtype == expected.dtype
    assert (actual == expected).float().mean() > 0.999


@pytest.mark.parametrize("cls", CLASSES)
def test_arguments_and_keys_are_the_originals(cls):
    first, defaults, centre = CLASSES[cls]
    arguments = [(name, p.default) for name, p in inspect.signature(cls).parameters.items()]
    assert arguments == [(first, inspect.Parameter.empty), *defaults.items()]
    module = pickle.loads(pickle.dumps(cls(WIDTH)))
    fresh = {"weight": torch.ones(WIDTH)} | ({"bias": torch.zeros(WIDTH)} if centre else {})
    torch.testing.assert_close(dict(module.state_dict()), fresh, rtol=0, atol=0)
    assert not isinstance(module, nn.LayerNorm | nn.RMSNorm)
    assert str(WIDTH) in repr(module)


@pytest.mark.parametrize("cls", ONE_INPUT)
@pytest.mark.parametrize(("dtype", "weight_dtype"), [(FP32, FP32), (BF16, FP32), (BF16, BF16)])
def test_values_gradients_and_dtypes(device, cls, dtype, weight_dtype):
    _, defaults, centre = CLASSES[cls]
    module = randomised(cls(WIDTH)).to(device, weight_dtype)
    x = (torch.randn(4, 9, WIDTH) * 3e-3).to(device, dtype).requires_grad_()
    grad = torch.randn_like(x)
    leaves = [x, *module.parameters()]
    with kernels_must_run():
        out = module(x)
        grads = torch.autograd.grad(out, leaves, grad.to(out.dtype))
    assert out.dtype == (weight_dtype if cls in MIXED else dtype)

    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    exact = normalised(wide[0], defaults["eps"], centre) * wide[1] + sum(wide[2:])
    assert_near(out, exact, roundings=2)
    for got, wanted in zip(grads, torch.autograd.grad(exact, wide, grad.double()), strict=True):
        assert_near(got, wanted)


@pytest.mark.parametrize("cls", ONE_INPUT)
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_only_apex_takes_autocasts_dtype(device, cls, dtype):
    module = cls(WIDTH).to(device)
    with torch.autocast(device, torch.float16), kernels_must_run():
        out = module(torch.randn(4, WIDTH).to(device, dtype))
    assert out.dtype == (torch.float16 if cls.__module__ == apex.__name__ else dtype)


@pytest.mark.parametrize("cls", [apex.FusedLayerNorm, apex.FusedRMSNorm])
def test_apex_without_parameters_over_two_dimensions(device, cls):
    module = cls((3, WIDTH), elementwise_affine=False)
    assert not module.state_dict()
    x = torch.randn(4, 3, WIDTH, device=device)
    with kernels_must_run():
        assert_near(module(x), normalised(x, 1e-5, CLASSES[cls][2], (1, 2)))


def test_apex_memory_efficient_keeps_the_gradient_of_a_zero_weight(device):
    module = apex.FusedRMSNorm(WIDTH, memory_efficient=True).to(device)
    nn.init.zeros_(module.weight)
    x, grad = torch.randn(2, 9, WIDTH, device=device)
    module(x).backward(grad)
    assert_near(module.weight.grad, (grad * normalised(x, 1e-5)).sum(0))


def test_the_functions_take_their_arguments_in_the_originals_order(device):
    pair = torch.randn(1, 5, 5, WIDTH).to(device, BF16).transpose(1, 2)
    weight, bias = torch.randn(2, WIDTH, device=device)
    with torch.autocast(device, BF16), kernels_must_run():
        outputs = [
            apex.LayerNormSmallShapeOptImpl.apply(pair, (WIDTH,), weight, bias, 0.1),
            unicore.FusedLayerNormFastFunction.apply(pair, weight, bias, (WIDTH,), 0.1),
        ]
    for out in outputs:
        assert out.dtype == BF16
        assert_near(out, normalised(pair, 0.1, centre=True) * weight + bias)


@pytest.mark.parametrize("mode", ["llama", "gemma", "none"])
def test_ligers_casting_modes_and_offset(device, mode):
    x, residual = torch.randn(2, 200, WIDTH).to(device, BF16)
    options = {"offset": 1.0, "casting_mode": mode, "init_fn": "zeros"}
    plain, adding = (
        liger.LigerRMSNorm(WIDTH, **options),
        liger.LigerFusedAddRMSNorm(WIDTH, **options),
    )
    assert not plain.weight.any() and not adding.weight.any()
    adding.load_state_dict(randomised(plain).state_dict())
    with kernels_must_run():
        normed, summed = adding.to(device, BF16)(x, residual)
        alone = plain.to(device, BF16)(summed)

    assert torch.equal(summed, x + residual)
    value = normalised(summed, 1e-6)
    value = value.to(BF16) if mode == "llama" else value
    for out in (normed, alone):
        assert_same_bits_almost_everywhere(out, (value * (plain.weight.float() + 1)).to(BF16))


def test_liger_leaves_a_shared_gradient_alone(device):
    x = torch.randn(9, WIDTH, device=device, requires_grad=True)
    grad = torch.randn_like(x)
    kept = grad.clone()
    (x + liger.LigerRMSNorm(WIDTH).to(device)(2 * x)).backward(grad)
    assert torch.equal(grad, kept)
    wide = x.detach().double().requires_grad_()
    (wide + normalised(2 * wide, 1e-6)).backward(grad.double())
    assert_near(x.grad, wide.grad)


def test_ligers_optional_parameters(device):
    assert liger.LigerLayerNorm(WIDTH, bias=True).bias.std() > 0.5
    module = liger.LigerRMSNorm(WIDTH, offset=1.0, elementwise_affine=False)
    assert not module.state_dict()
    x = torch.randn(9, WIDTH, device=device)
    assert_near(module(x), normalised(x, 1e-6))


@pytest.mark.parametrize("norm_dim", [-1, -2, 0, 1, 3])
def test_sana_and_its_torch_version_round_once_over_any_dimension(device, norm_dim):
    x = torch.randn(5, 6, 7, WIDTH).movedim(-1, norm_dim).contiguous().to(device, BF16)
    weight = torch.randn(WIDTH, device=device)
    exact = (normalised(x.movedim(norm_dim, -1), 1e-6) * weight).movedim(-1, norm_dim)
    for cls, is_fused in ((sana.RMSNorm, True), (sana.TorchRMSNorm, False)):
        module = cls(WIDTH, 0.01, norm_dim=norm_dim).to(device)
        assert torch.equal(module.weight, torch.full_like(weight, 0.01))
        module.load_state_dict({"weight": weight})
        with recorded_launches() as launches:
            assert_same_bits_almost_everywhere(module(x), exact.to(BF16))
        assert bool(launches) == is_fused


def test_sanas_switch(monkeypatch):
    monkeypatch.delenv("SANA_USE_LIGER", raising=False)
    assert sana.get_rmsnorm_class() is sana.RMSNorm
    for value in ("0", "false", "False", "1", ""):
        monkeypatch.setenv("SANA_USE_LIGER", value)
        assert sana.get_rmsnorm_class() is (sana.RMSNorm if value in "1" else sana.TorchRMSNorm)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: liger.LigerRMSNorm(WIDTH, casting_mode="t5"), "casting_mode must be"),
        (lambda: liger.LigerLayerNorm(WIDTH, init_fn="random"), "init_fn must be"),
        (lambda: apex.MixedFusedRMSNorm(WIDTH, elementwise_affine=False), "must be True"),
        (lambda: unicore.LayerNorm(WIDTH)(torch.ones(2, 5)), r"\[48\].*\[2, 5\]"),
    ],
)
def test_a_bad_argument_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
