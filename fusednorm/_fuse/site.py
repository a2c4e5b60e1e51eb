"""One call of ours, and the nodes of a graph that it stands for."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from .._op import route
from .._op.copies import contiguous
from .._op.signature import Call
from .._torch.dynamo import counts_as_channels_last, value
from ..functional import _dropout
from .regions import order_of


def as_it_is(tensor: Tensor) -> Tensor:
    return tensor


class Operand(NamedTuple):
    nodes: tuple[Node, ...]
    prepare: Callable[..., Tensor] = as_it_is  # From their values.


def inverse(order: Sequence[int]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def ranked(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


@dataclasses.dataclass(frozen=True)
class Site:
    spec: Call  # Without its tensors.
    operands: dict[str, Operand]
    end: Any  # The node of the output. Operands broadcast against its shape.
    nodes: tuple[Node, ...] = ()
    summed: Node | None = None
    view: tuple[int, ...] | None = None  # If that shape is not x's, how its dimensions nest in x.
    keeps_channels_last: bool = False

    def has(self, *names: str) -> bool:
        return not self.operands.keys().isdisjoint(names)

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
    def width(self) -> int:
        return int(value(self.operands["x"].nodes[0]).shape[self.spec.dim])

    def function(self, pipeline: Callable[[Call], Any]) -> Callable[..., tuple[Tensor, Any]]:
        """From (the output's sizes, *inputs) to (out, summed). It keeps no node alive."""
        spec, view = self.spec, self.view
        steps = [(name, len(nodes), prepare) for name, (nodes, prepare) in self.operands.items()]
        order = order_of(value(self.end))
        rank, back, is_natural = len(order), inverse(order), list(order) == sorted(order)
        keeps = self.keeps_channels_last and spec.dim == 1 - rank

        def fused_norm(sizes: Sequence[int], *tensors: Tensor) -> tuple[Tensor, Any]:
            fields: dict[str, Any] = {}
            start = 0
            for name, count, prepare in steps:
                fields[name], start = prepare(*tensors[start : start + count]), start + count
            x = fields["x"]
            if view is not None:
                x = x.reshape([sizes[dim] for dim in view]).permute(inverse(view))
            if spec.dim != -1 and not (keeps and counts_as_channels_last(x)):
                x = contiguous(x) if is_natural else contiguous(x.permute(order)).permute(back)
            fields["x"] = x
            if permutes := spec.dim == -1 and not is_natural:  # The kernels write contiguous rows.
                wide = [(n, t) for n, t in fields.items() if t.dim() != 1]
                fields |= {n: ranked(t, rank).permute(order) for n, t in wide}
            if spec.head_size:
                fields |= {n: fields[n].squeeze(-2) for n in ("cos", "sin") if fields[n].dim() > 1}
                fields["x"] = fields["x"].flatten(-2)
            out, _, summed = pipeline(spec._replace(**fields))
            if spec.head_size:
                out = out.unflatten(-1, (-1, spec.head_size))
            return out.permute(back) if permutes else out, summed

        return fused_norm

    def evaluate(self, trial: Any, pipeline: Callable[[Call], Any], values: Any = None) -> Any:
        """On a trial's leaves, or on these values of its nodes, and all in its one dtype."""

        def run(call: Call) -> Any:
            call = call._replace(step_dtype=None, out_dtype=trial.dtype)
            call = call._replace(summed_dtype=trial.dtype) if call.summed_dtype else call
            return pipeline(call._replace(seed=trial.seed) if call.dropout_p else call)

        tensors = [(values or trial.values)[node] for node in self.inputs]
        return self.function(run)(trial.sizes(value(self.end)), *tensors)

    @property
    def name(self) -> str:
        """Of the public function that makes such a call."""
        spec, kind = self.spec, "layer" if self.spec.centre else "rms"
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

    @property
    def inputs(self) -> list[Node]:
        return [node for part in self.parts for node in part.inputs]

    def function(self, pipeline: Callable[[Call], Any]) -> Callable[..., tuple[Tensor, Any]]:
        parts, dim = [(part.function(pipeline), len(part.inputs)) for part in self.parts], self.dim

        def fused_norms(sizes: Sequence[int], *tensors: Tensor) -> tuple[Tensor, Any]:
            rest = iter(tensors)
            outputs = [run(sizes, *itertools.islice(rest, count))[0] for run, count in parts]
            return torch.cat(outputs, dim), None

        return fused_norms


def on_kernels(call: Call) -> Any:
    return route.run(_dropout.with_dropout("fuse", call, call.dropout_p))
