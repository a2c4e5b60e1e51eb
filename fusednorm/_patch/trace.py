"""Runs a stranger's `forward` under watch, and stops it at anything a plain norm would not do.

Comparing numbers cannot find a clamp beyond the values tried, or a branch on a batch size that was
not. So every tensor operation must also come from a short list, which has nothing random, nothing
that cuts a gradient and nothing that shows Python a tensor's values, strides or kind of device.
"""

import functools
import math
from collections.abc import Callable, Container, Iterable
from itertools import zip_longest
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.modes import cuda_autocast_widens
from .._torch.private import tree_map_only


class Refusal(Exception):
    """The module must not be patched. The message is the reason, for the report."""


class Unconfirmed(Refusal):
    """One kind of call fails, or matches no formula. Other kinds may still be patched."""


_REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "norm", "layer_norm", "rms_norm"}
_REDUCTIONS |= {"normalize"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide", "rdiv", "neg", "addcmul"}
_FUNCTIONS = {"pow", "square", "sqrt", "rsqrt", "reciprocal", "silu", "sigmoid"}
CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "getitem", "expand"}
_MOVES = {"permute", "transpose", "movedim", "squeeze", "unsqueeze", "expand_as", "contiguous"}
REARRANGEMENTS = _VIEWS | _MOVES
OPERATIONS = _REDUCTIONS | _ARITHMETIC | _FUNCTIONS | CASTS | REARRANGEMENTS
GROUP_OPERATIONS = {"group_norm", "instance_norm", "silu", "relu", "leaky_relu", "gelu"}
_REORDERING = {"reshape", "reshape_as", "flatten", "rms_norm"}
_QUERIES = {"dtype", "ndim", "dim", "is_floating_point", "set_grad_enabled"}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.Size)
_BRANCHES = "its forward branches on the size of its input"


class _Device(str):
    """The one device of a fused call's tensors. It can be passed to `to`, but not looked at."""

    trace: "Trace"

    def _look(self, *arguments: Any) -> NoReturn:
        self.trace.refuse("its forward depends on the kind of device")

    type = index = property(_look)  # type: ignore[assignment]
    __hash__ = __str__ = __repr__ = __format__ = _look  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return other is self or (other is not None and self._look())

    def __ne__(self, other: object) -> bool:
        return not self == other


