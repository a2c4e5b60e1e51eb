"""How `recompute` hears of each eager call that autograd has recorded.

The *observer* is the method `fusednorm_observe` of the innermost pack hook, if that has one. So it
is in force exactly where the hook is: on one thread, and not under somebody else's hooks. It takes
the fields of `Call`, the call's `out` and `summed`, and whether the kernels computed them.

The extension shows it the calls that it runs, replayed ones included. Every other route calls
`show`. If the hook has a `fusednorm_packer`, that is the extension's own observer, and is shown the
extension's calls in place of the method.
"""

from typing import Any

from torch import Tensor

from .._torch import private
from . import subclasses
from .signature import Call, operands


def current() -> Any:
    """Returns the observer, or None. Dynamo cannot trace this."""
    hooks = private.innermost_hooks(False)
    return hooks and getattr(hooks[0], "fusednorm_observe", None)


def show(call: Call, out: Tensor, summed: Tensor | None, *, on_kernels: bool) -> None:
    """Shows the call to the observer, unless running it again later might mean something else."""
    if (observe := current()) is None or not out.requires_grad or private.is_tracing_operators():
        return
    tensors = (out, *operands(call).values())
    is_plain = all(subclasses.is_ordinary(t) and not t.is_nested for t in tensors)
    is_transformed = private.are_transforms_active() or private.has_tangents()
    if is_plain and not is_transformed and not subclasses.has_overriding_mode():
        observe(call, out, summed, on_kernels)
