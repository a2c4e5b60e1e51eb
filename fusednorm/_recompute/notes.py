"""The note that a call leaves on its autograd node, and how a saved tensor is matched with it.

A tensor is dropped only if its history leads to a note through nothing but views and one cast. To
share the output's memory would not be enough: other libraries' Functions, such as some for RoPE,
overwrite their input in a kernel without telling autograd, and return it.
"""

import weakref

import torch
from torch import Tensor

from .._torch import graph
from .._torch.graph import Cast, Edge, version_of
from .._torch.internals import storage_of
from .holders import Dropped, Holder
from .repeat import Repeater, Repetition

_KEY = "fusednorm_notes"  # A node's metadata has a dict under this key, from outputs to notes.


class Note:
    """Says how to make one output again. It keeps no tensor's memory alive."""

    def __init__(self, out: Tensor, repeat: Repetition, holders: dict[str, Holder]) -> None:
        self._repeat = repeat
        self._holders = {name: weakref.ref(holder) for name, holder in holders.items()}
        self._storage, self._dtype, self._layout = storage_of(out), out.dtype, graph.layout_of(out)
        self._stream = graph.stream_of(out)
        self._repeaters: dict[torch.dtype, weakref.ref[Repeater]] = {}
        # This shares the output's version counter, which a cast does not, and none of its memory.
        self._witness = out.detach()
        self._witness.data = out.new_empty(0)

    def leave_on(self, out: Tensor) -> None:
        node, index = graph.origin_of(out)
        node.metadata.setdefault(_KEY, {})[index] = self

    def drop_view(self, tensor: Tensor) -> Dropped | None:
        is_its_memory = storage_of(tensor) == self._storage and tensor.dtype == self._dtype
        return self._drop(tensor) if is_its_memory else None

    def drop_cast(self, tensor: Tensor, cast: Cast) -> Dropped | None:
        """`tensor` is the result of `out.to(...)`, or a view of that."""
        return self._drop(tensor) if cast.layout == self._layout else None

    def _drop(self, tensor: Tensor) -> Dropped | None:
        # A reader's backward runs on the stream of its forward. If all have the call's own stream,
        # they can share one output, and free the call's operands, without any event.
        if version_of(self._witness) or graph.stream_of(tensor) != self._stream:
            return None
        known = self._repeaters.get(tensor.dtype)
        repeater = known() if known else None
        if repeater is None:
            living = {name: h for name, ref in self._holders.items() if (h := ref()) is not None}
            if len(living) < len(self._holders):  # The call's own backward has freed its input.
                return None
            repeater = Repeater(self._repeat, living, tensor.dtype)
            self._repeaters[tensor.dtype] = weakref.ref(repeater)
        return Dropped(repeater, tensor)


def note_at(edge: Edge) -> Note | None:
    notes = edge.node is not None and edge.node.metadata.get(_KEY)
    return notes.get(edge.index) if notes else None
