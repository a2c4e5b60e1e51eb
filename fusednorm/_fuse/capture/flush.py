"""Runs a bundle: finds its rewrite, runs that, and turns its lazies into ordinary tensors."""

import functools
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from ..._torch import checkpoints
from ..._torch.internals import storage_of
from .bundles import Bundle
from .lazy import fill, ordinary
from .leftovers import Leftovers
from .lessons import MODIFIED
from .saved import Boxes

_AS_IT_IS = nullcontext()
_WRITTEN_UNSEEN = (
    "fusednorm.fuse: a tensor was modified in place, by TorchScript or another thread, while an "
    "earlier operation on it was still waiting to be fused. Use fusednorm.patch for this block."
)


def flush(tape: Any, bundle: Bundle, demanded: int | None, exposes: bool) -> None:
    """Runs the bundle. `demanded` is the position of the step whose values are needed now.

    With `exposes`, that step's lazy goes where the user may ask for its gradient. If no step is
    demanded, that holds for all of them.
    """
    for leaf, version in zip(bundle.leaves, bundle.versions, strict=True):
        if version >= 0 and leaf._version != version:
            raise RuntimeError(_WRITTEN_UNSEEN)
    recipe, ambient = bundle.recipe, bundle.ambient
    lazies = [reference() for reference in bundle.lazies]
    held = tuple([lazy is not None for lazy in lazies])
    # A compiled graph needs its saved tensors back with their strides, which hooks need not keep.
    has_users_hooks = ambient.settings.hooks and not bundle.journal
    compiles = tape.compiles and not (ambient.settings.dispatch_modes or has_users_hooks)
    # A norm that is written out has its eps among the numbers, so its plan holds only for those.
    key = held, compiles, tuple(bundle.numbers) if recipe.has_root else None
    plan = recipe.plans.get(key) or tape.planner.make_plan(recipe, key)
    demand = tape.expected.demands.get(plan.pattern)
    rewrite = plan.rewrite(demanded, exposes, demand, compiles)
    with _AS_IT_IS if ambient.is_current() else ambient.restored():
        rewrite = rewrite.made_ready(bundle.leaves, bundle.numbers)
        # If a write comes where none came before, autograd's own check of versions reports it.
        # Hooks switch that check off, so under them no lesson is trusted.
        is_known = plan.pattern in tape.expected.guarded and not ambient.settings.hooks
        is_fragile = rewrite.is_fragile and (not is_known or MODIFIED in (demand or ()))
        if is_fragile or rewrite.leftovers or bundle.journal:
            _run_with_care(tape, bundle, plan, rewrite, lazies, is_fragile)
        else:
            rewrite.run(lambda at, value: fill(lazies[at], value), bundle.leaves, bundle.numbers)
        if plan.last_views:
            _take_last_views(plan, lazies)
    if rewrite.leftovers:
        places = bundle.places

        def report_next_rewrite() -> None:
            learned = tape.learned.demands[plan.pattern] | (demand or frozenset())
            tape.note_outcomes(plan.rewrite(demanded, exposes, learned, compiles), places)

        tape.leftovers[-1].on_lesson = report_next_rewrite
    if plan.pattern is not None:
        tape.note_rewrite(bundle, plan, rewrite)


def _run_with_care(
    tape: Any, bundle: Bundle, plan: Any, rewrite: Any, lazies: list, is_fragile: bool
) -> None:
    """Runs a rewrite that skips a result, saves a fragile tensor, or lies in a checkpoint."""
    journal, leaves = bundle.journal, bundle.leaves
    outputs: dict[int, Tensor] = {}
    output_storages: dict[int, int] = {}

    def keep(position: int, value: Tensor) -> Tensor:
        if is_fragile:
            output_storages[position] = storage_of(value)
        if not rewrite.collects:
            return fill(lazies[position], value)
        return outputs.setdefault(position, value)

    leaf_storages = [*map(storage_of, leaves)] if is_fragile else []
    boxes = Boxes(bundle.ambient.settings.hooks) if is_fragile and not journal else None
    first_saved = journal and checkpoints.count_saved(journal.checkpoint)
    with boxes.hooks() if boxes else _AS_IT_IS:
        rewrite.run(keep, list(leaves) if rewrite.leftovers else leaves, bundle.numbers)

    unit = journal and journal.add(bundle, plan, rewrite, first_saved)
    if is_fragile:
        tape.learned.guarded.add(plan.pattern)
        fragile = rewrite.fragile_storages(leaf_storages, output_storages)
        if boxes:
            boxes.keep_only(fragile)
            tape.fragile.boxes.append(boxes)
        rescue = functools.partial(_rescue, tape, plan.pattern, bundle.places, boxes, unit)
        # A norm that took in nothing keeps its input as a patched one does, which the docs say.
        tape.fragile.add(fragile, rescue, from_the_caller=rewrite.is_fused)
    if rewrite.leftovers:
        owner = Leftovers(tape, plan, bundle.ambient, bundle.numbers)
        if rewrite.anchored:
            owner.anchor(rewrite.anchored, leaves, outputs, rewrite.fragile)
        for position in rewrite.leftovers:
            owner.adopt(lazies[position], leaves, outputs.pop(position, None))
        tape.leftovers = [*filter(Leftovers.living, tape.leftovers), owner]
    for position, value in outputs.items():
        fill(lazies[position], value)


def _take_last_views(plan: Any, lazies: list) -> None:
    values = {base: ordinary(lazies[base]) for base in plan.last_views.values()}
    for position in plan.last_views:
        view = plan.forms[position].run([values[plan.sources[position][0]]], ())
        values[position] = view if lazies[position] is None else fill(lazies[position], view)


def _rescue(
    tape: Any, pattern: Any, places: list[str], boxes: Boxes | None, unit: Any, storage: int
) -> None:
    """Copies a fragile tensor that may be modified, and teaches later calls to expect that."""
    tape.learned.note(pattern, MODIFIED)
    tape.useful_sites.update(places)  # Even a norm with no neighbours must then be put off.
    if boxes:
        boxes.copy(storage)
    if unit:
        unit.copies = True
