"""`fuse`: a model's norms and their neighbours, rewritten into single calls of ours.

blocks.py finds the blocks and capture.py hands them to Dynamo. In each graph, norms.py turns each
norm into a `Site`, with inline.py for those that are written out. views.py clears the way,
growth.py tries rules.py on the regions around it, and rewrite.py checks the result and puts it in.
layout.py keeps the channels last around it.
"""

from typing import Any

from .._patch import named_modules, patch
from .report import FuseReport

__all__ = ["FuseReport", "fuse"]


def fuse(model: Any, *, inductor: bool = False, keep_channels_last: bool = False) -> FuseReport:
    """Patches the model, and fuses each norm with its neighbours too, in place.

    At its first call, each kind of block is captured by Dynamo. A residual add with its dropout
    and scale, adaLN, a gate, RoPE, an activation, a convolution's bias and casts are recognised by
    what they compute, and each rewrite is checked against the code that it replaces. The rest
    runs as it was, and so does any block that cannot be captured. `unpatch` undoes it.

    Args:
        model: A module, or a diffusers pipeline.
        inductor: Compile the rest with Inductor.
        keep_channels_last: As for `patch`.

    Returns:
        A printable report, which fills in as the model runs.
    """
    from . import blocks

    modules = dict(named_modules("fuse", model))
    patch(model, keep_channels_last=keep_channels_last)
    fusion = blocks.Fusion(inductor, keep_channels_last)
    for name, block in blocks.find(modules).items():
        fusion.switch_on(block, name or "(the model)")
    return fusion.report


def _unpickle(original: Any, fusion: Any, name: str, kind: str) -> Any:
    """Pickles of fused models store this function's path and arguments."""
    return object.__new__(fusion.fused_class(original, name, kind))


def _fresh_fusion(inductor: bool, keep_channels_last: bool) -> Any:
    """And this one's."""
    from . import blocks

    return blocks.Fusion(inductor, keep_channels_last)
