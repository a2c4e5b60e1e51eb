"""Runs a block from a graph that Dynamo has captured whole, or says that it did not."""

import itertools
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._op.subclasses import has_overriding_mode
from .._patch import marks, switch
from .._patch.guards import Guard, all_hold
from .._torch import dynamo, private
from ..modules import _must_be_called
from .report import summary
from .rewrite import rewrite

MISSED = object()  # Nothing has run, and the caller is to run the block as it is.
_PLAIN = (Tensor, type(None), int, float, str, tuple, list, dict, torch.dtype, torch.device)
_numbers = itertools.count()
torch.compiler.allow_in_graph(marks.mark)


class Kind:
    """Blocks of one class and shape, which share their graphs."""

    def __init__(self, original: Any, name: str, fusion: Any) -> None:
        self.original, self.name, self.fusion = original, name, fusion
        self._shared = _Frame(self)
        self._own: Any = weakref.WeakKeyDictionary()

    def run(self, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        frame, values = self._shared, (*args, *kwargs.values())
        if not all(isinstance(value, _PLAIN) for value in values):
            # Each block has its own place in an object such as a cache, and so its own graph.
            # For one token, that costs far more than it saves.
            x = next((value for value in values if isinstance(value, Tensor)), None)
            if x is None or x.is_nested or x.shape[-2:-1] == (1,):
                return MISSED
            frame = self._own.get(block) or self._own.setdefault(block, _Frame(self))
        if _is_watched():
            return MISSED
        if obstacle := _obstacle(block):
            return self.miss(obstacle)
        if not frame.are_methods_the_same(None):
            self._shared, self._own = _Frame(self), weakref.WeakKeyDictionary()
            return self.run(block, args, kwargs)
        out = frame.cached(block, args, kwargs)
        return frame.capture(block, args, kwargs) if out is MISSED and frame.may_capture else out

    def miss(self, reason: str) -> Any:
        self.fusion.report.missed[self.name] = f"the block runs as patched: {reason}"
        return MISSED


class _Frame:
    """A code object, to which Dynamo attaches graphs and its memory of which sizes vary."""

    def __init__(self, kind: Kind) -> None:
        self._forward: Any = None  # Dynamo cannot call a method of a class allowed in graphs.

        def frame(block: nn.Module, args: tuple, kwargs: dict) -> Any:
            return self._forward(block, *args, **kwargs) if is_dynamo_compiling() else MISSED

        frame.__code__ = frame.__code__.replace(co_name=f"fused_{next(_numbers)}")
        self._kind, self._frame, self._state = kind, frame, threading.local()
        self.cached, self.may_capture = dynamo.without_compiling(frame), True
        self._methods: set[Guard] = set()
        self.are_methods_the_same = all_hold(self._methods)
        # With no graph breaks, whatever goes wrong does so before any of the block has run.
        self._compiled = torch.compile(frame, backend=self._backend, fullgraph=True)

    def capture(self, block: nn.Module, args: tuple, kwargs: dict) -> Any:
        if not dynamo.may_compile(self._frame):
            return self._kind.miss("Dynamo's recompile limit was reached")
        self._forward = self._kind.original.forward
        self._state.has_run, marks.state.block = False, block
        try:
            with dynamo.guarding_everything():
                return self._compiled(block, args, kwargs)
        except Exception as error:
            if self._state.has_run:
                raise
            self._kind.miss(summary(getattr(error, "inner_exception", error)))
        finally:
            marks.state.block = None
        out = self._kind.original.forward(block, *args, **kwargs)
        self.may_capture = False  # Not if the call itself was at fault, and has just raised.
        return out

    def _backend(self, module: torch.fx.GraphModule, inputs: list) -> Any:
        kind, fusion = self._kind, self._kind.fusion
        tensors = [t for t in inputs if isinstance(t, Tensor)]
        if any(type(t) not in (Tensor, nn.Parameter) or t.is_meta for t in tensors):
            raise TypeError("it has a meta tensor or a tensor subclass")
        norms = [(switch.findings_of(norm), norm) for norm in marks.state.block.modules()]
        stale = {marks.key_of(found) for found, norm in norms if found and not found.hold_for(norm)}
        known = {marks.key_of(f): f for f, _ in norms if f and marks.key_of(f) not in stale}
        self._methods |= {guard for m in marks.state.block.modules() for guard in _method_guards(m)}
        self.are_methods_the_same = all_hold(self._methods)
        # A new thread has none of the caller's modes, autocast or saved-tensor hooks.
        with ThreadPoolExecutor(1) as thread:
            has_layouts = thread.submit(rewrite, module, known, kind.name, fusion).result()
        run = dynamo.inductor(module, inputs, has_layouts) if fusion.inductor else module.forward

        def started(*tensors: Any) -> Any:
            self._state.has_run, marks.state.block = True, None
            return run(*tensors)

        return started


def _method_guards(module: nn.Module) -> Iterator[Guard]:
    """Dynamo does not notice when a class is given another method."""
    for cls in switch.own_class(type(module)).__mro__:
        for name in vars(cls) if cls is not nn.Module else ():
            for owner in (cls, type(module)):
                method = getattr(owner, name, None)
                if isinstance(method, FunctionType) and not name.endswith("__"):
                    yield "getattr({}, {}, None) is {}", owner, name, method


def _is_watched() -> bool:
    """Whether something expects to see the block's own calls."""
    return (
        is_compiling()
        or private.is_fx_tracing()
        or private.is_jit_tracing()
        or private.are_transforms_active()
        or private.has_tangents()
        or private.dispatch_modes()
        or (private.is_function_mode_enabled() and has_overriding_mode())
    )


def _obstacle(block: nn.Module) -> str | None:
    """Dynamo would not notice these come and go."""
    if dynamo.has_global_hooks():
        return "there is a global module hook"
    modules = list(block._modules.values())
    for module in modules:
        if module is None:
            continue
        if dynamo.has_hooks(module, _must_be_called):
            return f"a {type(module).__name__} inside it has a hook"
        if "forward" in module.__dict__:
            return f"a {type(module).__name__} inside it has a forward of its own"
        modules += module._modules.values()
    return None
