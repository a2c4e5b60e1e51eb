"""What to compile, with which flags and which tools.

setup.py loads this file by path, perhaps without torch: import nothing else from the package, and
import torch only inside functions.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# No -std: torch passes the one its headers need. Hidden visibility keeps two builds in one process
# (a prebuilt one for another GPU, then its replacement) from sharing their static variables.
CXX_FLAGS = ("-O3", "-g0", "-fvisibility=hidden")
NVCC_FLAGS = ("-O3", "--expt-relaxed-constexpr", "-Xcompiler=-g0,-fvisibility=hidden")


def flag(name: str) -> bool:
    """Whether this environment variable is switched on."""
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def source_files() -> list[Path]:
    """Every source and header."""
    return sorted(path for path in CSRC.rglob("*") if path.suffix in {".cpp", ".cu", ".cuh", ".h"})


def sources() -> list[Path]:
    """The translation units."""
    return [path for path in source_files() if path.suffix in {".cpp", ".cu"}]


def include_dirs() -> list[str]:
    if _torch_has_pybind11():
        return [str(CSRC)]
    import pybind11

    return [str(CSRC), pybind11.get_include()]


def stamp() -> dict[str, str]:
    """What a binary must have been built from to be loaded into this process."""
    import torch

    digest = hashlib.sha256(repr((CXX_FLAGS, NVCC_FLAGS)).encode())
    for path in source_files():
        digest.update(path.relative_to(CSRC).as_posix().encode() + b"\0" + path.read_bytes())
    return {
        "torch": str(torch.__version__),
        "torch commit": str(torch.version.git_version),
        "CUDA": str(torch.version.cuda),
        "sources": digest.hexdigest()[:16],
    }


def stamp_path(binary: Path) -> Path:
    return binary.with_suffix(".json")


def cuda_home() -> Path | None:
    """The CUDA toolkit's root, or None if no nvcc runs.

    The nvcc on PATH may be a wrapper script far from its toolkit, so nvcc is asked where it lives.
    """
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [f"{root}/bin/nvcc" for root in roots if root]
    for candidate in (*candidates, "nvcc", "/usr/local/cuda/bin/nvcc"):
        if nvcc := shutil.which(candidate):
            steps = _output(os.path.realpath(nvcc), "--dryrun", "-E", "-x", "cu", os.devnull)
            if here := re.search(r"^#\$ _HERE_=(.+)$", steps, re.MULTILINE):
                return Path(here[1]).parent
    return None


def nvcc_version() -> str | None:
    """Such as "13.0"; None if there is no nvcc that runs."""
    release = re.search(r"release (\d+\.\d+)", _ask_nvcc("--version"))
    return release[1] if release else None


def nvcc_architectures() -> list[int]:
    """The compute capabilities nvcc can target, such as [75, 80, ...]."""
    return sorted({int(n) for n in re.findall(r"compute_(\d+)", _ask_nvcc("--list-gpu-arch"))})


def obstacle() -> str | None:
    """Why the extension cannot be compiled here, with the cure; None if it can."""
    import torch

    if sys.platform != "linux":
        return "the kernels build only on Linux"
    cuda = torch.version.cuda
    if cuda is None:
        return f"torch {torch.__version__} has no CUDA support; install a CUDA build of torch"
    major = cuda.split(".")[0]
    cure = f"install the CUDA {major} toolkit, and put its nvcc on PATH or set CUDA_HOME"
    nvcc = nvcc_version()
    if nvcc is None:
        return f"no working nvcc was found; {cure}"
    if nvcc.split(".")[0] != major:
        return f"nvcc is from CUDA {nvcc}, but torch was built with CUDA {cuda}; {cure}"
    compiler = os.environ.get("CXX") or "c++"
    if not shutil.which(compiler.split()[0]):
        return f"the C++ compiler {compiler!r} was not found; install g++, or set CXX"
    headers = sysconfig.get_path("include", scheme="posix_prefix")
    if not Path(headers, "Python.h").exists():
        return f"Python.h is not in {headers}; install Python's headers (python3-dev)"
    if not shutil.which("ninja", path=_path_with_ninja()):
        return "ninja was not found; run `pip install ninja`"
    if not _torch_has_pybind11() and importlib.util.find_spec("pybind11") is None:
        return "this torch comes without pybind11's headers; run `pip install pybind11`"
    return None


@contextlib.contextmanager
def torch_builder() -> Iterator[ModuleType]:
    """torch.utils.cpp_extension, pointed at the real toolkit and at ninja while the block runs."""
    wanted = {"CUDA_HOME": str(cuda_home() or ""), "PATH": _path_with_ninja()}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        from torch.utils import cpp_extension

        # It guesses once, when first imported, and that may have happened already.
        cpp_extension.CUDA_HOME = wanted["CUDA_HOME"] or None
        yield cpp_extension
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _path_with_ninja() -> str:
    """PATH, then pip's ninja, which is not on PATH in an environment that was never activated."""
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    with contextlib.suppress(ImportError, AttributeError):
        import ninja

        folders.append(ninja.BIN_DIR)
    return os.pathsep.join(filter(None, folders))


def _torch_has_pybind11() -> bool:
    import torch

    return (Path(torch.__file__).parent / "include" / "pybind11").is_dir()


def _ask_nvcc(option: str) -> str:
    home = cuda_home()
    return _output(str(home / "bin" / "nvcc"), option) if home else ""


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return done.stdout + done.stderr
