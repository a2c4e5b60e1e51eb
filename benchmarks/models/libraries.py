"""Unmodified models of transformers, diffusers and timm: their real widths, and few layers."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.training import DTYPE

from .built import Built, Size


def random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE)


def ready(model: nn.Module, trains: bool, blocks: Any = None, **inputs: Any) -> Built:
    for parameter in model.train(trains).parameters():  # Buffers stay in fp32, as when loaded.
        parameter.data = parameter.data.to(DTYPE)

    def run() -> Tensor:
        out = model(**inputs)
        out = out if isinstance(out, Tensor) else out[0]
        return F.mse_loss(out, out.detach().roll(1, -1)) if trains else out

    return Built(model, [model] if blocks is None else blocks, run)


def encoder(kind: str, batch: int, tokens: int, size: Size, **options: Any) -> Built:
    """It is compiled layer by layer: traced whole, transformers takes a slower attention."""
    import transformers

    tiny = size is Size.TINY
    options |= {"vocab_size": 1024, "use_cache": False, "num_hidden_layers": 1 if tiny else 4}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))
    model = model.encoder if model.config.is_encoder_decoder else model
    layers = next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    if kind == "whisper":
        return ready(
            model,
            True,
            layers,
            input_features=random(1 if tiny else batch, 80, 2 * model.max_source_positions),
        )
    return ready(
        model, True, layers, input_ids=torch.randint(1024, (1, 8) if tiny else (batch, tokens))
    )


def flux(size: Size) -> Built:
    from diffusers import FluxTransformer2DModel

    heads, image, text = (2, 16, 4) if size is Size.TINY else (24, 4096, 512)
    return ready(
        FluxTransformer2DModel(num_layers=1, num_single_layers=2, num_attention_heads=heads),
        False,
        hidden_states=random(1, image, 64),
        encoder_hidden_states=random(1, text, 4096),
        pooled_projections=random(1, 768),
        timestep=random(1).abs(),
        img_ids=torch.randint(64, (image, 3)),
        txt_ids=torch.zeros(text, 3),
    )


def wan(size: Size) -> Built:
    from diffusers import WanTransformer3DModel

    heads, hidden, video = (2, 64, (2, 4, 4)) if size is Size.TINY else (12, 8960, (3, 60, 104))
    return ready(
        WanTransformer3DModel(num_attention_heads=heads, ffn_dim=hidden, num_layers=3),
        False,
        hidden_states=random(2, 16, *video),
        timestep=torch.tensor([500, 500]),
        encoder_hidden_states=random(2, 8 if size is Size.TINY else 512, 4096),
    )


def dit(size: Size) -> Built:
    from diffusers import DiTTransformer2DModel

    batch = 2 if size is Size.TINY else 64
    labels = torch.randint(1000, (batch,))
    model = DiTTransformer2DModel(num_layers=2)
    return ready(
        model, True, hidden_states=random(batch, 4, 32, 32), timestep=labels, class_labels=labels
    )


def vae(size: Size) -> Built:
    from diffusers.models.autoencoders.vae import Decoder

    widths, side = ((64, 64), 4) if size is Size.TINY else ((128, 256, 512, 512), 128)
    model = Decoder(
        16, up_block_types=("UpDecoderBlock2D",) * len(widths), block_out_channels=widths
    )
    return ready(model, False, sample=random(1, 16, side, side))


def wan_vae(size: Size) -> Built:
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanDecoder3d

    width, video = (8, (2, 2, 2)) if size is Size.TINY else (96, (2, 60, 104))
    return ready(WanDecoder3d(dim=width, z_dim=16), False, x=random(1, 16, *video))


def unet(size: Size) -> Built:
    from diffusers import UNet2DModel

    widths, batch, side = ((64, 64), 2, 8) if size is Size.TINY else ((320, 640), 16, 64)
    model = UNet2DModel(
        in_channels=4, out_channels=4, block_out_channels=widths, layers_per_block=1,
        add_attention=False, down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
    )  # fmt: skip
    return ready(model, True, sample=random(batch, 4, side, side), timestep=torch.tensor([500]))


def swin(size: Size) -> Built:
    import timm

    model = timm.create_model("swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2))
    model.to(DTYPE)  # Its masks too, which it adds to the attention's scores.
    return ready(model, True, x=random(1 if size is Size.TINY else 128, 3, 224, 224))


def _language(about: str, kind: str, batch: int, tokens: int, **options: Any) -> tuple:
    build = functools.partial(encoder, kind, batch, tokens, **options)
    return f"{about}, 4 layers, {batch} × {tokens} tokens", "transformers", build


# (about, the library that it needs, its builder)
TIMED = {
    "gemma3": _language(
        "Gemma3-1B", "gemma3_text", 16, 1024, hidden_size=1152, intermediate_size=6912,
        num_attention_heads=4, num_key_value_heads=1, sliding_window=2048,
    ),
    # With so little dropout, runs can still be compared.
    "bert": _language(
        "BERT", "bert", 64, 512, hidden_dropout_prob=1e-7, attention_probs_dropout_prob=0
    ),
    "flux": ("Flux, 3 blocks, 4608 tokens, inference", "diffusers", flux),
    "wan-dit": ("Wan-1.3B, 3 blocks, 2 × 4680 tokens, inference", "diffusers", wan),
    "vae": ("Flux's VAE, decoding 1024 × 1024", "diffusers", vae),
    "wan-vae": ("Wan's VAE, decoding 480 × 832", "diffusers", wan_vae),
    "unet": ("a UNet of 320 and 640 channels, 16 latents", "diffusers", unet),
}  # fmt: skip
# Only their norm calls are replayed.
OTHERS = {
    "llama": _language("Llama-7B", "llama", 2, 2048),
    "gpt2": _language("GPT-2", "gpt2", 32, 1024),
    "t5": _language("T5-small's encoder", "t5", 64, 512),
    "whisper": _language("Whisper-tiny's encoder", "whisper", 64, 1500, pad_token_id=0),
    "dit": ("DiT-XL/2, 2 blocks, 64 latents", "diffusers", dit),
    "swin": ("Swin-T, 128 images", "timm", swin),
}
