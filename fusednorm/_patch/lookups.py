"""Watches which names a `forward` looks up, so that a patched call can check that none has changed.

Each line is read just before it runs. `a.b.c` from a global is followed link by link. Any other
attribute name may belong to any class or Python module that the code got hold of, so it is guarded
on all of them. A value whose changes could not be noticed refuses the module.
"""

import dis
import enum
import numbers
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, UnionType
from typing import Any

import torch
from torch import Tensor

from .guards import MISSING, Guard
from .trace import GROUP_OPERATIONS, OPERATIONS

CONSTANTS = (type(None), numbers.Real, str, enum.Enum, UnionType, torch.dtype, torch.memory_format)
TORCH_NORMS = {"torch.nn.modules.normalization", "torch.nn.modules.instancenorm"}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))  # What they protect is guarded.
_LIBRARIES = {"torch", "fusednorm", "numpy", *sys.stdlib_module_names}
_PURE_MODULES = {"math", "operator", "_operator", "numbers", "typing"}
_PURE_BUILTINS = {
    "abs", "all", "any", "bool", "dict", "enumerate", "float", "getattr", "hasattr", "int", "len",
    "isinstance", "list", "max", "min", "range", "str", "sum", "super", "tuple", "type", "zip",
}  # fmt: skip
# The probe tries each state that these show or set.
_AMBIENT = {"is_grad_enabled", "no_grad", "autocast", "is_autocast_enabled", "get_autocast_dtype"}
# The rest give the same answer in every fused call.
_TORCH_NAMES = OPERATIONS | GROUP_OPERATIONS | _AMBIENT | {
    "Size", "Tensor", "Parameter", "finfo", "is_tensor", "is_floating_point", "promote_types",
    "is_scripting", "is_tracing", "is_compiling", "is_dynamo_compiling", "SiLU", "Sigmoid",
}  # fmt: skip
_EFFECTS = {"STORE_GLOBAL": "assigns to", "STORE_ATTR": "assigns to", "IMPORT_NAME": "imports"}
_CONTAINER_READS = {"get", "items", "keys", "values", "index", "count", "copy"}


