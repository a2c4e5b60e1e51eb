"""Checks that a patched and compiled model is no slower than the same model only compiled.

    python benchmarks/compiled_models.py [--only REGEX] [--out FILE.json]

Each model compiles in a process of its own, all at once. They are then timed one at a time, in
alternation, so that drifting clocks favour neither. Exits with 1 if any ratio is above 1.02.
"""

from __future__ import annotations

import argparse
import dataclasses
import json
import multiprocessing
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusednorm
from fusednorm import _extension

NOISE = 1.02
ROUNDS = 9
SECONDS_PER_ROUND = 0.1
LAYERS = 3


@dataclasses.dataclass(frozen=True)
class Case:
    batch: int
    length: int
    width: int
    hidden: int
    vision: bool = False
    query_key_norm: bool = False
    autocast: bool = False
    training: bool = True


CASES = {
    "llama-7b train": Case(2, 2048, 4096, 11008),
    "llama-7b decode": Case(8, 1, 4096, 11008, training=False),
    "qwen3-0.6b train": Case(8, 2048, 1024, 3072, query_key_norm=True),
    "qwen3-0.6b prefill": Case(8, 2048, 1024, 3072, query_key_norm=True, training=False),
    "vit-b train": Case(128, 197, 768, 3072, vision=True),
    "vit-b train, autocast": Case(128, 197, 768, 3072, vision=True, autocast=True),
}


class EagerRMSNorm(nn.Module):
    """RMSNorm as language models write it out."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * normed.to(x.dtype)


class Block(nn.Module):
    """A pre-norm block: a ViT's, or a decoder's with rotary positions and a gated MLP."""

    def __init__(self, case: Case) -> None:
        super().__init__()
        self.vision, self.head = case.vision, 64 if case.vision else 128
        norm = nn.LayerNorm if case.vision else EagerRMSNorm
        head_norm = EagerRMSNorm if case.query_key_norm else nn.Identity
        self.norm1, self.norm2 = norm(case.width), norm(case.width)
        self.query_norm, self.key_norm = head_norm(self.head), head_norm(self.head)
        self.query, self.key, self.value, self.out = (
            nn.Linear(case.width, case.width, bias=case.vision) for _ in range(4)
        )
        self.up = nn.Linear(case.width, case.hidden, bias=case.vision)
        self.gate = None if case.vision else nn.Linear(case.width, case.hidden, bias=False)
        self.down = nn.Linear(case.hidden, case.width, bias=case.vision)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.attend(self.norm1(x), cos, sin)
        normed = self.norm2(x)
        up = self.up(normed)
        return x + self.down(F.gelu(up) if self.gate is None else F.silu(self.gate(normed)) * up)

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        query = self.query_norm(self.query(x).unflatten(-1, (-1, self.head))).transpose(1, 2)
        key = self.key_norm(self.key(x).unflatten(-1, (-1, self.head))).transpose(1, 2)
        value = self.value(x).unflatten(-1, (-1, self.head)).transpose(1, 2)
        if not self.vision:
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=not self.vision)
        return self.out(mixed.transpose(1, 2).flatten(2))


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Model(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(case) for _ in range(LAYERS))
        self.norm = (nn.LayerNorm if case.vision else EagerRMSNorm)(case.width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.norm(x)


def make_step(case: Case, patched: bool, device: str) -> Callable[[], Tensor]:
    """A step returns the input's gradient when training, else the output."""
    torch.manual_seed(0)
    dtype = torch.float32 if case.autocast else torch.bfloat16
    with torch.device(device):
        model = Model(case).to(dtype).train(case.training)
        x, upstream = torch.randn(2, case.batch, case.length, case.width, dtype=dtype)
        angles = torch.randn(case.length, 128, dtype=dtype)
    x, cos, sin = x.clone().requires_grad_(case.training), angles.cos(), angles.sin()
    if patched:
        report = fusednorm.patch(model)
        if report.skipped or not report.patched:
            raise RuntimeError(f"not every norm was patched: {report}")
    compiled = torch.compile(model, fullgraph=True)
    leaves = [x, *model.parameters()]

    def step() -> Tensor:
        autocast = torch.autocast(device, torch.bfloat16, enabled=case.autocast)
        with autocast, torch.set_grad_enabled(case.training):
            out = compiled(x, cos, sin)
        return torch.autograd.grad(out, leaves, upstream)[0] if case.training else out

    return step


def serve(case: Case, patched: bool, parent: Connection) -> None:
    """Compiles, reports, then times as many steps as the parent asks for, until it asks for 0."""
    extension = _extension.get(torch.device("cuda"))
    assert extension is not None
    step = make_step(case, patched, "cuda")
    step()
    extension.record_launches(True)
    sample = step()[-1, -1].float().tolist()
    parent.send((len(extension.take_launches()), sample))
    extension.record_launches(False)
    while count := parent.recv():
        step()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            step()
        torch.cuda.synchronize()
        parent.send((time.perf_counter() - start) / count)


def start(case: Case, patched: bool) -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(case, patched, theirs), daemon=True).start()
    theirs.close()  # So that a worker's death ends our wait.
    return ours


def seconds_per_step(worker: Connection, count: int) -> float:
    worker.send(count)
    return worker.recv()


def race(workers: list[Connection]) -> list[float]:
    """Each worker's median milliseconds per step."""
    count = max(3, round(SECONDS_PER_ROUND / seconds_per_step(workers[0], 5)))
    rounds = [[seconds_per_step(worker, count) for worker in workers] for _ in range(ROUNDS)]
    for worker in workers:
        worker.send(0)
    return [1e3 * statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="run the cases whose names match this")
    parser.add_argument("--out", type=Path, help="write the results here as JSON")
    options = parser.parse_args()
    if reason := _extension.why_not(torch.device("cuda")):
        sys.exit(f"This benchmark needs the kernels: {reason}")
    os.environ.update(FUSEDNORM_STRICT="1", TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")

    names = [name for name in CASES if re.search(options.only, name)]
    if not names:
        sys.exit(f"No case matches {options.only!r}; the cases are {list(CASES)}")
    print(f"Compiling {2 * len(names)} models of {LAYERS} layers", flush=True)
    workers = {name: [start(CASES[name], patched) for patched in (False, True)] for name in names}
    reports = {name: [worker.recv() for worker in workers[name]] for name in names}

    print(f"{'':24}{'compiled':>12}{'and patched':>13}{'ratio':>8}{'our launches':>14}")
    results = {}
    for name in names:
        (_, expected), (launches, got) = reports[name]
        error = (
            torch.dist(torch.tensor(got), torch.tensor(expected)) / torch.tensor(expected).norm()
        )
        if not error < 8 * torch.finfo(torch.bfloat16).eps:
            sys.exit(f"{name}: the patched model's result differs by {error:.1%}")
        stock, ours = race(workers[name])
        results[name] = {
            "compiled_ms": stock,
            "patched_ms": ours,
            "ratio": ours / stock,
            "launches": launches,
        }
        print(
            f"{name:24}{stock:9.3f} ms{ours:10.3f} ms{ours / stock:8.3f}{launches:14}", flush=True
        )
    if options.out:
        machine = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}
        options.out.write_text(json.dumps(machine | {"cases": results}, indent=1) + "\n")
    return int(any(result["ratio"] > NOISE for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
