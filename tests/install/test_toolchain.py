"""Finding the compilers, and naming what is missing."""

import os
import re

import pytest
import torch

from fusednorm._build import toolchain
from tests.install.project import require_toolchain

GLIBC_CLASH = (
    "mathcalls.h(206): error: exception specification is incompatible with that of previous "
    'function "rsqrt"'
)


@pytest.fixture(autouse=True)
def tools(monkeypatch):
    require_toolchain()
    # The cure for a missing nvcc depends on glibc, so the machine's own must not decide it.
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.36"))


def test_the_toolkit_is_found_behind_a_wrapper_script(monkeypatch, tmp_path):
    real = toolchain.cuda_home()
    wrapper = tmp_path / "bin" / "nvcc"
    wrapper.parent.mkdir()
    wrapper.write_text(f'#!/bin/sh\nexec "{real}/bin/nvcc" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert toolchain.cuda_home() == real
    with toolchain.torch_builder() as builder:
        assert str(real) == builder.CUDA_HOME


def test_an_nvcc_that_does_not_run_is_passed_over(monkeypatch, tmp_path):
    real = toolchain.cuda_home()
    broken = tmp_path / "bin" / "nvcc"
    broken.parent.mkdir()
    broken.write_text("#!/bin/sh\nexit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_PATH", str(real))
    assert toolchain.cuda_home() == real


def test_a_build_leaves_the_environment_as_it_was(monkeypatch):
    monkeypatch.delenv("CUDA_HOME", raising=False)
    before = dict(os.environ)
    with toolchain.torch_builder():
        assert "CUDA_HOME" in os.environ
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("target", "value", "message"),
    [
        ("torch.version.cuda", None, "install a CUDA build of torch"),
        ("torch.version.cuda", "99.1", "or install the CUDA 99.1 toolkit"),
        ("fusednorm._build.toolchain.cuda_home", lambda: None, "no working nvcc"),
        ("fusednorm._build.toolchain._path_with_ninja", lambda: os.devnull, "pip install ninja"),
    ],
)
def test_a_missing_tool_is_named_with_its_cure(monkeypatch, target, value, message):
    monkeypatch.setattr(target, value)
    assert message in toolchain.obstacle()


def test_a_missing_cxx_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "'no-such-compiler' was not found" in toolchain.obstacle()


def fake_toolkit(folder, version, error=None):
    """Makes a toolkit whose nvcc answers questions, and fails to compile if `error` is given."""
    nvcc = folder / "bin" / "nvcc"
    nvcc.parent.mkdir(parents=True)
    failure = f"case $* in *--cubin*) echo '{error}' >&2; exit 1; esac\n" if error else ""
    nvcc.write_text(
        f"#!/bin/sh\n{failure}echo '#$ _HERE_={nvcc.parent}'\n"
        f"echo '#$ INCLUDES=\"-I{folder}/targets/x86_64-linux/include\"'\n"
        f"echo '-D__CUDACC_VER_MAJOR__={version.split('.')[0]} , release {version}, '\n"
        "echo compute_52 compute_61 compute_70"
        " compute_75 compute_80 compute_86 compute_89 compute_90\n"
    )
    nvcc.chmod(0o755)
    return folder


def test_cuda_home_is_honoured_with_its_own_headers(monkeypatch, tmp_path):
    home = fake_toolkit(tmp_path, torch.version.cuda)
    (home / "linked" / "bin").mkdir(parents=True)
    (home / "linked" / "bin" / "nvcc").symlink_to(home / "bin" / "nvcc")
    for given in (home, home / "linked"):
        monkeypatch.setenv("CUDA_HOME", str(given))
        assert toolchain.cuda_home() == home
        assert f"{home}/targets/x86_64-linux/include" in toolchain.include_dirs()


def test_a_toolkit_of_another_major_version_is_passed_over(monkeypatch, tmp_path):
    real = toolchain.cuda_home()
    monkeypatch.setenv("CUDA_PATH", str(real))
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path, "11.8")))
    assert toolchain.cuda_home() == real


@pytest.mark.parametrize(("cuda", "wheels"), [("13.1", 1), ("12.8", 0)])
def test_wheels_stand_in_for_a_missing_nvcc_from_cuda_13_on(monkeypatch, cuda, wheels):
    assert toolchain.compiler_wheels() == []
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr(toolchain, "cuda_home", lambda: None)
    assert [name.endswith("==13.1.*") for name in toolchain.compiler_wheels()] == [True] * wheels
    assert toolchain.obstacle().count("pip install") == wheels


