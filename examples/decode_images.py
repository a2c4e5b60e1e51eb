"""Decodes latents with a small VAE-like model: as it is written, then after `fusednorm.fuse`."""

import argparse
import copy
import statistics
import time

import torch
from torch import Tensor, nn

import fusednorm

from .training import DEVICE, DTYPE, ON_GPU

WIDTHS, LATENT_SIZE = ((256, 256, 128, 128), 96) if ON_GPU else ((64, 32), 8)
LATENT_CHANNELS = 4


def convolution(channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, out_channels, 3, padding=1)
    )


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def decoder() -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels, width in zip((LATENT_CHANNELS, *WIDTHS), WIDTHS, strict=False):
        layers += [nn.Upsample(scale_factor=2)] if layers else []
        layers.append(nn.Conv2d(channels, width, 3, padding=1))
        layers.append(Residual(convolution(width, width), convolution(width, width)))
    return nn.Sequential(*layers, convolution(WIDTHS[-1], 3))


@torch.inference_mode()
def decode(model: nn.Module, latents: Tensor, steps: int) -> tuple[Tensor, float]:
    """The image, and the median milliseconds that it took."""
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        image = model(latents)
        image.sum().item()  # Waits for the GPU.
        seconds.append(time.perf_counter() - began)
    return image, 1000 * statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if steps < 1:
        parser.error("--steps must be at least 1")

    torch.manual_seed(0)
    stock = decoder().to(DEVICE, DTYPE)
    latents = torch.randn(1, LATENT_CHANNELS, LATENT_SIZE, LATENT_SIZE, device=DEVICE, dtype=DTYPE)
    exact = decode(copy.deepcopy(stock).float(), latents.float(), 1)[0]
    fused = copy.deepcopy(stock)
    fusednorm.fuse(fused)
    count = sum(isinstance(module, nn.GroupNorm) for module in stock.modules())
    print(f"Decoding:  an image of {exact.shape[2]} x {exact.shape[3]}, through {count} GroupNorms")
    for name, model in (("PyTorch:", stock), ("fuse:", fused)):
        image, milliseconds = decode(model, latents, steps)
        error = (image - exact).norm() / exact.norm()
        print(f"{name:<11}{milliseconds:.2f} ms an image   {error:.1e} from float32")


if __name__ == "__main__":
    main()
