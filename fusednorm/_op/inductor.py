"""Teaches Inductor to fold neighbouring adds and casts into our operators.

Inductor cannot fuse anything into an operator that it does not generate, so each of them would
cost another pass over the tensor. Importing this module registers two patterns in Inductor's
post-grad pass, one for `norm` and one for `norm_backward`. Each looks at the nodes around the
operator, and replaces those that the kernels can compute by a change of the operator's arguments.
"""

import operator
import typing
from typing import Any

import torch
from torch import Tensor
from torch._inductor.fx_passes.post_grad import pass_patterns
from torch._inductor.pattern_matcher import (
    CallFunctionVarArgs,
    Match,
    get_mutation_region_id,
    register_graph_pattern,
)
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from .library import norm, norm_backward
from .signature import KERNEL_DTYPES, OPERANDS, Call, as_backward, uses_only

_ADD = torch.ops.aten.add.Tensor
_CAST = torch.ops.prims.convert_element_type.default
_GRAD_NAMES = [f"grad_{name}" for name in OPERANDS]
_FP8_FIELDS = [name for name in Call._fields if name.startswith("fp8_")]
# A call can take in a residual add only if it uses no other optional fields than these.
_COMBINES_WITH_ADD = ("weight", "bias", "scale", "shift", "scale_offset", *_FP8_FIELDS)
# The first pass runs ahead of Inductor's own patterns, which would move adds into matrix products.
_PASS: Any = pass_patterns[0]


class _OperatorNode:
    """An FX node that calls one of our operators, with its arguments and outputs by name.

    The operators return lists, so each output that is used has a `getitem` node.
    """

    def __init__(self, node: Node) -> None:
        self.node = node
        self.op: Any = node.target
        fields = typing.cast(Any, self.op)._schema.arguments
        self.arguments = {field.name: field.default_value for field in fields}
        self.arguments |= dict(zip(self.arguments, node.args, strict=False)) | node.kwargs

    def output_names(self) -> list[str]:
        if self.op is norm_backward:
            return [name for name in _GRAD_NAMES if self.arguments[name]]
        if self.arguments["residual"] is None:
            return ["out", "stats"]
        return ["out", "stats", "summed"]

    def outputs(self) -> dict[Node, str]:
        """Maps each `getitem` node to the name of the output that it takes."""
        names: Any = self.output_names()
        return {item: names[item.args[1]] for item in self.node.users}

    def readers(self, name: str) -> list[Node]:
        """Lists the nodes that use the output of this name."""
        items = [item for item, output in self.outputs().items() if output == name]
        return [reader for item in items for reader in item.users]

    def rewrite(self, absorbed: dict[Node, str], **changes: Any) -> None:
        """Replaces the call by one with these `changes` to its arguments.

        `absorbed` maps each node that the new call makes needless to the output that replaces it.
        """
        old, graph = self.node, self.node.graph
        replaced = self.outputs() | absorbed
        self.arguments |= changes
        arguments = tuple(self.arguments.values())
        values: Any = map_arg(arguments, _value)
        with values[0].fake_mode:
            results = self.op(*values)
        with graph.inserting_before(old):
            self.node = graph.call_function(self.op, arguments)
            self.node.meta = old.meta | {"val": results, "eager_input_vals": (values, {})}
            items = {}
            for index, name in enumerate(self.output_names()):
                items[name] = graph.call_function(operator.getitem, (self.node, index))
                items[name].meta["val"] = results[index]
        for node, name in replaced.items():
            node.replace_all_uses_with(items[name])
        for node in [*replaced, old]:
            graph.erase_node(node)
        for item in items.values():
            if not item.users:
                graph.erase_node(item)

    def can_absorb(self, node: Node) -> bool:
        """Whether `node` can move to this call, because nothing is mutated between the two."""
        graph = self.node.graph
        return get_mutation_region_id(graph, node) == get_mutation_region_id(graph, self.node)


@register_graph_pattern(CallFunctionVarArgs(norm), pass_dict=_PASS)
def _fuse_forward(match: Match, *args: Any, **kwargs: Any) -> None:
    call = _OperatorNode(match.output_node())
    if _only_indexed(call.node):
        _fuse_residual_add(call)
        _fuse_output_cast(call)


@register_graph_pattern(CallFunctionVarArgs(norm_backward), pass_dict=_PASS)
def _fuse_backward(match: Match, *args: Any, **kwargs: Any) -> None:
    call = _OperatorNode(match.output_node())
    if not _only_indexed(call.node):
        return
    _fuse_gradient_widening(call)
    backward = as_backward(*call.arguments.values())
    if uses_only(backward.call, *_COMBINES_WITH_ADD) and "residual" not in backward.wanted:
        _fuse_gradient_add(call)
        _fuse_branch_gradient_cast(call)


