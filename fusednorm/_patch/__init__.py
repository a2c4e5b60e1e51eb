"""`patch` and `unpatch`: a model's own norm modules on our kernels."""

from collections.abc import Iterator

from torch import nn

from . import switch
from .probe import Findings, probe
from .report import PatchReport, describe

__all__ = ["PatchReport", "patch", "unpatch"]


def patch(model: nn.Module) -> PatchReport:
    """Switches the model's LayerNorms and RMSNorms to the fused kernels, in place.

    A module is recognised by what it computes, not by its class: its `forward` is called on small
    CPU tensors and compared with `n(x) * (weight + offset) + bias`, with or without a gate, in each
    rounding order. In doubt it is left alone. A later call whose dtypes, rank or arguments were
    not confirmed runs the original `forward`.

    Modules, parameters, attributes, hooks and `state_dict` keys stay as they are. Patching again
    is harmless, and takes account of attributes changed since.

    Returns:
        A printable report. `.patched` maps module names to their formulas, and `.skipped` maps the
        names of modules that look like norms to the reason they were left alone.
    """
    modules = dict(_named_modules("patch", model))
    probe.cache_clear()  # Classes and the globals they read may have changed.
    patched, skipped = {}, {}
    for name, module in modules.items():
        if reason := _obstacle(module):
            switch.switch_off(module)
            findings = Findings({}, reason=reason)
        else:
            findings = switch.switch_on(module)
        if findings.formulas:
            patched[name] = describe(findings)
        elif findings.reduces or _looks_like_norm(module):
            skipped[name] = findings.reason
    # A block around a patched norm is no news.
    skipped = {
        name: reason
        for name, reason in skipped.items()
        if not any(map(switch.is_patched, modules[name].modules()))
    }
    return PatchReport(patched, skipped)


def unpatch(model: nn.Module) -> None:
    """Gives every patched module in the model its own class and `forward` back."""
    for _, module in _named_modules("unpatch", model):
        switch.switch_off(module)


def _unpickle(original: type[nn.Module]) -> nn.Module:
    """An empty module that patches itself on receiving its state.

    Pickles of patched models store this function's path and the module's own class, so neither
    the path nor the argument may change. They store no findings: each release probes afresh.
    """
    return object.__new__(switch.patched_class(original, Findings({})))


def _named_modules(caller: str, model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__}, not a torch.nn.Module")
    return model.named_modules()


def _obstacle(module: nn.Module) -> str | None:
    """Why the module is not even worth probing."""
    if module._modules:
        return "it has submodules, which are considered on their own"
    cls = getattr(module, switch.ORIGINAL, type(module))
    home = getattr(cls.forward, "__module__", None) or ""
    if home.startswith("fusednorm."):
        return "it is one of fusednorm's own modules"
    if home.startswith("torch.") and not isinstance(module, nn.LayerNorm | nn.RMSNorm):
        return "it is neither a LayerNorm nor an RMSNorm"
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "its parameters have no shape yet"
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return "it has its own way of being pickled"
    # accelerate's hooks replace `forward` with a wrapper around `_old_forward`.
    own_forward = vars(module).get("_old_forward" if hasattr(module, "_hf_hook") else "forward")
    if own_forward is not None and not switch.is_class_forward(own_forward, module):
        return "the instance has its own forward"
    return None


def _looks_like_norm(module: nn.Module) -> bool:
    if any("norm" in cls.__name__.lower() for cls in type(module).__mro__):
        return True
    return not module._modules and any(name.endswith(("eps", "epsilon")) for name in vars(module))
