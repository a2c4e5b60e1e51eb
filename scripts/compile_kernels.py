"""Compiles one format's kernels for several GPU architectures, to show that they build for them.

Usage: python -m scripts.compile_kernels bfloat16 75 80 120
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from fusednorm._build import toolchain


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("format", choices=["bfloat16", "float16", "mixed"])
    parser.add_argument("architectures", nargs="+", help="such as 80 for sm_80")
    arguments = parser.parse_args()
    if obstacle := toolchain.obstacle():
        sys.exit(f"cannot compile: {obstacle}")
    with toolchain.torch_builder() as builder:
        flags = [*builder.COMMON_NVCC_FLAGS, *toolchain.NVCC_FLAGS, "-std=c++17"]
    nvcc = [f"{toolchain.cuda_home()}/bin/nvcc", *flags, f"-I{toolchain.CSRC}"]
    units = [path for path in toolchain.sources() if path.stem.startswith(arguments.format)]
    assert units

    def compiles(architecture: str) -> bool:
        target = [f"-arch=sm_{architecture}", "--cubin", "-o", os.devnull]
        succeeded = all(subprocess.run([*nvcc, *target, unit]).returncode == 0 for unit in units)
        print(f"{arguments.format}, sm_{architecture}: {'ok' if succeeded else 'FAILED'}")
        return succeeded

    with ThreadPoolExecutor() as pool:
        sys.exit(0 if all(list(pool.map(compiles, arguments.architectures))) else 1)


if __name__ == "__main__":
    main()
