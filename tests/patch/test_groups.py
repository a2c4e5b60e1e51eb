import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusednorm
from tests.patch.checks import assert_fused_and_no_worse, assert_runs_original, patched_and_original
from tests.support.launches import kernels_must_run

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def around(body):
    """A GroupNorm whose forward is body(norm, x)."""

    class Norm(nn.GroupNorm):
        def forward(self, x):
            return body(super().forward, x)

    return Norm(4, 24)


def by_frame(norm, x, order=(0, 2, 1, 3, 4)):
    batch, channels, frames, height, width = x.shape
    x = x.permute(order).contiguous().view(batch * frames, channels, 1, height, width)
    return norm(x).view(batch, frames, channels, height, width).transpose(1, 2).contiguous()


class Widened(nn.GroupNorm):
    def forward(self, x):
        y = F.group_norm(x.float(), self.num_groups, self.weight.float(), self.bias.float(), 1e-3)
        return F.silu(y).to(x.dtype)


MODULES = {
    "plain": lambda: nn.GroupNorm(4, 24),
    "bare": lambda: nn.GroupNorm(4, 24, affine=False),
    "instance": lambda: nn.InstanceNorm2d(24),
    "affine instance": lambda: nn.InstanceNorm2d(24, affine=True),
    "widened": lambda: Widened(4, 24),
    "relu": lambda: around(lambda norm, x: norm(x).relu_()),
    "leaky": lambda: around(lambda norm, x: F.leaky_relu(norm(x), 0.2, inplace=True)),
    "gelu": lambda: around(lambda norm, x: F.gelu(norm(x), approximate="tanh")),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", MODULES)
def test_it_fuses_in_every_dtype_and_keeps_the_originals_layout(device, name, dtype):
    patched, original = patched_and_original(MODULES[name](), device, dtype)
    x = torch.randn(3, 24, 6, 4, device=device, dtype=dtype) + 0.5
    assert_fused_and_no_worse(patched, original, x)
    assert_fused_and_no_worse(patched, original, x.contiguous(memory_format=torch.channels_last))


@pytest.mark.parametrize("shape", [(5, 24), (2, 24, 7), (2, 24, 2, 3, 4)], ids=str)
def test_every_rank_and_autocast(device, shape):
    patched, original = patched_and_original(nn.GroupNorm(4, 24), device)
    x = torch.randn(shape, device=device)
    assert_fused_and_no_worse(patched, original, x)
    with torch.autocast(x.device.type, torch.bfloat16), kernels_must_run():
        assert patched(x.bfloat16()).dtype == original(x.bfloat16()).dtype


@pytest.mark.parametrize(
    "body",
    [
        lambda norm, x: norm(x) * 2,
        lambda norm, x: by_frame(norm, x, (2, 0, 1, 3, 4)),
        lambda norm, x: norm(x).transpose(0, -1).reshape(x.shape),
        lambda norm, x: norm(x.movedim(0, -1).unsqueeze(0)).movedim(-1, 1).flatten(0, 1),
        lambda norm, x: norm(F.relu(x)),
        lambda norm, x: norm(norm(x)),
        lambda norm, x: F.relu(F.silu(norm(x))),
        lambda norm, x: norm(x).half().float(),
        lambda norm, x: norm(x.half().float()),
        lambda norm, x: (norm(x), x.float())[1],
        lambda norm, x: F.leaky_relu(norm(x), 1 / x.shape[0]),
        lambda norm, x: F.relu(norm(x)) if x.shape[0] > 64 else norm(x),
        lambda norm, x: F.relu(norm(x)) if torch.is_grad_enabled() else norm(x),
        lambda norm, x: norm(x).to(memory_format=torch.channels_last),
    ],
)
def test_a_look_alike_is_skipped(body):
    report = fusednorm.patch(around(body))
    assert not report.patched and report.skipped


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    "body", [by_frame, lambda norm, x: norm(x.flatten(2)).view_as(x)], ids=["by frame", "flat"]
)
def test_a_rearranged_group_norm(device, body, dtype):
    patched, original = patched_and_original(around(body), device, dtype)
    x = torch.randn(2, 24, 3, 4, 5, device=device, dtype=dtype) + 0.5
    assert_fused_and_no_worse(patched, original, x)
    assert_runs_original(patched, original, x.contiguous(memory_format=torch.channels_last_3d))


def test_running_statistics_are_left_alone():
    assert not fusednorm.patch(nn.InstanceNorm2d(24, track_running_stats=True)).patched


def test_other_calls_run_the_original(device):
    patched, original = patched_and_original(nn.InstanceNorm2d(24), device)
    assert_runs_original(patched, original, torch.randn(24, 24, 5, device=device))  # No batch.
    with pytest.raises(ValueError, match="more than 1 spatial element"):
        patched(torch.randn(2, 24, 1, 1, device=device))
    patched, original = patched_and_original(nn.GroupNorm(4, 24), device)
    patched.num_groups = original.num_groups = 2
    assert_runs_original(patched, original, torch.randn(2, 24, 5, device=device))


def test_modules_that_differ_only_in_width_both_fuse(device):
    model = nn.ModuleList(nn.GroupNorm(4, channels, affine=False) for channels in (8, 24))
    fusednorm.patch(model)
    for norm in model:
        with kernels_must_run():
            norm(torch.randn(2, norm.num_channels, 5, device=device))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_keep_channels_last_survives_copies_and_can_be_undone(device, clone):
    original = nn.InstanceNorm2d(24)
    x = torch.randn(2, 24, 6, 4, device=device).contiguous(memory_format=torch.channels_last)
    patched = copy.deepcopy(original)
    fusednorm.patch(patched, keep_channels_last=True)
    patched = clone(patched)
    with kernels_must_run():
        out = patched(x)
    assert out.stride() == x.stride()
    torch.testing.assert_close(out, original(x))
    fusednorm.patch(patched)
    assert patched(x).stride() == original(x).stride() != x.stride()


def test_a_diffusers_pipeline(device):
    diffusers = pytest.importorskip("diffusers", reason="the pipeline is diffusers'")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(8, block_out_channels=[32], layers_per_block=1, **blocks)
    pipeline = diffusers.DDPMPipeline(unet.to(device), diffusers.DDPMScheduler())
    x = torch.randn(1, 3, 8, 8, device=device)
    expected = unet(x, 1).sample
    norms = {f"unet.{name}" for name, m in unet.named_modules() if isinstance(m, nn.GroupNorm)}
    assert fusednorm.patch(pipeline).patched.keys() == norms
    with kernels_must_run():
        torch.testing.assert_close(unet(x, 1).sample, expected, rtol=1e-3, atol=1e-3)
    fusednorm.unpatch(pipeline)
    assert type(unet.conv_norm_out) is nn.GroupNorm


@pytest.mark.parametrize("dims", [(), (0,), (-1,), ((2, 3),)], ids=str)
@pytest.mark.parametrize("norm", [nn.GroupNorm, nn.LayerNorm])
def test_a_trailing_squeeze_is_kept(device, norm, dims):
    class Squeezes(norm):
        def forward(self, x):
            return super().forward(x).squeeze(*dims)

    module = (Squeezes(4, 24) if norm is nn.GroupNorm else Squeezes(24)).to(device)
    shapes = [(1, 24), (2, 24, 1, 1), (1, 24, 1, 24)][dims == ((2, 3),) :]
    inputs = [torch.randn(s, device=device) for s in shapes if norm is nn.GroupNorm or s[-1] == 24]
    expected = [module(x) for x in inputs]
    fusednorm.patch(module)
    torch.testing.assert_close([module(x) for x in inputs], expected)
