"""Makes the recomputation of a non-reentrant checkpoint save what its forward pass saved.

When a bundle is flushed depends on who looks at it, and a hook may look in one pass only. So the
recomputation decides nothing. Forward writes down each bundle that it ran, with the positions of
the tensors that it saved. The recomputation puts off exactly those steps, runs the same rewrite as
soon as they have all been called, and hands the saved tensors over in forward's order.

A result that stayed lazy in forward may be an ordinary tensor in the recomputation. So nothing that
the checkpoint can see may depend on whether a tensor is lazy.

A step is recognised in the other pass by its call site, and by how often that was reached before.
"""

import dataclasses
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..._torch import checkpoints, internals, private
from ..._torch.internals import storage_of
from .ambient import Ambient, Settings, current_settings, current_stream
from .forms import Form
from .lazy import Lazy, Step, fill, make_lazy, ordinary
from .operations import SHARED_CAST
from .saved import copy_of
from .shortcuts import Decision


@dataclasses.dataclass(eq=False)
class Unit:
    """A bundle as forward ran it."""

    plan: Any
    rewrite: Any
    numbers: list
    count_calls: int
    first_saved: int
    copies: bool = False  # Whether forward found that a fragile tensor is modified (saved.py).


Script = dict[Any, tuple[Unit, int]]  # From a step's name to its unit and its position there.


class Log:
    """What one checkpoint's forward pass did in fused blocks. It holds no tensors."""

    def __init__(self) -> None:
        self.scripts: list[Script | None] = []  # For each call of a block; None if it was patched.
        self.reserved: set[int] = set()  # The positions of the tensors that units saved.
        # If the checkpoint lies inside a block: runs a function under that block's tape.
        self.under_tape: Callable | None = None

    @staticmethod
    def of(checkpoint: Any) -> "Log":
        if not hasattr(checkpoint, "fusednorm_log"):
            checkpoint.fusednorm_log = Log()
            checkpoints.wrap_recomputation(checkpoint, checkpoint.fusednorm_log._around)
        return checkpoint.fusednorm_log

    def _around(self, recompute: Callable) -> Callable:
        def recompute_alike(*args: Any) -> None:
            order = SavingOrder(self)
            with order.hooks():
                if self.under_tape:
                    self.under_tape(order, recompute, args)
                else:
                    recompute(*args)

        return recompute_alike


class SavingOrder:
    """Stands between a recomputation and its checkpoint's hook."""

    def __init__(self, log: Log) -> None:
        self.scripts = iter(log.scripts)
        self._checkpoints_hook = checkpoints.current_pack_hook()
        self._free = (at for at in itertools.count() if at not in log.reserved)
        self._waiting: dict[int, Tensor] = {}
        self._next = 0
        self._collected: list[Tensor] | None = None

    def hooks(self) -> Any:
        def pack(tensor: Tensor) -> Tensor:
            if self._collected is None:
                self.hand_over(next(self._free), [tensor.detach()])
            else:
                self._collected.append(tensor.detach())
            return tensor.detach()

        vars(pack).update(vars(self._checkpoints_hook), saving_order=self)
        return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)

    @contextmanager
    def collecting(self) -> Iterator[list[Tensor]]:
        """Holds back what is saved meanwhile."""
        outer, self._collected = self._collected, []
        try:
            yield self._collected
        finally:
            self._collected.clear()
            self._collected = outer

    def hand_over(self, first: int, tensors: list[Tensor]) -> None:
        """After the last tensor, the checkpoint's hook raises to end the recomputation."""
        self._waiting.update(enumerate(tensors, first))
        while self._next in self._waiting:
            self._next += 1
            self._checkpoints_hook(self._waiting.pop(self._next - 1))


class Journal:
    """One call of a block under one checkpoint, in either pass."""

    def __init__(self, script: Script) -> None:
        self.script = script
        self._visits: Counter = Counter()

    def name(self, site: Any) -> Any:
        self._visits[site] += 1
        return site, self._visits[site]


