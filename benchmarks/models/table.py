"""The whole-model results as Markdown: model -> library -> mode -> entry."""

from typing import Any

from ..report import NOISE, markdown, provenance
from .trial import MODES
from .zoo import MODELS

LIBRARIES = {"stock": "stock", "liger": "Liger", "ours": "fusednorm"}
Row = dict[str, dict[str, dict[str, Any]]]


def cell(entry: dict[str, Any]) -> str:
    if "ms" in entry:
        return f"{entry['ms']:.2f} ms, {entry['peak_bytes'] / 2**30:.2f} GiB"
    return "fails" if "failure" in entry else "–"


def ratio(row: Row, mode: str) -> float | None:
    """Our time over stock's."""
    ours, stock = (row[library][mode].get("ms") for library in ("ours", "stock"))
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
    header = ["Model", "Mode", *LIBRARIES.values(), "fusednorm / stock", "Our launches"]
    lines = [
        [
            MODELS[name].about if mode == MODES[0] else "",
            mode,
            *(cell(row.get(library, {}).get(mode, {})) for library in LIBRARIES),
            f"{value:.3f}" if (value := ratio(row, mode)) else "–",
            str(row["ours"][mode].get("launches", "–")),
        ]
        for name, row in models.items()
        for mode in MODES
    ]
    failed = [line for library in LIBRARIES for line in failures(models, library)]
    return "\n\n".join(
        [
            provenance(results["environment"]),
            "Median step time and peak memory:",
            markdown(header, lines),
            f"Compiled, and over {NOISE - 1:.0%} slower than stock compiled: "
            f"{', '.join(slower_compiled(models)) or 'none'}.",
            *results["notes"],
            *(["Failures:", "\n".join(failed)] if failed else []),
        ]
    )
