"""One model in each of its variants: built, checked against the stock one, and then timed."""

import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import fusednorm
from examples.training import DEVICE, ON_GPU
from fusednorm._build import extension as loader

from .built import Built, Size
from .zoo import MODELS

# The relative error between two bf16 runs. It only keeps a wrong model out of the table.
ALLOWED_ERROR = 5e-2
WARM_UP_STEPS = 3  # `fuse` learns from its first calls.
ROUNDS, STEPS = 5, 5  # In each round, every variant has a turn of that many steps.


def _compile(built: Built) -> None:
    for part in built.compiled_parts:
        part.compile(dynamic=False)


def _fuse(built: Built, **options: bool) -> None:
    fusednorm.fuse(built.model, **options)


VARIANTS: dict[str, Callable[[Built], Any]] = {
    "stock": lambda built: None,
    "patch": lambda built: fusednorm.patch(built.model),
    "fuse": _fuse,
    "recompute": functools.partial(_fuse, recompute=True),
    "inductor": functools.partial(_fuse, inductor=True),
    "compile": _compile,
}
OURS = ("patch", "fuse", "recompute", "inductor")


def build(name: str, size: Size) -> Built:
    """Every call gives the same weights and inputs."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        built = MODELS[name].build(size)
    torch.nn.Module.to(built.model, DEVICE)  # Some tables are made on the CPU whatever the default.
    return built


def outcome(built: Built, out: Tensor) -> list[Tensor]:
    """The output, every parameter's gradient, and then the norms' gradients on their own."""
    norms = [m for m in built.model.modules() if "norm" in type(m).__name__.lower()]
    groups = [built.model.parameters(), (p for m in norms for p in m.parameters(recurse=False))]
    grads = [[p.grad.flatten() for p in group if p.grad is not None] for group in groups]
    return [out, *(torch.cat(group) for group in grads if group)]


def _synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def _seconds(step: Callable[[], object], count: int) -> float:
    """The mean over steps that follow each other without a pause, as in a real loop."""
    _synchronize()
    began = time.perf_counter()
    for _ in range(count):
        step()
    _synchronize()
    return (time.perf_counter() - began) / count


class Trial:
    def __init__(self, name: str, size: Size) -> None:
        self.name, self.size = name, size
        self.variants: dict[str, Built] = {}
        self.expected: list[Tensor] = []

    def prepare(self, variant: str) -> dict[str, float] | None:
        """Runs a variant's first steps. "stock" must come first. None if it does not apply."""
        built = build(self.name, self.size)
        if variant == "recompute" and not built.model.training:
            return None
        if stock := self.variants.get("stock"):  # The weights never change, so one copy serves all.
            for own, shared in zip(built.model.parameters(), stock.model.parameters(), strict=True):
                own.data = shared.data
        torch.cuda.empty_cache()
        try:
            began = time.perf_counter()
            VARIANTS[variant](built)
            results = outcome(built, built.step())
            _synchronize()
            entry = {"first_call_s": time.perf_counter() - began, "error": self._check(results)}
            del results
            _seconds(built.step, WARM_UP_STEPS)
            entry |= self._profile(built, variant)
        finally:
            built.model.zero_grad()
            torch.cuda.empty_cache()
        self.variants[variant] = built
        return entry

    def _check(self, results: list[Tensor]) -> float:
        self.expected = self.expected or results
        pairs = zip(results, self.expected, strict=True)
        errors = [(a.float() - b).norm() / b.float().norm() for a, b in pairs]
        if not (error := torch.stack(errors).max().item()) <= ALLOWED_ERROR:
            raise ArithmeticError(f"wrong result, with a relative error of {error:.2g}")
        return error

    def _profile(self, built: Built, variant: str) -> dict[str, float]:
        """The memory that one step needs beyond the weights, and our launches in it."""
        built.model.zero_grad()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        before, extension = torch.cuda.memory_allocated(), loader.loaded
        if extension:
            extension.record_launches(True)
            extension.take_launches()
        built.step()
        launches = len(extension.take_launches()) if extension else 0
        if extension:
            extension.record_launches(False)
        if ON_GPU and variant in ("patch", "fuse") and not launches:
            raise RuntimeError("none of our kernels ran")
        return {"peak_bytes": torch.cuda.max_memory_allocated() - before, "launches": launches}

    def time(self) -> dict[str, dict[str, float]]:
        """Each variant's median step, and the part of a step that the host takes to queue it."""
        gc.collect()
        gc.freeze()  # A full collection of what compiling left would land in some timed step.
        steps: dict[str, list[float]] = {variant: [] for variant in self.variants}
        hosts: dict[str, list[float]] = {variant: [] for variant in self.variants}
        for _ in range(ROUNDS):
            for variant, built in self.variants.items():
                built.step()
                steps[variant].append(_seconds(built.step, STEPS))
                began = time.perf_counter()
                built.step()
                hosts[variant].append(time.perf_counter() - began)
        gc.unfreeze()
        return {
            variant: {
                "ms": 1000 * statistics.median(steps[variant]),
                "host_ms": 1000 * statistics.median(hosts[variant]),
            }
            for variant in self.variants
        }