@pytest.mark.parametrize(
    ("listed", "codes"),
    [
        ("3.5 8.6", "sm_86"),
        ("5.2;6.1+PTX;7.0", "sm_70"),
        ("6.2", ""),
        ("8.0;9.0;", "sm_80 sm_90"),
        ("12.0f", "compute_90 sm_90"),
        ("9.0a,8.0+PTX 8.0", "compute_80 sm_80 sm_90"),
        ("Pascal;Volta;Ada", "compute_70 sm_70 compute_89 sm_89"),
        ("native", ""),
    ],
)
def test_a_list_builds_what_nvcc_can(monkeypatch, tmp_path, listed, codes):
    home = fake_toolkit(tmp_path, "12.4")
    monkeypatch.setattr(toolchain, "cuda_home", lambda: home)
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
    flags = toolchain.listed_flags()
    assert " ".join(flag.rpartition("=")[2] for flag in flags) == codes


def test_nvcc_12_0_is_refused_with_the_cure(monkeypatch, tmp_path):
    home = fake_toolkit(tmp_path, "12.0")
    monkeypatch.setattr(toolchain, "cuda_home", lambda: home)
    monkeypatch.setattr("torch.version.cuda", "12.8")
    assert "need 12.1 or newer; install the CUDA 12.8 toolkit" in toolchain.obstacle()


@pytest.mark.parametrize(
    ("glibc", "cuda", "fetched", "cure"),
    [
        ("2.41", "13.0", ["13.0.*"], 'run `pip install "cuda-toolkit'),
        ("2.42", "13.0", ["13.2.*"], "`export CUDA_HOME=~/cuda-13.2/nvidia/cu13`"),
        ("2.43", "13.10", ["13.10.*"], 'run `pip install "cuda-toolkit'),
        ("2.42", "12.8", [], "install a torch built with CUDA 13"),
        ("", "13.0", ["13.0.*"], "install the CUDA 13.0 toolkit"),
    ],
)
def test_the_nvcc_to_get_is_one_that_suits_glibc(monkeypatch, glibc, cuda, fetched, cure):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", glibc))
    monkeypatch.setattr("torch.version.cuda", cuda)
    monkeypatch.setattr(toolchain, "cuda_home", lambda: None)
    assert [name.partition("==")[2] for name in toolchain.compiler_wheels()] == fetched
    assert cure in toolchain.obstacle()


@pytest.mark.parametrize(
    ("cuda", "error", "message"),
    [
        ("13.0", GLIBC_CLASH, r"glibc is too new; run `pip install --target .*==13\.2\."),
        ("12.8", GLIBC_CLASH, "glibc is too new; .*install a torch built with CUDA 13"),
        ("12.8", "sh: cicc: not found", r"\(sh: cicc: not found\); .*install the CUDA 12.8"),
    ],
)
def test_a_toolkit_that_cannot_compile_is_explained(monkeypatch, tmp_path, cuda, error, message):
    home = fake_toolkit(tmp_path, cuda, error)
    monkeypatch.setattr(toolchain, "cuda_home", lambda: home)
    monkeypatch.setattr("torch.version.cuda", cuda)
    assert re.search(f"cannot compile an empty file.*{message}", toolchain.obstacle())


def test_a_toolkit_that_cannot_compile_is_passed_over(monkeypatch, tmp_path):
    real = toolchain.cuda_home()
    monkeypatch.setenv("CUDA_PATH", str(real))
    monkeypatch.setenv("CUDA_HOME", str(fake_toolkit(tmp_path, torch.version.cuda, GLIBC_CLASH)))
    assert toolchain.cuda_home() == real


def test_a_toolkit_of_another_major_version_does_not_decide_the_cure(monkeypatch, tmp_path):
    home = fake_toolkit(tmp_path, "12.4", "error: unsupported GNU version")
    monkeypatch.setattr(toolchain, "cuda_home", lambda: home)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert "but torch was built with CUDA 13.0; run `pip install" in toolchain.obstacle()


def test_the_real_nvcc_is_tried_with_the_host_compiler_in_cc(monkeypatch, tmp_path):
    too_new = tmp_path / "gcc"
    too_new.write_text('#!/bin/sh\nexec gcc -U__GNUC__ -D__GNUC__=99 "$@"\n')
    too_new.chmod(0o755)
    monkeypatch.setenv("CC", str(too_new))
    assert re.search("empty file .*unsupported GNU version.*; set CC and CXX", toolchain.obstacle())
