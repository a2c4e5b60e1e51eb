"""Chooses who runs a checked call: the extension directly, the custom op, or the reference."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from . import _extension, _library, _reference, _subclasses
from ._checks import ArgumentError
from ._pipeline import MAX_ROWS, MAX_WIDTH, Operands, Spec

# Under torch.jit.trace, comparing sizes warns. Ours are argument checks, as in torch's own modules.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fusednorm\.")


def run(operands: Operands, spec: Spec, in_place: bool) -> tuple[Tensor, Any]:
    """(out, summed); summed is None without a residual."""
    wants_float64 = spec.out_dtype is torch.float64 or spec.summed_dtype is torch.float64
    eager = not is_dynamo_compiling()
    tried = _extension.loaded if eager and not wants_float64 else None
    if tried is not None:
        result = tried.apply(*operands, *spec, bool(in_place))
        if result is not None:
            return result

    for tensor in operands:
        if tensor is None:
            continue
        if _subclasses.is_distributed(tensor):
            return _subclasses.run_distributed(run, operands, spec)
        wants_float64 = wants_float64 or tensor.dtype is torch.float64
    device = operands.x.device
    if wants_float64 or not uses_kernels(device.type, device.index):
        return _reference.forward(operands, spec)

    if eager and tried is None and type(operands.x) in (Tensor, torch.nn.Parameter):
        # The first call, or a machine whose GPUs need different builds.
        extension = _extension.get(device)
        result = extension.apply(*operands, *spec, bool(in_place)) if extension else None
        if result is not None:
            return result
    outputs = _library.norm(*operands, *spec)
    return outputs[0], None if operands.residual is None else outputs[2]


def exceeded_limit(x: Tensor, shape: Sequence[int]) -> str | None:
    """Which of the kernels' limits a norm over `shape` is past, if they would run it."""
    if is_compiling() or type(count := x.numel()) is not int or count <= MAX_WIDTH:
        return None
    if x.dtype is torch.float64 or not uses_kernels(x.device.type, x.device.index):
        return None
    width = math.prod(shape)
    if width > MAX_WIDTH:
        return f"the width is {width}, but the limit is {MAX_WIDTH}"
    rows = count // width
    return f"there are {rows} rows, but the limit is {MAX_ROWS}" if rows > MAX_ROWS else None


def check_limits(caller: str, x: Tensor, shape: Sequence[int]) -> None:
    """The extension checks them too. This is for calls that allocate before they reach it."""
    if problem := exceeded_limit(x, shape):
        raise ArgumentError(f"{caller}: {problem}")


def uses_kernels(device_type: str, index: int) -> bool:
    if device_type == "cuda" and not torch.cuda.is_available():
        # Fake tensors, traced here for a machine that has a GPU.
        served = not _extension._disabled()
    else:
        served = _extension.get(torch.device(device_type, index)) is not None
    return served and not torch.onnx.is_in_onnx_export()


# What torch.compiler.assume_constant_result does, without the seconds that importing Dynamo takes.
uses_kernels._dynamo_marked_constant = True  # type: ignore[attr-defined]
