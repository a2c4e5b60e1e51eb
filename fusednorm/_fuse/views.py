"""Takes views out from between a norm and its neighbours."""

import dataclasses

import torch
from torch.fx import Node

from .._torch.dynamo import always_equal, computed, value
from . import nodes, regions
from .nodes import facts
from .site import Operand, Site


def without_permutations(site: Site) -> Site:
    """A norm of rows between a permutation and its inverse is a norm over another dimension."""
    norm, [x] = site.end, site.operands["x"].nodes
    back = norm.next
    if not (site.spec.dim == -1 and list(norm.users) == [back] and _permutes(x, back)):
        return site
    source, rank = x.all_input_nodes[0], value(x).dim()
    values = {source: torch.empty(tuple(range(rank)), device="meta")}  # Each size names its place.
    order = values[norm] = nodes.call(x, values)
    if nodes.call(back, values).shape != values[source].shape or not _is_one_mode(x, back):
        return site
    spec = site.spec._replace(dim=order.shape[-1] - rank)
    return Site(spec, site.operands | {"x": Operand((source,))}, back, (back,))


def before_reshaping(site: Site) -> Site:
    """The norm of a reshaped sum is the sum's norm, reshaped, if the rows are the same."""
    norm, [x] = site.end, site.operands["x"].nodes
    if not site.has_rows or [name for name, *_ in facts(x).calls] != ["view"]:
        return site
    summed, graph = x.all_input_nodes[0], norm.graph
    is_sum = "add" in facts(summed).ops and nodes.is_served(summed) and regions.is_natural(summed)
    if not (is_sum and value(summed).dtype == value(x).dtype and regions.is_natural(norm)):
        return site
    has_same_rows = always_equal(value(summed).shape[-1:], value(x).shape[-1:])
    if not has_same_rows or min(x.users) is not norm or not _is_one_mode(x, norm):
        return site
    if site.inputs.count(x) > 1 or regions.after(norm):  # These need the new shape.
        return site
    with graph.inserting_before(norm):
        sizes = [computed(size, norm) for size in value(norm).shape]
        early = graph.call_function(norm.target, (summed, *norm.args[1:]))
    operands = site.operands | {"x": Operand((summed,))}
    site = dataclasses.replace(site, operands=operands, end=early, nodes=(early,))
    early.meta = norm.meta | {"site": site, "example_value": value(norm).view(value(summed).shape)}
    del norm.meta["site"]
    # The norm's output was no view, and FSDP2 can tell.
    norm.target, norm.args = torch.ops.aten._unsafe_view.default, (early, sizes)
    norm.append(x)
    nodes.erase_unused([x])
    return site


def _permutes(*steps: Node) -> bool:
    names = [[name for name, *_ in facts(step).calls] for step in steps]
    is_simple = all(len(step.all_input_nodes) == 1 for step in steps)
    return is_simple and all(each in (["permute"], ["transpose"]) for each in names)


def _is_one_mode(first: Node, last: Node) -> bool:
    return not any(nodes.changes_mode(node) for node in first.graph.nodes if first < node < last)
