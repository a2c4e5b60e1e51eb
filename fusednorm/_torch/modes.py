"""The gradient and autocast modes, on machines with and without a GPU."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .private import autocast_widens

# The ATen operator behind each of a norm's operations that autocast may run in fp32.
_AUTOCAST_OPERATORS = {
    "pow": "pow.Tensor_Scalar",
    "square": "pow.Tensor_Scalar",
    "rsqrt": "rsqrt",
    "reciprocal": "reciprocal",
    "rdiv": "reciprocal",
    "sum": "sum.dim_IntList",
    "norm": "linalg_vector_norm",
    "normalize": "linalg_vector_norm",
    "layer_norm": "layer_norm",
    "rms_norm": "rms_norm",
    "group_norm": "group_norm",
    "instance_norm": "instance_norm",
}


class Setting(NamedTuple):
    """The state around a call that a `forward` can see."""

    training: bool = True
    grad: bool = True
    autocast: str | None = None  # The device type.
    autocast_dtype: torch.dtype = torch.bfloat16


def settings_under(autocast: str | None) -> list[Setting]:
    dtypes = [torch.bfloat16, torch.float16][: 2 if autocast else 1]
    modes = itertools.product((True, False), (True, False), dtypes)
    return [Setting(training, grad, autocast, dtype) for training, grad, dtype in modes]


def cuda_autocast_widens(name: str) -> bool:
    """Whether CUDA autocast is on, and would run this operation in fp32."""
    return (
        name in _AUTOCAST_OPERATORS
        and torch.is_autocast_enabled("cuda")
        and autocast_widens(_AUTOCAST_OPERATORS[name], "cuda")
    )


@contextmanager
def ambient(setting: Setting) -> Iterator[None]:
    """Enters the setting's gradient and autocast state, from none, with no need for a GPU."""
    try:
        torch.set_autocast_enabled(setting.autocast or "cpu", bool(setting.autocast))
        torch.set_autocast_dtype(setting.autocast or "cpu", setting.autocast_dtype)
        with torch.set_grad_enabled(setting.grad):
            yield
    finally:
        torch.set_autocast_enabled(setting.autocast or "cpu", False)
