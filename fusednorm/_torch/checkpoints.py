"""How to find the activation checkpoint that the caller runs under, and to wrap its recomputation.

A non-reentrant checkpoint matches the tensors that its recomputation saves with forward's by their
positions. Code that chooses between routes must therefore choose alike in both passes.
"""

from collections.abc import Callable
from types import FrameType
from typing import Any

from .private import saved_tensor_hooks

_FORWARD_HOOK = "_checkpoint_hook.__init__.<locals>.pack_hook"
_RECOMPUTATION_HOOK = "_recomputation_hook.__init__.<locals>.pack_hook"


def current_pack_hook() -> Any:
    hooks = saved_tensor_hooks(False)
    return hooks and hooks[0]


def checkpoint_of(pack_hook: Any) -> Any:
    """Torch's record of the non-reentrant checkpoint whose forward pass has this hook, or None."""
    if getattr(pack_hook, "__qualname__", None) != _FORWARD_HOOK:
        return None
    return pack_hook.__closure__[pack_hook.__code__.co_freevars.index("frame")].cell_contents


def is_recomputation(pack_hook: Any) -> bool:
    return getattr(pack_hook, "__qualname__", None) == _RECOMPUTATION_HOOK


def count_saved(checkpoint: Any) -> int:
    """How many tensors the checkpoint's forward pass has saved so far."""
    return len(checkpoint.weak_holders)


def wrap_recomputation(checkpoint: Any, wrapper: Callable[[Callable], Callable]) -> None:
    """This changes the one checkpoint's record, and none of torch's functions."""
    checkpoint.recompute_fn = wrapper(checkpoint.recompute_fn)


def reentrant_checkpoint_of(frame: FrameType) -> Any:
    """The autograd context, if this frame is a reentrant checkpoint's forward pass."""
    is_forward = frame.f_code.co_name == "forward" and "run_function" in frame.f_code.co_varnames
    return frame.f_locals.get("ctx") if is_forward else None


def check_release() -> None:
    """Raises unless this release of torch writes its checkpoints as this file expects."""
    from torch.utils import checkpoint

    for hooks in (checkpoint._checkpoint_hook, checkpoint._recomputation_hook):
        if "pack_hook" not in (getattr(c, "co_name", c) for c in hooks.__init__.__code__.co_consts):
            raise RuntimeError(f"torch's {hooks.__name__} defines no pack_hook")
    if {"weak_holders", "recompute_fn"} - {*checkpoint._CheckpointFrame.__init__.__code__.co_names}:
        raise RuntimeError("torch's checkpoints keep another record")
