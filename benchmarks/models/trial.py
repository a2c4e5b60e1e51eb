"""One model with one library's norms: built, checked against the stock model, then timed."""

import gc
import time

import torch
from torch import Tensor, nn

import fusednorm
from examples.training import DEVICE, ON_GPU
from fusednorm._build import extension as loader

from .built import Built, Size
from .zoo import MODELS

MODES = ("eager", "compiled")
# Relative error between two bf16 runs of a few layers. It keeps a wrong model out of the table.
ALLOWED_ERROR = 5e-2


def build(name: str, library: str, size: Size) -> Built:
    """The same weights and inputs, whatever the library."""
    model = MODELS[name]
    torch.manual_seed(0)
    with torch.device(DEVICE):
        built = (model.fused if model.fused and library == "ours" else model.stock)(size)
    if library == "liger":
        swap_in_liger(built.model)
    elif library == "ours" and not model.fused:
        report = fusednorm.patch(built.model)
        if report.skipped or not report.patched:
            raise RuntimeError(f"not every norm was patched: {report.skipped}")
    return built


def swap_in_liger(model: nn.Module) -> None:
    """Its norms alone, with their defaults; none of its other kernels."""
    from liger_kernel.transformers import LigerLayerNorm, LigerRMSNorm

    for name, old in list(model.named_modules()):
        if isinstance(old, nn.LayerNorm):
            new = LigerLayerNorm(len(old.weight), old.eps, bias=True)
            new.bias = old.bias
            # Its Triton backend makes this copy itself. Its CuTe one fails on a transposed tensor.
            new.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        elif type(old).__name__ == "Qwen3RMSNorm":
            new = LigerRMSNorm(len(old.weight), old.variance_epsilon)
        else:
            continue
        new.weight = old.weight
        model.set_submodule(name, new)


def run(built: Built) -> Tensor:
    """Forward, and backward too if the model is in training mode."""
    with torch.set_grad_enabled(built.model.training):
        result = built.run()
    if built.model.training:
        result.backward()
    return result


def outcome(built: Built) -> list[Tensor]:
    """The logits, or when training every parameter's gradient, and then the norms' on their own."""
    result = run(built)
    if not built.model.training:
        return [result.float()]
    norms = [m for m in built.model.modules() if "norm" in type(m).__name__.lower()]
    groups = [list(built.model.parameters()), [p for m in norms for p in m.parameters(False)]]
    groups = [[p for p in group if p.grad is not None] for group in groups]
    results = [torch.cat([p.grad.flatten() for p in group]).float() for group in groups if group]
    built.model.zero_grad()
    return results


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


class Trial:
    def __init__(self, name: str, library: str, tiny: bool) -> None:
        self.name, self.library, self.tiny = name, library, tiny
        self.first_call: dict[str, float] = {}

    def load(self, size: Size) -> None:
        self.built = build(self.name, self.library, Size.TINY if self.tiny else size)
        # Liger may break the graph. For the others a break would be our fault, so it is an error.
        options = {"fullgraph": self.library != "liger", "dynamic": False}
        self.compiled = [torch.compile(block.forward, **options) for block in self.built.blocks]
        self.entries = {}
        for mode in MODES if self.library == "fuse" else ():
            fusednorm.fuse(self.built.model, inductor=mode == "compiled")
            modules = self.built.model.modules()
            self.entries[mode] = [(module, module._compiled_call_impl) for module in modules]

    def switch_to(self, mode: str) -> None:
        if self.library == "fuse":  # Fusing again would forget what the first calls have learned.
            for module, entry in self.entries[mode]:
                module._compiled_call_impl = entry
            return
        for block, compiled in zip(self.built.blocks, self.compiled, strict=True):
            vars(block).pop("forward", None)
            if mode == "compiled":
                block.forward = compiled

    def check(self, mode: str) -> float:
        """Compiles what `mode` needs on a shallow model, and returns its error against stock."""
        try:
            self.load(Size.SHALLOW)
            self.switch_to(mode)
            began = time.perf_counter()
            got = outcome(self.built)
            synchronize()
            self.first_call[mode] = time.perf_counter() - began
            want = outcome(build(self.name, "stock", Size.TINY if self.tiny else Size.SHALLOW))
            pairs = zip(got, want, strict=True)
            error = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
        finally:
            self.built = self.compiled = self.entries = got = want = None
            gc.collect()
            torch.cuda.empty_cache()
        if not error <= ALLOWED_ERROR:
            raise ArithmeticError(f"wrong result, with a relative error of {error:.2g}")
        return error

    def start(self) -> None:
        self.load(Size.FULL)
        self.switch_to(MODES[0])
        self.optimizer = torch.optim.AdamW(self.built.model.parameters(), 1e-5, fused=ON_GPU)
        self.step()  # Allocates the optimiser's state.
        gc.collect()
        gc.freeze()  # A full collection of what compiling left would land in some timed step.

    def step(self) -> None:
        run(self.built)
        if self.built.model.training:
            self.optimizer.step()
            self.optimizer.zero_grad()
        synchronize()

    def profile(self, mode: str) -> dict[str, float]:
        """One step's peak memory, weights and optimiser state included, and our launches in it."""
        self.switch_to(mode)
        self.step()
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        extension = loader.loaded
        if extension:
            extension.record_launches(True)
            extension.take_launches()
        self.step()
        launches = len(extension.take_launches()) if extension else 0
        if extension:
            extension.record_launches(False)
        if ON_GPU and self.library in ("ours", "fuse") and mode == "eager" and not launches:
            raise RuntimeError("none of our kernels ran")
        peak = torch.cuda.max_memory_allocated() if ON_GPU else 0
        return {"peak_bytes": peak, "launches": launches, "first_call_s": self.first_call[mode]}

    def time(self, mode: str, seconds: float) -> list[float]:
        """Wall milliseconds of each of as many steps as fill `seconds`; at least one."""
        self.switch_to(mode)
        times: list[float] = []
        while not times or sum(times) < 1000 * seconds:
            began = time.perf_counter()
            self.step()
            times.append(1000 * (time.perf_counter() - began))
        return times
