"""Opens and closes a scope, inside which our saved-tensor hooks are active."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._op import observer
from .._torch import private


@functools.cache
def load_hooks() -> Any:
    """Returns the module hooks.py, or warns and returns None if this torch cannot run it."""
    try:
        if private.missing:
            raise ImportError(f"torch has no {private.missing[0]}")
        from . import hooks
    except (ImportError, AttributeError) as error:
        message = f"fusednorm: nothing is recomputed on torch {torch.__version__} ({error})"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        return None
    # Between two compiled graphs, Dynamo would otherwise make a graph of either method alone.
    hooks.never_compile(recompute.__enter__)
    hooks.never_compile(recompute.__exit__)
    return hooks


class recompute:
    """A context for a forward pass, in which fusednorm's outputs take no memory until backward.

    A layer that saves such an output, or a view or a cast of it, keeps nothing. Backward runs the
    forward kernel once more, on the input that the norm keeps anyway, so the gradients have the
    same bits. Backward itself may run inside or outside the context.

        with fusednorm.recompute():
            loss = model(batch)
        loss.backward()

    It does nothing under a compiler, or under other saved-tensor hooks such as a checkpoint's.
    `patch` and `fuse` open it around every call of a model if they are given `recompute=True`.
    """

    def __init__(self) -> None:
        self._entered: list[Any] = []  # The hooks that each entry has pushed, or None.

    def __enter__(self) -> None:
        hooks = None if is_compiling() else load_hooks()
        self._entered.append(hooks and hooks.push())

    def __exit__(self, *exception: object) -> None:
        if pushed := self._entered.pop():
            pushed.__exit__()


def sharing(pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> tuple[Any, Any]:
    """Returns hooks that work like the given ones, and let an open scope carry on beneath them.

    `unpack` must give back the values and strides that were packed, any number of times.
    """
    return (pack, unpack) if observer.current() is None else load_hooks().around(pack, unpack)
