"""Every module survives torch.jit.script, and a cast after torch.jit.trace."""

import io

import pytest
import torch
from torch.testing import assert_close

import fusednorm
from fusednorm.compat import apex, flash_attn, liger, mamba
from tests.stored import write
from tests.support.launches import recorded_launches

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def catalogue():
    modules = write.modules() | {
        "two dimensions": (fusednorm.LayerNorm((6, 16), elementwise_affine=False), 1),
        "plain rms": (fusednorm.RMSNorm(16), 1),
        "bare ada": (fusednorm.AdaLayerNorm(16), 2),
        "bare apex": (apex.FusedLayerNorm(16, elementwise_affine=False), 1),
        "numbered liger": (liger.LigerRMSNorm(16, offset=1, casting_mode=0), 1),
        "modulated liger": (liger.LigerModulatedRMSNorm(16, offset=1.0), 3),
        "group liger": (liger.LigerGroupNorm(6, 2), 1),
        "gemma liger": (liger.LigerRMSNormForGemma4(16), 1),
        "fast apex": (apex.FastLayerNorm(16), 1),
        "group apex": (apex.GroupNorm(2, 6, act="silu"), 1),
        "flash rms": (flash_attn.RMSNorm(16, zero_centered_weight=True), 1),
        "flash layer": (flash_attn.DropoutAddLayerNorm(16), 1),
        "mamba rms": (mamba.RMSNorm(16, group_size=8), 2),
        "mamba layer": (mamba.LayerNorm(16), 2),
    }
    # Scripting unpatches a module, and a scripted one takes no residual.
    for name in ("patched", "patched group", "fused", "flash add layer", "flash add rms"):
        del modules[name]
    return modules


def prepared(name, device, dtype):
    module, count = catalogue()[name]
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module.to(device, dtype), tuple(torch.randn(count, 2, 6, 16).to(device, dtype))


@pytest.mark.parametrize("name", catalogue())
def test_script(device, name):
    module, inputs = prepared(name, device, torch.bfloat16)
    if isinstance(module, fusednorm.LayerNorm | fusednorm.RMSNorm):
        inputs = inputs[:1]
    buffer = io.BytesIO()
    torch.jit.save(torch.jit.script(module), buffer)
    buffer.seek(0)
    with recorded_launches() as launches:
        got = torch.jit.load(buffer)(*inputs)
    assert bool(launches) == (name != "sana torch")
    assert_close(got, module(*inputs), rtol=0, atol=0)


def test_a_scripted_block_adds_its_residual_with_the_function(device):
    def block(x: torch.Tensor, residual: torch.Tensor):
        return fusednorm.add_rms_norm(x, residual, [16], rounding="stepwise")

    x, residual = torch.randn(2, 6, 16, device=device)
    assert_close(torch.jit.script(block)(x, residual), block(x, residual), rtol=0, atol=0)
    with pytest.raises(torch.jit.Error, match="call the add_ function"):
        torch.jit.script(fusednorm.RMSNorm(16, device=device))(x, residual)


def assert_cast_after_tracing(name, device):
    module, inputs = prepared(name, device, torch.float16)
    traced = torch.jit.trace(module, inputs).float()
    inputs = [torch.randn_like(tensor, dtype=torch.float32) for tensor in inputs]
    assert_close(traced(*inputs), module.float()(*inputs))


@pytest.mark.parametrize("name", catalogue())
def test_a_traced_module_can_be_cast(device, name):
    assert_cast_after_tracing(name, device)


@pytest.mark.parametrize("name", catalogue())
def test_a_traced_fallback_can_be_cast(without_kernels, name):
    assert_cast_after_tracing(name, "cpu")


def test_an_encoder_layer_never_loses_a_norms_options():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)
    layer.norm1 = fusednorm.LayerNorm(16, weight_offset=1.0)
    with pytest.raises(RuntimeError, match="eps"):
        torch.jit.script(layer)
    x = torch.randn(2, 5, 16)
    training = layer(x)
    with torch.no_grad():
        assert_close(layer.eval()(x), training)
