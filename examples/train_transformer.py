"""Trains a small transformer from the same weights: as it is, and after `fusednorm.fuse`."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusednorm

from .training import DEVICE, DTYPE, ON_GPU, print_back_end, train

WIDTH, LAYERS, BATCH, CONTEXT = (1024, 4, 32, 1024) if ON_GPU else (128, 2, 8, 64)
HEAD_WIDTH = 64
BYTE_VALUES = 256
# The options that each run gives `fuse`.
RUNS = {"PyTorch:": None, "fuse:": {}, "recompute:": {"recompute": True}}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.query_norm = nn.RMSNorm(HEAD_WIDTH, eps=1e-6)
        self.key_norm = nn.RMSNorm(HEAD_WIDTH, eps=1e-6)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        packed = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = packed.unbind(2)
        heads = [t.transpose(1, 2) for t in (self.query_norm(query), self.key_norm(key), value)]
        attended = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        value, gate = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(value * F.silu(gate))


class ByteTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTE_VALUES, WIDTH)
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.final_norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, BYTE_VALUES)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.final_norm(self.blocks(self.embed(tokens) + self.positions)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    # The model learns to predict the next byte of this file.
    text = torch.tensor(list(Path(__file__).read_bytes()), device=DEVICE)
    windows = text.unfold(0, CONTEXT + 1, 1)

    def next_byte_loss(model: nn.Module) -> Tensor:
        batch = windows[torch.randint(len(windows), (BATCH,), device=DEVICE)]
        logits = model(batch[:, :-1])
        return F.cross_entropy(logits.flatten(0, 1).float(), batch[:, 1:].flatten())

    print_back_end(WIDTH)
    print(f"Training:  {steps} steps of {BATCH * CONTEXT} tokens, {LAYERS} layers of width {WIDTH}")
    for name, options in RUNS.items():
        torch.manual_seed(0)
        model = ByteTransformer().to(DEVICE, DTYPE)
        report = None if options is None else fusednorm.fuse(model, **options)
        print(f"{name:<11}{train(model, next_byte_loss, steps, lr=3e-4)}")
    print(f"\n{report}\n")


if __name__ == "__main__":
    main()
