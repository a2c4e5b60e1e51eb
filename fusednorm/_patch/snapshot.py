"""What the probe knows of a module: its class, its parameters' shapes and its attributes.

The probe works from this copy alone, so it cannot change the module, and it needs no real weights.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import nn

from .._torch import tools
from .lookups import CONSTANTS

Shapes = Mapping[str, tuple[int, ...]]
# This replaces an attribute that is not plain. A `forward` that reads one is refused.
_OPAQUE = object()
_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def is_plain(value: Any) -> bool:
    """Whether a guard could notice every change to this value, unlike one to a config object."""
    if isinstance(value, tuple | list):
        return all(map(is_plain, value))
    return isinstance(value, (*CONSTANTS, FunctionType, BuiltinFunctionType))


@dataclass(frozen=True)
class Snapshot:
    """Modules with equal snapshots compute the same thing, so one probe answers for them all."""

    cls: type[nn.Module]
    parameters: tuple[tuple[str, tuple[int, ...] | None], ...]  # Each is a name and a shape.
    attributes_repr: str  # Comparisons use this, because a dict cannot be hashed.
    attributes: dict[str, Any] = field(compare=False)

    @classmethod
    def of(cls, module: nn.Module, module_class: type[nn.Module], unsharded: Shapes) -> "Snapshot":
        """`unsharded` has the true shapes of any parameters that FSDP1 has flattened."""
        parameters = tools.parameter_shapes(module) | dict(unsharded)
        attributes = {
            name: copy.deepcopy(value) if is_plain(value) else _OPAQUE
            for name, value in (vars(module) | module._buffers | module._modules).items()
            if name not in _MODULE_INTERNALS and name != "forward" and name not in parameters
        }
        return cls(module_class, tuple(parameters.items()), repr(attributes), attributes)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the parameters that are not None, by name."""
        return {name: shape for name, shape in self.parameters if shape is not None}


def named_arguments(forward: Callable) -> list[inspect.Parameter]:
    """Lists the arguments of a class's `forward` after `self`. A bare `*args` is the input."""
    declared = list(inspect.signature(forward).parameters.values())[1:]
    if declared and declared[0].kind is inspect.Parameter.VAR_POSITIONAL:
        return [declared[0].replace(kind=inspect.Parameter.POSITIONAL_ONLY)]
    return [a for a in declared if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
