"""How a norm that is called inside a fused block finds the tape, which may put the call off."""

from typing import Any

from torch.overrides import TorchFunctionMode

from .._torch.private import count_function_modes, function_mode_at, is_function_mode_enabled


class OwnMode(TorchFunctionMode):
    """A mode of ours. Unlike other people's, it is no reason to keep a call off the kernels."""

    is_tape = False


def current_tape() -> Any:
    """The tape of `_fuse/capture/`, if it is the next to see an operation."""
    if (count := count_function_modes()) and is_function_mode_enabled():
        mode = function_mode_at(count - 1)
        if isinstance(mode, OwnMode) and mode.is_tape:
            return mode
    return None
