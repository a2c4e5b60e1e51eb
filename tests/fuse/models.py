"""Tiny models of transformers, diffusers and timm. Each function returns (model, inputs)."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}


def language(kind, **options):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES | options)
    return transformers.AutoModelForCausalLM.from_config(config), {
        "input_ids": torch.randint(1, 64, (2, 9))
    }


def flux(depth=1):
    model = pytest.importorskip("diffusers").FluxTransformer2DModel(
        num_layers=depth, num_single_layers=depth, num_attention_heads=2, joint_attention_dim=32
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


def wan_vae():
    model = pytest.importorskip("diffusers").AutoencoderKLWan(
        base_dim=8, z_dim=4, num_res_blocks=1, dim_mult=[1, 2, 2], temperal_downsample=[True, True],
        scale_factor_spatial=4,
    )  # fmt: skip
    return model, {"sample": torch.randn(1, 3, 13, 16, 16)}


def dc_ae():
    halves = {
        "block_types": ("ResBlock", "EfficientViTBlock"),
        "block_out_channels": (16, 32),
        "qkv_multiscales": ((), (5,)),
        "layers_per_block": (1, 1),
    }
    options = {f"{half}_{name}": halves[name] for half in ("encoder", "decoder") for name in halves}
    model = pytest.importorskip("diffusers").AutoencoderDC(
        latent_channels=4, attention_head_dim=8, **options
    )
    return model, {"sample": torch.randn(2, 3, 16, 16)}


def mochi_decoder():
    widths = {f"{half}_block_out_channels": (32,) * 4 for half in ("encoder", "decoder")}
    model = pytest.importorskip("diffusers").AutoencoderKLMochi(
        latent_channels=4, layers_per_block=(1,) * 5, **widths
    )
    return model.decoder, {"hidden_states": torch.randn(1, 4, 2, 2, 2)}


def cogvideox():
    model = pytest.importorskip("diffusers").CogVideoXTransformer3DModel(
        num_attention_heads=2, attention_head_dim=16, in_channels=4, out_channels=4, num_layers=2,
        time_embed_dim=8, text_embed_dim=8, sample_width=4, sample_height=4, sample_frames=5,
        max_text_seq_length=3, use_rotary_positional_embeddings=True,
    )  # fmt: skip
    inputs = {"hidden_states": torch.randn(1, 2, 4, 4, 4), "timestep": torch.tensor([5])}
    inputs |= {"encoder_hidden_states": torch.randn(1, 3, 8)}
    return model, inputs | {"image_rotary_emb": tuple(torch.randn(2, 8, 16))}


def on_device(build, device):
    """The same weights and inputs each time. Zeros, as in a fresh gate, would hide mistakes."""
    torch.manual_seed(0)
    model, inputs = build()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
    return model.to(device), tree_map_only(torch.Tensor, lambda t: t.to(device), inputs)


def output_of(model, inputs):
    # Through cuDNN's attention, stock Flux itself has wrong gradients on torch 2.11.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = model(**inputs)
    return out if isinstance(out, torch.Tensor) else out[0]


def backward(out):
    out.backward(torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out))


def gradients(model):
    """All in one vector, since some are nothing but rounding errors."""
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None]).float()
