"""What each released format stored opens, and gives the results that it gave then."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from tests.stored import write
from tests.support.launches import kernels_must_run, recorded_launches

every_format = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format*")), ids=lambda folder: folder.name
)


@every_format
def test_pickled_modules_run_on_the_kernels(device, folder):
    stored = torch.load(folder / "tensors.pt", device)
    modules = torch.load(folder / "modules.pt", device, weights_only=False)
    assert modules.keys() == stored["states"].keys()
    for name, (module, count) in modules.items():
        with recorded_launches() as launches:
            assert_close(module(*stored["inputs"][:count]), stored["results"][name])
        assert bool(launches) == (name != "sana torch")
        assert repr(module) == repr(write.modules()[name][0])
        for part in module.modules():
            getattr(part, "reset_parameters", lambda: None)()


@every_format
def test_state_dicts_load(device, folder):
    stored = torch.load(folder / "tensors.pt", device)
    for name, state in stored["states"].items():
        module, count = write.modules()[name]
        module.to(device).load_state_dict(state)
        assert_close(module(*stored["inputs"][:count]), stored["results"][name])


@every_format
@pytest.mark.skipif(
    torch.__version__ < "2.9", reason="this torch cannot read a later one's archive"
)
def test_an_exported_program_runs_and_trains(device, folder):
    from torch.export.passes import move_to_device_pass

    stored = torch.load(folder / "tensors.pt", device)
    program = move_to_device_pass(torch.export.load(folder / "program.pt2"), device)
    for name in ("norm", "norm_backward", "norm_fp8"):
        assert f"fusednorm.{name}.default" in program.graph_module.code
    module = program.module()
    with kernels_must_run():
        outputs = module(*stored["inputs"])
    assert_close(outputs, stored["results"]["program"])
    with kernels_must_run():
        (gradient,) = torch.autograd.grad(outputs[0], module.weight, stored["inputs"][1])
    assert_close(gradient, outputs[6])
