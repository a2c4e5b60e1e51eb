"""Runs cases for the benchmark commands, saving after each step and outliving failures.

The JSON holds "environment", "notes", and the tables "gpu" and "host": case -> contender ->
microseconds, or {"failure": why}, or null if not offered. Each "gpu" case has a "limit" too.
"""

import argparse
import datetime
import functools
import json
import os
import platform
import re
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
from .measure import DIRECTIONS, Workload
from .warm_up import warm_up

Results = dict[str, Any]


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
    parser.add_argument("--resume", action="store_true", help="measure only what --out lacks")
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
    if arguments.resume and arguments.out.exists():
        results = json.loads(arguments.out.read_text())
    else:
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
    device: str = "cuda",
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        path.write_text(json.dumps(results, indent=1) + "\n")

    def record(row: dict[str, Any], name: str, measure: Callable[[], object]) -> None:
        row[name] = {"failure": "the process died"}  # What --resume finds if it does.
        save()
        try:
            row[name] = measure()
        except Exception as error:
            row[name] = {"failure": describe(error)}
        save()
        if row[name] and "failure" in row[name] and not device_works(device):
            print(f"{name} broke the CUDA context; going on in a new process", flush=True)
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], "--resume"])

    jobs = [("gpu", case) for case in cases] + [("host", case) for case in host_cases]
    for number, (table, case) in enumerate(jobs, start=1):
        row = results[table].setdefault(str(case), {})
        workload = Workload(case, device)
        if table == "gpu":
            steps, measure, entrants = {"limit": workload.limit}, workload.gpu_time, names
        else:  # Host times mean something only beside PyTorch's on the same machine.
            steps, measure, entrants = {}, workload.host_time, [*names, "eager"]
        steps |= {name: functools.partial(measure, CONTENDERS[name]) for name in entrants}
        for name, step in steps.items():
            if name not in row:
                record(row, name, step)
        print(f"[{number}/{len(jobs)}] {case}  {progress(row)}", flush=True)


def describe(error: Exception) -> str:
    first_line = re.sub(r"\x1b\[[0-9;]*m", "", str(error)).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def device_works(device: str) -> bool:
    """False after an illegal access or a broken graph capture, which only a new process cures."""
    try:
        torch.cuda.empty_cache()
        torch.randn(8, device=device).sum().item()
    except Exception:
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
