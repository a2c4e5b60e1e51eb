"""The real package, as a user first meets it."""

import os
import re
import subprocess
import sys

import pytest
import torch

import fusednorm.__main__ as diagnosis
from fusednorm._build import extension as build
from tests.install.project import PACKAGE
from tests.support.launches import compiled_kernels


def run(*arguments):
    """Python with this machine's real GPUs, and the package under test."""
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=PACKAGE.parent,
        env={**os.environ, "FUSEDNORM_STRICT": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_import_and_cpu_calls_neither_compile_nor_initialise_cuda():
    code = """
import sys, torch, fusednorm
fusednorm.LayerNorm(8)(torch.ones(2, 8))
print(torch.cuda.is_initialized(), "torch.utils.cpp_extension" in sys.modules)
print(fusednorm._build.extension.origin())
"""
    assert run("-c", code).splitlines() == ["False False", "not loaded"]


def test_the_diagnosis_names_the_versions_and_the_back_end():
    output = run("-m", "fusednorm")
    assert torch.__version__ in output
    if torch.cuda.is_available():
        assert re.search(r"kernels +(prebuilt|JIT) \(", output)
        assert "passed (kernels)" in output
        assert re.search(r"rms_norm +\d+ us, PyTorch \d+ us", output)
    else:
        assert "sees no CUDA GPU" in output
        assert "passed (plain PyTorch on the CPU)" in output


def test_the_self_check_passes_on_the_kernels(device):
    assert diagnosis._self_check(device) == []


def test_the_self_check_notices_a_wrong_norm(monkeypatch):
    wrong = (torch.nn.functional.layer_norm, torch.nn.functional.rms_norm)
    monkeypatch.setattr(diagnosis, "_NORMS", {"wrong": wrong})
    assert len(diagnosis._self_check("cpu")) == 6


def test_the_real_extension_links_and_imports_without_needing_a_gpu():
    module = build._prebuilt()
    if isinstance(module, str) and "does not load" not in module:
        pytest.skip(f"{module}; `make build` makes one")
    assert not isinstance(module, str), module
    assert module.device_type == "cuda"
    assert any(kernel.is_forward for kernel in compiled_kernels(module))
