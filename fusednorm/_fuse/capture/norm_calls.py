"""The three ways in which a block calls a norm, behind one interface.

Each is the function of a step, and takes (x, weight, bias). Calling it runs the norm as it would
run without `fuse`. `examine` predicts its result from fake tensors, and says which `Call` it is.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._op import library, route
from ..._op.replay import replayed
from ..._op.signature import KERNEL_DTYPES, Call
from ..._patch.forward import PatchedNorm
from ..._torch import internals

_NO_TENSOR: Any = None


class NormFacts(NamedTuple):
    spec: Call | None  # Without its tensors. None if the norm cannot take in neighbours.
    keeps_input: bool  # Whether the original saves x itself for backward, and no copy of it.


def _empty_result(call: Call) -> tuple[Tensor, None, None]:
    return library.empty_output(call.x, call.dim, call.out_dtype), None, None


class OfPatchedModule(NamedTuple):
    norm: PatchedNorm

    def __call__(self, x: Tensor, weight: Any, bias: Any) -> Any:
        out = self.norm.run(x, weight, bias, None)
        if out is None:  # Torch may have given x other strides than its fake implementation did.
            out = self.norm.evaluate(route.run, x.contiguous(), weight, bias, None)
        return out

    def examine(self, x: Tensor, weight: Any, bias: Any) -> tuple[Any, NormFacts]:
        formula = self.norm.formula
        is_reshaped = len(formula.shape) > 1 or formula.group_size or formula.by_frame
        # An RMSNorm that is written out multiplies x itself only if it has no need to widen it.
        is_wide_rms_norm = x.dtype == torch.float32 and not formula.spec.centre
        is_direct = self.norm.is_torchs or formula.starts_with_layer_norm or is_wide_rms_norm
        keeps_input = is_direct and formula.spec.out_dtype == x.dtype
        out = self.norm.evaluate(_empty_result, x, weight, bias, None)
        return out, NormFacts(None if is_reshaped else formula.spec, keeps_input)


@replayed
def _run_ours(spec: Call, x: Tensor, weight: Any, bias: Any) -> Tensor:
    return route.run(spec._replace(x=x, weight=weight, bias=bias))[0]


class OfOurs(NamedTuple):
    spec: Call

    def __call__(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        return _run_ours(self.spec, x, weight, bias)

    def examine(self, x: Tensor, weight: Any, bias: Any) -> tuple[Any, NormFacts]:
        return _empty_result(self.spec._replace(x=x))[0], NormFacts(self.spec, True)


class OfTorch(NamedTuple):
    name: str
    extent: Any  # The normalised shape, or the number of groups.
    eps: float | None

    def __call__(self, x: Tensor, weight: Any, bias: Any) -> Tensor:
        if self.name == "instance_norm":
            return F.instance_norm(x, weight=weight, bias=bias, eps=self.eps)  # type: ignore[arg-type]
        parameters = (weight,) if self.name == "rms_norm" else (weight, bias)
        return getattr(F, self.name)(x, self.extent, *parameters, self.eps)

    def examine(self, x: Tensor, weight: Any, bias: Any) -> tuple[Any, NormFacts]:
        out = self(x, weight, bias)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        spec = Call(_NO_TENSOR, eps=eps, centre=self.name != "rms_norm", out_dtype=out.dtype)
        if self.name in ("group_norm", "instance_norm"):
            spec = spec._replace(dim=1 - x.dim(), groups=self.extent or x.shape[1])
        if self.name == "group_norm" and x.is_cpu and x.dim() in (4, 5):
            # On the CPU it keeps the channels last, whatever its fake implementation says.
            formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
            own = formats[x.dim() - 3 if internals.counts_as_channels_last(x) else 0]
            out = torch.empty_like(out, memory_format=own)
        is_served = x.dtype in KERNEL_DTYPES and (spec.groups or len(self.extent) == 1)
        if not is_served or route.exceeded_limit(x, (x.shape[spec.dim],)):
            return out, NormFacts(None, True)
        is_direct = self.name != "rms_norm" or x.is_cuda or x.dtype == torch.float32
        return out, NormFacts(spec, is_direct and out.dtype == x.dtype)


# A shortcut knows a function by its address, so equal norms must be one object.
of_patched_module = functools.lru_cache(maxsize=1024)(OfPatchedModule)
of_ours = functools.lru_cache(maxsize=1024)(OfOurs)
_of_torch = functools.lru_cache(maxsize=1024)(OfTorch)

# These have the signatures of torch's functions, in `torch.nn.functional` and in `torch`.


def _layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None,
    eps: float = 1e-5, cudnn_enable: bool = True,
) -> tuple:  # fmt: skip
    return _of_torch("layer_norm", tuple(normalized_shape), float(eps)), (input, weight, bias)


def _rms_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> tuple:
    eps = None if eps is None else float(eps)
    return _of_torch("rms_norm", tuple(normalized_shape), eps), (input, weight, None)


def _group_norm(
    input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> tuple:  # fmt: skip
    return _of_torch("group_norm", num_groups, float(eps)), (input, weight, bias)


def _instance_norm(
    input: Any, running_mean: Any = None, running_var: Any = None, weight: Any = None,
    bias: Any = None, use_input_stats: bool = True, momentum: float = 0.1, eps: float = 1e-5,
) -> tuple | None:  # fmt: skip
    if running_mean is not None or running_var is not None or not use_input_stats:
        return None
    return _of_torch("instance_norm", None, float(eps)), (input, weight, bias)


_READERS: dict[str, Callable] = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "instance_norm": _instance_norm,
}


def read_torch_call(name: str, args: tuple, kwargs: dict) -> tuple[OfTorch, tuple] | None:
    """The norm and its tensors. None leaves the call, and any error in it, to torch."""
    try:
        return _READERS[name](*args, **kwargs)
    except (TypeError, ValueError):
        return None
