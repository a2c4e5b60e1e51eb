"""Reduces DTensors, nested tensors and ExpandedWeights to the plain tensors that they hold.

The kernels know only dense tensors on one device. For each of these subclasses we unwrap the
operands, run an ordinary call, and wrap the results again.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter

from .._torch import private
from .deferral import OwnMode
from .permutations import inverse
from .signature import ArgumentError, Call, mapped, operands


def is_distributed(tensor: Tensor | None) -> bool:
    # The class is compared by name, because importing torch.distributed.tensor is slow.
    return type(tensor).__name__ == "DTensor"


def is_expanded(parameter: Any) -> bool:
    """Whether this is an ExpandedWeight, torch's wrapper that collects per-sample gradients."""
    return type(parameter).__name__ == "ExpandedWeight"


def per_sample(parameter: Any, x: Tensor) -> Tensor | None:
    """Turns an ExpandedWeight into a tensor of [B, 1, ..., *its shape], with a copy per sample.

    That tensor's gradient reaches the weight's `grad_sample`. Other parameters are left alone.
    """
    if not is_expanded(parameter):
        return parameter
    shape = parameter.shape
    zeros = parameter.data.new_zeros((len(x), *[1] * (x.dim() - len(shape) - 1), *shape))
    # Few of torch's functions accept an ExpandedWeight. layer_norm does, and on an input of zeros
    # it returns its bias.
    return F.layer_norm(zeros, shape, None, parameter).to(parameter.dtype)


def is_ragged(shape: tuple) -> bool:
    """Whether the shape includes the ragged dimension of a nested tensor."""
    return any(isinstance(size, torch.SymInt) and size.node.is_nested_int() for size in shape)


def unsharded(tensor: Any, start: int, stop: int | None = None) -> Tensor:
    """Gathers a DTensor along the dimensions start:stop, so that they can be reshaped.

    A plain tensor is returned as it is.
    """
    if not is_distributed(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    dims = range(tensor.dim())[start:stop]
    sharded_dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    if not any(dim in dims for dim in sharded_dims):
        # Even a redistribution that moves nothing would all-reduce a parameter's gradient.
        return tensor
    placements = [
        Replicate() if dim is None or dim in dims else placement
        for dim, placement in zip(sharded_dims, tensor.placements, strict=True)
    ]
    return tensor.redistribute(placements=placements)


def run_distributed(run: Callable[[Call], Any], call: Call) -> tuple[Tensor, Any, Any]:
    """Runs a call on DTensors. Each rank passes its own rows of x to `run`.

    The normalised dimensions are gathered, and the other operands are sharded to match x's rows.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    for name, tensor in operands(call).items():
        if not is_distributed(tensor):
            raise ArgumentError(
                f"fusednorm: {name} is a plain tensor, but other arguments are DTensors; convert "
                "it with DTensor.from_local or distribute_tensor"
            )
    x: Any = call.x
    mesh, ndim = x.device_mesh, x.dim()
    # The residual stream's placements win, so that a partial x is reduce-scattered onto them.
    leader: Any = x if call.residual is None else call.residual
    normalised = range(1, ndim) if call.groups else [ndim + call.dim]
    if not call.normalises and call.cos is None:  # Then no column depends on another.
        normalised = []
    # For each dimension of the mesh, this has the dimension of x that stays sharded, or None.
    sharded_dims = [
        p.dim if type(p) is Shard and p.dim not in normalised else None for p in leader.placements
    ]
    x_placements = [Replicate() if dim is None else Shard(dim) for dim in sharded_dims]

    # The annotations are quoted, because the Dynamo of torch 2.8 cannot evaluate a union.
    def matching_dim(tensor: Tensor, dim: "int | None") -> "int | None":
        """Returns the operand's dimension that runs along x's `dim`, or None if it broadcasts."""
        if dim is None or dim > ndim + call.dim:
            return None
        if call.positions is not None and (tensor is call.cos or tensor is call.sin):
            return None  # Their rows are positions, and not x's.
        own = dim - ndim + tensor.dim()
        return own if own >= 0 and tensor.shape[own] == x.shape[dim] else None

    def to_local(tensor: Any) -> Any:
        if tensor is x:
            return x.redistribute(mesh, x_placements).to_local()
        placements: list[Any] = []
        grad_placements: list[Any] = []
        for dim in sharded_dims:
            own = matching_dim(tensor, dim)
            placements.append(Replicate() if own is None else Shard(own))
            # An operand that the ranks share gets a part of its gradient from each rank's rows.
            is_shared = dim is not None and own is None
            grad_placements.append(Partial() if is_shared else placements[-1])
        # Even a redistribution that moves nothing would all-reduce that gradient in every backward.
        if tensor.device_mesh != mesh or list(tensor.placements) != placements:
            tensor = tensor.redistribute(mesh, placements)
        return tensor.to_local(grad_placements=grad_placements)

    def from_local(tensor: Tensor) -> Tensor:
        """A DTensor declares its global strides, and its shard must lie in the same order."""
        order = list(range(ndim))
        if call.dim != -1:  # The output has x's memory format.
            order = list(torch.empty_strided(x.shape, x.stride(), device="meta").dim_order())
        stride = torch.empty_permuted(x.shape, order, device="meta").stride()
        tensor = tensor.permute(order).contiguous().permute(inverse(order))
        return DTensor.from_local(tensor, mesh, x_placements, shape=x.shape, stride=stride)

    out, _, summed = run(mapped(call, to_local))
    return from_local(out), None, None if summed is None else from_local(summed)


def map_nested(nested: Any, norm: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `norm` to a nested tensor: to a jagged one in one call, or else part by part."""
    if nested.layout != torch.jagged:
        return torch.nested.as_nested_tensor([norm(part) for part in nested.unbind()])
    return torch.nested.nested_tensor_from_jagged(
        norm(nested.values()),
        offsets=nested.offsets(),
        lengths=nested.lengths(),
        jagged_dim=nested._ragged_idx,
        min_seqlen=nested._maybe_min_seqlen,
        max_seqlen=nested._maybe_max_seqlen,
    )


def has_overriding_mode() -> bool:
    """Whether a TorchFunctionMode is active that may change what torch's functions compute.

    Our own modes do not count. Nor does `torch.set_default_device`, which is a mode too, but
    changes only where new tensors go.
    """
    others = (mode for mode in private.function_modes() if not isinstance(mode, OwnMode))
    return any(type(mode).__name__ != "DeviceContext" for mode in others)


def is_ordinary(tensor: Any) -> bool:
    """Whether this is a dense tensor whose class leaves torch's functions alone."""
    cls = type(tensor)
    overrides_nothing = cls is Tensor or (
        issubclass(cls, Parameter)
        and cls.__torch_function__ is Parameter.__torch_function__
        and cls.__torch_dispatch__ is Tensor.__torch_dispatch__
    )
    return overrides_nothing and tensor.layout is torch.strided
