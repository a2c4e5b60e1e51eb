"""The objects that autograd holds in the place of saved tensors while a scope is open."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._torch.graph import Cast, is_parameter, version_of
from .._torch.internals import storage_of


class Holder:
    """Stands for one tensor, which `get` returns.

    Autograd lets go of a holder when its node has run, or when the graph is dropped. Whatever is
    needed to repeat a call is put among the `companions` of the holder of that call's input, so it
    is freed at the same moment.
    """

    __slots__ = ("companions", "__weakref__")
    companions: tuple["Holder", ...]
    depth = 0  # How many calls `get` may have to repeat, one after another.

    def get(self) -> Tensor:
        raise NotImplementedError

    def memory(self) -> int:
        """Returns a number that is equal for living holders whose tensors share their memory."""
        return id(self)


class Kept(Holder):
    """Keeps its tensor, as autograd would. Hooks switch off its check of versions, so this has one.

    `cast` is set if the tensor's memory was written by a cast.
    """

    __slots__ = ("tensor", "cast", "_version")

    def __init__(self, tensor: Tensor, cast: Cast | None = None) -> None:
        # A node may save its own output, whose history would make a cycle. A parameter is kept
        # itself, because offloading exchanges its `data` between the passes.
        self.tensor = tensor if is_parameter(tensor) else tensor.detach()
        self.cast, self.companions = cast, ()
        self._version = version_of(tensor)

    def get(self) -> Tensor:
        tensor = self.tensor
        if (version := version_of(tensor)) != self._version:
            shape = "nested" if tensor.is_nested else list(tensor.shape)
            raise RuntimeError(
                f"a tensor that backward needs ({tensor.dtype}, {shape}) has been modified by an "
                f"inplace operation: it is at version {version}, but was saved at version "
                f"{self._version}. To find the operation that saved it, use "
                "torch.autograd.set_detect_anomaly(True)."
            )
        return tensor

    def memory(self) -> int:
        return storage_of(self.tensor)


class Narrowed(Holder):
    """Stands for a 16-bit tensor of which only a widened copy is kept, as the formula does."""

    __slots__ = ("_wide", "_dtype", "_layout")

    def __init__(self, wide: Kept, tensor: Tensor) -> None:
        self._wide, self._dtype = Kept(wide.tensor), tensor.dtype
        self._layout = tensor.shape, tensor.stride(), 0
        self.companions = ()

    def get(self) -> Tensor:
        return self._wide.get().as_strided(*self._layout).to(self._dtype)


class Boxed(Holder):
    """Stands for a tensor that another pair of hooks has packed."""

    __slots__ = ("_packed", "_unpack")

    def __init__(self, packed: Any, unpack: Callable[[Any], Tensor]) -> None:
        self._packed, self._unpack, self.companions = packed, unpack, ()

    def get(self) -> Tensor:
        return self._unpack(self._packed)


class Dropped(Holder):
    """Stands for a part of an output that `repeater` makes again."""

    __slots__ = ("_repeater", "_layout", "depth")

    def __init__(self, repeater: Any, tensor: Tensor) -> None:
        self._repeater, self.depth, self.companions = repeater, repeater.depth, ()
        self._layout = tensor.shape, tensor.stride(), tensor.storage_offset()
        repeater.readers += 1

    def get(self) -> Tensor:
        return self._repeater.output_for(id(self)).as_strided(*self._layout)

    def memory(self) -> int:
        return id(self._repeater)
