"""Makes a norm that ran its original `forward` in a checkpoint do so again in the recomputation.

A patched norm runs its original `forward` under someone else's `TorchFunctionMode`. An activation
checkpoint does not restore that mode when it recomputes, so the norm would then use the kernels,
and save other tensors than the checkpoint expects. To prevent that, the forward pass notes which
modules ran their original, and the recomputation runs under a mode of ours that lists them.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from .._op.deferral import OwnMode
from .._torch import checkpoints, private


class _OriginalCalls(OwnMode):
    """This mode changes no operation. It only carries the list of modules to the recomputation."""

    def __init__(self) -> None:
        self.module_ids: set[int] = set()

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
    """Records that the module runs its original `forward`, if this is a checkpoint's first pass."""
    checkpoint = checkpoints.checkpoint_of(checkpoints.current_pack_hook())
    if checkpoint is None:
        return
    if not hasattr(checkpoint, "fusednorm_original_calls"):
        checkpoint.fusednorm_original_calls = _OriginalCalls()
        checkpoints.wrap_recomputation(checkpoint, checkpoint.fusednorm_original_calls.around)
    checkpoint.fusednorm_original_calls.module_ids.add(id(module))


def repeats_original_call(module: nn.Module) -> bool:
    """Whether this is a recomputation whose first pass ran the module's original `forward`."""
    modes = private.function_modes()
    return any(type(mode) is _OriginalCalls and id(module) in mode.module_ids for mode in modes)
