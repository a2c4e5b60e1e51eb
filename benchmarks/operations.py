"""The operations that the benchmarks time, each as eager PyTorch and as a call of ours."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fusednorm

EPS = 1e-6
DROPOUT = 0.1
FP8 = torch.float8_e4m3fn
FP8_GROUP = 128
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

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
    outputs: int = 1  # Output i has the shape of operand i.
    constants: int = 0  # The last operands, which get no gradient.
    is_random: bool = False  # Then only the sizes of the full-size results can be checked.
    trains: bool = True  # Else only forward is timed.
    # (bytes of an element, *sizes): the traffic of other tensors, in each direction.
    other_moves: Callable[..., Traffic] = lambda *sizes: (0, 0)
    # An output's gradient, from its operand.
    gradient: Callable[..., Tensor] = lambda random, operand: random(*operand.shape).to(operand)


def laid_out_alike(random: Random, operand: Tensor) -> Tensor:
    """As attention and a channels-last convolution hand their gradients back."""
    return torch.randn_like(operand)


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


def drop_add_layer(x: Tensor, residual: Tensor, *parameters: Tensor) -> tuple[Tensor, Tensor]:
    summed = F.dropout(x, DROPOUT) + residual
    return layer(summed, *parameters), summed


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


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def qwen_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rotate(weight * F.rms_norm(x, weight.shape, eps=EPS), cos, sin).to(x.dtype)


def flux_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    y = rms(x.reshape(*x.shape[: -1 - (len(weight) > x.shape[-1])], -1), weight).view(x.shape)
    first, second = y.unflatten(-1, (-1, 2)).unbind(-1)
    return (y * cos + torch.stack([-second, first], -1).flatten(-2) * sin).to(x.dtype)


def rope(about: str, eager: Norm, fp32_tables: bool, **options: Any) -> Op:
    def operands(random: Random, tokens: int, heads: int, width: int) -> list[Tensor]:
        if options.get("across_heads"):
            tables = [random(tokens, 1, width).float() for _ in range(2)]
            return [random(tokens, heads, width), random(heads * width), *tables]
        x = random(1, tokens, heads + 16, width)[:, :, :heads].transpose(1, 2)
        tables = [random(1, 1, tokens, width) for _ in range(2)]
        return [x, random(width), *(table.float() if fp32_tables else table for table in tables)]

    def table_moves(size: int, tokens: int, heads: int, width: int) -> Traffic:
        return 2 * tokens * width * (4 if fp32_tables else size), 0

    ours = functools.partial(fusednorm.rms_norm_rope, eps=EPS, **options)
    more: dict[str, Any] = {"constants": 2, "other_moves": table_moves, "gradient": laid_out_alike}
    return Op(about, "TOKENS HEADS WIDTH", operands, eager, ours, **more)


def gated_activation(activation: Any, eager: Norm) -> Op:
    return Op(
        f"a {activation} gate with no norm, on the halves of one projection",
        "ROWS WIDTH",
        lambda random, rows, width: [*random(rows, 2 * width).chunk(2, -1)],
        lambda x, gate: x * eager(gate),
        functools.partial(fusednorm.gated_activation, activation=activation),
        moves=((2, 1), (3, 2)),
    )


def fp8(scaling: str, adds: bool) -> Op:
    """The operands are x, the weight, then a residual and a static scale if there are any."""
    limit, group_size = torch.finfo(FP8).max, FP8_GROUP if scaling == "group" else None

    def operands(random: Random, *sizes: int) -> list[Tensor]:
        residual = [random(*sizes)] if adds else []
        scale = [random().float().fill_(0.04)] if scaling == "static" else []
        return [random(*sizes), random(sizes[-1]), *residual, *scale]

    def eager(x: Tensor, weight: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
        x = x + more[0] if adds else x
        y = rms(x, weight).float().unflatten(-1, (-1, group_size or x.shape[-1]))
        scales = more[-1] if scaling == "static" else y.abs().amax(-1).clamp(min=1e-12) / limit
        values = (y / scales[..., None]).clamp(-limit, limit).flatten(-2).to(FP8)
        return (values, scales, x) if adds else (values, scales)

    def ours(x: Tensor, weight: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
        residual, scale = more[0] if adds else None, more[-1] if scaling == "static" else None
        return fusednorm.rms_norm_fp8(
            x, weight.shape, weight, EPS, residual=residual, scale=scale, group_size=group_size
        )

    def fp8_moves(size: int, *sizes: int) -> Traffic:
        elements = math.prod(sizes)
        return 0, elements + (4 * elements // group_size if group_size else 0)

    scales = "a static scale" if scaling == "static" else f"a scale per {scaling}"
    return Op(
        f"{'residual add, then ' * adds}RMSNorm to FP8 with {scales}",
        "ROWS WIDTH ...",
        operands,
        eager,
        ours,
        moves=((1 + adds, int(adds)), (0, 0)),
        trains=False,
        other_moves=fp8_moves,
    )


def group(about: str, channels_last: bool) -> Op:
    def operands(random: Random, batch: int, channels: int, *sizes: int) -> list[Tensor]:
        x = random(batch, *sizes, channels).movedim(-1, 1)
        return [x if channels_last else x.contiguous(), random(channels), random(channels)]

    return Op(
        about,
        "BATCH CHANNELS LENGTH ...",
        operands,
        lambda x, weight, bias: F.silu(F.group_norm(x, 32, weight, bias, EPS)),
        lambda x, weight, bias: fusednorm.group_norm(x, 32, weight, bias, EPS, activation="silu"),
        gradient=laid_out_alike,
    )


def scaled_add(about: str, by_sample: bool) -> Op:
    def operands(random: Random, *sizes: int) -> list[Tensor]:
        factor = [random(sizes[0], *[1] * len(sizes[1:]))] * by_sample
        return [random(*sizes), random(*sizes), random(sizes[-1]), random(sizes[-1]), *factor]

    def eager(x: Tensor, residual: Tensor, w: Tensor, b: Tensor, factor: Any = 0.5) -> Any:
        summed = residual + x * factor
        return layer(summed, w, b), summed

    def ours(x: Tensor, residual: Tensor, w: Tensor, b: Tensor, factor: Any = 0.5) -> Any:
        return fusednorm.add_layer_norm(x, residual, w.shape, w, b, EPS, branch_scale=factor)

    moves = ((2, 2), (3, 2))
    return Op(about, "ROWS WIDTH ...", operands, eager, ours, moves, outputs=2, constants=by_sample)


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
    "lnP": Op(
        "LayerNorm of an image whose channels are permuted to the end",
        "BATCH CHANNELS LENGTH ...",
        lambda r, *s: [r(*s).movedim(1, -1), r(s[1]), r(s[1])],
        layer,
        our_layer,
    ),
    "lnG": Op(
        "LayerNorm with a transposed gradient",
        "BATCH TOKENS WIDTH",
        lambda r, *s: [r(*s), r(s[-1]), r(s[-1])],
        layer,
        our_layer,
        gradient=lambda r, x: r(*x.mT.shape).mT,
    ),
    "lnA": Op(
        "LayerNorm from fp32 to the case's dtype",
        "ROWS WIDTH ...",
        lambda r, *s: [r(*s).float(), r(s[-1]), r(s[-1])],
        lambda x, w, b: layer(x, w.float(), b.float()).to(w.dtype),
        lambda x, w, b: fusednorm.layer_norm(x, w.shape, w, b, EPS, out_dtype=w.dtype),
        moves=((0, 1), (1, 0)),
        fp32_moves=((1, 0), (1, 1)),
        gradient=lambda r, x: r(*x.shape),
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
    "drop": Op(
        "dropout and a residual add, then LayerNorm",
        "ROWS WIDTH ...",
        lambda r, *s: [r(*s), r(*s), r(s[-1]), r(s[-1])],
        drop_add_layer,
        lambda x, r, w, b: fusednorm.add_layer_norm(x, r, w.shape, w, b, EPS, dropout_p=DROPOUT),
        moves=((2, 2), (3, 2)),
        outputs=2,
        is_random=True,
    ),
    "half": scaled_add("a residual add of half the branch, then LayerNorm", by_sample=False),
    "path": scaled_add("the same with DropPath's factor for each sample", by_sample=True),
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
    "gn": group("GroupNorm of 32 groups, then SiLU", channels_last=False),
    "gnL": group("the same with the channels last", channels_last=True),
    "gnT": Op(
        "the same with a time embedding added first",
        "BATCH CHANNELS LENGTH ...",
        lambda r, n, c, *s: [r(n, *s, c).movedim(-1, 1), r(c), r(c), r(n, c, *[1] * len(s))],
        lambda x, weight, bias, time: F.silu(F.group_norm(x + time, 32, weight, bias, EPS)),
        lambda x, weight, bias, time: fusednorm.group_norm(
            x, 32, weight, bias, EPS, pre_bias=time, activation="silu"
        ),
        gradient=laid_out_alike,
    ),
    "l2": Op(
        "a video VAE's L2 norm over dimension 1, then SiLU",
        "BATCH CHANNELS LENGTH ...",
        lambda r, *s: [r(*s), r(s[1])],
        lambda x, weight: F.silu(
            F.normalize(x) * len(weight) ** 0.5 * weight.view(-1, *[1] * (x.dim() - 2))
        ),
        lambda x, weight: fusednorm.l2_norm(
            x, weight, dim=1, gain=len(weight) ** 0.5, activation="silu"
        ),
    ),
    "in": Op(
        "InstanceNorm",
        "BATCH CHANNELS LENGTH ...",
        lambda r, *s: [r(*s), r(s[1]), r(s[1])],
        lambda x, weight, bias: F.instance_norm(x, weight=weight, bias=bias, eps=EPS),
        lambda x, weight, bias: fusednorm.instance_norm(x, weight=weight, bias=bias, eps=EPS),
    ),
    "rope": rope(
        "packed heads: RMSNorm and RoPE, rounded as Qwen3", qwen_rope, False, rounding="stepwise"
    ),
    "rope32": rope("the same with fp32 tables, rounded once", qwen_rope, True),
    "ropeflux": rope("the same with interleaved pairs", flux_rope, True, interleaved=True),
    "ropewan": rope("the same across heads", flux_rope, True, interleaved=True, across_heads=True),
    "rotate": Op(
        "RoPE with no norm",
        "TOKENS HEADS WIDTH",
        lambda r, tokens, heads, width: [r(tokens, heads, width), *r(2, tokens, 1, width)],
        rotate,
        fusednorm.rope,
        moves=((1, 1), (1, 1)),
        constants=2,
        other_moves=lambda size, tokens, heads, width: (2 * tokens * width * size, 0),
    ),
    "swiglu": gated_activation("silu", F.silu),
    "geglu": gated_activation("gelu", F.gelu),
    **{
        f"{'add' * adds}fp8{scaling}": fp8(scaling, adds)
        for adds in (False, True)
        for scaling in ("row", "group", "static")
    },
}
