"""Whole transformers models, built from small configs, train as accurately when patched."""

import copy

import pytest
import torch

import fusednorm
from tests.support.launches import kernels, recorded_launches

transformers = pytest.importorskip("transformers", reason="transformers is not installed")

DECODER = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
VIT = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "image_size": 32,
    "patch_size": 8,
}
CONVNEXT = {"hidden_sizes": [24, 48], "depths": [1, 1], "num_stages": 2}
# model type: (config, how many norms it has)
MODELS = {
    "llama": (DECODER, 5),
    "qwen3": (DECODER, 9),
    "gemma": (DECODER, 5),
    "gemma3_text": (DECODER, 13),
    "vit": (VIT, 5),
    "convnext": (CONVNEXT | {"layer_scale_init_value": 1.0}, 5),
}


def build(model_type):
    config = transformers.AutoConfig.for_model(model_type, **MODELS[model_type][0])
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.3 * torch.randn_like(parameter))
        # Every run starts from the same values, so only arithmetic differs.
        for parameter in model.parameters():
            parameter.copy_(parameter.bfloat16())
    return model


def step(model, inputs, autocast=False):
    """The outputs, and all the parameters' gradients, as two vectors."""
    if inputs.is_floating_point():
        inputs = inputs.to(model.dtype)
    with torch.autocast(inputs.device.type, torch.bfloat16, enabled=autocast):
        result = model(inputs)
    outputs = [result[key] for key in ("last_hidden_state", "pooler_output") if key in result]
    out = torch.cat([output.flatten() for output in outputs])
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    grads = torch.autograd.grad(out, list(model.parameters()), grad)
    return out, torch.cat([grad.flatten() for grad in grads])


@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_patched_model_is_as_near_to_fp32_as_the_unpatched_one(device, model_type, autocast):
    model = build(model_type).to(device)
    if "vocab_size" in MODELS[model_type][0]:
        inputs = torch.randint(DECODER["vocab_size"], (4, 24), device=device)
    else:
        inputs = torch.randn(4, 3, 32, 32, device=device).bfloat16()
    exact = step(model, inputs)
    if not autocast:
        for parameter in model.parameters():  # Rotary frequencies stay in fp32, as when loaded.
            parameter.data = parameter.data.bfloat16()
    unpatched = step(copy.deepcopy(model), inputs, autocast)

    report = fusednorm.patch(model)
    assert len(report.patched) == MODELS[model_type][1] and not report.skipped, report
    with recorded_launches() as launches:
        patched = step(model, inputs, autocast)
    assert sum(kernel.is_forward for kernel in kernels(launches)) == len(report.patched)
    assert sum(kernel.is_backward for kernel in kernels(launches)) == len(report.patched)

    for ours, theirs, wanted in zip(patched, unpatched, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours - wanted).norm() <= 1.25 * (theirs - wanted).norm()


def test_a_patched_model_saves_and_loads_as_an_ordinary_one(tmp_path):
    model = build("llama")
    fusednorm.patch(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
