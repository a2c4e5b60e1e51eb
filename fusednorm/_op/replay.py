"""The fast host path: `replayed` runs a function's Python once, and then repeats it in C++.

On small tensors, checking the arguments and building a `Call` takes several times as long as the
launch. But what that Python does depends only on the *kind* of call: each tensor's dtype, sizes,
strides, device and need of a gradient, how the tensors share memory, the other arguments' values,
and the gradient, inference and autocast modes. So the extension records the first call of each
kind, as a list of the ATen operators and the launches that it ran, and later calls run that list on
their own tensors. A call that raises is not remembered, so every error still comes from Python.

The function itself runs, every time, in two cases:

- Something must see it run: a tracer, a transform, a mode or a tensor subclass.
- It does something that a list cannot repeat. It might use a tensor that came from no argument,
  read a value with `item`, or call an autograd Function or another library's operator.

The extension notices those by itself. What it cannot notice is a dependence on anything else, such
as a global variable, a module's attribute or an address, so a replayed function must have none.
csrc/binding/replay.cpp has the other half.
"""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling

from .._build import extension as build


def replayed(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a function that returns a tensor, None, or a tuple of those.

    The wrapper's attribute `memo` is the dict in which the extension keeps its recordings.
    """
    memo: dict[bytes, Any] = {}

    def replay(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (extension := build.loaded) is None:
            return function(*args, **kwargs)
        return extension.replay(memo, function, args, kwargs)

    wrapper = with_own_code(replay)
    wrapper.memo = memo
    return wrapper


def with_own_code(closure: Any) -> Any:
    """Gives a closure a code object of its own, since Dynamo limits the compilations of each."""
    closure.__code__ = closure.__code__.replace()
    return closure
