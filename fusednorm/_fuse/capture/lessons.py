"""What earlier calls of a block found out, so that later ones do less work.

A lesson only ever decides how fast a call is. When it turns out not to hold, the call is still
right, and teaches a new one.

The block's Python may take many paths: it trains or not, has hooks or adapters or not. Lessons are
kept for each path, so that one from a hook ends when the hook is removed. A path is known by the
number of torch calls on it, and a call is expected to take the same path as the one before.
"""

from typing import Any

# A *demand* is a set of the positions of the steps whose results were needed after a flush. It may
# also hold these two flags.
EXPOSED = -1  # Such a result reached the user, who may ask for its gradient.
MODIFIED = -2  # A tensor that the rewrite saves could be modified before backward.

_MOST_PATHS = 512


class Path:
    """The lessons about one way through a block's Python."""

    def __init__(self) -> None:
        self.is_explored = False  # Whether a call has taken it under the eye of watch.py.
        # By site, the forms of the calls that were put off and led to no rewrite.
        self.idle_forms: dict[Any, set] = {}
        self.barriers: set[int] = set()  # After this many calls, every bundle must be flushed.
        self.demands: dict[Any, frozenset[int]] = {}  # By the pattern of a bundle.
        self.reasons: dict[str, str] = {}  # Why a norm did not meet the sum before it, by place.
        # How many products share a cast (narrowing.py), by the places of its bundle's norms.
        self.readers: dict[tuple, int] = {}
        self.guarded: set = set()  # The patterns whose fragile tensors a call has looked after.
        # Whether the path puts off an `h += r`. That needs `Tape.made`, which only Python keeps, so
        # such a path takes no shortcuts.
        self.adds_in_place = False
        self.shortcuts: dict[Any, Any] = {}  # See shortcuts.py.

    def learn_from(self, other: "Path") -> None:
        self.is_explored |= other.is_explored
        for site, forms in other.idle_forms.items():
            self.idle_forms[site] = forms | self.idle_forms.get(site, set())
        self.barriers |= other.barriers
        self.guarded |= other.guarded
        self.reasons |= other.reasons
        self.adds_in_place |= other.adds_in_place
        for places, count in other.readers.items():
            self.note_readers(places, count)
        for pattern, demand in other.demands.items():
            known = self.demands.get(pattern)
            self.note(pattern, *demand)
            if known != self.demands[pattern]:  # The remembered flushes were chosen by the old one.
                self.shortcuts.clear()

    def note_readers(self, places: tuple, count: int) -> None:
        self.readers[places] = max(count, self.readers.get(places, 0))

    def note(self, pattern: Any, *demand: int) -> None:
        self.demands[pattern] = self.demands.get(pattern, frozenset()).union(demand)


class Lessons:
    """The paths and useful call sites of one kind of block."""

    def __init__(self) -> None:
        self.useful_sites: set = set()  # A rewrite has taken in a call from each of these.
        self.latest: dict[Any, Path] = {}  # For a block that has not run yet.
        self._paths: dict[Any, Path] = {}

    def path(self, key: Any) -> Path:
        if key not in self._paths and len(self._paths) >= _MOST_PATHS:
            self._paths.clear()
        return self._paths.get(key) or self._paths.setdefault(key, Path())
