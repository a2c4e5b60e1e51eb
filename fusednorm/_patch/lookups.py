"""Watches which names a `forward` looks up, so that a patched call can check that none has changed.

A `forward` depends on more than its module: it may call a helper, which reads a global, which
someone replaces after `patch`. So while the probe runs it, `sys.settrace` reports each line just
before it executes, and this file reads the names in that line's bytecode.

A chain `a.b.c` that starts at a global is followed link by link. For any other attribute, the
bytecode does not say whose it is. It may belong to any *owner* that the code has got hold of (a
class, Python module, function or dict), so it is guarded on all of them.

Every value that is found is then followed in turn. The user's functions are watched in the same
way. Those of torch and other libraries are not, and are judged by their names instead. A value
whose changes no guard could notice makes the probe refuse the module.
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
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .guards import MISSING, Guard
from .trace import GROUP_OPERATIONS, OPERATIONS

# A value of one of these types is immutable, so a guard on the name that holds it is enough.
CONSTANTS = (type(None), numbers.Real, str, enum.Enum, UnionType, torch.dtype, torch.memory_format)
# Torch's own norms live in these modules, whose code is watched as if it were the user's.
TORCH_NORMS = {"torch.nn.modules.normalization", "torch.nn.modules.instancenorm"}
# A lock affects no result, and whatever it protects has guards of its own.
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LIBRARIES = {"torch", "fusednorm", "numpy", *sys.stdlib_module_names}
# A `forward` may use anything from these modules, and these builtins, as they have no hidden state.
_PURE_MODULES = {"math", "operator", "_operator", "numbers", "typing"}
_PURE_BUILTINS = {
    "abs", "all", "any", "bool", "dict", "enumerate", "float", "getattr", "hasattr", "int", "len",
    "isinstance", "list", "max", "min", "range", "str", "sum", "super", "tuple", "type", "zip",
}  # fmt: skip
# These show or set a mode. If `forward` uses one, the probe calls it under every mode.
_MODE_NAMES = {
    "is_grad_enabled", "no_grad", "autocast", "is_autocast_enabled", "get_autocast_dtype",
}  # fmt: skip
# A `forward` may use these of torch's names. Those that are spelt out here give the same answer in
# every call that a patched module fuses.
_TORCH_NAMES = OPERATIONS | GROUP_OPERATIONS | _MODE_NAMES | {
    "Size", "Tensor", "Parameter", "finfo", "is_tensor", "is_floating_point", "promote_types",
    "is_scripting", "is_tracing", "is_compiling", "is_dynamo_compiling", "SiLU", "Sigmoid",
}  # fmt: skip
# These opcodes have side effects, which a fused call would lose. Each has a verb for the report.
_SIDE_EFFECTS = {"STORE_GLOBAL": "assigns to", "STORE_ATTR": "assigns to", "IMPORT_NAME": "imports"}
_READ_ONLY_METHODS = {"get", "items", "keys", "values", "index", "count", "copy"}


class _NameUse(NamedTuple):
    """An instruction that has a name, or a string constant, which `getattr` could use as one."""

    opcode: str
    name: str
    attributes: list[str]  # After a global, these are the attributes taken of it, in order.


class Lookups:
    """Collects guards over any number of calls of `cls.forward`. `refuse` must raise."""

    def __init__(self, cls: type, refuse: Callable[[str], Any]) -> None:
        self.guards: dict[tuple, Guard] = {}  # The keys keep anything from being guarded twice.
        self.reads_modes = False  # This is set if `forward` may see the gradient or autocast mode.
        self._cls = cls
        self._refuse = refuse
        self._owners: dict[int, Any] = {id(cls): cls}
        # This has each attribute name of unknown owner, and whether to guard its absence too.
        self._attribute_names: dict[str, bool] = {}
        # This has each value and code object that was followed, by id, and keeps it alive.
        self._followed: dict[int, Any] = {}
        self._lines_read: set[tuple] = set()
        self._guard_attribute(cls, "forward")

    def on_frame(self, frame: FrameType, event: str, argument: Any) -> Any:
        """Serves as the trace function of `sys.settrace`."""
        if event == "call":
            # Only code that `forward` got hold of is watched. Import hooks, finalizers and the like
            # may run too, and are none of its doing.
            return self.on_frame if id(frame.f_code) in self._followed else None
        line = (frame.f_code, id(frame.f_globals), frame.f_lineno)
        if event == "line" and line not in self._lines_read:
            self._lines_read.add(line)
            for use in _names_by_line(frame.f_code)[frame.f_lineno]:
                self._on_name(frame, use)
        return self.on_frame

    def _on_name(self, frame: FrameType, use: _NameUse) -> None:
        if use.opcode in _SIDE_EFFECTS:
            self._refuse(f"its forward {_SIDE_EFFECTS[use.opcode]} `{use.name}`")
        elif use.opcode != "LOAD_GLOBAL":
            # `hasattr(owner, "name")` and `getattr` with a default also depend on a name's absence.
            tests_presence = not {"getattr", "hasattr"}.isdisjoint(frame.f_code.co_names)
            self.note_attribute(use.name, tests_presence and use.opcode == "LOAD_CONST")
        elif use.name in frame.f_globals:
            self._on_global(frame.f_globals, use.name, list(use.attributes))
        elif use.name not in _PURE_BUILTINS and not _is_exception(frame.f_builtins.get(use.name)):
            self._refuse(f"its forward uses `{use.name}`, which is no part of a supported norm")

    def _on_global(self, namespace: dict[str, Any], name: str, attributes: list[str]) -> None:
        value = self._guard_entry(namespace, namespace, name)
        while attributes and isinstance(value, ModuleType | type):
            name = attributes.pop(0)
            value = self._guard_attribute(value, name)
        if isinstance(value, list | dict | set) and not _READ_ONLY_METHODS.issuperset(attributes):
            self._refuse(f"its forward changes `{name}`")
        self.follow(value, name)
        for attribute in attributes:
            self.note_attribute(attribute)

    def note_attribute(self, name: str, may_be_absent: bool = False) -> None:
        """Guards an attribute whose owner is not known on every owner, now and to come."""
        is_new = name not in self._attribute_names
        if is_new or (may_be_absent and not self._attribute_names[name]):
            self._attribute_names[name] = may_be_absent
            for owner in list(self._owners.values()):
                self._guard_on_owner(owner, name)

    def _add_owner(self, owner: Any) -> None:
        self._owners[id(owner)] = owner
        for name in list(self._attribute_names):
            self._guard_on_owner(owner, name)

    def _guard_on_owner(self, owner: Any, name: str) -> None:
        if isinstance(owner, dict):  # All of its contents are guarded already.
            self.follow(dict.get(owner, name), name)
            return
        # `super()` may start its search anywhere among a class's bases. So the name is guarded in
        # each base up to the last that has it, or in all of them if its absence matters.
        bases = [b for b in getattr(owner, "__mro__", [owner]) if not _is_library(_module_of(b))]
        may_be_absent = self._attribute_names[name] and not isinstance(owner, FunctionType)
        while bases and name not in vars(bases[-1]) and not may_be_absent:
            bases.pop()
        for base in bases:
            self.follow(self._guard_entry(base, vars(base), name), name)
        if bases and owner is self._cls and name != "forward":
            # A patched module's class derives from this one, and could be given the name too.
            value, found = getattr(owner, name, MISSING), "getattr(type(module), {}, MISSING)"
            if isinstance(value, MethodType):  # Every lookup of a classmethod makes a new object.
                value, found = value.__func__, f"getattr({found}, '__func__', None)"
            self.guards["member", name] = Guard(found + " is {}", (name, value))

    def follow(self, value: Any, name: str) -> None:
        """Guards all that `forward` could reach through a value that it found under `name`."""
        if isinstance(value, str):  # It could be passed to `getattr`, or be a key.
            self.note_attribute(value)
        if value is MISSING or isinstance(value, CONSTANTS) or id(value) in self._followed:
            return
        self._followed[id(value)] = value
        for part in self._guard_value(value, name):
            self.follow(part, name)

    def _guard_value(self, value: Any, name: str) -> list[Any]:
        """Guards or refuses one value, and returns the values inside it that must be followed."""
        module_name = _module_of(value)
        if isinstance(value, tuple | frozenset):
            return list(value)
        if isinstance(value, list | set | dict):
            contents = _contents(value)
            self.guards["contents", id(value)] = Guard("{}({}, {})", (_holds, value, contents))
            if isinstance(value, dict) and not _is_library(module_name):
                # A dict of its own class is a registry, such as transformers' ACT2FN. Most of its
                # entries would be refused, so only those that the code names are followed.
                self._add_owner(value)
                return [type(value)]
            return contents
        if isinstance(value, MethodType | classmethod | staticmethod):
            return [value.__func__, getattr(value, "__self__", None)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, Tensor):
            self._refuse("its forward uses a tensor that is neither an input nor a parameter")
        if isinstance(value, _LOCKS) or module_name in _PURE_MODULES or _is_exception(value):
            return []
        if _is_library(module_name):
            self._check_library_value(value, name, module_name)
            return []
        if isinstance(value, FunctionType):
            return self._guard_function(value)
        if not isinstance(value, ModuleType | type):
            self._refuse(f"its forward depends on `{name}`, which is not a plain setting")
        self._add_owner(value)
        return self._guard_implicit_methods(value)

    def _check_library_value(self, value: Any, name: str, module_name: str) -> None:
        own_name = getattr(value, "__name__", name).rpartition(".")[2]
        if own_name in _MODE_NAMES:
            self.reads_modes = True
        if own_name == "apply":  # This is how an autograd Function is called.
            self._refuse("its forward has a backward of its own")
        if not (module_name.startswith("torch") and own_name in _TORCH_NAMES):
            self._refuse(f"its forward uses `{name}`, which is no part of a supported norm")

    def _guard_implicit_methods(self, cls: Any) -> list[Any]:
        """Guards and returns the methods that run without being named: `forward` and dunders."""
        methods = []
        for base in set(getattr(cls, "__mro__", ())) - set(self._cls.__mro__):
            if _is_library(base.__module__):
                continue
            for name, member in list(vars(base).items()):
                is_implicit = name == "forward" or name.startswith("__")
                if is_implicit and isinstance(member, FunctionType):
                    methods.append(self._guard_attribute(base, name))
        return methods

    def _guard_function(self, function: Any) -> list[Any]:
        """Starts to watch a function's code, and returns its defaults and its closure's values."""
        if _is_library(function.__globals__.get("__name__", "")):
            # This is a library decorator's wrapper of the user's function. It may set a mode, as
            # `torch.no_grad()` does.
            self.reads_modes = True
            return [getattr(function, "__wrapped__", None)]
        self._add_owner(function)
        codes = [self._guard_attribute(function, "__code__")]
        while codes:
            code = codes.pop()
            self._followed[id(code)] = code
            # Lambdas, comprehensions and inner functions have their code among the constants.
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        values = []
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                values.append(self._guard_attribute(function, name))
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__":  # `super()` uses this cell.
                values.append(self._guard_attribute(cell, "cell_contents"))
        return values

    def _guard_attribute(self, owner: Any, name: str) -> Any:
        """Guards that `owner.<name>` stays the same object, and returns that object."""
        value = getattr(owner, name, MISSING)
        if isinstance(value, MethodType):
            # Every lookup binds a method afresh, so it is guarded by name on its class instead.
            self.follow(value.__self__, name)
            self.note_attribute(name)
            return value
        guard = Guard("getattr({}, {}, MISSING) is {}", (owner, name, value))
        return self._add_identity_guard(("attribute", id(owner), name), guard)

    def _guard_entry(self, owner: Any, namespace: Any, name: str) -> Any:
        """Guards that an entry of the owner's namespace stays the same object, and returns that."""
        guard = Guard("{}({}, MISSING) is {}", (namespace.get, name, namespace.get(name, MISSING)))
        return self._add_identity_guard(("entry", id(owner), name), guard)

    def _add_identity_guard(self, key: tuple, guard: Guard) -> Any:
        """Adds a guard of the form `... is value`, and returns the value.

        An earlier guard under the same key wins, so that a `forward` which changes the value is
        caught by it.
        """
        return self.guards.setdefault(key, guard).objects[-1]


