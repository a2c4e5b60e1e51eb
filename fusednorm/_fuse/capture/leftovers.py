"""The lazies that are still lazy after their bundle has been flushed.

Python often holds an intermediate result that a rewrite skips, in a variable that it never reads
again. Such a *leftover* stays lazy. If it is read after all, the original steps compute it then.
In training the user may also ask for its gradient, which switches.py provides for.
"""

import weakref
from typing import Any

from torch import Tensor

from ..._torch.internals import storage_of
from .lazy import Lazy, Step, fill
from .lessons import EXPOSED
from .switches import Switch, make_switch


class Leftovers:
    """The owner of one flushed bundle's leftovers.

    Each keeps, in its step, the rewrite's output if there is one, and otherwise a dict of the
    leaves that it is computed from. The other leaves can then be freed.
    """

    def __init__(
        self, bundle: Any, flush: Any, lazies: list, leaves: list, outputs: dict[int, Tensor]
    ) -> None:
        """`flush` is the `Flush` that has run. This takes the leftovers out of its `outputs`."""
        self._tape, self._ambient, self._numbers = bundle.tape, bundle.ambient, bundle.numbers
        self._places, self._flush, self._references = bundle.places, flush, []
        self._switch: Switch | None = None
        plan, rewrite = flush.plan, flush.rewrite
        if rewrite.hidden:
            self._switch = make_switch(plan, rewrite.hidden, leaves, outputs)
        for position in rewrite.leftovers:
            lazy = lazies[position]
            kept: Any = outputs.pop(position, None)
            if kept is None:
                kept = {slot: leaves[slot] for slot in plan.leaves_of(position)}
            lazy._step = tuple.__new__(Step, (self, position, lazy._step.layout, kept))
            self._references.append(weakref.ref(lazy))

    def living(self) -> list:
        return [
            lazy
            for reference in self._references
            if type(lazy := reference()) is Lazy and lazy._step.owner is self
        ]

    def readers_of(self, storages: set[int]) -> list:
        """The leftovers that could no longer be computed after a write to that memory."""

        def any_written(tensors: Any) -> bool:
            return not storages.isdisjoint(map(storage_of, tensors))

        lazies = self.living()
        if lazies and self._switch and any_written(self._switch.leaves):
            return lazies
        return [
            z for z in lazies if type(kept := z._step.kept) is dict and any_written(kept.values())
        ]

    def use(self, lazy: Any) -> Tensor:
        """An operation reads it. A sum stays lazy, and lends the operation the rewrite's output."""
        _, position, _, kept = lazy._step
        if position not in self._flush.demand:
            self._tape.learned.note(self._flush.plan.pattern, position)
        if is_lent(lazy):
            return kept
        self._turn_ordinary(lazy)
        return lazy

    def expose(self, lazy: Any) -> None:
        position = lazy._step.position
        flags = [EXPOSED] * self.is_hidden(position)
        self._tape.learned.note(self._flush.plan.pattern, position, *flags)
        self._turn_ordinary(lazy)

    def is_hidden(self, position: int) -> bool:
        return self._switch is not None and position in self._switch.hidden

    def _turn_ordinary(self, lazy: Any) -> None:
        (_, position, _, kept), flush = lazy._step, self._flush
        # What is computed late must not count towards a checkpoint, whose passes may differ in it.
        with self._ambient.with_hooks(None).restored():
            if self.is_hidden(position):
                self._throw_switch()
            elif type(kept) is dict:
                fill(lazy, flush.plan.evaluate_one(position, kept, self._numbers))
            else:
                fill(lazy, kept)
        if type(kept) is dict:  # The report is to show what the next call will do about that.
            learned = self._tape.learned.demands[flush.plan.pattern]
            self._tape.log.append((flush.next_rewrite(learned).outcomes, self._places, ()))

    def _throw_switch(self) -> None:
        switch: Any = self._switch
        lazies, fragile = {z._step.position: z for z in self.living()}, self._flush.rewrite.fragile
        # The leaves that the user could modify before backward are copied.
        leaves = [t.clone() if ~slot in fragile else t for slot, t in enumerate(switch.leaves)]
        switch.throw(
            lambda at, t: fill(lazies[at], t) if at in lazies else t, leaves, self._numbers
        )
        self._switch = None


def is_lent(value: Any) -> bool:
    """Whether it is a leftover that the rewrite wrote, and that stays lazy when it is read."""
    if type(value) is not Lazy:
        return False
    owner, position, _, kept = value._step
    return type(owner) is Leftovers and type(kept) is not dict and owner.is_hidden(position)
