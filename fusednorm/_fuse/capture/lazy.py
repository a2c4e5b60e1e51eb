"""The tensor that a deferred step returns, and how it becomes an ordinary one.

A lazy tensor must never reach code that would read its memory. Torch's functions are safe, because
they ask `__torch_function__` first. But `autograd.Function.apply` and other people's C++ extensions
do not: they only ask whether an argument is an instance of `Tensor`.

So `Lazy` has a tensor's layout in memory, but leaves `Tensor` out of its bases. When that question
finds no match among the bases, Python looks at the object's `__class__` attribute. Ours is a
property that computes the values and turns the very object into a `Tensor` before it answers.
"""

import dis
import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._op.deferral import current_tape
from ..._torch import internals
from ..._torch.private import saved_tensor_hooks
from .operations import Kind, describe

_set_class = vars(object)["__class__"].__set__
# These look at a tensor's contents when they are asked whether it is an instance.
_LEGACY_TYPES = {f"{kind}Tensor" for kind in ("Float", "Half", "BFloat16", "Double")}
_askers: dict[tuple[int, int], tuple[CodeType, str | None]] = {}
with (
    internals.without_function_modes(),
    internals.without_dispatch_modes(),
    torch.inference_mode(False),
):
    _NOTHING = torch.empty(0, device="meta")


class Step(NamedTuple):
    """What a lazy stands for. csrc/binding/shortcuts.cpp knows the order of the fields."""

    owner: Any  # It computes the values: a `Bundle`, or after the flush `Leftovers` or a `Repeat`.
    position: int
    layout: Any
    kept: Any = None  # For the owner's use. It is freed with the lazy.


class _WithoutTensor(type(Tensor)):  # type: ignore[misc]
    def mro(cls) -> list[type]:
        # Torch refuses to create a class that does not derive from Tensor, so it is dropped later.
        return [base for base in super().mro() if base is not Tensor or "_step" not in vars(cls)]


class Lazy(Tensor, metaclass=_WithoutTensor):
    """It has the attribute `_step`, until it is filled."""

    _step: Any
    __class__ = property(lambda lazy: _class_of(lazy, sys._getframe(1)))  # type: ignore[assignment]
    __dict__ = property(lambda lazy: vars(expose(lazy)))  # type: ignore[assignment]

    def __hash__(self) -> int:
        return id(self)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        """Reached only where no tape is recording, as in another thread."""
        args, kwargs = map_lazies(expose, (args, kwargs or {}))
        return func(*args, **kwargs)


class _JustExposed(Tensor):
    """What `__class__` returns once the lazy has been filled.

    Python consults that answer only if it differs from the object's type, which is by now Tensor.
    """


def make_lazy() -> Any:
    """Returns a new lazy, whose `_step` the caller must set."""
    return internals.make_subclass(Lazy, _NOTHING)


def fill(lazy: Any, value: Tensor) -> Tensor:
    """Turns the lazy into `value`, which must not be used afterwards."""
    del lazy._step
    _set_class(lazy, Tensor)
    if not _move(value, lazy):
        _move(value.view_as(value) if value.requires_grad else value.detach(), lazy)
    elif saved_tensor_hooks(False) is not None:  # A hook may have kept the object `value`.
        _move(lazy.detach(), value)
    return lazy


def _move(source: Tensor, target: Tensor) -> bool:
    """Exchanges the two objects' contents, unless C++ code refers to the source's."""
    if internals.use_count(source) > 1:  # As autograd or a view may.
        return False
    try:
        internals.swap_contents(target, source)
    except RuntimeError:  # The profiler holds a weak reference.
        return False
    return True


def hollow_out(tensor: Any) -> Tensor | None:
    """The reverse of `fill`: moves the contents to a new tensor, and leaves a lazy with no step."""
    contents = internals.make_subclass(Tensor, _NOTHING)
    if not _move(tensor, contents):
        return None
    _set_class(tensor, Lazy)
    tensor._step = None
    return contents


def expose(lazy: Any) -> Tensor:
    """Makes the object itself an ordinary tensor, for code that the tape cannot see into."""
    if type(lazy) is Lazy:
        with internals.without_function_modes():
            lazy._step.owner.expose(lazy)
    return lazy


def ordinary(tensor: Any) -> Tensor:
    """The tensor that an operation is to read in this one's place."""
    return tensor._step.owner.use(tensor) if type(tensor) is Lazy else tensor


def map_lazies(change: Callable[[Any], Any], value: Any) -> Any:
    """Nested arguments, with `change` applied to the lazies among them."""
    kind = type(value)
    if kind is Lazy:
        return change(value)
    if kind is tuple or kind is list:
        return kind([map_lazies(change, each) for each in value])
    if issubclass(kind, tuple | list) and Lazy in map(type, value):  # Such as a named tuple.
        return [map_lazies(change, each) for each in value]
    if kind is dict:
        return {name: map_lazies(change, each) for name, each in value.items()}
    return value


