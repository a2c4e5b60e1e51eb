"""Dropout on a residual branch.

No mask is stored. `with_dropout` draws one random seed, and adds it and the probability to the
`Call`. Whether an element is kept then follows from that seed, its row and its column, so the
forward and backward kernels each compute the same mask with Philox.

`factors` computes that mask in plain PyTorch, for the reference. It must agree bit for bit with the
dropout stage in csrc/stages/, because a forward on the kernels may meet a backward by formula.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._op import route, subclasses
from .._op.signature import ArgumentError, Call, replaced
from .._torch.private import compiler_may_redraw, is_exporting
from . import _checks

_WORD = 2**32 - 1  # This masks a 32-bit word, which torch can hold only in an int64.
_SEED_LIMIT = 2**62


def probability(caller: str, dropout_p: Any) -> float:
    """Checks `dropout_p`, and returns it as a float."""
    p = _checks.number(caller, "dropout_p", dropout_p)
    if not 0 <= p <= 1:
        raise ArgumentError(f"{caller}: dropout_p must be from 0 to 1, not {dropout_p!r}")
    return p


def with_dropout(caller: str, call: Call, p: float) -> Call:
    """Returns the call with dropout of probability `p` on its x.

    The seed is a tensor from torch's generator, and not a Python int. So each replay of a CUDA
    graph gets a new one, and a checkpoint's recomputation gets the same one.
    """
    if p == 0:
        return call
    if subclasses.is_distributed(call.x):  # Torch knows which ranks must agree on a mask.
        return replaced(call, x=F.dropout(call.x, p))
    route.check_limits(caller, call.x, call.x.shape[-1:])
    is_compiled = torch.compiler.is_dynamo_compiling() and not is_exporting()
    if is_compiled and torch.is_grad_enabled() and compiler_may_redraw():
        # The compiler restores the generator first only for the operations inside a checkpoint.
        seed = checkpoint(_draw_seed_on_the_cpu, call.x, use_reentrant=False)
        seed = seed.to(call.x.device, non_blocking=True)
    else:
        seed = torch.randint(_SEED_LIMIT, (1,), device=call.x.device)
    return replaced(call, seed=seed, dropout_p=p)


def _draw_seed_on_the_cpu(x: Tensor) -> Tensor:
    """Inductor would replace `randint` by a draw of its own, which forgets the checkpoint.

    On a GPU the draw would come from a generator of the graph's own. `torch.manual_seed` does not
    reach that one, and an eager checkpoint around the graph does not rewind it.
    """
    seed = torch.empty(1, dtype=torch.int64, device="cpu")
    return torch.ops.aten.random.to(seed, _SEED_LIMIT)


def factors(call: Any) -> Tensor:
    """Returns 0 or 1 / (1 - p) for each element of x, in float32 or float64.

    One call of Philox serves eight adjacent columns. Its counter is (column // 8, row, 0, 0), and
    its key is the seed. Each of its four words serves two columns: the first as it is, and the
    second with its halves swapped. A column is dropped if its number is below p * 2**32.
    """
    x, p, seed = call.x, call.dropout_p, call.seed.reshape(())
    width = x.shape[-1]
    rows = torch.arange(x.shape[:-1].numel(), device=x.device).view(*x.shape[:-1], 1)
    blocks = torch.arange((width + 7) // 8, device=x.device)
    # Inductor would take arithmetic on a bare arange for index arithmetic, and narrow it to 32
    # bits. Mixing in a zero that it cannot see through prevents that.
    zero = seed * 0
    words = philox(
        counter=[blocks ^ zero, rows ^ zero, zero, zero], key=[seed & _WORD, (seed >> 32) & _WORD]
    )
    draws = []
    for word in words:
        draws += [word, ((word << 16) | (word >> 16)) & _WORD]
    threshold = min(int(p * 2**32), _WORD)
    is_kept = torch.stack([draw >= threshold for draw in draws], -1).flatten(-2)[..., :width]
    kept_scale = 1 / (1 - p) if p < 1 else 0.0
    return is_kept.to(torch.promote_types(x.dtype, torch.float32)) * kept_scale


def philox(counter: list[Tensor], key: list[Tensor]) -> list[Tensor]:
    """Computes Philox4x32-10 (Salmon et al., 2011), on 32-bit words that are held in int64."""
    for _ in range(10):
        a_high, a_low = _multiply_wide(counter[0], 0xD2511F53)
        b_high, b_low = _multiply_wide(counter[2], 0xCD9E8D57)
        counter = [b_high ^ counter[1] ^ key[0], b_low, a_high ^ counter[3] ^ key[1], a_low]
        key = [(key[0] + 0x9E3779B9) & _WORD, (key[1] + 0xBB67AE85) & _WORD]
    return counter


def _multiply_wide(word: Tensor, multiplier: int) -> tuple[Tensor, Tensor]:
    """Returns the high and low words of the 64-bit product, for a multiplier above 2**31.

    That product could overflow a signed int64. Multiplying by `multiplier - 2**32` cannot, and it
    gives the same low word, and a high word that is too small by exactly `word`.
    """
    product = word * (multiplier - 2**32)
    return (product >> 32) + word, product & _WORD
