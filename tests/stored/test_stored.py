"""What each released format stored opens, and gives the results that it gave then."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import fusednorm
from tests.stored import write
from tests.support.launches import kernels, kernels_must_run, recorded_launches

every_format = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format*")), ids=lambda folder: folder.name
)
reads_archives = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="this torch cannot read a later one's archive"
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
@reads_archives
def test_an_exported_program_runs_and_trains(device, folder):
    from torch.export.passes import move_to_device_pass

    stored = torch.load(folder / "tensors.pt", device)
    program = move_to_device_pass(torch.export.load(folder / "program.pt2"), device)
    for name in ["norm", "norm_backward"] + ["norm_fp8"] * (folder.name == "format1"):
        assert f"fusednorm.{name}.default" in program.graph_module.code
    module = program.module()
    with kernels_must_run():
        outputs = module(*stored["inputs"])
    assert_close(outputs, stored["results"]["program"])
    with kernels_must_run():
        (gradient,) = torch.autograd.grad(outputs[0], module.weight, stored["inputs"][1])
    assert_close(gradient, outputs[6])


def test_a_pickled_fused_model_is_fused(device):
    folder = Path(__file__).with_name("format2")
    model = torch.load(folder / "modules.pt", device, weights_only=False)["fused"][0]
    x = torch.randn(3, write.WIDTH, device=device)
    model(x)
    with kernels_must_run() as names:
        model(x)
    assert [kernel.adds for kernel in kernels(names)] == [True, True]


@reads_archives
def test_an_exported_program_with_the_newer_stages_runs(device):
    from torch.export.passes import move_to_device_pass

    folder = Path(__file__).with_name("format2")
    stored = torch.load(folder / "tensors.pt", device)
    module = move_to_device_pass(torch.export.load(folder / "stages.pt2"), device).module()
    with kernels_must_run():
        assert_close(module(*stored["inputs"]), stored["results"]["stages"])


@reads_archives
@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parent.glob("format*/*.pt2")),
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_an_exported_program_decomposes_into_torchs_operators(path):
    stored = torch.load(path.with_name("tensors.pt"))
    program = torch.export.load(path).run_decompositions(fusednorm.decompositions())
    assert "fusednorm" not in program.graph_module.code
    assert_close(program.module()(*stored["inputs"]), stored["results"][path.stem])
