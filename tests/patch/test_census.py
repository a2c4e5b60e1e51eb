"""The norm classes of real libraries are recognised, and none wrongly."""

import copy
import importlib.util
import sys
from pathlib import Path

import pytest
import torch

from tests.patch import norms

SCRIPT = Path(__file__).parents[2] / "scripts" / "census.py"


@pytest.fixture
def census(monkeypatch):
    if not SCRIPT.exists():
        pytest.skip("scripts/census.py is not beside these tests")
    spec = importlib.util.spec_from_file_location("census", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "census", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize(
    ("library", "share"), [("transformers", 0.88), ("diffusers", 0.9), ("timm", 0.5)]
)
@pytest.mark.filterwarnings("ignore")
def test_a_librarys_norms_are_recognised_and_none_wrongly(census, device, library, share):
    pytest.importorskip(library, reason=f"{library} is not installed")
    result = census.take_census(library, device, quick=True)
    assert result.wrong == {}
    assert len(result.patched) >= share * result.total > 0, result.skipped


@pytest.mark.parametrize(
    "forward",
    [
        lambda s, x: s.weight * norms.rms(x.float(), 1.1e-6).to(x.dtype),
        lambda s, x: (s.weight * s.normed(x)).to(torch.result_type(x, s.weight)),
        lambda s, x: norms.Llama.forward(s, x).contiguous(),
        lambda s, x: norms.Llama.forward(s, x.detach()) + 0 * x,
    ],
    ids=["eps", "rounding", "layout", "gradient"],
)
def test_the_census_notices_a_wrong_patch(census, forward):
    original = norms.Llama()
    assert census.verify(copy.deepcopy(original), original, "cpu")[1] is None
    assert census.verify(norms.look_alike(forward), original, "cpu")[1] is not None
