"""Looks up torch's private names, so that a release which lacks one does not break the package.

Each lookup says what is lost without the name, which becomes a warning, and gives a substitute. The
substitute always answers so that the caller takes its slower and safer path.
"""

import pkgutil
import warnings
from contextlib import nullcontext
from typing import Any

import torch
from torch.autograd import forward_ad

missing: list[str] = []  # These are the paths that this release of torch lacks.


def _find(path: str, loss: str, substitute: Any = None) -> Any:
    """Returns the object at `path`, or else warns of `loss` and returns `substitute`."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        message = f"fusednorm: torch {torch.__version__} has no {path}, so {loss}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
        missing.append(path)
        return substitute


def _always_true(*arguments: Any) -> bool:
    return True


# These tell whether the kernels can serve a call under a transform or under autograd.
_FORMULA = "compiled and transformed calls use PyTorch's formula for more than they need to"
are_transforms_active = _find("torch._C:_are_functorch_transforms_active", _FORMULA, _always_true)
is_legacy_batched = _find("torch._C._functorch:is_legacy_batchedtensor", _FORMULA, _always_true)
_transform_stack = _find("torch._C._functorch:get_interpreter_stack", _FORMULA)
_has_forward_ad_level = _find("torch.autograd.forward_ad:_current_level", _FORMULA) is not None
below_autograd = _find("torch._C:_AutoDispatchBelowAutograd", _FORMULA)

# `patch` needs these to probe a module, and to tell whether a call is like those that it probed.
_UNPATCHED = "patched modules run their original forward"
is_any_autocast_enabled = _find("torch._C:_is_any_autocast_enabled", _UNPATCHED, _always_true)
is_function_mode_enabled = _find(
    "torch._C:_is_torch_function_mode_enabled", _UNPATCHED, _always_true
)
_FX_FLAG = "is_fx_tracing" if torch.__version__ < "2.9" else "is_fx_symbolic_tracing"
is_fx_tracing = _find(f"torch.fx._symbolic_trace:{_FX_FLAG}", _UNPATCHED, _always_true)
# This substitute reports one mode of an unknown kind.
function_modes = _find(
    "torch.overrides:_get_current_function_mode_stack", _UNPATCHED, lambda: [object()]
)
tree_map_only = _find("torch.utils._pytree:tree_map_only", _UNPATCHED)

# `fuse` needs these to find its own TorchFunctionMode, and the checkpoint around a block.
_UNFUSED = "nothing is fused"
count_function_modes = _find("torch._C:_len_torch_function_stack", _UNFUSED, lambda: 1)
function_mode_at = _find("torch._C:_get_function_stack_at", _UNFUSED, lambda index: None)
innermost_hooks = _find(
    "torch._C._autograd:_top_saved_tensors_default_hooks", _UNFUSED, lambda _: None
)

# These save host time.
_SLOWER = "calls take longer"
count_dispatch_modes = _find("torch._C:_len_torch_dispatch_stack", _SLOWER, lambda: 1)
is_jit_tracing = _find("torch._C:_is_tracing", _SLOWER, torch.jit.is_tracing)

# Each of these serves one feature.
_tracing_context = _find(
    "torch._guards:TracingContext.try_get", "tracing imports Inductor", _always_true
)
without_dispatch_modes = _find(
    "torch.utils._python_dispatch:_disable_current_modes", "Inductor folds no add"
)
_dispatch_modes = _find(
    "torch.utils._python_dispatch:_get_current_dispatch_mode_stack", "nothing is recomputed", list
)
register_builtin = _find(
    "torch.jit._builtins:_register_builtin", "nothing can be scripted", lambda *arguments: None
)
_has_kernel = _find(
    "torch._C:_dispatch_has_kernel_for_dispatch_key",
    "CUDA autocast is taken to widen every norm",
    lambda op, key: key == "AutocastCUDA",
)


def autocast_widens(op: str, device_type: str) -> bool:
    """Whether autocast runs this ATen operator in float32, which differs between releases.

    The operator must be one that autocast never narrows, so that any autocast kernel widens it.
    """
    return _has_kernel(f"aten::{op}", f"Autocast{device_type.upper()}")


def saved_tensor_hooks(even_if_tracing: bool) -> Any:
    """Returns the innermost pack and unpack hooks, or None if there are none that matter.

    A *transparent* pack hook has no other beneath it, and means what autograd means without hooks:
    it gives back the same values and strides, and raises if they were modified.
    """
    hooks = innermost_hooks(even_if_tracing)
    return None if hooks and hasattr(hooks[0], "fusednorm_is_transparent") else hooks


def is_tracing_operators() -> bool:
    """Whether torch.jit.trace, `make_fx` or a compiler is recording the operators that run."""
    if is_jit_tracing() or torch.compiler.is_compiling():
        return True
    return bool(count_dispatch_modes()) and any(m.is_infra_mode() for m in _dispatch_modes())


def has_tangents() -> bool:
    """Whether forward-mode differentiation is under way."""
    return not _has_forward_ad_level or forward_ad._current_level >= 0


def is_functionalizing() -> bool:
    """Whether `torch.func.functionalize` is among the active transforms."""
    if _transform_stack is None:
        return True
    return any(transform.key().name == "Functionalize" for transform in _transform_stack() or ())


def is_being_compiled() -> bool:
    """Tells a fake implementation whether its caller is Dynamo, AOTAutograd or Inductor."""
    return _tracing_context() is not None


def key_compile_caches(name: str, version: str) -> None:
    """Adds `version` to the keys of torch.compile's caches, so that another version misses them."""
    from torch._inductor import config

    config.unsafe_marked_cacheable_functions[name] = version


def assume_constant_result(function: Any) -> Any:
    """Works like torch.compiler's decorator, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True
    return function


def vjp(function: Any, primals: list[torch.Tensor], cotangent: torch.Tensor) -> Any:
    """Returns the gradients of `function(*primals)`, given its output's gradient.

    Unlike `torch.func.vjp`, this also works under saved-tensor hooks, and inside an operator's
    kernel, where the dispatcher has switched autograd off.
    """
    if are_transforms_active():
        pull_back = torch.func.vjp(function, *primals)[1]
        return pull_back(cotangent)
    create_graph = torch.is_grad_enabled()
    is_inference = torch.is_inference_mode_enabled()
    with (
        torch.inference_mode(False) if is_inference else nullcontext(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch.enable_grad(),
    ):
        # The gradients are taken at aliases. If one primal was computed from another, as an input
        # may be from a parameter, the second would otherwise also get gradient through the first.
        aliases = [t.view_as(t) if t.requires_grad else t.clone().requires_grad_() for t in primals]
        out = function(*aliases)
        return torch.autograd.grad(out, aliases, cotangent, create_graph=create_graph)


@assume_constant_result
def is_exporting() -> bool:
    """Wraps torch's function, which Dynamo takes to be always true in some releases."""
    return torch.compiler.is_exporting()


@assume_constant_result
def compiler_may_redraw() -> bool:
    """Whether torch.compile may repeat a random operation in backward, to save memory."""
    from torch._functorch import config

    return config.activation_memory_budget < 1 or config.aggressive_recomputation
