"""The probe, which finds out what a module computes by calling its `forward` on a stand-in.

`probe` first looks for a layer, RMS or L2 norm (matching.py), and then for a group or instance norm
(groups.py). It runs other people's code, and shields its caller from whatever that raises.
"""

import threading
from contextlib import ExitStack

import torch

from . import samples
from .findings import Findings
from .groups import GroupNormTrace, probe_groups
from .matching import Matcher
from .snapshot import Snapshot
from .stand_in import StandIn
from .trace import Refusal

_STANCE_LOCK = threading.Lock()  # The compiler's stance is global, so probes take turns to set it.


def probe(snapshot: Snapshot) -> Findings:
    """Probes in a new thread, which has none of the caller's modes, tracers or hooks."""
    found: list[Findings] = []
    thread = threading.Thread(target=lambda: found.append(_probe_in_this_thread(snapshot)))
    thread.start()
    thread.join()
    # The thread ends without a result if `forward` raises SystemExit.
    return found[0] if found else Findings({}, reason="its forward exits")


def _probe_in_this_thread(snapshot: Snapshot) -> Findings:
    stand_in = None
    cleanup = ExitStack()
    is_compiler_off = False

    def switch_compiler_off() -> None:
        """The probe must see the Python of a torch.compile'd function, so that must run eagerly.

        Torch can switch the compiler off only for all threads, so we wait until it is needed.
        """
        nonlocal is_compiler_off
        if not is_compiler_off:
            cleanup.enter_context(_STANCE_LOCK)
            cleanup.enter_context(torch.compiler.set_stance("force_eager"))
            is_compiler_off = True

    try:
        with cleanup, torch.no_grad():
            try:
                shapes = samples.candidate_shapes(snapshot)
                stand_in = StandIn(snapshot, switch_compiler_off)
                return Matcher(stand_in).run(shapes)
            except Refusal:
                if findings := probe_groups(StandIn(snapshot, switch_compiler_off, GroupNormTrace)):
                    return findings
                raise
    except Refusal as refusal:
        reason = str(refusal)
    except Exception as error:  # Someone else's class may fail in any way, even to be subclassed.
        reason = f"probing it raised {type(error).__name__}: {error}"
    return Findings({}, reason=reason, reduces=stand_in is not None and stand_in.reduces)
