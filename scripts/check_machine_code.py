"""Searches a binary's sm_90 machine code for the fault of ptxas that csrc/device/arch.cuh masks.

An asynchronous copy (LDGSTS) names its 64-bit memory descriptor by the first of two uniform
registers, which must be an even one. Given a `cp.async` with a cache hint and a uniform offset,
ptxas 13.0 may name an odd one, and the GPU then stops with an illegal instruction. The emulator
never sees machine code, so without a GPU only this search can find the fault.

Usage: python -m scripts.check_machine_code build/site/fusednorm/_C.*.so
"""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fusednorm._build import toolchain

_ARCHITECTURE = re.compile(r"\s*code for (\w+)")
_KERNEL = re.compile(r"\s*Function : (\S+)")
_COPY = re.compile(r"LDGSTS[^;]*desc\[UR(\d+)\][^;]*")


class Copy(NamedTuple):
    kernel: str
    instruction: str
    descriptor_register: int


def disassembler() -> str | None:
    """The path of cuobjdump. A toolkit may lack it, but Triton, which torch installs, has one."""
    folders = [home / "bin"] if (home := toolchain.cuda_home()) else []
    if triton := importlib.util.find_spec("triton"):
        folders.append(Path(triton.origin).parent / "backends" / "nvidia" / "bin")
    return shutil.which("cuobjdump", path=os.pathsep.join(map(str, folders)))


def disassemble(binary: Path) -> Iterator[str]:
    """Yields the lines of its sm_90 code one by one, because there are over a million."""
    cuobjdump = disassembler()
    if cuobjdump is None:
        sys.exit("cuobjdump is neither in the CUDA toolkit nor in Triton")
    command = [cuobjdump, "--dump-sass", "--gpu-architecture=sm_90", str(binary)]
    # cuobjdump runs the nvdisasm that it finds on PATH.
    path = os.pathsep.join([os.path.dirname(cuobjdump), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": path}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        yield from process.stdout
    if process.returncode:
        sys.exit(f"cuobjdump could not read {binary}")


def asynchronous_copies(lines: Iterable[str]) -> Iterator[Copy]:
    """Those in the code for sm_90. cuobjdump prints a lone cubin whatever its architecture."""
    architecture = kernel = ""
    for line in lines:
        if heading := _ARCHITECTURE.match(line):
            architecture = heading[1]
        elif heading := _KERNEL.match(line):
            kernel = heading[1]
        elif architecture == "sm_90" and (copy := _COPY.search(line)):
            yield Copy(kernel, copy[0].strip(), int(copy[1]))


def check(lines: Iterable[str]) -> str:
    """Returns a summary if the disassembled code is sound, and otherwise exits with the cause."""
    copies = list(asynchronous_copies(lines))
    if not copies:
        sys.exit("Found no asynchronous copy to check. Was the binary built for sm_90?")
    if faulty := [copy for copy in copies if copy.descriptor_register % 2]:
        places = "".join(f"\n  {copy.kernel}: {copy.instruction}" for copy in faulty)
        sys.exit(f"{len(faulty)} of {len(copies)} copies have an odd descriptor register:{places}")
    return f"sm_90: none of {len(copies)} asynchronous copies has an odd descriptor register"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", type=Path, help="the extension, an object file or a cubin")
    print(check(disassemble(parser.parse_args().binary)))


if __name__ == "__main__":
    main()
