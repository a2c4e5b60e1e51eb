"""DTensors, nested tensors and ExpandedWeights, reduced to the plain tensors that they hold."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from .._torch import private
from .deferral import OwnMode
from .signature import ArgumentError, Call, mapped, operands


def is_distributed(tensor: Tensor | None) -> bool:
    # By name, because importing torch.distributed.tensor is slow.
    return type(tensor).__name__ == "DTensor"


def is_expanded(parameter: Any) -> bool:
    return type(parameter).__name__ == "ExpandedWeight"


def per_sample(parameter: Any, x: Tensor) -> Tensor | None:
    """An ExpandedWeight as [B, 1, ..., *its shape], with gradients that reach its `grad_sample`."""
    if not is_expanded(parameter):
        return parameter
    shape = parameter.shape
    zeros = parameter.data.new_zeros((len(x), *[1] * (x.dim() - len(shape) - 1), *shape))
    # Few functions accept one. This one returns its bias.
    return F.layer_norm(zeros, shape, None, parameter).to(parameter.dtype)


def is_ragged(shape: tuple) -> bool:
    return any(isinstance(size, torch.SymInt) and size.node.is_nested_int() for size in shape)


def whole(tensor: Any, start: int, stop: int | None = None) -> Tensor:
    """`tensor`, gathered if it is a DTensor sharded along any of the dimensions start:stop."""
    if not is_distributed(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    dims = range(tensor.dim())[start:stop]
    cuts = [getattr(p, "dim", None) for p in tensor.placements]
    if not any(dim in dims for dim in cuts):
        return tensor  # An idle redistribution would all-reduce a parameter's gradient.
    pairs = zip(cuts, tensor.placements, strict=True)
    placements = [Replicate() if dim is None or dim in dims else p for dim, p in pairs]
    return tensor.redistribute(placements=placements)


def run_distributed(run: Callable[[Call], Any], call: Call) -> tuple[Tensor, Any, Any]:
    """Each rank normalises its own rows of x; the other operands are laid out to match."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    for name, tensor in operands(call).items():
        if not is_distributed(tensor):
            raise ArgumentError(
                f"fusednorm: {name} is a plain tensor, but other arguments are DTensors; convert "
                "it with DTensor.from_local or distribute_tensor"
            )
    x: Any = call.x
    mesh, rank = x.device_mesh, x.dim()
    # The residual stream's layout wins, so that a partial x is reduce-scattered onto it.
    leader: Any = x if call.residual is None else call.residual
    normalised = range(1, rank) if call.groups else [rank + call.dim]
    row_dims = [
        p.dim if type(p) is Shard and p.dim not in normalised else None for p in leader.placements
    ]
    layout = [Replicate() if dim is None else Shard(dim) for dim in row_dims]

    def local(tensor: Any) -> Any:
        if tensor is x:
            return x.redistribute(mesh, layout).to_local()
        placements: list[Any] = []
        grad_placements: list[Any] = []
        for dim in row_dims:
            own = -1 if dim is None or dim > rank + call.dim else dim - rank + tensor.dim()
            varies = own >= 0 and tensor.shape[own] == x.shape[dim]
            placements.append(Shard(own) if varies else Replicate())
            # An operand that all ranks share gets a part of its gradient from each.
            grad_placements.append(placements[-1] if varies or dim is None else Partial())
        # Even an idle redistribution would all-reduce that gradient, in every backward.
        if tensor.device_mesh != mesh or list(tensor.placements) != placements:
            tensor = tensor.redistribute(mesh, placements)
        return tensor.to_local(grad_placements=grad_placements)

    def distributed(tensor: Tensor) -> Tensor:
        order = list(range(rank))
        if call.dim != -1:  # The output has x's memory format.
            order = list(torch.empty_strided(x.shape, x.stride(), device="meta").dim_order())
        stride = torch.empty_permuted(x.shape, order, device="meta").stride()
        inverse = [order.index(dim) for dim in range(rank)]
        tensor = tensor.permute(order).contiguous().permute(inverse)
        return DTensor.from_local(tensor, mesh, layout, shape=x.shape, stride=stride)

    out, _, summed = run(mapped(call, local))
    return distributed(out), None, None if summed is None else distributed(summed)


def map_nested(nested: Any, norm: Callable[[Tensor], Tensor]) -> Tensor:
    if nested.layout != torch.jagged:
        return torch.nested.as_nested_tensor([norm(part) for part in nested.unbind()])
    rows = (nested.offsets(), nested.lengths(), nested._ragged_idx)
    bounds = (nested._maybe_min_seqlen, nested._maybe_max_seqlen)
    return torch.nested.nested_tensor_from_jagged(norm(nested.values()), *rows, *bounds)


def has_overriding_mode() -> bool:
    """`torch.set_default_device` is a mode too, which changes only where new tensors go."""
    others = (mode for mode in private.function_modes() if not isinstance(mode, OwnMode))
    return any(type(mode).__name__ != "DeviceContext" for mode in others)


def is_ordinary(tensor: Any) -> bool:
    """Whether this is a dense tensor whose class leaves torch's functions alone."""
    kind = type(tensor)
    is_inert = kind is Tensor or (
        issubclass(kind, Parameter)
        and kind.__torch_function__ is Parameter.__torch_function__
        and kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    return is_inert and tensor.layout is torch.strided
