"""Finds the stages that have no norm beside them: rotations, gates and scaled residual adds.

A norm gives growth.py a place to start from. Here there is none. So each tensor is tried as the
input of a rotation, from the first to the last, and each step as the end of a gate or an add, from
the last to the first. Either way the largest region is met first.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.fx import Graph, Node

from .._op.signature import Call
from ..functional.gated import in_longer_rows
from . import regions, rules
from .capture.operations import GATE_ACTIVATIONS
from .growth import one_stage_on, without_widenings
from .nodes import is_served, number_inputs, tensor_inputs, value
from .regions import EXACT, Trial, agree, order_of
from .site import Operand, Site


@dataclasses.dataclass(frozen=True)
class _Gate(Site):
    """Each element stands alone, so this may join short rows."""

    def function(self, pipeline: Callable[[Call], Any]) -> Callable[..., tuple[Tensor, Any]]:
        return super().function(lambda call: (in_longer_rows(pipeline, call), None, None))


def candidates(graph: Graph) -> Iterator[Site]:
    """Yields sites for the rewriter to check. It may put each into the graph before the next.

    A rotation ends in a scaled add, and so may a gate. They save more as a whole, so they go first.
    """
    for x in list(graph.nodes):
        yield from _rotations(x)
    for rule in (_gates, _scaled_adds):
        for end in reversed(list(graph.nodes)):
            regions_before = regions.before(end) if end.meta.get("suits_rows") else []
            for region in regions_before:
                # A node that is already part of a call has no users, or is that call's output.
                if end.users and regions.is_cheap(end) and not any(map(number_inputs, region)):
                    yield from itertools.islice(rule(region, end), 1)


def _rotations(x: Node) -> Iterator[Site]:
    if not (is_served(x) and value(x).dim() and regions.lies_in_rows(x)):
        return
    site = one_stage_on(Site(_spec(x), {"x": Operand((x,))}, x), rules.ROTATIONS)
    if site and site.has("cos") and site.end.meta.get("suits_rows") and not site.spec.head_size:
        tables = (node for name in ("cos", "sin") for node in site.operands[name].nodes)
        if not any(value(table).requires_grad for table in tables):  # The kernels give them none.
            yield without_widenings(site)


def _gates(region: list[Node], end: Node) -> Iterator[Site]:
    """The region must be the product of x and an activation's result, whatever that result is.

    So the trial draws that result at random too. One through ReLU could agree by chance.
    """
    leaves = regions.leaves(region)
    activations = [leaf for leaf in leaves if rules.is_gate(leaf, region, GATE_ACTIVATIONS)]
    if not activations or not 2 <= len(leaves) <= 3:
        return
    trial = Trial(region)
    [expected] = trial.run([end])
    for activated, x in itertools.product(activations, leaves):
        [gate], name = tensor_inputs(activated), rules.activation_name(activated)
        if x is activated or not (_lies_as(x, end) and _lies_as(gate, end) and _trains(gate, end)):
            continue
        products = {name: trial.values[x] * trial.values[activated]}
        if name == "sigmoid" and gate in leaves:
            products["silu"] = products[name] * trial.values[gate]
        for activation, product in products.items():
            if agree(product, expected, EXACT):
                spec = _spec(end, activation=activation)
                operands = {"x": Operand((x,)), "gate": Operand((gate,))}
                yield without_widenings(
                    _Gate(spec, operands, end, (*sorted([activated, *region]),))
                )


def _scaled_adds(region: list[Node], end: Node) -> Iterator[Site]:
    """Guesses which leaves are the branch, its scale and the residual, which runs as the shift."""
    leaves = regions.leaves(region)
    if len(leaves) != 3 or len(region) < 2 or not regions.is_natural(end):
        return
    trial = None
    for x, scale, residual in itertools.permutations(leaves):
        if not (_lies_as(x, end) and _lies_as(residual, end) and _trains(scale, end)):
            continue
        operands = {"x": Operand((x,)), "shift": Operand((residual,))}
        site = Site(_spec(end), operands, end, tuple(region))
        if (factor := rules.aligned(site, scale, end)) is None:
            continue
        trial = trial or Trial(region)
        [expected], values = trial.run([end]), trial.values
        for offset in (0.0, 1.0):
            if agree(values[x] * (values[scale] + offset) + values[residual], expected, EXACT):
                yield without_widenings(site.grown([], {"scale": factor}, {"scale_offset": offset}))


def _spec(end: Node, **options: Any) -> Call:
    return Call(None, normalises=False, out_dtype=value(end).dtype, **options)  # type: ignore[arg-type]


def _lies_as(leaf: Node, end: Node) -> bool:
    """Whether the kernels can read the leaf where it lies, beside a result in `end`'s layout."""
    return rules.is_full(leaf, end) and order_of(value(leaf)) == order_of(value(end))


def _trains(factor: Node, end: Node) -> bool:
    """Whether autograd would keep x too. The kernels keep it even for a factor that is frozen."""
    return value(factor).requires_grad or not value(end).requires_grad
