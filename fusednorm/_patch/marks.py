"""How a patched norm shows itself to `fuse`, in a graph that Dynamo captures for it."""

import threading
from typing import Any

from .._torch import private

state = threading.local()


@private.assume_constant_result
def are_wanted() -> bool:
    return getattr(state, "block", None) is not None


def mark(out: Any, key: str, autocast: str | None, *operands: Any) -> Any:
    """The original's `out` is the norm of (x, weight, bias, second) that `key_of` names."""
    return out


def key_of(findings: Any) -> str:
    return str(id(findings))
