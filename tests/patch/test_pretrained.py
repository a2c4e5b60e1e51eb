"""Published models give the same answers when patched, on the CPU path."""

import functools
import os
import urllib.request

import pytest
import torch

import fusednorm
from fusednorm._op import reference

transformers = pytest.importorskip("transformers", reason="transformers is not installed")
hub = pytest.importorskip("huggingface_hub", reason="huggingface_hub is not installed")

TEXT = "The capital of France is Paris, and the capital of Germany is"
# name: (the Auto class, how many norms it has)
MODELS = {
    "openai-community/gpt2": ("AutoModelForCausalLM", 25),
    "google-bert/bert-base-uncased": ("AutoModelForMaskedLM", 26),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", 32),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", 25),
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("AutoModelForCausalLM", 61),
}


@functools.cache
def why_offline():
    """The hub's own client retries for half a minute, so ask once, briefly."""
    if hub.constants.HF_HUB_OFFLINE:
        return "HF_HUB_OFFLINE is set"
    try:
        urllib.request.urlopen(hub.hf_hub_url(next(iter(MODELS)), "config.json"), timeout=5).close()
    except OSError as error:
        return f"the model hub cannot be reached ({error})"
    return None


def folder_of(name):
    cached = hub.try_to_load_from_cache(name, "model.safetensors")
    if why_offline():
        if not isinstance(cached, str):
            pytest.skip(f"{name} is not cached, and {why_offline()}")
        return os.path.dirname(cached)
    files = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    try:
        return hub.snapshot_download(name, allow_patterns=files)
    except OSError as error:
        pytest.skip(f"{name} could not be downloaded ({error})")


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_pretrained_model_gives_the_same_logits(name, monkeypatch):
    auto_class, norm_count = MODELS[name]
    folder = folder_of(name)
    model = getattr(transformers, auto_class).from_pretrained(folder, dtype=torch.float32)
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(1, 3, 224, 224)}
    else:
        inputs = dict(transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt"))
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    expected = model(**inputs).logits

    report = fusednorm.patch(model)
    assert len(report.patched) == norm_count and not report.skipped, report
    calls, forward = [], reference.forward
    monkeypatch.setattr(reference, "forward", lambda *call: calls.append(1) or forward(*call))
    logits = model(**inputs).logits
    assert len(calls) == norm_count
    assert (logits - expected).norm() <= 1e-5 * expected.norm()
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))

    fusednorm.unpatch(model)
    assert torch.equal(model(**inputs).logits, expected)
