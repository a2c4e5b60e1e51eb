"""The result of probing a module: a formula for each kind of call, or why there is none."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .formula import Formula


class CallKind(NamedTuple):
    """The properties of a call on which a module's formula may depend.

    The last four fields are dtypes. Each is None if the call has no such tensor.
    """

    rank: int
    autocast: str | None  # Autocast is on for this device type. None means that it is off.
    x: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    second: torch.dtype | None  # The second input of `forward` is a gate or a residual.

    def is_uniform(self) -> bool:
        """Whether all of the tensors have one dtype, and autocast is off."""
        return not self.autocast and {self.weight, self.bias, self.second} <= {self.x, None}


class Roles(NamedTuple):
    """The module's own names for the parameters that act as its weight and its bias."""

    weight: str | None
    bias: str | None


class Findings(NamedTuple):
    formulas: dict[CallKind, Formula]  # If this is empty, the module must not be patched.
    roles: Roles = Roles(None, None)
    weight_shape: tuple[int, ...] | None = None
    bias_shape: tuple[int, ...] | None = None
    # This tells whether a module still, or also, computes these formulas.
    guards_hold: Callable[[Any], bool] = lambda module: False
    reason: str = ""  # This says why there is no formula, or none for a second input.
    # A module that takes a mean or the like may be some kind of norm, so its skipping is reported.
    reduces: bool = False
    keep_channels_last: bool = False  # This is the option of `patch`, and no result of the probe.
