"""The models that the benchmarks know. They have random weights and inputs."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from . import diffusion, language
from .built import Built, Size, random, ready
from .pair_block import PairBlock


class Model(NamedTuple):
    about: str
    needs: str  # The library that it comes from.
    build: Callable[[Size], Built]


def dinov2(size: Size) -> Built:
    import timm

    depth, batch, side = (2, 1, 28) if size is Size.TINY else (6, 96, 224)
    # At its usual start of 1e-5, LayerScale would hide a wrong block from the check.
    model = timm.create_model(
        "vit_base_patch14_dinov2", depth=depth, img_size=side, num_classes=0, init_values=1.0
    )
    images = random(batch, 3, side, side, dtype=torch.float32)
    return ready(model, {"x": images}, trains=True, autocast=True)


def classifier(name: str, size: Size) -> Built:
    import timm

    model = timm.create_model(name, depths=(2, 2, 2, 2))
    images = random(1 if size is Size.TINY else 128, 224, 224, 3).permute(0, 3, 1, 2)
    # Swin's masks are cast too, because it adds them to the attention's scores.
    model.to(images.dtype, memory_format=torch.channels_last)
    return ready(model, {"x": images}, trains=True)


def pair_block(size: Size) -> Built:
    """Its input needs a gradient, as in every block of a model but the first."""
    residues, width = (6, 16) if size is Size.TINY else (384, 128)
    pair = random(residues, residues, width, dtype=torch.float32).requires_grad_()
    return ready(PairBlock(width), {"pair": pair}, trains=True, autocast=True)


def _language(
    about: str, kind: str, batch: int, tokens: int, options: dict, autocast: bool = False
) -> Model:
    about = f"{about}, 4 layers, {batch} × {tokens} tokens, training{' under autocast' * autocast}"
    build = partial(language.training, kind, batch, tokens, options, autocast=autocast)
    return Model(about, "transformers", build)


def _diffusion(about: str, build: Callable[[Size], Built]) -> Model:
    return Model(about, "diffusers", build)


MODELS = {
    "qwen3": _language("Qwen3-0.6B", "qwen3", 8, 2048, language.QWEN3),
    "gemma3": _language("Gemma3-1B", "gemma3_text", 16, 1024, language.GEMMA3),
    "llama": _language("Llama-1B", "llama", 4, 2048, language.LLAMA),
    "llama-autocast": _language("Llama-1B", "llama", 4, 2048, language.LLAMA, autocast=True),
    "bert": _language("BERT", "bert", 64, 512, language.BERT),
    "dinov2": Model("DINOv2-B, 6 blocks, 96 images, training under autocast", "timm", dinov2),
    "pair": Model(
        "A protein pair block, 384 residues, training under autocast", "torch", pair_block
    ),
    "unet": _diffusion("A UNet of 320 and 640 channels, 16 latents, training", diffusion.unet),
    "flux": _diffusion("Flux, 3 blocks, 4608 tokens", diffusion.flux),
    "wan": _diffusion("Wan-1.3B, 3 blocks, 2 × 4680 tokens", diffusion.wan),
    "sd35": _diffusion("SD3.5, 4 blocks, 2 × 4429 tokens", diffusion.sd35),
    "sana": _diffusion("Sana, 3 blocks, 2 × 4096 tokens", diffusion.sana),
    "cogvideox": _diffusion("CogVideoX, 3 blocks, 5626 tokens", diffusion.cogvideox),
    "sdxl": _diffusion("Two levels of SDXL's UNet, 4 latents", diffusion.sdxl),
    "vae": _diffusion("Flux's VAE, decoding 1024 × 1024", diffusion.vae),
    "wan-vae": _diffusion("Wan's VAE, decoding 480 × 832", diffusion.wan_vae),
    "decode": Model(
        "Qwen3-0.6B, one new token for 8 sequences of 1024", "transformers", language.qwen3_decoding
    ),
}
# These are not timed whole. `benchmarks.calls` replays their norm calls.
OTHERS = {
    "llama-7b": _language("Llama-7B", "llama", 2, 2048, {}),
    "gpt2": _language("GPT-2", "gpt2", 32, 1024, {}),
    "t5": _language("T5-small's encoder", "t5", 64, 512, {}),
    "whisper": _language("Whisper-tiny's encoder", "whisper", 64, 1500, {"pad_token_id": 0}),
    "dit": _diffusion("DiT-XL/2, 2 blocks, 64 latents, training", diffusion.dit),
    "swin": Model("Swin-T, training", "timm", partial(classifier, "swin_tiny_patch4_window7_224")),
    "convnext": Model("ConvNeXt-T, training", "timm", partial(classifier, "convnext_tiny")),
}
