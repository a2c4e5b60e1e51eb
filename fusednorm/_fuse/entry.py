"""Steps into a block's calls, without changing its class, its `forward` or its hooks.

`nn.Module.__call__` hands over to the attribute `_compiled_call_impl` if there is one, which is how
`module.compile()` works. The `Entry` goes there. Copies and pickles drop that attribute, so the
entry is also kept under a name of ours, and puts itself back when it is restored.
"""

import functools
import sys
import weakref
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from .._patch import switch
from .._recompute import is_wanted_by, recompute
from .._torch import checkpoints, private, tools
from . import blocks
from .report import FuseReport, Outcome, summary

_MOST_IDLE_CALLS = 4
_IS_COMPILED = "the block is compiled, so its norms are the compiler's; fuse it or compile it"


@functools.cache
def _capture() -> Any:
    """Returns the module capture/calls.py, or the reason why this torch cannot run it."""
    try:
        if private.missing:
            raise ImportError(f"torch has no {private.missing[0]}")
        from .capture import calls

        calls.check_lazies()
        checkpoints.check_release()
        calls.internals.never_compile(Entry.__call__)
    except Exception as error:
        return f"this release of torch is not supported ({summary(error)})"
    return calls


class Fusion:
    """One call of `fuse`. A copy of the model has a fresh one."""

    def __init__(self, inductor: bool, keep_channels_last: bool) -> None:
        self.inductor, self.keep_channels_last = bool(inductor), bool(keep_channels_last)
        self.report = FuseReport()
        self._kinds: dict[tuple, BlockKind] = {}

    def __reduce__(self) -> Any:
        from . import _fresh_fusion

        return _fresh_fusion, (self.inductor, self.keep_channels_last)

    @functools.cached_property
    def planner(self) -> Any:
        from .plans import Planner

        return Planner(self.inductor)

    def switch_on(self, block: nn.Module, name: str, signature: str, is_outer: bool) -> "Entry":
        key = switch.own_class(type(block)), signature, is_outer
        if key not in self._kinds:
            self._kinds[key] = BlockKind(self, block, name, signature, is_outer)
        entry = vars(block)[switch.FUSED_ENTRY] = Entry(self._kinds[key], block, name)
        if vars(block).get(tools.CALL_SLOT) is not None:
            self.report.outcomes[name] = Outcome(reason=_IS_COMPILED)
        else:
            if isinstance(reason := _capture(), str):
                place = self._kinds[key].name
                self.report.outcomes[place] = Outcome(reason=f"the block runs as patched: {reason}")
            tools.fill_call_slot(block, entry)
        return entry


class BlockKind:
    """Blocks of one class and shape, which share their lessons and their places in the report."""

    def __init__(
        self, fusion: Fusion, block: nn.Module, name: str, signature: str, is_outer: bool
    ) -> None:
        self.fusion, self.signature, self.is_outer = fusion, signature, is_outer
        self._idle_inputs: set[tuple] = set()
        self._has_run = False
        self._reported: tuple | None = None  # The arguments of the latest `report_call`.
        self._has_neighbours = False
        # A copy has no submodules yet, and nobody reads its report.
        modules = block.named_modules() if "_modules" in vars(block) else ()
        paths = [path for path, module in modules if blocks.is_norm(module)]
        self._norm_paths = [path for path in paths if not is_outer or "." not in path]
        self._take_name(name)

    @functools.cached_property
    def lessons(self) -> Any:
        from .capture.lessons import Lessons

        return Lessons()

    def note_call(self, name: str) -> None:
        if not self._has_run:
            self._has_run = True
            self._take_name(name)

    def report_call(self, log: list[tuple], early_sums: dict[str, str]) -> bool:
        """As `FuseReport.note_log`, which is spared if the call was like the one before."""
        if (log, early_sums) != self._reported:
            self._has_neighbours = self.fusion.report.note_log(self.name, log, early_sums)
            self._reported = log, early_sums
        return self._has_neighbours

    def note_idle_call(self, args: tuple, kwargs: dict) -> None:
        """Notes that an outer block gained nothing, so that it gets no tape for such inputs."""
        self._idle_inputs.add(_layouts_of(args, kwargs))

    def is_idle_for(self, args: tuple, kwargs: dict) -> bool:
        idle = self._idle_inputs
        return len(idle) >= _MOST_IDLE_CALLS or (bool(idle) and _layouts_of(args, kwargs) in idle)

    def _take_name(self, name: str) -> None:
        self.name = name
        self.fusion.report.known_places[id(self)] = [f"{name}.{path}" for path in self._norm_paths]


def _layouts_of(args: tuple, kwargs: dict) -> tuple:
    tensors = (each for each in (*args, *kwargs.values()) if type(each) is Tensor)
    return tuple((t.shape, t.dtype, t.is_contiguous()) for t in tensors if not t.is_nested)


class Entry:
    """The callable that `nn.Module.__call__` runs for a fused block."""

    def __init__(self, kind: BlockKind, block: nn.Module, name: str) -> None:
        self.kind, self.name = kind, name
        self._calls = _capture()
        self.latest_paths: dict[Any, Any] = {}
        self._block = weakref.ref(block)  # A cycle would keep a deleted model's memory.
        self.places: dict[int, str] = {}  # By the ids of modules.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return self._block()._call_impl(*args, **kwargs)  # type: ignore[union-attr]
        # DataParallel's replicas share the original's attributes, so only the caller knows which
        # module is being called.
        block = sys._getframe(1).f_locals["self"]
        if is_compiling() or private.is_fx_tracing() or private.is_jit_tracing():
            return block._call_impl(*args, **kwargs)
        calls = self._calls
        if isinstance(calls, str):
            self.kind.fusion.report.note_call(calls)
            return block._call_impl(*args, **kwargs)
        if calls.internals.compiler_callback():  # As after a graph break around the block.
            return block._call_impl(*args, **kwargs)
        if is_wanted_by(block):
            with recompute():
                return calls.call_block(self, block, block._call_impl, args, kwargs)
        return calls.call_block(self, block, block._call_impl, args, kwargs)

    def __bool__(self) -> bool:
        """Other libraries ask this to learn whether the module is compiled."""
        return False

    def __reduce__(self) -> Any:
        from . import _restore

        block, kind = self._block(), self.kind
        if block is None:  # Only a shallow copy of it is left.
            return type(None), ()
        return _restore, (block, kind.fusion, self.name, kind.signature, kind.is_outer)

    @staticmethod
    def remove_from(module: nn.Module) -> None:
        for name in (tools.CALL_SLOT, switch.FUSED_ENTRY):
            if isinstance(vars(module).get(name), Entry):
                del vars(module)[name]
        tools.unhide_call_slot(module)

    @functools.cached_property
    def has_fast_path(self) -> bool:
        block = self._block()
        return block is not None and bool(tools.bypassed(block.modules()))

    def find_place(self, block: nn.Module, module: Any) -> str:
        """Returns the module's name in the report, and keeps it in `places`."""
        name = self.kind.name
        known = {id(m): f"{name}.{path}" if path else name for path, m in block.named_modules()}
        self.places = {id(module): f"{name}.{type(module).__name__}"} | known
        return self.places[id(module)]
