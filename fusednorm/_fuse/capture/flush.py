"""Runs a bundle: finds its rewrite, runs that, and turns its lazies into ordinary tensors."""

import functools
from contextlib import nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from ..._torch import checkpoints
from ..._torch.internals import storage_of
from .bundles import Bundle
from .lazy import fill, ordinary
from .leftovers import Leftovers
from .lessons import MODIFIED
from .saved import Boxes

_WRITTEN_UNSEEN = (
    "fusednorm.fuse: a tensor was modified in place, by TorchScript or another thread, while an "
    "earlier operation on it was still waiting to be fused. Use fusednorm.patch for this block."
)


class Flush(NamedTuple):
    """How a bundle runs. A shortcut may remember that for equal bundles."""

    plan: Any
    rewrite: Any
    demand: frozenset[int]  # The lesson that the rewrite was chosen by.
    next_rewrite: Any  # Takes what this call adds to that lesson, and chooses again.


def flush(tape: Any, bundle: Bundle, demanded: int | None, exposes: bool) -> None:
    """Runs the bundle. `demanded` is the position of the step whose values are needed now.

    With `exposes`, that step's lazy goes where the user may ask for its gradient. If no step is
    demanded, that holds for all of them.
    """
    lazies, found = tape.follower.look_up_flush(tape, bundle, demanded, exposes)
    if type(found) is Flush:
        _run(tape, bundle, found, lazies)
    else:
        found = _decide_and_run(tape, bundle, demanded, exposes, lazies, key=found)
    if found.plan.pattern is not None:
        tape.has_fused |= found.rewrite.is_fused
        tape.log.append((found.rewrite.outcomes, bundle.places, found.rewrite.without_norm))


def _decide_and_run(
    tape: Any, bundle: Bundle, demanded: int | None, exposes: bool, lazies: list, key: bytes | None
) -> Flush:
    for leaf, version in zip(bundle.leaves, bundle.versions, strict=True):
        if version >= 0 and leaf._version != version:
            raise RuntimeError(_WRITTEN_UNSEEN)
    recipe, ambient = bundle.recipe, bundle.ambient
    held = tuple(lazy is not None for lazy in lazies)
    # A compiled graph needs its saved tensors back with their strides, which hooks need not keep.
    has_users_hooks = ambient.settings.hooks and not bundle.journal
    compiles = tape.compiles and not (ambient.settings.dispatch_modes or has_users_hooks)
    # A norm that is written out has its eps among the numbers, so its plan holds only for those.
    kind = held, compiles, tuple(bundle.numbers) if recipe.has_root else None
    plan = recipe.plans.get(kind) or tape.planner.make_plan(recipe, kind)
    lesson = tape.expected.demands.get(plan.pattern)
    demand = lesson or frozenset()
    rewrite = plan.rewrite(demanded, exposes, lesson, compiles)
    is_current = ambient.is_current()
    with nullcontext() if is_current else ambient.restored():
        rewrite = rewrite.made_ready(bundle.leaves, bundle.numbers)
        flush = Flush(
            plan,
            rewrite,
            demand,
            lambda more: plan.rewrite(demanded, exposes, demand | more, compiles),
        )
        # If a write comes where none came before, autograd's own check of versions reports it.
        # Hooks switch that check off, so under them no lesson is trusted.
        is_known = plan.pattern in tape.expected.guarded and not ambient.settings.hooks
        is_fragile = rewrite.is_fragile and (not is_known or MODIFIED in demand)
        if is_fragile or bundle.journal:
            _run_with_care(tape, bundle, flush, lazies, is_fragile)
        else:
            _run(tape, bundle, flush, lazies)
            if is_current and rewrite.is_final:
                tape.remember(key, flush, (recipe, ambient))
    if plan.pattern is not None:
        tape.useful_sites.update(map(bundle.sites.get, rewrite.useful))
    if rewrite.observes:
        tape.learned.note(plan.pattern)
    return flush


def _run(tape: Any, bundle: Bundle, flush: Flush, lazies: list) -> None:
    """Runs a rewrite whose saved tensors nobody needs to know about."""
    rewrite, leaves, outputs = flush.rewrite, bundle.leaves, {}  # type: ignore[var-annotated]
    keep = outputs.setdefault if rewrite.collects else functools.partial(_fill_at, lazies)
    rewrite.run(keep, list(leaves) if rewrite.leftovers else leaves, bundle.numbers)
    if rewrite.leftovers or flush.plan.last_views:
        _hand_out(tape, bundle, flush, lazies, outputs)


def _fill_at(lazies: list, position: int, value: Tensor) -> Tensor:
    return fill(lazies[position], value)


def _run_with_care(tape: Any, bundle: Bundle, flush: Flush, lazies: list, is_fragile: bool) -> None:
    """Runs a rewrite that saves a fragile tensor, or that lies in a checkpoint."""
    plan, rewrite, journal, leaves = flush.plan, flush.rewrite, bundle.journal, bundle.leaves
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
    with boxes.hooks() if boxes else nullcontext():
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
    _hand_out(tape, bundle, flush, lazies, outputs)


def _hand_out(tape: Any, bundle: Bundle, flush: Flush, lazies: list, outputs: dict) -> None:
    """Deals with the lazies that the rewrite has not filled itself. `outputs` were held back."""
    plan = flush.plan
    if flush.rewrite.leftovers:
        owner = Leftovers(bundle, flush, lazies, bundle.leaves, outputs)
        tape.leftovers = [*(each for each in tape.leftovers if each.living()), owner]
    for position, value in outputs.items():
        fill(lazies[position], value)
    if plan.last_views:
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