def _fuse_residual_add(call: _OperatorNode) -> None:
    """Turns `norm(a + b)` into one call that also returns the sum."""
    arguments, add = call.arguments, call.arguments["x"]
    if not uses_only(Call(**arguments), *_COMBINES_WITH_ADD):
        return
    if not _is_plain_add(add) or not call.can_absorb(add):
        return
    # The sum will come out of this call, so it can be neither another argument nor used earlier.
    is_read_twice = len([value for value in arguments.values() if value is add]) > 1
    if is_read_twice or any(reader < call.node for reader in add.users):
        return
    if any(_would_fuse_into_reader(term) for term in add.args):
        return  # Inductor computes such a term inside the add, and we would make it store the term.
    residual, branch = add.args
    call.rewrite({add: "summed"}, x=branch, residual=residual, summed_dtype=_value(add).dtype)


def _fuse_output_cast(call: _OperatorNode) -> None:
    """Absorbs the casts with which autocast narrows a float32 output for matrix products."""
    readers = call.readers("out")
    dtype = _common_narrowing(readers)
    if dtype and call.arguments["out_dtype"] == torch.float32:
        call.rewrite(dict.fromkeys(readers, "out"), out_dtype=dtype)


def _fuse_gradient_widening(call: _OperatorNode) -> None:
    """Drops a cast of the output's gradient to float32. The kernels read 16 bits as they are."""
    cast = call.arguments["grad_out"]
    if cast.target is not _CAST or cast.args[1] != torch.float32 or not call.can_absorb(cast):
        return
    if _value(cast.args[0]).dtype in KERNEL_DTYPES:
        call.rewrite({}, grad_out=cast.args[0])
        if not cast.users:
            cast.graph.erase_node(cast)


def _fuse_gradient_add(call: _OperatorNode) -> None:
    """Absorbs the add of the residual stream's gradient to the input's, as `grad_summed`."""
    readers = call.readers("grad_x")
    if call.arguments["grad_summed"] is not None or len(readers) != 1:
        return
    add: Any = readers[0]
    if not _is_plain_add(add) or not call.can_absorb(add):
        return
    earlier = [term for term in add.args if term < call.node]
    if earlier and _value(add).dtype == call.arguments["grad_x"]:
        call.rewrite({add: "grad_x"}, grad_summed=earlier[0])


def _fuse_branch_gradient_cast(call: _OperatorNode) -> None:
    """Absorbs a cast of the input's gradient to 16 bits.

    A 16-bit branch on a float32 residual stream needs one gradient in both dtypes. The kernels can
    write it twice, as `grad_x` and as `grad_residual`.
    """
    casts = [reader for reader in call.readers("grad_x") if reader.target is _CAST]
    dtype = _common_narrowing(casts)
    if dtype and call.arguments["grad_x"] == torch.float32:
        absorbed = {item: "grad_residual" for item, n in call.outputs().items() if n == "grad_x"}
        absorbed |= dict.fromkeys(casts, "grad_x")
        call.rewrite(absorbed, grad_x=dtype, grad_residual=torch.float32)


def _value(node: Any) -> Any:
    """Returns the fake tensor that a node computes. A constant is returned as it is."""
    return node.meta.get("val") if isinstance(node, Node) else node


def _only_indexed(node: Node) -> bool:
    """Whether nothing uses the list of outputs as a whole, so that we may change its length."""
    return all(user.target is operator.getitem for user in node.users)


def _is_plain_add(node: Node) -> bool:
    """Whether `node` adds two tensors of its own shape, and lays the sum out as the kernels do."""
    if node.target is not _ADD or node.kwargs or len(node.args) != 2:
        return False
    total = _value(node)
    if not statically_known_true(sym_eq(total.stride(), total.new_empty(total.shape).stride())):
        return False
    return all(
        isinstance(term, Tensor)
        and term.dtype in KERNEL_DTYPES
        and term.device == total.device
        and term.dim() == total.dim()
        and statically_known_true(sym_eq(term.shape, total.shape))
        for term in map(_value, node.args)
    )


def _would_fuse_into_reader(node: Node) -> bool:
    return len(node.users) == 1 and torch.Tag.pointwise in getattr(node.target, "tags", ())


def _common_narrowing(nodes: list[Node]) -> Any:
    """Returns the 16-bit dtype that every one of `nodes` casts to, or None."""
    dtypes = {node.args[1] if node.target is _CAST else None for node in nodes}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None
