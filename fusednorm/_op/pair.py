"""Runs two calls with a rotation, such as a layer's queries and keys, in one launch.

A pair has the results of its two calls made one by one. So wherever the extension cannot take both,
as under a tracer or a transform, that is how they are made.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from .._build import extension as build
from . import into, library, route
from .deferral import current_tape
from .signature import FORWARD_SCHEMA, Call, operands, replaced

# An operator takes at most 64 arguments, so the second call is given by how it differs.
library.LIBRARY.define(
    "norm_pair_into(str caller, bool is_compiled, Tensor(a!) out_q, Tensor(b!) out_k, Tensor k, "
    f"Tensor? k_weight, float k_weight_offset, {', '.join(FORWARD_SCHEMA)}) -> ()"
)
# The errors call the outputs and the inputs by these names.
_OUTPUTS, _INPUTS = ("out[0]", "out[1]"), ("q", "k")
_RULE = "Each output may be exactly its own input"


def run(first: Call, second: Call) -> tuple[Tensor, Tensor]:
    is_eager = not is_dynamo_compiling() and not current_tape()
    if is_eager and build.loaded and torch.float64 not in (first.out_dtype, second.out_dtype):
        outputs = build.loaded.apply_pair(first, second)
        if outputs is not None:
            return outputs[0], outputs[3]
    return route.run(first)[0], route.run(second)[0]


def run_into(caller: str, calls: list[Call], outs: list[Tensor]) -> None:
    """Writes the two results to `outs`, each of which may be exactly its own call's x.

    The calls may differ only in x, the weight with its offset, and the output's dtype.
    """
    read, written = _by_name(calls, outs)
    into.refuse_repeats(caller, read, written, dict(zip(_OUTPUTS, _INPUTS, strict=True)), _RULE)
    if into.must_be_functional(outs[0]):
        _run_and_copy(calls, outs)
    elif into.is_unobserved(*read.values(), *outs):
        _write(caller, calls, outs, is_compiled=False)
    else:
        operator = torch.ops.fusednorm.norm_pair_into.default
        q, k = calls
        operator(caller, is_compiling(), *outs, k.x, k.weight, k.weight_offset, *q)


def _by_name(calls: list[Call], outs: list[Tensor]) -> tuple[dict, dict]:
    """Returns the tensors that are read, and those that are written."""
    read: dict[str, Tensor] = {}
    for call, own in zip(calls, _INPUTS, strict=True):
        names = {"x": own, "weight": f"{own}_weight"}
        read |= {names.get(name, name): tensor for name, tensor in operands(call).items()}
    return read, dict(zip(_OUTPUTS, outs, strict=True))


def _write(caller: str, calls: list[Call], outs: list[Tensor], *, is_compiled: bool) -> None:
    if any(call.x.is_meta for call in calls):
        return
    views = [into.viewed_like(out, call.x) for call, out in zip(calls, outs, strict=True)]
    read, written = _by_name(calls, views)
    overlaps = into.forbidden_overlaps(read, written, dict(zip(_OUTPUTS, _INPUTS, strict=True)))
    for name, other in overlaps:
        if not is_compiled or other in written:
            raise into.overlap_error(caller, name, other, _RULE)
        # A compiler may have let an output share the memory of a tensor that it no longer needs.
        _run_and_copy(calls, outs)
        return
    extensions: list[Any] = [
        library.extension_for(call) if view.shape == call.x.shape and not view.is_neg() else None
        for call, view in zip(calls, views, strict=True)
    ]
    if all(extensions):
        extensions[0].forward_pair_into(*calls, *views)
    else:
        _run_and_copy(calls, outs)


def _run_and_copy(calls: list[Call], outs: list[Tensor]) -> None:
    for out, result in zip(outs, run(*calls), strict=True):
        out.copy_(result.reshape(out.shape))


def _norm_pair_into(
    caller: str, is_compiled: bool, out_q: Tensor, out_k: Tensor, k: Tensor, k_weight: Any,
    k_weight_offset: float, *fields: Any,
) -> None:  # fmt: skip
    q = Call(*fields)
    own = {"x": k, "weight": k_weight, "weight_offset": k_weight_offset, "out_dtype": out_k.dtype}
    calls = [q, replaced(q, **own)]
    _write(caller, calls, [out_q, out_k], is_compiled=is_compiled)


library.LIBRARY.impl("norm_pair_into", _norm_pair_into, "CompositeExplicitAutograd")
torch.library.register_fake("fusednorm::norm_pair_into", lambda *_: None, lib=library.LIBRARY)
