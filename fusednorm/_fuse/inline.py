"""Recognises a LayerNorm or RMSNorm of rows that a block writes out in tensor operations.

The code may have one square root. If what is under it is the variance plus eps, the rest is a
rational function, and agreeing with the formula on random numbers all but proves that it is that.
"""

import contextlib

from torch import Tensor
from torch.fx import Node

from .._op import reference
from .._op.signature import KERNEL_DTYPES, Call
from . import regions
from .capture.bundles import is_root
from .capture.operations import Kind
from .nodes import ARITHMETIC, facts, is_served, is_written_after, memory, tensor_inputs, value
from .regions import EXACT, Trial, agree

_NAMES = ARITHMETIC | {"div", "rdiv", "reciprocal", "pow", "square", "sqrt", "rsqrt"}
_HUGE = 2.0**40


def norm_ending_in(end: Node) -> tuple[Call, Node, list[Node], Node] | None:
    """If `end` scales rows by their statistic: its options, its input, its nodes and its root."""
    shapes = [value(each).shape for each in tensor_inputs(end) if is_served(each)]
    if not (is_served(end) and any(shape[-1:] == (1,) for shape in shapes)):
        return None
    for region in regions.before(end, _may_be_part):
        leaves = regions.leaves(region)
        roots = [node for node in region if is_root(facts(node).form)]
        if len(leaves) != 1 or len(roots) != 1 or not is_served(x := leaves[0]):
            continue
        if _can_replace(region, x, end):
            with contextlib.suppress(RuntimeError):
                trial = Trial(region, keeps_numbers=True)
                if spec := _matching(trial, x, tensor_inputs(roots[0])[0], end):
                    return spec, x, region, roots[0]
    return None


def _can_replace(region: list[Node], x: Node, end: Node) -> bool:
    shape = value(x).shape
    is_apart = memory(x) != memory(end) and not is_written_after(end, x)
    return bool(shape) and shape == value(end).shape and is_apart and not regions.conflict(region)


def _may_be_part(node: Node) -> bool:
    known = facts(node)
    results = value(node) if isinstance(value(node), tuple) else [value(node)]
    is_allowed = known.name in _NAMES or known.kind in (Kind.REDUCE, Kind.COPY, Kind.RESHAPE)
    return is_allowed and not known.is_opaque and all(t.dtype in KERNEL_DTYPES for t in results)


def _matching(trial: Trial, leaf: Node, radicand: Node, end: Node) -> Call | None:
    """Returns the norm that the region computes, or None. `radicand` is what is under its root.

    An input of zeros reveals eps. The region must then agree with the formula where the variance
    dwarfs eps, where eps matters, and on huge values.
    """
    noise = trial.values[leaf]

    def run(x: Tensor) -> list[Tensor]:
        trial.values[leaf] = x
        return trial.run([radicand, end])

    if not (eps := float(run(noise * 0)[0].max())) > 0:
        return None

    def holds(x: Tensor, centre: bool) -> bool:
        under, out = run(x)
        expected = reference.forward(Call(x, eps=eps, centre=centre, out_dtype=x.dtype))[0]
        spread = (x - centre * x.mean(-1, keepdim=True)).square().mean(-1) + eps
        return agree(under.flatten(), spread.flatten(), EXACT) and agree(out, expected, EXACT)

    for centre in (False, True):
        if all(holds(noise * scale, centre) for scale in (1, eps**0.5, _HUGE)):
            return Call(value(leaf), eps=eps, centre=centre)
    return None
