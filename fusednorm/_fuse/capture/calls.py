"""One call of a fused block: whether it runs under a tape, and what it leaves in the report."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ..._op.deferral import current_tape
from ..._op.subclasses import has_overriding_mode
from ..._torch import checkpoints, internals, private
from .. import blocks
from ..report import numbered
from .lazy import Lazy, Step, fill, make_lazy
from .lessons import Path
from .replay import Log, Recording, Replay, recomputation_in_progress
from .tape import Tape
from .watch import Watch

_PLAIN_ARGUMENTS = (
    Tensor,
    type(None),
    int,
    float,
    str,
    tuple,
    list,
    dict,
    torch.dtype,
    torch.device,
)


def call_block(entry: Any, block: nn.Module, function: Callable, args: tuple, kwargs: dict) -> Any:
    """Runs `function`, which is the block's call or a part of it that a checkpoint repeats."""
    if outer := current_tape():  # A block inside another has its own tape.
        with internals.without_function_modes():
            outer.settle()
        return outer.unrecorded(call_block, entry, block, function, args, kwargs)

    call = BlockCall(entry, block)
    is_recomputed, order = recomputation_in_progress()
    if is_recomputed:
        script = next(order.scripts, None) if order else None
        if script is None:
            return call.run_as_patched("its forward pass did", function, args, kwargs)
        return call.replay(script, order, function, args, kwargs)

    checkpoint = checkpoints.checkpoint_of(checkpoints.current_pack_hook())
    if reason := _reason_to_step_aside(entry, block, args, kwargs):
        if checkpoint is not None:
            Log.of(checkpoint).scripts.append(None)
        return call.run_as_patched(reason, function, args, kwargs)
    return call.record(checkpoint, function, args, kwargs)


def _reason_to_step_aside(entry: Any, block: nn.Module, args: tuple, kwargs: dict) -> str | None:
    """Says why this call should run as a patched block does, without a tape, or returns None."""
    if entry.kind.is_outer and entry.kind.is_idle_for(args, kwargs):
        return "none of its own norms has a neighbour"
    if entry.kind.is_outer and blocks.has_compiled_part(block):
        return "the blocks in it are compiled, and a tape would be traced with them"
    if private.are_transforms_active() or private.has_tangents():
        return "it was called under torch.func or forward-mode differentiation"
    if internals.count_dispatch_modes() and not internals.has_only_checkpoint_modes():
        return "a TorchDispatchMode was watching"
    if private.is_function_mode_enabled() and has_overriding_mode():
        return "a TorchFunctionMode was watching"
    trains = torch.is_grad_enabled()
    may_take_fast_path = entry.has_fast_path and not block.training
    if may_take_fast_path and not (trains and any(p.requires_grad for p in block.parameters())):
        # Torch leaves its fast path when a function mode is on, and its slow path gives other
        # values at padded positions.
        return "torch's own fast path for its encoder layers applies"
    if not trains:
        values = (*args, *kwargs.values())
        x = next((value for value in values if isinstance(value, Tensor)), None)
        is_one_token = x is not None and not x.is_nested and x.shape[-2:-1] == (1,)
        if is_one_token and not all(isinstance(value, _PLAIN_ARGUMENTS) for value in values):
            return "it decoded one token, which takes less time than recording it"
    return None


