"""Judges, for `inductor=True`, which parts of a bundle's graph Inductor would run faster."""

import operator

from torch.fx import Graph, Node

from .._op.signature import uses_only
from .capture.operations import Kind
from .nodes import facts
from .site import Site


def beats_inductor(site: Site) -> bool:
    """Whether our call should run the site, even though Inductor is available.

    Inductor fuses a plain norm, with or without an add, into more neighbours than we can.
    """
    has_stage = site.has("scale", "cos", "gate")
    return has_stage or not uses_only(site.spec, "scale_offset")


def leaves_passes_to_merge(graph: Graph) -> bool:
    """Whether Inductor would pass over memory less often than the graph does now.

    It merges a cheap step with a cheap one or a plain norm beside it. It also shares autocast's
    casts, and the transpositions around convolutions.
    """
    since_product: set[Node] = set()  # No kernel can span a product.
    for node in graph.nodes:
        form = facts(node).form
        if form and form.kind in (Kind.PRODUCT, Kind.CONVOLUTION):
            if form.kind is Kind.CONVOLUTION or form.autocast:
                return True
            since_product.clear()
        elif _is_pass(node) or node.meta.get("is_plain_norm"):
            sources = since_product.intersection(_passes_before(node))
            if any(_is_pass(node) or _is_pass(source) for source in sources):
                return True
            since_product.add(node)
    return False


def leaves_work_to_inductor(graph: Graph) -> bool:
    """Whether anything is left but our own calls and views."""
    steps = (facts(node) for node in graph.nodes if node.op == "call_function")
    return any(
        each.name == "formula" or (each.form and not each.form.is_view) or each.is_in_place
        for each in steps
    )


def _is_pass(node: Node) -> bool:
    """Whether it is one of the original steps, and reads or writes memory."""
    form = facts(node).form
    return form is not None and (form.is_in_place or not form.is_view)


def _passes_before(node: Node) -> list[Node]:
    """The nodes that wrote its inputs, behind any views and the items of a call's results."""
    found = []
    for each in node.all_input_nodes:
        is_view = facts(each).form and facts(each).form.is_view and not facts(each).is_in_place
        found += _passes_before(each) if is_view or each.target is operator.getitem else [each]
    return found
