"""cuDNN's norms, through its graph front end, as a differentiable function."""

from typing import Any

import cudnn
import torch
from torch import Tensor

from .operations import EPS, Norm


def as_rows(tensor: Tensor) -> Tensor:
    """cuDNN wants four dimensions, and normalises over all but the first."""
    return tensor.detach().view(-1, tensor.shape[-1], 1, 1)


class Operation:
    """One cuDNN operation, planned by the first heuristic for the tensors of its first call."""

    def __init__(self, name: str, **attributes: object) -> None:
        self.name, self.attributes = name, attributes
        self.handle = cudnn.create_handle()
        self.graph = None

    def __call__(self, inputs: dict[str, Tensor], outputs: list[Tensor]) -> None:
        cudnn.set_stream(handle=self.handle, stream=torch.cuda.current_stream().cuda_stream)
        if self.graph is None:
            self.plan(inputs, outputs)
        bound = dict(zip(self.nodes, [*inputs.values(), *outputs], strict=True))
        self.graph.execute(bound, self.workspace, handle=self.handle)

    def plan(self, inputs: dict[str, Tensor], outputs: list[Tensor]) -> None:
        fp32 = cudnn.data_type.FLOAT
        graph = cudnn.pygraph(
            handle=self.handle, compute_data_type=fp32, intermediate_data_type=fp32
        )
        sources = {name: graph.tensor_like(tensor) for name, tensor in inputs.items()}
        returned = getattr(graph, self.name)(**sources, **self.attributes)
        results = [node for node in returned if node is not None][: len(outputs)]
        for node, tensor in zip(results, outputs, strict=True):
            node.set_output(True).set_data_type(tensor.dtype)
        graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        size = max(graph.get_workspace_size(), 1)
        self.workspace = outputs[0].new_empty(size, dtype=torch.uint8)
        self.nodes = [*sources.values(), *results]
        self.graph = graph


def make_norm(centre: bool) -> Norm:
    """For one shape. Takes (x, weight, bias) if `centre`, else (x, weight)."""
    training = cudnn.norm_forward_phase.TRAINING
    if centre:
        run_forward = Operation("layernorm", norm_forward_phase=training)
        run_backward = Operation("layernorm_backward")
        parameter_names, statistic_names = ("scale", "bias"), ("mean", "inv_variance")
    else:
        run_forward = Operation("rmsnorm", norm_forward_phase=training)
        run_backward = Operation("rmsnorm_backward", has_dbias=False)
        parameter_names, statistic_names = ("scale",), ("inv_variance",)
    eps = torch.full((1, 1, 1, 1), EPS)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *parameters: Tensor) -> Tensor:
            rows, out = as_rows(x), torch.empty_like(x)
            statistics = [
                x.new_empty((len(rows), 1, 1, 1), dtype=torch.float32) for _ in statistic_names
            ]
            named = dict(zip(parameter_names, map(as_rows, parameters), strict=True))
            run_forward({"input": rows, **named, "epsilon": eps}, [as_rows(out), *statistics])
            ctx.save_for_backward(x, parameters[0], *statistics)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            x, weight, *statistics = ctx.saved_tensors
            grads = (torch.empty_like(x), *(torch.empty_like(weight) for _ in parameter_names))
            inputs = {"grad": as_rows(grad), "input": as_rows(x), "scale": as_rows(weight)}
            inputs.update(zip(statistic_names, statistics, strict=True))
            run_backward(inputs, [as_rows(tensor) for tensor in grads])
            return grads

    return Function.apply
