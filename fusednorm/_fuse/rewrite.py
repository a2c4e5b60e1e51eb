"""Rewrites one bundle's graph, checking each fused call against the nodes that it replaces."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .._build import extension as build
from .._op import library, reference, route
from .._op.replay import replayed
from .._op.signature import Call
from .._op.sums import run_with_separate_sum
from . import (
    convolutions,
    gains,
    growth,
    layout,
    nodes,
    norms,
    pairs,
    reasons,
    regions,
    unnormed,
    views,
)
from .capture.norm_calls import OfTorch
from .capture.operations import SHARED_CAST
from .nodes import facts, memory, tensor_inputs, value
from .report import Outcome, summary
from .site import CONVOLUTION_BIAS, SCALED_ADD, Joined, Site

_TOLERANCE = 1e-9  # In float64, for a whole call.
_HAS_NO_SITE = Outcome(remark="its shape, dtype or layout takes no neighbours")
_LEFT_TO_INDUCTOR = Outcome(remark="Inductor fuses it with its neighbours")
# The operations that save their inputs for backward, as our kernels do.
_SAVE_INPUTS = {"mul", "addcmul", "silu", "gelu"}


class _Placed(NamedTuple):
    site: Site
    call: Node  # The node that runs it.


class Rewriter:
    """Rewrites a graph in place. graph.py copies its public attributes into a `Program`."""

    def __init__(self, graph: Graph, uses_inductor: bool) -> None:
        self._graph, self._uses_inductor = graph, uses_inductor
        self.outcomes: list[tuple[int, Outcome]] = []
        self.without_norm: list[Outcome] = []
        self.useful: set[int] = set()
        self.fragile: set[int] = set()
        self.is_fused = self.has_chosen_layouts = False
        self._unpaired: _Placed | None = None  # The site that was last put into the graph.

    def run(self) -> None:
        joined: dict[Node, Outcome] = {}
        for position, node in norms.lift(self._graph).items():
            earlier, self._unpaired = self._unpaired, None
            if node is None:
                outcome = _HAS_NO_SITE
            elif node in joined:
                outcome = joined[node]._replace(is_part=True)
            else:
                site, outcome = self._rewrite(node.meta["site"])
                if self._pair(earlier, self._unpaired):
                    at, first = self.outcomes[-1]
                    self.outcomes[-1] = at, first._replace(function="qk_norm_rope")
                    outcome = outcome._replace(function="qk_norm_rope", is_part=True)
                joined |= dict.fromkeys(site.nodes if isinstance(site, Joined) else (), outcome)
            self.outcomes.append((position, outcome))
            self.useful |= {position} if outcome.function or outcome.reason else set()
        self.is_fused |= any(outcome.function for _, outcome in self.outcomes)
        self.has_chosen_layouts = layout.convert(self._graph)
        if not self._uses_inductor:  # Inductor fuses these as well as we do, and with more.
            self._rewrite_without_norms()

    def _rewrite(self, bare: Site) -> tuple[Site, Outcome]:
        """Grows one norm's site, puts it into the graph, and says what to report about it."""
        bare = views.before_reshaping(bare)
        views.with_activation_first(bare)
        with growth.bias_apart(bare):
            site, reason = _best(bare)
            if self._uses_inductor and not gains.beats_inductor(site):
                self._put(bare, reference.forward, "formula")
                return bare, _LEFT_TO_INDUCTOR
            if self._uses_inductor and isinstance(site, Joined):  # It plans concatenations itself.
                site = dataclasses.replace(site, writes_in_place=False)
            site = layout.freed(site, self._uses_inductor)
            written_out = [at for node in site.nodes for at in node.meta.get("took_in", ())]
            self.is_fused |= bool(written_out)
            if written_out or len(site.nodes) > 1:
                self.useful.update(written_out, _positions(_not_after(bare.end, site.nodes)))
            pipeline = self._pipeline_for(site)
            if pipeline is route.run and (cast := _shared_cast_after(site)):
                self._put_shared(site, cast)
                return site, Outcome(site.name, reason)
            self._put(site, pipeline, "ours")
        if reason := reason or reasons.left_beside(site):
            # Later calls must put the same neighbours off, to give the same reason.
            before = regions.before(site.operands["x"].nodes[0])
            self.useful.update(_positions(before[0] if before else []))
        return site, Outcome(site.name if len(site.nodes) > 1 else None, reason)

    def _rewrite_without_norms(self) -> None:
        for steps in convolutions.absorb_biases(self._graph):
            self.useful.update(_positions(steps))
            self.without_norm.append(Outcome(CONVOLUTION_BIAS, is_part=True))
            self.is_fused = True
        for site in unnormed.candidates(self._graph):
            if _passes_checks(site):
                self.useful.update(_positions(site.nodes))
                self._put(site, route.run, "ours")
                self.without_norm.append(Outcome(site.name, is_part=site.name == SCALED_ADD))
                self.is_fused = True

    def _pair(self, first: _Placed | None, second: _Placed | None) -> bool:
        """Replaces the calls of two sites by one, if they are queries and keys."""
        if not (first and second and pairs.can_pair(first.site, second.site)):
            return False
        if (call := pairs.meeting_place(first.call, second.call)) is None:
            return False
        call.target = replayed(pairs.function(first.site, second.site))
        call.args = (*first.call.args, *second.call.args)
        for index, end in enumerate([first.site.end, second.site.end]):
            end.args = (call, index)
            if end < call:
                call.append(end)
        nodes.erase_unused([first.call, second.call])
        self._unpaired = None
        return True

    def _pipeline_for(self, site: Site) -> Callable[[Call], Any]:
        """Chooses what runs the call. A sum whose gradient the user may ask for is kept apart."""
        if site.summed is None or not value(site.end).requires_grad or nodes.bypass(site.summed):
            return route.run
        # A lazy can become the very tensor only if nothing else refers to that.
        return functools.partial(run_with_separate_sum, unshared=True)

    def _note_fragile(self, site: Site) -> None:
        """Finds the memory that the fused call saves, and that the original does not."""
        # A norm that is written out saves its input only for that input's own gradient.
        trains_x = all(value(node).requires_grad for node in site.operands["x"].nodes)
        savers = [
            node
            for node in site.nodes
            if facts(node).name in _SAVE_INPUTS or (trains_x and node.meta.get("keeps_input"))
        ]
        original = {memory(each) for node in savers for each in tensor_inputs(node)}
        saved = {memory(node) for node in site.saved_nodes} - original
        self.fragile.update(each for each in saved if each is not None)

    def _put_shared(self, site: Site, cast: Node) -> None:
        """Puts in a site that writes the dtype of `cast`, which then only makes the aliases."""
        aliases, share = value(cast), build.loaded.share  # type: ignore[union-attr]
        self._put(site.grown([], {}, {"out_dtype": aliases[0].dtype}), route.run, "shared")
        site.end.meta.pop("position", None)  # It no longer has the original's values.
        cast.target, cast.args = share, (site.end, len(aliases))

    def _put(self, site: Site, pipeline: Callable[[Call], Any], name: str) -> None:
        """Replaces the site's nodes by one call.

        The outputs keep their nodes, which other sites may have as operands.
        """
        last, end, graph = site.nodes[-1], site.end, self._graph
        self._note_fragile(site)
        for node in site.nodes:
            node.meta.pop("site", None)
        is_bare = len(site.nodes) == 1 and name == "ours" and not site.keeps_channels_last
        if is_bare and end.meta["as_called"] and not isinstance(end.meta["as_called"][0], OfTorch):
            end.target, end.args = end.meta["as_called"]  # That takes less host time.
            end.meta["is_plain_norm"] = not gains.beats_inductor(site)
            return
        shape = site.view and nodes.real_shape(end)
        function = site.function(pipeline)
        if pipeline is route.run:  # The other pipelines do what no replay can repeat.
            function = replayed(function)
        with graph.inserting_after(last):
            call = graph.create_node("call_function", function, (shape, *site.inputs), name="norm")
        call.meta |= {"facts": nodes.Facts(name), "is_plain_norm": not gains.beats_inductor(site)}
        outputs = [node for node in (end, site.summed) if node is not None]
        for index, node in enumerate(outputs):
            is_constant = value(end).requires_grad and not value(node).requires_grad
            node.target = _detached if is_constant else operator.getitem
            node.args, node.kwargs = (call, index), {}
            node.meta["facts"] = nodes.OPAQUE
            node.meta.pop("autocast", None)
            call.append(node)
        nodes.erase_unused(set(site.nodes) - set(outputs))
        self._unpaired = _Placed(site, call) if name == "ours" else None


