"""What the rewriter knows about a node of a bundle's graph."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from .._op.signature import KERNEL_DTYPES
from .capture.operations import GATE_ACTIVATIONS, Kind

ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "addcmul"}
ACTIVATIONS = {*GATE_ACTIVATIONS, "leaky_relu"}
# Pointwise operations that only rearrange or make room for values.
_PLUMBING = {"complex", "real", "imag", "copy", "empty_like", "zeros_like"}


class Facts(NamedTuple):
    name: str  # As capture/operations.py names it. A division by a number is "mul".
    kind: Kind = Kind.OTHER
    is_opaque: bool = True  # No trial can run it (miniature.py), so no rewrite takes it in.
    form: Any = None

    @property
    def moves(self) -> bool:
        return self.kind in (Kind.RESHAPE, Kind.PERMUTE, Kind.MOVE) or self.name in _PLUMBING

    @property
    def is_polynomial(self) -> bool:
        """Whether it only adds, multiplies, copies or moves values.

        If a region of such nodes agrees with a formula on random numbers, it almost surely is that
        formula.
        """
        is_allowed = self.moves or self.kind is Kind.COPY or self.name in ARITHMETIC
        return is_allowed and not self.is_opaque

    @property
    def is_in_place(self) -> bool:
        return self.form is not None and self.form.is_in_place


OPAQUE = Facts("unknown")


def facts(node: Node) -> Facts:
    return node.meta.get("facts", OPAQUE)


def value(node: Any) -> Any:
    """A node's example: a meta tensor, a tuple of them, or a number. Other things are their own."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def memory(node: Node) -> int | None:
    """Returns an id that is equal for nodes whose tensors share their memory."""
    return node.meta.get("memory")


def tensor_inputs(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if "memory" in each.meta]


def number_inputs(node: Node) -> list[Node]:
    """Its factors and terms that are numbers, other than 0, 1 and -1."""
    return [each for each in node.all_input_nodes if "number" in each.meta]


def is_served(node: Node) -> bool:
    """Whether the node is a tensor of a dtype that the kernels take."""
    return isinstance(value(node), Tensor) and value(node).dtype in KERNEL_DTYPES


def is_cast(node: Node) -> bool:
    return facts(node).kind is Kind.COPY and facts(node).name not in ("contiguous", "clone")


def is_written_after(node: Node, *kept: Node | None) -> bool:
    """Whether `node` needs a gradient, and a later step writes to one of `kept` in place.

    Our backward would then find that tensor changed, whereas the original may have saved a copy.
    """
    memories = {memory(each) for each in kept if each is not None}
    writers = (each for each in node.graph.nodes if each > node and facts(each).is_in_place)
    return value(node).requires_grad and any(memory(each) in memories for each in writers)


def bypass(node: Node) -> bool:
    """Asks to feed a norm from this node's inputs instead of from the node, and notes that.

    The node's gradient would lack the norm's path, so this refuses where the user may ask for it.
    """
    node.meta["is_bypassed"] = not node.meta.get("is_exact")
    return node.meta["is_bypassed"]


def new_input(graph: Graph, example: Any, **source: Any) -> Node:
    """`source` is one of leaf=, number= and size=, and tells graph.py where to find it."""
    with graph.inserting_before():
        node = graph.placeholder("given")
    node.meta |= {"example_value": example, **source}
    return node


def _shape_at(position: int, plan: Any) -> tuple[int, ...]:
    return tuple(plan.forms[position].results[0].shape)


def real_shape(node: Node) -> Node:
    """An input that holds the node's shape in the plan that runs."""
    reader = functools.partial(_shape_at, node.meta["position"])
    return new_input(node.graph, tuple(value(node).shape), size=reader)


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
