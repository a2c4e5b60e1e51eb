"""To torch.fx and TorchScript, each public function is one node.

TorchScript records it as an operator of the function's name and signature, which calls the
function. So dtypes are decided when the program runs. Saved programs store these schemas.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.fx._symbolic_trace import is_fx_symbolic_tracing
from torch.jit._builtins import _register_builtin

from . import _checks, _route

_Function = TypeVar("_Function", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("fusednorm", "FRAGMENT")
_SCHEMA_TYPES = {
    "Tensor | float": "Tensor",
    "int | Sequence[int]": "int[]",
    "torch.dtype": "ScalarType",
    "_Rounding": "str",
    "tuple[Tensor, Tensor]": "(Tensor, Tensor)",
    "tuple[Tensor, ...]": "Tensor[]",
}


def one_node(function: _Function) -> _Function:
    """Defines the function's operator."""
    signature, parts = inspect.signature(function), []
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        spelt = isinstance(parameter.default, int | float | str | None)
        default = f"={parameter.default!r}" if spelt else ""
        parts.append(f"{_schema_type(parameter.annotation)} {name}{default}")
    name = function.__name__
    _LIBRARY.define(f"{name}({', '.join(parts)}) -> {_schema_type(signature.return_annotation)}")
    _LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    _register_builtin(function, f"fusednorm::{name}")
    return function


def _schema_type(annotation: str) -> str:
    required = annotation.removesuffix(" | None")
    spelt = "str" if required.startswith("Literal") else _SCHEMA_TYPES.get(required, required)
    return spelt if required == annotation else f"{spelt}?"


def may_trace(x: Any) -> bool:
    return not is_dynamo_compiling() and (
        isinstance(x, Proxy) or is_fx_symbolic_tracing() or torch.jit.is_tracing()
    )


def record(function: Callable[..., Any], scope: dict[str, Any]) -> Any:
    """The node for the call whose arguments are in `scope`, or None if it is to be traced into."""
    arguments = {name: scope[name] for name in inspect.signature(function).parameters}
    for value in arguments.values():
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, (), arguments)
    x = next(iter(arguments.values()))
    if not torch.jit.is_tracing() or not isinstance(x, Tensor):
        return None
    if not _route.uses_kernels(x.device.type, x.device.index):
        return None
    if "normalized_shape" in arguments:
        shape = _checks.as_shape(function.__name__, arguments["normalized_shape"])
        arguments["normalized_shape"] = shape
    if isinstance(scale := arguments.get("branch_scale"), int | float):
        arguments["branch_scale"] = torch.full((), scale, dtype=torch.float64, device=x.device)
    # A dtype that is x's was most likely read from x, and follows it when the model is cast.
    follows = [arguments.get(name) == x.dtype for name in ("out_dtype", "residual_dtype")]
    for name, follow in zip(("out_dtype", "residual_dtype"), follows, strict=True):
        if follow:
            arguments[name] = None
    result = getattr(torch.ops.fusednorm, function.__name__)(**arguments)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    for index, follow in zip((0, -1), follows, strict=True):
        if follow:
            outputs[index] = outputs[index].type_as(x)
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)
