"""Opens a scope around the calls of a model's modules, without changing their classes or hooks.

An `Entry` goes where `module.compile()` puts its result, which `nn.Module.__call__` then calls. A
fused block has `fuse`'s own entry there, which asks `is_wanted_by`. Copies and pickles drop that
attribute, so the entry is also kept under a name of ours, and puts itself back when it is restored.
"""

import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from .._torch.private import innermost_hooks
from .._torch.tools import CALL_SLOT, fill_call_slot, unhide_call_slot
from .scope import load_hooks, recompute

_MARK = "_fusednorm_recompute"


class Entry:
    """The callable that `nn.Module.__call__` runs for a module that recomputes."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a deleted model's memory.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._module()._call_impl(*args, **kwargs)  # type: ignore[union-attr]
        # DataParallel's replicas share the original's attributes, so only the caller knows which
        # module is being called.
        module = sys._getframe(1).f_locals["self"]
        if not _may_open():
            return module._call_impl(*args, **kwargs)
        with recompute():
            return module._call_impl(*args, **kwargs)

    def __bool__(self) -> bool:
        """Other libraries ask this to learn whether the module is compiled."""
        return False

    def __reduce__(self) -> Any:
        module = self._module()
        # If it is gone, only a shallow copy of it is left.
        return (type(None), ()) if module is None else (_attach, (module,))


def is_wanted_by(module: nn.Module) -> bool:
    """Whether this call of a fused block is to open a scope."""
    return _MARK in vars(module) and _may_open()


def _may_open() -> bool:
    """Most calls lie inside a scope already, and this spares them the cost of the context."""
    return innermost_hooks(True) is None and torch.is_grad_enabled()


def _attach(module: nn.Module) -> Entry:
    """Pickles store this function's path and its argument, a module that has no state yet."""
    attributes = vars(module)
    entry = attributes[_MARK] = Entry(module)
    if attributes.get(CALL_SLOT) is None:
        fill_call_slot(module, entry)
    if hooks := load_hooks():
        hooks.never_compile(Entry.__call__)
        hooks.never_compile(_may_open)
    return entry


def switch_on(modules: Iterable[nn.Module]) -> None:
    """Gives an entry to each of the modules that can have one."""
    for module in modules:
        cls = type(module)
        pickles = (cls.__reduce_ex__, cls.__reduce__) == (object.__reduce_ex__, object.__reduce__)
        is_scripted = isinstance(module, torch.jit.ScriptModule)
        if pickles and not is_scripted and cls.forward is not nn.Module.forward:
            switch_off(module)
            _attach(module)


def switch_off(module: nn.Module) -> None:
    attributes = vars(module)
    attributes.pop(_MARK, None)
    if isinstance(attributes.get(CALL_SLOT), Entry):
        del attributes[CALL_SLOT]
        unhide_call_slot(module)
