"""Compiles the kernels of some formats for other GPU architectures, to show that they build there.

Usage: python -m scripts.compile_kernels bfloat16:75 mixed:80
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from fusednorm._build import toolchain

# nvcc has one optimiser for this architecture and newer ones, and another for older ones.
FIRST_WITH_NEW_OPTIMISER = 100


class Job(NamedTuple):
    unit: Path
    architecture: int


def jobs_of(target: str) -> list[Job]:
    kernel_format, _, architecture = target.partition(":")
    units = [path for path in toolchain.sources() if path.stem.startswith(f"{kernel_format}_")]
    if not units or not architecture.isdigit():
        raise argparse.ArgumentTypeError(f"{target!r} is not FORMAT:ARCHITECTURE, such as mixed:80")
    return [Job(unit, int(architecture)) for unit in units]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("targets", nargs="+", type=jobs_of, metavar="FORMAT:ARCHITECTURE")
    jobs = [job for target in parser.parse_args().targets for job in target]
    if obstacle := toolchain.obstacle():
        sys.exit(f"cannot compile: {obstacle}")
    nvcc = f"{toolchain.cuda_home()}/bin/nvcc"
    with toolchain.torch_builder() as builder:
        flags = [*builder.COMMON_NVCC_FLAGS, *toolchain.NVCC_FLAGS, "-std=c++17"]
    flags += [f"-I{toolchain.CSRC}", "--cubin", "-o", os.devnull]
    can_hurry = "--Ofast-compile" in subprocess.check_output([nvcc, "--help"], text=True)

    def compiles(job: Job) -> bool:
        command = [nvcc, *flags, f"-arch=sm_{job.architecture}", str(job.unit)]
        # The old optimiser takes half of the time, and every build for sm_90 already runs it.
        if can_hurry and job.architecture < FIRST_WITH_NEW_OPTIMISER:
            command.append("--Ofast-compile=max")
        succeeded = subprocess.run(command).returncode == 0
        print(f"{job.unit.name}, sm_{job.architecture}: {'ok' if succeeded else 'FAILED'}")
        return succeeded

    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count())) as pool:
        sys.exit(0 if all(list(pool.map(compiles, jobs))) else 1)


if __name__ == "__main__":
    main()
