"""Copies a tensor that a rewrite has saved for backward, before the user can modify it.

The original may have saved a cast or a sum where our kernel saves what that was made from. The user
is then free to write `x += block(x)`, and backward must still work. Such a saved tensor is called
*fragile*. It is copied when the block writes to it, or ends while the caller can reach it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..._op.derivatives import MODIFIED_IN_PLACE
from ..._recompute import sharing
from ..._torch.internals import storage_of, without_dispatch_modes


def copy_of(tensor: Tensor) -> Tensor:
    """Copies a tensor with its strides, even gaps and overlaps, which a compiled graph assumes."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    with without_dispatch_modes():  # A selective checkpoint's two passes may differ in this.
        memory = tensor.as_strided([last + 1 if tensor.numel() else 0], [1]).clone()
        return memory.as_strided(tensor.shape, tensor.stride())


class _Box:
    """What autograd holds in the place of a saved tensor, so that we can still exchange that."""

    __slots__ = ("tensor", "version", "packed")

    def __init__(self, tensor: Tensor, outer_hooks: Any) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version
        self.packed = outer_hooks and outer_hooks[0](tensor)


class Boxes:
    """Hooks for the tensors that one rewrite saves. They pass each on to the user's own hooks."""

    def __init__(self, outer_hooks: Any) -> None:
        self._outer_hooks = outer_hooks
        self._boxes: list[_Box] = []

    def hooks(self) -> Any:
        outer_hooks, boxes = self._outer_hooks, self._boxes

        def pack(tensor: Tensor) -> _Box:
            boxes.append(_Box(tensor, outer_hooks))
            return boxes[-1]

        def unpack(box: _Box) -> Tensor:
            if outer_hooks:
                return outer_hooks[1](box.packed)
            if box.tensor._version != box.version:  # Hooks switch autograd's own check off.
                raise RuntimeError(MODIFIED_IN_PLACE)
            return box.tensor

        return torch.autograd.graph.saved_tensors_hooks(*sharing(pack, unpack))

    def keep_only(self, storages: Iterable[int]) -> None:
        """Forgets the other boxes. The pack hook lives as long as the graph, and holds the list."""
        boxes, self._boxes[:] = self._boxes[:], []
        self._boxes = [box for box in boxes if storage_of(box.tensor) in storages]
        self._release(box for box in boxes if box not in self._boxes)

    def copy(self, storage: int) -> None:
        for box in self._boxes:
            if storage_of(box.tensor) == storage:
                box.__init__(copy_of(box.tensor), self._outer_hooks)  # type: ignore[misc]

    def close(self) -> None:
        self._release(self._boxes)

    def _release(self, boxes: Iterable[Any]) -> None:
        """The user's hook may have moved the tensor elsewhere, to free its memory."""
        for box in boxes if self._outer_hooks else ():
            box.tensor = None


class FragileTensors:
    """The fragile tensors of one call of a block, by their storages."""

    def __init__(self) -> None:
        self._rescues: dict[int, list[Callable[[int], None]]] = {}
        self._from_the_caller: set[int] = set()
        self.boxes: list[Boxes] = []

    def __bool__(self) -> bool:
        return bool(self._rescues)

    def add(
        self, storages: Iterable[int], rescue: Callable[[int], None], from_the_caller: bool
    ) -> None:
        """Registers `rescue(storage)`, which copies what was saved from that storage.

        It runs before the block writes there. With `from_the_caller`, it also runs if the block
        ends while its caller can reach the storage.
        """
        for storage in storages:
            if from_the_caller:
                self._from_the_caller.add(storage)
            self._rescues.setdefault(storage, []).append(rescue)

    def rescue(self, storages: Iterable[int]) -> None:
        for storage in storages:
            for rescue in self._rescues.pop(storage, ()):
                with torch.inference_mode(False), torch.no_grad():
                    rescue(storage)

    def hand_over(self, storages: set[int]) -> None:
        """The block ends, and its caller can reach that memory."""
        self.rescue(storages & self._from_the_caller)

    def close(self) -> None:
        for boxes in self.boxes:
            boxes.close()
        self._rescues, self.boxes = {}, []
