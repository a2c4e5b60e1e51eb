"""Makes saved-tensor hooks that run in the extension (csrc/binding/packer.cpp).

They follow the rules of hooks.py, and run no Python for a saved tensor or for an eager call of the
kernels. Python is left with the calls that took another route, and with the formula's repetition.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from .._op.signature import Call, operands
from .._torch import graph
from .._torch.internals import never_compile, without_function_modes
from . import repeat


def scope_hooks(extension: Any) -> tuple[Any, Any]:
    """Returns the hooks of one scope. `fuse` may work as if they were not there."""
    pack, unpack = _hooks(extension, None, None)
    pack.fusednorm_is_transparent = True
    return pack, unpack


def box_hooks(
    extension: Any, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]
) -> tuple[Any, Any]:
    """Returns hooks that leave the tensors which they do not drop to the given ones."""
    return _hooks(extension, partial(_call_plainly, pack), partial(_call_plainly, unpack))


def _hooks(extension: Any, box: Callable | None, unbox: Callable | None) -> tuple[Any, Any]:
    _teach_node_kinds(extension)
    packer = extension.new_packer(box, unbox)
    pack: Any = partial(extension.pack, packer)  # This runs no Python, and can have attributes.
    pack.fusednorm_packer = packer
    pack.fusednorm_observe = partial(_call_plainly, _observe, extension, packer)
    return pack, extension.unpack


@cache
def _teach_node_kinds(extension: Any) -> None:
    extension.set_node_kinds(graph.KINDS)


def _observe(
    extension: Any,
    packer: Any,
    fields: Sequence[Any],
    out: Tensor,
    summed: Tensor | None,
    on_kernels: bool,
) -> None:
    call = Call._make(fields)
    if on_kernels:
        extension.observe_kernels(packer, call, out, summed)
    elif formula := repeat.by_formula(call, summed):
        repetition = partial(_call_plainly, formula)
        extension.observe_formula(packer, operands(call), out, summed, repetition)


def _call_plainly(function: Callable, *arguments: Any) -> Any:
    """Hides a call from the function modes and the compiler of whatever code is running."""
    with without_function_modes():
        return function(*arguments)


never_compile(_call_plainly, nor_its_callees=True)
