"""Norms as video VAEs and ComfyUI write them."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusednorm
from tests.patch.checks import (
    assert_fused_and_no_worse,
    assert_fused_and_same,
    assert_runs_original,
    patched_and_original,
)
from tests.support.calls import BF16, DTYPES
from tests.support.launches import kernels_must_run

CHANNELS = 24


class VideoNorm(nn.Module):
    def __init__(self, bias):
        super().__init__()
        self.scale = CHANNELS**0.5
        self.gamma = nn.Parameter(torch.ones(CHANNELS, 1, 1, 1))
        self.bias = nn.Parameter(torch.zeros(CHANNELS, 1, 1, 1)) if bias else 0.0

    def forward(self, x):
        return F.normalize(x.float(), dim=1).to(x.dtype) * self.scale * self.gamma + self.bias


class Normalize(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return F.normalize(x, dim=-1, eps=self.eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [False, True])
def test_a_video_vaes_norm(device, bias, dtype):
    patched, original = patched_and_original(VideoNorm(bias), device, dtype)
    assert "L2 norm over [24] in dimension 1" in fusednorm.patch(patched).patched[""]
    x = torch.randn(2, CHANNELS, 3, 5, 4, device=device, dtype=dtype)
    assert_fused_and_same(patched, original, x)
    assert_fused_and_same(patched, original, x.contiguous(memory_format=torch.channels_last_3d))
    with torch.autocast(device, BF16):
        assert_fused_and_same(patched, original, x)


@pytest.mark.parametrize("eps", [1e-20, 1e-12, 1e-3, 5.0])
def test_the_clamp_is_found_exactly(device, eps):
    patched, original = patched_and_original(Normalize(eps), device)
    for size in (eps / 100, 1):
        assert_fused_and_same(patched, original, size * torch.randn(3, 40, device=device))
    assert_fused_and_no_worse(patched, original, torch.randn(3, 40, device=device, dtype=BF16))


LOCK, interrupted = threading.RLock(), False


def stop_if_interrupted():
    with LOCK:
        if interrupted:
            raise InterruptedError


def moved(parameter, dtype, device):
    if device is None or parameter.device == device:
        return parameter.to(dtype=dtype, device=None)
    return parameter.to(device, dtype, non_blocking=True)


def hosted(base, function):
    class Hosted(base):
        casts = False
        edits = []

        def with_casts(self, x):
            weight, bias = moved(self.weight, x.dtype, x.device), self.bias.to(x.device, x.dtype)
            for edit in self.edits:
                weight = edit(weight)
            return function(self, x, weight, bias)

        def forward(self, *args, **kwargs):
            stop_if_interrupted()
            if self.casts or len(self.edits) > 0:
                return self.with_casts(*args, **kwargs)
            return super().forward(*args, **kwargs)

    return Hosted


HOSTED = {
    "layer": lambda: hosted(nn.LayerNorm, lambda s, x, *p: F.layer_norm(x, (CHANNELS,), *p))(24),
    "group": lambda: hosted(nn.GroupNorm, lambda s, x, *p: F.group_norm(x, 4, *p))(4, CHANNELS),
}


@pytest.mark.parametrize("casts", [False, True])
@pytest.mark.parametrize("name", HOSTED)
def test_a_forward_that_passes_its_input_on_and_moves_its_weights(device, name, casts, monkeypatch):
    module = HOSTED[name]()
    module.casts = casts
    patched, original = patched_and_original(module, device, BF16)
    x = torch.randn(2, CHANNELS, CHANNELS, device=device, dtype=BF16)
    assert_fused_and_no_worse(patched, original, x)
    if casts:
        assert_fused_and_no_worse(patched, original, x.float())
        assert_runs_original(patched, original, x=x)
    with pytest.raises(TypeError):
        patched(args=x)

    type(module).edits.append(lambda weight: weight * 2)
    assert_runs_original(patched, original, x)
    type(module).edits.clear()
    with kernels_must_run():
        patched(x)
    monkeypatch.setitem(globals(), "interrupted", True)
    with pytest.raises(InterruptedError):
        patched(x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", HOSTED)
def test_offloaded_weights_run_the_original(device, name):
    module = HOSTED[name]()
    module.casts = True
    patched, original = patched_and_original(module)
    assert_runs_original(patched, original, torch.randn(2, CHANNELS, CHANNELS, device=device))


def test_wans_decoder_is_no_further_from_float32(device):
    wan = pytest.importorskip("diffusers.models.autoencoders.autoencoder_kl_wan")
    exact = wan.WanDecoder3d(dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1).to(device)
    original = copy.deepcopy(exact).bfloat16()
    patched = copy.deepcopy(original)
    norms = {name for name, m in patched.named_modules() if isinstance(m, wan.WanRMS_norm)}
    assert fusednorm.patch(patched).patched.keys() == norms
    x = torch.randn(1, 4, 1, 6, 6, device=device, dtype=BF16)
    with torch.no_grad(), kernels_must_run():
        ours, theirs = ((model(x) - exact(x.float())).norm() for model in (patched, original))
    assert ours <= 1.1 * theirs