class Trace(TorchFunctionMode):
    """Records the operations on `inputs`, and raises `Refusal` before any that is not listed.

    The first input is the one normalised. Sizes other than `fixed_sizes` will differ in real
    calls, so Python may not branch on them.
    """

    operations = OPERATIONS

    def __init__(self, inputs: Iterable[Tensor], fixed_sizes: Iterable[int], grad: bool) -> None:
        super().__init__()
        self._tensors = list(inputs)  # Kept alive, so that their ids stay theirs.
        self._numbers = {id(tensor): number for number, tensor in enumerate(self._tensors)}
        self._fixed_sizes = set(fixed_sizes)
        self._grad = grad
        self._sizes: Any = None
        self._device = _Device("cpu")
        self._device.trace = self
        self._expressions: dict[int, Any] = dict(self._numbers)
        self.steps: list[tuple] = []  # Equal steps on equal inputs give equal results.
        self.constants: set[float] = set()
        self.used: set[int] = set()  # The ids of the tensors that some step read.
        self.reduces = False
        self.summed: Tensor | None = None  # The second result, if `forward` returned a pair.
        # The operations whose output's layout depends on the input's in ways that are not probed.
        self.reorders: set[str] = set()
        self.refusal: Refusal | None = None  # Outlives a `forward` that catches exceptions.

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = self.refusal or Refusal(reason)
        raise self.refusal

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        full_name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = full_name.strip("_")
        if name in ("shape", "size"):
            size = func(*args, **kwargs)
            return self._hide(size) if isinstance(size, int) else torch.Size(map(self._hide, size))
        if name == "device" and isinstance(args[0], Tensor):
            return self._device
        if name in _QUERIES:
            return func(*args, **kwargs)
        if name not in self.operations:
            self.refuse(f"its forward uses `{full_name}`, which is no part of a supported norm")
        if torch.is_grad_enabled() != self._grad:
            self.refuse("its forward works outside autograd, or has a backward of its own")
        if name in CASTS and not _only_casts(name, [*args, *kwargs.values()]):
            self.refuse("its forward names a device")
        if name == "getitem" and not _only_adds_dimensions(args[1]):
            self.refuse("its forward takes part of a tensor")
        if name in _ARITHMETIC and _broadcast_size(args) > self._tensors[0].numel():
            raise ValueError("a parameter does not line up with the input")  # It may be huge.

        if self._sizes is not None:
            value = functools.partial(self._sizes.value, allow_steps=name in _VIEWS)
            args, kwargs = tree_map_only(_SYMBOLIC, value, (args, kwargs))
        if name in _REORDERING and args and args[0].numel() == self._tensors[0].numel():
            self.reorders.add(name)
        step = (name, self.describe(args), self.describe(tuple(kwargs.items())))
        operands = self.describe((args, tuple(kwargs.items())), self.expression)
        expression = operands[0][0] if name in CASTS else (name, operands)
        # CUDA autocast ignores the probe's CPU tensors, so its casts are made here.
        if cuda_autocast_widens(name) and not full_name.endswith(f"{name}_"):
            args = tuple(map(_widened, args))
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        if name == "rms_norm":
            # The same arithmetic, without the warning that torch gives, once, for mixed dtypes.
            wide_args, wide_kwargs = tree_map_only(Tensor, _widened, (args, kwargs))
            result = func(*wide_args, **wide_kwargs).to(args[0].dtype)
        else:
            result = func(*args, **kwargs)

        if name == "squeeze" and not _squeezes_all_it_names(args, kwargs, result):
            self.refuse(_BRANCHES)

        outputs = result if isinstance(result, tuple) else (result,)
        for index, output in enumerate(outputs):
            self._expressions[id(output)] = (expression, index) if index else expression
            if output.dtype == torch.float64:
                self.refuse("its forward computes in float64")
            self._numbers[id(output)] = len(self._tensors)
            self._tensors.append(output)
        self.steps.append((*step, outputs[0].dtype))
        self.reduces |= name in _REDUCTIONS
        return result

    def describe(self, value: Any, tensor: Callable[[Tensor], Any] | None = None) -> Any:
        """A hashable account of an argument. By default a tensor is the step that made it."""
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                self.refuse("its forward uses a tensor that is neither an input nor a parameter")
            self.used.add(id(value))
            return tensor(value) if tensor else (self._numbers[id(value)], value.dtype)
        if isinstance(value, tuple | list):
            return tuple(self.describe(part, tensor) for part in value)
        if isinstance(value, float):
            self.constants.add(value)
        return "device" if value is self._device else repr(value)

    def expression(self, tensor: Tensor) -> Any:
        """How the tensor was computed, whatever was rounded on the way."""
        return self._expressions[id(tensor)]

    def uses(self, names: Container[str]) -> bool:
        return any(step[0] in names for step in self.steps)

    def _hide(self, size: int) -> Any:
        if size in self._fixed_sizes:
            return size
        if self._sizes is None:
            from .._torch.sizes import HiddenSizes

            self._sizes = HiddenSizes(lambda: self.refuse(_BRANCHES))
        return self._sizes.new(size)


def _only_casts(name: str, arguments: list) -> bool:
    if name == "type" and len(arguments) == 1:
        return False  # It returns a name such as "torch.cuda.HalfTensor".
    allowed = Tensor | torch.dtype | torch.memory_format | bool | _Device | None
    return all(isinstance(argument, allowed) for argument in arguments)


def _squeezes_all_it_names(args: tuple, kwargs: dict, result: Tensor) -> bool:
    """Otherwise it would remove another dimension from an input in which that has size 1."""
    x, *dims = (*args, *kwargs.values())
    count = len(dims[0]) if dims and isinstance(dims[0], tuple | list) else len(dims)
    return count > 0 and result.dim() == x.dim() - count


def _only_adds_dimensions(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(repr(part) in ("None", "Ellipsis", repr(slice(None))) for part in parts)


def _broadcast_size(arguments: tuple) -> int:
    shapes = [reversed(argument.shape) for argument in arguments if isinstance(argument, Tensor)]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1)))


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value
