"""Notices, on a path's first call, the code that the tape cannot see into.

A C++ extension can overwrite a tensor without calling a torch function, and a switch of stream or
of cuDNN's flags changes what a later launch means. No step may be put off across such code. It is
found by Python's profiling hook, which is too slow for every call, so the places are remembered.
"""

import sys
from types import FrameType
from typing import Any

import torch

from ..._op.deferral import current_tape
from ..._torch.internals import never_compile
from .lazy import expose, map_lazies

_COMPILED = "compile_wrapper"  # The function that torch.compile returns.
_HARMLESS = {*sys.stdlib_module_names}
_HARMLESS_SETTERS = ("_set_grad_enabled", "_set_fwd_grad_enabled", "_set_multithreading_enabled")
# Parts of the names of torch's own functions that order work, communicate, start a transform, or
# change memory behind a tensor's back.
_ORDERING = (
    *("Stream", "Event", "CUDAGraph", "synchronize", "_distributed", "increment_nesting"),
    *("Storage", "swap_tensor"),
)


class Watch:
    is_fusednorm_watch = True

    def __init__(self, tape: Any) -> None:
        self._tape = tape

    def __call__(self, frame: FrameType, event: str, callee: Any) -> None:
        tape = self._tape
        if event == "c_call":
            if current_tape() is tape and _is_opaque(callee):
                tape.set_barrier()
        elif event == "call" and frame.f_code.co_name == _COMPILED and current_tape() is tape:
            # Compiled code is opaque too, and its guards must not find a lazy among the arguments.
            tape.set_barrier()
            map_lazies(expose, [frame.f_locals.get(name) for name in ("args", "kwargs")])


never_compile(Watch.__call__, nor_its_callees=True)


def _is_opaque(function: Any) -> bool:
    name, home = function.__name__, function.__module__
    owner = function.__self__
    if home is None:  # A method belongs to the class that defines it.
        classes = (*getattr(type(owner), "__mro__", ()),)
        classes = (*owner.__mro__, *classes) if issubclass(type(owner), type) else classes
        cls = next((each for each in classes if name in vars(each)), object)
        home, name = cls.__module__, f"{cls.__name__}.{name}"
    package = home.partition(".")[0]
    if package != torch.__name__:
        return package not in _HARMLESS and not package.startswith("fusednorm")
    is_setter = name.startswith("_set_") and name not in _HARMLESS_SETTERS
    is_query = "get" in name or "is" in name.split("_")
    return is_setter or (not is_query and any(word in f"{home}.{name}" for word in _ORDERING))
