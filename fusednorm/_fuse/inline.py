"""Recognises a LayerNorm or RMSNorm of rows that a block writes out in tensor operations.

The code may have one square root. If what is under it is the variance plus eps, the rest is a
rational function, and agreeing with the formula on random numbers proves that it is the formula.
"""

import contextlib

import torch
from torch import Tensor
from torch.fx import Node

from .._op import reference
from .._op.signature import KERNEL_DTYPES, Call
from .._torch.dynamo import always_equal, tree_leaves, value
from . import regions
from .nodes import ARITHMETIC, facts, is_served, memories
from .regions import EXACT, Trial, agree

_REDUCTIONS = {"mean", "sum", "var", "var_mean"}
_OPS = ARITHMETIC | _REDUCTIONS | {"div", "reciprocal", "pow", "sqrt", "rsqrt", "unsqueeze"}


def norm_ending_in(end: Node) -> tuple[Call, Node] | None:
    """Its options and its input, if `end` scales rows by their statistic."""
    shapes = [value(each).shape for each in end.all_input_nodes if is_served(each)]
    if not (is_served(end) and any(always_equal(shape[-1:], (1,)) for shape in shapes)):
        return None
    for region in regions.before(end, _may_be_part):
        leaves = regions.leaves(region)
        roots = [node for node in region for call in facts(node).calls if _is_root(*call[:2])]
        if len(leaves) != 1 or len(roots) != 1 or not is_served(x := leaves[0]):
            continue
        if _can_replace(region, x, end):
            with contextlib.suppress(Exception):  # Such as a lack of memory.
                trial = Trial(region, torch.float64, value(x).shape[-1])
                if spec := _matching(trial, x, roots[0].all_input_nodes[0], end):
                    return spec, x
    return None


def _can_replace(region: list[Node], x: Node, end: Node) -> bool:
    shape, graph = value(x).shape, end.graph
    if not (shape and isinstance(shape[-1], int) and always_equal(shape, value(end).shape)):
        return False
    # Backward would keep x, which the original may not have, and the caller may yet modify it.
    [output] = graph.find_nodes(op="output")
    shared = [*graph.find_nodes(op="placeholder"), *output.all_input_nodes]
    taken = memories(end, *shared) if value(end).requires_grad else memories(end)
    return not (memories(x) & taken or regions.conflict(region, None))


def _may_be_part(node: Node) -> bool:
    calls, results = facts(node).calls, tree_leaves(value(node))
    reduced: list = [(*args, None)[:2] for name, args, _ in calls if name in _REDUCTIONS]
    return (
        set(facts(node).ops) <= _OPS
        and not facts(node).dropout
        and not any(kwargs.get("rounding_mode") for *_, kwargs in calls)
        and all(dims in ([-1], [x.dim() - 1]) for x, dims in reduced)
        and all(isinstance(t, Tensor) and t.dtype in KERNEL_DTYPES for t in results)
    )


def _is_root(name: str, args: tuple) -> bool:
    is_fractional = name == "pow" and (isinstance(args[1], Tensor) or args[1] % 1 != 0)
    return name in ("sqrt", "rsqrt") or is_fractional


def _matching(trial: Trial, leaf: Node, radicand: Node, end: Node) -> Call | None:
    """It is tried on values whose variance dwarfs eps, and on others where eps matters."""
    noise = trial.values[leaf]

    def run(x: Tensor) -> list[Tensor]:
        trial.values[leaf] = x
        return trial.run([radicand, end])

    if not noise.numel() or not (eps := float(run(noise * 0)[0].max())) > 0:
        return None

    def holds(x: Tensor, centre: bool) -> bool:
        under, out = run(x)
        expected = reference.forward(Call(x, eps=eps, centre=centre, out_dtype=x.dtype))[0]
        spread = (x - centre * x.mean(-1, keepdim=True)).square().mean(-1) + eps
        return agree(under.flatten(), spread.flatten(), EXACT) and agree(out, expected, EXACT)

    found = (c for c in (False, True) if holds(noise, c) and holds(noise * eps**0.5, c))
    return next((Call(value(leaf), eps=eps, centre=centre) for centre in found), None)
