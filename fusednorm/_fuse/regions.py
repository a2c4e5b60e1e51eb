"""Finds the regions beside a norm, and runs them on random numbers.

A *region* is a set of cheap nodes, just before or after a site, that has one result. A `Trial`
computes that result in float64, so that growth.py can compare it with a stage's formula.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from .._op import reference
from . import nodes
from .capture.forms import memory_order
from .capture.operations import Kind
from .nodes import ACTIVATIONS, facts, memory, tensor_inputs, value

EXACT = 1e-12  # In float64.
_MOST_NODES = 48
_MOST_ELEMENTS = 2**24  # Of a tensor in a trial. Only fixed sizes can make a miniature so large.


def after(*starts: Node) -> list[tuple[list[Node], Node]]:
    """(region, its one result) for each region that alone uses `starts`, the largest first."""
    region, found = list(starts), []
    while len(region) < _MOST_NODES:
        users = [user for each in region for user in each.users if user not in region]
        node = min(users, default=None)
        if node is None or not is_cheap(node):
            break
        region.append(node)
        live = [each for each in region if not set(each.users) <= set(region)]
        if len(live) == 1 and is_like(live[0], starts[0]):
            found.append((region[len(starts) :], live[0]))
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
            candidates += tensor_inputs(node)
    return found[::-1]


def is_cheap(node: Node) -> bool:
    known = facts(node)
    return known.is_polynomial or (known.name in ACTIVATIONS and not known.is_opaque)


def is_like(node: Node, other: Node) -> bool:
    """Whether the kernels take the node's dtype, and it has as many elements as `other`."""
    return nodes.is_served(node) and value(node).numel() == value(other).numel()


def leaves(region: Sequence[Node]) -> list[Node]:
    """Returns the tensors that the region reads from outside, which may be other steps' results."""
    inputs = (each for node in region for each in tensor_inputs(node))
    return list(dict.fromkeys(each for each in inputs if each not in region))


def conflict(region: Sequence[Node], summed: Node | None = None) -> str | None:
    """Why the region cannot all run in its last node's place. Only lazies are ever written to."""
    first, last, read = min(region), max(region), leaves(region)
    everything: list[Node] = list(last.graph.nodes)
    touched = {memory(node) for node in (*read, *region)}
    for node in everything[everything.index(first) : everything.index(last) + 1]:
        if not facts(node).is_in_place:
            continue
        if node in region:
            # The write would be lost, so nothing may be left to see it.
            aliases = [n for n in everything if n < node and memory(n) == memory(node)]
            readers = [user for n in aliases if n not in region for user in n.users]
            is_seen = any(reader > node and reader not in region for reader in readers)
            if is_seen or len(set(aliases) & set(read)) > 1:
                return "it overwrites a tensor that is used again; write it out of place"
        elif memory(node) in touched:
            return "a tensor is modified in between"
    is_lost = nodes.is_written_after(last, *read, summed)
    return "a tensor that backward would need is modified later" if is_lost else None


class Trial:
    """Random float64 values, on the CPU, for a region's leaves. Its casts are left out.

    Its numbers are random too, so that a tiny term shows and the result holds for every value.
    """

    def __init__(self, region: Sequence[Node], keeps_numbers: bool = False) -> None:
        self._region = sorted(region)
        self._generator, draw = torch.Generator("cpu").manual_seed(0), random.Random(0).uniform
        self.values: dict[Node, Any] = {leaf: self._random(value(leaf)) for leaf in leaves(region)}
        for each in (each for node in region for each in node.all_input_nodes):
            if each not in region and each not in self.values:
                is_drawn = "number" in each.meta and not keeps_numbers
                self.values[each] = draw(1.5, 2.5) if is_drawn else value(each)

    def _random(self, example: Tensor) -> Tensor:
        return _like(example).normal_(0.25, generator=self._generator)

    def run(self, wanted: list[Node]) -> list[Tensor]:
        writes = any(facts(node).is_in_place for node in self._region)
        values = {
            leaf: t.clone() if writes and isinstance(t, Tensor) else t
            for leaf, t in self.values.items()
        }
        for node in self._region:
            values[node] = self._step(node, values)
        return [values[node] for node in wanted]

    def _step(self, node: Node, values: dict[Node, Any]) -> Any:
        x = values[tensor_inputs(node)[0]]
        if site := node.meta.get("site"):
            return site.evaluate(values, reference.forward)[0]
        if facts(node).kind is Kind.COPY:
            return _like(value(node)).copy_(x)
        if facts(node).kind is Kind.RESHAPE:
            return x.reshape(value(node).shape)
        if facts(node).name in ("empty_like", "zeros_like"):
            result = _like(value(node))
            return result.zero_() if facts(node).name == "zeros_like" else result.fill_(torch.nan)
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        return node.target(*args, **kwargs)  # type: ignore[operator]


def _like(example: Tensor) -> Tensor:
    if example.numel() > _MOST_ELEMENTS:
        raise RuntimeError("its rows are too wide to check")
    dtype = torch.complex128 if example.is_complex() else torch.float64
    return torch.empty_permuted(example.shape, order_of(example), dtype=dtype, device="cpu")


def order_of(example: Tensor) -> tuple[int, ...]:
    """Its dimensions as they nest in memory, the outermost first."""
    return memory_order(example.shape, example.stride())


def is_natural(node: Node) -> bool:
    """Whether its dimensions nest in memory in their own order, as a contiguous tensor's do."""
    return list(order := order_of(value(node))) == sorted(order)


def lies_in_rows(node: Node) -> bool:
    """Whether its last dimension is the innermost, as the row kernels write it."""
    return order_of(value(node))[-1] == value(node).dim() - 1


def agree(ours: Tensor, theirs: Tensor, tolerance: float) -> bool:
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= tolerance * theirs.norm())
