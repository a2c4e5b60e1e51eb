"""Runs a call that writes to tensors which the caller gives, as `out=` and `residual_out=`.

The kernels read each element before they write it, so `out` may be exactly the input, and
`residual_out` exactly the residual. Any other overlap would be a race, and raises an error.

An eager call writes directly. torch.compile and dispatch modes see the mutating operator
`norm_into`, or for FP8 output `norm_fp8_into`, which writes only the sum and returns the values and
their scales. Export, transforms and DTensors get an ordinary call, followed by copies.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch import private
from . import library, overlap, route, subclasses
from .signature import FORWARD_SCHEMA, ArgumentError, Call, operands, replaced

_CONTEXT = "str caller, bool is_compiled"
_FIELDS = ", ".join(FORWARD_SCHEMA)
library.LIBRARY.define(
    f"norm_into({_CONTEXT}, Tensor(a!) out, Tensor(b!)? summed, {_FIELDS}) -> ()"
)
library.LIBRARY.define(
    f"norm_fp8_into({_CONTEXT}, Tensor(a!) summed, {_FIELDS}) -> (Tensor, Tensor)"
)
# Each output may be exactly this one operand.
_MAY_OVERWRITE = {"out": "x", "residual_out": "residual"}
_RULE = "out may be exactly the input, and residual_out exactly the residual"
# The public functions have other names for these operands.
_ARGUMENT_NAMES = {"x": "input", "fp8_scale": "scale"}


def run(caller: str, call: Call, shape: Sequence[int], out: Any, summed: Any = None) -> Any:
    """Fills and returns (out, summed). One that the caller did not give is allocated with `shape`.

    That is the shape of the caller's input, whose normalised dimensions `call` may have merged.
    """
    if out is None:
        out = call.x.new_empty(shape, dtype=call.out_dtype)
    if summed is None and call.residual is not None:
        summed = call.x.new_empty(shape, dtype=call.summed_dtype)
    _route(caller, call, out, summed)
    return out, summed


def run_fp8(caller: str, call: Call, summed: Tensor) -> tuple[Tensor, Any]:
    """Fills `summed` for a call with FP8 output, and returns its new (values, scales)."""
    return _route(caller, call, None, summed)


def _route(caller: str, call: Call, out: Tensor | None, summed: Tensor | None) -> Any:
    """Chooses how to write. For FP8 output `out` is None, and this returns (values, scales)."""
    written = _by_name(out, summed)
    refuse_repeats(caller, operands(call), written, _MAY_OVERWRITE, _RULE)
    if must_be_functional(out):
        return _run_and_copy(call, out, summed)
    if is_unobserved(*operands(call).values(), *written.values()):
        return _write(caller, call, out, summed, is_compiled=False)
    if out is None:
        return torch.ops.fusednorm.norm_fp8_into.default(caller, is_compiling(), summed, *call)
    return torch.ops.fusednorm.norm_into.default(caller, is_compiling(), out, summed, *call)


def refuse_repeats(
    caller: str, read: dict, written: dict, may_overwrite: dict[str, str], rule: str
) -> None:
    """A tracer has no addresses to compare, but it can still find one tensor in two roles."""
    for name, tensor in written.items():
        for other_name, other in (read | written).items():
            if other is tensor and other_name not in (name, may_overwrite[name]):
                raise overlap_error(caller, name, other_name, rule)


def must_be_functional(out: Tensor | None) -> bool:
    """Whether the call must return new tensors, which are then copied."""
    if private.is_exporting() or torch.jit.is_tracing() or subclasses.is_distributed(out):
        return True
    return not is_compiling() and private.are_transforms_active()


def is_unobserved(*tensors: Tensor) -> bool:
    """Whether the kernels may write without an operator that a compiler or a mode would see."""
    is_seen = is_compiling() or private.count_dispatch_modes()
    return not is_seen and all(map(subclasses.is_ordinary, tensors))


def viewed_like(out: Tensor, x: Tensor) -> Tensor:
    """The kernels need an output of x's shape. One that cannot be viewed so is left as it is."""
    if out.shape == x.shape:
        return out
    reshaped = out.reshape(x.shape)
    return reshaped if reshaped.data_ptr() == out.data_ptr() else out


