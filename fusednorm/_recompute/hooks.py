"""The saved-tensor hooks of a scope, which also observe our calls and leave their notes.

`Packer` serves a scope that opens while no extension is loaded. Otherwise native.py gives the
extension's, which has the same rules. A change to one must be made to the other.
"""

import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._build import extension as build
from .._op.signature import OPERANDS, Call
from .._torch import graph, private
from .._torch.graph import version_of
from .._torch.internals import (
    compiler_callback,
    never_compile,
    storage_of,
    without_function_modes,
)
from . import native, repeat
from .holders import Boxed, Holder, Kept, Narrowed
from .notes import Note, note_at

_ALIGNMENT = 16  # In bytes. An operand's address may choose the kernel, but only modulo this.
# A call whose input was dropped too must first repeat the call before it. Such a chain is cut at
# this length, because all of its outputs are in memory at once.
_LONGEST_CHAIN = 3
_MOST_SAVED_BY_A_CALL = 48  # The formula saves more tensors than the kernels do.


class Packer:
    """A pack hook, which is also the observer of our calls (see _op/observer.py)."""

    def __init__(self) -> None:
        # These are the latest holders. They tell which of a call's operands are kept anyway.
        self._latest: deque[weakref.ref[Holder]] = deque(maxlen=_MOST_SAVED_BY_A_CALL)

    def __call__(self, tensor: Tensor) -> Holder:
        with without_function_modes():
            if type(tensor) is not Tensor or tensor.is_nested or not graph.has_storage(tensor):
                return self._keep(tensor, None)
            holder = self._hold(tensor)
            self._latest.appendleft(weakref.ref(holder))
            return holder

    def _hold(self, tensor: Tensor) -> Holder:
        if not tensor.requires_grad or version_of(tensor):
            return self._keep(tensor, None)
        origin = graph.origin_of(tensor)
        if note := note_at(origin):
            return note.drop_view(tensor) or self._keep(tensor, None)
        cast = graph.cast_behind(tensor, origin)
        if cast and (note := note_at(cast.source)):
            return note.drop_cast(tensor, cast) or self._keep(tensor, cast)
        return self._keep(tensor, cast)

    def _keep(self, tensor: Tensor, cast: Any) -> Holder:
        return Kept(tensor, cast)

    def fusednorm_observe(
        self, fields: Sequence[Any], out: Tensor, summed: Tensor | None, on_kernels: bool
    ) -> None:
        """Leaves a note on the call's node, if its output can be made again from what is kept."""
        call = Call._make(fields)
        with without_function_modes():
            if on_kernels:
                repetition = repeat.on_kernels(call, out, summed)
            elif self._keeper_of(storage_of(out)):  # The formula's last operation has saved it.
                return
            else:
                repetition = repeat.by_formula(call, summed)
            if repetition and (holders := self._hold_operands(call, out, summed)):
                Note(out, repetition, holders).leave_on(out)

    def _hold_operands(
        self, call: Call, out: Tensor, summed: Tensor | None
    ) -> dict[str, Holder] | None:
        """Finds a holder for each operand, or returns None if that would save too little."""
        holders: dict[str, Holder] = {}
        to_copy: dict[str, Tensor] = {}
        keepers: dict[str, Holder] = {}
        for name, operand in OPERANDS.items():
            tensor = summed if name == "x" and summed is not None else getattr(call, name)
            if tensor is None or name in repeat.BEFORE_THE_SUM:
                continue
            # FSDP frees a parameter after forward, and gathers it again only for its own module's
            # backward, which may come after that of the layer that reads our output.
            is_parameter = graph.is_parameter(graph.base_of(tensor))
            if not (is_parameter or name in ("weight", "bias")) and (found := self._share(tensor)):
                keepers[name], holders[name] = found
            elif operand.full_size:
                return None
            else:
                to_copy[name] = tensor
        if 2 * sum(_span(t) * t.itemsize for t in to_copy.values()) > out.nbytes:
            return None
        if any(holder.depth >= _LONGEST_CHAIN for holder in holders.values()):
            return None
        holders |= {name: Kept(_copy_alike(tensor)) for name, tensor in to_copy.items()}
        keepers["x"].companions += tuple(h for n, h in holders.items() if h is not keepers.get(n))
        return holders

    def _share(self, tensor: Tensor) -> tuple[Holder, Holder] | None:
        """Returns the holder that autograd has of the tensor's values, and one of the tensor."""
        holder = self._hold(tensor)
        if type(holder) is Kept:
            holder.cast = None  # Its node might lead back to the keeper's, and so make a cycle.
        if keeper := self._keeper_of(holder.memory()):
            return keeper, holder
        if tensor.itemsize == 2 and not version_of(tensor):
            for reference in self._latest:
                if type(wide := reference()) is Kept and _is_widened_copy(wide, tensor):
                    return wide, Narrowed(wide, tensor)
        return None

    def _keeper_of(self, memory: int) -> Holder | None:
        for reference in self._latest:
            if (holder := reference()) and holder.memory() == memory:
                return holder
        return None


