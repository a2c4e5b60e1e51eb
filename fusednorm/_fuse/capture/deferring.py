"""Decides whether a call is put off, and adds it to a bundle if so.

In capture/, a *site* is a call site: the place in the user's code that makes a call. It is not the
rewriter's `Site`. A site whose calls have led to a rewrite is *useful*. Any other gets a few tries
at starting a bundle, and after those its calls run at once.
"""

from typing import Any, NamedTuple

import torch

from ..._torch import checkpoints, internals, private
from . import ambient, forms
from .ambient import Ambient, Settings
from .bundles import Bundle
from .forms import Form
from .lazy import Lazy, hollow_out, ordinary
from .operations import FOR_INDUCTOR, Kind, Operation, describe
from .replay import Replay, is_in_nested_checkpoint
from .shortcuts import Decision, Deferral, call_site

# A loop over experts may have new shapes every time, and working out each form would be slow.
_MOST_TRIES_AT_A_SITE = 8


class Verdict(NamedTuple):
    result: Any  # `Decision.RUN` if the call has not been put off.
    shortcut: Any = None  # What to remember for equal calls, if it would hold for them too.


_RUN_THIS_TIME = Verdict(Decision.RUN)
_RUN_ALWAYS = Verdict(Decision.RUN, Decision.RUN)


