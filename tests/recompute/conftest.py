import pytest
import torch


@pytest.fixture
def formula():
    """A device whose calls run as plain PyTorch, as the CPU's do unless the emulator is loaded."""
    return "cpu"


@pytest.fixture(params=["device", "formula"])
def anywhere(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def _repeatable_layers(monkeypatch):
    """Bits can be compared only if the layers around ours are repeatable too."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
