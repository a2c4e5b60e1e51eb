"""What `fuse` tells its caller."""

import itertools
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from .._patch.report import grouped_lines


class Outcome(NamedTuple):
    """What became of one norm."""

    function: str | None = None  # The public function that took in its neighbours, if any did.
    reason: str | None = None  # Why a neighbour, or the norm's whole block, was left alone.
    remark: str = "it has no neighbour in its own block"  # For a norm with neither.
    is_part: bool = False  # It shares its call with another norm, as joined queries do.


ALONE = Outcome()


class FuseReport:
    """It fills in as the model runs, and shows each norm as its latest call found it.

    Equal blocks count once: a *place* is a norm in one kind of block, and is named after the first
    such block that ran.

    Attributes:
        fused_calls: How many calls of a block have run at least one rewrite. Recomputations count,
            and calls under torch.compile or another tracer do not.
        patched_calls: How many have run none.
        skipped: The modules that look like norms, and why `patch` left each alone.
    """

    def __init__(self) -> None:
        self.fused_calls = self.patched_calls = 0
        self.skipped: dict[str, str] = {}
        self.outcomes: dict[str, Outcome] = {}
        self.known_places: dict[object, list[str]] = {}  # Those of norm modules, by kind of block.
        self._patched_because: Counter[str] = Counter()

    @property
    def places(self) -> dict[str, str]:
        """For each place that took in a neighbour, the function that it became."""
        return {place: each.function for place, each in self._items() if each.function}

    @property
    def fused(self) -> dict[str, int]:
        """For each function, the number of such places. Norms that are joined count once."""
        functions = (each.function for _, each in self._items() if not each.is_part)
        return dict(Counter(filter(None, functions)))

    @property
    def missed(self) -> dict[str, str]:
        """For each place with a neighbour that was left alone, the reason."""
        return {place: each.reason for place, each in self._items() if each.reason}

    @property
    def alone(self) -> dict[str, str]:
        """For each other place that has run, why it runs alone."""
        return {p: each.remark for p, each in self._items() if not (each.function or each.reason)}

    @property
    def waiting(self) -> list[str]:
        """The places of the norm modules that no fused call has reached yet."""
        places = (place for each in self.known_places.values() for place in each)
        return [place for place in places if place not in self.outcomes]

    def note_call(self, reason_to_be_patched: str | None) -> None:
        if reason_to_be_patched is None:
            self.fused_calls += 1
        else:
            self.patched_calls += 1
            self._patched_because[reason_to_be_patched] += 1

    def note_log(self, block: str, log: list[tuple], early_sums: dict[str, str]) -> bool:
        """Shows one call of a block, from its `Tape.log`. Returns whether it had any neighbour.

        `early_sums` says, by place, why a norm did not meet the sum before it.
        """
        shown: dict[str, Outcome] = {}
        without_norm = (numbered(f"{block}, with no norm", visit) for visit in itertools.count(1))
        for outcomes, places, others in log:
            if outcomes is None:  # An earlier call may have found out why the norm runs alone.
                self.outcomes.setdefault(places, ALONE)
                continue
            for index, outcome in outcomes:
                reason = outcome.reason or early_sums.get(places[index])
                shown[places[index]] = outcome._replace(reason=reason)
            shown.update((next(without_norm), outcome) for outcome in others)
        self.outcomes.update(shown)
        while self.outcomes.pop(next(without_norm), None):  # Only an earlier call had these.
            pass
        return any(outcome.function or outcome.reason for outcome in shown.values())

    def _items(self) -> Iterable[tuple[str, Outcome]]:
        return list(self.outcomes.items())  # Another thread may be running the model.

    def __repr__(self) -> str:
        groups = {"fused": self.places, "missed": self.missed, "alone": self.alone}
        counts = [f"{verb} {len(places)}" for verb, places in groups.items()]
        lines = [f"fusednorm: {', '.join(counts)}, skipped {len(self.skipped)}"]
        for verb, places in groups.items():
            lines += [f"  {verb} {place}: {text}" for place, text in places.items()]
        lines += grouped_lines("skipped", self.skipped)
        if waiting := len(self.waiting):
            lines.append(f"  not reached yet: {waiting} of the norms")
        lines.append(f"calls of blocks: {self.fused_calls} fused, {self.patched_calls} as patched")
        lines += [f"  {n} as patched: {why}" for why, n in self._patched_because.most_common()]
        return "\n".join(lines)


def numbered(place: str, visit: int) -> str:
    """The name of a place that one call of its block reaches several times."""
    return place if visit == 1 else f"{place} ({visit})"


def summary(error: BaseException) -> str:
    return " ".join([f"{type(error).__name__}:", *map(str.strip, str(error).splitlines()[:2])])
