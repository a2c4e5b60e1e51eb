"""Decides how a bundle runs, and remembers it.

A `Plan` is a bundle's steps at their exact sizes. Plans with one miniature share a `Pattern`, which
holds the programs that the rewriter made for it. A `Rewrite` is such a program, fitted to one plan
and to the results that are wanted from it.
"""

import copy
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from . import graph, miniature
from .capture import forms
from .capture.ambient import CPU, Ambient, autocast_as, unobserved, unwatched
from .capture.bundles import Recipe
from .capture.forms import Form, Layout
from .capture.lessons import EXPOSED
from .capture.operations import FOR_INDUCTOR, Kind, Operation

# It is called with each result and its position, and returns the tensor that later steps read.
Keep = Callable[[int, Tensor], Tensor]
# A server may meet new sizes for ever. These hold no tensors, and are quick to work out again.
_MOST_FORMS, _MOST_PATTERNS = 2**14, 2**10
_HEAVY = (Kind.PRODUCT, Kind.CONVOLUTION)


def _remember(cache: dict, limit: int, key: Any, value: Any) -> Any:
    if len(cache) >= limit:
        cache.clear()
    return cache.setdefault(key, value)


class Planner:
    """Holds the forms, recipes and patterns that all the blocks of one fused model share."""

    def __init__(self, uses_inductor: bool) -> None:
        self.uses_inductor = uses_inductor
        self.deferred_kinds = set(Kind) - {Kind.OTHER, *(() if uses_inductor else FOR_INDUCTOR)}
        self.empty_recipe = Recipe()  # Every other recipe, and so every plan, hangs from this one.
        self._forms: dict[tuple, Form | None] = {}
        self._patterns: dict[tuple, Pattern] = {}
        self._ambients: dict[Ambient, Ambient] = {}

    def form(self, key: tuple, operation: Operation, func: Any, args: tuple, kwargs: dict) -> Any:
        if key not in self._forms:
            if len(self._forms) >= _MOST_FORMS:
                self._forms, self.empty_recipe = {}, Recipe()
            return self._forms.setdefault(key, forms.work_out(operation, func, args, kwargs))
        return self._forms.get(key)

    def shared(self, ambient: Ambient) -> Ambient:
        """One object for equal ones, which a shortcut knows by its address. Hooks are not kept."""
        if ambient.settings.hooks:
            return ambient
        return self._ambients.get(ambient) or _remember(
            self._ambients, _MOST_PATTERNS, ambient, ambient
        )

    def make_plan(self, recipe: Recipe, key: tuple) -> "Plan":
        """The key says which results Python holds, whether to compile, and any fixed numbers."""
        held, compiles, numbers = key
        has_other_work = recipe.may_hold_stage or recipe.may_take_bias
        may_fuse = recipe.has_norm or recipe.has_root or has_other_work
        with unwatched():
            plan = Plan(recipe, held, may_fuse or compiles)
            if plan.live and (may_fuse or (compiles and plan.is_worth_compiling)):
                shrunk = miniature.shrink(plan, may_fuse)
                likeness = plan.likeness(shrunk), numbers
                plan.pattern = self._patterns.get(likeness) or _remember(
                    self._patterns, _MOST_PATTERNS, likeness, Pattern(shrunk, numbers)
                )
        if plan.pattern is None:
            plan = Plan(recipe, held, looks_inside=False)
        return _remember(recipe.plans, _MOST_PATTERNS, key, plan)


class Pattern:
    """The programs for all the plans that differ only in sizes that the miniature replaces."""

    def __init__(self, shrunk: miniature.Miniature, numbers: tuple | None) -> None:
        self._shrunk, self._numbers = shrunk, numbers
        self._programs: dict[graph.Request, graph.Program] = {}

    def program(self, plan: "Plan", request: graph.Request) -> graph.Program:
        if request not in self._programs:
            with unobserved(), autocast_as(CPU, None):
                self._programs[request] = graph.make_program(
                    plan, self._shrunk, self._numbers, request
                )
        return self._programs[request]


