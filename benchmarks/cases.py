"""The problems that are timed. A case is written OP:SIZES[:DTYPE], as in `rms:4096x1024:fp16`."""

import math
import re
from dataclasses import dataclass

import torch
from torch import Tensor

from .operations import DTYPES, OPS, Op, Random, Traffic


@dataclass(frozen=True)
class Case:
    kind: str
    sizes: tuple[int, ...]
    dtype_name: str = "bf16"

    @classmethod
    def parse(cls, text: str) -> "Case":
        parts = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*)*)(?::(\w+))?", text)
        if parts is None:
            raise ValueError(f"{text!r} is not OP:SIZES[:DTYPE], such as rms:4096x1024:fp16")
        case = cls(parts[1], tuple(map(int, parts[2].split("x"))), parts[3] or cls.dtype_name)
        for name, known in ((case.kind, OPS), (case.dtype_name, DTYPES)):
            if name not in known:
                raise ValueError(f"{text!r}: {name!r} is not one of {', '.join(known)}")
        names = case.op.sizes.removesuffix("...").split()
        spare = len(case.sizes) - len(names)
        if spare < 0 or (spare > 0 and not case.op.sizes.endswith("...")):
            raise ValueError(f"{text!r}: {case.kind} takes the sizes {case.op.sizes}")
        return case

    def __str__(self) -> str:
        name = f"{self.kind}:{'x'.join(map(str, self.sizes))}:{self.dtype_name}"
        return name.removesuffix(f":{Case.dtype_name}")

    @property
    def op(self) -> Op:
        return OPS[self.kind]

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.dtype_name]

    @property
    def input_bytes(self) -> int:
        return math.prod(self.sizes) * self.dtype.itemsize

    def traffic(self) -> list[Traffic]:
        """Of forward and of any backward. Parameters and statistics are too small to count."""
        own, fp32 = self.input_bytes, 4 * math.prod(self.sizes)
        other = self.op.other_moves(self.dtype.itemsize, *self.sizes)
        return [
            tuple(own * moves[i] + fp32 * fp32_moves[i] + other[i] for i in (0, 1))
            for moves, fp32_moves in zip(self.op.moves, self.op.fp32_moves, strict=True)
        ][: 1 + self.op.trains]

    def operands(self, device: str) -> list[Tensor]:
        """Random leaves, with the strides the case is about."""
        views = self.op.operands(self._random(device), *self.sizes)
        trained = len(views) - self.op.constants if self.op.trains else 0
        return [view.detach().requires_grad_(i < trained) for i, view in enumerate(views)]

    def output_gradients(self, operands: list[Tensor]) -> list[Tensor]:
        count = self.op.outputs if self.op.trains else 0
        return [self.op.gradient(self._random(t.device), t) for t in operands[:count]]

    def _random(self, device: str | torch.device) -> Random:
        return lambda *shape: torch.randn(shape, dtype=self.dtype, device=device)
