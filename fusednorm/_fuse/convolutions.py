"""Moves a convolution's bias into the activation, the gate or the residual add that follows it.

A bias before a norm is that norm's to take (growth.py), so this runs last. As elsewhere, the steps
only suggest a formula, and a trial on random numbers decides.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch.fx import Graph, Node

from .._op.epilogue import Epilogue
from . import nodes, regions, rules
from .capture.operations import Kind
from .nodes import facts, value
from .regions import EXACT, Trial, agree, order_of


class _Match(NamedTuple):
    epilogue: Epilogue
    steps: list[Node]  # Those that the epilogue replaces. The last is its result.
    residual: list[Node]  # It has one node, or none.


def absorb_biases(graph: Graph) -> Iterator[list[Node]]:
    """Rewrites the graph, and yields each convolution with the steps that its epilogue replaces."""
    for node in list(graph.nodes):
        if _has_bias(node) and (match := next(_matches(node), None)):
            yield [node, *match.steps]
            _put(node, match)


def _has_bias(node: Node) -> bool:
    if facts(node).kind is not Kind.CONVOLUTION or len(node.args) < 3 or node.args[2] is None:
        return False
    is_batched = value(node).dim() == value(node.args[1]).dim()
    return is_batched and nodes.is_served(node) and value(node).shape[1] > 1


def _matches(conv: Node) -> Iterator[_Match]:
    for match in (*_gates(conv), *_activations_and_adds(conv)):
        end = match.steps[-1]
        is_alike = all(
            value(node).dtype == value(conv).dtype
            and order_of(value(node)) == order_of(value(conv))
            for node in (end, *match.residual)
        )
        # Backward would need the input of an activation, which the epilogue does not write.
        can_train = match.residual or not value(end).requires_grad
        is_safe = not (regions.conflict(match.steps) or _is_bias_written(conv, end))
        if is_alike and can_train and is_safe:
            yield match


def _is_bias_written(conv: Node, end: Node) -> bool:
    """Whether a step modifies the bias before `end`, which is where the epilogue would read it."""
    writers = (node for node in conv.graph.nodes if conv < node < end and facts(node).is_in_place)
    return nodes.memory(cast(Node, conv.args[2])) in map(nodes.memory, writers)


def _activations_and_adds(conv: Node) -> Iterator[_Match]:
    for region, end in regions.after(conv):
        residual = [leaf for leaf in regions.leaves(region) if leaf is not conv]
        if end is not region[-1] or len(residual) > 1 or not _is_elementwise(region):
            continue
        guesses = [Epilogue()] if residual else _activations(region)
        if all(rules.is_full(node, end) for node in (conv, *residual)):
            trial = Trial(region)
            [expected], addend = trial.run([end]), next(map(trial.values.get, residual), None)
            for guess in guesses:
                if agree(guess.formula(trial.values[conv], addend), expected, EXACT):
                    yield _Match(guess, region, residual)


def _gates(conv: Node) -> Iterator[_Match]:
    """The convolution's only reader must cut its channels into two halves."""
    cut = next(iter(conv.users), conv)
    if len(conv.users) != 1 or facts(cut).name not in ("chunk", "split") or len(value(cut)) != 2:
        return
    halves = sorted(cut.users)
    if len(halves) != 2 or value(halves[0]).shape != value(halves[1]).shape:
        return
    if value(halves[0]).shape[1] == value(conv).shape[1]:
        return
    for region, end in regions.after(*halves):
        if end is region[-1] and {*regions.leaves(region)} == {*halves}:
            trial = Trial(region)
            whole = torch.cat([trial.values[half] for half in halves], 1)
            [expected] = trial.run([end])
            for guess in _activations(region) if _is_elementwise(region) else ():
                for gate in (guess._replace(gating_half=0), guess._replace(gating_half=1)):
                    if agree(gate.formula(whole, None), expected, EXACT):
                        yield _Match(gate, [cut, *halves, *region], [])


def _is_elementwise(region: list[Node]) -> bool:
    """Whether no step moves values or has a variable number, and at most one is an activation."""
    is_plain = not any(facts(node).moves or nodes.number_inputs(node) for node in region)
    return is_plain and sum(not facts(node).is_polynomial for node in region) <= 1


def _activations(region: list[Node]) -> list[Epilogue]:
    guesses = []
    for node in region:
        if facts(node).name in nodes.ACTIVATIONS:
            guesses.append(Epilogue(rules.activation_name(node), rules.negative_slope(node)))
            guesses += [Epilogue("silu")] * (facts(node).name == "sigmoid")
    return guesses


def _put(conv: Node, match: _Match) -> None:
    """The last step's node becomes the epilogue, since other nodes may have it as an operand."""
    x, weight, bias, *options = conv.args
    conv.args = (x, weight, None, *options)
    conv.meta.pop("position", None)  # It no longer has the original's values.
    *steps, end = match.steps
    end.target, end.args, end.kwargs = match.epilogue.run, (conv, bias, *match.residual), {}
    end.meta["facts"] = nodes.OPAQUE
    end.meta.pop("autocast", None)
    nodes.erase_unused(steps)
