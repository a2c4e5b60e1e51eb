"""Runs cases for the benchmark commands, saving after each step and outliving failures.

The JSON holds "environment", "notes", and the tables "gpu" and "host": case -> contender ->
microseconds, or {"failure": why}, or null if not offered. Each "gpu" case has a "limit" too.
"""

import argparse
import datetime
import json
import platform
import shlex
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import fusednorm

from . import timing
from .cases import Case
from .contenders import CONTENDERS
from .measure import DIRECTIONS, Stopwatch
from .warm_up import warm_up
from .worker import Failure, Worker

Results = dict[str, Any]
PATIENCE = 1800  # In seconds, for one measurement. Only a hung process takes as long.


def base_parser(benchmark: str, about: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        f"python -m benchmarks.{benchmark}",
        description=about,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(benchmark=benchmark)
    parser.add_argument("--out", type=Path, default=f"results/{benchmark}.json", help="%(default)s")
    return parser


def make_parser(benchmark: str, about: str, default_contenders: str) -> argparse.ArgumentParser:
    parser = base_parser(benchmark, about)
    parser.add_argument(
        "--impls",
        type=contender_names,
        default=default_contenders,
        help=f"some of {','.join(CONTENDERS)} (default: %(default)s)",
    )
    return parser


def contender_names(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(CONTENDERS):
        raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(CONTENDERS)}")
    return text.split(",")


def case_argument(text: str) -> Case:
    try:
        return Case.parse(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def require_kernels() -> None:
    if not fusednorm.is_available():
        sys.exit("fusednorm's kernels cannot run here; `python -m fusednorm` says why.")


def run(
    arguments: argparse.Namespace, cases: Sequence[Case], host_cases: Sequence[Case] = ()
) -> Results:
    timing.start()
    if "ours" in arguments.impls:
        require_kernels()
    names = [name for name in arguments.impls if CONTENDERS[name].is_installed()]
    results = {"benchmark": arguments.benchmark, "gpu": {}, "host": {}}
    results["environment"] = environment([CONTENDERS[name].package for name in names])
    results["notes"] = [
        f"{CONTENDERS[name].label} was skipped: {CONTENDERS[name].package} is not installed."
        for name in arguments.impls
        if name not in names
    ]
    print(results["environment"]["card"], *results["notes"], sep="\n", flush=True)
    warm_up([*cases, *host_cases], names)
    measure_all(results, arguments.out, cases, host_cases, names)
    return results


def environment(packages: Sequence[str]) -> dict[str, Any]:
    versions = {
        "fusednorm": fusednorm.__version__,
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
    }
    for package in packages:
        found = next(iter(metadata.distributions(name=package)), None)
        versions.setdefault(package, found.version if found else "unknown")
    if CONTENDERS["cudnn"].package in packages:
        versions["cuDNN"] = str(torch.backends.cudnn.version())
    return {
        "card": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
        "versions": versions,
        "date": datetime.date.today().isoformat(),
        "command": shlex.join(["python", *sys.orig_argv[1:]]),
    }


def measure_all(
    results: Results,
    path: Path,
    cases: Sequence[Case],
    host_cases: Sequence[Case],
    names: Sequence[str],
    make_stopwatch: Callable[[], Stopwatch] = Stopwatch,
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    jobs = [("gpu", case) for case in cases] + [("host", case) for case in host_cases]
    # Host times mean something only beside PyTorch's on the same machine.
    columns = {"gpu": ["limit", *names], "host": list(dict.fromkeys([*names, "eager"]))}
    worker = Worker(make_stopwatch)
    try:
        for number, (table, case) in enumerate(jobs, start=1):
            row = results[table].setdefault(str(case), {})
            for name in columns[table]:
                worker.ask("measure", table, case, name)
                try:
                    row[name] = worker.answer(PATIENCE)
                except Failure as failure:
                    row[name] = {"failure": str(failure)}
                    if not still_works(worker):
                        print(f"{name} broke its process; going on in a new one", flush=True)
                        worker.stop()
                        worker = Worker(make_stopwatch)
                path.write_text(json.dumps(results, indent=1) + "\n")
            print(f"[{number}/{len(jobs)}] {case}  {progress(row)}", flush=True)
    finally:
        worker.stop()


def still_works(worker: Worker) -> bool:
    worker.ask("check_device")
    try:
        worker.answer(PATIENCE)
    except Failure:
        return False
    return True


def progress(row: dict[str, Any]) -> str:
    def cell(entry: dict[str, Any]) -> str:
        keys = [key for key in (*DIRECTIONS, "inference", "training") if key in entry]
        return entry.get("failure") or "/".join(f"{entry[key]:.1f}" for key in keys) + " us"

    return "  ".join(f"{name} {cell(entry)}" for name, entry in row.items() if entry)


def we_failed(results: Results) -> bool:
    rows = [*results["gpu"].values(), *results["host"].values()]
    return any("failure" in row.get("ours", {}) for row in rows)
