"""Gives the rotations of a layer's queries and keys one call, which is `qk_norm_rope`.

The two are found as separate sites, in one bundle: the tape merges their bundles when it flushes
the first (`Tape.flush`).
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._op import pair
from .nodes import value
from .site import Joined, Site


def can_pair(first: Site, second: Site) -> bool:
    """Whether the second site can run in the first one's place, and in the same launch."""

    def rotates_heads(site: Site) -> bool:
        is_plain_rms_norm = not (site.spec.centre or site.spec.head_size or site.has("bias"))
        return site.has("cos") and is_plain_rms_norm and not isinstance(site, Joined)

    is_ready = all(node.op == "placeholder" for node in second.inputs)
    trains_alike = value(first.end).requires_grad == value(second.end).requires_grad
    is_alike = rotates_heads(first) and rotates_heads(second) and first.width == second.width
    return is_alike and is_ready and trains_alike and first.end < second.end


def function(first: Site, second: Site) -> Callable[..., tuple[Tensor, Tensor]]:
    """Returns a function from the arguments of both sites' functions to their two outputs."""
    (make_first, finish_first), (make_second, finish_second) = first.halves(), second.halves()
    count = 1 + len(first.inputs)

    def fused_pair(*arguments: Any) -> tuple[Tensor, Tensor]:
        q, k = pair.run(make_first(*arguments[:count]), make_second(*arguments[count:]))
        return finish_first(q), finish_second(k)

    return fused_pair
