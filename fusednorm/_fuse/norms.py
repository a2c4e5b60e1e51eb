"""Turns each norm in a graph into one node, which carries its `Site`."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .._op.signature import Call
from .capture.operations import Kind
from .inline import norm_ending_in
from .nodes import OPAQUE, erase_unused, facts, is_served, is_written_after, value
from .regions import lies_in_rows
from .site import Operand, Site
from .views import without_permutations


def lift(graph: Graph) -> dict[int, Node | None]:
    """By the position of each norm's step, the node of its site. None if it can have no site."""
    found: dict[int, Node | None] = {}
    for node in list(graph.nodes):
        position = node.meta.get("position")
        if facts(node).kind is Kind.NORM:
            (x, weight, bias), known = node.args, facts(node).form.norm
            is_usable = known.spec is not None and not is_written_after(node, x, weight, bias)
            site = is_usable and _site(node, known.spec, x=x, weight=weight, bias=bias)
            found[position] = _attach(site, known.keeps_input, [node])
        elif written_out := norm_ending_in(node):
            spec, x, region, root = written_out
            if end := _attach(_site(node, spec, x=x), False, region):
                found[root.meta["position"]] = end
    return found


def _site(node: Node, spec: Call, **nodes: Any) -> Site | None:
    operands = {name: Operand((each,)) for name, each in nodes.items() if each is not None}
    for name in operands.keys() & {"weight", "bias"}:
        if value(nodes[name]).dim() > 1:
            operands[name] = Operand((nodes[name],), torch.flatten)
    spec = spec._replace(x=None, out_dtype=value(node).dtype)  # type: ignore[arg-type]
    site = without_permutations(Site(spec, operands, node, (node,)))
    return site if site.spec.dim != -1 or lies_in_rows(site.end) else None


def _attach(site: Any, keeps_input: bool, replaced: list[Node]) -> Node | None:
    """The site's end becomes a node that reads the site's operands, and stands for the norm."""
    if not site or not all(map(is_served, [site.end, *site.inputs])):
        return None
    end, inputs = site.end, replaced[-1].all_input_nodes
    is_as_called = facts(end).kind is Kind.NORM
    end.meta |= {
        "site": site,
        "facts": OPAQUE._replace(name="norm"),
        "as_called": (end.target, end.args) if is_as_called else None,
        "keeps_input": keeps_input,
        "took_in": [node.meta["position"] for node in replaced if not is_as_called],
    }
    end.target, end.args, end.kwargs = _stand_in, tuple(site.inputs), {}
    permutations = [node for node in inputs if facts(node).kind is Kind.PERMUTE]
    erase_unused({*replaced, *permutations} - {end})
    return end


def _stand_in(*inputs: Any) -> None:
    raise AssertionError("every site is put into the graph before that runs")
