"""Runs a stranger's `forward` under watch, and stops it at anything a plain norm would not do.

Comparing numbers cannot find a clamp beyond the values tried, or a branch on a batch size that was
not. So every tensor operation must also come from a short list, which has nothing random, nothing
that cuts a gradient and nothing that shows Python a tensor's values, device or strides.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode


class Refusal(Exception):
    """The module must not be patched. The message is the reason, for the report."""


class Unconfirmed(Refusal):
    """One kind of call fails, or matches no formula. Other kinds may still be patched."""


_REDUCTIONS = {"mean", "sum", "var", "var_mean", "std", "norm", "layer_norm", "rms_norm"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "true_divide", "rdiv", "neg", "addcmul"}
_FUNCTIONS = {"pow", "square", "sqrt", "rsqrt", "reciprocal", "silu", "sigmoid"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16"}
_VIEWS = {"view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "getitem", "expand"}
_MOVES = {"permute", "transpose", "movedim", "squeeze", "unsqueeze", "expand_as", "contiguous"}
_OPERATIONS = _REDUCTIONS | _ARITHMETIC | _FUNCTIONS | _CASTS | _VIEWS | _MOVES
_QUERIES = {"dtype", "ndim", "dim", "shape", "size", "is_floating_point"}

# The ATen operator behind each listed operation that autocast may run in fp32.
_AUTOCAST_OPERATORS = {
    "pow": "pow.Tensor_Scalar",
    "square": "pow.Tensor_Scalar",
    "rsqrt": "rsqrt",
    "reciprocal": "reciprocal",
    "rdiv": "reciprocal",
    "sum": "sum.dim_IntList",
    "norm": "linalg_vector_norm",
    "layer_norm": "layer_norm",
    "rms_norm": "rms_norm",
}


class Setting(NamedTuple):
    """The state around a call that a `forward` can see."""

    training: bool = True
    grad: bool = True
    autocast: str | None = None  # The device type.
    autocast_dtype: torch.dtype = torch.bfloat16


class Trace(TorchFunctionMode):
    """Records the operations on `inputs`, and raises `Refusal` before any that is not listed.

    The first input is the one normalised. Sizes other than `fixed_sizes` will differ in real
    calls, so Python may not branch on them.
    """

    def __init__(self, inputs: Iterable[Tensor], fixed_sizes: Iterable[int], grad: bool) -> None:
        super().__init__()
        self._tensors = list(inputs)  # Kept alive, so that their ids stay theirs.
        self._numbers = {id(tensor): number for number, tensor in enumerate(self._tensors)}
        self._fixed_sizes = set(fixed_sizes)
        self._grad = grad
        self.steps: list[tuple] = []  # Equal steps on equal inputs give equal results.
        self.constants: set[float] = set()
        self.used: set[int] = set()  # The ids of the tensors that some step read.
        self.reduces = False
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
        if name in _QUERIES:
            return self._guard_sizes(name, func(*args, **kwargs))
        if name == "set_grad_enabled":
            return func(*args, **kwargs)
        if name not in _OPERATIONS:
            self.refuse(f"its forward uses `{full_name}`, which is no part of a supported norm")
        if torch.is_grad_enabled() != self._grad:
            self.refuse("its forward works outside autograd, or has a backward of its own")
        if name in _CASTS and not _only_casts(name, [*args, *kwargs.values()]):
            self.refuse("its forward names a device")
        if name == "getitem" and not _only_adds_dimensions(args[1]):
            self.refuse("its forward takes part of a tensor")
        if name in _ARITHMETIC and _broadcast_size(args) > self._tensors[0].numel():
            raise ValueError("a parameter does not line up with the input")  # It may be huge.

        step = (name, self.describe(args), self.describe(tuple(kwargs.items())))
        if _cuda_autocast_widens(name) and not full_name.endswith(f"{name}_"):
            args = tuple(map(_widened, args))
            kwargs = {key: _widened(value) for key, value in kwargs.items()}
        result = func(*args, **kwargs)
        if name == "rms_norm":
            result = result.contiguous()  # As on a GPU.

        outputs = result if isinstance(result, tuple) else (result,)
        for output in outputs:
            if output.dtype == torch.float64:
                self.refuse("its forward computes in float64")
            self._numbers[id(output)] = len(self._tensors)
            self._tensors.append(output)
        self.steps.append((*step, outputs[0].dtype))
        self.reduces |= name in _REDUCTIONS
        return result

    def describe(self, value: Any) -> Any:
        """A hashable account of an argument, in which a tensor is the step that made it."""
        if isinstance(value, Tensor):
            if id(value) not in self._numbers:
                self.refuse("its forward uses a tensor that is neither an input nor a parameter")
            self.used.add(id(value))
            return self._numbers[id(value)], value.dtype
        if isinstance(value, tuple | list):
            return tuple(map(self.describe, value))
        if isinstance(value, float):
            self.constants.add(value)
        return repr(value)

    def _guard_sizes(self, query: str, answer: Any) -> Any:
        def guarded(size: int) -> int:
            return size if size in self._fixed_sizes else _FreeSize(size, self)

        if query not in ("shape", "size"):
            return answer
        return guarded(answer) if isinstance(answer, int) else torch.Size([*map(guarded, answer)])


class _FreeSize(int):
    """A size that `forward` may compute with and pass on, but not compare."""

    trace: Trace

    def __new__(cls, size: int, trace: Trace) -> "_FreeSize":
        self = super().__new__(cls, size)
        self.trace = trace
        return self

    def _compare(self, *other: object) -> bool:
        self.trace.refuse("its forward branches on the size of its input")

    @staticmethod
    def _staying_free(operator: Callable) -> Callable:
        def apply(self: "_FreeSize", other: Any) -> Any:
            result = operator(self, other)
            return result if result is NotImplemented else _FreeSize(result, self.trace)

        return apply

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __bool__ = _compare
    __hash__ = int.__hash__
    __add__ = __radd__ = _staying_free(int.__add__)
    __mul__ = __rmul__ = _staying_free(int.__mul__)
    __sub__, __rsub__ = _staying_free(int.__sub__), _staying_free(int.__rsub__)
    __floordiv__, __mod__ = _staying_free(int.__floordiv__), _staying_free(int.__mod__)


def _only_casts(name: str, arguments: list) -> bool:
    if name == "type" and len(arguments) == 1:
        return False  # It returns a name such as "torch.cuda.HalfTensor".
    allowed = Tensor | torch.dtype | torch.memory_format | bool
    return all(isinstance(argument, allowed) for argument in arguments)


def _only_adds_dimensions(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(repr(part) in ("None", "Ellipsis", repr(slice(None))) for part in parts)


def _broadcast_size(arguments: tuple) -> int:
    shapes = [reversed(argument.shape) for argument in arguments if isinstance(argument, Tensor)]
    return math.prod(map(max, zip_longest(*shapes, fillvalue=1)))


def _cuda_autocast_widens(name: str) -> bool:
    """CUDA autocast ignores the probe's CPU tensors, so the trace applies its casts for it."""
    return (
        name in _AUTOCAST_OPERATORS
        and torch.is_autocast_enabled("cuda")
        and torch._C._dispatch_has_kernel_for_dispatch_key(
            f"aten::{_AUTOCAST_OPERATORS[name]}", "AutocastCUDA"
        )
    )


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) else value


@contextmanager
def ambient(setting: Setting) -> Iterator[None]:
    """Enters the setting's gradient and autocast state, with no need for a GPU."""
    before = {
        device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda")
    }
    try:
        for device in before:
            torch.set_autocast_enabled(device, device == setting.autocast)
            torch.set_autocast_dtype(device, setting.autocast_dtype)
        with torch.set_grad_enabled(setting.grad):
            yield
    finally:
        for device, (enabled, dtype) in before.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def has_custom_backward(output: Tensor) -> bool:
    """Whether an `autograd.Function` lies between `output` and its inputs."""
    pending, seen = [output.grad_fn], set()
    while pending:
        node = pending.pop()
        if isinstance(node, BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return False
