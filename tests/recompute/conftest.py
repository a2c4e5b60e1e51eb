"""Runs the tests on the kernels and on the formula, under the extension's hooks and Python's."""

import types

import pytest
import torch

from fusednorm._build import extension as build
from fusednorm._recompute import hooks


def _set_up(request, monkeypatch):
    """Arranges the route and the hooks that the fixture's parameter names, and returns a device."""
    route, language = request.param.split("-")
    needs_extension = route == "kernels" or language == "native"
    extension = request.getfixturevalue("extension") if needs_extension else None
    loaded = extension if language == "native" else None
    monkeypatch.setattr(hooks, "build", types.SimpleNamespace(loaded=loaded))
    if route == "kernels":
        return extension.device_type
    if extension and extension.device_type == "cpu":  # The emulator would take the CPU's calls.
        build.install(None)
    return "cpu"


@pytest.fixture(params=["kernels-native", "kernels-python"])
def kernels(request, monkeypatch):
    """Like `device`, which tests only the extension's hooks."""
    return _set_up(request, monkeypatch)


@pytest.fixture(params=["formula-native", "formula-python"])
def formula(request, monkeypatch):
    """A device whose calls run as plain PyTorch."""
    return _set_up(request, monkeypatch)


@pytest.fixture(params=["kernels-native", "formula-native", "formula-python"])
def anywhere(request, monkeypatch):
    return _set_up(request, monkeypatch)


@pytest.fixture(autouse=True)
def _repeatable_layers(monkeypatch):
    """Bits can be compared only if the layers around ours are repeatable too."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
