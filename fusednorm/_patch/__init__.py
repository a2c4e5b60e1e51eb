"""`patch` and `unpatch`, which switch a model's own norm modules to our kernels and back.

Libraries define hundreds of norm classes that differ in small ways, so there is no list of them.
Instead the *probe* (probe.py) finds out what a module computes. It takes a snapshot of the module
(snapshot.py), and calls its `forward` on a stand-in (stand_in.py) with small random CPU tensors
(samples.py). matching.py compares the outputs (examples.py) with our formulas, and groups.py
recognises group norms. The result is a `Findings` (findings.py), which has a `Formula` (formula.py)
for each kind of call that was confirmed.

Equal numbers prove little about other inputs, or about later calls. So trace.py also refuses any
tensor operation that a norm has no need of, and lookups.py records each name that `forward` reads,
as guards (guards.py) that every later call checks.

switch.py then gives the module a subclass of its own class, with the `forward` of forward.py. That
runs a confirmed call on the kernels, and any other on the original `forward`. recomputation.py
keeps that choice the same in both passes of a checkpoint, and report.py describes the outcome.
"""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

from .._recompute import entry as recomputing
from .._torch import tools
from . import switch
from .findings import Findings
from .lookups import TORCH_NORMS
from .report import PatchReport, describe
from .snapshot import Snapshot

__all__ = ["PatchReport", "patch", "unpatch"]

_BYPASSED = "in inference, the fast path of nn.TransformerEncoderLayer does not call it"


def patch(model: Any, *, keep_channels_last: bool = False, recompute: bool = False) -> PatchReport:
    """Switches the model's layer, RMS, L2, group and instance norms to the fused kernels, in place.

    A module is recognised by what it computes, not by its class: its `forward` is called on small
    CPU tensors and compared with `n(x) * (weight + offset) + bias`, with or without a gate or a
    residual, in each rounding order. In doubt it is left alone. A later call runs the original
    `forward` if its dtypes, rank or arguments were not confirmed, or if anything that `forward`
    reads has changed.

    Modules, parameters, attributes, hooks and `state_dict` keys stay as they are. Patching again
    is harmless, and takes account of attributes changed since.

    Args:
        model: A module, or a diffusers pipeline.
        keep_channels_last: Give a channels-last output for a channels-last input, even where the
            original's would be contiguous.
        recompute: Keep no memory for the norms' outputs between forward and backward, as under
            `fusednorm.recompute()`.

    Returns:
        A printable report. `.patched` maps module names to their formulas, and `.skipped` maps the
        names of modules that look like norms to the reason they were left alone.
    """
    modules = dict(named_modules("patch", model))
    unsharded = tools.unsharded_shapes(modules.values())
    bypassed = tools.bypassed(modules.values())
    failures: dict[Snapshot, Findings] = {}
    patched, skipped = {}, {}
    for name, module in modules.items():
        recomputing.switch_off(module)
        if reason := _obstacle(module, knows_shapes=id(module) in unsharded):
            findings = Findings({}, reason=reason)
        else:
            findings = switch.switch_on(
                module,
                unsharded=unsharded.get(id(module), {}),
                failures=failures,
                keep_channels_last=keep_channels_last,
            )
        if not findings.formulas:
            if findings.reduces or _looks_like_norm(module):
                skipped[name] = findings.reason
        elif id(module) not in bypassed:
            patched[name] = describe(findings)
        elif module.training:
            patched[name] = f"{describe(findings)}; {_BYPASSED}"
        else:
            skipped[name] = f"{_BYPASSED}; its other calls are fused"
    # A block such as AdaLayerNormZero is named like a norm. If the norm inside it was patched,
    # listing the block as skipped would mislead.
    skipped = {
        name: reason for name, reason in skipped.items() if not _has_patched_inside(modules[name])
    }
    if recompute:
        switch_on_recomputing(modules)
    return PatchReport(patched, skipped)


def switch_on_recomputing(modules: dict[str, nn.Module]) -> None:
    """Makes the model recompute, and each part with a norm too, since that may be called alone."""
    norms = {
        name
        for name, module in modules.items()
        if switch.findings_of(module) or (not module._modules and _looks_like_norm(module))
    }
    paths = [name.split(".") for name in norms]
    around = {"", *(".".join(path[:length]) for path in paths for length in range(len(path)))}
    recomputing.switch_on(modules[name] for name in around - norms)


def unpatch(model: Any) -> None:
    """Gives every patched or fused module in the model its own class and `forward` back."""
    for _, module in named_modules("unpatch", model):
        recomputing.switch_off(module)
        switch.switch_off(module)


def _unpickle(original: type[nn.Module], keep_channels_last: bool = False) -> nn.Module:
    """Returns an empty module that patches itself on receiving its state.

    Pickles of patched models store this function's path and the module's own class, so neither
    the path nor the arguments may change. They store no findings: each release probes afresh.
    """
    no_findings = Findings({}, keep_channels_last=keep_channels_last)
    return object.__new__(switch.patched_class(original, no_findings))


def named_modules(caller: str, model: Any) -> Iterator[tuple[str, nn.Module]]:
    """Lists the modules of a model or a diffusers pipeline, except its parametrizations."""
    if not isinstance(model, nn.Module) and hasattr(model, "components"):  # It is a pipeline.
        model = nn.ModuleDict(
            {name: part for name, part in model.components.items() if isinstance(part, nn.Module)}
        )
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}, not a torch.nn.Module or a pipeline"
        )
    return (
        (name, module)
        for name, module in model.named_modules()
        if "parametrizations" not in name.split(".")
    )


def _obstacle(module: nn.Module, knows_shapes: bool) -> str | None:
    """Says why the module cannot be patched whatever it computes, or returns None.

    `knows_shapes` tells whether we have the true shapes of any parameters that FSDP1 has flattened.
    """
    if module._modules.keys() - {"parametrizations"}:
        return "it has submodules, which are considered on their own"
    cls = switch.own_class(type(module))
    defined_in = getattr(cls.forward, "__module__", None) or ""
    if defined_in.startswith("fusednorm."):
        return "it is one of fusednorm's own modules"
    if defined_in.startswith("torch.") and defined_in not in TORCH_NORMS:
        return "it is no layer, RMS, group or instance norm"
    if any(map(nn.parameter.is_lazy, module.parameters())):
        return "its parameters have no shape yet"
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return "it has its own way of being pickled"
    has_own_getattribute = isinstance(cls.__getattribute__, FunctionType)
    if has_own_getattribute or cls.__getattr__ is not nn.Module.__getattr__:
        return "it has its own way of finding attributes"
    if not knows_shapes and any(hasattr(p, "_fsdp_flattened") for p in module.parameters()):
        return "FSDP has flattened its parameters; patch the FSDP module, or patch first"
    if "forward" in vars(module) and not switch.stored_forwards(module):
        return "the instance has its own forward; if it calls the class's, patch first"
    return None


def _has_patched_inside(module: nn.Module) -> bool:
    return any(switch.findings_of(inner) for inner in module.modules() if inner is not module)


def _looks_like_norm(module: nn.Module) -> bool:
    """Whether a user may expect this module to be patched, and should be told why it is not."""
    if any("norm" in cls.__name__.lower() for cls in type(module).__mro__):
        return True
    return not module._modules and any(name.endswith(("eps", "epsilon")) for name in vars(module))
