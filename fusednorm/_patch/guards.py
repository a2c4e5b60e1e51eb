"""What must still be true of a module, and around it, for its probed formulas to be its own.

A guard is an expression in `module`, with a `{}` for each object that follows it. They are joined
into one function, which takes a third of the host time of a loop over them.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

MISSING = object()  # What was looked for and not found.
Guard = tuple[Any, ...]
_compile = functools.lru_cache(maxsize=16)(compile)


def all_hold(guards: Iterable[Guard]) -> Callable[[Any], bool]:
    scope, clauses = {"MISSING": MISSING}, ["True"]
    for expression, *objects in guards:
        names = [f"_{len(scope) + index}" for index in range(len(objects))]
        scope.update(zip(names, objects, strict=True))
        clauses.append(f"({expression.format(*names)})")
    return eval(_compile(f"lambda module: {' and '.join(clauses)}", "<guards>", "eval"), scope)


def attribute_guard(name: str, value: Any) -> Guard:
    """Equal modules share guards, so this compares values; but `1.0 == Parameter(1.0)` too."""
    found = "(found := getattr(module, {}, MISSING))"
    is_shape = isinstance(value, tuple) and all(type(size) is int for size in value)
    if isinstance(value, tuple | list) and not is_shape:
        return f"repr({found}) == {{}}", name, repr(value)
    return (
        f"{found} is {{}} or type(found) is {{}} and found == {{}}",
        name,
        value,
        type(value),
        value,
    )
