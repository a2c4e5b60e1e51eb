"""Trains one block of a Wan-style video diffusion transformer in eager PyTorch, then fused."""

import argparse

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusednorm

from .training import DEVICE, DTYPE, ON_GPU, print_back_end, train

WIDTH, HEADS, MLP_WIDTH = (1536, 12, 8960) if ON_GPU else (64, 2, 128)
FRAMES, FRAME_TOKENS, TEXT_TOKENS = (21, 1560, 512) if ON_GPU else (3, 20, 8)
EPS = 1e-6


def by_frame(x: Tensor) -> Tensor:
    return x.unflatten(1, (FRAMES, FRAME_TOKENS))


class Attention(nn.Module):
    def __init__(self, rms_norm: type[nn.RMSNorm]) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.Linear(WIDTH, WIDTH), rms_norm(WIDTH, EPS))
        self.key = nn.Sequential(nn.Linear(WIDTH, WIDTH), rms_norm(WIDTH, EPS))
        self.value = nn.Linear(WIDTH, WIDTH)
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        projected = self.query(x), self.key(context), self.value(context)
        heads = [t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in projected]
        return self.project(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class EagerBlock(nn.Module):
    rms_norm: type[nn.RMSNorm] = nn.RMSNorm

    def __init__(self) -> None:
        super().__init__()
        self.modulation = nn.Parameter(torch.randn(6, WIDTH) / WIDTH**0.5)
        self.self_attention = Attention(self.rms_norm)
        self.cross_norm = nn.LayerNorm(WIDTH, EPS)
        self.cross_attention = Attention(self.rms_norm)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, MLP_WIDTH), nn.GELU("tanh"), nn.Linear(MLP_WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, time: Tensor, text: Tensor) -> Tensor:
        """`time` is [batch, frames, 6, width]: each frame has its own noise level."""
        shift1, scale1, gate1, shift2, scale2, gate2 = (self.modulation + time).chunk(6, dim=2)
        h = self.modulate(x, scale1, shift1)
        h, x = self.gated_add_norm(self.self_attention(h, h), x, gate1)
        h, x = self.add_modulate(self.cross_attention(h, text), x, scale2, shift2)
        return x + (by_frame(self.mlp(h)) * gate2).flatten(1, 2)

    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return (by_frame(F.layer_norm(x, (WIDTH,), eps=EPS)) * (1 + scale) + shift).flatten(1, 2)

    def gated_add_norm(self, branch: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        x = x + (by_frame(branch) * gate).flatten(1, 2)
        return self.cross_norm(x), x

    def add_modulate(
        self, branch: Tensor, x: Tensor, scale: Tensor, shift: Tensor
    ) -> tuple[Tensor, Tensor]:
        x = x + branch
        return self.modulate(x, scale, shift), x


class FusedBlock(EagerBlock):
    """The same block, with each of those three steps as one kernel."""

    rms_norm = fusednorm.RMSNorm

    def modulate(self, x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return fusednorm.adaln_modulate(x, scale, shift, FRAME_TOKENS, EPS)

    def gated_add_norm(self, branch: Tensor, x: Tensor, gate: Tensor) -> tuple[Tensor, Tensor]:
        weight, bias = self.cross_norm.weight, self.cross_norm.bias
        normed, summed = fusednorm.add_layer_norm(
            by_frame(branch), by_frame(x), (WIDTH,), weight, bias, EPS, branch_scale=gate
        )
        return normed.flatten(1, 2), summed.flatten(1, 2)

    def add_modulate(
        self, branch: Tensor, x: Tensor, scale: Tensor, shift: Tensor
    ) -> tuple[Tensor, Tensor]:
        return fusednorm.add_adaln_modulate(branch, x, scale, shift, FRAME_TOKENS, EPS)


def make(block: type[EagerBlock]) -> EagerBlock:
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return block().to(DTYPE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    print_back_end(WIDTH)
    print(f"Training:  {steps} steps, width {WIDTH}, {FRAMES} frames of {FRAME_TOKENS} tokens")
    torch.manual_seed(1)
    tokens = FRAMES * FRAME_TOKENS
    clean, noise, time, text = (
        torch.randn(1, *shape, WIDTH, device=DEVICE, dtype=DTYPE)
        for shape in ((tokens,), (tokens,), (FRAMES, 6), (TEXT_TOKENS,))
    )
    x = (clean + noise).requires_grad_()  # As in every block of a model but the first.

    def denoising_loss(block: nn.Module) -> Tensor:
        x.grad = None
        return F.mse_loss(block(x, time, text).float(), clean.float())

    def first_step(block: nn.Module) -> dict[str, Tensor]:
        out = block(x, time, text)
        grad_x, *grads = torch.autograd.grad(out, [x, *block.parameters()], noise)
        return {
            "output": out.detach().float(),
            "input gradient": grad_x.float(),
            "parameter gradients": torch.cat([grad.flatten() for grad in grads]).float(),
        }

    for name, block in (("PyTorch:", EagerBlock), ("fusednorm:", FusedBlock)):
        print(f"{name:<11}{train(make(block), denoising_loss, steps, lr=1e-4)}")
    eager, fused = first_step(make(EagerBlock)), first_step(make(FusedBlock))
    print("Relative difference between the two, from the same weights:")
    for name, want in eager.items():
        print(f"  {name:<21}{(fused[name] - want).norm() / want.norm():.1e}")


if __name__ == "__main__":
    main()
