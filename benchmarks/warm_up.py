"""Fills the compilers' disk caches from several processes at once, so that timing need not wait."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence

import torch

from . import timing
from .cases import Case
from .contenders import CONTENDERS
from .measure import Workload, train_step

MOST_WORKERS = 12
BYTES_PER_WORKER = 6 << 30


def warm_up(cases: Sequence[Case], names: Sequence[str]) -> None:
    names = [name for name in names if CONTENDERS[name].compiles]
    room = torch.cuda.mem_get_info()[0] // BYTES_PER_WORKER
    count = min(len(cases), len(os.sched_getaffinity(0)), room, MOST_WORKERS)
    if not names or count < 2:
        return
    print(f"Compiling {', '.join(names)} in {count} processes", flush=True)
    command = [sys.executable, "-W", "ignore", "-m", __name__, ",".join(names)]
    workers = [subprocess.Popen([*command, *map(str, cases[i::count])]) for i in range(count)]
    for worker in workers:
        worker.wait()


def main(names: str, *cases: str) -> None:
    timing.start()
    for case in map(Case.parse, cases):
        for contender in (CONTENDERS[name] for name in names.split(",")):
            with contextlib.suppress(Exception):  # The timed run will meet it again, and report it.
                if norm := contender.build(case):
                    operands, grads = Workload(case).sample()
                    train_step(norm, contender.adapt(case, operands), grads)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
