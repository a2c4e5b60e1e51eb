"""Times whole models with stock norms, Liger's, `patch` and `fuse`, each eager and compiled.

A training step is forward, backward and fused AdamW, in bf16. "Compiled" is torch.compile on each
repeated block, or for `fuse` its `inductor=True`. The first call is that of a few layers.
Every contender compiles in its own process, several at once, and is checked against the stock
model. Those of one model are then timed in turns, so that drifting clocks favour none. Exits with 1
if ours fails, or if patched and compiled it is over 2% slower than stock compiled.
"""

import argparse
import importlib.util
import json
import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import runner
from ..contenders import CONTENDERS
from ..worker import Failure, Worker
from . import table
from .trial import MODES, Trial
from .zoo import MODELS

ROUNDS = 5
CORES_PER_MODEL = 4
STEP_PATIENCE = 120  # Seconds; only a hung process takes as long.


def parse_arguments() -> argparse.Namespace:
    parser = runner.base_parser("models", __doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {' '.join(MODELS)}")
    parser.add_argument(
        "--seconds", type=float, default=0.4, help="of timed steps for each entry (%(default)s)"
    )
    parser.add_argument(
        "--patience", type=float, default=1800, help="seconds allowed for compiling (%(default)s)"
    )
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which need no GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(MODELS)}")
    return arguments


def plan(names: list[str]) -> dict[str, Any]:
    """Results with an empty entry for everything that can run here, and notes on the rest."""
    has_liger = CONTENDERS["liger"].is_installed()
    notes = [] if has_liger else ["Liger was skipped: liger-kernel is not installed."]
    models, packages = {}, ["liger-kernel"] * has_liger
    for name in names:
        model = MODELS[name]
        if importlib.util.find_spec(model.needs) is None:
            notes.append(f"`{name}` was skipped: {model.needs} is not installed.")
            continue
        libraries = ["stock", *["liger"] * (has_liger and model.has_liger), "ours", "fuse"]
        models[name] = {library: {mode: {} for mode in MODES} for library in libraries}
        packages.append(model.needs)
    return {"environment": runner.environment(packages), "notes": notes, "models": models}


def check(row: table.Row, workers: dict[str, Worker], deadline: float) -> None:
    """Collects the answers to the checks that measure() asked for."""
    for library, worker in workers.items():
        for entry in row[library].values():
            try:
                entry["error"] = worker.answer(deadline - time.monotonic())
            except Failure as failure:
                entry["failure"] = str(failure)


def race(row: table.Row, workers: dict[str, Worker], seconds: float) -> None:
    def live() -> list[tuple[str, str]]:
        return [(lib, mode) for mode in MODES for lib in workers if "failure" not in row[lib][mode]]

    def answer(library: str, *modes: str) -> Any:
        try:
            return workers[library].answer(STEP_PATIENCE)
        except Failure as failure:
            for mode in modes:
                row[library][mode].setdefault("failure", str(failure))
            return ()

    for worker in workers.values():
        worker.ask("start")
    for library in workers:
        answer(library, *MODES)
    for library, mode in live():
        workers[library].ask("profile", mode)
    for library, mode in live():
        row[library][mode].update(answer(library, mode))
    times = defaultdict(list)
    for turn in range(ROUNDS):
        for library, mode in live()[:: -1 if turn % 2 else 1]:
            workers[library].ask("time", mode, seconds / ROUNDS)
            times[library, mode] += answer(library, mode)
    for library, mode in live():
        steps = times[library, mode]
        row[library][mode] |= {"ms": statistics.median(steps), "steps_ms": steps}


def save(results: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".md").write_text(table.render(results) + "\n")


def measure(
    models: dict[str, table.Row], arguments: argparse.Namespace, say: Callable[[str], None]
) -> None:
    deadline = time.monotonic() + arguments.patience
    say(f"Compiling {', '.join(models)} in {sum(map(len, models.values()))} processes")
    workers = {
        name: {library: Worker(Trial, name, library, arguments.tiny) for library in row}
        for name, row in models.items()
    }
    everyone = [worker for team in workers.values() for worker in team.values()]
    try:
        for worker in everyone:
            for mode in MODES:
                worker.ask("check", mode)
        for name, row in models.items():
            check(row, workers[name], deadline)
        # The first model needs the most memory, and finished processes give theirs back.
        for name, row in reversed(models.items()):
            race(row, workers[name], arguments.seconds)
            for worker in workers[name].values():
                worker.stop()
            cells = (f"{lib} {mode} {table.cell(row[lib][mode])}" for mode in MODES for lib in row)
            say(f"{name}: {'; '.join(cells)}")
    finally:
        for worker in everyone:
            worker.stop()


def main() -> int:
    began, arguments = time.monotonic(), parse_arguments()
    if torch.cuda.is_available() or not arguments.tiny:
        runner.require_kernels()
    os.environ.update(FUSEDNORM_STRICT="1", OMP_NUM_THREADS="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    # Workers are killed, to free the GPU at once, and Python tidies up after them.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    results = plan(arguments.models or list(MODELS))
    models = results["models"]
    results["notes"] += ["The models were of toy sizes."] * arguments.tiny

    def say(text: str) -> None:
        save(results, arguments.out)
        print(f"[{time.monotonic() - began:.0f} s] {text}", flush=True)

    # More at once would share cores, which slows the first calls, and might not fit in memory.
    count, names = max(1, len(os.sched_getaffinity(0)) // CORES_PER_MODEL), list(models)
    for start in range(0, len(names), count):
        measure({name: models[name] for name in names[start : start + count]}, arguments, say)
    print(f"\n{table.render(results)}\n\nResults: {arguments.out}")
    failures = table.failures(models, "ours") + table.failures(models, "fuse")
    return int(bool(failures or table.slower_compiled(models)))


if __name__ == "__main__":
    sys.exit(main())
