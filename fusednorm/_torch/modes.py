"""Sets the gradient and autocast modes in which the probe of `patch` calls a module.

The probe uses CPU tensors, perhaps on a machine with no GPU, and must still learn what the module
does under CUDA autocast. So this file switches that mode on through torch's flags, and tells the
probe which operations autocast would have run in float32.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from .private import autocast_widens

# Autocast may run these operations of a norm in float32. Each maps to the ATen operator behind it.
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


class Modes(NamedTuple):
    """The training, gradient and autocast modes of a call, all of which a `forward` can see."""

    training: bool = True
    grad: bool = True
    autocast: str | None = None  # Autocast is on for this device type. None means that it is off.
    autocast_dtype: torch.dtype = torch.bfloat16


def all_modes(autocast: str | None) -> list[Modes]:
    """Lists every combination of modes in which autocast is on for this device type, or off."""
    dtypes = [torch.bfloat16, torch.float16] if autocast else [torch.bfloat16]
    return [
        Modes(training=training, grad=grad, autocast=autocast, autocast_dtype=dtype)
        for training, grad, dtype in itertools.product((True, False), (True, False), dtypes)
    ]


def cuda_autocast_widens(name: str) -> bool:
    """Whether CUDA autocast is on, and would run this operation in float32."""
    return (
        name in _AUTOCAST_OPERATORS
        and torch.is_autocast_enabled("cuda")
        and autocast_widens(_AUTOCAST_OPERATORS[name], "cuda")
    )


@contextmanager
def under(modes: Modes) -> Iterator[None]:
    """Enters the gradient and autocast modes. Autocast must be off before, and is off afterwards.

    `torch.autocast` cannot do this, because it switches itself off where there is no GPU.
    """
    device_type = modes.autocast or "cpu"
    try:
        torch.set_autocast_enabled(device_type, bool(modes.autocast))
        torch.set_autocast_dtype(device_type, modes.autocast_dtype)
        with torch.set_grad_enabled(modes.grad):
            yield
    finally:
        torch.set_autocast_enabled(device_type, False)
