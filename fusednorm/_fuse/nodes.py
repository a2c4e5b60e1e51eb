"""What a node of Dynamo's graph does, told by the ATen calls that it makes, however it is spelt."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from .._op.signature import KERNEL_DTYPES
from .._torch.dynamo import (
    Recorder,
    computed,
    hints,
    memory_of,
    tree_leaves,
    value,
    varying,
    without_logging,
)

COPIES = {"to_copy", "clone", "contiguous", "alias"}
ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "addcmul"}
ACTIVATIONS = {"silu", "relu", "leaky_relu", "gelu", "sigmoid"}
_CUTS = {"slice", "select", "unbind", "split", "split_with_sizes"}
_MOVES = {"view", "unsafe_view", "expand", "permute", "transpose", "t", "squeeze", "unsqueeze"}
_MOVES |= {*_CUTS, "cat", "stack", "flip", "roll"}
_MOVES |= {"copy", "empty_like", "zeros_like", "view_as_complex", "view_as_real", "complex"}
_CASTS = {"to", "type", "type_as", "float", "half", "bfloat16", "double"}
_LIBRARIES = ("torch", "_operator", "builtins", "einops")
_DTYPES = (*KERNEL_DTYPES, torch.float64, torch.complex64, torch.complex128)


class Facts(NamedTuple):
    calls: list[tuple[str, tuple, dict]]
    writes: set[int]  # The memory that it may write to.
    dropout: float = 0.0

    @property
    def ops(self) -> list[str]:
        """Less copies. A division by a number is a product."""
        names = (
            "mul" if name == "div" and isinstance(args[1], int | float) and not kwargs else name
            for name, args, kwargs in self.calls
        )
        return [name for name in names if name not in COPIES]

    @property
    def is_polynomial(self) -> bool:
        """Then agreeing with a formula on random numbers proves that it is that formula."""
        return set(self.ops) <= ARITHMETIC | _MOVES

    @property
    def moves(self) -> bool:
        return bool(_MOVES.intersection(self.ops))

    @property
    def numbers(self) -> list[float]:
        """The factors and terms that are numbers."""
        return [
            1 / number if name == "div" else number
            for name, args, kwargs in self.calls
            if name in ARITHMETIC or name == "div"
            for number in (*args, *kwargs.values())
            if isinstance(number, int | float)
        ]

    @property
    def constants(self) -> list[float]:
        return [number for number in self.numbers if abs(number) not in (0, 1)]


OPAQUE = Facts([("unknown", (), {})], set())


def facts(node: Node) -> Facts:
    if "fusednorm" not in node.meta:
        try:
            node.meta["fusednorm"] = _observe(node)
        except Exception:  # Then it may do anything to its inputs.
            node.meta["fusednorm"] = OPAQUE._replace(writes=memories(*node.all_input_nodes))
    return node.meta["fusednorm"]


def _observe(node: Node) -> Facts:
    tensors = [each for each in node.all_input_nodes if memories(each)]
    if not tensors or not node.op.startswith("call_"):
        return OPAQUE
    if node.target in (F.dropout, torch.dropout):
        given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        share: Any = given.get("p", 0.5) if given.get("training", given.get("train", True)) else 0
        is_in_place = given.get("inplace", node.args[3:] == (True,)) and share
        return Facts([], memories(tensors[0]) if is_in_place else set(), float(share))

    recorder, stand_ins = Recorder(), {}
    is_mixed = len({t.dtype for t in _tensors(*tensors) if t.is_floating_point()}) > 1

    def stand_in(example: Any) -> Any:
        if not isinstance(example, Tensor):
            is_list = isinstance(example, tuple | list)
            return tuple(map(stand_in, example)) if is_list else hints([example])[0]
        # Autocast is off here.
        dtype = torch.float32 if is_mixed and example.is_floating_point() else example.dtype
        fake = torch.empty_strided(
            hints(example.shape), hints(example.stride()), dtype=dtype, device=example.device
        )
        stand_ins[memory_of(fake)] = memory_of(example), fake
        return fake

    with recorder.fakes, without_logging():
        values = {each: stand_in(value(each)) for each in node.all_input_nodes}
        with recorder:
            call(node, values)
    writes = {stand_ins[memory][0] for memory in recorder.written if memory in stand_ins}
    is_sized = len(tensors) < len(values)
    is_hidden = _hides_something(node, recorder.calls, is_sized)
    return Facts(recorder.calls + OPAQUE.calls * is_hidden, writes)


def _hides_something(node: Node, calls: list, takes_symbols: bool) -> bool:
    """Whether it does what its values at one size and in one dtype would not show."""
    inputs, results = _tensors(*node.all_input_nodes), _tensors(node)
    names = {name for name, *_ in calls}
    rolled = [(*args, None)[2] or range(args[0].dim()) for name, args, _ in calls if name == "roll"]
    is_odd = any(t.dtype not in _DTYPES or t.device != inputs[0].device for t in results)
    is_detached = any(t.requires_grad for t in inputs) and not all(t.requires_grad for t in results)
    cuts = names & _CUTS or node.target in (operator.getitem, operator.setitem)
    home = getattr(node.target, "__module__", None) or "torch"
    # What `allow_in_graph` lets in may have a derivative of its own.
    is_foreign = home.partition(".")[0] not in _LIBRARIES or home.startswith("torch._dynamo")
    return bool(
        is_odd
        or is_foreign
        or (is_detached and not names)
        or (takes_symbols and not names & _MOVES - {"roll"})  # They would be taken for constants.
        or (cuts and len({*map(varying, inputs + results)}) > 1)  # It may span all only now.
        or any(not isinstance(inputs[0].shape[dim], int) for dims in rolled for dim in dims)
        or not (results or node.target is operator.setitem)
    )


def call(node: Node, values: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def _tensors(*nodes: Node) -> list[Tensor]:
    return [t for t in tree_leaves([*map(value, nodes)]) if isinstance(t, Tensor)]


def memories(*nodes: Node) -> set[int]:
    return set(map(memory_of, _tensors(*nodes)))


def written_after(node: Node, *kept: Node | None) -> bool:
    """Whether backward would find any of these changed. The original may have kept a copy."""
    later = (each for each in node.graph.nodes if each > node)
    memory = memories(*filter(None, kept))
    trains = any(tensor.requires_grad for tensor in _tensors(node))
    return trains and any(facts(each).writes & memory for each in later)


def is_served(node: Node) -> bool:
    return isinstance(value(node), Tensor) and value(node).dtype in KERNEL_DTYPES


def is_cast(node: Node) -> bool:
    return node.op == "call_method" and node.target in _CASTS and facts(node).ops == []


def changes_mode(node: Node) -> bool:
    """As a switch of the gradient mode or the stream does. Our calls ignore autocast."""
    has_tensors = memories(node, *node.all_input_nodes)
    is_autocast = "autocast" in getattr(node.target, "__name__", "")
    return node.op.startswith("call_") and value(node) is None and not (has_tensors or is_autocast)


def refuse_reshaping_in_place(graph: Graph) -> None:
    """The earlier nodes' fake results would have the later shape."""
    for node in graph.nodes:
        name = node.target if node.op == "call_method" else ""
        packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
        if packet and torch.Tag.inplace_view in getattr(packet, packet.overloads()[0]).tags:
            raise NotImplementedError(f"it calls `{name}`, which changes a tensor's shape")


