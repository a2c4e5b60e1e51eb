"""One case, one contender: check the result, then time it."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from . import timing
from .cases import Case
from .contenders import CONTENDERS, Contender
from .operations import FP8, Norm
from .suites import BESIDE

DIRECTIONS = ("forward", "backward")
# Relative error of a whole tensor. This only keeps a wrong kernel out of the tables; it leaves
# room for eager's chain of roundings. The tests hold ours to much less.
ALLOWED_ERROR = {torch.bfloat16: 1e-2, torch.float16: 1e-2, torch.float32: 1e-4}
# A few FP8 values round the other way from those of an fp32 norm, each by a whole step.
ALLOWED_FP8_ERROR = 2**-5


def outputs_of(norm: Norm, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    result = norm(*operands)
    return result if isinstance(result, tuple) else (result,)


def trained(operands: Sequence[Tensor]) -> list[Tensor]:
    return [operand for operand in operands if operand.requires_grad]


def train_step(norm: Norm, operands: Sequence[Tensor], grads: Sequence[Tensor]) -> list[Tensor]:
    """The outputs, then the gradient of each operand that trains."""
    outputs = outputs_of(norm, operands)
    gradients = torch.autograd.grad(outputs, trained(operands), grads) if grads else ()
    return [*(output.detach() for output in outputs), *gradients]


class Workload:
    """A case's tensors and right answers, made when first needed and shared by the contenders."""

    def __init__(self, case: Case, device: str = "cuda") -> None:
        self.case, self.device = case, device
        self.copies = timing.rotation_length(case.input_bytes)

    def sample(self) -> tuple[list[Tensor], list[Tensor]]:
        operands = self.case.operands(self.device)
        return operands, self.case.output_gradients(operands)

    @functools.cached_property
    def rotation(self) -> list[tuple[list[Tensor], list[Tensor]]]:
        return [self.sample() for _ in range(self.copies)]

    @functools.cached_property
    def expected(self) -> list[Tensor]:
        operands, grads = self.rotation[0]
        widened = [t.detach().float().requires_grad_(t.requires_grad) for t in operands]
        return train_step(self.case.op.eager, widened, [grad.float() for grad in grads])

    def limit(self) -> dict[str, float]:
        return {
            direction: timing.limit_us(*traffic, self.case.dtype, self.copies)
            for direction, traffic in zip(DIRECTIONS, self.case.traffic(), strict=False)
        }

    def check(self, contender: Contender, norm: Norm) -> float:
        """The worst relative error of any output or gradient; raises if it is too large."""
        operands, grads = self.rotation[0]
        results = train_step(norm, contender.adapt(self.case, operands), grads)
        worst = 0.0
        for got, want in zip(results, self.expected, strict=True):
            if self.case.op.is_random:
                if want.shape != operands[0].shape:
                    continue
                got, want = got.float().norm(), want.norm()
            allowed = ALLOWED_FP8_ERROR if want.dtype == FP8 else ALLOWED_ERROR[self.case.dtype]
            want = want.float()
            error = ((got.float() - want).norm() / want.norm().clamp(min=1e-30)).item()
            if not error <= allowed:
                raise ArithmeticError(f"wrong result, with a relative error of {error:.2g}")
            worst = max(worst, error)
        return worst

    @staticmethod
    def backward_calls(norm: Norm, rotation: Sequence[tuple]) -> list[timing.Call]:
        differentiate = functools.partial(torch.autograd.grad, retain_graph=True)
        return [
            functools.partial(differentiate, outputs_of(norm, xs), trained(xs), grads)
            for xs, grads in rotation
        ]

    def gpu_time(self, contender: Contender) -> dict[str, float] | None:
        """Microseconds each way, or None if the contender does not offer this operation."""
        norm = contender.build(self.case)
        if norm is None:
            return None
        error = self.check(contender, norm)
        rotation = [(contender.adapt(self.case, xs), grads) for xs, grads in self.rotation]
        peak = timing.peak_bytes(lambda: train_step(norm, *rotation[0]))
        forward = timing.replay_us([functools.partial(norm, *xs) for xs, _ in rotation])
        result = {"forward": forward, "error": error, "peak_bytes": peak}
        if self.case.op.trains:
            calls = self.backward_calls(norm, rotation)
            result["backward"] = timing.replay_us(calls)
            if str(self.case) in BESIDE:
                result["beside"] = timing.replay_beside_us(calls, result["backward"])
        return result

    def host_time(self, contender: Contender) -> dict[str, float] | None:
        """Wall microseconds per eager call."""
        norm = contender.build(self.case)
        if norm is None:
            return None
        self.check(contender, norm)
        operands, grads = self.rotation[0]
        operands = contender.adapt(self.case, operands)
        with torch.no_grad():
            inference = timing.host_us(lambda: norm(*operands))
        if not self.case.op.trains:
            return {"inference": inference}
        leaves = trained(operands)
        training = timing.host_us(lambda: torch.autograd.grad(norm(*operands), leaves, grads))
        return {"inference": inference, "training": training}


class Stopwatch:
    """What the worker of a race runs. It keeps the tensors of the latest case, and no others."""

    def __init__(self, device: str = "cuda") -> None:
        if device == "cuda":
            timing.start()
        self.device = device
        self.workload: Workload | None = None

    def measure(self, table: str, case: Case, name: str) -> dict[str, float] | None:
        """One entry of the table "gpu" or "host". `name` is a contender's, or "limit"."""
        if self.workload is None or self.workload.case != case:
            self.workload = Workload(case, self.device)
        if name == "limit":
            return self.workload.limit()
        measure = self.workload.gpu_time if table == "gpu" else self.workload.host_time
        return measure(CONTENDERS[name])

    def check_device(self) -> None:
        """Raises after an illegal access or a broken graph capture, which no later call cures."""
        torch.cuda.empty_cache()
        torch.randn(8, device=self.device).sum().item()
