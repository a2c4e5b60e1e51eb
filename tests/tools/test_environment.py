"""The Makefile's own set-up."""

import subprocess
import sys
import zipfile

import pytest
import torch

environment = pytest.importorskip("scripts.environment", reason="copied away from scripts/")


def test_a_python_that_has_everything_is_used_as_it_is():
    assert environment.prepare(["torch>=2.8", "pytest"]) == sys.executable


def test_the_requirements_are_those_of_pyproject():
    assert {"torch>=2.8", "ninja", "pytest"} <= set(environment.requirements(["test"]))
    assert not environment.installed("torch>=99.0", sys.path)


def test_what_is_missing_goes_into_a_venv_that_borrows_this_torch(monkeypatch, tmp_path):
    pytest.importorskip("ensurepip")
    with zipfile.ZipFile(tmp_path / "only_here-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("only_here.py", "")
        info = "only_here-1.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: only-here\nVersion: 1\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
    monkeypatch.setattr(environment, "ROOT", tmp_path)
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    wanted = ["torch>=2.8", "only-here"]

    python = environment.prepare(wanted)
    code = "import importlib.util, only_here; print(importlib.util.find_spec('torch').origin)"
    assert subprocess.check_output([python, "-c", code], text=True).strip() == torch.__file__
    assert not environment.installed("only-here", sys.path)

    monkeypatch.setattr(environment, "subprocess", None)  # The second time needs no pip.
    assert environment.prepare(wanted) == python
