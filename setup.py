"""Compiles fusednorm._C against the user's own torch, and ships csrc/ for a build at first use."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
EXTENSION = "fusednorm._C"
# With no GPU to ask. No PTX, so another GPU gets a native build at first use and not a slow one.
DEFAULT_ARCHITECTURE = 90


def load_toolchain() -> ModuleType:
    """By path, because importing the package needs torch."""
    spec = importlib.util.spec_from_file_location(
        "toolchain", ROOT / "fusednorm/_build/toolchain.py"
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


toolchain = load_toolchain()


def borrow_site_packages() -> None:
    """pip hides the user's packages from a build through two variables; ask without them."""
    hiding = ("PYTHONPATH", "PYTHONNOUSERSITE")
    answer = subprocess.run(
        [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path))"],
        env={name: value for name, value in os.environ.items() if name not in hiding},
        stdout=subprocess.PIPE,
        check=True,
    )
    entries = json.loads(answer.stdout.splitlines()[-1])
    sys.path += [entry for entry in entries if entry and entry not in sys.path]


def reason_not_to_compile() -> str | None:
    if toolchain.flag("FUSEDNORM_SKIP_BUILD"):
        return "FUSEDNORM_SKIP_BUILD=1 was set"
    if importlib.util.find_spec("torch") is None:
        borrow_site_packages()
    try:
        importlib.import_module("torch")
    except (ImportError, OSError) as error:
        return (
            f"the build could not import torch ({error}), as happens if torch is not installed "
            "yet, or under uv or pip's venv-isolation; to compile, install torch and run `pip "
            "install --no-build-isolation --no-cache-dir --force-reinstall --no-deps .` in a clone"
        )
    return toolchain.obstacle()


class ShipSources(build_py):
    def run(self) -> None:
        package = Path(ROOT if self.editable_mode else self.build_lib, "fusednorm")
        if not self.editable_mode:
            self.copy_into(package)
        # Installers hide our messages, so the first use repeats this one.
        if reason:
            toolchain.skipped_path(package).write_text(reason, encoding="utf-8")
        else:
            toolchain.skipped_path(package).unlink(missing_ok=True)

    def copy_into(self, package: Path) -> None:
        # Files left by an earlier build in this checkout would be installed too.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for source in toolchain.source_files():
            copy = package / "csrc" / source.relative_to(toolchain.CSRC)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, copy)


def gencode_flags() -> list[str]:
    """For as much of TORCH_CUDA_ARCH_LIST as can be built, else for the visible GPUs."""
    flags = toolchain.listed_flags() or toolchain.gencode_flags(toolchain.visible_gpus())
    if not flags:
        say("no GPU is visible that we can build for, and TORCH_CUDA_ARCH_LIST names none")
        flags = toolchain.gencode_flags([DEFAULT_ARCHITECTURE])
    codes = ", ".join(flag.rpartition("=")[2] for flag in flags)
    say(f"compiling for {codes}. Other GPUs will compile at first use")
    return flags


def say(message: str) -> None:
    print(f"fusednorm: {message}.", file=sys.stderr)


def setup_with_extension(builder: ModuleType) -> None:
    import torch

    class BuildAndStamp(builder.BuildExtension):
        def run(self) -> None:
            # setuptools would skip a build after a change of headers, architecture or torch.
            # ninja sees the first two, and each torch gets its own objects.
            self.force = True
            self.build_temp += f"-torch-{torch.__version__}"
            stamp = json.dumps(toolchain.stamp())
            super().run()
            toolchain.stamp_path(Path(self.get_ext_fullpath(EXTENSION))).write_text(stamp)

    nvcc_flags = [*toolchain.NVCC_FLAGS, *gencode_flags()]
    extension = builder.CUDAExtension(
        EXTENSION,
        sources=[str(path.relative_to(ROOT)) for path in toolchain.sources()],
        include_dirs=toolchain.include_dirs(),
        extra_compile_args={"cxx": list(toolchain.CXX_FLAGS), "nvcc": nvcc_flags},
    )
    setup(ext_modules=[extension], cmdclass={"build_py": ShipSources, "build_ext": BuildAndStamp})


if reason := reason_not_to_compile():
    # An installer first runs egg_info to learn the build's requirements. It then runs this file
    # again, with the compiler in place.
    fetches = "egg_info" in sys.argv and sys.modules.get("torch") and sys.platform == "linux"
    wheels = toolchain.compiler_wheels() if fetches else []
    say(
        f"asking the installer for {wheels[0]}"
        if wheels
        else f"not compiling the CUDA kernels now: {reason}. The first CUDA call will try to "
        "compile them; if it cannot, it warns and uses plain PyTorch"
    )
    setup(cmdclass={"build_py": ShipSources}, setup_requires=wheels)
else:
    with toolchain.torch_builder() as torch_builder:
        setup_with_extension(torch_builder)
