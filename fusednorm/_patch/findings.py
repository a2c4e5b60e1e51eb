"""What a probe found out about a module."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .formula import Formula


class Kind(NamedTuple):
    """A kind of call. A dtype is None where there is no such tensor."""

    rank: int
    autocast: str | None
    x: torch.dtype
    weight: torch.dtype | None
    bias: torch.dtype | None
    second: torch.dtype | None  # The gate or the residual.

    def is_uniform(self) -> bool:
        return not self.autocast and {self.weight, self.bias, self.second} <= {self.x, None}


class Roles(NamedTuple):
    """The names of the parameters."""

    weight: str | None
    bias: str | None


class Findings(NamedTuple):
    formulas: dict[Kind, Formula]  # Empty if the module is not to be patched.
    roles: Roles = Roles(None, None)
    shapes: tuple[tuple[int, ...] | None, ...] = (None, None)  # Those parameters'.
    hold_for: Callable[[Any], bool] = lambda module: False  # Whether the formulas are a module's.
    reason: str = ""  # Why there is no formula, or none for a second argument.
    reduces: bool = False  # Whether it took a mean or the like, and so may be a norm of some kind.
    keep_channels_last: bool = False  # The caller's wish, as `patch` takes it.
