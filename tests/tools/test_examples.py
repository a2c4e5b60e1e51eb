"""Each example trains, on the back end it names, and agrees with PyTorch."""

import importlib
import re
import sys

import pytest
import torch

from tests.support.devices import large_memory
from tests.support.launches import kernels_must_run

pytest.importorskip("examples.training", reason="these tests were copied away from examples/")


def run_example(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--steps", "6"])
    importlib.import_module(f"examples.{name}").main()
    return capsys.readouterr().out


@pytest.mark.parametrize("name", ["train_transformer", "wan_block"])
def test_both_runs_learn_alike_on_the_kernels(device, name, monkeypatch, capsys):
    with large_memory(12), kernels_must_run():
        output = run_example(name, monkeypatch, capsys)
    assert "Back end:  CUDA kernels" in output
    pairs = re.findall(r"loss (\S+) -> (\S+)", output)
    stock, *_, ours = ([float(n) for n in pair] for pair in pairs)
    assert ours[1] < ours[0]
    assert ours == pytest.approx(stock, rel=2e-2 if device == "cuda" else 1e-3)
    if name == "train_transformer":
        assert "fused blocks.0.mlp_norm: add_layer_norm" in output
    else:
        differences = re.findall(r"(?:output|gradients?) +(\S+)", output)
        assert len(differences) == 3
        assert max(map(float, differences)) < (2e-2 if device == "cuda" else 1e-5)


def test_the_fused_decoder_is_no_further_from_float32(device, monkeypatch, capsys):
    with large_memory(12), kernels_must_run():
        output = run_example("decode_images", monkeypatch, capsys)
    stock, fused = map(float, re.findall(r"(\S+) from float32", output))
    assert fused <= 1.1 * stock + 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_the_demo_says_that_it_fell_back(monkeypatch, capsys):
    output = run_example("train_transformer", monkeypatch, capsys)
    assert "no GPU was found" in output
    assert "Back end:  the plain PyTorch fallback" in output
