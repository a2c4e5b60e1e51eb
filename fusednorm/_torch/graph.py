"""Reads autograd's graph and its running backward pass, for `recompute`.

Importing this fails if a release of torch lacks one of the private names.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _current_graph_task_id, _has_storage  # type: ignore[attr-defined]
from torch._C._autograd import (  # type: ignore[attr-defined]
    _get_current_graph_task_keep_graph,
    _saved_tensors_hooks_is_enabled,
)

from .internals import raw_stream

has_storage = _has_storage
allows_hooks = _saved_tensors_hooks_is_enabled  # `torch.func.grad` switches them off.
backward_keeps_graph = _get_current_graph_task_keep_graph
at_end_of_backward: Callable[[Callable[[], None]], None] = (
    torch.autograd.Variable._execution_engine.queue_callback
)

# The result of each of these nodes' operations is its first input's memory, untouched.
_VIEWS = {
    f"{name}Backward{overload}"
    for name in (
        "Alias", "AsStrided", "Diagonal", "Expand", "Permute", "ReshapeAlias", "Select", "Slice",
        "Split", "SplitWithSizes", "Squeeze", "T", "Transpose", "Unbind", "Unfold", "UnsafeView",
        "Unsqueeze", "View",
    )
    for overload in range(3)
}  # fmt: skip
# These Functions return their tensors in order, untouched. They serve FSDP2, the backward hooks of
# modules, and `fuse`'s leftovers.
_RELAYS = {
    "RegisterPostBackwardFunctionBackward",
    "BackwardHookFunctionBackward",
    "_SwitchBackward",
    "SwitchRelay",
}
_SHARING_RELAY = "SharingRelay"  # Each of its results is its one input (csrc/binding/relays.h).
# These are the nodes of `Tensor.to`, and of the cast that `fuse` shares between products.
_CASTS = {"ToCopyBackward0", "_SharedCastBackward"}


class Kind(IntEnum):
    """What a node does to memory. csrc/binding/history.h has the same numbers."""

    VIEW = 1
    RELAY = 2
    SHARING = 3
    CAST = 4


KINDS = {
    **dict.fromkeys(_VIEWS, Kind.VIEW),
    **dict.fromkeys(_RELAYS, Kind.RELAY),
    _SHARING_RELAY: Kind.SHARING,
    **dict.fromkeys(_CASTS, Kind.CAST),
}


class Edge(NamedTuple):
    """One output of an autograd node."""

    node: Any
    index: int  # type: ignore[assignment]


class Cast(NamedTuple):
    """One conversion of a tensor to another dtype."""

    source: Edge
    layout: tuple  # This is what `layout_of` says of its result.


def origin_of(tensor: Tensor) -> Edge:
    """Goes back through views to the operation that wrote the tensor's memory.

    The node is None if autograd does not know that operation.
    """
    node: Any = tensor.grad_fn
    index = tensor.output_nr
    while True:
        kind = _kind_of(node)
        if kind is None or kind is Kind.CAST:
            return Edge(node, index)
        node, index = node.next_functions[index if kind is Kind.RELAY else 0]


def _kind_of(node: Any) -> Kind | None:
    name = type(node).__name__
    if name == "CppFunction":  # Its full name ends in that of its struct, and a bracket.
        name = node.name()[:-1].rpartition(":")[2]
    return KINDS.get(name)


def layout_of(tensor: Tensor) -> tuple:
    return tensor.shape, tensor.stride(), tensor.device


def cast_behind(tensor: Tensor, origin: Edge) -> Cast | None:
    """Describes the cast whose result is the tensor or its base, if its origin is one."""
    if _kind_of(origin.node) is not Kind.CAST:
        return None
    result = base_of(tensor)
    node: Any = result.grad_fn
    if _kind_of(node) is Kind.SHARING:
        node = node.next_functions[0][0]
    return Cast(Edge(*node.next_functions[0]), layout_of(result)) if node is origin.node else None


def is_edge_of(edge: Edge, tensor: Tensor) -> bool:
    if tensor.is_leaf:
        return getattr(edge.node, "variable", None) is tensor
    return edge.node is tensor.grad_fn and edge.index == tensor.output_nr


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or else itself."""
    return tensor if (base := tensor._base) is None else base


def is_parameter(tensor: Tensor) -> bool:
    """The first test spares an ordinary tensor the second, which runs Python."""
    return type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter)


def version_of(tensor: Tensor) -> int:
    """Counts the writes in place to the tensor and its views. A new tensor has 0."""
    return tensor._version


def stream_of(tensor: Tensor) -> int | None:
    """Returns the handle of the current CUDA stream of the tensor's device, if that is a GPU."""
    return raw_stream(tensor.get_device()) if tensor.is_cuda else None


def is_in_backward() -> bool:
    return _current_graph_task_id() != -1
