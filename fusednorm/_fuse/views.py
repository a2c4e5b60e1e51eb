"""Takes views out from between a norm and its neighbours."""

import dataclasses
import functools

import torch
from torch.fx import Node

from .._op.permutations import inverse
from . import nodes, regions
from .capture.operations import Kind
from .nodes import facts, tensor_inputs, value
from .site import Operand, Site


def without_permutations(site: Site) -> Site:
    """A norm of rows between a permutation and its inverse is a norm over another dimension."""
    norm, [x] = site.end, site.operands["x"].nodes
    back = next(iter(norm.users), norm)
    is_rows = site.spec.dim == -1 and not site.spec.groups
    if not (is_rows and len(norm.users) == 1 and facts(back).kind is Kind.PERMUTE):
        return site
    order, rank = facts(back).form.permutation, value(x).dim()
    dim = order.index(rank - 1)
    if facts(x).kind is Kind.PERMUTE and list(facts(x).form.permutation) == inverse(order):
        if not nodes.bypass(x):
            return site
        operand = Operand(tuple(tensor_inputs(x)))
    elif x.op == "placeholder" and dim < rank - 1 and _looks_permuted(x, order):
        # A permutation of an ordinary tensor is never put off, so the graph lacks the first one.
        operand = Operand((x,), functools.partial(torch.permute, dims=order))
    else:
        return site
    return Site(site.spec._replace(dim=dim - rank), site.operands | {"x": operand}, back, (back,))


def _looks_permuted(x: Node, back: tuple[int, ...]) -> bool:
    """Whether `back` restores x's order in memory, or moves its channels to dimension 1."""
    rank = len(back)
    return back in (regions.order_of(value(x)), (0, rank - 1, *range(1, rank - 1)))


def before_reshaping(site: Site) -> Site:
    """The norm of a reshaped sum is the sum's norm, reshaped, if the rows are the same."""
    norm, [x] = site.end, site.operands["x"].nodes
    if not site.has_rows or facts(x).kind is not Kind.RESHAPE or not facts(x).form.is_view:
        return site
    [summed], graph = tensor_inputs(x), norm.graph
    is_sum = facts(summed).name == "add" and nodes.is_served(summed) and regions.is_natural(summed)
    has_same_rows = value(summed).shape[-1:] == value(x).shape[-1:]
    if not (is_sum and has_same_rows and regions.is_natural(norm)) or min(x.users) is not norm:
        return site
    if site.inputs.count(x) > 1 or regions.after(norm):  # These need the new shape.
        return site
    if not nodes.bypass(x):
        return site
    with graph.inserting_before(norm):
        early = graph.call_function(norm.target, (summed, *norm.args[1:]))
    operands = site.operands | {"x": Operand((summed,))}
    site = dataclasses.replace(site, operands=operands, end=early, nodes=(early,))
    example = torch.empty(value(summed).shape, dtype=value(norm).dtype, device="meta")
    example.requires_grad_(value(norm).requires_grad)
    early.meta = norm.meta | {"site": site, "example_value": example, "as_called": None}
    del early.meta["position"], norm.meta["site"]
    # The norm's output was no view, and FSDP2 can tell.
    norm.target, norm.args = torch.ops.aten._unsafe_view.default, (early, nodes.real_shape(norm))
    norm.append(x)
    nodes.erase_unused([x])
    return site


def with_activation_first(site: Site) -> None:
    """Moves an activation ahead of the views and the concatenation that part it from a group norm.

    Video models fold their frames into the batch for the norm, and may take a few at a time.
    """
    norms, way = [site.end], [site.end]
    while len(way[-1].users) == 1 and _only_moves(user := next(iter(way[-1].users)), way):
        way.append(user)
        norms = tensor_inputs(user) if facts(user).name == "cat" else norms
    activation = next(iter(way[-1].users), site.end)
    is_alone = all(len(node.users) == 1 for node in (*norms, way[-1]))
    if not (
        site.spec.groups and len(way) > 1 and is_alone and all("site" in n.meta for n in norms)
    ):
        return
    is_in_order = facts(activation).name in nodes.ACTIVATIONS and (
        regions.order_of(value(activation)) == regions.order_of(value(way[-1]))
    )
    if not is_in_order or value(activation).dtype != value(site.end).dtype:
        return
    for norm in norms:
        with norm.graph.inserting_after(norm):
            early = norm.graph.node_copy(
                activation, lambda each, norm=norm: norm if each is way[-1] else each
            )  # type: ignore[misc]
        norm.replace_all_uses_with(early, lambda user, early=early: user is not early)  # type: ignore[misc]
        early.meta |= {"example_value": value(norm), "memory": nodes.memory(norm)}
        del early.meta["position"]
    for node in way[1:]:  # They no longer have the original's values.
        del node.meta["position"]
    # Other sites may have the activation's node as an operand, so that node becomes the last move.
    last = way[-1]
    activation.target, activation.args, activation.kwargs = last.target, last.args, last.kwargs
    activation.meta["facts"] = facts(last)
    nodes.erase_unused([last])


def _only_moves(node: Node, way: list[Node]) -> bool:
    known = facts(node)
    return known.kind in (Kind.RESHAPE, Kind.PERMUTE) or (known.name == "cat" and len(way) == 1)
