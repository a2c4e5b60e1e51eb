"""A copy of the project with the real build and loader code around a tiny stand-in csrc/."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fusednorm._build import toolchain

ROOT = Path(__file__).resolve().parents[2]
PACKAGE = Path(toolchain.__file__).parents[1]

needs_checkout = pytest.mark.skipif(
    not (ROOT / "setup.py").exists(), reason="these tests were copied away from setup.py"
)

# torch reports the GPUs in PRETEND_GPUS, whatever this machine has. The garbage collector is kept
# away from torch's modules, where it takes 40% of the time to import them and exit.
PRELUDE = """
import gc
gc.disable()
import os, sys, torch
gc.freeze()
gc.enable()
from fusednorm._build import extension as build, toolchain
gpus = [int(gpu) for gpu in os.environ["PRETEND_GPUS"].split(",")]
torch.cuda.is_available = lambda: True
torch.cuda.current_device = lambda: 0
torch.cuda.device_count = lambda: len(gpus)
torch.cuda.get_device_capability = lambda index: divmod(gpus[index], 10)
cuda = torch.device("cuda")
"""
FIRST_USE = "build.get(cuda); print(build.origin())"
COMPILING = "fusednorm: compiling the CUDA kernels"


def require_toolchain():
    if obstacle := toolchain.obstacle():
        pytest.skip(f"cannot compile here: {obstacle}")


def make_project(folder):
    package = folder / "fusednorm"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text('__version__ = "1.0"\n')
    shutil.copytree(PACKAGE / "_build", package / "_build")
    shutil.copytree(Path(__file__).parent / "stand_in", folder / "csrc")
    (folder / "README.md").touch()
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in"):
        if (ROOT / name).exists():
            shutil.copy(ROOT / name, folder)
    return folder


def environment(**variables):
    """This process's variables without our settings, and with no real GPU in sight."""
    ours = ("FUSEDNORM_", "TORCH_CUDA_ARCH_LIST", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    given = {name: str(value) for name, value in variables.items()}
    # pip would otherwise compile all of setuptools to bytecode for each isolated build.
    return {**kept, "CUDA_VISIBLE_DEVICES": "", "PRETEND_GPUS": "90", "PIP_COMPILE": "0", **given}


def start(*arguments, cwd, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def python(*arguments, cwd, **variables):
    """Runs Python, which must succeed, and returns all it printed."""
    process = start(*arguments, cwd=cwd, **variables)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    return output


def use(folder, *snippets, **variables):
    """Runs the snippets as a user's program started in `folder`, with its JIT cache there."""
    code = "\n".join(map(textwrap.dedent, (PRELUDE, *snippets)))
    return python("-c", code, cwd=folder, TORCH_EXTENSIONS_DIR=folder / "cache", **variables)


def pip_install(source, site, *options, **variables):
    command = ["-m", "pip", "install", "-v", "--no-deps", "--no-cache-dir", "--target", site]
    return python(*command, *options, source, cwd=site.parent, **variables)
