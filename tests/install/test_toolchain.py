"""Finding the compilers, and naming what is missing."""

import os

import pytest

from fusednorm._build import toolchain
from tests.install.project import require_toolchain


@pytest.fixture(autouse=True)
def tools():
    require_toolchain()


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
        ("torch.version.cuda", "99.1", "torch was built with CUDA 99.1; install the CUDA 99"),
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
