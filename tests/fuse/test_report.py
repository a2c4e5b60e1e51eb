"""The report lists every norm, and says what really ran."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fusednorm
from tests.fuse import models
from tests.fuse.checks import WIDTH, Layer, stack


def test_it_counts_each_call_once(device):
    fused, _, report, x = stack(device)
    assert (report.fused, report.fused_calls, report.waiting) == ({}, 0, ["0.norm"])
    assert "not reached yet: 1 of the norms" in str(report)
    fused(x)
    assert (report.fused_calls, report.patched_calls, report.waiting) == (3, 0, [])
    checkpoint(fused, x, use_reentrant=False).sum().backward()
    assert (report.fused_calls, report.patched_calls) == (9, 0)
    with FlopCounterMode(display=False):
        fused(x)
    assert (report.fused_calls, report.patched_calls) == (9, 3)
    assert "3 as patched: a TorchDispatchMode was watching" in repr(report)
    torch.compile(fused, backend="eager", fullgraph=True)(x)
    assert (report.fused_calls, report.patched_calls) == (9, 3)
    torch.compiler.reset()


def test_it_follows_a_fusion_that_is_lost(device):
    fused, _, report, x = stack(device, 1)
    fused(x)
    fused[0].norm.register_forward_pre_hook(lambda _, inputs: inputs[0].tolist() and None)
    for _ in range(2):
        fused(x)
    assert (report.fused, report.fused_calls, report.patched_calls) == ({}, 1, 2)
    assert "call the norm first" in report.missed["0.norm"]


class OddNorm(nn.Module):
    def forward(self, x):
        return x / x.abs().amax(-1, keepdim=True)


def test_it_has_what_patch_skipped(device):
    model = nn.Sequential(Layer(), Layer(), OddNorm()).to(device)
    skipped, report = fusednorm.patch(model).skipped, fusednorm.fuse(model)
    model(torch.randn(2, WIDTH, device=device))
    assert report.skipped == skipped != {}
    assert "skipped 1" in repr(report)


@pytest.mark.parametrize("build", [models.flux, models.unet, lambda: models.language("qwen3")])
def test_every_norm_has_a_line(device, build):
    model, inputs = models.on_device(build, device)
    report = fusednorm.fuse(model)
    models.output_of(model, inputs)
    listed = {*report.places, *report.missed, *report.alone}
    assert not report.waiting
    assert all(place in repr(report) for place in listed)
    for name in fusednorm.patch(model).patched:  # Equal blocks are named after the first.
        assert any(place.endswith(name.rpartition(".")[2]) for place in listed)


def test_a_rotation_of_some_tokens_is_a_miss(device):
    model, inputs = models.on_device(models.cogvideox, device)
    report = fusednorm.fuse(model)
    for _ in range(3):
        models.output_of(model, inputs)
        missed = {place.rpartition(".")[2]: reason for place, reason in report.missed.items()}
        assert "slice of the tokens" in missed["norm_q"] and "norm_k" in missed


def test_a_decode_names_the_decoders_blocks(device):
    model, _ = models.on_device(models.wan_vae, device)
    report = fusednorm.fuse(model)
    with torch.no_grad():
        model.decode(torch.randn(1, 4, 1, 5, 5, device=device))
    assert report.places and all(place.startswith("decoder.") for place in report.places)
