"""What a probe knows of a module, and the stand-in it calls so that the module is never touched."""

import copy
import enum
import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .trace import Refusal, Setting, Trace, Unconfirmed, ambient

MISSING = object()  # An attribute that `forward` looked for and did not find.
_OPAQUE = object()  # An attribute whose changes could not be noticed.
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def _is_plain(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    if isinstance(value, FunctionType):
        return value.__closure__ is None  # A closure may hold the real module.
    kinds = numbers.Real | str | enum.Enum | torch.dtype | BuiltinFunctionType
    return value is None or isinstance(value, kinds)


@dataclass(frozen=True)
class Subject:
    """A module's class, parameter shapes and attributes. Equal subjects compute the same thing."""

    cls: type[nn.Module]
    parameters: tuple[tuple[str, tuple[int, ...] | None], ...]
    fingerprint: str
    attributes: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, module: nn.Module, module_class: type[nn.Module]) -> "Subject":
        attributes = {
            name: copy.deepcopy(value) if _is_plain(value) else _OPAQUE
            for name, value in (vars(module) | module._buffers | module._modules).items()
            if name not in _MODULE_INTERNALS and name != "forward"
        }
        parameters = tuple(
            (name, None if parameter is None else tuple(parameter.shape))
            for name, parameter in module._parameters.items()
        )
        return cls(module_class, parameters, repr(attributes), attributes)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters that are not None."""
        return {name: shape for name, shape in self.parameters if shape is not None}


def named_arguments(forward: Callable) -> list[inspect.Parameter]:
    """The arguments of a class's `forward`, without `self`, `*args` and `**kwargs`."""
    declared = list(inspect.signature(forward).parameters.values())[1:]
    return [a for a in declared if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]


def subclass(base: Any, members: dict[str, Any]) -> type[nn.Module]:
    """A subclass that goes by its base's name."""
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base)(base.__name__, (base,), names | members)


class StandIn:
    """Calls the subject's `forward` on an object that holds the probe's parameters."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.reads: dict[str, Any] = {}  # Every attribute that `forward` has depended on.
        self.reduces = False
        self._values: dict[str, Any] = {}
        self._trace = Trace((), (), True)
        members = {
            "__getattribute__": lambda module, name: self._read(module, name),
            "__getattr__": lambda module, name: self._not_found(name),
            "__setattr__": lambda module, name, value: self._write(name),
        }
        self._module: nn.Module = object.__new__(subclass(subject.cls, members))

    def call(
        self,
        inputs: Sequence[Tensor],
        parameters: Mapping[str, Tensor],
        fixed_sizes: Sequence[int],
        setting: Setting,
    ) -> tuple[Tensor, Trace]:
        """Raises `Unconfirmed` if this call fails, and `Refusal` if it is not a norm's."""
        attributes = {
            name: value.copy() if isinstance(value, list) else value
            for name, value in self.subject.attributes.items()
        }
        self._values = {**attributes, **dict.fromkeys(dict(self.subject.parameters)), **parameters}
        self._values["training"] = setting.training
        tensors = [*inputs, *parameters.values()]
        versions = [tensor._version for tensor in tensors]
        self._trace = trace = Trace(tensors, fixed_sizes, setting.grad)
        try:
            with ambient(setting), trace:
                output = self.subject.cls.forward(self._module, *inputs)
        except Exception as error:
            summary = str(error).partition("\n")[0]
            raise trace.refusal or Unconfirmed(
                f"its forward raised {type(error).__name__} on the probe's input: {summary}"
            ) from error
        finally:
            self.reduces |= trace.reduces
        if trace.refusal:
            raise trace.refusal
        if attributes != self.subject.attributes:
            raise Refusal("its forward changes the module's attributes")
        if versions != [tensor._version for tensor in tensors]:
            raise Refusal("its forward overwrites its input or its parameters")
        if not isinstance(output, Tensor):
            raise Refusal(f"its forward returns a {type(output).__name__}, not a tensor")
        trace.steps.append(("return", trace.describe(output)))
        return output, trace

    def _read(self, module: nn.Module, name: str) -> Any:
        value = self._values.get(name, MISSING)
        if value is MISSING:
            value = object.__getattribute__(module, name)
        if name in ("training", "__class__") or isinstance(value, Tensor | MethodType):
            return value
        if not _is_plain(value):
            self._trace.refuse(f"its forward depends on `{name}`, which is not a plain setting")
        self.reads[name] = value
        return value

    def _not_found(self, name: str) -> None:
        self.reads[name] = MISSING
        raise AttributeError(f"{self.subject.cls.__name__} has no attribute {name!r}")

    def _write(self, name: str) -> None:
        self._trace.refuse(f"its forward assigns to `{name}`")
