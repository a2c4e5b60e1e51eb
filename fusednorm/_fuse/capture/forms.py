"""The form of a call: everything about it but its tensors' values, and what it will return.

Calls with one function, equal layouts and equal options share a form, which is worked out once by
running the function on tensors that have no memory.
"""

import functools
import math
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

# Operations on meta tensors would import this, and that fails while function modes are off.
import torch._dynamo
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import Parameter

from ..._op.signature import KERNEL_DTYPES
from ..._op.subclasses import is_ordinary
from ..._torch import internals
from . import ambient
from .lazy import Lazy
from .norm_calls import NormFacts
from .operations import Kind, Operation

_OPTIONS = {type(None), bool, str, type(...), torch.dtype, torch.device, torch.memory_format}
_SEQUENCES = {tuple, list, torch.Size}
_FLOATS = (*KERNEL_DTYPES, torch.float64, torch.complex64, torch.complex128)
_DISTINCT_SIZES = (2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)
_MOST_PIECES = 4  # A row may be viewed as this many pieces, such as its halves.
_fakes_lock = threading.RLock()


class Layout(NamedTuple):
    """A tensor without its values. The extension knows the order of the fields."""

    shape: Any
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    def on_meta(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="meta")

    @property
    def order(self) -> tuple[int, ...]:
        return memory_order(self.shape, self.stride)


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The dimensions as they nest in memory, the outermost first.

    One of size 1 keeps its place, unless the channels are last. Convolutions and concatenations
    tell that layout by all the strides, and choose their result's by it.
    """
    varying = [dim for dim, size in enumerate(shape) if size != 1]
    nested = iter(sorted(varying, key=lambda dim: -strides[dim]))
    order = tuple(next(nested) if dim in varying else dim for dim in range(len(shape)))
    if list(order) != sorted(order) and internals.has_channels_last_strides(shape, strides):
        return 0, *range(2, len(shape)), 1
    return order


def scan(values: Any, key: list, tensors: list, numbers: list | None) -> bool:
    """Adds the arguments to a form's key, and collects the tensors and perhaps the numbers.

    Returns False if there is an argument that cannot be kept for later.
    """
    for value in values:
        kind = type(value)
        if kind is Lazy:
            key.append(value._step.layout)
            tensors.append(value)
        elif kind in _OPTIONS:
            key.append(value)
        elif kind is int or kind is float:
            key.append(kind)
            if _is_variable(value, numbers is not None):
                numbers.append(value)  # type: ignore[union-attr]
            else:
                key.append(value)
        elif kind in _SEQUENCES:
            key += (tuple, len(value))
            if not scan(value, key, tensors, numbers):
                return False
        elif kind is slice:
            key.append(slice)
            if not scan((value.start, value.stop, value.step), key, tensors, None):
                return False
        elif _is_dense(value):
            key.append(
                (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            )
            tensors.append(value)
        else:
            return False
    return True


def _is_dense(value: Any) -> bool:
    if type(value) is Tensor or type(value) is Parameter:
        if value.layout is not torch.strided or value.is_nested:
            return False
        # Memory that cannot be resized may be NumPy's too, whose writes the tape does not see.
        is_parameter = type(value) is Parameter  # One that was loaded may be a mapped file.
        return is_parameter or not value.is_cpu or internals.owns_memory(value)
    return is_ordinary(value) and not torch.nn.parameter.is_lazy(value)


def _is_variable(number: Any, takes_numbers: bool) -> bool:
    """Whether a number is an input of the rewrite, and not a part of the form.

    Factors and terms other than 0, 1 and -1 are, so that one rewrite serves every layer's scale.
    """
    return takes_numbers and number not in (0, 1, -1)


TAKE_NUMBERS = {"add", "sub", "rsub", "mul", "div", "addcmul"}


CUTS = {"getitem", "narrow", "chunk", "split", "view", "reshape", "unflatten"}
_HEAD_SIZES = range(8, 513, 8)


def may_cut_heads(name: str, shape: Sequence[int]) -> bool:
    """The part of `Form.cuts_heads` that can be told without working out a form."""
    return name in CUTS and len(shape) > 2 and shape[-1] in _HEAD_SIZES


class Slot:
    """Stands for an argument that is filled in when the step runs."""

    def __init__(self, source: str, index: int) -> None:
        self.source, self.index = source, index  # "tensor", "number" or "size"

    def __repr__(self) -> str:
        return f"{self.source}{self.index}"


class Form:
    """A call without its tensors' values. The planner caches forms, so they compare by identity."""

    def __init__(self, name: str, kind: Kind, func: Callable, args: Any, kwargs: Any) -> None:
        self.name, self.kind, self.func = name, kind, func
        self.args, self.kwargs = args, kwargs  # With slots.
        self.sizes: list[int] = []  # What fills the slots for sizes and dimensions.
        self.inputs: list[Layout] = []
        self.count_numbers = 0
        self.results: list[Layout] = []
        self.autocast: torch.dtype | None = None
        self.is_idle = False  # It returns its first argument, unchanged.
        self.is_in_place = False
        self.is_view = False
        self.returns_tuple = False
        self.parts: list[Form] = []  # The steps that take such a tuple apart.
        self.norm: NormFacts | None = None
        self.permutation: tuple[int, ...] = ()
        self.assigned_rank = 0  # That of the part which `setitem` writes.
        self.joined_dim: int | None = None  # That of a concatenation, counted from the end.
        # How many leading dimensions a move or a reduction leaves alone. None if it does more than
        # work within rows, in which case its meaning depends on the sizes and no rewrite takes it.
        self.kept_dims: int | None = None

    @functools.cached_property
    def signature(self) -> tuple:
        """What is equal among forms that differ only in their sizes."""
        dims = self.permutation, self.joined_dim, self.kept_dims
        return self.func, self.kind, repr((self.args, self.kwargs)), self.autocast, *dims

    @functools.cached_property
    def cuts_heads(self) -> bool:
        """Whether it takes a part of each head or makes pairs of its columns, as RoPE begins."""
        if not (len(self.inputs) == 1 and may_cut_heads(self.name, self.inputs[0].shape)):
            return False
        rows, shape = self.inputs[0].shape[:-1], self.results[0].shape
        columns = shape[len(rows) :]
        is_cut = len(columns) == 1 if self.kind is Kind.MOVE else len(columns) > 1 and 2 in columns
        return is_cut and self.kind in (Kind.MOVE, Kind.RESHAPE) and shape[: len(rows)] == rows

    def filled(self, tensors: Sequence, numbers: Sequence, sizes: Sequence) -> tuple[tuple, dict]:
        sources = {"tensor": tensors, "number": numbers, "size": sizes}

        def fill(value: Any) -> Any:
            return sources[value.source][value.index] if type(value) is Slot else value

        return map_aggregate((self.args, self.kwargs), fill)

    @functools.cached_property
    def _later_arguments(self) -> tuple[tuple, dict] | None:
        """For a call of one tensor and constants, such as a view: all but that first argument."""
        first = self.args[0] if self.args else None
        if len(self.inputs) != 1 or self.count_numbers or getattr(first, "source", "") != "tensor":
            return None
        args, kwargs = self.filled([None], (), self.sizes)
        return args[1:], kwargs

    def run(self, tensors: Sequence, numbers: Sequence) -> Any:
        if self._later_arguments is None:
            args, kwargs = self.filled(tensors, numbers, self.sizes)
        else:
            args, kwargs = (tensors[0], *self._later_arguments[0]), self._later_arguments[1]
        device = self.results[0].device
        if self.autocast == ambient.autocast_dtype(device):
            return self.func(*args, **kwargs)
        with ambient.autocast_as(device, self.autocast):
            return self.func(*args, **kwargs)


