"""`recompute`: keeps no memory for our outputs between the passes, and makes them again instead.

A norm keeps its input for backward, and the layer after it keeps the norm's output, which follows
from that input. So while a *scope* is open, every tensor that autograd saves passes through a pair
of saved-tensor hooks (hooks.py), which puts it in a *holder* (holders.py). Most holders simply keep
their tensor. One of our outputs, a view of one or a cast of one is *dropped*: its holder has only
the means to run the call again (repeat.py).

The hooks know such a tensor by its autograd history, which leads to the node of one of our calls.
Each call leaves a *note* on its node (notes.py), which says how to repeat it. entry.py opens a
scope around the calls of a model's modules, for `patch` and `fuse`.

The hooks see every saved tensor, so the extension has a faster copy of them, with its own holders
and notes. native.py connects it, and it serves every scope that opens once the extension is loaded.

Where somebody else's hooks are active, no scope opens and nothing is dropped. They might give the
input back rounded or in another layout, and the output would then have other bits.
"""

from .entry import is_wanted_by
from .scope import recompute, sharing

__all__ = ["is_wanted_by", "recompute", "sharing"]
