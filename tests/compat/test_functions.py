"""The adapters' functions and the classes built on them, against float64 formulas."""

import inspect

import pytest
import torch
import torch.nn.functional as F

from fusednorm.compat import apex, liger, mamba
from tests.patch.checks import randomised
from tests.support.calls import BF16, FP32
from tests.support.formulas import assert_formula, assert_near, normalised

WIDTH = 48


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("gate", [None, "before", "after"])
@pytest.mark.parametrize("group_size", [None, 16])
@pytest.mark.parametrize("centre", [False, True])
def test_mamba(device, centre, group_size, gate, dtype):
    def formula(x, weight, bias, z=None):
        x = x * F.silu(z) if gate == "before" else x
        groups = x.unflatten(-1, (-1, group_size or WIDTH))
        y = normalised(groups, 1e-6, centre).flatten(-2) * weight + bias
        return y * F.silu(z) if gate == "after" else y

    def ours(*tensors):
        function = mamba.layernorm_fn if centre else mamba.rmsnorm_fn
        return function(*tensors, group_size=group_size, norm_before_gate=gate != "before")

    shapes = [(2, 5, WIDTH), (WIDTH,), (WIDTH,), (2, 5, WIDTH)][: 4 if gate else 3]
    assert_formula(ours, formula, shapes, device, dtype)


@pytest.mark.parametrize(("kind", "keys"), [(mamba.RMSNorm, 1), (mamba.LayerNorm, 2)])
def test_mambas_modules(device, kind, keys):
    module = randomised(kind(WIDTH, device=device))
    assert list(module.state_dict()) == ["weight", "bias"][:keys]
    x, z = torch.randn(2, 3, WIDTH, device=device)
    y = normalised(x, 1e-5, keys == 2) * module.weight + (module.bias if keys == 2 else 0)
    assert_near(module(x), y)
    assert_near(module(x, z), y * F.silu(z))


@pytest.mark.parametrize("name", [name for name in apex.__all__ if "fused_" in name])
def test_apexs_functions(device, name):
    function, centre = getattr(apex, name), "layer" in name
    count = ("affine" in name) * (1 + centre)

    def formula(x, weight=1, bias=0):
        return normalised(x.flatten(1), 1e-6, centre).view_as(x) * weight + bias

    shapes = [(5, 3, 8), (3, 8), (3, 8)][: 1 + count]
    assert_formula(lambda *tensors: function(*tensors, (3, 8)), formula, shapes, device)
    x, *parameters = (torch.randn(shape, device=device) for shape in shapes)
    assert function(x.bfloat16(), *parameters, (3, 8)).dtype == (FP32 if "mixed" in name else BF16)
    with torch.autocast(device, BF16):
        assert function(x, *parameters, (3, 8), 1e-5, True).dtype == BF16


@pytest.mark.parametrize("name", [n for n in apex.__all__ if n.endswith(("Function", "FN"))])
def test_apexs_autograd_functions(device, name):
    function, centre, is_fast = getattr(apex, name), "Layer" in name, "Fast" in name
    count = ("Affine" in name or is_fast) * (1 + centre)
    options = [0.1] if is_fast else [torch.Size([WIDTH]), 0.1]

    def formula(x, weight=1, bias=0):
        return normalised(x, 0.1, centre) * weight + bias

    shapes = [(5, 3, WIDTH), (WIDTH,), (WIDTH,)][: 1 + count]
    assert_formula(lambda *tensors: function.apply(*tensors, *options), formula, shapes, device)
    x, *parameters = (torch.randn(shape, device=device) for shape in shapes)
    with torch.autocast(device, torch.float16):
        out = function.apply(x.bfloat16(), *parameters, *options, True)
    assert out.dtype == (FP32 if "Mixed" in name or is_fast else BF16)


@pytest.mark.parametrize(
    ("name", "shape"), [("FusedLayerNormAffineFunction", [(WIDTH,)]), ("FastLayerNormFN", [])]
)
def test_what_megatron_relies_on(device, name, shape):
    function = getattr(apex, name)
    assert inspect.getfullargspec(function.forward).args[-1] == "memory_efficient"
    x = torch.randn(5, 3, WIDTH, device=device, requires_grad=True)
    weight, bias = torch.randn(2, WIDTH, device=device)

    def norm(x):
        return function.apply(x, weight, bias, *shape, 1e-5, False)

    # Its pipeline schedule frees a stage's output, and refuses one that is a view.
    assert norm(x)._base is None
    assert torch.equal(torch.compile(norm, backend="eager", fullgraph=True)(x), norm(x))