def _shared_cast_after(site: Site) -> Node | None:
    """The cast for several products (capture/narrowing.py), if nothing else reads the result."""
    cast = next(iter(site.end.users), site.end)
    if len(site.end.users) != 1 or facts(cast).name != SHARED_CAST.name:
        return None
    if build.get(site.end.meta["device"]) is None:
        return None
    # The aliases' gradient must reach the kernels' own node unrounded, and so not through a view.
    is_direct = regions.is_natural(site.end) and not (
        site.spec.head_size or isinstance(site, Joined)
    )
    return cast if is_direct and site.spec.normalises else None


def _not_after(norm: Node, steps: Sequence[Node]) -> list[Node]:
    """Returns the steps that do not depend on the norm.

    Later calls put those off only if their call sites have been noted as useful.
    """
    after = {norm}
    for node in steps:
        after |= {node} if after.intersection(node.all_input_nodes) else set()
    return [node for node in steps if node not in after]


def _positions(steps: Sequence[Node]) -> list[int]:
    return [node.meta["position"] for node in steps if "position" in node.meta]


def _detached(outputs: tuple, index: int) -> torch.Tensor:
    return outputs[index].detach()


def _best(bare: Site) -> tuple[Site, str | None]:
    """Returns the largest site that is safe, and the reason if a larger one was refused.

    It tries growth on both sides of the norm, then only after it, then only before it. The first
    site that hides no write, has its nodes' values and can be planned is taken.
    """
    reason = None
    try:
        forwards = growth.forwards(bare)
        for grow in (
            lambda: growth.backwards(forwards),
            lambda: forwards,
            lambda: growth.backwards(bare),
        ):
            site = grow()
            if not (problem := _problem(site) if len(site.nodes) > 1 else None):
                return site, reason
            reason = reason or problem
    except Exception as error:
        reason = f"the check raised {summary(error)}"
    return bare, reason


