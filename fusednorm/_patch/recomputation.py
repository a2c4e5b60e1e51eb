"""A norm that ran its original `forward` in a checkpoint does so again in the recomputation.

A patched norm steps aside for a `TorchFunctionMode`, which a checkpoint does not carry over.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._op.deferral import OwnMode
from .._torch import checkpoints, private


class _Repeat(OwnMode):
    """It changes no operation. It only tells the recomputation which modules stepped aside."""

    def __init__(self) -> None:
        self.modules: set[int] = set()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}))

    def around(self, recompute: Callable) -> Callable:
        def recompute_alike(*args: Any) -> None:
            with self:
                recompute(*args)

        return recompute_alike


def note_original_call(module: nn.Module) -> None:
    checkpoint = checkpoints.checkpoint_of(checkpoints.current_pack_hook())
    if checkpoint is None:
        return
    if not hasattr(checkpoint, "fusednorm_repeat"):
        checkpoint.fusednorm_repeat = _Repeat()
        checkpoints.wrap_recomputation(checkpoint, checkpoint.fusednorm_repeat.around)
    checkpoint.fusednorm_repeat.modules.add(id(module))


def repeats_original_call(module: nn.Module) -> bool:
    modes = private.function_modes()
    return any(type(mode) is _Repeat and id(module) in mode.modules for mode in modes)
