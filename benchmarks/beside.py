"""Times backward while another stream's kernel holds some multiprocessors, as NCCL's do.

Each figure is a multiple of the time alone in a single process.
"""

import argparse
import functools
import os
import statistics

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from . import report, runner, timing
from .cases import Case
from .contenders import CONTENDERS
from .measure import Workload
from .suites import CORE

BLOCKS = (0, 1, 8, 16, 24, 32)
SETTINGS = {"A single process": "", "A distributed job": "localhost"}  # Their MASTER_ADDR.


@triton.jit(do_not_specialize=["nanoseconds"])
def idle(nanoseconds: tl.int64) -> None:
    began = globaltimer()
    now = began
    while now - began < nanoseconds:
        now = globaltimer()


def slowdowns(case: Case) -> dict[str, list[float]]:
    """For each setting, beside each number of blocks."""
    norm = CONTENDERS["ours"].build(case)
    assert norm is not None
    workload = Workload(case)
    side = torch.cuda.Stream(priority=-1)
    alone, found = 0.0, {}

    def occupy(blocks: int) -> None:
        side.synchronize()
        with torch.cuda.stream(side):  # It outlasts two replays that take three times as long.
            idle[(blocks,)](int(2 * len(calls) * alone * 3000) + 200_000, num_warps=16)

    for setting, address in SETTINGS.items():
        os.environ["MASTER_ADDR"] = address  # Forward reads it, for backward.
        calls = workload.backward_calls(norm, workload.rotation)
        with timing.captured(calls) as replay_us:
            times = [replay_us(9, lambda: None)]
            alone = alone or times[0]
            times += [replay_us(3, functools.partial(occupy, count)) for count in BLOCKS[1:]]
            side.synchronize()
        found[setting] = [time / alone for time in times]
    return found


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.beside", description=__doc__)
    large = [c for c in map(Case.parse, CORE) if c.input_bytes >= report.BANDWIDTH_BOUND_BYTES]
    parser.add_argument("cases", nargs="*", type=runner.case_argument, default=large)
    cases = parser.parse_args().cases
    timing.start()
    runner.require_kernels()
    for name in ("WORLD_SIZE", "FUSEDNORM_SPARE_SMS"):
        os.environ.pop(name, None)
    results = {f"`{case}`": slowdowns(case) for case in cases}
    print(torch.cuda.get_device_name())
    for setting in SETTINGS:
        rows = {case: result[setting] for case, result in results.items()}
        columns = zip(*rows.values(), strict=True)
        rows["Geometric mean"] = [statistics.geometric_mean(column) for column in columns]
        lines = [[case, *(f"{ratio:.2f}" for ratio in row)] for case, row in rows.items()]
        print("\n" + report.markdown([setting, *(f"{n} blocks" for n in BLOCKS)], lines))


if __name__ == "__main__":
    main()