class Plan:
    """A recipe, with the set of its results that Python still holds at the flush."""

    def __init__(self, recipe: Recipe, held: tuple[bool, ...], looks_inside: bool) -> None:
        self.forms: list[Form] = [form for form, _ in recipe.steps]
        self.sources: list[tuple[int, ...]] = [sources for _, sources in recipe.steps]
        self.norms, self.may_hold_stage = recipe.norms, recipe.may_hold_stage
        self.held = frozenset(itertools.compress(itertools.count(), held))  # By Python.
        self.autocast = self.forms[-1].autocast  # The bundle is flushed under its last step's.
        self.pattern: Pattern | None = None
        self.leaf_layouts: dict[int, Layout] = {
            ~source: layout
            for form, sources in zip(self.forms, self.sources, strict=True)
            for source, layout in zip(sources, form.inputs, strict=False)
            if source < 0
        }
        self.count_leaves = len(self.leaf_layouts)
        bounds = itertools.accumulate((form.count_numbers for form in self.forms), initial=0)
        self.number_slices = [slice(*pair) for pair in itertools.pairwise(bounds)]
        self.memory: list[int] = []  # For each step, the one that allocated its result.
        for position, form in enumerate(self.forms):
            self.memory.append(
                self.memory_of(self.sources[position][0]) if form.is_view else position
            )
        self._writes = [at for at, form in enumerate(self.forms) if form.is_in_place]
        self.last_views = self._find_last_views() if looks_inside and not self._writes else {}
        self.held = self.held.difference(self.last_views)
        self.live = self.ancestors([*self.held, *self._writes])
        # The results that Python holds and that other steps read too.
        self.interior = self.held & {source for at in self.live for source in self.sources[at]}
        self._leaves_of: dict[int, set[int]] = {}
        self._rewrites: dict[tuple, Rewrite] = {}

    def _find_last_views(self) -> dict[int, int]:
        """The steps that only take views of a result that Python holds, each with that result.

        They are run after the rewrite, on its finished outputs, which spares it results that alias.
        """
        views = {at for at, form in enumerate(self.forms) if form.is_view}
        computed = {*self.ancestors(self.held)} - views
        views -= {*self.ancestors(computed)}
        found: dict[int, int] = {}
        for position in self.ancestors(self.held):
            base = self.sources[position][0]
            if position in views and (base in found or base in self.held):
                found[position] = found.get(base, base)
        return found

    def memory_of(self, source: int) -> int:
        return source if source < 0 else self.memory[source]

    def ancestors(self, positions: Iterable[int]) -> list[int]:
        """Returns those positions and all the steps that they depend on, in order."""
        found = set(positions)
        for position in reversed(range(len(self.forms))):
            if position in found:
                found.update(source for source in self.sources[position] if source >= 0)
        return sorted(found)

    def leaves_of(self, position: int) -> set[int]:
        return self._leaves_of.get(position) or self._leaves_of.setdefault(
            position, {~s for at in self.ancestors([position]) for s in self.sources[at] if s < 0}
        )

    def trains(self, position: int) -> bool:
        return self.forms[position].results[0].requires_grad

    @property
    def is_worth_compiling(self) -> bool:
        """Inductor gains by merging kernels, or under autocast by sharing the products' casts."""
        kernels = [
            form for at in self.live if not (form := self.forms[at]).is_view or form.is_in_place
        ]
        light = sum(form.kind not in _HEAVY for form in kernels)
        has_bias_to_merge = any(form.kind is Kind.CONVOLUTION for form in kernels)
        return light > 1 or (
            len(kernels) > 1 and bool(self.autocast or (light and has_bias_to_merge))
        )

    def likeness(self, shrunk: miniature.Miniature) -> tuple:
        """Returns the key of the plan's pattern, which holds all that the rewriter may look at."""

        def without_sizes(layout: Layout) -> tuple:
            return layout.order, *layout[2:]

        steps = []
        for position in self.live:
            form = self.forms[position]
            reads_sizes = position not in shrunk.opaque and form.kind is not Kind.RESHAPE
            facts = (
                form.signature,
                form.norm,
                form.is_view,
                tuple(form.sizes) if reads_sizes else None,
            )
            results = tuple(map(without_sizes, form.results))
            steps.append((position, self.sources[position], *facts, results))
        leaves = tuple(map(without_sizes, self.leaf_layouts.values()))
        shapes = tuple(shrunk.shapes.items())
        return tuple(steps), leaves, shapes, shrunk.opaque, shrunk.suit_rows, self.held

    def evaluate(self, keep: Keep, leaves: Any, numbers: list, positions: Any = None) -> Any:
        """Runs the steps as they were written, and returns the last one's result."""
        positions = self.live if positions is None else positions
        last_reader = {source: at for at in positions for source in self.sources[at]}
        values: dict[int, Any] = {}
        for at in positions:
            inputs = [
                leaves[~source] if source < 0 else values[source] for source in self.sources[at]
            ]
            values[at] = keep(at, self.forms[at].run(inputs, numbers[self.number_slices[at]]))
            for source in self.sources[at]:
                if last_reader[source] == at:
                    values.pop(source, None)
        return values[positions[-1]] if positions else None

    def evaluate_one(self, position: int, leaves: Any, numbers: list) -> Tensor:
        return self.evaluate(lambda at, value: value, leaves, numbers, self.ancestors([position]))

    def rewrite(
        self, demanded: int | None, exposes: bool, demand: Any, compiles: bool
    ) -> "Rewrite":
        """`demanded` and `exposes` are as for `flush`. `demand` is the lesson, if there is one."""
        key = demanded, exposes, demand, compiles
        if key not in self._rewrites:
            if self.pattern is None:
                self._rewrites[key] = Rewrite(self)
            else:
                request, observes = self._request(demanded, exposes, demand, compiles)
                self._rewrites[key] = Rewrite(self, self.pattern.program(self, request), observes)
        return self._rewrites[key]

    def _holds_aliases(self) -> bool:
        """Whether a result that Python holds shares elements with another, or with a leaf.

        The parts of one split share none.
        """
        if any(self.memory[at] < 0 for at in self.held):
            return True
        wholes = {self.sources[at][0] if self.forms[at].name == "part" else at for at in self.held}
        return len({self.memory[at] for at in wholes}) < len(wholes)

    def _request(self, demanded: int | None, exposes: bool, demand: Any, compiles: bool) -> tuple:
        """What to ask of the rewriter, and whether this run finds out which results are read."""
        needed = {demanded} if demanded is not None else self.held if exposes else set()
        wanted = self.held & {
            *self.held - self.interior,
            *needed,
            *self.last_views.values(),
            *(demand or ()),
        }
        is_exposed = EXPOSED in (demand or ()) or (
            exposes and any(map(self.trains, self.interior & needed))
        )
        # A switch cannot follow a write, or a result that shares another's memory.
        is_entangled = bool(self._writes) or self._holds_aliases()
        is_exact = any(map(self.trains, self.interior)) and (is_exposed or is_entangled)
        if is_exact or self._writes:
            wanted = self.held
        shared = {self.memory[position] for position in wanted}
        wanted = frozenset(position for position in self.held if self.memory[position] in shared)
        compiles = compiles and self.is_worth_compiling and not is_exact
        # An output that nobody reads costs a compiled graph a pass, and in backward another.
        observes = compiles and demand is None and wanted != self.held
        return graph.Request(wanted, is_exact, compiles and not observes), observes