class ScopePacker(Packer):
    """The pack hook of one scope. `fuse` may work as if it were not there."""

    fusednorm_is_transparent = True


class BoxPacker(Packer):
    """Leaves the tensors that are not dropped to other hooks, which may exchange them for copies.

    A repetition must follow such an exchange, so it shares the very holder that autograd has.
    """

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        super().__init__()
        self._pack, self._unpack = pack, unpack
        self._boxed: dict[tuple, weakref.ref[Holder]] = {}

    def _keep(self, tensor: Tensor, cast: Any) -> Holder:
        holder = Boxed(self._pack(tensor), self._unpack)
        self._boxed[_identity(tensor)] = weakref.ref(holder)
        return holder

    def _share(self, tensor: Tensor) -> tuple[Holder, Holder] | None:
        known = self._boxed.get(_identity(tensor))
        holder = known() if known and tensor.data_ptr() % _ALIGNMENT == 0 else None
        return (holder, holder) if holder else None


def _is_widened_copy(wide: Kept, tensor: Tensor) -> bool:
    cast = wide.cast
    if cast is None or wide.tensor.dtype not in (torch.float32, torch.float64):
        return False
    return graph.is_edge_of(cast.source, tensor) and cast.layout == graph.layout_of(tensor)


def _identity(tensor: Tensor) -> tuple:
    layout = tensor.shape, tensor.stride(), tensor.storage_offset()
    return storage_of(tensor), tensor.dtype, version_of(tensor), layout


def _span(tensor: Tensor) -> int:
    """Counts the elements of memory from the tensor's first to its last."""
    if tensor.is_contiguous():
        return tensor.numel()
    sizes_and_strides = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in sizes_and_strides)


def _copy_alike(tensor: Tensor) -> Tensor:
    """Copies a tensor with its strides and its alignment, so that a call has the same plan."""
    tensor, lead = tensor.detach(), tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    if not lead and tensor.is_contiguous():
        return tensor.clone()
    memory = tensor.new_empty(lead + _span(tensor))
    memory[lead:] = tensor.as_strided([_span(tensor)], [1])
    return memory.as_strided(tensor.shape, tensor.stride(), lead)


def unpack(holder: Holder) -> Tensor:
    return holder.get()


def push() -> Any:
    """Opens a scope and returns its context, or returns None where there must be none.

    A forward pass that runs inside a backward pass is a checkpoint's, whose saved tensors are
    needed at once.
    """
    if compiler_callback() or private.innermost_hooks(True) is not None:
        return None
    if not graph.allows_hooks() or graph.is_in_backward():
        return None
    hooks = native.scope_hooks(build.loaded) if build.loaded else (ScopePacker(), unpack)
    context = torch.autograd.graph.saved_tensors_hooks(*hooks)
    context.__enter__()
    return context


def around(pack: Callable[[Tensor], Any], its_unpack: Callable[[Any], Tensor]) -> tuple[Any, Any]:
    """The new hooks are of the open scope's kind, because each kind reads only its own notes."""
    if hasattr(private.innermost_hooks(False)[0], "fusednorm_packer"):
        return native.box_hooks(build.loaded, pack, its_unpack)
    return BoxPacker(pack, its_unpack), unpack


# Autograd calls these from whatever code is running, which may lie between two compiled graphs.
for _function in (Packer.__call__, Packer.fusednorm_observe, unpack):
    never_compile(_function, nor_its_callees=True)
never_compile(push, nor_its_callees=True)
