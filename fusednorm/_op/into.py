"""Calls that write to tensors which the caller gives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._torch import private
from . import library, reference, route, subclasses
from .signature import FORWARD_SCHEMA, ArgumentError, Call, operands

library.LIBRARY.define(
    f"norm_into(str caller, Tensor(a!) out, Tensor(b!)? summed, {', '.join(FORWARD_SCHEMA)}) -> ()"
)
_MAY_BE = {"out": "x", "residual_out": "residual"}


def run(caller: str, call: Call, shape: Sequence[int], out: Any, summed: Any = None) -> Any:
    """(out, summed), of `shape`. One that is not given is allocated."""
    if out is None:
        out = call.x.new_empty(shape, dtype=call.out_dtype)
    if summed is None and call.residual is not None:
        summed = call.x.new_empty(shape, dtype=call.summed_dtype)
    written = [out] if summed is None else [out, summed]
    tensors = [*operands(call).values(), *written]
    is_functional = (
        private.is_exporting() or torch.jit.is_tracing() or subclasses.is_distributed(call.x)
    )
    if is_functional or (not is_compiling() and private.are_transforms_active()):
        _copy(route.run(call), out, summed)
    elif (
        is_compiling() or private.dispatch_modes() or not all(map(subclasses.is_ordinary, tensors))
    ):
        torch.ops.fusednorm.norm_into.default(caller, out, summed, *call)
    else:
        _write(caller, out, summed, *call)
    return out, summed


def _write(caller: str, out: Tensor, summed: Any, *fields: Any) -> None:
    call = Call(*fields)
    given = {"out": out} if summed is None else {"out": out, "residual_out": summed}
    views = {n: t if t.shape == call.x.shape else t.reshape(call.x.shape) for n, t in given.items()}
    if out.numel() == 0 or out.is_meta:
        return
    # A reshape may have copied.
    is_direct = all(
        views[n].data_ptr() == t.data_ptr() and not t.is_neg() for n, t in given.items()
    )
    _check_overlaps(caller, operands(call), views if is_direct else given)
    if is_direct and (extension := library.extension_for(call)):
        extension.forward_into(call, views["out"], views.get("residual_out"))
        torch.autograd.graph.increment_version(list(given.values()))
    else:
        _copy(reference.forward(call), out, summed)


def _copy(results: tuple[Tensor, Any, Any], out: Tensor, summed: Any) -> None:
    out.copy_(results[0].reshape(out.shape))
    if summed is not None:
        summed.copy_(results[2].reshape(summed.shape))


def _check_overlaps(caller: str, read: dict[str, Tensor], written: dict[str, Tensor]) -> None:
    for name, tensor in written.items():
        if not tensor.is_contiguous() and _overlaps_itself(tensor):
            raise ArgumentError(f"{caller}: {name} overlaps itself, with strides {tensor.stride()}")
        memory = tensor.untyped_storage()
        start, size = memory.data_ptr(), memory.nbytes()
        for other_name, other in (read | written).items():
            if (
                other_name == name
                or not -other.untyped_storage().nbytes() < other.data_ptr() - start < size
            ):
                continue
            is_allowed = other_name == _MAY_BE[name] and _place(other) == _place(tensor)
            if not is_allowed and _may_overlap(tensor, other):
                raise ArgumentError(
                    f"{caller}: {name} overlaps {'input' if other_name == 'x' else other_name}. "
                    "out may be exactly the input, and residual_out exactly the residual"
                )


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

    def extent(tensor: Tensor, period: int) -> int:
        spans = (step * (count - 1) for step, count in _steps(tensor) if step % period)
        return tensor.element_size() + sum(spans)

    gap = b.data_ptr() - a.data_ptr()
    periods = {2**64, *(step for step, _ in _steps(a) + _steps(b) if step)}
    return not any(gap % p >= extent(a, p) and -gap % p >= extent(b, p) for p in periods)


library.LIBRARY.impl("norm_into", _write, "CompositeExplicitAutograd")
torch.library.register_fake("fusednorm::norm_into", lambda *arguments: None, lib=library.LIBRARY)
