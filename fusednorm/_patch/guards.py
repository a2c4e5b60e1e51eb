"""Guards: the conditions under which a module still computes what the probe found.

As in Dynamo, a guard is a Python expression that is checked before every call. All of a module's
guards are compiled into one function, which takes a third of the host time of a loop over them.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

MISSING = object()  # A lookup that finds nothing gives this.
# Guards that differ only in their objects have one source text, and so share its compilation.
_compile = functools.lru_cache(maxsize=16)(compile)


class Guard(NamedTuple):
    expression: str  # It may use `module` and `MISSING`, and has a `{}` for each of the objects.
    objects: tuple[Any, ...]


def compile_guards(guards: Iterable[Guard]) -> Callable[[Any], bool]:
    """Returns a function that tells whether all of the guards hold for a module."""
    scope, clauses = {"MISSING": MISSING}, ["True"]
    for guard in guards:
        names = [f"_{len(scope) + index}" for index in range(len(guard.objects))]
        scope.update(zip(names, guard.objects, strict=True))
        clauses.append(f"({guard.expression.format(*names)})")
    return eval(_compile(f"lambda module: {' and '.join(clauses)}", "<guards>", "eval"), scope)


def attribute_guard(name: str, value: Any) -> Guard:
    """Guards that the module's attribute still has this value.

    Equal modules share their guards, so an equal value must pass too. Its type is compared first,
    because `1.0 == Parameter(1.0)` is also true. A sequence other than a shape is compared by its
    repr, which shows the types of its elements.
    """
    found = "(found := getattr(module, {}, MISSING))"
    is_shape = isinstance(value, tuple) and all(type(size) is int for size in value)
    if isinstance(value, tuple | list) and not is_shape:
        return Guard("repr(" + found + ") == {}", (name, repr(value)))
    expression = found + " is {} or type(found) is {} and found == {}"
    return Guard(expression, (name, value, type(value), value))
