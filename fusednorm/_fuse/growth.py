"""Grows a site over its neighbours.

`forwards` takes in what follows the norm, and `backwards` what precedes it. Both are directions in
the graph, and have nothing to do with autograd's passes. Each asks rules.py which stage a region
might be. A guess holds if that stage's formula gives the region's values on random float64 numbers.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .._op import reference
from .._op.signature import KERNEL_DTYPES, Call
from . import regions, rules
from .capture.operations import Kind
from .nodes import Facts, erase_unused, facts, is_cast, memory, number_inputs, tensor_inputs, value
from .regions import EXACT, Trial, agree, is_natural, order_of
from .site import Joined, Operand, Site, as_it_is

_CONVOLUTIONS = [
    getattr(torch, f"conv{kind}{rank}d") for kind in ("", "_transpose") for rank in (1, 2, 3)
]


def forwards(site: Site) -> Site:
    """Returns the site with as many stages after the norm as it can take."""
    while grown := one_stage_on(site, rules.AFTER):
        site = grown
    return _joined(site) or without_widenings(rules.peeled(site))


def one_stage_on(site: Site, polynomial_rules: tuple) -> Site | None:
    """Grows the site over the largest region after it that a guess holds for, or returns None."""
    dim = site.spec.dim
    for region, end in regions.after(site.end):
        leaves = [leaf for leaf in regions.leaves(region) if leaf is not site.end]
        has_constants = any(map(number_inputs, region))
        if len(leaves) > 2 or has_constants or not _can_write(site, end):
            continue
        is_polynomial = all(facts(node).is_polynomial for node in region)
        usable = polynomial_rules if is_polynomial else [rules.activation]
        guesses = [
            (operands, options, view)
            for view in _views(site, end)
            for rule in usable
            if view is None or rule in (rules.modulation, *rules.ROTATIONS)
            for operands, options in rule(site, region, end, leaves)
            if options.get("head_size") or value(end).shape[dim] == site.width
            if not options.get("head_size") or view == order_of(value(end))
        ]
        if not guesses:
            continue
        trial = Trial(region)
        [expected] = trial.run([end])
        for operands, options, view in guesses:
            y = {"x": Operand((site.end,))}
            alone = Site(Call(value(end), dim=dim, **options), operands | y, end, view=view)
            if agree(alone.evaluate(trial.values, _after_the_norm)[0], expected, EXACT):
                options |= {"step_dtype": None} if operands or options else {}
                options["out_dtype"] = value(end).dtype
                return site.grown(region, operands, options, end=end, view=view or site.view)
    return None


def _after_the_norm(call: Call) -> Any:
    """Runs only the stages that follow the norm, taking the call's x as already normalised."""
    rows = reference.affine(call, call.x.movedim(call.dim, -1))
    for stage in reference.stages_of(call):
        rows = stage.after(call, rows)
    return rows.movedim(-1, call.dim), None, None


def _before_the_norm(call: Call) -> Any:
    """Runs only the call's one stage that precedes the norm."""
    [stage] = reference.stages_of(call)
    rows = stage.before(call, stage.prepare(call, call.x).movedim(call.dim, -1))
    return rows.movedim(-1, call.dim), None, None


def _can_write(site: Site, end: Node) -> bool:
    """Whether the kernels can give the result its strides."""
    if site.spec.dim == -1:
        return regions.lies_in_rows(end)
    return order_of(value(end)) == order_of(value(site.end))


def _views(site: Site, end: Node) -> list[tuple[int, ...] | None]:
    """How the norm's output may have been viewed: not at all, reshaped, or as transposed heads."""
    rank, is_same = value(end).dim(), value(end).shape == value(site.end).shape
    natural, views = tuple(range(rank)), [None] * is_same
    if site.view is not None or not site.has_rows:
        return [*views]
    swapped = [(*natural[:-3], rank - 2, rank - 3, rank - 1)] if rank > 2 else []
    return [*views, *[natural] * (not is_same), *swapped]


