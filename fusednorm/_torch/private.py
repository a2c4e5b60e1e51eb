"""Torch's private names. One that a release lacks disables what needs it, with a warning."""

import pkgutil
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

missing: list[str] = []


def _find(path: str, loss: str, substitute: Any = None) -> Any:
    """The substitute gives the cautious answer."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        message = f"fusednorm: torch {torch.__version__} has no {path}, so {loss}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        missing.append(path)
        return substitute


def _yes(*arguments: Any) -> bool:
    return True


_FORMULA = "compiled and transformed calls use PyTorch's formula for more than they need to"
are_transforms_active = _find("torch._C:_are_functorch_transforms_active", _FORMULA, _yes)
is_legacy_batched = _find("torch._C._functorch:is_legacy_batchedtensor", _FORMULA, _yes)
_interpreters = _find("torch._C._functorch:get_interpreter_stack", _FORMULA)
_knows_level = _find("torch.autograd.forward_ad:_current_level", _FORMULA) is not None
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", _FORMULA)

_UNFUSED = "patched modules run their original forward"
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _UNFUSED, _yes)
is_function_mode_enabled = _find("torch._C:_is_torch_function_mode_enabled", _UNFUSED, _yes)
_FX_FLAG = "is_fx_tracing" if torch.__version__ < "2.9" else "is_fx_symbolic_tracing"
is_fx_tracing = _find(f"torch.fx._symbolic_trace:{_FX_FLAG}", _UNFUSED, _yes)
function_modes = _find("torch.overrides:_get_current_function_mode_stack", _UNFUSED, lambda: [0])
count_function_modes = _find("torch._C:_len_torch_function_stack", "nothing is fused", lambda: 1)
function_mode_at = _find("torch._C:_get_function_stack_at", "nothing is fused", lambda index: None)
saved_tensor_hooks = _find(
    "torch._C._autograd:_top_saved_tensors_default_hooks", "nothing is fused", lambda _: None
)
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", "calls take longer", _yes)
tree_map_only = _find("torch.utils._pytree:tree_map_only", _UNFUSED)

_tracing_context = _find("torch._guards:TracingContext.try_get", "tracing imports Inductor", _yes)
without_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", "Inductor folds no add"
)
is_jit_tracing = _find("torch._C:_is_tracing", "calls take longer", torch.jit.is_tracing)
register_builtin = _find("torch.jit._builtins:_register_builtin", "nothing can be scripted", _yes)
_has_kernel = _find(
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "CUDA autocast is taken to widen every norm",
    lambda op, key: key == "AutocastCUDA",
)


def autocast_widens(op: str, device_type: str) -> bool:
    """For an operator that autocast either runs in float32 or leaves alone. Releases differ."""
    return _has_kernel(f"aten::{op}", f"Autocast{device_type.upper()}")


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return not _knows_level or forward_ad._current_level >= 0


def is_functionalizing() -> bool:
    return not _interpreters or any(i.key().name == "Functionalize" for i in _interpreters() or ())


def is_being_compiled() -> bool:
    """For a fake implementation, which Dynamo, AOTAutograd and Inductor all run."""
    return _tracing_context() is not None


def key_compile_caches(name: str, version: str) -> None:
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions[name] = version


def assume_constant_result(function: Any) -> Any:
    """As torch.compiler's, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def vjp(function: Any, primals: list[torch.Tensor], cotangent: torch.Tensor) -> Any:
    """As torch.func's, but also under saved-tensor hooks and inside an operator's kernel."""
    if are_transforms_active():
        return torch.func.vjp(function, *primals)[1](cotangent)
    records = torch.is_grad_enabled()
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    outside = torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext()
    with outside, exclude(keys.AutogradFunctionality, False), torch.enable_grad():
        # Aliases, so that a parameter gets no gradient by way of an input that depends on it.
        aliases = [t.view_as(t) if t.requires_grad else t.clone().requires_grad_() for t in primals]
        return torch.autograd.grad(function(*aliases), aliases, cotangent, create_graph=records)


@assume_constant_result
def is_exporting() -> bool:
    """In some releases Dynamo takes torch's own to be always true."""
    return torch.compiler.is_exporting()
