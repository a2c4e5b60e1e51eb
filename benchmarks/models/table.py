"""The whole-model results as Markdown. They are nested by model, and then by variant."""

from collections.abc import Container
from typing import Any

from ..report import markdown, provenance
from .trial import VARIANTS
from .zoo import MODELS

Row = dict[str, dict[str, Any]]


def cell(entry: dict[str, Any]) -> str:
    if "failure" in entry:
        return "fails"
    return f"{entry['ms']:.1f}, {entry['peak_bytes'] / 2**20:.0f}" if "ms" in entry else "–"


def _host_cell(entry: dict[str, Any]) -> str:
    return f"{entry['host_ms']:.1f}, {entry['first_call_s']:.0f}" if "ms" in entry else "–"


def failures(models: dict[str, Row], variants: Container[str]) -> list[str]:
    return [
        f"- {variant} on `{name}`: {entry['failure']}"
        for name, row in models.items()
        for variant, entry in row.items()
        if variant in variants and "failure" in entry
    ]


def render(results: dict[str, Any]) -> str:
    models = results["models"]
    variants = [v for v in VARIANTS if any(v in row for row in models.values())]

    def tabulated(describe: Any) -> str:
        lines = (
            [MODELS[name].about, *(describe(row.get(variant, {})) for variant in variants)]
            for name, row in models.items()
        )
        return markdown(["Model", *variants], lines)

    failed = failures(models, VARIANTS)
    return "\n\n".join(
        [
            provenance(results["environment"]),
            "The median step in ms, and the MiB that a step needs beyond the weights:",
            tabulated(cell),
            "The host's ms in a step, and the first call's seconds:",
            tabulated(_host_cell),
            *results["notes"],
            *(["Failures:", "\n".join(failed)] if failed else []),
        ]
    )
