"""Rewrites one captured graph, checking each fused call against the nodes that it replaces."""

import operator
import re
from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._op import reference, route
from .._op.signature import uses_only
from .._patch.findings import Findings
from .._torch.dynamo import computed, restore_subgraphs, value
from . import growth, layout, nodes, norms, regions, views
from .nodes import facts
from .report import summary
from .site import Site, on_kernels

_TOLERANCE = 2e-3  # In fp32. A ReLU's slope may differ where its input rounds to the other side.


def rewrite(module: GraphModule, known: dict[str, Findings], block: str, fusion: Any) -> bool:
    """Returns whether it has chosen any convolution's layout."""
    if not fusion.inductor:
        restore_subgraphs(module)
    children = [child for child in module.children() if isinstance(child, GraphModule)]
    converted = [rewrite(child, known, block, fusion) for child in children]  # As of a checkpoint.
    graph, seen = module.graph, Counter[str]()
    nodes.refuse_reshaping_in_place(graph)
    nodes.drop_idle_uses(graph)
    nodes.drop_idle_casts(graph)
    for node in norms.lift(graph, known, fusion.inductor):
        place = _place(block, node)
        seen[place] += 1
        place += f" ({seen[place]})" * (seen[place] > 1)
        if bare := node.meta.get("site"):  # Else a concatenation has joined it to another.
            bare = views.before_reshaping(bare)
            with growth.bias_apart(bare):
                site, reason = _best(bare)
                is_ours = not fusion.inductor or _beats_inductor(site)
                _put(layout.freed(site, fusion.inductor) if is_ours else bare, is_ours)
            if is_ours and len(site.nodes) > 1:
                fusion.report.places[place] = site.name
            if reason := reason or (_left_beside(site) if is_ours else None):
                fusion.report.missed[place] = reason
    converted.append(layout.convert(graph))
    graph.lint()
    module.recompile()
    return any(converted)


def _best(bare: Site) -> tuple[Site, str | None]:
    """The largest site that is safe, and why it is no larger."""
    reason = None
    try:
        forwards = growth.forwards(bare)
        for grow in (
            lambda: growth.backwards(forwards),
            lambda: forwards,
            lambda: growth.backwards(bare),
        ):
            site = grow()
            problem = len(site.nodes) > 1 and (
                regions.conflict(site.nodes, site.summed) or _difference(site)
            )
            if not problem:
                return site, reason
            reason = reason or problem
    except Exception as error:  # Such as a lack of memory.
        reason = f"the check raised {summary(error)}"
    return bare, reason


def _difference(site: Site) -> str | None:
    trial = regions.Trial(site.nodes, torch.float32, site.width)
    trains = value(site.end).requires_grad
    trained = [tensor.requires_grad_() for tensor in trial.values.values() if trains]
    ends = [site.end] if site.summed is None else [site.end, site.summed]
    theirs = trial.run(ends)
    ours = site.evaluate(trial, route.run)[: len(ends)]
    upstream = [trial.random(value(end)) for end in ends] if trained else []
    # The GPU's autograd thread may be the one that waits for this, as it repeats a checkpoint.
    with torch.autograd.set_multithreading_enabled(False):
        results = [
            [*outputs, *(torch.autograd.grad(outputs, trained, upstream) if trained else ())]
            for outputs in (ours, theirs)
        ]
    # Some gradients are zero but for rounding, as that of a bias before an instance norm is.
    floor = 1e-2 * float(upstream[0].norm()) if trained else 0.0
    is_same = all(regions.agree(a, b, _TOLERANCE, floor) for a, b in zip(*results, strict=True))
    return None if is_same else "the fused call gave other values or gradients"


def _left_beside(site: Site) -> str | None:
    """Why a neighbour that looks like part of a fusion is not."""
    [x] = site.operands["x"].nodes
    if site.summed is None and "add" in facts(x).ops and regions.before(x):
        if site.has_rows and not regions.is_natural(x):
            return "the sum before it is transposed in memory"
        return "the sum before it is used too early, or is no residual add that it can take"
    users, telling = site.end.users, nodes.ARITHMETIC - {"add"} | nodes.ACTIVATIONS
    if not any(telling.intersection(facts(u).ops) for u in users if regions.is_cheap(u)):
        return None
    is_shared = not all(map(regions.is_cheap, users))
    return "its result is used again" if is_shared else "what follows it is no fusion of ours"


def _beats_inductor(site: Site) -> bool:
    """Inductor fuses a plain norm, with or without an add, into more neighbours than we can."""
    return not uses_only(site.spec, "scale_offset") or site.has("scale", "cos", "gate")


def _put(site: Site, is_ours: bool) -> None:
    """The outputs keep their nodes, which other sites may have as operands."""
    last, graph = site.nodes[-1], site.end.graph
    sizes = site.view and tuple(computed(size, last) for size in value(site.end).shape)
    with graph.inserting_after(last):
        function = site.function(on_kernels if is_ours else reference.forward)
        call = graph.call_function(function, (sizes, *site.inputs))
    call.meta["fusednorm"] = nodes.OPAQUE
    for node in site.nodes:
        node.meta.pop("site", None)
    outputs = [node for node in (site.end, site.summed) if node is not None]
    for index, node in enumerate(outputs):
        is_constant = value(site.end).requires_grad and not value(node).requires_grad
        node.op, node.target = "call_function", _detached if is_constant else operator.getitem
        node.args, node.kwargs = (call, index), {}
        node.meta["fusednorm"] = nodes.OPAQUE
        call.append(node)
    nodes.erase_unused(set(site.nodes) - set(outputs))


def _detached(outputs: tuple, index: int) -> torch.Tensor:
    return outputs[index].detach()


def _place(block: str, node: Node) -> str:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    words = re.findall(r"\w+", paths[-1])[2:] if paths else []
    return ".".join([block, *(word for word in words if word != "_modules")])
