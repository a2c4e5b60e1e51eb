"""To torch.fx and TorchScript, each public function is one node.

TorchScript records it as an operator of the function's name and signature, which calls the
function. So dtypes are decided when the program runs. Saved programs store these schemas.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from .._op import route
from .._op.library import LIBRARY
from .._torch.private import is_fx_tracing, is_jit_tracing, register_builtin
from . import _checks

_Function = TypeVar("_Function", bound=Callable[..., Any])
_WRITTEN = ("out", "residual_out")  # The operators are functional.
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor | float | None: "Tensor?",
    int | Sequence[int]: "int[]",
    torch.dtype: "ScalarType",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    tuple[Tensor, ...]: "Tensor[]",
}


def one_node(function: _Function) -> _Function:
    @functools.wraps(function)
    def public(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (
            is_fx_tracing() or is_jit_tracing() or args and type(args[0]) is Proxy
        ):
            return function(*args, **kwargs)
        node = _record(public, signature.bind(*args, **kwargs).arguments)
        return function(*args, **kwargs) if node is None else node

    signature, name, parts = inspect.signature(function), function.__name__, []
    for parameter in signature.parameters.values():
        if parameter.name in _WRITTEN:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        spelt = isinstance(parameter.default, int | float | str | None)
        default = f"={parameter.default!r}" if spelt else ""
        parts.append(f"{_schema_type(parameter.annotation)} {parameter.name}{default}")
    LIBRARY.define(f"{name}({', '.join(parts)}) -> {_schema_type(signature.return_annotation)}")
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    register_builtin(public, f"fusednorm::{name}")
    # Dynamo limits the compilations of each code object, so each function gets its own.
    wrapper: Any = public
    wrapper.__code__ = wrapper.__code__.replace()
    return wrapper


def _schema_type(hint: Any) -> str:
    options = get_args(hint)
    if hint not in _SCHEMA_TYPES and type(None) in options:
        return f"{_schema_type(options[0])}?"
    return _SCHEMA_TYPES.get(hint) or ("str" if options else hint.__name__)


def _record(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """The call's node, or None if it is to be traced into."""
    for value in arguments.values():
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, (), arguments)
    x = next(iter(arguments.values()))
    if not (is_jit_tracing() and route.uses_kernels(x.device.type, x.device.index)):
        return None
    if any(arguments.pop(name, None) is not None for name in _WRITTEN):
        return None
    if (shape := arguments.get("normalized_shape")) is not None:
        arguments["normalized_shape"] = _checks.as_shape(function.__name__, shape)
    if "fp8" in function.__name__:  # A schema cannot spell this default.
        arguments.setdefault("out_dtype", torch.float8_e4m3fn)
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
