"""A *site* is one call of ours, with the nodes of a bundle's graph that the call stands for.

It starts as a bare norm, and growth.py adds one stage at a time. Sites never change: growing makes
a new one, so the rewriter can fall back on a smaller site when a larger one fails a check.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._op import into
from .._op.combinations import Extent, combine
from .._op.copies import contiguous
from .._op.permutations import inverse
from .._op.signature import KERNEL_DTYPES, OPERANDS, Call
from .._torch.internals import counts_as_channels_last
from .nodes import value
from .regions import order_of

# These have no public function, so the report does not count them.
SCALED_ADD, CONVOLUTION_BIAS = "scaled add", "a convolution's bias"
_STAGES_BY_OPERAND = {
    "residual": "add",
    "pre_bias": "pre_bias",
    "gate": "gate",
    "scale": "modulate",
    "shift": "modulate",
    "cos": "rotate",
}


def as_it_is(tensor: Tensor) -> Tensor:
    return tensor


class Operand(NamedTuple):
    """One operand of the call: `prepare` makes it from the values of `nodes`."""

    nodes: tuple[Node, ...]
    prepare: Callable[..., Tensor] = as_it_is


def ranked(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


@dataclasses.dataclass(frozen=True)
class Site:
    spec: Call  # This holds the call's options, and none of its tensors.
    operands: dict[str, Operand]
    end: Any  # This is the node of the output. The operands broadcast against its shape.
    nodes: tuple[Node, ...] = ()  # The call replaces these, which are in the graph's order.
    summed: Node | None = None  # The node of the residual sum, which is a second output.
    # If the output's shape is not x's, this says how the output's dimensions nest in x's memory.
    view: tuple[int, ...] | None = None
    keeps_channels_last: bool = False

    def has(self, *names: str) -> bool:
        return not self.operands.keys().isdisjoint(names)

    def takes(self, stage: str) -> bool:
        """Whether the site lacks that stage, and some kernel runs it beside the site's others."""
        spec = self.spec
        used = {name for operand, name in _STAGES_BY_OPERAND.items() if self.has(operand)}
        used |= {"l2"} if spec.l2 else set()
        used |= {"activate"} if spec.out_activation != "none" else set()
        extent = Extent.LAST_DIMENSION if spec.dim == -1 else Extent.OTHER_DIMENSION
        extent = Extent.GROUPS if spec.groups else extent if spec.normalises else Extent.NOTHING
        return stage not in used and combine(extent, used | {stage})

    @property
    def has_rows(self) -> bool:
        """Whether it is a LayerNorm or RMSNorm over the last dimension, with no activation."""
        spec = self.spec
        return spec.dim == -1 and not (spec.groups or spec.l2) and spec.out_activation == "none"

    def grown(self, nodes: Sequence[Node], operands: dict, options: dict, **changes: Any) -> "Site":
        return dataclasses.replace(
            self, nodes=tuple(sorted({*self.nodes, *nodes})), operands=self.operands | operands,
            spec=self.spec._replace(**options), **changes,
        )  # fmt: skip

    @property
    def inputs(self) -> list[Node]:
        return [node for operand in self.operands.values() for node in operand.nodes]

    @property
    def saved_nodes(self) -> list[Node]:
        """The nodes whose values the kernels' backward reads, other than the weight and bias."""
        names = {"gate", "scale", "branch_scale", "pre_bias", "cos", "sin"}
        only_rotates = self.has("cos") and not self.spec.normalises
        if (self.summed is None and not only_rotates) or self.has("branch_scale"):
            names.add("x")
        if self.spec.out_activation != "none":
            names.add("shift")
        kept = [node for name in names & self.operands.keys() for node in self.operands[name].nodes]
        return kept if self.summed is None else [*kept, self.summed]

    @property
    def width(self) -> int:
        (node, *_), prepare = self.operands["x"]
        return prepare(value(node)).shape[self.spec.dim]

    def function(self, pipeline: Callable[[Call], Any]) -> Callable[..., tuple[Tensor, Any]]:
        """Returns a function from the output's sizes and the `inputs` to (out, summed).

        `pipeline` runs the `Call`. The function refers to no node, so the graph can be freed.
        """
        make_call, finish = self.halves()

        def fused_norm(sizes: Sequence[int], *inputs: Tensor) -> tuple[Tensor, Any]:
            out, _, summed = pipeline(make_call(sizes, *inputs))
            return finish(out), summed

        return fused_norm

    def halves(self) -> tuple[Callable[..., Call], Callable[[Tensor], Tensor]]:
        """What `function` does before the call, and what it does to the call's output."""
        spec, view = self.spec, self.view
        view_back = inverse(view or ())
        view_is_natural = view_back == sorted(view_back)
        bounds = itertools.accumulate(
            (len(each.nodes) for each in self.operands.values()), initial=0
        )
        steps = [
            (Call._fields.index(name), start, stop, operand.prepare)
            for (name, operand), (start, stop) in zip(
                self.operands.items(), itertools.pairwise(bounds), strict=True
            )
        ]
        order = order_of(value(self.end))
        rank, back, is_natural = len(order), inverse(order), list(order) == sorted(order)
        keeps = self.keeps_channels_last and spec.dim == 1 - rank
        permutes = spec.dim == -1 and not is_natural  # The kernels write contiguous rows.
        tables = [
            node for name in ("cos", "sin") if self.has(name) for node in self.operands[name].nodes
        ]
        has_wide_tables = any(value(node).dtype.to_real() not in KERNEL_DTYPES for node in tables)

        is_viewed = view is not None or spec.dim != -1
        lacks_scale = self.has("shift") and not self.has("scale")
        x_at, cos_at, sin_at = map(Call._fields.index, ("x", "cos", "sin"))
        scale_at, shift_at = map(Call._fields.index, ("scale", "shift"))
        tensors_at = [at for at, *_ in steps if Call._fields[at] in OPERANDS]

        # This runs in every call, so it fills in the fields by their positions.
        def make_call(sizes: Sequence[int], *inputs: Tensor) -> Call:
            fields: list[Any] = list(spec)
            for at, start, stop, prepare in steps:
                fields[at] = inputs[start] if prepare is as_it_is else prepare(*inputs[start:stop])
            if is_viewed:
                fields[x_at] = laid_out(fields[x_at], sizes)
            if lacks_scale:  # The kernels take no shift without one.
                shift = fields[shift_at]
                fields[scale_at] = shift.new_zeros(shift.shape[-1]).expand(shift.shape)
            # The kernels take no float64 tables. A trial keeps them, since its x is float64 too.
            if has_wide_tables and fields[x_at].dtype in KERNEL_DTYPES:
                fields[cos_at], fields[sin_at] = fields[cos_at].float(), fields[sin_at].float()
            for at in tensors_at if permutes else ():
                if fields[at].dim() != 1:
                    fields[at] = ranked(fields[at], rank).permute(order)
            if spec.head_size:
                fields[x_at] = fields[x_at].flatten(-2)
                for at in (cos_at, sin_at):
                    fields[at] = fields[at].squeeze(-2) if fields[at].dim() > 1 else fields[at]
            return tuple.__new__(Call, fields)

        def finish(out: Tensor) -> Tensor:
            if spec.head_size:
                out = out.view(*out.shape[:-1], -1, spec.head_size)
            return out.permute(back) if permutes else out

        def laid_out(x: Tensor, sizes: Sequence[int]) -> Tensor:
            if view is not None:
                x = x.reshape([sizes[dim] for dim in view])
                x = x if view_is_natural else x.permute(view_back)
            if spec.dim != -1 and not (keeps and counts_as_channels_last(x)):
                x = contiguous(x) if is_natural else contiguous(x.permute(order)).permute(back)
            return x

        return make_call, finish

    def evaluate(self, values: dict[Node, Any], pipeline: Callable[[Call], Any]) -> Any:
        """Runs the call on a trial's values, with every result in float64."""

        def run(call: Call) -> Any:
            summed_dtype = call.summed_dtype and torch.float64
            return pipeline(
                call._replace(step_dtype=None, out_dtype=torch.float64, summed_dtype=summed_dtype)
            )

        return self.function(run)(value(self.end).shape, *(values[node] for node in self.inputs))

    @property
    def name(self) -> str:
        """The name of the public function that makes such a call, which the report shows."""
        spec, kind = self.spec, "layer" if self.spec.centre else "rms"
        if not spec.normalises:
            return (
                "rope"
                if self.has("cos")
                else "gated_activation"
                if self.has("gate")
                else SCALED_ADD
            )
        if spec.l2:
            return "l2_norm"
        if spec.groups:
            return "instance_norm" if spec.groups == self.width else "group_norm"
        name = "adaln_modulate" if self.has("scale") else f"{kind}_norm"
        prefix = "add_" if self.has("residual") else "gated_" if self.has("gate") else ""
        return prefix + name + "_rope" * self.has("cos")


