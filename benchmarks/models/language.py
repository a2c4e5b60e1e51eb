"""Unmodified models of transformers, with their real widths."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .built import Built, Size, random, ready

QWEN3 = {
    "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128,
}  # fmt: skip
GEMMA3 = {
    "hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
    "num_key_value_heads": 1, "sliding_window": 2048,
}  # fmt: skip
LLAMA = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
# With so little dropout, its kernels run and two runs can still be compared.
BERT = {"hidden_dropout_prob": 1e-7, "attention_probs_dropout_prob": 0}


def _from_config(kind: str, layers: int, options: dict, size: Size) -> Any:
    import transformers

    options = options | {"vocab_size": 1024, "use_cache": False, "num_hidden_layers": layers}
    if size is Size.TINY:
        options |= {"num_hidden_layers": 1, "intermediate_size": 64}
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))


def training(
    kind: str, batch: int, tokens: int, options: dict, size: Size, autocast: bool = False
) -> Built:
    """It is compiled layer by layer: traced whole, transformers takes a slower attention."""
    model = _from_config(kind, 4, options, size)
    model = model.encoder if model.config.is_encoder_decoder else model
    layers = next(m for m in model.modules() if isinstance(m, nn.ModuleList))
    batch, tokens = (1, 8) if size is Size.TINY else (batch, tokens)
    if kind == "whisper":
        inputs = {"input_features": random(batch, 80, 2 * model.max_source_positions)}
    else:
        inputs = {"input_ids": torch.randint(1024, (batch, tokens))}
    return ready(model, inputs, trains=True, autocast=autocast, parts=layers)


class _Cache:
    """One layer's keys and values, which each step fills to the last place."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.keys, self.values = random(*shape), random(*shape)

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        self.keys[:, :, -1:], self.values[:, :, -1:] = key, value
        return self.keys, self.values


class _Decoder(nn.Module):
    """Makes one new token of each sequence, with caches that stay the same size."""

    def __init__(self, model: Any, batch: int, context: int) -> None:
        super().__init__()
        self.model, self.position = model, torch.tensor([[context - 1]])
        shape = (batch, model.config.num_key_value_heads, context, model.config.head_dim)
        self.caches = [_Cache(shape) for _ in model.layers]
        for layer in model.layers:
            layer.self_attn.layer_idx = 0  # Or each layer would be compiled anew.
        is_renamed = "cache" in inspect.signature(model.layers[0].forward).parameters
        self.keyword = "cache" if is_renamed else "past_key_values"

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.model.embed_tokens(tokens)
        rotation = self.model.rotary_emb(x, self.position)
        for layer, cache in zip(self.model.layers, self.caches, strict=True):
            x = layer(x, position_embeddings=rotation, **{self.keyword: cache})
        return self.model.norm(x)


def qwen3_decoding(size: Size) -> Built:
    model = _from_config("qwen3", 28, QWEN3, size)
    decoder = _Decoder(model, batch=8, context=8 if size is Size.TINY else 1024)
    return ready(decoder, {"tokens": torch.randint(1024, (8, 1))}, trains=False, parts=model.layers)