class Recording(Journal):
    """Forward's journal, which writes each bundle that runs into the script."""

    def __init__(self, checkpoint: Any) -> None:
        super().__init__({})
        self.checkpoint, self.log = checkpoint, Log.of(checkpoint)

    def add(self, bundle: Any, plan: Any, rewrite: Any, first_saved: int) -> Unit:
        count_calls = len(bundle.names.keys() - plan.last_views)
        unit = Unit(plan, rewrite, bundle.numbers, count_calls, first_saved)
        self.script.update((name, (unit, position)) for position, name in bundle.names.items())
        self.log.reserved.update(range(first_saved, checkpoints.count_saved(self.checkpoint)))
        return unit


class Replay(Journal):
    """The recomputation's journal, which puts off the steps that the script names."""

    def __init__(self, script: Script, order: SavingOrder) -> None:
        super().__init__(script)
        self.order = order
        self.repeats: dict[Unit, Repeat | None] = {}  # None once it has run.

    def is_current(self) -> bool:
        return getattr(checkpoints.current_pack_hook(), "saving_order", None) is self.order

    def call(self, tape: Any, name: Any, form: Form | None, tensors: list, numbers: Any) -> Any:
        """Puts the call off if forward did. Otherwise it returns `Decision.RUN`."""
        unit, position = self.script.get(name, (None, 0))
        if form is None or unit is None:
            return tensors[0] if form and form.is_idle else Decision.RUN
        if position in unit.plan.last_views:  # A selective checkpoint did not see it in forward.
            with internals.without_dispatch_modes():
                return form.run([*map(ordinary, tensors)], numbers)
        recorded = unit.plan.forms[position]
        if [each.shape for each in form.inputs] != [each.shape for each in recorded.inputs]:
            return Decision.RUN  # The checkpoint will say that the passes differ.
        if unit not in self.repeats:
            device, settings = recorded.results[0].device, Settings(*current_settings())
            here = Ambient(settings, device, current_stream(device), unit.plan.autocast)
            self.repeats[unit] = Repeat(tape, self, unit, here)
            tape.bundles.append(self.repeats[unit])
        repeat = self.repeats[unit]
        if repeat is None:
            return Decision.RUN
        repeat.names[position] = name
        return repeat.call(position, form, tensors, numbers)


