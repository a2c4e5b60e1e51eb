"""What a probe knows of a module, and the stand-in it calls so that the module is never touched."""

import copy
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

from .._torch import tools
from .._torch.modes import Modes, under
from .guards import MISSING, Guard, all_hold, attribute_guard
from .lookups import CONSTANTS, Lookups
from .trace import Refusal, Trace, Unconfirmed

_OPAQUE = object()  # An attribute whose changes could not be noticed.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
Shapes = Mapping[str, tuple[int, ...]]


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, (*CONSTANTS, FunctionType, BuiltinFunctionType))


@dataclass(frozen=True)
class Subject:
    """A module's class, parameter shapes and attributes. Equal subjects compute the same thing."""

    cls: type[nn.Module]
    parameters: tuple[tuple[str, tuple[int, ...] | None], ...]
    fingerprint: str
    attributes: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, module: nn.Module, module_class: type[nn.Module], unsharded: Shapes) -> "Subject":
        parameters = tools.parameter_shapes(module) | dict(unsharded)
        attributes = {
            name: copy.deepcopy(value) if _is_plain(value) else _OPAQUE
            for name, value in (vars(module) | module._buffers | module._modules).items()
            if name not in _MODULE_INTERNALS and name != "forward" and name not in parameters
        }
        return cls(module_class, tuple(parameters.items()), repr(attributes), attributes)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters that are not None."""
        return {name: shape for name, shape in self.parameters if shape is not None}


def named_arguments(forward: Callable) -> list[inspect.Parameter]:
    """The arguments of a class's `forward` after `self`. A bare `*args` stands for the input."""
    declared = list(inspect.signature(forward).parameters.values())[1:]
    if declared and declared[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return [declared[0].replace(kind=inspect.Parameter.POSITIONAL_ONLY)]
    return [a for a in declared if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]


class StandIn:
    """Calls the subject's `forward` on an object that holds the probe's parameters."""

    def __init__(
        self,
        subject: Subject,
        before_compiled_code: Callable[[], None],
        tracer: type[Trace] = Trace,
    ) -> None:
        self.subject = subject
        self.reduces = False
        self.reads: dict[str, Any] = {}  # Every attribute that `forward` has asked the module for.
        self._before_compiled_code = before_compiled_code
        self._tracer = tracer
        self._values: dict[str, Any] = {}
        self._trace = Trace((), (), True)
        self._lookups = Lookups(subject.cls, lambda reason: self._trace.refuse(reason))
        self._lookups.reach(subject.cls.forward, "forward")
        members = {"__getattribute__": lambda *a: self._read(*a), "__del__": lambda *a: None}
        members["__getattr__"] = members["__getattribute__"]
        self._module: nn.Module = object.__new__(tools.subclass(subject.cls, members))

    @property
    def sees_ambient(self) -> bool:
        """Whether `forward` has asked for the training, gradient or autocast mode."""
        return self._lookups.sees_ambient or "training" in self.reads

    def check_roles(self, roles: Iterable[str | None]) -> None:
        if unused := (self.subject.shapes.keys() & self.reads) - set(roles):
            raise Refusal(f"its forward reads `{min(unused)}`, which is neither weight nor bias")

    def guards(self) -> Iterator[Guard]:
        yield from self._lookups.guards.values()
        for name, value in self.reads.items():
            if (name, None) in self.subject.parameters:  # Module.__getattr__ is slow.
                yield "module._parameters.get({}, MISSING) is None", name
            if (name, None) in self.subject.parameters or isinstance(value, MethodType):
                yield "{} not in module.__dict__", name
            elif name not in ("training", "__class__") and not isinstance(value, Tensor):
                yield attribute_guard(name, value)

    def call(
        self,
        inputs: Sequence[Tensor],
        parameters: Mapping[str, Tensor],
        fixed_sizes: Sequence[int],
        setting: Modes,
    ) -> tuple[Tensor, Trace]:
        """Raises `Unconfirmed` if this call fails, and `Refusal` if it is not a norm's."""
        self._values = self.subject.attributes | dict(self.subject.parameters) | dict(parameters)
        self._values["training"] = setting.training
        tensors = [*inputs, *parameters.values()]
        versions = [tensor._version for tensor in tensors]
        self._trace = trace = self._tracer(tensors, fixed_sizes, setting.grad)
        try:
            with under(setting), trace:
                sys.settrace(self._on_call)
                output = self.subject.cls.forward(self._module, *inputs)
        except Exception as error:
            summary = str(error).partition("\n")[0]
            raise trace.refusal or Unconfirmed(
                f"its forward raised {type(error).__name__} on the probe's input: {summary}"
            ) from error
        finally:
            sys.settrace(None)
            self.reduces |= trace.reduces
        if trace.refusal:
            raise trace.refusal
        if not all_hold(self._lookups.guards.values())(self._module):
            raise Refusal("its forward changes an attribute or a global")
        if versions != [tensor._version for tensor in tensors]:
            raise Refusal("its forward overwrites its input or its parameters")
        if len(inputs) > 1 and type(output) is tuple and list(map(type, output)) == [Tensor] * 2:
            output, trace.summed = output
        if not isinstance(output, Tensor):
            raise Refusal(f"its forward returns a {type(output).__name__}, not a tensor")
        trace.steps.append(("return", trace.describe((output, trace.summed))))
        return output, trace

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        if frame.f_code.co_name == "compile_wrapper":  # What torch.compile returns.
            self._before_compiled_code()
        return self._lookups.on_frame(frame, event, argument)

    def _read(self, module: nn.Module, name: str) -> Any:
        self.reads[name] = value = self._values.get(name, MISSING)
        if value is MISSING:
            self._lookups.note(name)
            self.reads[name] = value = object.__getattribute__(module, name)
        elif _is_plain(value):
            self._lookups.reach(value, name)
        if name != "__class__" and not (_is_plain(value) or isinstance(value, Tensor | MethodType)):
            self._trace.refuse(f"its forward depends on `{name}`, which is not a plain setting")
        return value