class Rewrite:
    """Without a program, it runs the steps as they were written.

    Attributes:
        leftovers: The positions of the lazies that stay lazy (capture/leftovers.py).
        hidden: Those of them whose gradients need a switch (capture/switches.py).
        is_final: Whether equal bundles can run it again without asking.
        collects: Whether the outputs must be gathered before any lazy can be given its values.
    """

    def __init__(
        self, plan: Plan, program: graph.Program | None = None, observes: bool = False
    ) -> None:
        self._plan, self._program, self.observes = plan, program, observes
        self.leftovers: frozenset[int] = frozenset()
        self.hidden: list[int] = []
        self.is_final = not observes
        self.collects = self.is_fused = self.is_fragile = False
        if program is None:
            return
        self.outcomes, self.useful, self.is_fused = (
            program.outcomes,
            program.useful,
            program.is_fused,
        )
        self.without_norm = program.without_norm
        self._function, self.fragile = program.function, program.fragile
        self._sizes = [read(plan) for read in program.size_readers]
        self._compiled: dict[tuple, Rewrite] | None = {} if program.compiler else None
        self.is_fragile = bool(program.fragile) and any(map(plan.trains, program.outputs))
        self.leftovers = plan.held - set(program.outputs)
        # Autograd sees no path from these results to the later steps.
        is_one_node = observes or program.compiler is not None
        unseen = self.leftovers | (plan.interior if is_one_node else program.bypassed & plan.held)
        if any(map(plan.trains, unseen)):
            self.hidden = sorted(filter(plan.trains, plan.interior))
        self.leftovers |= {*self.hidden, *(plan.interior if observes else ())}
        self.collects = observes or bool(self.hidden)

    def made_ready(self, leaves: list[Tensor], numbers: list) -> "Rewrite":
        """Returns the rewrite to run now, compiled if need be. It always runs the same code."""
        program = self._program
        if program is None or program.compiler is None or self._compiled is None:
            return self
        key = tuple(numbers)
        if key not in self._compiled:
            ready = copy.copy(self)
            function, problem = program.compiler.compile(leaves, numbers, self._sizes)
            if function is None:  # The graph runs as it is, and the next call asks again.
                ready.is_final = False
                ready.outcomes = [(at, o._replace(reason=problem)) for at, o in self.outcomes]
                return ready
            ready._function, ready.is_fused = function, True
            _remember(self._compiled, _MOST_PATTERNS, key, ready)
        return self._compiled[key]

    def run(self, keep: Keep, leaves: list[Tensor], numbers: list) -> None:
        """It empties `leaves`, so that each can be freed after its last use."""
        if self._program is not None:
            self._function(keep, leaves, numbers, self._sizes)
        else:
            held = self._plan.held
            self._plan.evaluate(lambda at, v: keep(at, v) if at in held else v, leaves, numbers)

    def fragile_storages(self, of_leaves: list[int], of_outputs: dict[int, int]) -> set[int]:
        """Given the storages of a run's leaves and outputs, those that saved.py must look after."""
        fragile, memory = self.fragile, self._plan.memory
        found = {of_leaves[~source] for source in fragile if source < 0}
        return found | {storage for at, storage in of_outputs.items() if memory[at] in fragile}