@lru_cache(maxsize=64)
def _names_by_line(code: CodeType) -> dict[int, list[_NameUse]]:
    lines: dict[int, list[_NameUse]] = defaultdict(list)
    line_at = {offset: n for start, end, n in code.co_lines() for offset in range(start, end, 2)}
    line = code.co_firstlineno
    open_chain: _NameUse | None = None  # This is the global that the last instructions loaded.
    for instruction in dis.get_instructions(code):
        opcode, name = instruction.opname, instruction.argval
        line = line_at[instruction.offset] or line
        if opcode == "EXTENDED_ARG":
            continue
        # At a jump target, as in `(a if c else b).d`, the attribute may be another value's.
        if opcode in ("LOAD_ATTR", "LOAD_METHOD") and open_chain and not instruction.is_jump_target:
            open_chain.attributes.append(name)
            continue
        if instruction.opcode in dis.hasname or (opcode == "LOAD_CONST" and type(name) is str):
            lines[line].append(_NameUse(opcode, name, attributes=[]))
        open_chain = lines[line][-1] if opcode == "LOAD_GLOBAL" else None
    return lines


def _module_of(value: Any) -> str:
    """Returns the name of the Python module that defines this value, or else its type."""
    if isinstance(value, ModuleType):
        return value.__name__
    owner = getattr(value, "__objclass__", value)  # A method written in C knows only its class.
    return getattr(owner, "__module__", None) or type(value).__module__


def _is_library(module_name: str) -> bool:
    """Whether this module's functions are judged by their names, instead of being watched."""
    return module_name.partition(".")[0] in _LIBRARIES and module_name not in TORCH_NORMS


def _is_exception(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _holds(container: Any, contents: list[Any]) -> bool:
    """Whether the container still holds these very objects."""
    now = _contents(container)
    return len(now) == len(contents) and all(map(operator.is_, now, contents))