@dataclasses.dataclass(frozen=True)
class Joined(Site):
    """Norms whose outputs are concatenated, as those of a text's and an image's queries are."""

    parts: tuple[Site, ...] = ()
    dim: int = 0
    writes_in_place: bool = False  # Each norm writes its part of the result. That has no backward.

    @property
    def inputs(self) -> list[Node]:
        return [node for part in self.parts for node in part.inputs]

    @property
    def saved_nodes(self) -> list[Node]:
        return [node for part in self.parts for node in part.saved_nodes]

    def function(self, pipeline: Callable[[Call], Any]) -> Callable[..., tuple[Tensor, Any]]:
        if self.writes_in_place:
            return self._function_in_place()
        parts, dim = [(part.function(pipeline), len(part.inputs)) for part in self.parts], self.dim

        def fused_norms(sizes: Sequence[int], *tensors: Tensor) -> tuple[Tensor, Any]:
            rest = iter(tensors)
            outputs = [run(sizes, *itertools.islice(rest, count))[0] for run, count in parts]
            return torch.cat(outputs, dim), None

        return fused_norms

    def _function_in_place(self) -> Callable[..., tuple[Tensor, Any]]:
        # A part's call has its dimensions in the order in which its own result would lie.
        parts = [(p.halves()[0], len(p.inputs), order_of(value(p.end))) for p in self.parts]
        dim, dtype = self.dim, self.spec.out_dtype

        def fused_norms(sizes: Sequence[int], *tensors: Tensor) -> tuple[Tensor, Any]:
            rest = iter(tensors)
            calls = [make(sizes, *itertools.islice(rest, count)) for make, count, _ in parts]
            inputs = [
                c.x.permute(inverse(order)) for c, (*_, order) in zip(calls, parts, strict=True)
            ]
            shape, lengths = list(inputs[0].shape), [x.shape[dim] for x in inputs]
            shape[dim] = sum(lengths)
            out = inputs[0].new_empty(shape, dtype=dtype)
            for call, piece, (*_, order) in zip(calls, out.split(lengths, dim), parts, strict=True):
                into.run("fuse", call, call.x.shape, piece.permute(order))
            return out, None

        return fused_norms
