"""Symbolic sizes that code may compute with and pass on, but that Python may not look at.

Importing this takes about a second, for SymPy.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import sympy  # type: ignore[import-untyped]
from torch.fx.experimental.symbolic_shapes import ShapeEnv

_STEPS = ("//", "Mod", "Max", "Min", "Floor", "Ceil")


class HiddenSizes(ShapeEnv):
    def __init__(self, on_look: Callable[[], NoReturn]) -> None:
        super().__init__()
        self._on_look = on_look

    def new(self, size: int) -> Any:
        return self.create_symintnode(sympy.Dummy(integer=True), hint=size)

    def value(self, number: Any, smooth: bool) -> Any:
        """With `smooth`, a step such as `size // 4096` counts as a look."""
        if isinstance(number, tuple):
            return tuple(self.value(part, smooth) for part in number)
        if smooth and any(word in str(number) for word in _STEPS):
            self._on_look()
        return number if isinstance(number, int) else number.node.hint

    def evaluate_sym_node(self, *arguments: Any, **options: Any) -> NoReturn:
        self._on_look()
