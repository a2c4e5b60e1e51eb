"""The models, from their published configurations, with random weights and inputs."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples import wan_block
from examples.training import DEVICE, DTYPE

from . import libraries
from .built import Built, Size
from .pair_block import PairBlock


def make_qwen3(size: Size) -> Any:
    from transformers import AutoModelForCausalLM, Qwen3Config

    tiny = size is Size.TINY
    config = Qwen3Config(
        vocab_size=151936 if size is Size.FULL else 512,
        num_hidden_layers=28 if size is Size.FULL else 2,
        hidden_size=64 if tiny else 1024,
        intermediate_size=128 if tiny else 3072,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=8 if tiny else 128,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return AutoModelForCausalLM.from_config(config, dtype=DTYPE).train()


def qwen3_training(size: Size) -> Built:
    model = make_qwen3(size)
    tokens = torch.randint(model.config.vocab_size, (2, 8 if size is Size.TINY else 2048))
    return Built(model, model.model.layers, lambda: model(tokens, labels=tokens).loss)


class CachedLayer(nn.Module):
    """A decoder layer with its own key-value cache, which each step fills to the last place."""

    def __init__(self, layer: Any, cache_shape: tuple[int, ...]) -> None:
        super().__init__()
        layer.self_attn.layer_idx = 0  # Or each layer would be compiled anew.
        self.layer = layer
        self.keys, self.values = (torch.randn(cache_shape, dtype=DTYPE) for _ in range(2))
        is_renamed = "cache" in inspect.signature(layer.forward).parameters
        self.keyword = "cache" if is_renamed else "past_key_values"

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        return self.keys, self.values

    def forward(self, x: Tensor, rotation: tuple[Tensor, Tensor]) -> Tensor:
        return self.layer(x, position_embeddings=rotation, **{self.keyword: self})


def qwen3_decoding(size: Size) -> Built:
    model = make_qwen3(size).eval()
    config, batch, context = model.config, 8, 8 if size is Size.TINY else 1024
    cache_shape = (batch, config.num_key_value_heads, context, config.head_dim)
    layers = [CachedLayer(layer, cache_shape) for layer in model.model.layers]
    tokens, position = torch.randint(config.vocab_size, (batch, 1)), torch.tensor([[context - 1]])

    def decode() -> Tensor:
        x = model.model.embed_tokens(tokens)
        rotation = model.model.rotary_emb(x, position)
        for layer in layers:
            x = layer(x, rotation)
        return model.lm_head(model.model.norm(x))

    return Built(model, layers, decode)


def classifier_loss(model: nn.Module, size: Size, autocast: bool = False) -> Callable[[], Tensor]:
    batch, side = (2, 32) if size is Size.TINY else (128, 224)
    dtype = torch.float32 if autocast else DTYPE
    model.to(dtype, memory_format=torch.channels_last)
    images = torch.randn(batch, side, side, 3, dtype=dtype).permute(0, 3, 1, 2)
    labels = torch.randint(1000, (batch,))

    def loss() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return F.cross_entropy(model(images).float(), labels)

    return loss


def vit(size: Size, autocast: bool = False) -> Built:
    import timm

    changes = {
        Size.FULL: {},
        Size.SHALLOW: {"depth": 2},
        Size.TINY: {"depth": 2, "embed_dim": 96, "img_size": 32},
    }
    model = timm.create_model("vit_base_patch16_224", **changes[size])
    return Built(model, model.blocks, classifier_loss(model, size, autocast))


def convnext(size: Size) -> Built:
    import timm

    changes = {
        Size.FULL: {},
        Size.SHALLOW: {"depths": (1, 1, 1, 1)},
        Size.TINY: {"depths": (1, 1, 1, 1), "dims": (16, 16, 16, 16)},
    }
    # At its usual start of 1e-6, the layer scale would hide a wrong block from the check.
    model = timm.create_model("convnext_tiny", ls_init_value=0.5, **changes[size])
    blocks = [block for stage in model.stages for block in stage.blocks]
    return Built(model, blocks, classifier_loss(model, size))


def one_block(block: nn.Module, *shapes: tuple[int, ...]) -> Built:
    """The first input needs a gradient, as in every block of a model but the first."""
    block.to(DTYPE)
    x, *others = (torch.randn(shape, dtype=DTYPE) for shape in shapes)
    target = torch.randn_like(x)
    return Built(
        block, [block], lambda: F.mse_loss(block(x.detach().requires_grad_(), *others), target)
    )


def wan(size: Size, block: type[nn.Module] = wan_block.EagerBlock) -> Built:
    """The example chooses its own size."""
    lengths = [
        (wan_block.FRAMES * wan_block.FRAME_TOKENS,),
        (wan_block.FRAMES, 6),
        (wan_block.TEXT_TOKENS,),
    ]
    return one_block(block(), *((1, *length, wan_block.WIDTH) for length in lengths))


def evoformer(size: Size) -> Built:
    residues, width = (6, 16) if size is Size.TINY else (384, 128)
    return one_block(PairBlock(width), (residues, residues, width))


@dataclass(frozen=True)
class Model:
    about: str
    stock: Callable[[Size], Built]
    needs: str = "torch"
    has_liger: bool = True
    fused: Callable[[Size], Built] | None = None  # Written with our fusions, and not patched.


MODELS = {
    "qwen3-train": Model("Qwen3-0.6B, 2 × 2048 tokens", qwen3_training, "transformers"),
    "qwen3-decode": Model("Qwen3-0.6B, 8 new tokens on 1024 each", qwen3_decoding, "transformers"),
    "vit": Model("ViT-B/16, 128 images", vit, "timm"),
    "vit-autocast": Model(
        "ViT-B/16, 128 images, fp32 weights under autocast",
        functools.partial(vit, autocast=True),
        "timm",
    ),
    "convnext": Model("ConvNeXt-T, 128 images, channels last", convnext, "timm", has_liger=False),
    "wan": Model(
        "one Wan-style block, 21 × 1560 tokens of 1536",
        wan,
        has_liger=False,
        fused=functools.partial(wan, block=wan_block.FusedBlock),
    ),
    "evoformer": Model("one Evoformer-style pair block, 384 residues", evoformer),
    **{
        name: Model(about, build, needs, has_liger=False)
        for name, (about, needs, build) in libraries.TIMED.items()
    },
}
