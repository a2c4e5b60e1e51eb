"""Runs a call that writes to tensors which the caller gives, as `out=` and `residual_out=`.

The kernels read each element before they write it, so `out` may be exactly the input, and
`residual_out` exactly the residual. Any other overlap would be a race, and raises an error.

An eager call writes directly. torch.compile and dispatch modes see the mutating operator
`norm_into`. Export, transforms and DTensors get an ordinary call, followed by copies.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch import private
from . import library, overlap, route, subclasses
from .signature import FORWARD_SCHEMA, ArgumentError, Call, operands, replaced

_ARGUMENTS = "str caller, bool is_compiled, Tensor(a!) out, Tensor(b!)? summed"
library.LIBRARY.define(f"norm_into({_ARGUMENTS}, {', '.join(FORWARD_SCHEMA)}) -> ()")
# Each output may be exactly this one operand.
_MAY_OVERWRITE = {"out": "x", "residual_out": "residual"}


def run(caller: str, call: Call, shape: Sequence[int], out: Any, summed: Any = None) -> Any:
    """Fills and returns (out, summed). One that the caller did not give is allocated with `shape`.

    That is the shape of the caller's input, whose normalised dimensions `call` may have merged.
    """
    if out is None:
        out = call.x.new_empty(shape, dtype=call.out_dtype)
    if summed is None and call.residual is not None:
        summed = call.x.new_empty(shape, dtype=call.summed_dtype)
    written = _by_name(out, summed)
    tensors = operands(call) | written
    # A tracer has no addresses to compare, but it can still find one tensor in two roles.
    for name, tensor in written.items():
        for other_name, other in tensors.items():
            if other is tensor and other_name not in (name, _MAY_OVERWRITE[name]):
                raise _overlap_error(caller, name, other_name)
    must_be_functional = (
        private.is_exporting() or torch.jit.is_tracing() or subclasses.is_distributed(out)
    )
    if must_be_functional or (not is_compiling() and private.are_transforms_active()):
        _run_and_copy(call, out, summed)
    elif (
        is_compiling()
        or private.count_dispatch_modes()
        or not all(map(subclasses.is_ordinary, tensors.values()))
    ):
        torch.ops.fusednorm.norm_into.default(caller, is_compiling(), out, summed, *call)
    else:
        _norm_into(caller, False, out, summed, *call)
    return out, summed


def _by_name(out: Tensor, summed: Tensor | None) -> dict[str, Tensor]:
    return {"out": out} if summed is None else {"out": out, "residual_out": summed}


def _norm_into(caller: str, is_compiled: bool, out: Tensor, summed: Any, *fields: Any) -> None:
    """Implements the operator. Its tensors are real, so their addresses can be checked."""
    call, written = Call(*fields), _by_name(out, summed)
    if out.numel() == 0 or out.is_meta:
        return
    # The kernels need outputs of x's shape. One that cannot be viewed so is left as it is, and
    # receives a copy below.
    for name, tensor in written.items():
        if tensor.shape != call.x.shape:
            reshaped = tensor.reshape(call.x.shape)
            if reshaped.data_ptr() == tensor.data_ptr():
                written[name] = reshaped
    for name, other_name in _forbidden_overlaps(operands(call), written):
        if not is_compiled or other_name in written:
            raise _overlap_error(caller, name, other_name)
        # This overlap may not be the user's doing. A compiler lets a tensor share its memory with
        # its clone, or with a tensor that is no longer needed.
        call = replaced(call, **{other_name: getattr(call, other_name).clone()})
    is_writable = all(t.shape == call.x.shape and not t.is_neg() for t in written.values())
    # The kernels address three dimensions of rows, and a strided sum of rank 5 may need more.
    is_addressable = summed is None or call.x.dim() <= 4 or summed.is_contiguous()
    if is_writable and is_addressable and (extension := library.extension_for(call)):
        extension.forward_into(call, written["out"], written.get("residual_out"))
        torch.autograd.graph.increment_version(list(written.values()))
    else:
        _run_and_copy(call, out, summed)


def _run_and_copy(call: Call, out: Tensor, summed: Tensor | None) -> None:
    new_out, _, new_summed = route.run(call)
    out.copy_(new_out.reshape(out.shape))
    if summed is not None:
        summed.copy_(new_summed.reshape(summed.shape))


def _forbidden_overlaps(
    read: dict[str, Tensor], written: dict[str, Tensor]
) -> Iterator[tuple[str, str]]:
    """Yields the name of a written tensor, and the name of a tensor that it must not overlap."""
    ranges = [(name, t, t.data_ptr(), overlap.span(t)) for name, t in (read | written).items()]
    for name, tensor, start, span in ranges[len(read) :]:
        if not tensor.is_contiguous() and overlap.overlaps_itself(tensor):
            yield name, name
        for other_name, other, other_start, other_span in ranges:
            # This quick test settles the usual case, which is separate buffers.
            if other_name == name or not -other_span < other_start - start < span:
                continue
            is_allowed = other_name == _MAY_OVERWRITE[name] and (
                other is tensor or overlap.is_same_memory(other, tensor)
            )
            if not is_allowed and overlap.may_overlap(tensor, other):
                yield name, other_name


def _overlap_error(caller: str, name: str, other: str) -> ArgumentError:
    if other == name:
        other = "itself"
    elif other == "x":
        other = "input"
    return ArgumentError(
        f"{caller}: {name} overlaps {other}. out may be exactly the input, and residual_out "
        "exactly the residual"
    )


library.LIBRARY.impl("norm_into", _norm_into, "CompositeExplicitAutograd")
torch.library.register_fake("fusednorm::norm_into", lambda *arguments: None, lib=library.LIBRARY)
