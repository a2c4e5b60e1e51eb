"""The whole-model benchmark at toy sizes. No test here depends on a measured time."""

import pytest
import torch

pytest.importorskip("benchmarks.models", reason="these tests were copied away from benchmarks/")

import fusednorm
from benchmarks import calls
from benchmarks.models import __main__ as command
from benchmarks.models import table, trial
from benchmarks.models.built import Size
from benchmarks.models.zoo import MODELS, OTHERS
from benchmarks.worker import Failure, Worker
from tests.support.launches import kernels, kernels_must_run


def prepared(name, *variants):
    subject = trial.Trial(name, Size.TINY)
    return subject, [subject.prepare(variant) for variant in ("stock", *variants)]


@pytest.mark.parametrize("name", MODELS)
def test_each_model_agrees_with_stock_on_the_kernels(device, name, monkeypatch):
    pytest.importorskip(MODELS[name].needs)
    monkeypatch.setattr(trial, "WARM_UP_STEPS", 1)
    _, (stock, fused) = prepared(name, "fuse")
    assert fused["error"] < trial.ALLOWED_ERROR and fused["launches"] > stock["launches"] == 0


def test_every_prepared_variant_is_timed(device, monkeypatch):
    monkeypatch.setattr(trial, "ROUNDS", 1)
    subject, _ = prepared("pair", "patch")
    assert {name: [*times] for name, times in subject.time().items()} == {
        name: ["ms", "host_ms"] for name in ("stock", "patch")
    }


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


@pytest.mark.parametrize("name", OTHERS)
def test_each_further_model_has_calls_to_replay(name):
    pytest.importorskip(OTHERS[name].needs)
    with torch.device("meta"):
        model, step = calls.build(name, Size.TINY)
    assert fusednorm.patch(model).patched
    assert callable(step)


def with_a_wrong_norm(built):
    built.model.transition[0].register_forward_hook(lambda module, inputs, out: 3 * out)


def with_wrong_gradients_of_the_norms_alone(built):
    for module in built.model.modules():
        if isinstance(module, torch.nn.LayerNorm):
            module.weight.register_hook(lambda grad: 1.2 * grad)


@pytest.mark.parametrize("spoil", [with_a_wrong_norm, with_wrong_gradients_of_the_norms_alone])
def test_a_wrong_model_is_not_timed(monkeypatch, spoil):
    monkeypatch.setitem(trial.VARIANTS, "spoilt", spoil)
    subject, _ = prepared("pair")
    with pytest.raises(ArithmeticError, match="wrong result"):
        subject.prepare("spoilt")
    assert [*subject.variants] == ["stock"]


def test_a_worker_reports_an_error_and_then_its_own_death():
    worker = Worker(trial.Trial, "no such model", Size.TINY)
    worker.ask("prepare", "stock")
    with pytest.raises(Failure, match="KeyError: 'no such model'"):
        worker.answer(600)
    worker.stop()
    worker.ask("time")
    with pytest.raises(Failure, match="the process died"):
        worker.answer(600)


class Scripted:
    """A worker that gives these answers in turn, and raises those that are failures."""

    def __init__(self, *answers):
        self.answers = list(answers)

    def ask(self, *request):
        pass

    def answer(self, patience):
        if isinstance(answer := self.answers.pop(0), Failure):
            raise answer
        return answer


def test_one_failure_loses_only_its_entry():
    entry = {"peak_bytes": 2**30, "first_call_s": 3}
    times = {"stock": {"ms": 10, "host_ms": 4}, "fuse": {"ms": 8, "host_ms": 5}}
    worker = Scripted(dict(entry), Failure("no plan"), dict(entry), None, times)
    results = command.plan(["pair"])
    row = results["models"]["pair"]
    command.collect(row, worker, ["stock", "patch", "fuse", "recompute"], deadline=0)
    command.race(row, worker)
    text = table.render(results)
    assert "| 10.0, 1024 | fails | 8.0, 1024 |" in text and "| 4.0, 3 | – | 5.0, 3 |" in text
    assert table.failures(results["models"], trial.OURS) == ["- patch on `pair`: no plan"]
