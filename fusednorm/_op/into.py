"""Calls that write to tensors which the caller gives."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch import private
from . import library, route, subclasses
from .signature import FORWARD_SCHEMA, ArgumentError, Call, operands, replaced

_ARGUMENTS = "str caller, bool is_compiled, Tensor(a!) out, Tensor(b!)? summed"
library.LIBRARY.define(f"norm_into({_ARGUMENTS}, {', '.join(FORWARD_SCHEMA)}) -> ()")
_MAY_BE = {"out": "x", "residual_out": "residual"}


def run(caller: str, call: Call, shape: Sequence[int], out: Any, summed: Any = None) -> Any:
    """(out, summed), of `shape`. One that is not given is allocated."""
    if out is None:
        out = call.x.new_empty(shape, dtype=call.out_dtype)
    if summed is None and call.residual is not None:
        summed = call.x.new_empty(shape, dtype=call.summed_dtype)
    read, written = operands(call), _named(out, summed)
    for name, tensor in written.items():  # A tracer has no addresses to compare.
        for other_name, other in (read | written).items():
            if other is tensor and other_name not in (name, _MAY_BE[name]):
                raise _overlap(caller, name, other_name)
    is_functional = (
        private.is_exporting() or torch.jit.is_tracing() or subclasses.is_distributed(out)
    )
    if is_functional or (not is_compiling() and private.are_transforms_active()):
        _copy(route.run(call), out, summed)
    elif (
        is_compiling()
        or private.count_dispatch_modes()
        or not all(map(subclasses.is_ordinary, (read | written).values()))
    ):
        torch.ops.fusednorm.norm_into.default(caller, is_compiling(), out, summed, *call)
    else:
        _write(caller, False, out, summed, *call)
    return out, summed


def _named(out: Tensor, summed: Tensor | None) -> dict[str, Tensor]:
    return {"out": out} if summed is None else {"out": out, "residual_out": summed}


def _write(caller: str, is_compiled: bool, out: Tensor, summed: Any, *fields: Any) -> None:
    call, written = Call(*fields), _named(out, summed)
    if out.numel() == 0 or out.is_meta:
        return
    for name, tensor in written.items():
        view = tensor if tensor.shape == call.x.shape else tensor.reshape(call.x.shape)
        written[name] = view if view.data_ptr() == tensor.data_ptr() else tensor  # Else a copy.
    for name, other_name in _overlaps(operands(call), written):
        if not is_compiled or other_name in written:
            raise _overlap(caller, name, other_name)
        # A compiler shares memory between a tensor and its clone, or one that is needed no more.
        call = replaced(call, **{other_name: getattr(call, other_name).clone()})
    is_direct = all(t.shape == call.x.shape and not t.is_neg() for t in written.values())
    # The kernels address three dimensions of rows.
    is_addressable = summed is None or call.x.dim() <= 4 or summed.is_contiguous()
    if is_direct and is_addressable and (extension := library.extension_for(call)):
        extension.forward_into(call, written["out"], written.get("residual_out"))
        torch.autograd.graph.increment_version(list(written.values()))
    else:
        _copy(route.run(call), out, summed)


def _copy(results: tuple[Tensor, Any, Any], out: Tensor, summed: Any) -> None:
    out.copy_(results[0].reshape(out.shape))
    if summed is not None:
        summed.copy_(results[2].reshape(summed.shape))


def _overlaps(read: dict[str, Tensor], written: dict[str, Tensor]) -> Iterator[tuple[str, str]]:
    """The names of the pairs that are not allowed."""
    tensors = [(name, t, t.data_ptr(), _extent(t)) for name, t in (read | written).items()]
    for name, tensor, start, extent in tensors[len(read) :]:
        if not tensor.is_contiguous() and _overlaps_itself(tensor):
            yield name, name
        for other_name, other, other_start, other_extent in tensors:
            if other_name != name and -other_extent < other_start - start < extent:
                is_same = other is tensor or _place(other) == _place(tensor)
                if not (is_same and other_name == _MAY_BE[name]) and _may_overlap(tensor, other):
                    yield name, other_name


def _overlap(caller: str, name: str, other: str) -> ArgumentError:
    other = {"x": "input", name: "itself"}.get(other, other)
    return ArgumentError(
        f"{caller}: {name} overlaps {other}. out may be exactly the input, and residual_out "
        "exactly the residual"
    )


def _extent(tensor: Tensor, period: int = 0) -> int:
    """The bytes that it spans, less any steps that are whole periods."""
    if not period and tensor.is_contiguous():
        return tensor.nbytes
    spans = (step * (count - 1) for step, count in _steps(tensor) if not period or step % period)
    return tensor.element_size() + sum(spans)


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """(bytes, count) for each dimension that has more than one element."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [(stride * tensor.element_size(), size) for stride, size in pairs if size > 1]


def _place(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.element_size(), _steps(tensor)


def _overlaps_itself(tensor: Tensor) -> bool:
    extent = tensor.element_size()
    for step, count in sorted(_steps(tensor)):
        if step < extent:
            return True
        extent += step * (count - 1)
    return False


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """Slices of one buffer, such as queries and keys, lie apart modulo one of their strides."""
    gap = b.data_ptr() - a.data_ptr()
    periods = {2**64, *(step for step, _ in _steps(a) + _steps(b) if step)}
    return not any(gap % p >= _extent(a, p) and -gap % p >= _extent(b, p) for p in periods)


library.LIBRARY.impl("norm_into", _write, "CompositeExplicitAutograd")
torch.library.register_fake("fusednorm::norm_into", lambda *arguments: None, lib=library.LIBRARY)