def _passes_checks(site: Site) -> bool:
    try:
        return _problem(site) is None
    except Exception:  # The steps then run as they were written.
        return False


def _problem(site: Site) -> str | None:
    """Says why the site's call must not replace its nodes, or returns None."""
    problem = regions.conflict(site.nodes, site.summed)
    # Joined norms have only the one stage, and no trial can run their concatenation.
    return problem if problem or isinstance(site, Joined) else _difference(site) or _refusal(site)


def _difference(site: Site) -> str | None:
    """Each stage has been checked alone. This checks that they also compose as the nodes do."""
    trial = regions.Trial(site.nodes)
    ends = [site.end] if site.summed is None else [site.end, site.summed]
    results = zip(site.evaluate(trial.values, reference.forward), trial.run(ends), strict=False)
    is_same = all(regions.agree(ours, theirs, _TOLERANCE) for ours, theirs in results)
    return None if is_same else "the fused call gave other values"


def _refusal(site: Site) -> str | None:
    """Says why the extension cannot plan the call, if so. It launches nothing."""
    device = site.end.meta["device"]

    def plan_only(call: Call) -> tuple:
        if extension := library.extension_for(call):
            extension.forward(call, True)
        return library.empty_output(call.x, call.dim, call.out_dtype), None, None

    def stand_in(example: Any) -> Any:
        is_tensor = isinstance(example, torch.Tensor)
        return torch.empty_like(example, device=device) if is_tensor else example

    try:
        site.function(plan_only)(value(site.end).shape, *(stand_in(value(n)) for n in site.inputs))
    except torch.OutOfMemoryError:  # What is fused must not depend on that.
        return None
    except (RuntimeError, ValueError) as error:
        if str(error).startswith("fusednorm:"):
            return f"the kernels lack this combination ({error})"
    return None
