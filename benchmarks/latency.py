"""Times the short calls of serving, in microseconds, beside eager PyTorch and FlashInfer.

Each call runs many times back to back in one CUDA graph, on inputs that stay in L2, as they do in a
server. A case is OP:TOKENSxWIDTH, and OP is one of rms, add, fp8, addfp8 and rope. `add` works in
place. `rope` is QK-norm and RoPE in place, on heads of 128 from a packed projection of that width.
"""

import argparse
import importlib.util
import itertools
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import fusednorm

from . import timing
from .operations import EPS

FP8 = torch.float8_e4m3fn
HEAD, POSITIONS, REPEATS = 128, 4096, 64
TOKENS = (1, 8, 64, 512)
CASES = [
    *(
        f"{op}:{tokens}x{width}"
        for op, width, tokens in itertools.product(
            ("rms", "add", "fp8", "addfp8"), (2048, 4096, 8192), TOKENS
        )
    ),
    *(f"rope:{tokens}x6144" for tokens in TOKENS),
]
# Each entry runs one operation, and returns the result that is checked.
Calls = dict[str, Callable[[], Tensor]]


class Inputs:
    """Equal sizes give equal values, so each contender can have inputs of its own to overwrite."""

    def __init__(self, tokens: int, width: int, device: str) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, device=device).bfloat16()

        self.x, self.stream, self.weight = (
            random(tokens, width),
            random(tokens, width),
            random(width),
        )
        self.shape, self.scale = (width,), torch.ones(1, device=device)
        heads = self.x.view(tokens, -1, HEAD)
        key_heads = heads.shape[1] // 6
        self.q, self.k = heads[:, : 4 * key_heads], heads[:, 4 * key_heads : 5 * key_heads]
        self.head_weight, angles = random(HEAD), random(POSITIONS, HEAD // 2)
        self.cos, self.sin = angles.cos(), angles.sin()
        self.positions = torch.randint(POSITIONS, (tokens, 1), generator=generator, device=device)


def ours(t: Inputs) -> Calls:
    norm = t.shape, t.weight, EPS
    tables = t.head_weight, t.head_weight, t.cos, t.sin, EPS
    return {
        "rms": lambda: fusednorm.rms_norm(t.x, *norm),
        "add": lambda: fusednorm.add_rms_norm(t.x, t.stream, *norm, out=t.x, residual_out=t.stream)[
            0
        ],
        "fp8": lambda: fusednorm.rms_norm_fp8(t.x, *norm, scale=t.scale)[0],
        "addfp8": lambda: fusednorm.rms_norm_fp8(
            t.x, *norm, scale=t.scale, residual=t.stream, residual_out=t.stream
        )[0],
        "rope": lambda: fusednorm.qk_norm_rope(
            t.q, t.k, *tables, positions=t.positions, rotary_dim=HEAD, out=(t.q, t.k)
        )[0],
    }


def eager(t: Inputs) -> Calls:
    def norm(x: Tensor) -> Tensor:
        return F.rms_norm(x, t.shape, t.weight, EPS)

    def rotated(x: Tensor) -> Tensor:
        cos, sin = t.cos[t.positions], t.sin[t.positions]
        a, b = F.rms_norm(x, (HEAD,), t.head_weight, EPS).chunk(2, -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    return {
        "rms": lambda: norm(t.x),
        "add": lambda: norm(t.stream.add_(t.x)),
        "fp8": lambda: (norm(t.x) / t.scale).to(FP8),
        "addfp8": lambda: (norm(t.stream.add_(t.x)) / t.scale).to(FP8),
        "rope": lambda: (rotated(t.q), rotated(t.k))[0],
    }


def flashinfer(t: Inputs) -> Calls:
    peer = importlib.import_module("flashinfer.norm")
    values = torch.empty_like(t.x, dtype=FP8)

    def add() -> Tensor:
        peer.fused_add_rmsnorm(t.x, t.stream, t.weight, EPS)
        return t.x

    def fp8() -> Tensor:
        peer.rmsnorm_quant(values, t.x, t.weight, t.scale, EPS)
        return values

    def add_fp8() -> Tensor:
        peer.fused_add_rmsnorm_quant(values, t.x, t.stream, t.weight, t.scale, EPS)
        return values

    return {
        "rms": lambda: peer.rmsnorm(t.x, t.weight, EPS),
        "add": add,
        "fp8": fp8,
        "addfp8": add_fp8,
    }


def checked_call(
    contender: Callable[[Inputs], Calls], case: str, device: str
) -> timing.Call | None:
    """Returns None if the contender lacks the operation, and raises if its result is wrong."""
    op, _, sizes = case.partition(":")
    tokens, width = map(int, sizes.split("x"))
    call = contender(Inputs(tokens, width, device)).get(op)
    if call is None:
        return None
    expected = eager(Inputs(tokens, width, device))[op]().float()
    error = float((call().float() - expected).norm() / expected.norm())
    if not error < (5e-2 if "fp8" in op else 1e-2):
        raise RuntimeError(f"{contender.__name__} is wrong by {error:.2g} in {case}")
    return lambda: call() is None  # Dropping each result lets the next call reuse its memory.


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.latency", description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="CASE")
    cases = parser.parse_args().cases
    timing.start()
    contenders = [ours, eager, *[flashinfer] * bool(importlib.util.find_spec("flashinfer"))]
    print(f"{torch.cuda.get_device_name()}: GPU µs / host µs for each call\n")
    print("| Case |", " | ".join(each.__name__ for each in contenders), "|")
    print("|---" * (1 + len(contenders)) + "|")
    for case in cases:
        calls = [checked_call(contender, case, "cuda") for contender in contenders]
        cells = [
            f"{timing.replay_us([call] * REPEATS):.2f} / {timing.host_us(call, 3):.1f}"
            if call
            else "–"
            for call in calls
        ]
        print(f"| `{case}` |", " | ".join(cells), "|", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