def _class_of(lazy: Lazy, frame: Any) -> type:
    """Answers `lazy.__class__`, and computes the values first if the asker may read them."""
    while frame.f_code.co_name == "__instancecheck__":
        frame = frame.f_back
    # Torch's compilers and transforms go on to look at the exact type.
    is_internal = frame.f_globals.get("__name__", "").startswith("torch._")
    asker = None if is_internal else _asker(frame.f_code, frame.f_lasti)
    if asker in ("isinstance", "__class__"):  # Python code only wants to know.
        return Tensor
    if asker == "to":  # Its parser is trying whether the argument is a device.
        return Lazy
    expose(lazy)
    return _JustExposed


def _asker(code: CodeType, offset: int) -> str | None:
    key = id(code), offset  # Hashing a code object is slow.
    if key not in _askers:
        _askers[key] = code, _read_asker(code, offset)
    return _askers[key][1]


def _read_asker(code: CodeType, offset: int) -> str | None:
    """The name of the attribute that the instruction reads, or of the function that it calls."""
    instructions = list(dis.get_instructions(code))
    at = max(index for index, each in enumerate(instructions) if each.offset <= offset)
    if instructions[at].opname == "LOAD_ATTR":
        return instructions[at].argval
    at += instructions[at].opname == "PRECALL"  # Python 3.11 may make the call from there.
    if not instructions[at].opname.startswith("CALL"):
        return None
    # Going back, the callee is the first thing that the call's result replaces on the stack.
    height = 0
    for each in reversed(instructions[: at + 1]):
        height += dis.stack_effect(each.opcode, each.arg, jump=False)
        if str(each.argval) in _LEGACY_TYPES:
            return None
        is_method = each.opname in ("LOAD_METHOD", "LOAD_ATTR") and height == 0
        if height > 0 or is_method or each.is_jump_target:
            is_function = each.opname == "LOAD_GLOBAL" and height == 1
            return each.argval if is_function or is_method else None
    return None


def _follow_method(without_tape: Callable, func: Callable, args: tuple, kwargs: dict) -> Any:
    tape = current_tape()
    if tape is None:
        return without_tape(func, args, kwargs)
    return tape.unrecorded(tape.decide, func, args, kwargs, None)


follow_method: Callable = _follow_method  # shortcuts.py puts the extension's quicker one here.


def _without_tape(func: Callable, args: tuple, kwargs: dict) -> Any:
    return func(expose(args[0]), *args[1:], **kwargs)


def _method(func: Callable) -> Callable:
    """A method that goes straight to the tape, without a detour through torch's parser."""
    operation = describe(func)

    def method(*args: Any, **kwargs: Any) -> Any:
        return follow_method(_without_tape, func, args, kwargs)

    def query(lazy: Any, *args: Any, **kwargs: Any) -> Any:
        with internals.without_function_modes(), internals.without_dispatch_modes():
            return func(lazy._step.layout.on_meta(), *args, **kwargs)

    return query if operation.kind is Kind.QUERY else method


def _from_layout(read: Callable[[Any], Any]) -> property:
    return property(lambda lazy: read(lazy._step.layout))


def _field(name: str) -> property:
    """As `_from_layout`, without a frame of Python."""
    return property(operator.attrgetter(f"_step.layout.{name}"))


def _size(lazy: Any, dim: int | None = None) -> Any:
    shape = lazy._step.layout.shape
    return shape if dim is None else shape[dim]


# The commonest queries skip the meta tensor, and those about the device cannot use it.
_OWN_MEMBERS = {
    "shape": _field("shape"),
    "ndim": _from_layout(lambda layout: len(layout.shape)),
    "dtype": _field("dtype"),
    "device": _field("device"),
    "is_cuda": _from_layout(lambda layout: layout.device.type == "cuda"),
    "is_cpu": _from_layout(lambda layout: layout.device.type == "cpu"),
    "is_meta": False,
    "is_nested": False,
    "size": _size,
    "dim": lambda lazy: len(lazy._step.layout.shape),
    "get_device": lambda lazy: lazy.device.index if lazy.is_cuda else -1,
    "requires_grad": _field("requires_grad").setter(
        lambda lazy, flag: setattr(expose(lazy), "requires_grad", flag)
    ),
}


def _complete_class() -> None:
    """Overrides every member of Tensor, since an inherited one would see the empty stand-in."""
    members = vars(internals.TensorBase) | vars(Tensor)
    for name, member in members.items():
        if name in _OWN_MEMBERS or name in vars(Lazy) or name in ("__weakref__", "__init__"):
            continue
        if hasattr(member, "__set__"):
            setattr(Lazy, name, property(_method(member.__get__), _method(member.__set__)))
        elif callable(member) and hasattr(member, "__get__") and type(member) is not staticmethod:
            setattr(Lazy, name, _method(member))
        elif type(member) is int:  # NumPy looks for `__array_priority__`.
            setattr(Lazy, name, member)
    for name, member in _OWN_MEMBERS.items():
        setattr(Lazy, name, member)
    Lazy._step = None
    Lazy.__bases__ = Lazy.__bases__  # This makes Python ask for the `mro` again.


_complete_class()