class BlockCall:
    """Runs one call of a block, and connects its tape to the report and to checkpoints."""

    def __init__(self, entry: Any, block: nn.Module) -> None:
        self._entry, self._block, self._kind = entry, block, entry.kind
        self._report = entry.kind.fusion.report
        self._recordings: dict[int, Recording] = {}
        self._visits: dict[str, int] = {}
        self._trains = torch.is_grad_enabled()

    def run_as_patched(self, reason: str, function: Callable, args: tuple, kwargs: dict) -> Any:
        self._count(reason)
        return function(*args, **kwargs)

    def record(self, checkpoint: Any, function: Callable, args: tuple, kwargs: dict) -> Any:
        entry, lessons = self._entry, self._kind.lessons
        is_whole_block = type(function) is MethodType and function.__self__ is self._block
        # What a saved-tensor hook does is not counted in a path, so its lessons are kept apart.
        mode = self._trains, is_whole_block, checkpoints.current_pack_hook() is not None
        expected = entry.latest_paths.get(mode) or lessons.latest.get(mode) or Path()
        tape = Tape(self, self._kind.fusion.planner, lessons, expected)
        if checkpoint is not None:
            recording = self._recordings[id(checkpoint)] = Recording(checkpoint)
            recording.log.scripts.append(recording.script)
        # An enclosing block lends its hook. Another profiler keeps its own, and the path is then
        # explored by a later call.
        hook = sys.getprofile()
        is_free = hook is None or type(hook) is Watch
        watches = tape.learned.is_explored = tape.is_exploring and is_free
        if watches:
            sys.setprofile(Watch(tape))
        try:
            result = self._run_under(tape, function, args, kwargs)
        finally:
            if watches and type(sys.getprofile()) is Watch:
                sys.setprofile(hook)
        taken = lessons.path((mode, tape.count))
        if taken is not expected and tape.is_exploring:
            expected.learn_from(tape.learned)  # In case the lessons themselves change the count.
        taken.learn_from(tape.learned)
        entry.latest_paths[mode] = lessons.latest[mode] = taken
        has_neighbours = self._kind.report_call(tape.log, expected.reasons | tape.learned.reasons)
        if self._kind.is_outer and (self._visits or tape.log) and not has_neighbours:
            self._kind.note_idle_call(args, kwargs)
        return result

    def replay(self, script: Any, order: Any, function: Callable, args: tuple, kwargs: dict) -> Any:
        tape = Tape(self, self._kind.fusion.planner, self._kind.lessons, Path())
        tape.replay = Replay(script, order)
        return self._run_under(tape, function, args, kwargs)

    def _run_under(self, tape: Tape, function: Callable, args: tuple, kwargs: dict) -> Any:
        self._kind.note_call(self._entry.name)
        internals.push_function_mode(tape)
        try:
            try:
                result = function(*args, **kwargs)
            finally:
                internals.pop_function_mode()
            tape.finish((args, kwargs, result), self._block)
            return result
        except BaseException:
            # The traceback's frames may hold lazies. An ended recomputation has no use for them.
            if tape.replay is None:
                with suppress(Exception):
                    tape.settle()
            raise
        finally:
            tape.close()
            self._recordings.clear()
            self._count(None if tape.has_fused else "none of its norms took in a neighbour")

    def _count(self, reason_to_be_patched: str | None) -> None:
        if not self._kind.is_outer:  # To the user, that is the model around the blocks.
            self._report.note_call(reason_to_be_patched)

    # What the tape asks of the call.

    def recording_for(self, checkpoint: Any) -> Recording:
        if id(checkpoint) not in self._recordings:  # It began inside the block.
            recording = self._recordings[id(checkpoint)] = Recording(checkpoint)
            entry, block, script = self._entry, self._block, recording.script

            def under_tape(order: Any, recompute: Callable, args: tuple) -> None:
                BlockCall(entry, block).replay(script, order, recompute, args, {})

            recording.log.under_tape = under_tape
        return self._recordings[id(checkpoint)]

    def follow_reentrant_checkpoint(self) -> None:
        """If the block is inside one that it began itself, the recomputation gets a tape too."""
        frame: Any = sys._getframe(1)
        while self._trains and frame and frame.f_code is not BlockCall._run_under.__code__:
            context = checkpoints.reentrant_checkpoint_of(frame)
            if hasattr(context, "run_function") and type(context.run_function) is not _UnderTape:
                context.run_function = _UnderTape(self._entry, self._block, context.run_function)
            frame = frame.f_back

    def place_of(self, module: Any) -> str:
        """The name, in the report, of the norm that this module is calling now."""
        place = self._entry.places.get(id(module)) or self._entry.find_place(self._block, module)
        self._visits[place] = visits = self._visits.get(place, 0) + 1
        return place if visits == 1 else numbered(place, visits)

    def take_back(self, place: str) -> None:
        """The module runs its original `forward`, which may call a norm in that same place."""
        self._visits[place if place in self._visits else place.rpartition(" (")[0]] -= 1


class _UnderTape:
    def __init__(self, entry: Any, block: nn.Module, function: Callable) -> None:
        self._entry, self._block, self._function = entry, block, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_block(self._entry, self._block, self._function, args, kwargs)


def check_lazies() -> None:
    """Raises unless this release of torch asks a lazy for its class before it takes its memory."""

    class Owner:
        def expose(self, lazy: Any) -> None:
            fill(lazy, torch.ones(1, device="cpu"))

    lazy = make_lazy()
    lazy._step = Step(Owner(), 0, None)
    torch._C._has_storage(lazy)
    if type(lazy) is Lazy:
        raise RuntimeError("torch took a lazy tensor for an ordinary one")
