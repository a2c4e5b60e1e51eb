"""The tape sees each torch call of one call of a block, and runs it or puts it off."""

import sys
import weakref
from collections.abc import Callable
from types import FunctionType, MethodWrapperType
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..._build import extension as build
from ..._op import route
from ..._op.deferral import OwnMode
from ..._op.signature import Call, mapped, uses_only
from ..._torch import internals
from ..._torch.internals import pop_function_mode, push_function_mode, storage_of
from . import flush, forms, narrowing, norm_calls, operations, shortcuts
from .ambient import Ambient
from .bundles import Bundle
from .deferring import Deferrer
from .lazy import Lazy, expose, map_lazies, ordinary
from .leftovers import is_lent
from .lessons import Lessons, Path
from .operations import NORM, Kind, Operation, describe
from .replay import Replay
from .saved import FragileTensors
from .shortcuts import Decision

_QUERY, _NORM, _RUN = Kind.QUERY, Kind.NORM, Decision.RUN
_READ_TOO_EARLY = "the sum before it is read before the norm; call the norm first"
_MODIFIED = "a tensor may be modified between the sum and the norm; call the norm first"


class Tape(OwnMode):
    """The TorchFunctionMode that records one call of a block.

    `block` is that `BlockCall`, which answers for the report and for checkpoints. The tape is *on*
    while it is on torch's stack of function modes. Unless they say otherwise, its methods are
    called with it off.
    """

    is_tape, lazy_type = True, Lazy
    __slots__ = ("count", "barriers", "shortcuts", "bundles")  # The extension reads these.

    def __init__(self, block: Any, planner: Any, lessons: Lessons, expected: Path) -> None:
        self.block, self.planner = block, planner
        self.expected, self.useful_sites, self.learned = expected, lessons.useful_sites, Path()
        self.is_exploring = not expected.is_explored
        self.trains = torch.is_grad_enabled()
        self.compiles = planner.uses_inductor
        self.shortcuts = None if self.is_exploring or expected.adds_in_place else expected.shortcuts
        self.count = 0  # The calls so far, without those that only ask for a shape or the like.
        self.has_fused = False
        # What the report is to show: for each flush, the rewrite's outcomes, the places that they
        # number, and the outcomes with no norm. A norm that ran alone has None and its place.
        self.log: list[tuple] = []
        self.bundles: list[Any] = []
        self.leftovers: list[Any] = []
        self.fragile = FragileTensors()
        self.replay: Replay | None = None
        self.made: set[int] = set()  # The ids of the tensors that calls have returned.
        self.barriers = expected.barriers
        self.follower = shortcuts.follower_of(build.loaded, Tape)
        self._follow = self.follower.follow
        self._deferrer = Deferrer(self)
        self._narrower = narrowing.Narrower(self)
        self._early_sums: dict[int, tuple] = {}  # The sums that were flushed alone, by their ids.

    # The ways in.

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if is_dynamo_compiling():  # A compiled function inside the block is being traced.
            return _call_for_dynamo(func, args, kwargs or {})
        return self._follow(self, func, args, kwargs)

    def call_patched(self, module: Any, norm: Any, tensors: tuple) -> Any:
        """Runs or puts off a patched module's norm. None asks for its original `forward`."""
        self.count += len(module._forward_hooks) + len(module._forward_pre_hooks)
        place = self.block.place_of(module)
        if tensors[3] is None:
            step = norm_calls.of_patched_module(norm)
            result = self._call_norm(step, tensors[:3], place, id(module))
            if result is not _RUN:
                return result
        result = norm.run(*map(ordinary, tensors))
        if result is None:
            self.block.take_back(place)
        else:
            self.log.append((None, place, ()))
        return result

    def call_ours(self, call: Call, in_place: bool) -> Any:
        """Runs or puts off a call of ours. `route.run` calls this, with the tape on."""
        return self.unrecorded(self._call_ours, call, in_place)

    def unrecorded(self, function: Callable, *args: Any) -> Any:
        """With the tape on: takes it off for one call, as torch does for `__torch_function__`."""
        pop_function_mode()
        try:
            return function(*args)
        finally:
            push_function_mode(self)

    def _call_ours(self, call: Call, in_place: bool) -> Any:
        tensors, place = (call.x, call.weight, call.bias), self.place_of_caller()
        is_bare = uses_only(call, "weight", "bias", "dim", "groups", "scale_offset", "l2", "gain")
        is_bare = is_bare and all(t is None or t.dim() == 1 for t in tensors[1:])
        if is_bare and not in_place and call.out_dtype.itemsize in (2, 4):
            step = norm_calls.of_ours(call._replace(x=None, weight=None, bias=None))  # type: ignore[arg-type]
            result = self._call_norm(step, tensors, place, shortcuts.call_site())
            if result is not _RUN:
                return result, None, None
        self.log.append((None, place, ()))
        return route.run(mapped(call, ordinary), in_place)

    def decide(self, func: Any, args: tuple, kwargs: dict | None, key: bytes | None) -> Any:
        """Handles a call for which there is no shortcut, and leaves one under `key` if it can."""
        operation, kwargs = describe(func), kwargs or {}
        lazies = _lazies_in((args, kwargs))
        if operation.kind is _QUERY:
            shortcuts.QUERIES.add(func)
            if type(args[0] if args else None) is not Lazy:
                return func(*args, **kwargs)
            member = getattr(args[0], "__len__" if operation.name == "len" else operation.name)
            return member(*args[1:], **kwargs) if callable(member) else member

        if lazies and self._narrower.serves(operation, args, kwargs):
            args = self._narrower.narrowed(operation, args)
            lazies, key = _lazies_in((args, kwargs)), None
            if not any(map(narrowing.is_wide_lazy, lazies)):  # There may be a shortcut now.
                return self._follow(self, func, args, kwargs)
        if self.shortcuts and not (operation.is_special or kwargs) and any(map(is_lent, args)):
            lent = tuple([ordinary(each) if is_lent(each) else each for each in args])
            result = self._follow(self, func, lent, None)
            return args[0] if result is lent[0] else result
        named = (
            func,
            *[(lazy._step.owner.recipe, lazy._step.owner.ambient) for lazy in lazies if key],
        )
        result = _RUN
        decision: Any = _RUN
        if operation.kind is _NORM:
            if found := norm_calls.read_torch_call(operation.name, args, kwargs):
                result = self._call_norm(*found, self.place_of_caller(), shortcuts.call_site())
            decision = None
        elif operation.kind in self.planner.deferred_kinds and args:
            if (
                operation.takes_example
                and len(args) == 2
                and not kwargs
                and type(args[1]) in _TENSORS
            ):
                example, (func, args) = (
                    args[1],
                    operations.without_example(operation.name, func, args),
                )
                lazies = _lazies_in(args)
                if type(example) is Lazy and not _share_owner(example, lazies):
                    key = None
            result, decision = self._deferrer.decide(operation, func, args, kwargs, bool(lazies))
        self.count += 1
        if result is _RUN:
            if operation.is_special or kwargs.get("inplace") or "out" in kwargs:
                self._prepare_for(operation, args, kwargs)
                decision = None
            result = self.run_on_lazies(func, args, kwargs) if lazies else func(*args, **kwargs)
        if type(func) is not MethodWrapperType:  # A getter is a fresh object in each call.
            self.remember(key, decision, named)
            if not self._may_defer_alone(operation):
                self.remember(func, _RUN, ())
        if not args or result is not args[0]:
            self.made.add(id(result))
        if self.count in self.barriers:
            self.flush_all()
        return result

    def _may_defer_alone(self, operation: Operation) -> bool:
        """Whether a call of it on ordinary tensors can ever need more than to be run."""
        is_deferred = operation.kind in self.planner.deferred_kinds
        may_start = operation.starts_bundle(self.compiles) or operation.name in forms.CUTS
        return operation.is_special or (is_deferred and may_start)

    def put_off(
        self, operation: Operation, func: Any, args: tuple, place: str | None, identity: Any
    ) -> Any:
        """Puts off a call that the tape makes itself. Returns its lazies, or `Decision.RUN`."""
        result = key = self.follower.look_up_call(self, func, args, place)
        if key is None or type(key) is bytes:
            if place:
                self._note_early_sum(args[0], place)
            lazies = _lazies_in(args)
            named = func, *[(z._step.owner.recipe, z._step.owner.ambient) for z in lazies if key]
            result, decision = self._deferrer.decide(
                operation, func, args, {}, bool(lazies), place, identity
            )
            self.remember(key, decision, named)
        return result

    def _call_norm(self, norm: Any, tensors: tuple, place: str, identity: Any) -> Any:
        """The norm's lazy result, or `Decision.RUN`."""
        result = self.put_off(NORM, norm, tensors, place, identity)
        if type(result) is Lazy and type(owner := result._step.owner) is Bundle:
            owner.places.append(place)
        self.count += 1
        if self.count in self.barriers:
            self.flush_all()
        return result

    def remember(self, key: Any, decision: Any, named_objects: tuple) -> None:
        if key and decision is not None and self.shortcuts is not None:
            shortcuts.remember(self.shortcuts, key, decision, named_objects)

    # Calls that are put off.

    def start_bundle(self, ambient: Ambient, journal: Any = None) -> Bundle:
        self.bundles.append(bundle := Bundle(self, ambient, journal, self.planner.empty_recipe))
        return bundle

    def merge(self, bundles: list[Bundle]) -> Bundle:
        for other in bundles[1:]:
            bundles[0].take_in(other)
            self.bundles.remove(other)
        return bundles[0]

    # Calls that run at once.

    @staticmethod
    def run_on_lazies(func: Callable, args: tuple, kwargs: dict | None) -> Any:
        plain = map_lazies(ordinary, args)
        result = func(*plain, **map_lazies(ordinary, kwargs or {}))
        return args[0] if plain and result is plain[0] else result

    def _prepare_for(self, operation: Operation, args: tuple, kwargs: dict) -> None:
        """Before a call that may write to memory, or that cares which tensor it is given."""
        if operation.reads_values:
            if self.compiles:  # Inductor would have to compile again and again.
                self.compiles, self.shortcuts = False, None
            return
        if operation.runs_backward:
            self.settle()
            return
        is_simple = not (self.leftovers or self.replay or Lazy in map(type, args))
        if operation.name == "set data" and is_simple:  # As when a weight is offloaded again.
            for bundle in list(self.bundles):
                bundle.keep_contents(args[0])
            return
        if operation.may_write_any:
            map_lazies(expose, (args, kwargs))
            self._before_write(_storages_in((args, kwargs)))
        elif operation.needs_identity:
            map_lazies(expose, args)
        is_in_place = operation.is_in_place or kwargs.get("inplace")
        first = args[:1] or [*kwargs.values()][:1]
        targets = map_lazies(expose, [kwargs.get("out"), first if is_in_place else ()])
        if self.bundles or self.leftovers or self.fragile:
            storages = _storages_in(targets)
            self._before_write(storages)
            self.fragile.rescue(storages)

    def _before_write(self, storages: set[int]) -> None:
        for bundle in [bundle for bundle in self.bundles if bundle.reads(storages)]:
            bundle.flush()
        for owner in self.leftovers:
            for lazy in owner.readers_of(storages):
                expose(lazy)

    def is_reading(self, tensor: Tensor) -> bool:
        """Whether some lazy has yet to be computed from the tensor's memory."""
        storages = {storage_of(tensor)}
        is_pending = any(bundle.reads(storages) for bundle in self.bundles)
        return is_pending or any(owner.readers_of(storages) for owner in self.leftovers)

    # Flushing.

    def flush(self, bundle: Bundle, demanded: int | None = None, exposes: bool = False) -> None:
        self.bundles.remove(bundle)
        may_rotate = self.bundles and bundle.recipe.moves and len(bundle.recipe.norms) == 1
        if may_rotate and (twin := next(filter(bundle.is_twin_of, self.bundles), None)):
            self.merge([bundle, twin])  # One launch can then rotate both (../pairs.py).
        if bundle.sites and not bundle.recipe.has_norm:
            last = len(bundle.lazies) - 1 if demanded is None else demanded
            form, lazy = bundle.recipe.steps[last][0], bundle.lazies[last]()
            if lazy is not None and form.name == "add" and form.inputs[-1].shape == lazy.shape:
                reason = _MODIFIED if demanded is None else _READ_TOO_EARLY
                self._early_sums[id(lazy)] = weakref.ref(lazy), reason
        flush.flush(self, bundle, demanded, exposes)

    def _note_early_sum(self, x: Any, place: str) -> None:
        reference, reason = self._early_sums.get(id(x), (None, None))
        if reference and reference() is x:
            self.learned.reasons[place] = reason

    def flush_all(self) -> None:
        while self.bundles:
            self.bundles[0].flush()

    def set_barrier(self) -> None:
        """With the tape on: flushes now, and at this point of every later call on this path."""
        self.learned.barriers.add(self.count)
        with internals.without_function_modes():
            self.flush_all()

    def settle(self) -> None:
        """Leaves no lazy, because the block ends or calls code that the tape does not follow."""
        while self.bundles and self.replay is None:
            self.flush(self.bundles[0], exposes=True)
        self.flush_all()
        for owner in self.leftovers:
            for lazy in owner.living():
                expose(lazy)
        self.leftovers = []

    def finish(self, passed: Any, block: torch.nn.Module) -> None:
        """Ends the call, after which its caller may modify `passed` and the block's state."""
        self.settle()
        if self.fragile:
            values = _leaves_of(passed, [])
            fields = [
                [*filter(torch.is_tensor, getattr(v, "__dict__", {}).values())] for v in values
            ]
            state = [
                [*module._buffers.values(), *filter(torch.is_tensor, vars(module).values())]
                for module in block.modules()
            ]
            self.fragile.hand_over(_storages_in((values, fields, state)))

    def close(self) -> None:
        """Breaks the cycles that would keep tensors until the garbage collector runs."""
        self.fragile.close()
        self.bundles, self.leftovers = [], []
        self._narrower.close()
        self._deferrer = self._narrower = self.replay = None  # type: ignore[assignment]

    def place_of_caller(self) -> str:
        frame: Any = sys._getframe(1)
        while frame is not None and frame.f_code is not internals.CALL_IMPL:
            frame = frame.f_back
        return self.block.place_of(frame and frame.f_locals["self"])


