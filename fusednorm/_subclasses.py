"""DTensors and nested tensors, reduced to the plain tensors that they hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._checks import ArgumentError
from ._pipeline import Operands, Spec


def is_distributed(tensor: Tensor | None) -> bool:
    # By name, because importing torch.distributed.tensor is slow.
    return type(tensor).__name__ == "DTensor"


def whole(tensor: Any, start: int, stop: int | None = None) -> Tensor:
    """`tensor`, gathered if it is a DTensor sharded along any of the dimensions start:stop."""
    if not is_distributed(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    dims = range(tensor.dim())[start:stop]
    placements = [Replicate() if getattr(p, "dim", None) in dims else p for p in tensor.placements]
    return tensor.redistribute(placements=placements)


def run_distributed(
    run: Callable[[Operands, Spec, bool], tuple[Tensor, Any]], operands: Operands, spec: Spec
) -> tuple[Tensor, Any]:
    """Each rank normalises its own rows of x; the other operands are laid out to match."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None and not is_distributed(tensor):
            raise ArgumentError(
                f"fusednorm: {name} is a plain tensor, but other arguments are DTensors; convert "
                "it with DTensor.from_local or distribute_tensor"
            )
    x: Any = operands.x
    mesh, rank = x.device_mesh, x.dim()
    # The residual stream's layout wins, so that a partial x is reduce-scattered onto it.
    leader: Any = x if operands.residual is None else operands.residual
    row_dims = [
        p.dim if type(p) is Shard and p.dim != rank + spec.dim else None for p in leader.placements
    ]
    layout = [Replicate() if dim is None else Shard(dim) for dim in row_dims]

    def local(tensor: Any) -> Any:
        if tensor is None:
            return None
        if tensor is x:
            return x.redistribute(mesh, layout).to_local()
        placements: list[Any] = []
        grad_placements: list[Any] = []
        for dim in row_dims:
            own = -1 if dim is None or spec.dim != -1 else dim - rank + tensor.dim()
            varies = own >= 0 and tensor.shape[own] == x.shape[dim]
            placements.append(Shard(own) if varies else Replicate())
            # An operand that all ranks share gets a part of its gradient from each.
            grad_placements.append(placements[-1] if varies or dim is None else Partial())
        return tensor.redistribute(mesh, placements).to_local(grad_placements=grad_placements)

    def distributed(tensor: Tensor) -> Tensor:
        stride = torch.empty(x.shape, device="meta").stride()
        return DTensor.from_local(tensor.contiguous(), mesh, layout, shape=x.shape, stride=stride)

    out, summed = run(Operands(*[local(tensor) for tensor in operands]), spec, False)
    return distributed(out), None if summed is None else distributed(summed)


def map_nested(
    caller: str, nested: Any, dim: int | None, norm: Callable[[Tensor], Tensor]
) -> Tensor:
    if dim is not None:
        raise ArgumentError(f"{caller}: dim={dim} is not supported for nested tensors")
    if nested.layout != torch.jagged:
        return torch.nested.as_nested_tensor([norm(part) for part in nested.unbind()])
    return torch.nested.nested_tensor_from_jagged(
        norm(nested.values()),
        nested.offsets(),
        nested.lengths(),
        nested._ragged_idx,
        nested._maybe_min_seqlen,
        nested._maybe_max_seqlen,
    )