def _joined(site: Site) -> Site | None:
    """Grows over a concatenation of norms and any rotation that follows it, or returns None.

    Rotating the concatenation is the same as rotating each norm by its part of the tables.
    """
    cat: Any = next(iter(site.end.users), None)
    if cat is None or facts(cat).name != "cat" or len(site.nodes) > 1 or not site.has_rows:
        return None
    ends = cat.args[0] if cat.args else cat.kwargs["tensors"]
    parts: list[Any] = [end.meta.get("site") if list(end.users) == [cat] else None for end in ends]
    dim = facts(cat).form.joined_dim or -1
    if dim == -1 or len(set(ends)) < len(ends) or not all(part and part.has_rows for part in parts):
        return None
    whole = one_stage_on(dataclasses.replace(site, end=cat), rules.ROTATIONS)
    if whole is None or whole.view or not whole.has("cos") or not is_natural(whole.end):
        is_alike = all(value(end).dtype == value(cat).dtype for end in ends)
        if not (is_alike and _can_join_in_place(cat)):
            return None
        nodes = tuple(sorted({cat, *ends}))
        return Joined(
            site.spec,
            {"x": site.operands["x"]},
            cat,
            nodes,
            parts=tuple(parts),
            dim=dim,
            writes_in_place=True,
        )

    def share(prepare: Callable, count: int, *tensors: Tensor) -> Tensor:
        table, sizes = prepare(*tensors[:count]), [x.shape[dim] for x in tensors[count:]]
        is_shared = table.dim() < -dim or table.shape[dim] == 1
        return table if is_shared else table.narrow(dim, sum(sizes[:-1]), sizes[-1])

    names = ("interleaved", "pair_tables", "step_dtype", "out_dtype")
    options = {name: getattr(whole.spec, name) for name in names}
    inputs = [part.operands["x"].nodes[0] for part in parts]
    for index, part in enumerate(parts):
        tables = {
            name: Operand(
                (*nodes, *inputs[: index + 1]), functools.partial(share, prepare, len(nodes))
            )
            for name, (nodes, prepare) in whole.operands.items()
            if name in ("cos", "sin")
        }
        parts[index] = part.grown([], tables, options)
    nodes = tuple(sorted({cat, *ends, *whole.nodes}))
    return Joined(
        whole.spec,
        whole.operands,
        whole.end,
        nodes,
        parts=tuple(parts),
        dim=dim,
        writes_in_place=_can_join_in_place(whole.end),
    )


def _can_join_in_place(end: Node) -> bool:
    return is_natural(end) and not value(end).requires_grad


def backwards(site: Site) -> Site:
    """Returns the site with a stage before the norm, or as it is if no guess holds."""
    if isinstance(site, Joined):
        return site
    [end], prepare = site.operands["x"]
    if prepare is not as_it_is:
        return site
    # A sum is an output too, so it may have other users, if they come later. No other tensor may.
    inside, others = end.users.keys() & site.nodes, end.users.keys() - site.nodes
    is_early = any(user < site.nodes[-1] for user in others)
    is_cast_too = any(is_cast(n) and not set(n.users) <= set(site.nodes) for n in inside)
    if is_early or is_cast_too or site.inputs.count(end) > 1:
        return site
    for region in regions.before(end):
        leaves = regions.leaves(region)
        guesses = [guess for rule in rules.BEFORE for guess in rule(site, region, end, leaves)]
        guesses = [guess for guess in guesses if "residual" in guess[0] or not others]
        is_gated = any("gate" in operands for operands, _ in guesses)
        gates = [leaf for leaf in leaves if is_gated and rules.is_gate(leaf, region)][-1:]
        if not guesses:
            continue
        trial = Trial([*gates, *region])
        [expected] = trial.run([end])
        for operands, options in guesses:
            if not all(node in trial.values for each in operands.values() for node in each.nodes):
                continue
            alone = Site(Call(value(end), dim=site.spec.dim, **options), operands, site.end)
            if agree(alone.evaluate(trial.values, _before_the_norm)[0], expected, EXACT):
                is_plain = len(operands) == 2 and options.keys() == {"summed_dtype"}
                options = options if is_plain else options | {"step_dtype": None}
                summed = end if "residual" in operands else None
                site = site.grown([*gates, *region], operands, options, summed=summed)
                return without_widenings(site)
    return site


def without_widenings(site: Site) -> Site:
    """Takes in the casts that only widen an operand, since the kernels can read the narrow one."""
    for name, ((node, *more), prepare) in site.operands.items():
        if more or not is_cast(node) or site.inputs.count(node) > 1:
            continue
        [source] = tensor_inputs(node)
        narrow, wide = value(source).dtype, value(node).dtype
        if narrow in KERNEL_DTYPES and wide in (narrow, torch.float32):
            options = {} if wide == narrow else {"step_dtype": None}
            site = site.grown([node], {name: Operand((source,), prepare)}, options)
    return site


@contextmanager
def bias_apart(site: Site) -> Iterator[None]:
    """Shows a convolution's bias as an addition, which is undone unless the norm takes it."""
    [x] = site.operands["x"].nodes
    found = [x, *regions.leaves(next(iter(regions.before(x)), []))]
    node: Any = next((n for n in found if n.target in _CONVOLUTIONS and len(n.users) == 1), None)
    has_bias = node is not None and len(node.args) > 2 and node.args[2] is not None
    if not has_bias or value(node).dim() != value(node.args[1]).dim():
        yield
        return
    graph, called, meta = node.graph, (node.target, node.args, node.kwargs), dict(node.meta)
    sizes = [-1] + [1] * (value(node).dim() - 2)
    with graph.inserting_before(node):
        bare = graph.call_function(node.target, (*node.args[:2], None, *node.args[3:]), node.kwargs)
        bias = graph.create_node("call_function", Tensor.view, (node.args[2], sizes), name="bias")
    bare.meta = {name: known for name, known in meta.items() if name != "position"}
    bias.meta = {"example_value": value(node.args[2]).view(sizes), "memory": memory(node.args[2])}
    node.target, node.args, node.kwargs = torch.add, (bare, bias), {}
    node.meta["facts"] = Facts("add", Kind.POINTWISE, is_opaque=False)
    try:
        yield
    finally:
        if node in bare.users:
            (node.target, node.args, node.kwargs), node.meta = called, meta
            erase_unused([bare, bias])
