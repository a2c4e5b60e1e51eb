"""The problems that are timed. A case is written OP:SIZES[:DTYPE], as in `rms:4096x1024:fp16`."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import fusednorm

EPS = 1e-6
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

CORE = [
    *(f"rms:32768x{width}" for width in (1024, 4096, 8192)),
    "rms:16384x16384",
    "rms:4096x65536",
    "rms:4096x4096",
    "rms:16384x2240",
    "rms:1048576x128",
    "rms:16384x4096:fp32",
    "rms:32x4096",
    "ln:8192x768",
    "ln:65536x768",
    "ln:32768x1600:fp16",
    "ln:16384x5120",
    "ln:8192x12288",
    "ln:1048576x64",
    "ln:147456x128",
    "ln:32768x1024:fp32",
    "ln:32768x1001",
    "lnT:1x768x768x128",
    "qk:16384x32x128",
    "add:16384x4096",
    "gate:16384x4096",
    "ada:1x21x1560x1536",
    "ada:1x21x1560x5120",
    "ada:4x1x4096x3072",
    "chan:64x256x56x56",
]
MORE_FUSIONS = [
    "token:1x16384x3072",
    "addada:1x21x1560x1536",
    "add32:16384x4096",
    "chan:1x384x21x60x104",
]
HOST = ["rms:8x4096", "ln:8x4096"]

Norm = Callable[..., Tensor | tuple[Tensor, ...]]
Random = Callable[..., Tensor]
Traffic = tuple[int, int]  # Bytes read and written


@dataclass(frozen=True)
class Op:
    about: str
    sizes: str  # Their names; "..." stands for any number more.
    operands: Callable[..., list[Tensor]]  # (random, *sizes); the input comes first.
    eager: Norm
    ours: Norm
    # The least traffic of forward and backward, in tensors of the input's size.
    moves: tuple[Traffic, Traffic] = ((1, 1), (2, 1))
    fp32_moves: tuple[Traffic, Traffic] = ((0, 0), (0, 0))  # The same for tensors always in fp32.
    outputs: int = 1  # Output i has the shape and dtype of operand i.


def rms(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, EPS)


def layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, EPS)


def add_rms(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    summed = x + residual
    return rms(summed, weight), summed


def add_rms_fp32(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    normed, summed = add_rms(x, residual, weight.float())
    return normed.to(x.dtype), summed


def by_frame(x: Tensor, scale: Tensor) -> Tensor:
    return x.unflatten(1, (scale.shape[1], -1))


def modulate_tokens(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=EPS) * (1 + scale) + shift


def modulate_frames(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return modulate_tokens(by_frame(x, scale), scale, shift).flatten(1, 2)


def add_modulate(
    x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    summed = residual + (by_frame(x, gate) * gate).flatten(1, 2)
    return modulate_frames(summed, scale, shift), summed


def our_rms(x: Tensor, weight: Tensor) -> Tensor:
    return fusednorm.rms_norm(x, weight.shape, weight, EPS)


def our_layer(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return fusednorm.layer_norm(x, weight.shape, weight, bias, EPS)


def our_add_rms(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return fusednorm.add_rms_norm(x, residual, weight.shape, weight, EPS)


def our_modulate_frames(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return fusednorm.adaln_modulate(x, scale, shift, x.shape[1] // scale.shape[1], EPS)


def our_add_modulate(
    x: Tensor, residual: Tensor, scale: Tensor, shift: Tensor, gate: Tensor
) -> tuple[Tensor, Tensor]:
    tokens = x.shape[1] // scale.shape[1]
    return fusednorm.add_adaln_modulate(x, residual, scale, shift, tokens, EPS, branch_scale=gate)


def video(random: Random, *sizes: int, streams: int, modulations: int) -> list[Tensor]:
    """Token streams, then modulations cut from one projection of six, as in a DiT block."""
    batch, frames, tokens, width = sizes
    inputs = [random(batch, frames * tokens, width) for _ in range(streams)]
    return [*inputs, *random(batch, frames, 6, width).chunk(6, dim=2)[:modulations]]


OPS = {
    "rms": Op("RMSNorm", "ROWS WIDTH ...", lambda r, *s: [r(*s), r(s[-1])], rms, our_rms),
    "ln": Op(
        "LayerNorm", "ROWS WIDTH ...", lambda r, *s: [r(*s), r(s[-1]), r(s[-1])], layer, our_layer
    ),
    "lnT": Op(
        "LayerNorm of a transposed pair tensor",
        "BATCH I J WIDTH",
        lambda r, *s: [r(*s).transpose(1, 2), r(s[-1]), r(s[-1])],
        layer,
        our_layer,
    ),
    "qk": Op(
        "RMSNorm of query heads packed beside 8 key and 8 value heads",
        "TOKENS HEADS WIDTH",
        lambda r, tokens, heads, width: [r(tokens, heads + 16, width)[:, :heads], r(width)],
        rms,
        our_rms,
    ),
    "add": Op(
        "residual add, then RMSNorm",
        "ROWS WIDTH ...",
        lambda r, *s: [r(*s), r(*s), r(s[-1])],
        add_rms,
        our_add_rms,
        moves=((2, 2), (3, 1)),
        outputs=2,
    ),
    "add32": Op(
        "the same on an fp32 residual stream",
        "ROWS WIDTH ...",
        lambda r, *s: [r(*s), r(*s).float(), r(s[-1])],
        add_rms_fp32,
        our_add_rms,
        moves=((1, 1), (1, 1)),
        fp32_moves=((1, 1), (2, 1)),
        outputs=2,
    ),
    "gate": Op(
        "RMSNorm times SiLU of a gate",
        "ROWS WIDTH ...",
        lambda r, *s: [r(*s), r(*s), r(s[-1])],
        lambda x, gate, weight: rms(x, weight) * F.silu(gate),
        lambda x, gate, weight: fusednorm.gated_rms_norm(x, gate, weight, EPS),
        moves=((2, 1), (3, 2)),
    ),
    "ada": Op(
        "adaLN, modulated per frame",
        "BATCH FRAMES TOKENS WIDTH",
        lambda r, *s: video(r, *s, streams=1, modulations=2),
        modulate_frames,
        our_modulate_frames,
    ),
    "addada": Op(
        "gated residual add, then adaLN",
        "BATCH FRAMES TOKENS WIDTH",
        lambda r, *s: video(r, *s, streams=2, modulations=3),
        add_modulate,
        our_add_modulate,
        moves=((2, 2), (4, 2)),
        outputs=2,
    ),
    "token": Op(
        "adaLN, modulated per token",
        "BATCH TOKENS WIDTH",
        lambda r, *s: [r(*s), *r(*s[:2], 6 * s[2]).chunk(6, dim=2)[:2]],
        modulate_tokens,
        lambda x, scale, shift: fusednorm.adaln_modulate(x, scale, shift, eps=EPS),
        moves=((3, 1), (3, 2)),  # The shift's gradient is the output's, and need not be written.
    ),
    "chan": Op(
        "LayerNorm over dimension 1",
        "BATCH CHANNELS LENGTH ...",
        lambda r, *s: [r(*s), r(s[1]), r(s[1])],
        lambda x, weight, bias: layer(x.movedim(1, -1), weight, bias).movedim(-1, 1),
        lambda x, weight, bias: fusednorm.layer_norm(x, weight.shape, weight, bias, EPS, dim=1),
    ),
}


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
        """Of forward and of backward. Parameters and statistics are too small to count."""
        own, fp32 = self.input_bytes, 4 * math.prod(self.sizes)
        return [
            (own * moves[0] + fp32 * fp32_moves[0], own * moves[1] + fp32 * fp32_moves[1])
            for moves, fp32_moves in zip(self.op.moves, self.op.fp32_moves, strict=True)
        ]

    def operands(self, device: str) -> list[Tensor]:
        """Random leaves that require gradients, with the strides the case is about."""

        def random(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        return [view.detach().requires_grad_() for view in self.op.operands(random, *self.sizes)]

    def output_gradients(self, operands: list[Tensor]) -> list[Tensor]:
        return [
            torch.randn_like(operand, memory_format=torch.contiguous_format)
            for operand in operands[: self.op.outputs]
        ]
