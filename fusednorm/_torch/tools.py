"""What sharding, pruning, parametrizations and torch's encoder layer do to a module."""

import abc
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn


def parameter_shapes(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    """As `forward` will see them, once other tools' hooks have gathered or computed them."""
    tensors: dict[str, Any] = dict(module._parameters)
    for name, value in (vars(module) | module._buffers).items():
        if isinstance(value, Tensor) and (name in ("weight", "bias") or f"{name}_orig" in tensors):
            # `prune` and `weight_norm` compute it from parameters named after it.
            tensors = {key: t for key, t in tensors.items() if not key.startswith(f"{name}_")}
            tensors[name] = value
    for name, chain in getattr(module, "parametrizations", {}).items():
        # Running the chain might change its state.
        tensors[name] = max([*chain.parameters(False), *chain.buffers(False)], key=torch.numel)
    return {name: _shape(tensor) for name, tensor in tensors.items()}


def _shape(tensor: Any) -> tuple[int, ...] | None:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None
    return (*getattr(tensor, "ds_shape", tensor.shape),)  # DeepSpeed's are empty until gathered.


def unsharded_shapes(modules: Iterable[nn.Module]) -> dict[int, dict[str, tuple[int, ...]]]:
    """By module id, the shapes of the parameters that FSDP1 has flattened."""
    shapes: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for module in modules:
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
                shapes[id(info.module)][info.param_name] = tuple(shape)
    return shapes


def bypassed(modules: Iterable[nn.Module]) -> set[int]:
    """The ids of the norms that torch's encoder layer applies itself when it takes no gradient."""
    return {
        id(norm)
        for layer in modules
        if type(layer).forward is nn.TransformerEncoderLayer.forward
        and torch.backends.mha.get_fastpath_enabled()
        and (attention := cast(Any, layer.self_attn)).batch_first
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
        for norm in (layer.norm1, layer.norm2)
    }


def is_wrapper(cls: type) -> bool:
    """Whether parametrize or FSDP2 made this class, around its last base."""
    return cls.__name__.removesuffix(cls.__bases__[-1].__name__) in ("Parametrized", "FSDP")


class _Shield(nn.Module):
    def __init_subclass__(cls) -> None:
        """Does not pass the call on."""


def subclass(base: Any, members: dict[str, Any], bases: tuple[type, ...] = ()) -> type[nn.Module]:
    """A subclass that goes by its base's name, and that no registry of subclasses hears of.

    Given `bases`, it has those instead.
    """
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    maker: Any = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    cls = maker.__new__(type(base), base.__name__, (_Shield, *(bases or [base])), names | members)
    cls.__bases__ = bases or (base,)
    return cls
