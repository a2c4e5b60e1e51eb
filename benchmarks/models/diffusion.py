"""Unmodified models of diffusers, with their real widths and few blocks."""

import torch

from .built import Built, Size, random, ready


def flux(size: Size) -> Built:
    from diffusers import FluxTransformer2DModel

    heads, image, text = (2, 16, 4) if size is Size.TINY else (24, 4096, 512)
    model = FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=heads)
    inputs = {
        "hidden_states": random(1, image, 64),
        "encoder_hidden_states": random(1, text, 4096),
        "pooled_projections": random(1, 768),
        "timestep": random(1).abs(),
        "img_ids": torch.randint(64, (image, 3)),
        "txt_ids": torch.zeros(text, 3),
    }
    return ready(model, inputs, trains=False)


def _denoising(latents: torch.Tensor, text_shape: tuple[int, int]) -> dict:
    """The inputs that most diffusion transformers share."""
    batch = len(latents)
    text, timestep = random(batch, *text_shape), torch.full((batch,), 500)
    return {"hidden_states": latents, "encoder_hidden_states": text, "timestep": timestep}


def wan(size: Size) -> Built:
    from diffusers import WanTransformer3DModel

    heads, hidden, video = (2, 64, (2, 4, 4)) if size is Size.TINY else (12, 8960, (3, 60, 104))
    model = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=hidden, num_layers=3)
    inputs = _denoising(random(2, 16, *video), (8 if size is Size.TINY else 512, 4096))
    return ready(model, inputs, trains=False)


def sd35(size: Size) -> Built:
    from diffusers import SD3Transformer2DModel

    heads, side, text = (1, 4, 4) if size is Size.TINY else (24, 128, 333)
    model = SD3Transformer2DModel(
        num_layers=4, num_attention_heads=heads, caption_projection_dim=64 * heads,
        qk_norm="rms_norm", dual_attention_layers=(0,),
    )  # fmt: skip
    inputs = _denoising(random(2, 16, side, side), (text, 4096))
    return ready(model, inputs | {"pooled_projections": random(2, 2048)}, trains=False)


def sana(size: Size) -> Built:
    from diffusers import SanaTransformer2DModel

    narrow = {
        "num_attention_heads": 2, "num_cross_attention_heads": 2, "cross_attention_head_dim": 32,
        "cross_attention_dim": 64,
    }  # fmt: skip
    options, side, text = (narrow, 4, 4) if size is Size.TINY else ({}, 64, 300)
    model = SanaTransformer2DModel(num_layers=3, **options)
    return ready(model, _denoising(random(2, 32, side, side), (text, 2304)), trains=False)


def cogvideox(size: Size) -> Built:
    from diffusers import CogVideoXTransformer3DModel

    heads, frames, rows, columns = (1, 2, 2, 3) if size is Size.TINY else (48, 4, 30, 45)
    model = CogVideoXTransformer3DModel(
        num_layers=3, num_attention_heads=heads, use_rotary_positional_embeddings=True
    )
    inputs = _denoising(random(1, frames, 16, 2 * rows, 2 * columns), (226, 4096))
    angles = torch.randn(frames * rows * columns, 32).repeat_interleave(2, dim=1)
    return ready(model, inputs | {"image_rotary_emb": (angles.cos(), angles.sin())}, trains=False)


def dit(size: Size) -> Built:
    from diffusers import DiTTransformer2DModel

    batch = 2 if size is Size.TINY else 64
    labels = torch.randint(1000, (batch,))
    inputs = {"hidden_states": random(batch, 4, 32, 32), "timestep": labels, "class_labels": labels}
    return ready(DiTTransformer2DModel(num_layers=2), inputs, trains=True)


def sdxl(size: Size) -> Built:
    from diffusers import UNet2DConditionModel

    widths, batch, side = ((64, 64), 1, 4) if size is Size.TINY else ((640, 1280), 4, 64)
    model = UNet2DConditionModel(
        block_out_channels=widths, attention_head_dim=tuple(width // 64 for width in widths),
        down_block_types=("CrossAttnDownBlock2D",) * 2, up_block_types=("CrossAttnUpBlock2D",) * 2,
        layers_per_block=1, cross_attention_dim=2048, use_linear_projection=True,
    )  # fmt: skip
    inputs = {"sample": random(batch, 4, side, side), "timestep": torch.tensor([500])}
    return ready(model, inputs | {"encoder_hidden_states": random(batch, 77, 2048)}, trains=False)


def unet(size: Size) -> Built:
    from diffusers import UNet2DModel

    widths, batch, side = ((64, 64), 2, 8) if size is Size.TINY else ((320, 640), 16, 64)
    model = UNet2DModel(
        in_channels=4, out_channels=4, block_out_channels=widths, layers_per_block=1,
        add_attention=False, down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )  # fmt: skip
    inputs = {"sample": random(batch, 4, side, side), "timestep": torch.tensor([500])}
    return ready(model, inputs, trains=True)


def vae(size: Size) -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    widths, side = ((64, 64), 4) if size is Size.TINY else ((128, 256, 512, 512), 128)
    blocks = ("UpDecoderBlock2D",) * len(widths)
    model = Decoder(16, up_block_types=blocks, block_out_channels=widths)
    return ready(model, {"sample": random(1, 16, side, side)}, trains=False)


def wan_vae(size: Size) -> Built:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

    width, video = (8, (2, 2, 2)) if size is Size.TINY else (96, (2, 60, 104))
    return ready(WanDecoder3d(dim=width, z_dim=16), {"x": random(1, 16, *video)}, trains=False)