def test_apexs_group_norm_has_torchs_parameters_but_not_its_class(device):
    for affine in (True, False):
        ours, torchs = (
            cls(4, WIDTH, 0.1, affine, device, BF16) for cls in (apex.GroupNorm, torch.nn.GroupNorm)
        )
        assert not isinstance(ours, torch.nn.GroupNorm)
        torch.testing.assert_close(ours.state_dict(), torchs.state_dict(), rtol=0, atol=0)
        assert repr(ours) == f"GroupNorm(4, {WIDTH}, eps=0.1, affine={affine})"
        x = torch.randn(2, WIDTH, 3, device=device).to(BF16)
        assert_near(ours(x), F.group_norm(x.double(), 4, eps=0.1))
    for groups in (0, 5):
        with pytest.raises(ValueError, match=f"divisor of the {WIDTH} channels, not {groups}"):
            apex.GroupNorm(groups, WIDTH)


def test_apexs_contrib_modules(device):
    x = torch.randn(2, WIDTH, 3, WIDTH, device=device)
    fast = randomised(apex.FastLayerNorm(WIDTH)).to(device)
    assert_near(fast(x), normalised(x, 1e-5, True) * fast.weight + fast.bias)
    assert fast(x.bfloat16()).dtype == FP32
    for act, activation in (("", lambda y: y), ("Swish", F.silu), ("silu", F.silu)):
        norm = randomised(apex.GroupNorm(4, WIDTH, act=act, device=device))
        exact = F.group_norm(x.double(), 4, norm.weight.double(), norm.bias.double())
        assert_near(norm(x), activation(exact))
    with pytest.raises(ValueError, match="act must be"):
        apex.GroupNorm(4, WIDTH, act="gelu")


ROWS, VECTOR = (2, 6, WIDTH), (WIDTH,)
LIGER = {
    "rms": (
        lambda x, w: liger.LigerRMSNormFunction.apply(x, w, 1e-3, 1.0, "gemma", False, None),
        lambda x, w: normalised(x, 1e-3) * (w + 1),
        [ROWS, VECTOR],
    ),
    "add": (
        lambda *tensors: sum(liger.LigerFusedAddRMSNormFunction.apply(*tensors, 1e-3)),
        lambda x, r, w: normalised(x + r, 1e-3) * w + x + r,
        [ROWS, ROWS, VECTOR],
    ),
    "layer": (
        lambda *tensors: liger.LigerLayerNormFunction.apply(*tensors, 1e-3),
        lambda x, w, b: normalised(x, 1e-3, True) * w + b,
        [ROWS, VECTOR, VECTOR],
    ),
    "group": (
        lambda *tensors: liger.LigerGroupNormFunction.apply(*tensors, 6, 2, 1e-3),
        lambda x, w, b: F.group_norm(x, 2, w, b, 1e-3),
        [ROWS, (6,), (6,)],
    ),
}


@pytest.mark.parametrize("name", LIGER)
def test_ligers_functions(device, name):
    assert_formula(*LIGER[name], device)


@pytest.mark.parametrize("shape", [VECTOR, (2, WIDTH), (2, 1, WIDTH), (4, WIDTH), ROWS], ids=str)
def test_ligers_modulation_is_shared_by_consecutive_rows(device, shape):
    def formula(x, weight, scale, shift):
        scale, shift = (t.view(-1, WIDTH) for t in (scale, shift))
        scale, shift = (t.repeat_interleave(12 // len(t), 0).view(ROWS) for t in (scale, shift))
        return normalised(x, 1e-6) * (weight + 1) * (1 + scale) + shift

    def ours(*tensors):
        return liger.liger_modulated_rms_norm(*tensors, offset=1.0)

    assert_formula(ours, formula, [ROWS, VECTOR, shape, shape], device)
    with pytest.raises(ValueError, match="must divide"):
        ours(torch.ones(ROWS), torch.ones(VECTOR), torch.ones(5, WIDTH))


def test_ligers_modules_call_those_functions(device):
    x, scale = torch.randn(2, *ROWS, device=device)
    group = randomised(liger.LigerGroupNorm(6, 2)).to(device)
    weight, bias = group.weight.double(), group.bias.double()
    assert_near(group(x), F.group_norm(x.double(), 2, weight, bias, 1e-6))
    modulated = randomised(liger.LigerModulatedRMSNorm(WIDTH)).to(device)
    assert_near(modulated(x, scale), normalised(x, 1e-6) * modulated.weight * (1 + scale))


@pytest.mark.parametrize("name", [name for name in liger.__all__ if "NormFor" in name])
def test_ligers_presets(name):
    model = name.removeprefix("LigerRMSNormFor")
    is_centred = model in ("Gemma", "Gemma2", "Gemma3", "Qwen3Next", "MuseGlimmerTextCentered")
    norm = getattr(liger, name)(WIDTH)
    assert (norm.offset, norm.weight[0].item()) == ((1, 0) if is_centred else (0, 1))
    assert norm.casting_mode == ("llama" if model in ("Olmo2", "Glm4") else "gemma")


def test_no_default_overwrites_a_gradient():
    signatures = [inspect.signature(getattr(liger, name)).parameters for name in liger.__all__]
    defaults = [own["in_place"].default for own in signatures if "in_place" in own]
    assert defaults and not any(defaults)
