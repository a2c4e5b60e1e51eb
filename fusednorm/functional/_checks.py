"""Argument checks. Each error names the function, the argument, what was expected and what came."""

from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from .._op.derivatives import needs_derivative
from .._op.signature import KERNEL_DTYPES, ArgumentError, Call, operands
from .._torch import private

_DTYPES = (*KERNEL_DTYPES, torch.float64)
_DTYPE_NAMES = "float16, bfloat16, float32 or float64"


class ArgumentTypeError(TypeError, ArgumentError):
    """An argument has the wrong type or dtype."""


def float_tensor(caller: str, name: str, tensor: Any) -> None:
    """Checks that this is a dense tensor of a supported floating-point dtype."""
    if not isinstance(tensor, Tensor):
        raise ArgumentTypeError(f"{caller}: {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.dtype not in _DTYPES:
        raise ArgumentTypeError(
            f"{caller}: {name} has dtype {tensor.dtype}, but must be floating point "
            f"({_DTYPE_NAMES})"
        )
    if tensor.layout is not torch.strided:
        raise ArgumentTypeError(f"{caller}: {name} has layout {tensor.layout}, but must be dense")


def operand(caller: str, name: str, tensor: Any, x: Tensor) -> None:
    """Checks that this is a floating-point tensor on x's device."""
    float_tensor(caller, name, tensor)
    if tensor.device != x.device:
        raise ArgumentError(
            f"{caller}: {name} is on device {tensor.device}, but the input is on {x.device}"
        )


def parameters(
    caller: str, x: Tensor, shape: Sequence[int], last_dim_only: bool = False, **tensors: Any
) -> None:
    """Checks that each tensor is None or has `shape`, or with `last_dim_only`, ends in it."""
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        operand(caller, name, tensor, x)
        if (tensor.shape[-1:] if last_dim_only else tensor.shape) != shape:
            # The second sentence is torch's, for callers that match on it.
            raise ArgumentError(
                f"{caller}: {name} has shape {list(tensor.shape)}, but normalized_shape is "
                f"{list(shape)}. Expected {name} to be of same shape as normalized_shape"
            )


def is_size(value: Any) -> bool:
    # Sizes are tensors under torch.jit.trace.
    return isinstance(value, (int, torch.SymInt, Integral)) or torch.jit.is_tracing()


def as_shape(caller: str, normalized_shape: Any) -> tuple[int, ...]:
    """Returns `normalized_shape`, which may be one size or several, as a tuple."""
    if isinstance(normalized_shape, (tuple, list)):
        shape = tuple(normalized_shape)
    else:
        shape = (normalized_shape,)
    for size in shape:
        if not is_size(size):
            raise ArgumentTypeError(
                f"{caller}: normalized_shape must be an int or a sequence of ints, not "
                f"{normalized_shape!r}"
            )
    if not shape:
        raise ArgumentError(f"{caller}: Expected normalized_shape to be at least 1-dimensional")
    return shape


def shape_and_dim(
    caller: str, x: Any, normalized_shape: Any, dim: Any = None
) -> tuple[tuple[int, ...], int]:
    """Checks that x has `normalized_shape` at `dim`, or at its end if `dim` is None.

    It returns that shape as a tuple, and the negative index of the last normalised dimension.
    """
    float_tensor(caller, "input", x)
    shape = as_shape(caller, normalized_shape)
    if dim is None:
        if x.shape[-len(shape) :] != shape:
            raise ArgumentError(
                f"{caller}: Given normalized_shape={list(shape)}, the input must end in those "
                f"sizes, but has shape {list(x.shape)}"
            )
        return shape, -1
    from_end = negative_dim(caller, x, dim)
    if shape != (x.shape[dim],):
        raise ArgumentError(
            f"{caller}: normalized_shape is {list(shape)}, but dim={dim} of the input's shape "
            f"{list(x.shape)} has size {x.shape[dim]}"
        )
    return shape, from_end


def negative_dim(caller: str, x: Tensor, dim: Any) -> int:
    """Checks that x has this dimension, and returns it counted from the end."""
    if not isinstance(dim, (int, Integral)):
        raise ArgumentTypeError(f"{caller}: dim must be one int, not {dim!r}")
    if not -x.dim() <= int(dim) < x.dim():
        raise ArgumentError(f"{caller}: dim={dim} is out of range for shape {list(x.shape)}")
    return int(dim) % x.dim() - x.dim()


def as_vector(tensor: Any, x: Tensor, dim: int) -> Any:
    """Flattens a parameter such as [C, 1, 1] to [C], if it lines up with x's negative `dim`.

    It must have three dimensions or more, and vary along that one alone. Anything else is returned
    as it is, for `parameters` to judge.
    """
    if not isinstance(tensor, Tensor) or not max(3, -dim) <= tensor.dim() <= x.dim():
        return tensor
    return tensor.flatten() if tensor.numel() == tensor.shape[dim] else tensor


def dim_is_last(caller: str, x: Tensor, dim: Any) -> None:
    if dim is not None and dim != -1 and dim != x.dim() - 1:
        raise ArgumentError(
            f"{caller}: dim={dim} is not supported; only layer_norm, rms_norm and l2_norm can "
            "normalise a dimension other than the last"
        )


def number(caller: str, name: str, value: Any) -> float:
    if not isinstance(value, (float, int, Real, torch.SymFloat)):
        raise ArgumentTypeError(f"{caller}: {name} must be a number, not {type(value).__name__}")
    return float(value)


def eps(caller: str, value: Any, x: Tensor) -> float:
    """Returns eps as a float. None stands for the machine epsilon of float32, or of float64."""
    if value is None:
        return 2.0**-52 if x.dtype == torch.float64 else 2.0**-23
    return number(caller, "eps", value)


def choice(caller: str, name: str, value: Any, allowed: Sequence[object]) -> None:
    if value not in allowed:
        options = " or ".join(f'"{option}"' for option in allowed)
        raise ArgumentError(f"{caller}: {name} must be {options}, not {value!r}")


def is_stepwise(caller: str, rounding: Any) -> bool:
    """Checks the `rounding` option, and returns whether it is "stepwise"."""
    choice(caller, "rounding", rounding, ("once", "stepwise"))
    return rounding == "stepwise"


def dtype_option(caller: str, name: str, dtype: Any) -> None:
    if dtype is not None and dtype not in _DTYPES:
        raise ArgumentTypeError(f"{caller}: {name} must be {_DTYPE_NAMES}, not {dtype!r}")


def group_size(caller: str, size: Any, width: int) -> None:
    if size is not None and (not isinstance(size, (int, Integral)) or size <= 0 or width % size):
        raise ArgumentError(
            f"{caller}: group_size must be a positive divisor of the last dimension, {width}, "
            f"not {size!r}"
        )


def broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    """Whether a tensor of `shape` can be expanded to `target`."""
    if len(shape) > len(target):
        return False
    return all(shape[-i] == target[-i] or shape[-i] == 1 for i in range(1, len(shape) + 1))


def broadcast_error(caller: str, name: str, shape: Sequence[int], x: Tensor) -> ArgumentError:
    return ArgumentError(
        f"{caller}: {name} has shape {list(shape)}, which does not broadcast to the input's shape "
        f"{list(x.shape)}"
    )


def full_size(caller: str, name: str, tensor: Any, x: Tensor) -> Tensor:
    """Checks an operand that has a value for each element of x, and expands it to x's shape."""
    operand(caller, name, tensor, x)
    if tensor.shape == x.shape:
        return tensor
    if not broadcasts(tensor.shape, x.shape):
        raise broadcast_error(caller, name, tensor.shape, x)
    return tensor.expand(x.shape)


def has_rows(caller: str, x: Any, name: str = "x") -> None:
    """Checks the input of a function that normalises the last dimension, whatever its size."""
    float_tensor(caller, name, x)
    if x.dim() == 0:
        raise ArgumentError(f"{caller}: {name} has shape [], but needs a dimension to normalise")


def outputs(
    caller: str, call: Call, out: Any, residual_out: Any = None, branch_scale: Any = None
) -> None:
    """Checks the tensors that the caller gives for the results, and that nothing needs a gradient.

    `branch_scale` is passed on its own, because the call does not hold it yet.
    """
    given = {"out": (out, call.out_dtype), "residual_out": (residual_out, call.summed_dtype)}
    for name, (tensor, dtype) in given.items():
        if tensor is None:
            continue
        operand(caller, name, tensor, call.x)
        if tensor.shape != call.x.shape or tensor.dtype != dtype:
            raise ArgumentError(
                f"{caller}: {name} has shape {list(tensor.shape)} and dtype {tensor.dtype}, but "
                f"that result has shape {list(call.x.shape)} and dtype {dtype}"
            )
        if not (torch.is_grad_enabled() or private.has_tangents()):
            continue
        arguments = (tensor, branch_scale, *operands(call).values())
        if any(isinstance(t, Tensor) and needs_derivative(t) for t in arguments):
            raise ArgumentError(
                f"{caller}: {name}= records no gradient, but an argument needs one. Call this "
                "under torch.no_grad() or torch.inference_mode(), or leave it out"
            )
