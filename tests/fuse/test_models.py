"""Unmodified models of transformers, diffusers and timm."""

import copy

import pytest
import torch

import fusednorm
from tests.fuse import models
from tests.fuse.models import language
from tests.support.calls import BF16
from tests.support.launches import kernels_must_run

GATE = {"gated_activation": 1}
MODELS = {
    "qwen3": (lambda: language("qwen3"), {"qk_norm_rope": 1, "add_rms_norm": 1} | GATE),
    "gemma3": (
        lambda: language("gemma3_text"),
        {"qk_norm_rope": 1, "add_rms_norm": 1, "rms_norm": 1} | GATE,
    ),
    "llama": (lambda: language("llama"), {"rope": 2, "add_rms_norm": 1} | GATE),
    "olmo2": (lambda: language("olmo2"), {"rms_norm_rope": 2, "rms_norm": 2} | GATE),
    "bert": (lambda: language("bert", is_decoder=True), {"add_layer_norm": 2}),
    "flux": (
        models.flux,
        {"adaln_modulate": 4, "rms_norm_rope": 2, "qk_norm_rope": 1, "add_adaln_modulate": 2},
    ),
    "wan": (
        models.wan,
        {"adaln_modulate": 2, "rms_norm_rope": 2, "add_layer_norm": 1, "add_adaln_modulate": 1},
    ),
    "unet": (models.unet, {"group_norm": 5}),
    "vit": (models.vit, {"add_layer_norm": 1}),
}


def results(model, inputs, dtype):
    for parameter in model.parameters():
        parameter.data, parameter.grad = parameter.data.to(dtype), None
    inputs = {name: t.to(dtype) if t.is_floating_point() else t for name, t in inputs.items()}
    models.backward(out := models.output_of(model, inputs))
    return out.float(), models.gradients(model)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_fused_and_no_further_from_fp32(device, name):
    build, expected = MODELS[name]
    model, inputs = models.on_device(build, device)
    for parameter in model.eval().parameters():
        parameter.data = parameter.data.to(BF16)
    exact = results(copy.deepcopy(model), inputs, torch.float32)
    eager = results(copy.deepcopy(model), inputs, BF16)
    report = fusednorm.fuse(model)
    for _ in range(3):
        with kernels_must_run():
            ours = results(model, inputs, BF16)
        assert (report.fused, report.missed) == (expected, {})
        for got, theirs, wanted in zip(ours, eager, exact, strict=True):
            assert (got - wanted).norm() <= 1.25 * (theirs - wanted).norm() < 0.2 * wanted.norm()
