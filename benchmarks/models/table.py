"""The whole-model results as Markdown: model -> library -> mode -> entry."""

from typing import Any

from ..report import NOISE, markdown, provenance
from .trial import MODES
from .zoo import MODELS

LIBRARIES = {"stock": "stock", "liger": "Liger", "ours": "patch", "fuse": "fuse"}
Row = dict[str, dict[str, dict[str, Any]]]


def cell(entry: dict[str, Any]) -> str:
    if "ms" in entry:
        memory, first = entry["peak_bytes"] / 2**30, entry["first_call_s"]
        return f"{entry['ms']:.2f} ms, {memory:.2f} GiB, {first:.0f} s"
    return "fails" if "failure" in entry else "–"


def ratio(row: Row, mode: str, library: str = "ours") -> float | None:
    """Its time over stock's."""
    ours, stock = (row[name][mode].get("ms") for name in (library, "stock"))
    return ours / stock if ours and stock else None


def slower_compiled(models: dict[str, Row]) -> list[str]:
    return [name for name, row in models.items() if (ratio(row, "compiled") or 0) > NOISE]


def failures(models: dict[str, Row], library: str) -> list[str]:
    return [
        f"- {LIBRARIES[library]} on `{name}`, {mode}: {entry['failure']}"
        for name, row in models.items()
        for mode, entry in row.get(library, {}).items()
        if "failure" in entry
    ]


def render(results: dict[str, Any]) -> str:
    models = results["models"]
    header = [
        "Model",
        "Mode",
        *LIBRARIES.values(),
        "patch / stock",
        "fuse / stock",
        "patch's launches",
    ]
    lines = [
        [
            MODELS[name].about if mode == MODES[0] else "",
            mode,
            *(cell(row.get(library, {}).get(mode, {})) for library in LIBRARIES),
            *(
                f"{value:.3f}" if value else "–"
                for value in (ratio(row, mode), ratio(row, mode, "fuse"))
            ),
            str(row["ours"][mode].get("launches", "–")),
        ]
        for name, row in models.items()
        for mode in MODES
    ]
    failed = [line for library in LIBRARIES for line in failures(models, library)]
    return "\n\n".join(
        [
            provenance(results["environment"]),
            "Median step time, peak memory and the first call's time:",
            markdown(header, lines),
            f"Compiled, and over {NOISE - 1:.0%} slower than stock compiled: "
            f"{', '.join(slower_compiled(models)) or 'none'}.",
            *results["notes"],
            *(["Failures:", "\n".join(failed)] if failed else []),
        ]
    )
