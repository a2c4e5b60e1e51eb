"""`fuse`: a model's norms and their neighbours, rewritten into single calls of ours.

blocks.py finds the model's blocks, and entry.py steps into their calls. While a block's own Python
runs, capture/ puts off the cheap operations around each norm and collects them in a bundle.

plans.py decides how a bundle runs. The first time that it meets one of a new pattern, it shrinks
the bundle (miniature.py), builds its graph (graph.py), and hands that to rewrite.py. There each
norm becomes a `Site` (norms.py; inline.py for one that is written out). A site grows over its
neighbours (growth.py) by guessing which stage of the kernels they compute (rules.py) and checking
each guess on random numbers (regions.py). `_best` in rewrite.py then takes the largest site that is
safe.

unnormed.py finds the stages that have no norm beside them, and convolutions.py the steps that can
take a convolution's bias. pairs.py joins the sites of queries and keys, layout.py keeps the
channels last between norms and convolutions, and inductor.py compiles what is left, if the user
asked for that and gains.py expects it to pay. reasons.py words the report's misses. The glossary in
docs/architecture.md defines the words that these files share.
"""

from typing import Any

from .._patch import named_modules, patch, switch_on_recomputing
from . import blocks
from .entry import Entry, Fusion
from .report import FuseReport

__all__ = ["FuseReport", "fuse"]


def fuse(
    model: Any, *, inductor: bool = False, keep_channels_last: bool = False, recompute: bool = False
) -> FuseReport:
    """Patches the model, and fuses each norm with its neighbours too, in place.

    A residual add with its scale, adaLN, a gate, RoPE, an activation, a convolution's bias and
    casts are recognised by what they compute, and each rewrite is checked against the code that it
    replaces. So are gates, RoPE and adds with no norm. The blocks' own Python still runs on
    every call, with its hooks, caches and other kernels. `unpatch` undoes it.

    Args:
        model: A module, or a diffusers pipeline.
        inductor: Compile the other cheap operations with Inductor.
        keep_channels_last: As for `patch`.
        recompute: As for `patch`. It covers the outputs of fused gates and rotations too.

    Returns:
        A printable report, which fills in as the model runs.
    """
    modules = dict(named_modules("fuse", model))
    fusion = Fusion(inductor, keep_channels_last)
    fusion.report.skipped = patch(model, keep_channels_last=keep_channels_last).skipped
    for module in modules.values():
        Entry.remove_from(module)
    for name, block, is_outer in blocks.find(modules):
        fusion.switch_on(block, name or "(the model)", blocks.signature_of(block), is_outer)
    if recompute:
        switch_on_recomputing(modules)
    return fusion.report


# Pickles of fused models store the paths and the arguments of the next three functions.


def _fresh_fusion(inductor: bool, keep_channels_last: bool) -> Fusion:
    return Fusion(inductor, keep_channels_last)


def _restore(block: Any, fusion: Fusion, name: str, signature: str, is_outer: bool) -> Entry:
    """Switches on a copy of a block, which has not been given its state yet."""
    return fusion.switch_on(block, name, signature, is_outer)


def _unpickle(cls: Any, fusion: Fusion, name: str, signature: str) -> Any:
    """Restores a block from a pickle in stored format 2, which calls this to make the block."""
    block = object.__new__(cls)
    _restore(block, fusion, name, signature, is_outer=False)
    return block
