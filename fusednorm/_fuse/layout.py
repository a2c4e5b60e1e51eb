"""Keeps the channels last from a norm into its convolutions, which would otherwise transpose."""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from .._op.permutations import inverse
from .capture.operations import Kind
from .nodes import facts, value
from .regions import order_of
from .site import Site

_CONVOLUTIONS = (torch.conv2d, torch.conv3d)


def freed(site: Site, uses_inductor: bool) -> Site:
    """The site, with an output laid out as its input is, if only convolutions read that."""
    found = site.spec.dim == 1 - value(site.end).dim() and _convolutions_of(site.end)
    # Only Inductor can merge the transposition at either end into a neighbour.
    if not found or not (uses_inductor or all(map(_has_channels_last, found))):
        return site
    site.end.meta["is_free"] = True
    return dataclasses.replace(site, keeps_channels_last=True)


def convert(graph: Graph) -> bool:
    """Makes the freed sites' convolutions run with the channels last. Returns whether any do.

    Call this once every site is in the graph. A result that other code reads gets its original
    layout back.
    """
    ends = [node for node in graph.nodes if node.meta.get("is_free")]
    for node in (node for end in ends for node in _convolutions_of(end)):
        is_free = node.users.keys() <= {end.args[0] for end in ends}
        order = None if is_free or _has_channels_last(node) else order_of(value(node))
        node.target = _channels_last(node.target, order)
        node.meta["has_other_layout"] = is_free and not _has_channels_last(node)
    for end in ends:
        _mark_other_layout(end)
    return bool(ends)


def _has_channels_last(node: Node) -> bool:
    return order_of(value(node))[-1] == 1


def _keeps_layout(node: Node) -> bool:
    mode = node.kwargs.get("mode", [*node.args[2:], "constant"][0])
    return facts(node).kind is Kind.COPY or (facts(node).name, mode) == ("pad", "constant")


def _mark_other_layout(node: Node) -> None:
    """Marks the node, and those on the way to its convolutions, as no longer the original's."""
    node.meta["has_other_layout"] = True
    for user in filter(_keeps_layout, node.users):
        _mark_other_layout(user)


def _convolutions_of(node: Node) -> list[Node]:
    """Returns the convolutions that read the node, perhaps through copies or padding.

    The list is empty if anything else reads it, or if a convolution has groups.
    """
    found: list[Node] = []
    for user in node.users:
        if not user.args or user.args[0] is not node or node in user.args[1:]:
            return []
        if user.target in _CONVOLUTIONS and len(user.args) > 1:
            weight, x = value(user.args[1]), value(node)
            if weight.dim() != x.dim() or weight.shape[1] != x.shape[1]:
                return []
            found.append(user)
        elif _keeps_layout(user) and (more := _convolutions_of(user)):
            found += more
        else:
            return []
    return found


def _channels_last(convolve: Any, order: tuple[int, ...] | None) -> Any:
    """The result has its dimensions in `order`, if that is given."""

    def convolution(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        x, weight = (t.movedim(1, -1).contiguous().movedim(-1, 1) for t in (x, weight))
        out = convolve(x, weight, *args, **kwargs)
        if order is None:
            return out
        rows = out.movedim(1, -1)
        out = rows.flatten(1).view(rows.shape).movedim(-1, 1)  # Lays out its gradient likewise.
        out = out.permute(order).clone(memory_format=torch.contiguous_format)
        return out.permute(inverse(order))

    return convolution
