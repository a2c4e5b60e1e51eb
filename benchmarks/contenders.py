"""Who takes part: fusednorm, PyTorch, and the peer libraries that happen to be installed."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .cases import Case
from .operations import EPS, Norm


@dataclass(frozen=True)
class Contender:
    label: str
    build: Callable[[Case], Norm | None]  # None where it does not offer the operation.
    module: str = "torch"
    package: str = "torch"
    compiles: bool = False  # At its first call, into a cache on disk.
    fp32_parameters_in: tuple[str, ...] = ()  # Operations that accept no others.

    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.module) is not None

    def adapt(self, case: Case, operands: list[Tensor]) -> list[Tensor]:
        if case.kind not in self.fp32_parameters_in:
            return operands
        x, *parameters = operands
        return [x, *(parameter.detach().float().requires_grad_() for parameter in parameters)]


def compiled(case: Case) -> Norm:
    import torch._functorch.config
    import torch._inductor.config

    # One graph's backward is run many times, so it must not overwrite what forward saved.
    torch._functorch.config.donated_buffer = False
    # Tiles timed while other processes were warming up on the same GPU must not be kept.
    torch._inductor.config.autotune_local_cache = False
    torch._inductor.config.compile_threads = 1
    torch.compiler.reset()
    return torch.compile(case.op.eager, dynamic=False)


def liger(case: Case) -> Norm | None:
    from liger_kernel.ops import fused_add_rms_norm, layer_norm, rms_norm

    # eps, no weight offset, fp32 throughout, and a backward that leaves its gradient alone.
    options = (EPS, 0.0, "gemma", False)
    match case.kind:
        case "rms" | "qk":
            return lambda *operands: rms_norm.LigerRMSNormFunction.apply(*operands, *options, None)
        case "ln" | "lnT":
            return lambda *operands: layer_norm.LigerLayerNormFunction.apply(*operands, EPS)
        case "add":
            function = fused_add_rms_norm.LigerFusedAddRMSNormFunction
            return lambda *operands: function.apply(*operands, *options)
    return None


def quack(case: Case) -> Norm | None:
    kernels = importlib.import_module("quack.rmsnorm")  # The attribute of that name is a function.

    class LayerNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            out, *statistics = kernels.layernorm_fwd(x, weight, bias, EPS, True, True)
            ctx.save_for_backward(x, weight, *statistics)
            return out

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
            x, weight, *statistics = ctx.saved_tensors
            return kernels.layernorm_bwd(x, weight, grad, *statistics)

    match case.kind:
        case "rms" | "qk":
            return lambda x, weight: kernels.rmsnorm(x, weight, eps=EPS)
        case "ln":
            return LayerNorm.apply
        case "add":
            return lambda x, residual, weight: kernels.rmsnorm(
                x, weight, residual=residual, eps=EPS, prenorm=True
            )
    return None


def cudnn(case: Case) -> Norm | None:
    if case.kind not in ("rms", "ln"):
        return None
    from .cudnn_norm import make_norm

    return make_norm(centre=case.kind == "ln")


CONTENDERS = {
    "ours": Contender("fusednorm", lambda case: case.op.ours, "fusednorm", "fusednorm"),
    "eager": Contender("eager", lambda case: case.op.eager),
    "compile": Contender("torch.compile", compiled, "triton", "triton", compiles=True),
    "liger": Contender("Liger", liger, "liger_kernel", "liger-kernel", compiles=True),
    "quack": Contender(
        "Quack", quack, "quack", "quack-kernels", compiles=True, fp32_parameters_in=("ln",)
    ),
    "cudnn": Contender("cuDNN", cudnn, "cudnn", "nvidia-cudnn-frontend"),
}
