"""Symbolic sizes that code may compute with and pass on, but that Python may not branch on.

The probe of `patch` gives these to a `forward` in place of its input's batch sizes. If the
`forward` runs to its end, then it does the same at every batch size.

Importing this file takes about a second, because it imports SymPy.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import sympy  # type: ignore[import-untyped]
from torch.fx.experimental.symbolic_shapes import ShapeEnv

# SymPy prints these in an expression such as `size // 4096`, which can hide a branch: it may have
# one value at every size that the probe tries, and another in a real call.
_STEP_FUNCTIONS = ("//", "Mod", "Max", "Min", "Floor", "Ceil")


class HiddenSizes(ShapeEnv):
    """Makes SymInts, and calls `on_branch` whenever Python asks for the value of one."""

    def __init__(self, on_branch: Callable[[], NoReturn]) -> None:
        super().__init__()
        self._on_branch = on_branch

    def new(self, size: int) -> Any:
        """Returns a fresh SymInt that stands for `size`."""
        return self.create_symintnode(sympy.Dummy(integer=True), hint=size)

    def value(self, number: Any, allow_steps: bool) -> Any:
        """Returns the real value of a symbolic number or shape, for a tensor operation to use.

        Without `allow_steps`, a step function of a size counts as a branch.
        """
        if isinstance(number, tuple):
            return tuple(self.value(part, allow_steps) for part in number)
        if not allow_steps and any(word in str(number) for word in _STEP_FUNCTIONS):
            self._on_branch()
        return number if isinstance(number, int) else number.node.hint

    def evaluate_sym_node(self, *arguments: Any, **options: Any) -> NoReturn:
        """Torch calls this to turn a symbolic value into a Python bool, int or float."""
        self._on_branch()
