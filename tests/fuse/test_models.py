"""Unmodified models of transformers, diffusers and timm."""

import copy

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import fusednorm
from tests.fuse.test_blocks import graphs
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def language(kind, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config), {
        "input_ids": torch.randint(1, 64, (2, 9))
    }


def flux():
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=2, joint_attention_dim=32
    )
    shapes = {
        "hidden_states": (2, 6, 64),
        "encoder_hidden_states": (2, 3, 32),
        "pooled_projections": (2, 768),
        "timestep": (2,),
    }
    ids = {"img_ids": torch.randint(9, (6, 3)), "txt_ids": torch.randint(9, (3, 3))}
    return model, {name: torch.rand(shape) for name, shape in shapes.items()} | ids


def wan():
    model = pytest.importorskip("diffusers").WanTransformer3DModel(
        num_attention_heads=2, ffn_dim=32, num_layers=2, text_dim=32
    )
    inputs = {"hidden_states": torch.randn(2, 16, 2, 4, 4), "timestep": torch.tensor([5, 9])}
    return model, inputs | {"encoder_hidden_states": torch.randn(2, 3, 32)}


def unet():
    model = pytest.importorskip("diffusers").UNet2DModel(
        block_out_channels=(64,), layers_per_block=1, add_attention=False,
        down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",),
    )  # fmt: skip
    return model, {"sample": torch.randn(2, 3, 4, 4), "timestep": torch.tensor([5])}


def vit():
    model = pytest.importorskip("timm").create_model(
        "vit_tiny_patch16_224", depth=2, img_size=32, init_values=0.5
    )
    return model, {"x": torch.randn(2, 3, 32, 32)}


MODELS = {
    "qwen3": (lambda: language("qwen3"), {"rms_norm_rope": 2, "add_rms_norm": 1}),
    "gemma3": (
        lambda: language("gemma3_text", use_cache=False),
        {"rms_norm_rope": 2, "add_rms_norm": 1},
    ),
    "olmo2": (lambda: language("olmo2", use_cache=False), {"rms_norm_rope": 2}),
    "bert": (lambda: language("bert", use_cache=False, is_decoder=True), {"add_layer_norm": 2}),
    "flux": (flux, {"adaln_modulate": 3, "rms_norm_rope": 4, "add_adaln_modulate": 2}),
    "wan": (
        wan,
        {"adaln_modulate": 1, "rms_norm_rope": 2, "add_layer_norm": 1, "add_adaln_modulate": 1},
    ),
    "unet": (unet, {"group_norm": 4}),
    "vit": (vit, {"add_layer_norm": 1}),
}


def results(model, inputs, device, dtype):
    for parameter in model.to(device).parameters():
        parameter.data = parameter.data.to(dtype)
    inputs = {n: t.to(device, dtype if t.is_floating_point() else None) for n, t in inputs.items()}
    # Through cuDNN's attention, stock Flux itself has wrong gradients on torch 2.11.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = model(**inputs)
    out = out if isinstance(out, torch.Tensor) else out[0]
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out))
    return out.float(), torch.cat(
        [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    ).float()


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_fused_and_no_further_from_fp32(device, name):
    build, expected = MODELS[name]
    model, inputs = build()
    for parameter in model.eval().parameters():
        parameter.data = (parameter.data + 0.02 * torch.randn_like(parameter)).to(BF16)
    exact = results(copy.deepcopy(model), inputs, device, torch.float32)
    eager = results(copy.deepcopy(model), inputs, device, BF16)
    report = fusednorm.fuse(model)
    with kernels_must_run():
        ours = results(model, inputs, device, BF16)
    assert (report.fused, report.missed) == (expected, {})
    for got, theirs, wanted in zip(ours, eager, exact, strict=True):
        assert (got - wanted).norm() <= 1.25 * (theirs - wanted).norm() < 0.2 * wanted.norm()


def test_generation_does_not_capture_at_each_step(device):
    model, inputs = language("qwen3")
    options = {
        "input_ids": inputs["input_ids"].to(device),
        "do_sample": False,
        "max_new_tokens": 12,
    }
    expected = model.to(device).eval().generate(**options)
    report, before = fusednorm.fuse(model), graphs()
    for _ in range(2):
        assert torch.equal(model.generate(**options), expected)
        assert graphs() - before == SIZES["num_hidden_layers"]
    assert report.fused["rms_norm_rope"] == 2


def test_lora_and_gradient_checkpointing(device):
    peft = pytest.importorskip("peft")
    model, inputs = language("qwen3", use_cache=False)
    report = fusednorm.fuse(model)
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    )
    model.train().gradient_checkpointing_enable()
    original = copy.deepcopy(model)
    fusednorm.unpatch(original)
    torch.testing.assert_close(
        *(results(m, inputs, device, torch.float32) for m in (model, original)),
        rtol=1e-3,
        atol=1e-4,
    )
    assert (report.fused["rms_norm_rope"], report.missed) == (2, {})
