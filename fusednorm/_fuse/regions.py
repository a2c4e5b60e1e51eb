"""Runs of cheap operations beside a norm, and their values on random numbers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._op import reference
from .._op.signature import Call
from .._torch.dynamo import always_equal, hints, value
from ..functional import _dropout
from . import nodes
from .nodes import ACTIVATIONS, facts, memories

EXACT = 1e-12  # In float64.
_MOST_NODES = 48
_SMALL = 5


def after(start: Node) -> list[tuple[list[Node], Node]]:
    """(region, its one result) for each region that alone uses `start`, the largest first."""
    region, found = [start], []
    while len(region) < _MOST_NODES:
        users = [user for each in region for user in each.users if user not in region]
        node = min(users, default=None)
        if node is None or facts(node).dropout or not is_cheap(node):
            break
        region.append(node)
        live = [each for each in region if not set(each.users) <= set(region)]
        if len(live) == 1 and is_like(live[0], start):
            found.append((region[1:], live[0]))
    return found[::-1]


def before(end: Node, admits: Callable[[Node], bool] | None = None) -> list[list[Node]]:
    """The regions that serve `end` alone, the largest first; by default, elementwise ones."""

    def is_elementwise(node: Node) -> bool:
        return is_like(node, end) and facts(node).is_polynomial and not facts(node).moves

    region: list[Node] = []
    found, candidates = [], [end]
    while candidates and len(region) < _MOST_NODES:
        node = candidates.pop(candidates.index(max(candidates)))
        is_private = node is end or set(node.users) <= set(region)
        if node not in region and is_private and (admits or is_elementwise)(node):
            region.insert(0, node)
            found.append(list(region))
            candidates += node.all_input_nodes
    return found[::-1]


def is_cheap(node: Node) -> bool:
    return facts(node).is_polynomial or (len(ops := facts(node).ops) == 1 and ops[0] in ACTIVATIONS)


def is_like(node: Node, other: Node) -> bool:
    return nodes.is_served(node) and always_equal(value(node).numel(), value(other).numel())


def leaves(region: Sequence[Node]) -> list[Node]:
    """The tensors that it reads from outside."""
    inputs = (each for node in region for each in node.all_input_nodes)
    return list(dict.fromkeys(each for each in inputs if each not in region and memories(each)))


def conflict(region: Sequence[Node], summed: Node | None) -> str | None:
    """Why the region cannot all run in its last node's place."""
    first, last, read = min(region), max(region), leaves(region)
    everything: list[Node] = list(last.graph.nodes)
    given = memories(*last.graph.find_nodes(op="placeholder"))  # Any of these may be one tensor.
    outside, own = memories(*read), memories(*region)
    for node in everything[everything.index(first) : everything.index(last) + 1]:
        writes = facts(node).writes
        if node in region:
            # The write would be lost, so nothing may be left to see it.
            aliases = [n for n in everything if writes and n < node and memories(n) & writes]
            readers = [user for n in aliases if n not in region for user in n.users]
            is_seen = any(reader > node and reader not in region for reader in readers)
            if writes & given or is_seen or len(set(aliases) & set(read)) > 1:
                return "it overwrites a tensor that is used again"
        elif writes & (outside | own) or (writes & given and outside & given):
            return "a tensor is modified in between"
        elif nodes.changes_mode(node):
            return "the gradient mode changes in between"
    is_lost = nodes.written_after(last, *read, summed)
    return "a tensor that backward would need is modified later" if is_lost else None


class Trial:
    """Random values for a region's leaves. Casts are left out, so that all is in one dtype."""

    def __init__(self, region: Sequence[Node], dtype: torch.dtype, width: int) -> None:
        self._region, self.dtype = sorted(region), dtype
        self._width, self._moves = width, any(facts(node).moves for node in region)
        device = value(leaves(region)[0]).device
        self._generator = torch.Generator(device).manual_seed(0)
        self.seed = torch.full((1,), 20261229, device=device)
        self.values: dict[Node, Any] = {leaf: self.random(value(leaf)) for leaf in leaves(region)}

    def sizes(self, example: Tensor) -> list[int]:
        """Without views, no size but the width can matter."""
        sizes = hints(example.shape)
        return [n if self._moves or n == self._width else min(n, _SMALL) for n in sizes]

    def random(self, example: Tensor) -> Tensor:
        dtype = self.dtype.to_complex() if example.is_complex() else self.dtype
        result = torch.empty_permuted(
            self.sizes(example), order_of(example), dtype=dtype, device=example.device
        )
        return result.normal_(0.25, generator=self._generator)

    def run(self, wanted: list[Node]) -> list[Tensor]:
        """Dropout has the mask of `seed`."""
        writes = any(facts(node).writes for node in self._region)
        values = {leaf: t.clone() if writes else t for leaf, t in self.values.items()}
        for node in self._region:
            sizes = (each for each in node.all_input_nodes if each not in values)
            values |= {each: hints([value(each)])[0] for each in sizes}
            values[node] = self._step(node, values)
            for each in node.all_input_nodes:
                if each not in wanted and max(each.users) is node:
                    del values[each]
        return [values[node] for node in wanted]

    def _step(self, node: Node, values: dict[Node, Any]) -> Any:
        x = values[node.all_input_nodes[0]]
        if share := facts(node).dropout:
            return x * _dropout.factors(Call(x, seed=self.seed, dropout_p=share))
        if nodes.is_cast(node):
            return x.clone()
        if site := node.meta.get("site"):
            return site.evaluate(self, reference.forward, values)[0]
        return nodes.call(node, values)


def order_of(example: Tensor) -> tuple[int, ...]:
    """Its dimensions as they nest in memory, the outermost first."""
    sizes, strides = hints(example.shape), hints(example.stride())
    varying = [dim for dim, size in enumerate(sizes) if size != 1]
    nested = iter(sorted(varying, key=lambda dim: -strides[dim]))
    return tuple(next(nested) if dim in varying else dim for dim in range(len(sizes)))


def is_natural(node: Node) -> bool:
    return list(order := order_of(value(node))) == sorted(order)


def lies_in_rows(node: Node) -> bool:
    """Whether its last dimension is the innermost, as the row kernels write it."""
    return order_of(value(node))[-1] == value(node).dim() - 1


def agree(ours: Tensor, theirs: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    allowed = tolerance * (theirs.norm() + floor)
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= allowed)
