"""Decides what to compile, with which flags and with which tools.

setup.py loads this file by its path, perhaps where torch is missing. So it must import nothing else
from the package, and may import torch only inside functions.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).resolve().parents[1]
# The C++ sources are inside the package once it is installed, and beside it in a checkout.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

# There is no -std, because torch passes the one that its headers need. Hidden visibility keeps two
# builds in one process (a prebuilt one for another GPU, and then its replacement) from sharing
# their static variables.
CXX_FLAGS = ("-O3", "-g0", "-fvisibility=hidden")
NVCC_FLAGS = ("-O3", "--expt-relaxed-constexpr", "-Xcompiler=-g0,-fvisibility=hidden")
# With these options nvcc compiles nothing, and prints where its tools and headers are.
_DRY_RUN = ("--dryrun", "-E", "-x", "cu", os.devnull)

# The kernels use __grid_constant__ and __nanosleep, which older GPUs lack.
OLDEST_ARCHITECTURE = 70

# Recent releases of glibc declare some of CUDA's math functions too, but as noexcept, so that nvcc
# rejects every file. From this glibc on, only this CUDA and later ones agree with it.
_STRICT_GLIBC, _CUDA_FOR_STRICT_GLIBC = "2.42", "13.2"
_GLIBC_CLASH = re.compile(r'exception specification is incompatible .*"(rsqrt|sinpi|cospi)')

# TORCH_CUDA_ARCH_LIST may name architectures. These are the meanings that torch gives the names.
_ARCHITECTURE_NAMES = {
    "Volta": "7.0+PTX",
    "Turing": "7.5+PTX",
    "Ampere": "8.0;8.6+PTX",
    "Ada": "8.9+PTX",
    "Hopper": "9.0+PTX",
    "Blackwell": "10.0;12.0+PTX",
}


def flag(name: str) -> bool:
    """Whether this environment variable is switched on."""
    return os.environ.get(name, "").lower() not in ("", "0", "false", "no", "off")


def source_files() -> list[Path]:
    """Lists every source file and header."""
    return sorted(path for path in CSRC.rglob("*") if path.suffix in {".cpp", ".cu", ".cuh", ".h"})


def sources() -> list[Path]:
    """Lists the translation units. Those in binding/units/ include most of the binding's files."""
    units = [path for path in source_files() if path.suffix in {".cpp", ".cu"}]
    return [path for path in units if path.parent.name != "binding" or path.stem == "runtime"]


def include_dirs() -> list[str]:
    """Lists the folders of headers that torch's builder does not add by itself.

    nvcc is asked for its own, because conda's toolkit does not keep them where torch looks.
    """
    steps = _ask_nvcc(*_DRY_RUN)
    folders = [str(CSRC), *re.findall(r'^#\$ INCLUDES="-I([^"]+)"', steps, re.MULTILINE)]
    if not _torch_has_pybind11():
        import pybind11

        folders.append(pybind11.get_include())
    return folders


def stamp() -> dict[str, str]:
    """Describes what a binary must have been built from to be loaded into this process."""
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


def skipped_path(package: Path) -> Path:
    """Names the file in which an installation that compiled nothing leaves the reason."""
    return package / "_C.skipped"


