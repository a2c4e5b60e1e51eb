"""Runs a call again in backward, on the route that it first took, and shares out its output."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._build import extension as build
from .._op import reference
from .._op.signature import OPERANDS, Call, operands
from .._torch import graph
from .._torch.internals import without_function_modes
from .holders import Holder

# This takes the operands by name, and returns the call's `out`. It holds no tensor itself.
Repetition = Callable[[dict[str, Tensor]], Tensor]

# A call with a residual is repeated from its sum, and so without all that came before the sum.
BEFORE_THE_SUM = ("residual", "branch_scale", "seed")
_NO_ADD: dict[str, Any] = {**dict.fromkeys(BEFORE_THE_SUM), "branch_gain": 1.0, "dropout_p": 0.0}
# Fields are changed by their places, because `Call._replace` would take as long as a launch.
_PLACES = {name: place for place, name in enumerate(Call._fields)}
_NO_OPERANDS: list[tuple[int, Any]] = [(_PLACES[name], None) for name in OPERANDS]
_NO_OPERANDS_OR_ADD = _NO_OPERANDS + [(_PLACES[name], value) for name, value in _NO_ADD.items()]


def on_kernels(call: Call, out: Tensor, summed: Tensor | None) -> Repetition | None:
    """Returns None if no kernel would give the same bits from the sum alone."""
    extension = build.get(out.device)
    follows_add = summed is not None
    if extension is None or (follows_add and not extension.can_repeat_from_sum(call, out, summed)):
        return None
    options = _options_of(call)
    return lambda tensors: extension.forward_again(_with_operands(options, tensors), follows_add)


def by_formula(call: Call, summed: Tensor | None) -> Repetition | None:
    """Repeats the plain PyTorch formula, whose operators depend on the modes that it ran under."""
    if summed is not None:
        from_sum = call._replace(**_NO_ADD, x=summed)
        if call.exact_sum or reference.wide_dtype(from_sum) != reference.wide_dtype(call):
            return None
    kind = call.x.device.type
    if kind not in ("cpu", "cuda"):  # Other devices have streams that we do not follow.
        return None
    autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
    trained = {name for name, tensor in operands(call).items() if tensor.requires_grad}
    options, is_summed = _options_of(call), summed is not None

    def repeat(tensors: dict[str, Tensor]) -> Tensor:
        given = {
            name: tensor.detach().requires_grad_(name in trained)
            for name, tensor in tensors.items()
        }
        if is_summed:
            given["residual"] = given["x"]
        saving_nothing = torch.autograd.graph.saved_tensors_hooks(_nothing, _nothing)
        with torch.enable_grad(), torch.autocast(*autocast), saving_nothing:
            return reference.forward(
                _with_operands(options, given), is_summed=is_summed
            ).out.detach()

    return repeat


def _nothing(value: Any) -> Any:
    return None


def _options_of(call: Call) -> list[Any]:
    """Returns the call's fields without any tensor, and without its add."""
    fields: list[Any] = list(call)
    for place, value in _NO_OPERANDS if call.residual is None else _NO_OPERANDS_OR_ADD:
        fields[place] = value
    return fields


def _with_operands(options: list[Any], tensors: dict[str, Tensor]) -> Call:
    fields = options.copy()
    for name, tensor in tensors.items():
        fields[_PLACES[name]] = tensor
    return Call._make(fields)


class Repeater:
    """Makes one output again, in one dtype, for all the holders that have dropped it.

    Only those holders refer to it. So the output is freed when the last of their nodes has run.
    """

    def __init__(self, repeat: Repetition, holders: dict[str, Holder], dtype: torch.dtype) -> None:
        self._repeat, self._holders, self._dtype = repeat, holders, dtype
        self.depth = 1 + max(holder.depth for holder in holders.values())
        self.readers = 0
        self._output: Tensor | None = None
        self._served: set[int] = set()

    def output_for(self, reader: int) -> Tensor:
        if not graph.is_in_backward():  # Somebody is inspecting the graph.
            return self._make()
        output = self._output
        if output is None:
            output = self._output = self._make()
            # Some readers may take no part in this backward pass, and then live on after it.
            myself = weakref.ref(self)
            graph.at_end_of_backward(lambda: Repeater._forget(myself()))
        if graph.backward_keeps_graph():  # Then no holder is freed, so the readers are counted.
            self._served.add(reader)
            if len(self._served) >= self.readers:
                self._forget()
        return output

    def _forget(self: "Repeater | None") -> None:
        if self is not None:
            self._output, self._served = None, set()

    def _make(self) -> Tensor:
        with without_function_modes():
            tensors = {name: holder.get() for name, holder in self._holders.items()}
            return self._repeat(tensors).to(self._dtype)
