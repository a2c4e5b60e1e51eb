"""Knows what other tools do to a module, so that `patch` and `fuse` can work beside them.

FSDP and DeepSpeed shard its parameters. Pruning and parametrizations compute them from others.
FSDP2 and parametrizations also replace its class. Torch's encoder layer may not call it at all.
"""

import abc
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

# `nn.Module.__call__` hands over to this attribute if it is set, as `module.compile()` does.
CALL_SLOT = "_compiled_call_impl"
# This attribute lists those that TorchScript must skip, because it would fail on their types.
_HIDDEN_FROM_SCRIPT = "__jit_ignored_attributes__"


def fill_call_slot(module: nn.Module, entry: Callable) -> None:
    """Sends the module's calls to `entry`, and hides that from TorchScript."""
    vars(module)[CALL_SLOT] = entry
    vars(module)[_HIDDEN_FROM_SCRIPT] = [*getattr(module, _HIDDEN_FROM_SCRIPT, ()), CALL_SLOT]


def unhide_call_slot(module: nn.Module) -> None:
    """Takes back the mark that `fill_call_slot` left for TorchScript."""
    hidden = [name for name in vars(module).pop(_HIDDEN_FROM_SCRIPT, ()) if name != CALL_SLOT]
    if hidden:
        vars(module)[_HIDDEN_FROM_SCRIPT] = hidden


def parameter_shapes(module: nn.Module) -> dict[str, tuple[int, ...] | None]:
    """Returns the shapes that `forward` will see, once hooks have gathered or computed parameters.

    A parameter that is None, or lazy and not yet initialised, has the shape None.
    """
    tensors: dict[str, Any] = dict(module._parameters)
    for name, value in (vars(module) | module._buffers).items():
        if isinstance(value, Tensor) and (name in ("weight", "bias") or f"{name}_orig" in tensors):
            # `prune` and `weight_norm` compute this tensor from parameters that are named after it,
            # such as `weight_orig` or `weight_g`. `forward` reads the tensor and not those.
            tensors = {key: t for key, t in tensors.items() if not key.startswith(f"{name}_")}
            tensors[name] = value
    for name, chain in getattr(module, "parametrizations", {}).items():
        # Running a parametrization might change its state, so we assume that its result has the
        # shape of its largest input.
        inputs = [*chain.parameters(recurse=False), *chain.buffers(recurse=False)]
        tensors[name] = max(inputs, key=torch.numel)
    return {name: _shape(tensor) for name, tensor in tensors.items()}


def _shape(tensor: Any) -> tuple[int, ...] | None:
    if tensor is None or nn.parameter.is_lazy(tensor):
        return None
    # DeepSpeed's parameters are empty until they are gathered, and keep their shape in `ds_shape`.
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def unsharded_shapes(modules: Iterable[nn.Module]) -> dict[int, dict[str, tuple[int, ...]]]:
    """Maps each module's id to the original shapes of its parameters that FSDP1 has flattened."""
    shapes: dict[int, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for module in modules:
        if (flat := getattr(vars(module).get("_handle"), "flat_param", None)) is not None:
            for info, shape in zip(flat._param_infos, flat._shapes, strict=True):
                shapes[id(info.module)][info.param_name] = tuple(shape)
    return shapes


def bypassed(modules: Iterable[nn.Module]) -> set[int]:
    """Returns the ids of the norms that nn.TransformerEncoderLayer does not call in inference.

    The layer's fast path reads their parameters and applies torch's LayerNorm itself.
    """
    layers: list[Any] = [module for module in modules if _has_inference_fast_path(module)]
    return {id(norm) for layer in layers for norm in (layer.norm1, layer.norm2)}


def _has_inference_fast_path(layer: Any) -> bool:
    """Repeats the conditions of that path that do not depend on the call."""
    return bool(
        type(layer).forward is nn.TransformerEncoderLayer.forward
        and torch.backends.mha.get_fastpath_enabled()
        and layer.self_attn.batch_first
        and layer.self_attn.in_proj_bias is not None
        and layer.self_attn.num_heads % 2 == 0
        and layer.activation_relu_or_gelu
    )


def is_wrapper(cls: type) -> bool:
    """Whether parametrize or FSDP2 made this class, such as FSDPLayerNorm, around its last base."""
    return cls.__name__.removesuffix(cls.__bases__[-1].__name__) in ("Parametrized", "FSDP")


class _NoInitSubclass(nn.Module):
    def __init_subclass__(cls) -> None:
        """This does not call `super()`, so the bases that follow never hear of the new class."""


def subclass(base: Any, members: dict[str, Any], bases: tuple[type, ...] = ()) -> type[nn.Module]:
    """Makes a subclass of `base` that has its name, and that no registry of subclasses hears of.

    If `bases` is given, the class derives from those, and takes only its name and metaclass from
    `base`.
    """
    bases = bases or (base,)
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    # A registry works through a metaclass or through `__init_subclass__`. Calling the standard
    # `__new__` avoids the first, and a temporary first base avoids the second.
    standard: Any = abc.ABCMeta if isinstance(base, abc.ABCMeta) else type
    cls = standard.__new__(type(base), base.__name__, (_NoInitSubclass, *bases), names | members)
    cls.__bases__ = bases
    return cls