def cuda_home() -> Path | None:
    """Returns the root of the first CUDA toolkit that has torch's major version and compiles.

    Failing that, it returns the first of that version, or the first whose nvcc runs, or None.
    """
    roots = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [*(f"{root}/bin/nvcc" for root in roots if root), "nvcc"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        wheel = importlib.metadata.distribution("nvidia-cuda-nvcc")
        candidates.append(str(wheel.locate_file(f"nvidia/cu{_torch_cuda_major()}/bin/nvcc")))
    candidates.append("/usr/local/cuda/bin/nvcc")
    fitting: list[Path] = []
    others: list[Path] = []
    for candidate in candidates:
        nvcc = shutil.which(candidate)
        if nvcc is None:
            continue
        # The command may be a link or a wrapper script far from its toolkit, so we ask it.
        steps = _run(os.path.realpath(nvcc), *_DRY_RUN).stdout
        if here := re.search(r"^#\$ _HERE_=(.+)$", steps, re.MULTILINE):
            fits = f"__CUDACC_VER_MAJOR__={_torch_cuda_major()} " in steps
            (fitting if fits else others).append(Path(here[1]).parent)
    # A trial takes a moment, so none is made unless there is a choice.
    if len({home.resolve() for home in fitting}) > 1:
        for home in fitting:
            if not _trial_error(home):
                return home
    return next(iter(fitting + others), None)


def nvcc_version() -> str | None:
    """Returns a version such as "13.0", or None if there is no nvcc that runs."""
    release = re.search(r"release (\d+\.\d+)", _ask_nvcc("--version"))
    return release[1] if release else None


def compiler_wheels() -> list[str]:
    """Lists what pip must fetch if no nvcc fits torch. NVIDIA's wheels hold one from CUDA 13 on."""
    if _torch_cuda_major() < 13 or not _nvcc_problem():
        return []
    return [f"cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]=={_cuda_to_install()}.*"]


def nvcc_architectures() -> list[int]:
    """Lists the compute capabilities that nvcc can compile the kernels for, such as [75, 80]."""
    known = {int(n) for n in re.findall(r"compute_(\d+)", _ask_nvcc("--list-gpu-arch"))}
    return sorted(arch for arch in known if arch >= OLDEST_ARCHITECTURE)


def visible_gpus() -> list[int]:
    """Lists the distinct compute capabilities of the visible GPUs, such as 90 for sm_90."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    pairs = map(torch.cuda.get_device_capability, range(count))
    return sorted({10 * major + minor for major, minor in pairs})


def listed_flags() -> list[str]:
    """Returns the `gencode_flags` for TORCH_CUDA_ARCH_LIST, ignoring entries that it cannot read."""
    text = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
    text = re.sub(r"[A-Z][a-z]+", lambda name: _ARCHITECTURE_NAMES.get(name[0], ""), text)
    targets, with_ptx = [], []
    for major, minor, ptx_suffix in re.findall(r"(\d+)\.(\d)[a-z]?(\+PTX)?", text):
        arch = 10 * int(major) + int(minor)
        targets.append(arch)
        if ptx_suffix:
            with_ptx.append(arch)
    return gencode_flags(targets, with_ptx)


def gencode_flags(targets: Iterable[int], with_ptx: Iterable[int] = ()) -> list[str]:
    """Returns nvcc's flags for these compute capabilities. Those in `with_ptx` also get PTX.

    A target that nvcc does not know gets the nearest older one with its PTX, which the driver can
    compile. A target that is too old for nvcc or for the kernels is left out.
    """
    known, flags = nvcc_architectures(), set()
    for wanted in targets:
        if arch := max((arch for arch in known if arch <= wanted), default=None):
            flags.add(f"-gencode=arch=compute_{arch},code=sm_{arch}")
            if arch != wanted or wanted in with_ptx:
                flags.add(f"-gencode=arch=compute_{arch},code=compute_{arch}")
    return sorted(flags)


def architectures_in(gencode: Iterable[str]) -> list[int]:
    """Lists the compute capabilities that these `gencode_flags` compile for."""
    return sorted({int(option.rpartition("_")[2]) for option in gencode})


def first_error(output: str) -> str | None:
    """Returns the first line of a compiler's output that reports an error."""
    line = re.search(r"^.*\b(error|fatal)\b[^:\n]*:.*$", output, re.MULTILINE)
    return line[0].strip()[:300] if line else None


def obstacle() -> str | None:
    """Says why the extension cannot be compiled here and how to fix that, or returns None."""
    import torch

    if sys.platform != "linux":
        return "the kernels build only on Linux"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} has no CUDA support; install a CUDA build of torch"
    compiler = os.environ.get("CXX") or "c++"
    if not shutil.which(compiler.split()[0]):
        return f"the C++ compiler {compiler!r} was not found; install g++, or set CXX"
    if problem := _nvcc_problem():
        return f"{problem}; {_nvcc_cure()}"
    headers = sysconfig.get_path("include", scheme="posix_prefix")
    if not Path(headers, "Python.h").exists():
        return f"Python.h is not in {headers}; install Python's headers (python3-dev)"
    if not shutil.which("ninja", path=_path_with_ninja()):
        return "ninja was not found; run `pip install ninja`"
    if not _torch_has_pybind11() and importlib.util.find_spec("pybind11") is None:
        return "this torch comes without pybind11's headers; run `pip install pybind11`"
    return None


@contextlib.contextmanager
def torch_builder(architectures: Iterable[int] = ()) -> Iterator[ModuleType]:
    """Yields torch.utils.cpp_extension, with the environment pointing at our toolkit and ninja.

    Whatever flags it is given, torch 2.8's `load` also compiles for TORCH_CUDA_ARCH_LIST, or else
    for every visible GPU. So its caller names the `architectures`, and they replace that list.
    """
    home, links = cuda_home(), tempfile.TemporaryDirectory()
    # Torch links with -lcudart, and NVIDIA's wheels have the library only under its full name.
    if home and (runtime := min(home.glob("lib/libcudart.so.*"), default=None)):
        Path(links.name, "libcudart.so").symlink_to(runtime)
    libraries = os.pathsep.join(filter(None, [links.name, os.environ.get("LIBRARY_PATH")]))
    wanted = {"CUDA_HOME": str(home or ""), "PATH": _path_with_ninja(), "LIBRARY_PATH": libraries}
    if listed := ";".join(f"{arch // 10}.{arch % 10}" for arch in architectures):
        wanted["TORCH_CUDA_ARCH_LIST"] = listed
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        from torch.utils import cpp_extension

        # The module reads CUDA_HOME only when it is first imported, which may have been earlier.
        cpp_extension.CUDA_HOME = wanted["CUDA_HOME"] or None
        yield cpp_extension
    finally:
        links.cleanup()
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _torch_cuda_major() -> int:
    """Returns the major version of the CUDA that torch was built with, or 0 for a CPU build."""
    import torch

    return int((torch.version.cuda or "0").split(".")[0])


