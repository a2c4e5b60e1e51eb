"""Our operators as ATen ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import _fp8, _library, _reference
from ._pipeline import Quantised, split_arguments


def decompositions() -> dict[Any, Callable[..., list[Tensor]]]:
    """A table for `ExportedProgram.run_decompositions` that leaves no operator of ours.

    The result needs no fusednorm, so it can go on to ONNX or another runtime.
    """
    return {
        _library.norm: lambda *arguments: _library.by_reference(*split_arguments(arguments)),
        _library.norm_backward: _backward,
        _fp8.norm_fp8: lambda *arguments: _fp8.outputs(Quantised(*arguments), None),
    }


def _backward(*arguments: Any) -> list[Tensor]:
    call = _library.as_backward(arguments)
    grads = [grad for grad in _reference.backward(call) if grad is not None]
    return [grad.contiguous() for grad in grads] if call.dim == -1 else grads