def _by_name(out: Tensor | None, summed: Tensor | None) -> dict[str, Tensor]:
    given = {"out": out, "residual_out": summed}
    return {name: tensor for name, tensor in given.items() if tensor is not None}


def _write(
    caller: str, call: Call, out: Tensor | None, summed: Tensor | None, *, is_compiled: bool
) -> tuple[Tensor, Any]:
    """Returns (out, stats). The tensors are real, so their addresses can be checked."""
    written = _by_name(out, summed)
    if call.x.numel() == 0 or call.x.is_meta:
        return _run_and_copy(call, out, summed)
    written = {name: viewed_like(tensor, call.x) for name, tensor in written.items()}
    for name, other_name in forbidden_overlaps(operands(call), written, _MAY_OVERWRITE):
        if not is_compiled or other_name in written:
            raise overlap_error(caller, name, other_name, _RULE)
        # This overlap may not be the user's doing. A compiler lets a tensor share its memory with
        # its clone, or with a tensor that is no longer needed.
        call = replaced(call, **{other_name: getattr(call, other_name).clone()})
    is_writable = all(t.shape == call.x.shape and not t.is_neg() for t in written.values())
    # The kernels address three dimensions of rows, and a strided sum of rank 5 may need more.
    is_addressable = summed is None or call.x.dim() <= 4 or summed.is_contiguous()
    if is_writable and is_addressable and (extension := library.extension_for(call)):
        return extension.forward_into(call, written.get("out"), written.get("residual_out"))[:2]
    return _run_and_copy(call, out, summed)


def _run_and_copy(call: Call, out: Tensor | None, summed: Tensor | None) -> tuple[Tensor, Any]:
    new_out, stats, new_summed = route.run(call)
    if out is not None:
        out.copy_(new_out.reshape(out.shape))
    if summed is not None:
        summed.copy_(new_summed.reshape(summed.shape))
    return new_out, stats


def forbidden_overlaps(
    read: dict[str, Tensor], written: dict[str, Tensor], may_overwrite: dict[str, str]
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
            is_allowed = other_name == may_overwrite[name] and (
                other is tensor or overlap.is_same_memory(other, tensor)
            )
            if not is_allowed and overlap.may_overlap(tensor, other):
                yield name, other_name


def overlap_error(caller: str, name: str, other: str, rule: str) -> ArgumentError:
    other = "itself" if other == name else _ARGUMENT_NAMES.get(other, other)
    return ArgumentError(f"{caller}: {name} overlaps {other}. {rule}")


def _norm_into(caller: str, is_compiled: bool, out: Tensor, summed: Any, *fields: Any) -> None:
    _write(caller, Call(*fields), out, summed, is_compiled=is_compiled)


def _norm_fp8_into(caller: str, is_compiled: bool, summed: Tensor, *fields: Any) -> tuple:
    call = Call(*fields)
    values, scales = _write(caller, call, None, summed, is_compiled=is_compiled)
    return tuple(library.operator_outputs(call, values, scales, summed=None))


def _fake_norm_fp8_into(caller: str, is_compiled: bool, summed: Tensor, *fields: Any) -> tuple:
    values, scales, _ = library.empty_outputs(Call(*fields))
    return values, scales


library.LIBRARY.impl("norm_into", _norm_into, "CompositeExplicitAutograd")
library.LIBRARY.impl("norm_fp8_into", _norm_fp8_into, "CompositeExplicitAutograd")
torch.library.register_fake("fusednorm::norm_fp8_into", _fake_norm_fp8_into, lib=library.LIBRARY)
torch.library.register_fake("fusednorm::norm_into", lambda *arguments: None, lib=library.LIBRARY)