def drop_idle_uses(graph: Graph) -> None:
    """So that reading a tensor's size or dtype does not count as using it."""
    for node in list(graph.nodes):
        result, target = value(node), node.target
        if target is getattr and not node.users:
            graph.erase_node(node)
        elif node.op == "call_method" and target in ("type_as", "to") and len(node.args) == 2:
            other = value(node.args[1])
            if isinstance(other, Tensor) and value(node.args[0]).device == other.device:
                node.target, node.args = "to", (node.args[0], other.dtype)
        elif node.op != "placeholder" and isinstance(result, torch.SymInt | torch.Size):
            sizes = result if isinstance(result, torch.Size) else [result]
            if any(not isinstance(size, int) and size.node.hint is None for size in sizes):
                continue
            found = [computed(size, node) for size in sizes]
            _replace(node, tuple(found) if isinstance(result, torch.Size) else found[0])


def drop_idle_casts(graph: Graph) -> None:
    """Those that return their input."""
    for node in list(graph.nodes):
        if is_cast(node) and memories(node) == memories(node.all_input_nodes[0]):
            _replace(node, node.all_input_nodes[0])


def _replace(node: Node, new: Any) -> None:
    for user in list(node.users):
        user.args = map_arg(user.args, lambda each: new if each is node else each)
        user.kwargs = map_arg(user.kwargs, lambda each: new if each is node else each)
    node.graph.erase_node(node)


def erase_unused(nodes: Iterable[Node]) -> None:
    for node in sorted(set(nodes), reverse=True):
        if not node.users:
            node.graph.erase_node(node)
