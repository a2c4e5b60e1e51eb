"""Remembers the tape's decisions, so that the extension can repeat them.

Deciding about a call takes Python longer than launching its kernel would. But on a path that has
been explored, the decision depends only on the call's arguments, its site, the thread's settings
and the recipes of its lazies. `follow` in csrc/binding/shortcuts.cpp makes a key of those,
and finds what the tape did the last time. A function that always runs at once on ordinary tensors
is its own key. Without the extension the tape decides every time.
"""

import enum
import functools
import itertools
import os
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint

from . import lazy
from .ambient import Ambient
from .bundles import Bundle, Recipe
from .forms import Layout
from .lazy import Lazy, Step

_MOST_SHORTCUTS = 2**14
# The frames that lie between a caller and the tape in only some calls.
_FORWARDING_FILES = (
    os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep,
    torch.overrides.__file__,
    torch._tensor.__file__,
    torch.functional.__file__,
    torch.nn.functional.__file__,
)
# These call a function from another line in a recomputation, or when a module has hooks.
_CALLING_FILES = (torch.utils.checkpoint.__file__, torch.nn.modules.module.__file__)
_sites: dict[tuple[int, int], tuple[CodeType, tuple]] = {}


class Decision(enum.Enum):
    """What the tape can decide about a call, other than the `Deferral` that puts it off."""

    RUN = enum.auto()  # The call runs at once.
    SKIP = enum.auto()  # It returns its first argument.
    MERGE = enum.auto()  # Its lazies' bundles become one, and then it is looked up again.


class Deferral(NamedTuple):
    """What `Bundle.add` did to the call's bundle. The extension knows the order of the fields."""

    recipe: Recipe
    ambient: Ambient
    new_leaves: tuple[int, ...]  # Which of the call's tensors the bundle did not read yet.
    numbers: tuple
    layouts: tuple[Layout, ...]
    is_in_place: bool
    returns_tuple: bool


class Follower(NamedTuple):
    """The ways into a tape that is off."""

    follow: Callable  # Takes (tape, func, args, kwargs), and makes the call.
    # Takes (tape, func, args, place), for a call that the tape makes itself, such as a norm's.
    # Returns a lazy or `Decision.RUN` if that is remembered, and otherwise the call's key, or None
    # if it has none.
    look_up_call: Callable
    # Takes (tape, bundle, demanded, exposes). Returns the bundle's lazies by position, and the
    # `Flush` that is remembered, or else its key or None.
    look_up_flush: Callable


QUERIES: set[Callable] = set()  # The functions of `Kind.QUERY` that the tape has met so far.
_WITHOUT_SHORTCUTS = Follower(
    lambda tape, *call: tape.decide(*call, None),
    lambda *arguments: None,
    lambda tape, bundle, *request: ([reference() for reference in bundle.lazies], None),
)


@functools.cache
def follower_of(extension: Any, tape_type: type) -> Follower:
    if extension is None:
        return _WITHOUT_SHORTCUTS
    extension.set_up_shortcuts(
        tape_type=tape_type, lazy_type=Lazy, step_type=Step, bundle_type=Bundle,
        forwarding_files=_FORWARDING_FILES, queries=QUERIES, run=Decision.RUN, skip=Decision.SKIP,
        merge=Decision.MERGE,
    )  # fmt: skip
    lazy.follow_method = extension.follow_method
    return Follower(extension.follow, extension.look_up_call, extension.look_up_flush)


def remember(shortcuts: dict, key: Any, decision: Any, named_objects: Any) -> None:
    """The key holds the addresses of `named_objects`, so they are kept alive with it."""
    if len(shortcuts) >= _MOST_SHORTCUTS:
        shortcuts.clear()
    shortcuts[key] = decision, named_objects


def call_site() -> tuple:
    """Identifies the place in the user's code that made the present call."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_filename.startswith(_FORWARDING_FILES):
        frame = frame.f_back
    if frame.f_code.co_filename in _CALLING_FILES:
        return ("direct",)
    key = id(frame.f_code), frame.f_lasti  # Hashing a code object is slow.
    if (known := _sites.get(key)) is None:
        if len(_sites) >= _MOST_SHORTCUTS:
            _sites.clear()
        known = _sites[key] = frame.f_code, _site_at(frame.f_code, frame.f_lasti)
    return known[1]


def _site_at(code: CodeType, offset: int) -> tuple:
    """From Python 3.11 on, a call may be made from several offsets, so its columns name it."""
    if sys.version_info < (3, 11):
        return code.co_filename, code.co_firstlineno, offset
    return code.co_filename, *next(itertools.islice(code.co_positions(), offset // 2, None))
