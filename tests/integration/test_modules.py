"""The modules, as replacements for torch's."""

import copy
import pickle

import pytest
import torch
from torch import nn

import fusednorm
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run

PAIRS = [(fusednorm.LayerNorm, nn.LayerNorm), (fusednorm.RMSNorm, nn.RMSNorm)]
WITH_OFFSET = [fusednorm.LayerNorm, fusednorm.RMSNorm, fusednorm.GatedRMSNorm]


def randomised(module):
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    return module


@pytest.mark.parametrize(("ours", "theirs"), PAIRS)
@pytest.mark.parametrize("arguments", [(8,), ((3, 8), 1e-3), ([8], 1e-5, False)], ids=str)
def test_state_repr_and_results_are_torchs(device, ours, theirs, arguments):
    module, original = ours(*arguments).to(device), randomised(theirs(*arguments)).to(device)
    assert isinstance(module, theirs)
    assert repr(module) == repr(original)
    module.load_state_dict(original.state_dict())
    x = torch.randn(2, 3, 8, device=device)
    keyword = "input" if theirs is nn.LayerNorm else "x"
    with kernels_must_run():
        got = module(**{keyword: x})
    torch.testing.assert_close(got, original(**{keyword: x}))


def test_options_reach_the_functions(device):
    x, other = torch.randn(2, 2, 4, 8, device=device).to(BF16)
    options = {"weight_offset": 0.5, "rounding": "stepwise", "out_dtype": torch.float16}
    gating = options | {"activation": "sigmoid", "gate_first": True, "group_size": 4}
    modulation = {"norm": "rms", "add_one_to_scale": False, "rounding": "once"}
    modules = [
        fusednorm.LayerNorm(8, 0.1, **options),
        fusednorm.RMSNorm(8, 0.1, bias=True, **options),
        fusednorm.LayerNorm(4, 0.1, dim=1),
        fusednorm.GatedRMSNorm(8, 0.1, **gating),
        fusednorm.AdaLayerNorm(8, 0.1, True, **modulation),
    ]
    layer, rms, channel, gated, ada = (randomised(module).to(device) for module in modules)

    def state(module):
        return dict(module.named_parameters(), eps=0.1)

    frames = other[:, :2, None]
    pairs = [
        (layer(x), fusednorm.layer_norm(x, 8, **state(layer), **options)),
        (layer(x, other), fusednorm.add_layer_norm(x, other, 8, **state(layer), **options)),
        (rms(x), fusednorm.rms_norm(x, 8, **state(rms), **options)),
        (rms(x, residual=other), fusednorm.add_rms_norm(x, other, 8, **state(rms), **options)),
        (channel(x), fusednorm.layer_norm(x, 4, **state(channel), dim=1)),
        (gated(x, other), fusednorm.gated_rms_norm(x, other, **state(gated), **gating)),
        (
            ada(x, frames, other, 2),
            fusednorm.adaln_modulate(x, frames, other, 2, **state(ada), **modulation),
        ),
    ]
    for got, expected in pairs:
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("kind", WITH_OFFSET)
def test_a_fresh_or_reset_module_scales_by_one(kind):
    fresh = kind(8, weight_offset=1.0, bias=True)
    reset = kind(8, weight_offset=0.25, bias=True, device="meta").to_empty(device="cpu")
    randomised(reset).reset_parameters()
    for module in (fresh, reset):
        assert list(module.state_dict()) == ["weight", "bias"]
        assert torch.equal(module.weight + module.weight_offset, torch.ones(8))
        assert not module.bias.any()


def test_an_offset_without_a_weight_changes_nothing(device):
    x = torch.randn(3, 8, device=device)
    module = fusednorm.RMSNorm(8, elementwise_affine=False, weight_offset=3.0)
    assert torch.equal(module(x), fusednorm.rms_norm(x, 8))


@pytest.mark.parametrize("kind", [*WITH_OFFSET, fusednorm.AdaLayerNorm])
def test_copies_and_pickles_behave_alike(device, kind):
    options = {"weight_offset": 1.0} if kind in WITH_OFFSET else {"elementwise_affine": True}
    module = randomised(kind(8, **options)).to(device)
    x, other = torch.randn(2, 2, 3, 8, device=device)
    pickled = pickle.dumps(module)
    assert b"fusednorm.modules" in pickled
    assert b"fusednorm._" not in pickled
    for clone in (copy.deepcopy(module), pickle.loads(pickled)):
        torch.testing.assert_close(clone(x, other), module(x, other), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (fusednorm.LayerNorm, {}),
        (fusednorm.LayerNorm, {"weight_offset": 1.0}),
        (fusednorm.RMSNorm, {"bias": True}),
    ],
)
def test_the_encoders_inference_path_computes_the_same_norm(device, kind, options, padded):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    layer.norm1, layer.norm2 = (randomised(kind(16, **options)) for _ in range(2))
    encoder = nn.TransformerEncoder(layer, 1).to(device)
    x = torch.randn(2, 5, 16, device=device)
    mask = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    mask = mask if padded else None
    training = encoder(x, src_key_padding_mask=mask)
    with torch.no_grad():
        inference = encoder.eval()(x, src_key_padding_mask=mask)
    torch.testing.assert_close(inference[:, :3], training[:, :3])


def test_bad_options_are_refused_at_construction():
    with pytest.raises(ValueError, match='LayerNorm: rounding must be "once" or "stepwise"'):
        fusednorm.LayerNorm(8, rounding="twice")
    with pytest.raises(ValueError, match="group_size must be a positive divisor"):
        fusednorm.GatedRMSNorm(8, group_size=3)
    with pytest.raises(ValueError, match='norm must be "layer" or "rms"'):
        fusednorm.AdaLayerNorm(8, norm="group")
    with pytest.raises(ValueError, match=r"x has shape \[1, 2, 4\], but hidden_size is 8"):
        fusednorm.AdaLayerNorm(8)(torch.ones(1, 2, 4), torch.ones(1, 4))
