"""Turns each norm in a graph into one node, which carries its `Site`."""

import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from .._op import library, reference, route
from .._op.signature import OPERANDS, Call, uses_only
from .._patch import marks
from .._patch.findings import Findings, Kind
from .._patch.formula import evaluate
from .._torch.dynamo import hints, value
from .inline import norm_ending_in
from .nodes import OPAQUE, erase_unused, is_served, written_after
from .regions import lies_in_rows
from .site import Operand, Site
from .views import without_permutations

_TORCHS = {
    getattr(home, name): name
    for home in (F, torch)
    for name in ("layer_norm", "rms_norm", "group_norm")
}
_TORCHS[F.instance_norm] = "instance_norm"


def lift(graph: Graph, known: dict[str, Findings], uses_inductor: bool) -> list[Node]:
    """The nodes of the norms that may take in their neighbours."""
    # These go first, because their original code may hold one of the others.
    for node in graph.find_nodes(op="call_function", target=marks.mark):
        _attach(_from_mark(node, known, uses_inductor))
    for node in list(graph.nodes):
        if node.target is operator.getitem and getattr(node.args[0], "target", 0) is library.norm:
            _attach(_from_operator(node))
        elif node.op == "call_function" and node.target in _TORCHS:
            _attach(_from_torch(node))
        elif found := norm_ending_in(node):
            _attach(_site(node, found[0], x=found[1]))
    return [node for node in graph.nodes if "site" in node.meta]


def _attach(site: Site | None) -> None:
    if site is None or not all(map(is_served, [site.end, *site.inputs])):
        return
    node, inputs = site.end, site.end.all_input_nodes
    node.op, node.target = "call_function", _stand_in
    node.args, node.kwargs = tuple(site.inputs), {}
    node.meta |= {"site": site, "fusednorm": OPAQUE}
    _erase_ancestors(inputs)


def _stand_in(*inputs: Tensor) -> None:
    raise AssertionError("every site is put into the graph before that runs")


def _site(node: Node, spec: Call, keeps_channels_last: bool = False, **nodes: Any) -> Site | None:
    operands = {name: Operand((each,)) for name, each in nodes.items() if each is not None}
    for name in operands.keys() & {"weight", "bias"}:
        if value(nodes[name]).dim() > 1:
            operands[name] = Operand((nodes[name],), torch.flatten)
    empty: Any = dict.fromkeys(OPERANDS)
    spec = spec._replace(out_dtype=value(node).dtype, **empty)
    site = Site(spec, operands, node, (node,), keeps_channels_last=keeps_channels_last)
    site = without_permutations(site)
    return site if site.spec.dim != -1 or lies_in_rows(node) else None


def _from_torch(node: Any) -> Site | None:
    name = _TORCHS[node.target]
    signature = inspect.signature(getattr(F, name))
    try:
        bound = signature.bind(*node.args, **node.kwargs)
    except TypeError:  # Those in `torch` also take a flag for cuDNN.
        return None
    bound.apply_defaults()
    given, x = bound.arguments, value(bound.arguments["input"])
    eps = torch.finfo(torch.float32).eps if given["eps"] is None else given["eps"]
    spec = Call(x, eps=eps, centre=name != "rms_norm")
    if "normalized_shape" not in given:
        spec = spec._replace(dim=1 - x.dim(), groups=given.get("num_groups", x.shape[1]))
        if given.get("running_mean") is not None or not given.get("use_input_stats", True):
            return None
    elif len(given["normalized_shape"]) != 1:
        return None
    is_constant = isinstance(eps, int | float) and isinstance(spec.groups, int)
    if not is_constant or written_after(node, given["input"]):
        return None
    keeps = name == "group_norm" and x.is_cpu  # As torch's does, whatever its fake says.
    return _site(
        node, spec, keeps, x=given["input"], weight=given["weight"], bias=given.get("bias")
    )


def _from_operator(node: Any) -> Site | None:
    call = Call(*node.args[0].args, **node.args[0].kwargs)
    vectors = all(p is None or value(p).dim() == 1 for p in (call.weight, call.bias))
    is_bare = uses_only(call, "weight", "bias", "dim", "groups", "scale_offset", "l2", "gain")
    is_constant = not any(isinstance(getattr(call, n), Node) for n in {*Call._fields} - {*OPERANDS})
    is_alone = all(user is node or not user.users for user in node.args[0].users)
    if not (node.args[1] == 0 and vectors and is_bare and is_alone and is_constant):
        return None
    erase_unused(user for user in node.args[0].users if user is not node)
    return _site(node, call, x=call.x, weight=call.weight, bias=call.bias)


def _from_mark(node: Any, known: dict[str, Findings], uses_inductor: bool) -> Site | None:
    """A norm that is no plain call of ours runs as it does when patched."""
    original, key, autocast, *operands = node.args
    tensors: list[Any] = [None if each is None else _on_meta(value(each)) for each in operands]
    x, findings = tensors[0], None if written_after(node, *operands) else known.get(key)
    kind = Kind(x.dim(), autocast, *(getattr(tensor, "dtype", tensor) for tensor in tensors))
    formula: Any = findings and findings.formulas.get(kind)
    keeps_channels_last = bool(findings and findings.keep_channels_last)

    def patched(x: Tensor, weight: Any, bias: Any, second: Any, run: Callable = route.run) -> Any:
        return evaluate(run, formula, x, weight, bias, second, keeps_channels_last)

    out = None
    if findings and formula and _fits(formula, findings, operands, tensors):
        out = patched(x, tensors[1], tensors[2], tensors[3], reference.forward)
    if out is not None and operands[3] is None:
        is_reshaped = len(formula.shape) > 1 or formula.group_size or formula.by_frame
        keeps = formula.spec.groups and formula.layout == "input" and value(node).is_cpu
        if not is_reshaped:
            named = dict(zip(("x", "weight", "bias"), operands, strict=False))
            if site := _site(node, formula.spec, keeps_channels_last or bool(keeps), **named):
                return site
    inputs = node.all_input_nodes
    if out is None or uses_inductor:
        node.target, node.args = operator.getitem, ([original], 0)
    else:
        node.target, node.args = patched, tuple(operands)
    node.meta["fusednorm"] = OPAQUE
    _erase_ancestors(inputs)
    return None


def _fits(formula: Any, findings: Findings, operands: list, tensors: list) -> bool:
    sizes, stop = tensors[0].shape, formula.spec.dim + 1 or None
    shapes = (sizes, *findings.shapes, sizes)
    return (
        all(t is None or t.shape == shape for t, shape in zip(tensors, shapes, strict=True))
        and len({value(each).device for each in operands if each is not None}) == 1
        and (not formula.shape or sizes[:stop][-len(formula.shape) :] == formula.shape)
    )


def _on_meta(example: Tensor) -> Any:
    sizes, strides = hints(example.shape), hints(example.stride())
    return torch.empty_strided(sizes, strides, dtype=example.dtype, device="meta")


def _erase_ancestors(nodes: list[Node]) -> None:
    """Those that served only the norm's original code."""
    while nodes:
        node = nodes.pop(nodes.index(max(nodes)))
        if isinstance(value(node), torch.SymFloat):
            float(value(node))  # Adds a guard, because the formula has it as a constant.
        if not node.users and node.op.startswith("call_"):
            nodes = list({*nodes, *node.all_input_nodes})
            node.graph.erase_node(node)