class Repeat:
    """A unit whose steps are being called again. It owns their lazies."""

    def __init__(self, tape: Any, replay: Replay, unit: Unit, ambient: Ambient) -> None:
        self._tape, self._replay, self._unit, self._ambient = tape, replay, unit, ambient
        self._leaves: list = [None] * unit.plan.count_leaves
        self._numbers = list(unit.numbers)
        self._lazies: dict[int, Any] = {}  # Weak references, by position.
        self._called: list[int] = []
        self.names: dict[int, Any] = {}  # As a bundle's.
        self._missing = unit.count_calls
        self._is_disturbed = False  # Something has read a lazy that forward did not read so soon.

    def call(self, position: int, form: Form, tensors: list, numbers: Any) -> Any:
        """Takes one of the unit's steps."""
        plan = self._unit.plan
        self._numbers[plan.number_slices[position]] = numbers
        for index, source in enumerate(plan.sources[position]):
            if source < 0:
                self._leaves[~source] = tensors[index] = ordinary(tensors[index])
        if form.is_in_place and (source := plan.sources[position][0]) < 0:
            # Forward took `h += r` for a new sum. Here other tensors may share h's memory.
            with internals.without_dispatch_modes():
                self._leaves[~source] = tensors[0].clone()
            self.use(None)
        if self._is_disturbed:
            with self._ambient.restored(), self._replay.order.collecting():
                result = form.run([*map(ordinary, tensors)], numbers)
        else:
            parts = range(position + 1, position + 1 + len(form.parts))
            self._called += [position, *parts]
            target = tensors[0] if form.is_in_place else None
            lazies = tuple(self._lazy_at(at, target) for at in parts or [position])
            result = lazies if parts else lazies[0]
        self._missing -= 1
        if not self._missing:
            self.flush()
        return result

    def count_aliases(self, position: int) -> int:
        """For how many products forward cast that step's result (narrowing.py)."""
        steps = zip(self._unit.plan.forms, self._unit.plan.sources, strict=True)
        casts = (f for f, sources in steps if f.name == SHARED_CAST.name and sources == (position,))
        return next((len(cast.parts) for cast in casts), 1)

    def _lazy_at(self, position: int, target: Any) -> Lazy:
        if target is not None:
            del self._lazies[target._step.position]
        lazy = make_lazy() if target is None else target
        lazy._step = Step(self, position, self._unit.plan.forms[position].results[0])
        self._lazies[position] = weakref.ref(lazy)
        return lazy

    def _keep(self, position: int, value: Tensor) -> Tensor:
        lazy = position in self._lazies and self._lazies[position]()
        return fill(lazy, value) if type(lazy) is Lazy else value

    def reads(self, storages: set[int]) -> bool:
        return any(leaf is not None and storage_of(leaf) in storages for leaf in self._leaves)

    def flush(self) -> None:
        """Runs the unit. A step that only forward's hook called is made up from the others."""
        unit, order = self._unit, self._replay.order
        self._tape.bundles.remove(self)
        self._replay.repeats[unit] = None
        if any(leaf is None for leaf in self._leaves):
            return  # The checkpoint will say that the passes differ.
        outputs: dict[int, int] = {}

        def keep(position: int, value: Tensor) -> Tensor:
            outputs[position] = storage_of(value)
            return self._keep(position, value)

        self._tape.has_fused |= unit.rewrite.is_fused
        with self._ambient.restored(), order.collecting() as collected:
            unit.rewrite.run(keep, list(self._leaves), self._numbers)
            saved = list(collected)
        if unit.copies:
            fragile = unit.rewrite.fragile_storages([*map(storage_of, self._leaves)], outputs)
            saved = [copy_of(t) if storage_of(t) in fragile else t for t in saved]
        self._tape.leftovers = [*(each for each in self._tape.leftovers if each.living()), self]
        order.hand_over(unit.first_saved, saved)

    def living(self) -> list:
        """Once the unit has run, this and `readers_of` answer as `Leftovers` do."""
        return [lazy for reference in self._lazies.values() if type(lazy := reference()) is Lazy]

    def readers_of(self, storages: set[int]) -> list:
        return self.living() if self.reads(storages) else []

    def use(self, lazy: Any) -> Tensor:
        """Gives a lazy its values early: the steps so far run as written, and save nothing."""
        self._is_disturbed = True
        with self._ambient.restored(), self._replay.order.collecting():
            self._unit.plan.evaluate(self._keep, list(self._leaves), self._numbers, self._called)
        return lazy

    expose = use


def recomputation_in_progress() -> tuple[bool, Any]:
    """Whether the caller is being recomputed, and its `SavingOrder` if forward left a log."""
    hook = private.saved_tensor_hooks(False)
    order = hook and getattr(hook[0], "saving_order", None)
    return bool(order or (hook and checkpoints.is_recomputation(hook[0]))), order


def is_in_nested_checkpoint() -> bool:
    """Whether the innermost saved-tensor hooks lie inside a checkpoint, in either of its passes."""
    if (innermost := private.saved_tensor_hooks(False)) is None:
        return False
    internals.pop_saved_tensor_hooks()
    try:
        outer = checkpoints.checkpoint_of(checkpoints.current_pack_hook())
        return outer is not None or recomputation_in_progress()[0]
    finally:
        internals.push_saved_tensor_hooks(*innermost)
