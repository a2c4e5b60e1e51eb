"""Reads figures out of a benchmark's JSON."""

from collections.abc import Iterable, Sequence
from typing import Any

from .cases import Case
from .contenders import CONTENDERS
from .measure import DIRECTIONS

Results = dict[str, Any]
Row = dict[str, Any]


def timed(row: Row, name: str) -> bool:
    return bool(row.get(name)) and "failure" not in row[name]


def microseconds(row: Row, name: str, directions: Sequence[str] = DIRECTIONS) -> float | None:
    """The name "best peer" takes the fastest other contender in each direction."""
    peers = [peer for peer in CONTENDERS if peer != "ours"] if name == "best peer" else [name]
    entries = [
        row[peer] for peer in peers if timed(row, peer) and row[peer].keys() >= set(directions)
    ]
    return sum(min(entry[way] for entry in entries) for way in directions) if entries else None


def share(row: Row, name: str, directions: Sequence[str] = DIRECTIONS) -> float | None:
    """Percent of the limit."""
    limit, taken = microseconds(row, "limit", directions), microseconds(row, name, directions)
    return 100 * limit / taken if limit and taken else None


def entrants(rows: Iterable[Row]) -> list[str]:
    present = {name for row in rows for name, entry in row.items() if entry}
    return [name for name in CONTENDERS if name in present]


def label(name: str) -> str:
    return CONTENDERS[name].label if name in CONTENDERS else name


def width_series(results: Results) -> dict[tuple[str, str, str], dict[int, Row]]:
    """(contender, operation, dtype) -> width -> row."""
    series: dict[tuple[str, str, str], dict[int, Row]] = {}
    for name in entrants(results["gpu"].values()):
        for text, row in results["gpu"].items():
            case = Case.parse(text)
            series.setdefault((name, case.kind, case.dtype_name), {})[case.sizes[-1]] = row
    return series