def _nvcc_problem() -> str | None:
    import torch

    home, nvcc = cuda_home(), nvcc_version()
    if home is None or nvcc is None:
        return "no working nvcc was found"
    if int(nvcc.split(".")[0]) != _torch_cuda_major():
        return f"nvcc is from CUDA {nvcc}, but torch was built with CUDA {torch.version.cuda}"
    if nvcc == "12.0":  # That release lacks st.async, and its front end crashes on the kernels.
        return "nvcc 12.0 cannot compile the kernels, which need 12.1 or newer"
    error = _trial_error(home)
    if error and _GLIBC_CLASH.search(error):
        return f"nvcc {nvcc} cannot compile an empty file, because this system's glibc is too new"
    return f"nvcc {nvcc} in {home} cannot compile an empty file ({error})" if error else None


def _nvcc_cure() -> str:
    """Says how to get an nvcc that works, given that `_nvcc_problem` has found a problem."""
    import torch

    version, major = _cuda_to_install(), _torch_cuda_major()
    if _release(version)[0] != major:
        return (
            f"CUDA {major} does not support this glibc, so install a torch built with CUDA 13, or "
            "a wheel of fusednorm built on an older system"
        )
    cures = []
    if (error := _chosen_toolkits_error()) and not _GLIBC_CLASH.search(error):
        cures.append("set CC and CXX to a compiler that this nvcc supports")
    for wheel in compiler_wheels():
        if version == torch.version.cuda:
            cures.append(f'run `pip install "{wheel}"`')
        else:
            # Torch pins its own version of these wheels, so another needs a folder to itself.
            folder = f"~/cuda-{version}"
            cures.append(
                f'run `pip install --target {folder} "{wheel}"` and '
                f"`export CUDA_HOME={folder}/nvidia/cu{major}`"
            )
    cures.append(f"install the CUDA {version} toolkit, and put its nvcc on PATH or set CUDA_HOME")
    return ", or ".join(cures)


def _cuda_to_install() -> str:
    """Returns torch's version of CUDA, or a later one if that is too old for glibc."""
    import torch

    versions = [str(torch.version.cuda)]
    is_strict = _release(platform.libc_ver()[1]) >= _release(_STRICT_GLIBC)
    # The trial also covers a compiler that brings its own glibc headers.
    if is_strict or _GLIBC_CLASH.search(_chosen_toolkits_error()):
        versions.append(_CUDA_FOR_STRICT_GLIBC)
    return max(versions, key=_release)


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _chosen_toolkits_error() -> str:
    """Returns the trial's error, unless the toolkit must be replaced whatever the trial says."""
    home, version = cuda_home(), _release(nvcc_version() or "")
    return (_trial_error(home) or "") if home and version[:1] == [_torch_cuda_major()] else ""


def _trial_error(home: Path) -> str | None:
    """Returns the error with which this toolkit fails to compile an empty file, if it does."""
    # Torch's builder makes CC the host compiler, so the trial does too.
    host = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
    return _compile_nothing(str(home / "bin" / "nvcc"), *host)


@functools.cache
def _compile_nothing(*nvcc: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        command = [*nvcc, "--cubin", "-x", "cu", os.devnull, "-o", f"{folder}/empty.cubin"]
        done = _run(*command)
    if done.returncode == 0:
        return None
    output = done.stdout.strip()
    return first_error(output) or output.rpartition("\n")[2] or f"exit status {done.returncode}"


def _path_with_ninja() -> str:
    """Extends PATH to pip's ninja, which is not on it in an environment that was not activated."""
    folders = [os.environ.get("PATH", os.defpath), sysconfig.get_path("scripts")]
    with contextlib.suppress(ImportError, AttributeError):
        import ninja

        folders.append(ninja.BIN_DIR)
    return os.pathsep.join(filter(None, folders))


def _torch_has_pybind11() -> bool:
    import torch

    return (Path(torch.__file__).parent / "include" / "pybind11").is_dir()


def _ask_nvcc(*options: str) -> str:
    home = cuda_home()
    return _run(str(home / "bin" / "nvcc"), *options).stdout if home else ""


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    """Returns all that the command prints as `stdout`. One that cannot be started has failed."""
    try:
        return subprocess.run(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        return subprocess.CompletedProcess(command, 1, str(error))
