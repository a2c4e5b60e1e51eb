"""What the examples share: the choice of device, and a timed training loop."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

import fusednorm

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
DTYPE = torch.bfloat16 if ON_GPU and torch.cuda.get_device_capability()[0] >= 8 else torch.float32


@dataclass
class Run:
    losses: list[float]
    step_ms: float
    peak_mib: float | None

    def __str__(self) -> str:
        line = f"loss {self.losses[0]:.4f} -> {self.losses[-1]:.4f}   {self.step_ms:.2f} ms a step"
        return f"{line}   peak {self.peak_mib:.0f} MiB" if self.peak_mib else line


def print_back_end(width: int) -> None:
    """Comes first, so that a build at first use is not taken for a slow step."""
    if ON_GPU:
        print(f"Device:    {torch.cuda.get_device_name()}, {DTYPE}")
    else:
        print(f"Device:    CPU, {DTYPE} (no GPU was found, so the model is tiny)")
    if fusednorm.is_available():
        sample = torch.empty(4096, width, dtype=DTYPE, device=DEVICE)
        print(f"Back end:  CUDA kernels ({fusednorm.explain(sample, (width,))})")
    else:
        print("Back end:  the plain PyTorch fallback; `python -m fusednorm` says why")


def train(model: nn.Module, loss_of: Callable[[nn.Module], Tensor], steps: int, lr: float) -> Run:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=ON_GPU)
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
    losses, seconds = [], []
    for _ in range(steps):
        began = time.perf_counter()
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())  # Waits for the GPU.
        seconds.append(time.perf_counter() - began)
    peak = torch.cuda.max_memory_allocated() / 2**20 if ON_GPU else None
    # The first steps also load kernels and fill the allocator.
    return Run(losses, 1000 * statistics.median(seconds[steps // 4 :]), peak)