_CONTAINERS = (tuple, list, dict)
_TENSORS = (Tensor, torch.nn.Parameter, Lazy)


def _call_for_dynamo(func: Any, args: tuple, kwargs: dict) -> Any:
    """Some releases cannot trace into the methods of Tensor that are written in Python."""
    name = func.__name__ if isinstance(func, FunctionType) else ""
    if getattr(Tensor, name, None) is func:
        return getattr(args[0], name)(*args[1:], **kwargs)
    return func(*args, **kwargs)


def _share_owner(example: Any, lazies: list) -> bool:
    """Whether the example's bundle is the call's own, as a shortcut would take it to be."""
    return type(example) is Lazy and bool(lazies) and lazies[0]._step.owner is example._step.owner


def _leaves_of(value: Any, found: list) -> list:
    for each in value.values() if isinstance(value, dict) else value:
        if type(each) not in _TENSORS and isinstance(each, _CONTAINERS):
            _leaves_of(each, found)
        else:
            found.append(each)
    return found


def _lazies_in(values: Any) -> list:
    return [each for each in _leaves_of(values, []) if type(each) is Lazy]


def _storages_in(value: Any) -> set[int]:
    tensors = (each for each in _leaves_of(value, []) if isinstance(each, Tensor))
    return {storage_of(tensor) for tensor in tensors if torch._C._has_storage(tensor)}
