"""Puts off the cast that autocast makes for a product, so that our kernel can write that dtype.

Under autocast the result of a norm or a rotation is fp32, and each product that reads it casts and
saves a copy. When the first of them is called, the tape adds that cast to the result's bundle as a
step. The rewriter takes it in like any other, and the fp32 result becomes a leftover, which a hook
or any other reader still gets. Later products are given the same copy.
"""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..._op.shared_cast import shared_cast
from ..._torch import internals, private
from . import ambient
from .bundles import Bundle
from .lazy import Lazy, ordinary
from .operations import SHARED_CAST, Kind, Operation, describe
from .replay import Repeat
from .shortcuts import Decision

_MOST_READERS = 8  # As many gradients as the kernel that adds them takes.
_NARROWING = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"}
_PLAIN_TENSORS = (Tensor, Parameter, Lazy)


def is_wide_lazy(x: Any) -> bool:
    return type(x) is Lazy and x.dtype == torch.float32


def _would_cast(operation: Operation, args: tuple, kwargs: dict) -> bool:
    """Whether autocast, if it is on, casts the call's fp32 arguments and reads them no further."""
    if operation.name not in _NARROWING and operation.kind is not Kind.CONVOLUTION:
        return False
    if operation.is_in_place:  # Autocast leaves `addmm_` and the like alone.
        return False
    # A subclass, such as a quantised weight, may do anything with the other arguments.
    for value in (*args, *kwargs.values()):
        if type(value) not in _PLAIN_TENSORS and isinstance(value, (Tensor, torch.dtype)):
            return False
    return "out" not in kwargs


@dataclasses.dataclass
class _Copies:
    """The aliases of one lazy's copy. In training each product needs one of its own."""

    aliases: tuple
    places: tuple  # Those of the norms in the lazy's bundle.
    reference: Any  # A weak one, which forgets the copy when the lazy dies.
    step: Any = None  # What the lazy stood for after its flush. A write to it changes that.
    readers: int = 0


class Narrower:
    """The part of a tape that makes these casts."""

    def __init__(self, tape: Any) -> None:
        self._tape = tape
        self._copies: dict[int, _Copies] = {}  # By the id of the fp32 lazy, while it lives.

    def serves(self, operation: Operation, args: tuple, kwargs: dict) -> bool:
        """Whether autocast would cast a lazy for this call. Inductor shares such casts itself."""
        if not private.is_any_autocast_enabled() or self._tape.planner.uses_inductor:
            return False
        # A selective checkpoint must see the same casts in both passes. But a result may stay lazy
        # in only one of them, and then only that one would share its copy.
        if internals.count_dispatch_modes():
            return False
        return any(map(is_wide_lazy, args)) and _would_cast(operation, args, kwargs)

    def narrowed(self, operation: Operation, args: tuple) -> tuple:
        """Returns what the call is to read in the place of its arguments."""
        given = list(args)
        wide = [(at, x) for at, x in enumerate(args) if is_wide_lazy(x)]
        if (dtype := ambient.autocast_dtype(wide[0][1].device)) in (None, torch.float32):
            return args
        if operation.kind is Kind.CONVOLUTION:  # It is put off too, so x may yet be written to.
            for at, x in wide:
                given[at] = next(iter(self._defer_cast(x, dtype, 1)), x)
            return tuple(given)
        # All casts come before any flush, since queries and keys may share one.
        found = [(at, x, self._copies.get(id(x)) or self._start(x, dtype)) for at, x in wide]
        for at, x, copies in found:
            if copies is not None:
                given[at] = self._next_alias(x, copies, dtype)
        return tuple(given)

    def _next_alias(self, x: Any, copies: _Copies, dtype: Any) -> Any:
        """Returns x itself if the copy is stale, or has no alias left."""
        if not copies.readers:
            ordinary(copies.aliases[0])  # This flushes the bundle, as the product is about to.
            copies.step = x._step if type(x) is Lazy else None
        elif type(x) is not Lazy or copies.step is not x._step or copies.aliases[0].dtype != dtype:
            return x
        copies.readers += 1
        if not x.requires_grad:
            return copies.aliases[0]
        is_short = copies.readers > len(copies.aliases)
        self._tape.learned.note_readers(
            copies.places, _MOST_READERS if is_short else copies.readers
        )
        return x if is_short else copies.aliases[copies.readers - 1]

    def _start(self, x: Any, dtype: Any) -> _Copies | None:
        if type(x) is not Lazy:  # A recomputation has run its unit for an earlier argument.
            return None
        owner = x._step.owner
        places = tuple(owner.places) if type(owner) is Bundle else ()
        if type(owner) is Repeat:
            count = owner.count_aliases(x._step.position)
        elif x.requires_grad:
            count = self._tape.expected.readers.get(places, _MOST_READERS)
        else:
            count = 1
        if not (aliases := self._defer_cast(x, dtype, count)):
            return None
        copies, key = self._copies, id(x)
        copies[key] = _Copies(aliases, places, weakref.ref(x, lambda _: copies.pop(key, None)))
        return copies[key]

    def _defer_cast(self, x: Any, dtype: Any, count: int) -> tuple:
        """Returns `count` lazies, or none if no norm or rotation is waiting to make x."""
        owner = x._step.owner
        if type(owner) is not Repeat:
            recipe = owner.recipe if type(owner) is Bundle else None
            if not (recipe and (recipe.has_norm or recipe.has_root or recipe.cuts_heads)):
                return ()
            # The cast could not join the bundle, and under `no_grad` would cut later readers off.
            if owner.ambient.settings != ambient.current_settings():
                return ()
        # A recomputation knows the cast by the step that made x.
        identity = "for autocast", owner.names.get(x._step.position)
        if count == 1:
            call: tuple = describe(Tensor.to), Tensor.to, (x, dtype)
        else:
            call = SHARED_CAST, shared_cast, (x, dtype, count)
        result = self._tape.put_off(*call, place=None, identity=identity)
        return () if result is Decision.RUN else (result,) if count == 1 else result

    def close(self) -> None:
        self._copies.clear()
