"""Gives a leftover its whole gradient, if the user gets hold of it after the rewrite has run.

That gradient must include the path through the rewritten steps, of which autograd knows nothing.
The same holds for the sum of a fused add, whose node hides the path through the norm. So the
rewrite's outputs pass through a *switch*, a node that normally hands their gradients straight to
the rewrite. When such a leftover is exposed, the switch is *thrown*: the original steps are run
after all, and the gradients flow through those instead.

The extension can point a node's edges elsewhere, which is all that `RewiredSwitch` does. Python
cannot, so without the extension `AnchoredSwitch` lays every edge in advance.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ..._build import extension as build
from ..._op.copies import connected
from ..._torch.internals import is_in_compiled_autograd
from .forms import Layout

# Takes a position and a tensor, turns that position's lazy into it, and returns the result.
Fill = Callable[[int, Tensor], Tensor]


class Switch:
    """Sends `outputs`, the rewrite's results by position, through a switch, in place.

    `hidden` has the positions of the leftovers that need it. Some may be outputs too.
    """

    def __init__(self, plan: Any, hidden: list[int], leaves: list, outputs: dict) -> None:
        self._plan, self.hidden, self.leaves = plan, hidden, leaves
        self._positions = [position for position, out in outputs.items() if out.requires_grad]
        outputs.update(zip(self._positions, self._connect(outputs), strict=True))

    def _connect(self, outputs: dict[int, Tensor]) -> Sequence[Tensor]:
        """Returns the switch's aliases of the outputs that need a gradient."""
        raise NotImplementedError

    def throw(self, fill: Fill, leaves: list, numbers: list) -> None:
        """Runs the original steps on `leaves`, which stand for the bundle's, and fills `hidden`."""
        raise NotImplementedError


def make_switch(plan: Any, hidden: list[int], leaves: list, outputs: dict) -> Switch:
    return (RewiredSwitch if build.loaded else AnchoredSwitch)(plan, hidden, leaves, outputs)


class RewiredSwitch(Switch):
    def _connect(self, outputs: dict[int, Tensor]) -> Sequence[Tensor]:
        self._node = build.loaded.Switch()  # type: ignore[union-attr]
        self._written = {at: outputs[at] for at in self.hidden if at in outputs}
        return self._node.relay([outputs[position] for position in self._positions])

    def throw(self, fill: Fill, leaves: list, numbers: list) -> None:
        ends: dict[int, Tensor] = {}

        def cut(position: int, value: Tensor) -> Tensor:
            # The user may write to a leftover, so it shares no memory with what the steps save. One
            # that the rewrite wrote keeps that memory, since views of it may exist.
            if position in self.hidden:
                memory = self._written[position] if position in self._written else value.clone()
                value = fill(position, connected(memory.detach(), value)).clone()
            if position in self._positions:
                ends[position] = value
            return value

        self._plan.evaluate(cut, leaves, numbers)
        self._node.reroute([ends[position] for position in self._positions])


class AnchoredSwitch(Switch):
    """Each hidden position has an *anchor*, an idle node with an edge to all that came before it.

    The switch has such edges too. Throwing it gives each of these nodes a *segment* of the original
    steps, through which it sends its gradient.
    """

    def _connect(self, outputs: dict[int, Tensor]) -> Sequence[Tensor]:
        plan = self._plan
        slots = [slot for slot, leaf in enumerate(self.leaves) if leaf.requires_grad]
        edges, layouts = [self.leaves[n] for n in slots], [plan.leaf_layouts[n] for n in slots]
        self._anchors: dict[int, tuple[Tensor, list]] = {}  # With their segments, by position.
        for position in self.hidden:
            layout = plan.forms[position].results[0]
            if position in outputs:
                value = outputs[position].detach()
            else:  # It has one element of memory until it is needed.
                shape, _, dtype, device, _ = layout
                value = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
            segment: list = []
            edges.append(_Anchor.apply(segment, layouts, [value], *edges))
            layouts = [*layouts, layout]
            self._anchors[position] = edges[-1], segment
        self._last_segment: list = []
        layouts = [plan.forms[at].results[0] for at in self._positions] + layouts
        tensors = *map(outputs.get, self._positions), *edges
        return _Switch.apply(self._last_segment, layouts, len(self._positions), *tensors)

    def throw(self, fill: Fill, leaves: list, numbers: list) -> None:
        anchors = {at: fill(at, anchor) for at, (anchor, _) in self._anchors.items()}
        # A second derivative frees the steps that the first was recorded through, perhaps before
        # the switch is reached again. So a backward pass that records has steps of its own.
        for _ in range(2):
            self._add_segments(anchors, leaves, numbers)

    def _add_segments(self, anchors: dict[int, Tensor], leaves: list, numbers: list) -> None:
        # Each segment has inputs of its own, at which its gradients stop.
        leaves = [leaf.view_as(leaf) for leaf in leaves]
        inputs, ends = [get_gradient_edge(leaf) for leaf in leaves if leaf.requires_grad], {}

        def cut(position: int, value: Tensor) -> Tensor:
            if position in anchors:
                segment = self._anchors[position][1]
                segment.append(([_end(value)], list(inputs)))
                if position not in self._positions and len(segment) == 1:
                    anchors[position].data = value.detach().clone()
                value = anchors[position].clone()
                inputs.append(get_gradient_edge(value))
            if position in self._positions:
                ends[position] = _end(value)
            return value

        self._plan.evaluate(cut, leaves, numbers)
        self._last_segment.append(([ends[position] for position in self._positions], inputs))


def _end(value: Tensor) -> GradientEdge:
    """An edge that keeps `value`'s graph alive, as torch 2.8's edge to a Python node does not."""
    return get_gradient_edge(value.view_as(value))


def _through(segment: list, grads: Sequence[Any], layouts: list[Layout]) -> Sequence[Any]:
    """The gradients of a segment's inputs, which have those layouts.

    A segment is empty at first. Later it holds the output and the input edges of original steps,
    for a pass that does not record a graph and for one that does.
    """
    records = torch.is_grad_enabled()
    ends, inputs = segment[records] if segment else ((), ())
    given = zip(ends, grads, strict=True) if segment else ()
    pairs = [(out, grad) for out, grad in given if grad is not None]
    if not pairs:
        return _no_gradients(layouts)
    outputs, grads = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, inputs, grads, True, records, allow_unused=True)


def _no_gradients(layouts: list[Layout]) -> list:
    if not is_in_compiled_autograd():  # That adds up the gradients without looking for None.
        return [None] * len(layouts)
    return [torch.zeros((), dtype=t.dtype, device=t.device).expand(t.shape) for t in layouts]


class _Anchor(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: list, layouts: list, value: list[Tensor], *edges: Any) -> Tensor:
        ctx.segment, ctx.layouts = segment, layouts
        ctx.set_materialize_grads(False)
        return value[0]

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple:  # type: ignore[override]
        return None, None, None, *_through(ctx.segment, [grad], ctx.layouts)


class _Switch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: list, layouts: list, count: int, *tensors: Tensor) -> tuple:
        """The first `count` tensors are the rewrite's outputs. The others only lend their edges."""
        ctx.segment, ctx.layouts = segment, layouts
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple:
        of_outputs = _no_gradients(ctx.layouts[: len(grads)]) if ctx.segment else grads
        return (
            None,
            None,
            None,
            *of_outputs,
            *_through(ctx.segment, grads, ctx.layouts[len(grads) :]),
        )
