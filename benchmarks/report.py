"""Prints a benchmark's JSON as Markdown, and draws its plot beside the file. Needs no GPU.

Usage: python -m benchmarks.report results/compare.json
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from .cases import Case
from .contenders import CONTENDERS
from .measure import DIRECTIONS
from .results import Results, Row, entrants, label, microseconds, share, timed, width_series
from .suites import CORE

BANDWIDTH_BOUND_BYTES = 1 << 22  # Below this, a launch costs about as much as the traffic.
GROWTH = 10  # Of the row count, in the scaling benchmark.
NOISE = 1.02


def markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rows = [f"| {' | '.join(cells)} |" for cells in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])


def cell(row: Row, name: str, values: Sequence[float | None], digits: int = 0) -> str:
    if all(value is None for value in values):
        return "fails" if row.get(name) and not timed(row, name) else "–"
    return " / ".join("–" if value is None else f"{value:.{digits}f}" for value in values)


def shares_cell(row: Row, name: str) -> str:
    return cell(row, name, [share(row, name, [way]) for way in DIRECTIONS])


def times_cell(row: Row, name: str, keys: Sequence[str]) -> str:
    return cell(row, name, [microseconds(row, name, [key]) for key in keys], digits=1)


def geometric_means(rows: dict[str, Row]) -> list[str]:
    """Only of contenders that finished every case, so that no mean leaves out its worst."""
    bound = [case for case in rows if Case.parse(case).input_bytes >= BANDWIDTH_BOUND_BYTES]
    bound = [case for case in bound if Case.parse(case).op.trains]
    core = [case for case in bound if case in CORE]
    groups = {f"the {len(core)} bandwidth-bound core cases": core}
    if bound != core:
        groups[f"all {len(bound)} bandwidth-bound cases"] = bound
    sentences = []
    for title, cases in groups.items():
        shares = {n: [share(rows[case], n) for case in cases] for n in (*CONTENDERS, "best peer")}
        means = [
            f"{label(name)} {statistics.geometric_mean(values):.1f}%"
            for name, values in shares.items()
            if values and None not in values
        ]
        if means:
            sentences.append(f"Forward plus backward, geometric mean over {title}: ")
            sentences[-1] += ", ".join(means) + "."
    return sentences


def losses(rows: dict[str, Row]) -> list[str]:
    found = []
    for case, row in rows.items():
        for way in DIRECTIONS:
            ours, best = (microseconds(row, name, [way]) for name in ("ours", "best peer"))
            if ours and best and ours > best * NOISE:
                found.append(f"`{case}` {way} ({ours / best - 1:.0%})")
    return [f"Slower than the best peer: {', '.join(found)}."] if found else []


def beside_sections(rows: dict[str, Row], names: Sequence[str]) -> list[str]:
    def slowdown(row: Row, name: str) -> str:
        beside, alone = (microseconds(row, name, [key]) for key in ("beside", "backward"))
        return cell(row, name, [beside / alone if beside and alone else None], digits=2)

    lines = [
        [f"`{case}`", *(slowdown(row, name) for name in names)]
        for case, row in rows.items()
        if any(microseconds(row, name, ["beside"]) for name in names)
    ]
    title = "Backward beside a kernel on another stream, as a multiple of its time alone:"
    return [title, markdown(["Case", *map(label, names)], lines)] if lines else []


def compare_sections(results: Results) -> list[str]:
    sections = []
    if rows := results["gpu"]:
        names = entrants(rows.values())
        lines = [
            [f"`{case}`", times_cell(row, "limit", DIRECTIONS)]
            + [shares_cell(row, name) for name in names]
            for case, row in rows.items()
        ]
        table = markdown(["Case", "Limit, µs", *map(label, names)], lines)
        sections += ["Percent of the limit, forward / backward:", table]
        sections += geometric_means(rows) + losses(rows) + beside_sections(rows, names)
    if rows := results["host"]:
        names = entrants(rows.values())
        lines = [
            [f"`{case}`", *(times_cell(row, name, ("inference", "training")) for name in names)]
            for case, row in rows.items()
        ]
        table = markdown(["Case", *map(label, names)], lines)
        sections += ["Host µs per call, inference / forward and backward:", table]
    return sections


def width_goal(width: int) -> int:
    """The percent of the limit, forward plus backward, below which a width counts as a cliff."""
    if width % 8 == 0:
        return 85 if 64 <= width <= 65536 else 0
    return 75 if width <= 16384 else 0


def widths_sections(results: Results) -> list[str]:
    series = width_series(results)
    titles = [f"{label(name)} {kind} {dtype}" for name, kind, dtype in series]
    lines, cliffs = [], []
    for width in sorted({width for rows in series.values() for width in rows}):
        lines.append([str(width)])
        for (name, kind, dtype), rows in series.items():
            row = rows.get(width, {})
            both = share(row, name)
            lines[-1].append(shares_cell(row, name))
            if both is not None:
                lines[-1][-1] = f"{both:.0f} ({lines[-1][-1]})"
                if name == "ours" and both < width_goal(width):
                    cliffs.append(f"{kind} {dtype} {width} ({both:.1f}%)")
    return [
        "Percent of the limit, forward plus backward (forward / backward):",
        markdown(["Width", *titles], lines),
        "Below 85% at a multiple of 8 from 64 to 65536, or 75% at another width up to 16384: "
        f"{', '.join(cliffs) or 'none'}.",
    ]


def grown(case: Case) -> Case:
    return Case(case.kind, (GROWTH * case.sizes[0], *case.sizes[1:]), case.dtype_name)


def scaling_sections(results: Results) -> list[str]:
    rows, lines, worst = results["gpu"], [], -math.inf
    keys = (*DIRECTIONS, "peak_bytes")
    for case, small in rows.items():
        large = rows.get(str(grown(Case.parse(case))), {})
        for name in entrants([small]):
            if timed(small, name) and timed(large, name):
                ratios = [large[name][key] / small[name][key] for key in keys]
                lines.append([f"`{case}`", label(name), *(f"{ratio:.2f}" for ratio in ratios)])
                worst = max(worst, *ratios)
    return [
        f"Cost of {GROWTH} times the rows, as a multiple:",
        markdown(["Case", "Contender", "Forward", "Backward", "Peak memory"], lines),
        *([f"The largest is {worst:.2f}."] if lines else []),
    ]


SECTIONS = {"compare": compare_sections, "widths": widths_sections, "scaling": scaling_sections}


def provenance(environment: dict[str, Any]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in environment["versions"].items())
    return f"{environment['card']}; {versions}; `{environment['command']}`."


def render(results: Results) -> str:
    failures = [
        f"- {label(name)} on `{case}`: {entry['failure']}"
        for table in ("gpu", "host")
        for case, row in results[table].items()
        for name, entry in row.items()
        if entry and "failure" in entry
    ]
    return "\n\n".join(
        [
            provenance(results["environment"]),
            *SECTIONS[results["benchmark"]](results),
            *results["notes"],
            *(["Failures:", "\n".join(failures)] if failures else []),
        ]
    )


def publish(path: Path) -> None:
    results = json.loads(path.read_text())
    print(f"\n{render(results)}\n\nResults: {path}")
    try:
        from . import plots
    except ImportError as error:
        print(f"No plot: {error}")
        return
    if plots.draw(results, path.with_suffix(".png")):
        print(f"Plot: {path.with_suffix('.png')}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("json", type=Path)
    publish(parser.parse_args().json)
