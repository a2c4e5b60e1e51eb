"""Chooses what runs a checked call: the extension directly, the operator, or the reference.

The extension is asked first, because it checks for the usual case faster than Python could. It
returns None for any call that torch must see, such as one under a dispatch mode or a transform.
"""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._build import extension as build
from .._torch import private
from . import library, observer, reference, subclasses
from .deferral import current_tape
from .signature import FP8_DTYPES, MAX_ROWS, MAX_WIDTH, ArgumentError, Call, operands

# Under torch.jit.trace, every comparison of sizes warns. Ours only check arguments, so we silence
# them, as torch does for its own modules.
warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"fusednorm\.")


def run(call: Call, in_place: bool = False) -> tuple[Tensor, Any, Any]:
    """Returns (out, stats, summed), as in `Outputs`, except that the statistics may be None.

    With `in_place`, backward may write the input's gradient over the output's.
    """
    wants_float64 = call.out_dtype is torch.float64 or call.summed_dtype is torch.float64
    is_eager = not is_dynamo_compiling()
    if is_eager and (tape := current_tape()):  # Inside a fused block, `fuse` may defer the call.
        return tape.call_ours(call, in_place)
    loaded = build.loaded if is_eager and not wants_float64 else None
    if loaded is not None and (result := loaded.apply(call, bool(in_place))) is not None:
        return result

    if any(subclasses.is_distributed(tensor) for tensor in operands(call).values()):
        return subclasses.run_distributed(run, call)
    device = call.x.device
    wants_float64 = wants_float64 or reference.wide_dtype(call) is torch.float64
    has_kernels = not wants_float64 and uses_kernels(device.type, device.index)
    if has_kernels and is_eager and loaded is None and type(call.x) in (Tensor, torch.nn.Parameter):
        # No extension was asked above. Either this is the process's first call, or the machine's
        # GPUs need different builds.
        extension = build.get(device)
        if extension and (result := extension.apply(call, bool(in_place))) is not None:
            return result
    # FP8 output must refuse a tensor that needs a gradient. Under vmap only the operator can see
    # that, so it runs even where there are no kernels.
    needs_operator = has_kernels or (
        call.out_dtype in FP8_DTYPES and private.are_transforms_active()
    )
    if not needs_operator or private.below_autograd is None:
        out, stats, summed = reference.forward(call)
    else:
        out, stats, *rest = library.norm(*call)
        summed = rest[0] if rest else None
    if is_eager:
        observer.show(call, out, summed, on_kernels=has_kernels)
    return out, stats, summed


def exceeded_limit(x: Tensor, shape: Sequence[int]) -> str | None:
    """Says which of the kernels' limits a norm of x over `shape` exceeds, or returns None.

    A call that the kernels would not run has no limits, and neither has one that is being traced.
    """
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
    """Raises if the call exceeds a limit of the kernels.

    The extension checks the limits too. This is for callers that would allocate a huge tensor, and
    so run out of memory, before they reach it.
    """
    if problem := exceeded_limit(x, shape):
        raise ArgumentError(f"{caller}: {problem}")


@private.assume_constant_result
def uses_kernels(device_type: str, index: int) -> bool:
    """Whether calls on this device go to the kernels. An ONNX export needs standard operators."""
    if device_type == "cuda" and not torch.cuda.is_available():
        # The tensors must be fake: a program is being traced here for a machine that has a GPU.
        served = not build.is_disabled()
    else:
        served = build.get(torch.device(device_type, index)) is not None
    return served and not torch.onnx.is_in_onnx_export()
