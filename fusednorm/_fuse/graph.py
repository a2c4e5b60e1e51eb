"""A plan as an FX graph for the rewriter, and the rewritten graph as a Python function.

Each node's example value is a meta tensor of the miniature's shape. Sizes and numbers are inputs of
the graph, so the function serves every plan of the pattern.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from . import gains
from .capture import ambient
from .capture.forms import Layout
from .miniature import Miniature
from .nodes import Facts, new_input
from .report import Outcome
from .rewrite import Rewriter


class Request(NamedTuple):
    """What a flush asks of the rewriter. A pattern has one `Program` for each request."""

    wanted: frozenset[int]  # The positions of the results that must be computed.
    is_exact: bool  # Whether autograd must see the original's path from each of those.
    compiles: bool


class Program(NamedTuple):
    """A rewritten graph as a Python function, and what the rewriter found out about it."""

    # Takes (keep, leaves, numbers, sizes), and calls `keep(position, value)` on each output.
    function: Callable[..., None]
    outputs: list[int]
    size_readers: list[Callable[[Any], Any]]  # Each finds one of `sizes` in a plan.
    outcomes: list[tuple[int, Outcome]]  # By each norm's index in `Recipe.norms`.
    without_norm: list[Outcome]  # One for each fused call that has no norm.
    useful: set[int]  # The steps that a fused call has taken in.
    # Autograd sees no path from these outputs to a norm that read them. A fused sum is one, since
    # it shares its autograd node with the norm.
    bypassed: frozenset[int]
    fragile: set[int]  # The memory that a fused call saves and the original may not have.
    is_fused: bool
    compiler: Any


def make_program(plan: Any, shrunk: Miniature, numbers: tuple | None, request: Request) -> Program:
    """Builds the plan's graph at the miniature's sizes, rewrites it, and generates its code."""
    graph, rewriter = _rewritten(plan, shrunk, numbers, request._replace(compiles=False))
    # A compiled graph takes several times our host time, so it must have something more to gain.
    if request.compiles and gains.leaves_passes_to_merge(graph):
        graph, rewriter = _rewritten(plan, shrunk, numbers, request)
    else:
        request = request._replace(compiles=False)
    # A result that Python holds comes for free if it is still computed, in the original's layout.
    computed = (node for node in graph.nodes if not node.meta.get("has_other_layout"))
    positions = request.wanted if request.compiles else plan.held
    outputs = {
        node: node.meta["position"] for node in computed if node.meta.get("position") in positions
    }
    function, readers = _generate(graph, outputs, plan)
    compiler = None
    if request.compiles and gains.leaves_work_to_inductor(graph):
        from .inductor import Compiler

        compiler = Compiler(function, list(outputs.values()), rewriter.has_chosen_layouts)
    return Program(
        function=function,
        outputs=list(outputs.values()),
        size_readers=readers,
        outcomes=[(plan.norms.index(at), outcome) for at, outcome in rewriter.outcomes],
        without_norm=rewriter.without_norm,
        useful=rewriter.useful,
        bypassed=frozenset(at for node, at in outputs.items() if node.meta.get("is_bypassed")),
        fragile=rewriter.fragile,
        is_fused=rewriter.is_fused,
        compiler=compiler,
    )


def _rewritten(
    plan: Any, shrunk: Miniature, numbers: tuple | None, request: Request
) -> tuple[Graph, Rewriter]:
    graph = _build(plan, shrunk, numbers, request.wanted)
    for node in graph.output_node().all_input_nodes if request.is_exact else ():
        node.meta["is_exact"] = plan.trains(node.meta["position"])
    rewriter = Rewriter(graph, request.compiles)
    rewriter.run()
    return graph, rewriter


def _example(layout: Layout, shape: tuple[int, ...]) -> torch.Tensor:
    example = torch.empty_permuted(shape, layout.order, dtype=layout.dtype, device="meta")
    return example.requires_grad_(layout.requires_grad)


def _size(position: int, index: int, plan: Any) -> int:
    return plan.forms[position].sizes[index]


def _build(plan: Any, shrunk: Miniature, numbers: tuple | None, wanted: frozenset[int]) -> Graph:
    graph, nodes = Graph(), {}
    for slot, layout in plan.leaf_layouts.items():
        nodes[~slot] = new_input(graph, _example(layout, shrunk.shapes[~slot]), leaf=slot)
        nodes[~slot].meta |= {"memory": ~slot, "device": layout.device}
    for position in plan.live:
        form, span = plan.forms[position], plan.number_slices[position]
        # Only a norm that is written out needs the numbers' values.
        own_numbers = [
            new_input(graph, numbers[index] if numbers else 2.0, number=index)
            for index in range(span.start, span.stop)
        ]
        sizes = [
            new_input(graph, size, size=functools.partial(_size, position, index))
            for index, size in enumerate(form.sizes)
        ]
        tensors = [nodes[source] for source in plan.sources[position]]
        args, kwargs = form.filled(tensors, own_numbers, sizes)
        nodes[position] = node = graph.create_node("call_function", form.func, args, kwargs, "step")
        shapes = shrunk.shapes[position] if form.returns_tuple else [shrunk.shapes[position]]
        examples = tuple(map(_example, form.results, shapes))
        node.meta |= {
            "example_value": examples if form.returns_tuple else examples[0],
            "facts": Facts(form.name, form.kind, position in shrunk.opaque, form),
            "position": position,
            "memory": plan.memory[position],
            "device": form.results[0].device,
            "autocast": form.autocast,
            "suits_rows": position in shrunk.suit_rows,
        }
    graph.output(tuple(nodes[position] for position in sorted(wanted)))
    return graph


def _generate(graph: Graph, outputs: dict[Node, int], plan: Any) -> tuple[Callable, list]:
    """Returns the graph as a Python function, and the functions that read its sizes from a plan.

    FX's own code would look functions up by name, and could not hand results to `keep`.
    """
    scope: dict[str, Any] = {}
    readers: list[Callable] = []
    names: dict[Node, str] = {}

    def constant(value: Any) -> str:
        scope[name := f"constant_{len(scope)}"] = value
        return name

    def spelt(value: Any) -> str:
        if isinstance(value, Node):
            return names[value]
        if isinstance(value, slice):
            return f"slice{spelt((value.start, value.stop, value.step))}"
        if isinstance(value, tuple | list):
            items = "".join(f"{spelt(item)}, " for item in value)
            return f"({items})" if isinstance(value, tuple) else f"[{items}]"
        return constant(value)

    leaves = "".join(f"leaf_{slot}, " for slot in range(plan.count_leaves))
    lines = [f"{leaves}= leaves", "leaves.clear()"]
    steps = [node for node in graph.nodes if node.op == "call_function"]
    for node in graph.find_nodes(op="placeholder"):
        if "leaf" in node.meta:
            names[node] = f"leaf_{node.meta['leaf']}"
        elif "number" in node.meta:
            names[node] = f"numbers[{node.meta['number']}]"
        elif node.users:
            names[node] = f"sizes[{len(readers)}]"
            readers.append(node.meta["size"])
    for node, finished in zip(steps, _last_reads(steps), strict=True):
        names[node], target = node.name, node.target
        if node.meta.get("autocast", plan.autocast) != plan.autocast:
            target = _under_autocast(target, node.meta["device"], node.meta["autocast"])
        arguments = [*map(spelt, node.args), *(f"{k}={spelt(v)}" for k, v in node.kwargs.items())]
        call = f"{constant(target)}({', '.join(arguments)})"
        lines.append(
            f"{node.name} = " + (f"keep({outputs[node]}, {call})" if node in outputs else call)
        )
        lines += [f"del {names[each]}" for each in finished if names[each].isidentifier()]
    source = "\n    ".join(["def fused_steps(keep, leaves, numbers, sizes):", *lines])
    exec(compile(source, "<fusednorm rewrite>", "exec"), scope)
    return scope["fused_steps"], readers


def _last_reads(steps: list[Node]) -> Iterator[list[Node]]:
    last_reader = {each: node for node in steps for each in node.all_input_nodes}
    for node in steps:
        yield [each for each in node.all_input_nodes if last_reader[each] is node]


def _under_autocast(target: Any, device: torch.device, dtype: torch.dtype | None) -> Callable:
    def call(*args: Any, **kwargs: Any) -> Any:
        with ambient.autocast_as(device, dtype):
            return target(*args, **kwargs)

    return call
