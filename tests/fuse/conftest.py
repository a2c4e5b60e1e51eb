import pytest
import torch


@pytest.fixture
def programs(monkeypatch):
    """Has an item for each program that the rewriter makes. That is a first call's slow part."""
    from fusednorm._fuse import graph

    made, make = [], graph.make_program
    monkeypatch.setattr(graph, "make_program", lambda *args: made.append(args) or make(*args))
    return made


@pytest.fixture(autouse=True)
def _convolutions_in_fp32(monkeypatch):
    """TF32 would turn the last bit of a norm's result into a visible difference."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
