"""Dropout on a residual branch, with the mask of csrc/stages/drop.cuh."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._op import route, subclasses
from .._op.signature import ArgumentError, Call, replaced
from .._torch.private import is_exporting
from . import _checks

_WORD = 2**32 - 1
_SEEDS = 2**62


def probability(caller: str, dropout_p: Any) -> float:
    if not 0 <= (share := _checks.number(caller, "dropout_p", dropout_p)) <= 1:
        raise ArgumentError(f"{caller}: dropout_p must be from 0 to 1, not {dropout_p!r}")
    return share


def with_dropout(caller: str, call: Call, share: float) -> Call:
    """As a tensor, the seed follows torch's generator through graphs and checkpoints."""
    if share == 0:
        return call
    if subclasses.is_distributed(call.x):  # Torch knows which ranks must agree on a mask.
        return replaced(call, x=F.dropout(call.x, share))
    route.check_limits(caller, call.x, call.x.shape[-1:])
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and not is_exporting():
        # Under a memory budget the compiler repeats forward's operations in backward, and it
        # restores the generator first only for those inside a checkpoint.
        seed = checkpoint(_draw_seed_outside_inductor, call.x, use_reentrant=False)
    else:
        seed = torch.randint(_SEEDS, (1,), device=call.x.device)
    return replaced(call, seed=seed, dropout_p=share)


def _draw_seed_outside_inductor(x: Tensor) -> Tensor:
    """Inductor would replace `randint` by a draw of its own, which forgets the checkpoint."""
    return torch.ops.aten.random.to(torch.empty(1, dtype=torch.int64, device=x.device), _SEEDS)


def factors(call: Any) -> Tensor:
    """0 or 1 / (1 - p) for each element of x, in float32 or float64."""
    x, share, seed = call.x, call.dropout_p, call.seed.reshape(())
    width = x.shape[-1]
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
    blocks = torch.arange((width + 7) // 8, device=x.device)
    zero = seed * 0  # Inductor would take arithmetic on a bare arange for an index, and narrow it.
    words = philox([blocks ^ zero, rows ^ zero, zero, zero], [seed & _WORD, seed >> 32 & _WORD])
    draws = [draw for w in words for draw in (w, (w << 16 | w >> 16) & _WORD)]
    kept = torch.stack([draw >= min(int(share * 2**32), _WORD) for draw in draws], -1)
    dtype = torch.promote_types(x.dtype, torch.float32)
    return kept.flatten(-2)[..., :width].to(dtype) * (1 / (1 - share) if share < 1 else 0.0)


def philox(counter: list[Tensor], key: list[Tensor]) -> list[Tensor]:
    """Philox4x32-10, on 32-bit words held in int64."""
    for _ in range(10):
        a_high, a_low = _product(counter[0], 0xD2511F53)
        b_high, b_low = _product(counter[2], 0xCD9E8D57)
        counter = [b_high ^ counter[1] ^ key[0], b_low, a_high ^ counter[3] ^ key[1], a_low]
        key = [(key[0] + 0x9E3779B9) & _WORD, (key[1] + 0xBB67AE85) & _WORD]
    return counter


def _product(word: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """Its high and low words. Less 2**32, a multiplier this large cannot overflow an int64."""
    product = word * (multiplier - 2**32)
    return (product >> 32) + word, product & _WORD
