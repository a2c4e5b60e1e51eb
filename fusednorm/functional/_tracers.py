"""The decorator `one_node`, which makes a public function one node to torch.fx and TorchScript.

Neither tracer can follow our checks, which branch on shapes and dtypes. torch.fx records a call of
the function itself. TorchScript records an operator with the function's name and signature, whose
implementation is the function. So the checks run, and dtypes are decided, when the program runs.

Saved programs store these operators' schemas, which are derived from the functions' annotations.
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
from .._op.replay import replayed, with_own_code
from .._torch.private import is_fx_tracing, is_jit_tracing, register_builtin
from . import _checks

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OUT_ARGUMENTS = ("out", "residual_out")  # The operators are functional, so they lack these.
# An option that names a dtype maps to the index of the result that has that dtype.
_DTYPE_OPTIONS = {"out_dtype": 0, "residual_dtype": -1}
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor | float | None: "Tensor?",
    int | Sequence[int]: "int[]",
    torch.dtype: "ScalarType",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    tuple[Tensor, ...]: "Tensor[]",
}


def one_node(function: _Function) -> _Function:
    """Defines the function's TorchScript operator, and wraps it to look out for both tracers.

    It also makes the function `replayed`, so the function must meet that decorator's conditions.
    """
    signature, name = inspect.signature(function), function.__name__

    @with_own_code
    def trace_or_run(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (
            is_fx_tracing() or is_jit_tracing() or (args and type(args[0]) is Proxy)
        ):
            return function(*args, **kwargs)
        node = _record(public, signature.bind(*args, **kwargs).arguments)
        return function(*args, **kwargs) if node is None else node

    public: Any = functools.wraps(function)(replayed(trace_or_run))
    LIBRARY.define(_schema(name, signature))
    LIBRARY.impl(name, function, "CompositeImplicitAutograd")
    register_builtin(public, f"fusednorm::{name}")
    return public


def _schema(name: str, signature: inspect.Signature) -> str:
    arguments = []
    for parameter in signature.parameters.values():
        if parameter.name in _OUT_ARGUMENTS:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in arguments:
            arguments.append("*")
        argument = f"{_schema_type(parameter.annotation)} {parameter.name}"
        if isinstance(parameter.default, int | float | str | None):  # A schema can spell no others.
            argument += f"={parameter.default!r}"
        arguments.append(argument)
    return f"{name}({', '.join(arguments)}) -> {_schema_type(signature.return_annotation)}"


def _schema_type(hint: Any) -> str:
    if hint in _SCHEMA_TYPES:
        return _SCHEMA_TYPES[hint]
    alternatives = get_args(hint)
    if type(None) in alternatives:
        return f"{_schema_type(alternatives[0])}?"
    if alternatives:  # The hint is a Literal, and all of ours list strings.
        return "str"
    return hint.__name__


def _record(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Records the call as one node and returns its result, or None if the tracer should step in."""
    for value in arguments.values():
        if isinstance(value, Proxy):
            return value.tracer.create_proxy("call_function", function, (), arguments)
    x = next(iter(arguments.values()))
    if not (is_jit_tracing() and route.uses_kernels(x.device.type, x.device.index)):
        return None
    for name in _OUT_ARGUMENTS:
        if arguments.pop(name, None) is not None:
            return None
    return _call_operator(function.__name__, x, arguments)


def _call_operator(name: str, x: Tensor, arguments: dict[str, Any]) -> Any:
    """Calls a function's operator under torch.jit.trace, with arguments that fit its schema."""
    if (shape := arguments.get("normalized_shape")) is not None:
        arguments["normalized_shape"] = _checks.as_shape(name, shape)
    if "fp8" in name:  # A schema cannot spell this default.
        arguments.setdefault("out_dtype", torch.float8_e4m3fn)
    if isinstance(scale := arguments.get("branch_scale"), int | float):
        arguments["branch_scale"] = torch.full((), scale, dtype=torch.float64, device=x.device)
    # A dtype that equals x's was most likely read from x, and should follow it when the traced
    # model is cast. So it is recorded as `type_as(x)` on the result, and not as a constant.
    follow_x = [option for option in _DTYPE_OPTIONS if arguments.get(option) == x.dtype]
    for option in follow_x:
        arguments[option] = None
    result = getattr(torch.ops.fusednorm, name)(**arguments)
    outputs = [result] if isinstance(result, Tensor) else list(result)
    for option in follow_x:
        is_pair = name == "qk_norm_rope"  # Both its results have out_dtype.
        for index in (0, 1) if is_pair else [_DTYPE_OPTIONS[option]]:
            outputs[index] = outputs[index].type_as(x)
    return outputs[0] if isinstance(result, Tensor) else tuple(outputs)
