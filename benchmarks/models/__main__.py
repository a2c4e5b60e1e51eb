"""Times whole models as they are, under `patch` and `fuse`, and under torch.compile.

A training step is forward and backward. "recompute" and "inductor" are `fuse` with that option.
Each model has a process. They all compile at once, and each variant is checked against the stock
model. Then one model at a time is timed, with its variants taking turns, so that drifting clocks
favour none. Exits with 1 if a variant of ours fails.
"""

import argparse
import importlib.util
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch

from .. import runner
from ..worker import Failure, Worker
from . import table
from .built import Size
from .trial import OURS, VARIANTS, Trial
from .zoo import MODELS

BYTES_PER_MODEL = 4 << 30  # On average, while several compile side by side.
TIMING_PATIENCE = 300  # In seconds. Only a hung process takes as long.


def parse_arguments() -> argparse.Namespace:
    parser = runner.base_parser("models", __doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"some of {' '.join(MODELS)}")
    others = list(VARIANTS)[1:]
    parser.add_argument("--variants", nargs="+", choices=others, default=others)
    parser.add_argument(
        "--patience", type=float, default=1800, help="seconds allowed for compiling (%(default)s)"
    )
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which need no GPU")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(MODELS):
        parser.error(f"{min(unknown)!r} is not one of {', '.join(MODELS)}")
    return arguments


def plan(names: list[str]) -> dict[str, Any]:
    """Results with an empty row for each model that can run here, and notes on the rest."""
    models, notes = {}, []  # type: ignore[var-annotated]
    for name in names:
        if importlib.util.find_spec(MODELS[name].needs):
            models[name] = {}
        else:
            notes.append(f"`{name}` was skipped: {MODELS[name].needs} is not installed.")
    environment = runner.environment([MODELS[name].needs for name in models])
    return {"environment": environment, "notes": notes, "models": models}


def collect(row: table.Row, worker: Worker, variants: list[str], deadline: float) -> None:
    """Reads the worker's answers to `prepare`. A failure loses only its own variant."""
    for variant in variants:
        try:
            if entry := worker.answer(deadline - time.monotonic()):
                row[variant] = entry
        except Failure as failure:
            row[variant] = {"failure": str(failure)}


def race(row: table.Row, worker: Worker) -> None:
    worker.ask("time")
    try:
        for variant, times in worker.answer(TIMING_PATIENCE).items():
            row[variant] |= times
    except Failure as failure:
        for entry in row.values():
            entry.setdefault("failure", str(failure))


def save(results: dict[str, Any], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
    path.with_suffix(".md").write_text(table.render(results) + "\n")


def measure(results: dict[str, Any], names: list[str], arguments: argparse.Namespace) -> None:
    deadline, variants = time.monotonic() + arguments.patience, ["stock", *arguments.variants]
    print(f"Compiling {', '.join(names)}", flush=True)
    size = Size.TINY if arguments.tiny else Size.FULL
    workers = {name: Worker(Trial, name, size) for name in names}
    try:
        for worker in workers.values():
            for variant in variants:
                worker.ask("prepare", variant)
        for name, worker in workers.items():
            collect(results["models"][name], worker, variants, deadline)
        for name, worker in workers.items():
            race(row := results["models"][name], worker)
            worker.stop()
            save(results, arguments.out)
            print(name, *(f"{v} {table.cell(entry)};" for v, entry in row.items()), flush=True)
    finally:
        for worker in workers.values():
            worker.stop()


def main() -> int:
    arguments = parse_arguments()
    if torch.cuda.is_available() or not arguments.tiny:
        runner.require_kernels()
    os.environ.update(FUSEDNORM_STRICT="1", OMP_NUM_THREADS="1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Workers are killed, to free the GPU at once, and Python tidies up after them.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    results = plan(arguments.models or list(MODELS))
    results["notes"] += ["The models were of toy sizes."] * arguments.tiny

    # Many more processes than cores would slow the first calls down.
    count, names = len(os.sched_getaffinity(0)) + 1, list(results["models"])
    if torch.cuda.is_available():
        count = max(1, min(count, torch.cuda.mem_get_info()[0] // BYTES_PER_MODEL))
    for start in range(0, len(names), count):
        measure(results, names[start : start + count], arguments)
    print(f"\n{table.render(results)}\n\nResults: {arguments.out}")
    return int(bool(table.failures(results["models"], OURS)))


if __name__ == "__main__":
    sys.exit(main())