class Deferrer:
    """The part of a tape that makes these decisions."""

    def __init__(self, tape: Any) -> None:
        self._tape, self._planner = tape, tape.planner
        self._settings: Any = None
        self.journal: Any = None  # That of the checkpoint which the tape is under now (replay.py).
        self._may_defer = False
        self.tries: dict[Any, int] = {}  # How often each site that has no lesson has been tried.

    def decide(
        self, operation: Operation, func: Any, args: tuple, kwargs: dict, has_lazy: bool,
        place: str | None = None, identity: Any = None,
    ) -> Verdict:  # fmt: skip
        """Puts the call off, or says that it must run now.

        A norm comes with its `place` in the report, and the `identity` by which a checkpoint's
        recomputation recognises it.
        """
        tape = self._tape
        if self._settings != (settings := ambient.current_settings()):
            self._change_settings(Settings(*settings))
        name = self.journal and self.journal.name(identity or call_site())
        if type(self.journal) is Replay:
            if not (has_lazy or name in self.journal.script):
                return _RUN_THIS_TIME
            return Verdict(
                self.journal.call(tape, name, *self._read(operation, func, args, kwargs))
            )
        if not self._may_defer:
            return _RUN_THIS_TIME

        starts = operation.starts_bundle(tape.compiles)
        if not (has_lazy or starts or self._may_begin_rotation(operation, args[0])):
            return _RUN_ALWAYS
        site = place or (call_site() if tape.is_exploring or self.tries or not has_lazy else None)
        if not has_lazy and self._is_given_up(site):
            return _RUN_THIS_TIME if site in self.tries else _RUN_ALWAYS
        form, tensors, numbers = self._read(operation, func, args, kwargs)
        if form is not None and form.is_idle:
            return Verdict(args[0], Decision.SKIP)
        bundles = self._bundles_to_join(tensors, form)
        if form is None or not self._is_worth_deferring(form, bundles):
            return _RUN_ALWAYS
        is_repeatable = True
        for index, tensor in enumerate(tensors):
            if type(tensor) is Lazy and tensor._step.owner not in bundles:
                tensors[index], is_repeatable = ordinary(tensor), False
        if not bundles:
            site = site or call_site()
            starts = starts or (form.cuts_heads and not tape.compiles)
            if not (starts and self._should_start(site, form)):
                return _RUN_THIS_TIME if has_lazy else _RUN_ALWAYS

        target = args[0] if form.is_in_place else None
        if form.is_in_place and type(tensors[0]) is not Lazy:
            form, is_repeatable = self._as_new_sum(form, args, kwargs, tensors), False
        if form is None or (form.is_in_place and not _may_modify(target, form)):
            return _RUN_THIS_TIME
        result, deferral = self._add(form, tensors, numbers, bundles, target, site, name, place)
        if not is_repeatable or site in self.tries or deferral is None:
            return Verdict(result)
        return Verdict(result, Decision.MERGE if len(bundles) > 1 else deferral)

    def _change_settings(self, settings: Settings) -> None:
        self._settings, replay = settings, self._tape.replay
        has_foreign_mode = settings.dispatch_modes and not internals.has_only_checkpoint_modes()
        # A selective checkpoint's mode must see the same calls in both passes. It does not see the
        # steps that are put off, and without gradients nothing records which those were.
        # Nor does its recomputation know what was put off in another checkpoint inside it.
        is_unrecorded = settings.dispatch_modes and (not settings.grad or is_in_nested_checkpoint())
        self._may_defer = not (
            has_foreign_mode or is_unrecorded or settings.is_transformed or replay
        )
        if not settings.grad:
            self.journal = None
        elif replay:
            self.journal = replay if replay.is_current() else None
        else:
            checkpoint = checkpoints.checkpoint_of(settings.hooks and settings.hooks[0])
            self.journal = checkpoint and self._tape.block.recording_for(checkpoint)

    def _may_begin_rotation(self, operation: Operation, x: Any) -> bool:
        is_candidate = not self._tape.compiles and type(x) is torch.Tensor and not x.is_nested
        return is_candidate and forms.may_cut_heads(operation.name, x.shape)

    def _is_given_up(self, site: Any) -> bool:
        """Whether calls from there have been tried often enough, and led to no rewrite."""
        tape = self._tape
        tried = len(tape.expected.idle_forms.get(site, ())) + self.tries.get(site, 0)
        return tried >= _MOST_TRIES_AT_A_SITE and site not in tape.useful_sites

    def _should_start(self, site: Any, form: Form) -> bool:
        """Whether a call that joins no bundle starts one. Other sizes or dtypes get a new try."""
        tape = self._tape
        if tape.compiles or site in tape.useful_sites:
            return True
        if form in tape.expected.idle_forms.get(site, ()) or self._is_given_up(site):
            return False
        self.tries[site] = self.tries.get(site, 0) + 1
        tape.learned.idle_forms.setdefault(site, set()).add(form)  # Unless it turns out useful.
        return True

    def _read(self, operation: Operation, func: Any, args: tuple, kwargs: dict) -> tuple:
        """The call's form or None, its tensors, and its numbers."""
        key = [func, self._settings.grad, *kwargs]
        tensors: list = []
        numbers: Any = [] if operation.name in forms.TAKE_NUMBERS else None
        if not forms.scan((*args, *kwargs.values()), key, tensors, numbers) or not tensors:
            return None, (), ()
        if private.is_any_autocast_enabled():
            key.append(ambient.autocast_dtype(tensors[0].device))
        return self._planner.form(tuple(key), operation, func, args, kwargs), tensors, numbers or ()

    def _bundles_to_join(self, tensors: list, form: Form | None) -> list[Bundle]:
        """Returns the lazies' bundles that have room, and the present settings and stream."""
        bundles: list[Bundle] = []
        stream = form and ambient.current_stream(form.results[0].device)
        for tensor in tensors:
            owner = tensor._step.owner if type(tensor) is Lazy else None
            if type(owner) is Bundle and owner not in bundles and owner.tape is self._tape:
                is_alike = (
                    owner.ambient.settings == self._settings and owner.ambient.stream == stream
                )
                if is_alike and form and owner.has_room_for(form, tensors):
                    bundles.append(owner)
        return bundles

    def _is_worth_deferring(self, form: Form, bundles: list[Bundle]) -> bool:
        compiles = self._tape.compiles
        # Most products are read as they are. Starting with one pays only if it needs casts.
        if form.kind is Kind.PRODUCT and not (bundles or form.autocast):
            return False
        if form.kind in FOR_INDUCTOR or form.kind is Kind.CONVOLUTION:
            # A selective checkpoint must see these, so that it can save their results.
            return not self._settings.dispatch_modes and (compiles or form.kind is Kind.CONVOLUTION)
        if form.kind is Kind.MOVE and not compiles:  # Only rotations and gates have these.
            recipes = [each.recipe for each in bundles]
            if len(form.parts) == 2 and any(
                r.steps[-1][0].kind is Kind.CONVOLUTION for r in recipes
            ):
                return True
            return form.cuts_heads or any(r.has_norm or r.reduces or r.cuts_heads for r in recipes)
        return True

    def _as_new_sum(self, form: Form, args: tuple, kwargs: dict, tensors: list) -> Form | None:
        """`h += r` as `h = h + r`, if nothing else can see h's memory. Then `h` turns lazy."""
        tape, h = self._tape, args[0]
        if form.name != "add" or h is not tensors[0] or id(h) not in tape.made:
            return None
        is_watched = h.retains_grad or h._backward_hooks or (h.requires_grad and h.is_leaf)
        is_read = any(each is h for each in tensors[1:]) or tape.is_reading(h)
        # A new sum would take its place in the graph, and its kind, from the present mode.
        keeps_kind = h.is_inference() == self._settings.inference and (
            self._settings.grad or not h.requires_grad
        )
        if is_watched or is_read or not keeps_kind or not internals.is_unshared(h):
            return None
        total = self._read(describe(torch.add), torch.add, args, kwargs)[0]
        if total is None or total.results[0][:3] != form.results[0][:3]:
            return None
        tape.fragile.rescue([internals.storage_of(h)])  # A recomputation does write to h.
        if (contents := hollow_out(h)) is None:
            return None
        tensors[0], tape.learned.adds_in_place = contents, True
        return total

    def _add(
        self, form: Form, tensors: list, numbers: Any, bundles: list[Bundle], target: Any,
        site: Any, name: Any, place: str | None,
    ) -> tuple[Any, Deferral | None]:  # fmt: skip
        tape, device = self._tape, form.results[0].device
        here = self._planner.shared(
            Ambient(self._settings, device, ambient.current_stream(device), form.autocast)
        )
        bundle = tape.merge(bundles) if bundles else tape.start_bundle(here, self.journal)
        bundle.ambient, position, known = here, len(bundle.lazies), len(bundle.leaves)
        result = bundle.add(form, tensors, numbers, target)
        if site is not None:
            bundle.sites[position] = site
        if name is not None:
            bundle.names[position] = name
        if place is None and position in bundle.recipe.norms:  # It is a root.
            bundle.places.append(tape.place_of_caller())
            return result, None
        if tape.trains and not self._settings.grad:
            if not bundles:
                tape.block.follow_reentrant_checkpoint()
            return result, None
        ids = [*map(id, tensors)]
        new_leaves = tuple(ids.index(id(leaf)) for leaf in bundle.leaves[known:])
        fields = tuple(numbers), tuple(form.results), form.is_in_place, form.returns_tuple
        return result, Deferral(bundle.recipe, here, new_leaves, *fields)


def _may_modify(lazy: Any, form: Form) -> bool:
    """Whether a write to the lazy can be put off, given the other lazies on the same memory."""
    owner, position, layout, _ = lazy._step
    steps = owner.recipe.steps
    if _is_view_of_leaf(steps, position):  # Other code can see that memory.
        return False
    # A view of it would keep it from turning into the very tensor that is written.
    is_viewed = any(each.is_view and sources[0] == position for each, sources in steps)
    if is_viewed and form.results[0].requires_grad:
        return False
    # Its base would not learn that it now needs a gradient.
    is_view = steps[position][0].is_view and not steps[position][0].is_in_place
    return not is_view or layout.requires_grad == form.results[0].requires_grad


def _is_view_of_leaf(steps: tuple, position: int) -> bool:
    while position >= 0 and steps[position][0].is_view:
        position = steps[position][1][0]
    return position < 0
