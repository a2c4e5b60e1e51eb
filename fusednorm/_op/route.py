"""Chooses who runs a checked call: the extension directly, the operator, or the reference."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._build import extension as build
from .._torch import private
from . import library, reference, subclasses
from .deferral import current_tape
from .signature import FP8_DTYPES, MAX_ROWS, MAX_WIDTH, ArgumentError, Call, operands

# Under torch.jit.trace, comparing sizes warns. Ours are argument checks, as in torch's own modules.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fusednorm\.")


def run(call: Call, in_place: bool = False) -> tuple[Tensor, Any, Any]:
    """As `Outputs`, but the statistics may be missing."""
    wants_float64 = call.out_dtype is torch.float64 or call.summed_dtype is torch.float64
    eager = not is_dynamo_compiling()
    if eager and (tape := current_tape()):
        return tape.call_ours(call, in_place)
    tried = build.loaded if eager and not wants_float64 else None
    if tried is not None and (result := tried.apply(call, bool(in_place))) is not None:
        return result

    if any(subclasses.is_distributed(tensor) for tensor in operands(call).values()):
        return subclasses.run_distributed(run, call)
    device = call.x.device
    wants_float64 = wants_float64 or reference.wide_dtype(call) is torch.float64
    served = not wants_float64 and uses_kernels(device.type, device.index)
    if served and eager and tried is None and type(call.x) in (Tensor, torch.nn.Parameter):
        # The first call, or a machine whose GPUs need different builds.
        extension = build.get(device)
        if extension and (result := extension.apply(call, bool(in_place))) is not None:
            return result
    # Under vmap, only the operator sees whether FP8 output would need a gradient.
    if not served and not (call.out_dtype in FP8_DTYPES and private.are_transforms_active()):
        return reference.forward(call)
    if private.below_autograd is None:
        return reference.forward(call)
    outputs = library.norm(*call)
    return outputs[0], outputs[1], None if call.residual is None else outputs[2]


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


@private.assume_constant_result
def uses_kernels(device_type: str, index: int) -> bool:
    if device_type == "cuda" and not torch.cuda.is_available():
        # Fake tensors, traced here for a machine that has a GPU.
        served = not build.is_disabled()
    else:
        served = build.get(torch.device(device_type, index)) is not None
    return served and not torch.onnx.is_in_onnx_export()
