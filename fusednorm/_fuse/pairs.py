"""Gives the rotations of a layer's queries and keys one call, which is `qk_norm_rope`.

The two are found as separate sites, in one bundle: the tape merges their bundles when it flushes
the first (`Tape.flush`).
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import Node

from .._op import pair
from .nodes import facts, value
from .site import Joined, Site


def can_pair(first: Site, second: Site) -> bool:
    """Whether one launch can run both sites."""

    def rotates_heads(site: Site) -> bool:
        is_plain_rms_norm = not (site.spec.centre or site.spec.head_size or site.has("bias"))
        return site.has("cos") and is_plain_rms_norm and not isinstance(site, Joined)

    trains_alike = value(first.end).requires_grad == value(second.end).requires_grad
    is_alike = rotates_heads(first) and rotates_heads(second) and first.width == second.width
    return is_alike and trains_alike and first.end < second.end


def meeting_place(first: Node, second: Node) -> Node | None:
    """Returns one of the two calls, in whose place both can run, or None."""
    between = [node for node in first.graph.nodes if first < node < second]
    if all(node < first for node in second.all_input_nodes):
        is_possible, place = True, first
    else:  # Steps in between make the keys, as an adapter's do. So the queries must wait.
        is_possible = not any(node in result.users for result in first.users for node in between)
        is_possible &= not any(result in second.all_input_nodes for result in first.users)
        place = second
    return place if is_possible and not any(facts(node).is_in_place for node in between) else None


def function(first: Site, second: Site) -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns a function from the arguments of both sites' functions to their two outputs."""
    (make_first, finish_first), (make_second, finish_second) = first.halves(), second.halves()
    count = 1 + len(first.inputs)

    def fused_pair(*arguments: Any) -> tuple[Tensor, Tensor]:
        q, k = pair.run(make_first(*arguments[:count]), make_second(*arguments[count:]))
        return finish_first(q), finish_second(k)

    return fused_pair
