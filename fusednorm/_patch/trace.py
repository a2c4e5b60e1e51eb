"""Records the tensor operations of a probed `forward`, and refuses any that a norm would not do.

Comparing numbers cannot find a clamp beyond the values tried, or a branch on a batch size that was
not. So every tensor operation must also come from a short list, which has nothing random, nothing
that cuts a gradient and nothing that shows Python a tensor's values, strides or kind of device.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.modes import cuda_autocast_widens
from .._torch.private import tree_map_only


class Refusal(Exception):
    """The module must not be patched. The message is the reason, for the report."""


class Unconfirmed(Refusal):
    """One kind of call fails, or matches no formula. Other kinds may still be patched."""


# Operations go by their names without underscores, so "mul" stands for `mul_` and `__mul__` too.
_REDUCTIONS = {
    "mean", "sum", "var", "var_mean", "std", "norm", "layer_norm", "rms_norm", "normalize",
}  # fmt: skip
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide", "rdiv", "neg", "addcmul"}
_FUNCTIONS = {"pow", "square", "sqrt", "rsqrt", "reciprocal", "silu", "sigmoid"}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "getitem", "expand"}
_MOVES = {"permute", "transpose", "movedim", "squeeze", "unsqueeze", "expand_as", "contiguous"}
REARRANGEMENTS = _VIEWS | _MOVES
OPERATIONS = _REDUCTIONS | _ARITHMETIC | _FUNCTIONS | CASTS | REARRANGEMENTS
GROUP_OPERATIONS = {"group_norm", "instance_norm", "silu", "relu", "leaky_relu", "gelu"}
# The layout of these operations' output depends on their input's in ways that are not probed.
_LAYOUT_SENSITIVE = {"reshape", "reshape_as", "flatten", "rms_norm"}
# These compute no tensor, and show only what the probe varies anyway, so they are not recorded.
_QUERIES = {"dtype", "ndim", "dim", "is_floating_point", "set_grad_enabled"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.Size)
_BRANCHES = "its forward branches on the size of its input"


class Step(NamedTuple):
    """One recorded operation. Equal steps on equal inputs give equal results."""

    name: str
    arguments: Any  # `Trace.describe` makes this.
    dtype: torch.dtype | None  # This is the dtype of the first result.


class _HiddenDevice(str):
    """What `tensor.device` gives in a trace. It can be passed to `to`, but not inspected.

    All tensors of a fused call are on one device, so moving one to another's device does nothing.
    But the probe runs on the CPU, so it could not follow a branch on which device that is.
    """

    trace: "Trace"

    def _refuse(self, *arguments: Any) -> NoReturn:
        self.trace.refuse("its forward depends on the kind of device")

    type = index = property(_refuse)  # type: ignore[assignment]
    __hash__ = __str__ = __repr__ = __format__ = _refuse  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        if other is not self and other is not None:
            self._refuse()
        return other is self

    def __ne__(self, other: object) -> bool:
        return not self == other


class Trace(TorchFunctionMode):
    """Records the operations on `inputs`, and raises `Refusal` before any that is not listed.

    The first input is the one normalised. Sizes other than `fixed_sizes` will differ in real
    calls, so Python may not branch on them. `grad` is the gradient mode that the call starts in.
    """

    operations = OPERATIONS

    def __init__(self, inputs: Iterable[Tensor], fixed_sizes: Iterable[int], grad: bool) -> None:
        super().__init__()
        self._tensors = list(inputs)  # Every tensor is kept alive here, so that no id is reused.
        # These two map a tensor's id to its index in `_tensors`, and to its `expression`.
        self._indices = {id(tensor): index for index, tensor in enumerate(self._tensors)}
        self._expressions: dict[int, Any] = dict(self._indices)
        self._fixed_sizes = set(fixed_sizes)
        self._grad = grad
        self._hidden_sizes: Any = None
        self._device = _HiddenDevice("cpu")
        self._device.trace = self
        self.steps: list[Step] = []
        self.constants: set[float] = set()  # These are the Python floats that steps were given.
        self.used: set[int] = set()  # These are the ids of the tensors that some step read.
        self.reduces = False  # This is set once a step takes a mean or the like.
        self.summed: Tensor | None = None  # This is the second result, if `forward` returns a pair.
        self.layout_sensitive_ops: set[str] = set()
        # The first refusal is remembered, because `forward` may catch the exception.
        self.refusal: Refusal | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason)
        raise self.refusal

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # A property such as `shape` arrives as its descriptor's `__get__`.
        full_name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = full_name.strip("_")
        if name in ("shape", "size"):
            size = func(*args, **kwargs)
            return self._hide(size) if isinstance(size, int) else torch.Size(map(self._hide, size))
        if name == "device" and isinstance(args[0], Tensor):
            return self._device
        if name in _QUERIES:
            return func(*args, **kwargs)
        self._check_allowed(name, full_name, args, kwargs)

        if self._hidden_sizes is not None:
            # A size such as `n // 2` may shape a view, but must not enter the arithmetic.
            value = functools.partial(self._hidden_sizes.value, allow_steps=name in _VIEWS)
            args, kwargs = tree_map_only(_SYMBOLIC, value, (args, kwargs))
        if name in _LAYOUT_SENSITIVE and args and args[0].numel() == self._tensors[0].numel():
            self.layout_sensitive_ops.add(name)
        arguments = (args, tuple(kwargs.items()))
        described = self.describe(arguments)
        positional, keywords = self.describe(arguments, self.expression)
        expression = positional[0] if name in CASTS else (name, positional, keywords)

        result = _run_as_on_cuda(func, name, full_name, args, kwargs)
        if name == "squeeze" and not _squeezes_all_it_names(args, kwargs, result):
            self.refuse(_BRANCHES)
        outputs = result if isinstance(result, tuple) else (result,)
        for index, output in enumerate(outputs):
            self._expressions[id(output)] = (expression, index) if index else expression
            if output.dtype == torch.float64:
                self.refuse("its forward computes in float64")
            self._indices[id(output)] = len(self._tensors)
            self._tensors.append(output)
        self.steps.append(Step(name, described, outputs[0].dtype))
        self.reduces |= name in _REDUCTIONS
        return result

    def _check_allowed(self, name: str, full_name: str, args: tuple, kwargs: dict) -> None:
        if name not in self.operations:
            self.refuse(f"its forward uses `{full_name}`, which is no part of a supported norm")
        if torch.is_grad_enabled() != self._grad:
            self.refuse("its forward works outside autograd, or has a backward of its own")
        if name in CASTS and not _only_casts(name, [*args, *kwargs.values()]):
            self.refuse("its forward names a device")
        if name == "getitem" and not _only_adds_dimensions(args[1]):
            self.refuse("its forward takes part of a tensor")
        if name in _ARITHMETIC and _broadcast_size(args) > self._tensors[0].numel():
            # The probe has guessed the wrong axis, and the result might be huge. This is no
            # refusal, because another guess may fit.
            raise ValueError("a parameter does not line up with the input")

    def describe(self, value: Any, of_tensor: Callable[[Tensor], Any] | None = None) -> Any:
        """Returns a hashable description of an argument, and notes the tensors and floats in it.

        By default a tensor is described by its index in the trace and its dtype.
        """
        if isinstance(value, Tensor):
            if id(value) not in self._indices:
                self.refuse("its forward uses a tensor that is neither an input nor a parameter")
            self.used.add(id(value))
            return of_tensor(value) if of_tensor else (self._indices[id(value)], value.dtype)
        if isinstance(value, tuple | list):
            return tuple(self.describe(part, of_tensor) for part in value)
        if isinstance(value, float):
            self.constants.add(value)
        return "device" if value is self._device else repr(value)

    def expression(self, tensor: Tensor) -> Any:
        """Returns the tree of operations that computed the tensor, without its casts.

        Two calls whose outputs have equal expressions differ only in where they round.
        """
        return self._expressions[id(tensor)]

    def uses(self, names: Container[str]) -> bool:
        return any(step.name in names for step in self.steps)

    def _hide(self, size: int) -> Any:
        """Replaces a size that real calls may change by a SymInt that refuses any branch on it."""
        if size in self._fixed_sizes:
            return size
        if self._hidden_sizes is None:
            from .._torch.sizes import HiddenSizes  # This import is slow, and seldom needed.

            self._hidden_sizes = HiddenSizes(on_branch=lambda: self.refuse(_BRANCHES))
        return self._hidden_sizes.new(size)


def _run_as_on_cuda(func: Any, name: str, full_name: str, args: tuple, kwargs: dict) -> Any:
    """Runs an operation, with the casts that autocast would make if these were CUDA tensors."""
    is_in_place = full_name.endswith(f"{name}_")
    if cuda_autocast_widens(name) and not is_in_place:
        args = tuple(map(_widened, args))
        kwargs = {key: _widened(value) for key, value in kwargs.items()}
    if name == "rms_norm":
        # Torch warns once in a process if rms_norm gets mixed dtypes, and the probe must not cause
        # that. Widening them all gives the same arithmetic.
        wide_args, wide_kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
        return func(*wide_args, **wide_kwargs).to(args[0].dtype)
    return func(*args, **kwargs)


def _only_casts(name: str, arguments: list) -> bool:
    """Whether a call such as `to` changes only the dtype or layout, and names no real device."""
    if name == "type" and len(arguments) == 1:
        return False  # A bare `x.type()` shows the device, in a name like "torch.cuda.HalfTensor".
    allowed = Tensor | torch.dtype | torch.memory_format | bool | _HiddenDevice | None
    return all(isinstance(argument, allowed) for argument in arguments)


def _squeezes_all_it_names(args: tuple, kwargs: dict, result: Tensor) -> bool:
    """Whether `squeeze` named its dimensions, and removed them all.

    If not, it is a hidden branch: it would remove more from an input that has a batch size of 1.
    """
    x, *dims = (*args, *kwargs.values())
    count = len(dims[0]) if dims and isinstance(dims[0], tuple | list) else len(dims)
    return count > 0 and result.dim() == x.dim() - count


def _only_adds_dimensions(index: Any) -> bool:
    """Whether an index is like `[:, None]`. It compares reprs, because a part may be a tensor."""
    parts = index if isinstance(index, tuple) else (index,)
    return all(repr(part) in ("None", "Ellipsis", repr(slice(None))) for part in parts)


def _broadcast_size(arguments: tuple) -> int:
    """Returns how many elements an elementwise operation on these arguments would make."""
    shapes = [reversed(argument.shape) for argument in arguments if isinstance(argument, Tensor)]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1)))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