class Lookups:
    def __init__(self, cls: type, refuse: Callable[[str], Any]) -> None:
        self.guards: dict[tuple, Guard] = {}
        self.sees_ambient = False
        self._cls, self._refuse = cls, refuse
        self._holders: dict[int, Any] = {id(cls): cls}
        self._names: dict[str, bool] = {}  # Whether its absence counts too.
        self._seen: dict[Any, Any] = {}
        self._bind(cls, "forward")

    def on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        """For `sys.settrace`."""
        if event == "call":
            # Import hooks, finalizers and the like may run too, and are none of `forward`'s doing.
            return self.on_frame if id(frame.f_code) in self._seen else None
        line = (frame.f_code, id(frame.f_globals), frame.f_lineno)
        if event == "line" and line not in self._seen:
            self._seen[line] = None
            for opcode, name, *attributes in _reads(frame.f_code)[frame.f_lineno]:
                self._on_read(frame, opcode, name, attributes)
        return self.on_frame

    def _on_read(self, frame: FrameType, opcode: str, name: str, attributes: list[str]) -> None:
        if opcode in _EFFECTS:
            self._refuse(f"its forward {_EFFECTS[opcode]} `{name}`")
        if opcode != "LOAD_GLOBAL":
            asks = {"getattr", "hasattr"}.intersection(frame.f_code.co_names)
            return self.note(name, may_be_absent=bool(asks) and opcode == "LOAD_CONST")
        if name not in frame.f_globals:
            value = frame.f_builtins.get(name)
            if name not in _PURE_BUILTINS and not _is_exception(value):
                self._refuse(f"its forward uses `{name}`, which is no part of a supported norm")
            return None
        value = self._entry(frame.f_globals, frame.f_globals, name)
        while attributes and isinstance(value, ModuleType | type):
            name = attributes.pop(0)
            value = self._bind(value, name)
        if isinstance(value, list | dict | set) and not _CONTAINER_READS.issuperset(attributes):
            self._refuse(f"its forward changes `{name}`")
        self.reach(value, name)
        for attribute in attributes:
            self.note(attribute)

    def note(self, name: str, may_be_absent: bool = False) -> None:
        """An attribute's name, whose owner is not known."""
        if name not in self._names or may_be_absent > self._names[name]:
            self._names[name] = may_be_absent
            for holder in list(self._holders.values()):
                self._guard_attribute(holder, name)

    def _hold(self, holder: Any) -> None:
        self._holders[id(holder)] = holder
        for name in list(self._names):
            self._guard_attribute(holder, name)

    def _guard_attribute(self, holder: Any, name: str) -> None:
        if isinstance(holder, dict):
            return self.reach(dict.get(holder, name), name)
        # `super()` may start anywhere among the bases, so each is guarded up to the last owner.
        spaces = [s for s in getattr(holder, "__mro__", [holder]) if not _is_library(_home(s))]
        may_be_absent = self._names[name] and not isinstance(holder, FunctionType)
        while spaces and name not in vars(spaces[-1]) and not may_be_absent:
            spaces.pop()
        for space in spaces:
            self.reach(self._entry(space, vars(space), name), name)
        if spaces and holder is self._cls and name != "forward":
            # The instance's own class derives from this one, and may be given the name too.
            value, found = getattr(holder, name, MISSING), "getattr(type(module), {}, MISSING)"
            if isinstance(value, MethodType):
                value, found = value.__func__, f"getattr({found}, '__func__', None)"
            self.guards["member", name] = f"{found} is {{}}", name, value

    def reach(self, value: Any, name: str) -> None:
        """`forward` has got hold of `value`."""
        if isinstance(value, str):
            self.note(value)
        if value is MISSING or isinstance(value, CONSTANTS) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        home, parts = _home(value), []
        if isinstance(value, tuple | frozenset):
            parts = list(value)
        elif isinstance(value, list | set | dict):
            parts = _contents(value)
            self.guards["contents", id(value)] = "{}({}, {})", _holds_same, value, parts
            if isinstance(value, dict) and not _is_library(home):
                self._hold(value)  # A registry, such as ACT2FN: only the named entries count.
                parts = [type(value)]
        elif isinstance(value, MethodType | classmethod | staticmethod):
            parts = [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, property):
            parts = [value.fget]
        elif isinstance(value, Tensor):
            self._refuse("its forward uses a tensor that is neither an input nor a parameter")
        elif isinstance(value, _LOCKS) or home in _PURE_MODULES or _is_exception(value):
            pass
        elif _is_library(home):
            own_name = getattr(value, "__name__", name).rpartition(".")[2]
            self.sees_ambient |= own_name in _AMBIENT
            if own_name == "apply":
                self._refuse("its forward has a backward of its own")
            if not (home.startswith("torch") and own_name in _TORCH_NAMES):
                self._refuse(f"its forward uses `{name}`, which is no part of a supported norm")
        elif isinstance(value, FunctionType):
            parts = self._guard_function(value)
        elif isinstance(value, ModuleType | type):
            self._hold(value)
            # These run without being named.
            for space in set(getattr(value, "__mro__", ())) - set(self._cls.__mro__):
                if not _is_library(space.__module__):
                    own = [n for n in vars(space) if n == "forward" or n.startswith("__")]
                    methods = [n for n in own if isinstance(vars(space)[n], FunctionType)]
                    parts += [self._bind(space, method) for method in methods]
        else:
            self._refuse(f"its forward depends on `{name}`, which is not a plain setting")
        for part in parts:
            self.reach(part, name)

    def _guard_function(self, function: Any) -> list[Any]:
        if _is_library(function.__globals__.get("__name__", "")):  # A decorator's wrapper.
            self.sees_ambient = True
            return [getattr(function, "__wrapped__", None)]
        self._hold(function)
        codes = [self._bind(function, "__code__")]
        for code in codes:
            self._seen[id(code)] = code
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        return [
            *(self._bind(function, name) for name in defaults),
            *(self._bind(cell, "cell_contents") for name, cell in cells if name != "__class__"),
        ]

    def _bind(self, holder: Any, name: str) -> Any:
        value = getattr(holder, name, MISSING)
        if isinstance(value, MethodType):  # Bound afresh by every lookup.
            self.reach(value.__self__, name)
            self.note(name)
            return value
        guard = "getattr({}, {}, MISSING) is {}", holder, name, value
        return self.guards.setdefault(("attribute", id(holder), name), guard)[-1]

    def _entry(self, owner: Any, namespace: Any, name: str) -> Any:
        guard = "{}({}, MISSING) is {}", namespace.get, name, namespace.get(name, MISSING)
        return self.guards.setdefault(("entry", id(owner), name), guard)[-1]


@lru_cache(maxsize=64)
def _reads(code: CodeType) -> dict[int, list[list[str]]]:
    """For each line: [opcode, name], and after a global the attributes that are taken of it."""
    lines: dict[int, list[list[str]]] = defaultdict(list)
    line, chain = code.co_firstlineno, None
    line_at = {offset: n for start, end, n in code.co_lines() for offset in range(start, end, 2)}
    for instruction in dis.get_instructions(code):
        opcode, name = instruction.opname, instruction.argval
        line = line_at[instruction.offset] or line
        if opcode in ("LOAD_ATTR", "LOAD_METHOD") and chain and not instruction.is_jump_target:
            chain.append(name)
        elif opcode != "EXTENDED_ARG":
            if instruction.opcode in dis.hasname or (opcode == "LOAD_CONST" and type(name) is str):
                lines[line].append([opcode, name])
            chain = lines[line][-1] if opcode == "LOAD_GLOBAL" else None
    return lines


def _home(value: Any) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    owner = getattr(value, "__objclass__", value)
    return getattr(owner, "__module__", None) or type(value).__module__


def _is_library(home: str) -> bool:
    """Whether this module's code is judged by its name, and not read."""
    return home.partition(".")[0] in _LIBRARIES and home not in TORCH_NORMS


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _holds_same(container: Any, before: list[Any]) -> bool:
    now = _contents(container)
    return len(now) == len(before) and all(map(operator.is_, now, before))