def work_out(operation: Operation, func: Callable, args: tuple, kwargs: dict) -> Form | None:
    """Returns the call's form, or None if it cannot be put off or would raise."""
    grad = torch.is_grad_enabled()
    with ambient.unobserved():
        form = _with_slots(operation, func, args, kwargs)
        if form is None:
            return None
        form.is_in_place = operation.is_in_place or bool(kwargs.get("inplace"))
        form.autocast = ambient.autocast_dtype(form.inputs[0].device)
        try:
            return form if _predict(form, grad) and _classify(form) else None
        except Exception:
            return None


def _with_slots(operation: Operation, func: Callable, args: tuple, kwargs: dict) -> Form | None:
    form = Form(operation.name, operation.kind, func, (), {})

    def slot(value: Any) -> Any:
        kind = type(value)
        if kind is Lazy:
            form.inputs.append(value._step.layout)
        elif isinstance(value, Tensor):
            fields = (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            form.inputs.append(Layout(*fields))
        elif kind in (int, float) and _is_variable(value, form.name in TAKE_NUMBERS):
            form.count_numbers += 1
            return Slot("number", form.count_numbers - 1)
        elif kind is int and form.kind is not Kind.POINTWISE:
            form.sizes.append(value)
            return Slot("size", len(form.sizes) - 1)
        else:
            return value
        return Slot("tensor", len(form.inputs) - 1)

    def with_slots(value: Any) -> Any:
        if type(value) in _SEQUENCES:
            return (
                tuple(map(with_slots, value))
                if type(value) is not list
                else [*map(with_slots, value)]
            )
        if type(value) is slice:
            return slice(slot(value.start), slot(value.stop), slot(value.step))
        return slot(value)

    form.args = with_slots(args)
    form.kwargs = {name: with_slots(value) for name, value in kwargs.items()}
    devices = {each.device for each in form.inputs}
    is_served = len(devices) == 1 and devices.pop().type in ("cuda", "cpu")
    is_empty = any(0 in each.shape for each in form.inputs)
    return (
        form
        if is_served and not is_empty and not kwargs.keys() & {"out", "requires_grad"}
        else None
    )


@functools.cache
def _fake_mode() -> Any:
    return internals.FakeTensorMode()


def _predict(form: Form, grad: bool) -> bool:
    """Fills in the results. Meta tensors are quicker than fake ones, but know no device."""
    device, numbers = form.inputs[0].device, [2] * form.count_numbers
    names_device = any(type(a) in (str, torch.device) for a in (*form.args, *form.kwargs.values()))
    needs_device = form.kind in (Kind.NORM, Kind.CONVOLUTION) or (form.name == "to" and form.sizes)
    uses_fakes = form.autocast or names_device or needs_device
    with ExitStack() as stack:
        if uses_fakes:
            stack.enter_context(_fakes_lock)
            stack.enter_context(internals.without_logging())
            stack.enter_context(_fake_mode())
        where = device if uses_fakes else torch.device("meta")
        tensors = [
            torch.empty_strided(each.shape, each.stride, dtype=each.dtype, device=where)
            for each in form.inputs
        ]
        args, kwargs = form.filled(tensors, numbers, form.sizes)
        if form.name == "dropout":  # Drawing later would change which numbers others get.
            given = dict(zip(("input", "p", "training"), args, strict=False)) | kwargs
            form.is_idle = not (given.get("p", 1) and given.get("training", given.get("train", 1)))
            return form.is_idle
        if form.name == "setitem":
            form.func = _assign
        if form.kind is Kind.NORM:
            result, form.norm = form.func.examine(*args)  # type: ignore[attr-defined]
        else:
            result = form.func(*args, **kwargs)

    results = list(result) if isinstance(result, tuple | list) else [result]
    if not all(isinstance(t, Tensor) and t.device == where and t.numel() for t in results):
        return False
    form.is_idle = result is tensors[0] and not form.is_in_place
    form.is_view = internals.storage_of(results[0]) == internals.storage_of(tensors[0])
    trains = grad and any(each.requires_grad for each in form.inputs)
    for t in results:
        is_differentiable = t.dtype in _FLOATS and not form.name.endswith("_like")
        form.results.append(
            Layout(t.shape, t.stride(), t.dtype, device, trains and is_differentiable)
        )
    form.returns_tuple = results[0] is not result
    return True


def _assign(x: Tensor, index: Any, value: Any) -> Tensor:
    x[index] = value
    return x


def _part(whole: Form, index: int) -> Form:
    part = Form("part", whole.kind, operator.getitem, (Slot("tensor", 0), index), {})
    part.results, part.is_view, part.autocast = (
        [whole.results[index]],
        whole.is_view,
        whole.autocast,
    )
    part.kept_dims = whole.kept_dims
    return part


def _classify(form: Form) -> bool:
    """Refines the kind, now that the results are known. False if it must not be put off."""
    if form.is_idle:
        return True
    x, result = form.inputs[0], form.results[0]
    if form.name in ("getitem", "setitem"):
        if len(form.inputs) > 1 + (form.name == "setitem") or not _indexed(form, x)._is_view():
            return False  # Indexing by tensors or lists.
        if form.name == "getitem" and math.prod(x.shape) == math.prod(result.shape):
            form.kind = Kind.RESHAPE
    if form.kind is Kind.RESHAPE and result.dtype != x.dtype:
        return False
    if form.name == "view":  # Whether it was allowed has been checked.
        form.func = Tensor.reshape if not form.kwargs else form.func
    elif form.kind is Kind.COPY:
        form.func = _copying(form.func)
    elif form.name == "div" and len(form.inputs) == 1 and type(form.args[0]) is Slot:
        form.name = "mul" if form.args[0].source == "tensor" else form.name

    if form.kind is Kind.PERMUTE:
        order = _on_distinct_sizes(form).shape
        form.permutation = tuple(map(_DISTINCT_SIZES.index, order))
    elif form.kind is Kind.REDUCE:
        leading = _DISTINCT_SIZES[: len(x.shape) - 1]
        if _on_distinct_sizes(form).shape in (leading, (*leading, 1)):
            form.kept_dims = len(leading)
        else:
            form.kind = Kind.COMPILABLE
    elif form.kind is Kind.MOVE and form.name != "pad":
        form.kept_dims = _kept_dims(form)
        if form.name == "cat" and x.shape != result.shape:
            form.joined_dim = _common_dims([x.shape, result.shape]) - len(x.shape)
    if form.kwargs.get("rounding_mode") or result.dtype not in _FLOATS:
        form.kind = Kind.COMPILABLE
    if form.returns_tuple:
        form.parts = [_part(form, index) for index in range(len(form.results))]
    return True


@functools.cache
def _copying(func: Callable) -> Callable:
    """Wraps a copy so that it never returns its input, even if strides were predicted wrongly."""

    def copy(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = func(x, *args, **kwargs)
        return x.clone() if result is x else result

    return copy


def _indexed(form: Form, x: Layout) -> Tensor:
    """The part of x that `getitem` returns or `setitem` writes."""
    args, _ = form.filled([None] * len(form.inputs), (), form.sizes)
    return x.on_meta()[args[1]]


def _on_distinct_sizes(form: Form) -> Tensor:
    """Its result on a tensor in which each size names its dimension."""
    x = torch.empty(_DISTINCT_SIZES[: len(form.inputs[0].shape)], device="meta")
    args, kwargs = form.filled([x], (), form.sizes)
    result = form.func(*args, **kwargs)
    return result[0] if isinstance(result, tuple) else result


def _common_dims(shapes: list) -> int:
    """How many leading dimensions the shapes share."""
    return [*(len(set(sizes)) > 1 for sizes in zip(*shapes, strict=False)), True].index(True)


def _kept_dims(form: Form) -> int | None:
    x = form.inputs[0]
    if form.name in ("flip", "roll"):
        args, kwargs = form.filled([None], (), form.sizes)
        dims = kwargs.get("dims", args[1:] if form.name == "flip" else args[2:])
        found: list[Any] = []
        map_aggregate(dims, found.append)
        kept = min((dim % len(x.shape) for dim in found), default=0)
    else:
        if form.name == "setitem":
            shapes = [x.shape, _indexed(form, x).shape]
            form.assigned_rank = len(shapes[1])
        else:
            shapes = [each.shape for each in (*form.inputs, *form.results)]
        kept = _common_dims(shapes)
    # Only a row, or a few pieces of one, has the same size in every call.
    shapes = [each.shape[kept:-1] for each in form.inputs[: 1 if form.name == "setitem" else None]]
    return kept if all(size <= _MOST_PIECES for shape in shapes for size in shape) else None
