"""Draws a benchmark's results. `python -m benchmarks.report` calls this."""

from pathlib import Path

from matplotlib.figure import Figure

from .results import Results, entrants, label, share, width_series
from .suites import PICTURED

OUR_COLOUR = "#9cc7e8"
PEER_STYLES = {
    "eager": ("o", "#444444"),
    "compile": ("s", "#d55e00"),
    "liger": ("^", "#009e73"),
    "quack": ("D", "#b0489a"),
    "cudnn": ("X", "#1f3f99"),
}
SHARE_LABEL = "% of the memory's speed (higher is better)"


def compare(results: Results) -> Figure:
    """A bar for fusednorm in each case, with the peers marked along it.

    A run that has all the cases of `PICTURED` shows only those.
    """
    rows = results["gpu"]
    if rows.keys() >= PICTURED.keys():
        rows = {title: rows[case] for case, title in PICTURED.items()}
    figure = Figure(figsize=(8, 1.5 + 0.3 * len(rows)), layout="constrained")
    panel, handles = figure.subplots(), []
    for name in entrants(rows.values()):
        shares = [share(row, name) or share(row, name, ["forward"]) for row in rows.values()]
        places = [place for place, value in enumerate(shares) if value]
        values = [shares[place] for place in places]
        if name == "ours":
            drawn = panel.barh(places, values, height=0.72, color=OUR_COLOUR)
        else:
            marker, colour = PEER_STYLES[name]
            drawn = panel.scatter(values, places, s=30, marker=marker, color=colour, zorder=3)
        drawn.set_label(label(name))
        handles.append(drawn)
    panel.axvline(100, color="black", linewidth=0.8, linestyle="--")
    panel.set(xlabel=f"Forward plus backward, {SHARE_LABEL}", xlim=(0, None))
    panel.spines[["top", "right"]].set_visible(False)
    panel.set_yticks(range(len(rows)), list(rows))
    panel.set_ylim(len(rows) - 0.4, -0.6)
    figure.legend(handles=handles, loc="outside lower center", ncols=6, frameon=False)
    return figure


def widths(results: Results) -> Figure:
    """A line through the multiples of 8, and crosses for the other widths."""
    figure = Figure(figsize=(10, 4.5), layout="constrained")
    panel = figure.subplots()
    for (name, kind, dtype), rows in width_series(results).items():
        shares = {width: value for width in sorted(rows) if (value := share(rows[width], name))}
        even = {width: value for width, value in shares.items() if width % 8 == 0}
        odd = {width: value for width, value in shares.items() if width % 8}
        title = f"{label(name)} {kind} {dtype}"
        [line] = panel.plot(list(even), list(even.values()), ".-", linewidth=1, label=title)
        panel.plot(list(odd), list(odd.values()), "x", color=line.get_color())
    panel.axhline(100, color="black", linewidth=0.8, linestyle="--")
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:.0f}")
    panel.set(xlabel="Width (× marks one that is no multiple of 8)", ylabel=SHARE_LABEL)
    panel.set(title="Forward plus backward", ylim=(0, None))
    panel.legend(loc="lower left", ncols=2, frameon=False)
    return figure


def draw(results: Results, path: Path) -> bool:
    """False if these results have nothing to plot."""
    plot = {"compare": compare, "widths": widths}.get(results["benchmark"])
    if plot is None or not entrants(results["gpu"].values()):
        return False
    figure = plot(results)
    environment = results["environment"]
    figure.suptitle(f"{environment['card']}, torch {environment['versions']['torch']}")
    figure.savefig(path, dpi=120)
    return True
