"""The lazies that are still lazy after their bundle has been flushed.

Python often holds an intermediate result that a rewrite skips, in a variable that it never reads
again. Such a *leftover* stays lazy. If it is read after all, the original steps compute it then.

In training that is not enough. The user may ask for a leftover's gradient, which must include the
path through the rewritten steps, and autograd cannot add an edge later. The same holds for the sum
of a fused add, whose node hides the path through the norm. So each of them gets an *anchor*, an
idle node of its own, and the rewrite's outputs pass through a *switch* that has an edge to every
anchor. Normally the switch hands its gradients to the rewrite. Once a leftover is exposed, the
original steps are run again from anchor to anchor, and the gradients flow through those instead.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ..._torch.internals import is_in_compiled_autograd, storage_of
from .ambient import Ambient
from .forms import Layout
from .lazy import Lazy, Step, fill
from .lessons import EXPOSED


def _through(segment: list, grads: Sequence[Any], layouts: list[Layout]) -> Sequence[Any]:
    """The gradients of a segment's inputs, which have those layouts.

    A segment is empty at first, and later holds the output and the input edges of original steps.
    """
    given = zip(segment[0], grads, strict=True) if segment else ()
    pairs = [(out, grad) for out, grad in given if grad is not None]
    if not pairs:
        return _no_gradients(layouts)
    outputs, grads = zip(*pairs, strict=True)
    records = torch.is_grad_enabled()
    return torch.autograd.grad(outputs, segment[1], grads, True, records, allow_unused=True)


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


class _Kept(NamedTuple):
    """What a leftover holds on to: the rewrite's output, or else the leaves to compute it from."""

    value: Tensor | None
    leaves: dict[int, Tensor]


class Leftovers:
    """The owner of one flushed bundle's leftovers."""

    def __init__(self, tape: Any, plan: Any, ambient: Ambient, numbers: list) -> None:
        self._tape, self._plan, self._numbers = tape, plan, numbers
        self.on_lesson: Callable[[], None] | None = None  # Called when a skipped result is needed.
        self._ambient = ambient
        self._lazies: list[Any] = []  # Weak references.
        self._leaves: list = []
        self._fragile: set[int] = set()  # As sources.
        self._anchors: dict[int, tuple[Tensor, list]] = {}  # With their segments, by position.
        self._switch: tuple[list[int], list] | None = None  # Its outputs' positions and segment.

    def adopt(self, lazy: Any, leaves: list, value: Tensor | None) -> None:
        """The lazy keeps only the leaves that it needs, so that the others can be freed."""
        _, position, layout, _ = lazy._step
        needed = self._plan.leaves_of(position) if value is None else ()
        lazy._step = Step(self, position, layout, _Kept(value, {n: leaves[n] for n in needed}))
        self._lazies.append(weakref.ref(lazy))

    def anchor(
        self, anchored: list[int], leaves: list, outputs: dict[int, Tensor], fragile: set[int]
    ) -> None:
        """Gives those positions their anchors, and sends `outputs` through the switch, in place."""
        self._leaves, self._fragile = leaves, fragile
        slots = [slot for slot, leaf in enumerate(leaves) if leaf.requires_grad]
        edges, layouts = [leaves[n] for n in slots], [self._plan.leaf_layouts[n] for n in slots]
        for position in anchored:
            layout = self._plan.forms[position].results[0]
            if position in outputs:
                value = outputs[position].detach()
            else:  # It has one element of memory until it is needed.
                shape, _, dtype, device, _ = layout
                value = torch.empty_strided(shape, [0] * len(shape), dtype=dtype, device=device)
            segment: list = []
            edges.append(_Anchor.apply(segment, layouts, [value], *edges))
            layouts = [*layouts, layout]
            self._anchors[position] = edges[-1], segment
        positions, segment = [at for at, out in outputs.items() if out.requires_grad], []
        layouts = [self._plan.forms[at].results[0] for at in positions] + layouts
        tensors = *map(outputs.get, positions), *edges
        switched = _Switch.apply(segment, layouts, len(positions), *tensors)
        outputs.update(zip(positions, switched, strict=True))
        self._switch = positions, segment

    def living(self) -> list:
        lazies = (reference() for reference in self._lazies)
        return [lazy for lazy in lazies if type(lazy) is Lazy and lazy._step.owner is self]

    def readers_of(self, storages: set[int]) -> list:
        """The leftovers that could no longer be computed after a write to that memory."""
        lazies = self.living()
        if lazies and any(storage_of(leaf) in storages for leaf in self._leaves):
            return lazies
        return [
            z
            for z in lazies
            if any(storage_of(t) in storages for t in z._step.kept.leaves.values())
        ]

    def use(self, lazy: Any) -> Tensor:
        """An operation reads it. A sum stays lazy, and lends the operation the rewrite's output."""
        step = lazy._step
        self._tape.learned.note(self._plan.pattern, step.position)
        if step.kept.value is None or step.position not in self._anchors:
            self._turn_ordinary(lazy)
            return lazy
        return step.kept.value

    def expose(self, lazy: Any) -> None:
        position = lazy._step.position
        is_anchored = position in self._anchors
        self._tape.learned.note(self._plan.pattern, position, *[EXPOSED] * is_anchored)
        self._turn_ordinary(lazy)

    def _turn_ordinary(self, lazy: Any) -> None:
        step = lazy._step
        # What is computed late must not count towards a checkpoint, whose passes may differ in it.
        with self._ambient.with_hooks(None).restored():
            if step.position in self._anchors:
                self._throw_switch()
            elif step.kept.value is not None:
                fill(lazy, step.kept.value)
            else:
                fill(lazy, self._plan.evaluate_one(step.position, step.kept.leaves, self._numbers))
        if step.kept.value is None and self.on_lesson:
            self.on_lesson()

    def _throw_switch(self) -> None:
        """Turns every anchored lazy into its anchor, and builds the segments between them."""
        anchors = {position: anchor for position, (anchor, _) in self._anchors.items()}
        for lazy in self.living():
            if (position := lazy._step.position) in anchors:
                anchors[position] = fill(lazy, anchors[position])
        positions, last_segment = self._switch  # type: ignore[misc]
        # Each segment has inputs of its own, at which its gradients stop. Those that the user could
        # modify before backward are copies.
        leaves = [
            leaf.clone() if ~slot in self._fragile else leaf.view_as(leaf)
            for slot, leaf in enumerate(self._leaves)
        ]
        inputs, ends = [get_gradient_edge(leaf) for leaf in leaves if leaf.requires_grad], {}

        def cut(position: int, value: Tensor) -> Tensor:
            if position in anchors:
                self._anchors[position][1][:] = [get_gradient_edge(value)], list(inputs)
                if position not in positions:
                    anchors[position].data = value.detach().clone()
                value = anchors[position].clone()
                inputs.append(get_gradient_edge(value))
            if position in positions:
                ends[position] = get_gradient_edge(value)
            return value

        self._plan.evaluate(cut, leaves, self._numbers)
        last_segment[:] = [ends[position] for position in positions], inputs
        self._anchors, self._leaves = {}, []
