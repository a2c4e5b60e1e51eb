"""The whole-model benchmark at toy sizes. No test here depends on a measured time."""

import contextlib
import gc

import pytest
import torch

pytest.importorskip("benchmarks.models", reason="these tests were copied away from benchmarks/")

import fusednorm
from benchmarks import calls
from benchmarks.models import __main__ as command
from benchmarks.models import libraries, table, trial
from benchmarks.models.built import Size
from benchmarks.models.zoo import MODELS
from benchmarks.worker import Failure, Worker
from tests.support.devices import large_memory
from tests.support.launches import kernels, kernels_must_run


@pytest.mark.parametrize("name", MODELS)
def test_each_model_agrees_with_stock_on_the_kernels(device, name):
    pytest.importorskip(MODELS[name].needs)
    room = large_memory(12) if name == "wan" else contextlib.nullcontext()  # Full size on a GPU.
    with room, kernels_must_run():
        assert trial.Trial(name, "ours", tiny=True).check("eager") < trial.ALLOWED_ERROR


def test_fuse_is_checked_and_profiled(device):
    fused = trial.Trial("evoformer", "fuse", tiny=True)
    assert fused.check("eager") < trial.ALLOWED_ERROR
    fused.start()
    gc.unfreeze()
    assert fused.profile("eager")["launches"] > 0


def test_a_models_calls_are_recorded_once_each_and_replayed_as_they_were(device):
    model = torch.nn.Sequential(*[torch.nn.LayerNorm(16, device=device) for _ in range(3)])
    x = torch.randn(3, 5, 48, device=device)[..., 1:17].requires_grad_()
    recorded = calls.record(model, lambda: model(x).sum().backward())
    assert list(recorded.values()) == [1, 2, 1, 1, 1]
    first, _, last, *_ = recorded
    assert "float32[3, 5, 16] strides (240, 48, 1)" in str(first)
    assert "grad_out float32[3, 5, 16] strides (0, 0, 0)" in str(last)
    with kernels_must_run() as names:
        assert first.traffic(device) == (3 * 5 * 16 * 4 + 128, 3 * 5 * 18 * 4)
    assert kernels(names)[0].is_unaligned


@pytest.mark.parametrize("name", libraries.OTHERS)
def test_each_further_model_has_calls_to_replay(name):
    pytest.importorskip(libraries.OTHERS[name][1])
    with torch.device("meta"):
        model, step = calls.build(name, Size.TINY)
    assert fusednorm.patch(model).patched
    assert callable(step)


def test_a_wrong_model_is_not_timed(monkeypatch):
    def spoil(model):
        model.transition[0].forward = lambda x: (
            3 * torch.nn.LayerNorm.forward(model.transition[0], x)
        )

    monkeypatch.setattr(trial, "swap_in_liger", spoil)
    with pytest.raises(ArithmeticError, match="wrong result"):
        trial.Trial("evoformer", "liger", tiny=True).check("eager")


def test_a_wrong_gradient_of_a_norm_alone_is_noticed(monkeypatch):
    def spoil(model):
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.register_hook(lambda grad: 1.2 * grad)

    monkeypatch.setattr(trial, "swap_in_liger", spoil)
    with pytest.raises(ArithmeticError, match="wrong result"):
        trial.Trial("evoformer", "liger", tiny=True).check("eager")


def test_a_worker_reports_an_error_and_then_its_own_death():
    worker = Worker(trial.Trial, "no such model", "stock", True)
    worker.ask("start")
    with pytest.raises(Failure, match="KeyError: 'no such model'"):
        worker.answer(600)
    worker.stop()
    worker.ask("start")
    with pytest.raises(Failure, match="the process died"):
        worker.answer(600)


class Scripted:
    """A worker whose steps take the given milliseconds in each mode, and fail in any other."""

    def __init__(self, **milliseconds):
        self.milliseconds, self.asked = milliseconds, []

    def ask(self, method, mode="eager", seconds=None):
        self.asked.append((method, mode))

    def answer(self, patience):
        method, mode = self.asked.pop(0)
        if mode not in self.milliseconds:
            raise Failure("no plan")
        return (
            [self.milliseconds[mode]]
            if method == "time"
            else {"peak_bytes": 2**30, "launches": 7, "first_call_s": 3}
        )


def test_one_failure_loses_only_its_entry_and_a_loss_is_named():
    workers = {
        "stock": Scripted(eager=10, compiled=5),
        "liger": Scripted(eager=9),
        "ours": Scripted(eager=8, compiled=6),
        "fuse": Scripted(eager=4, compiled=4),
    }
    results = command.plan([])
    row = results["models"]["wan"] = {name: {mode: {} for mode in trial.MODES} for name in workers}
    command.race(row, workers, seconds=0)
    text = table.render(results)
    assert "| 10.00 ms, 1.00 GiB, 3 s |" in text
    text = text.replace(", 1.00 GiB, 3 s", "")
    assert "| 10.00 ms | 9.00 ms | 8.00 ms | 4.00 ms | 0.800 | 0.400 | 7 |" in text
    assert "| 5.00 ms | fails | 6.00 ms | 4.00 ms | 1.200 | 0.800 | 7 |" in text
    assert "slower than stock compiled: wan." in text
    assert "- Liger on `wan`, compiled: no plan" in text
