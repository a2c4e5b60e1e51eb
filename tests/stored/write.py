"""Stores what users store, with the results it gave: `python -m tests.stored.write FOLDER`.

Run it on a release whose format is new, with the oldest supported torch, and never again for that
folder. format1 was written by commit 093a316, and format2 by commit 544c725.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fusednorm
from fusednorm._build import extension
from fusednorm.compat import apex, flash_attn, liger, mamba, sana, unicore
from tests import emulator

WIDTH = 16


class Block(nn.Module):
    """Stored pickles name this class."""

    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        return self.norm(x + self.mix(x))


def modules():
    """name: (module, how many tensors its forward takes)."""
    return {
        "layer": (fusednorm.LayerNorm(WIDTH), 1),
        "layer with options": (fusednorm.LayerNorm(WIDTH, weight_offset=1, rounding="stepwise"), 2),
        "channel": (fusednorm.LayerNorm(6, dim=1), 1),
        "rms": (fusednorm.RMSNorm(WIDTH, bias=True, out_dtype=torch.bfloat16), 2),
        "ada": (fusednorm.AdaLayerNorm(WIDTH, elementwise_affine=True), 3),
        "gated": (fusednorm.GatedRMSNorm(WIDTH, group_size=8, activation="sigmoid"), 2),
        "apex layer": (apex.FusedLayerNorm(WIDTH), 1),
        "apex rms": (apex.MixedFusedRMSNorm(WIDTH), 1),
        "liger rms": (liger.LigerRMSNorm(WIDTH, offset=1.0, init_fn="zeros"), 1),
        "liger add": (liger.LigerFusedAddRMSNorm(WIDTH), 2),
        "liger layer": (liger.LigerLayerNorm(WIDTH), 1),
        "sana": (sana.RMSNorm(6, norm_dim=1), 1),
        "sana torch": (sana.TorchRMSNorm(WIDTH), 1),
        "unicore layer": (unicore.LayerNorm(WIDTH), 1),
        "unicore rms": (unicore.RMSNorm(WIDTH), 1),
        "patched": (nn.Sequential(nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)), 1),
        # Format 1 had none of the rest.
        "fused": (nn.Sequential(Block(), Block()), 1),
        "activated": (fusednorm.RMSNorm(WIDTH, activation="leaky_relu", negative_slope=0.2), 1),
        "dropout": (fusednorm.LayerNorm(WIDTH, dropout_p=0.5).eval(), 2),
        "group": (fusednorm.GroupNorm(3, 6, activation="silu"), 1),
        "patched group": (nn.Sequential(nn.GroupNorm(3, 6)), 1),
        "apex fast": (apex.FastLayerNorm(WIDTH), 1),
        "apex group": (apex.GroupNorm(3, 6, act="silu"), 1),
        "flash rms": (flash_attn.RMSNorm(WIDTH, zero_centered_weight=True), 2),
        "flash add layer": (flash_attn.DropoutAddLayerNorm(WIDTH, prenorm=True), 2),
        "flash add rms": (flash_attn.DropoutAddRMSNorm(WIDTH), 2),
        "liger gemma": (liger.LigerRMSNormForGemma3(WIDTH), 1),
        "liger group": (liger.LigerGroupNorm(6, 3), 1),
        "liger modulated": (liger.LigerModulatedRMSNorm(WIDTH), 3),
        "mamba layer": (mamba.LayerNorm(WIDTH), 2),
        "mamba rms": (mamba.RMSNorm(WIDTH, group_size=8, norm_before_gate=False), 2),
    }


class EveryOperator(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, y, z):
        weight, none = self.weight, [None]
        normed, stats = torch.ops.fusednorm.norm(
            x,
            weight,
            *none * 8,
            True,
            1e-5,
            -1,
            0.0,
            0.0,
            None,
            x.dtype,
            None,
            "silu",
            False,
            False,
        )
        gradients = torch.ops.fusednorm.norm_backward(
            y.detach(), None, x.detach(), stats, weight.detach(), *none * 7, True, 1e-5, -1, 0.0,
            0.0, "silu", False, False, x.dtype, x.dtype, *none * 8,
        )  # fmt: skip
        values, *rest = fusednorm.rms_norm_fp8(x.detach(), WIDTH, residual=y.detach())
        return (
            normed,
            *fusednorm.add_adaln_modulate(x, y, z, z, branch_scale=weight),
            fusednorm.gated_rms_norm(x, y, weight, activation="sigmoid"),
            fusednorm.rms_norm_rope(x, weight, y, z, interleaved=True),
            *gradients,
            values.float(),
            *rest,
        )


class NewerStages(nn.Module):
    """The stages that format 2 added. Dropping everything makes the mask independent of a seed."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x, y, z):
        channels, tables = y[..., 0], (y[..., :4], z[..., :4])
        values, scales = fusednorm.rms_norm_fp8(
            x.detach(), WIDTH, scale_layout="column_major", power_of_two=True
        )
        return (
            fusednorm.layer_norm(x, WIDTH, self.weight, pre_bias=y[0, 0], activation="gelu"),
            fusednorm.group_norm(
                x, 3, pre_bias=channels, scale=channels, shift=channels, activation="silu"
            ),
            fusednorm.l2_norm(x, self.weight, gain=4.0),
            *fusednorm.add_rms_norm(x, y, WIDTH, dropout_p=1.0),
            *fusednorm.add_layer_norm(x, y, WIDTH, branch_scale=0.5),
            fusednorm.rms_norm_rope(
                x.unflatten(-1, (4, 4)), None, *(t[:, :, None] for t in tables), across_heads=True
            ),
            values.float(),
            scales,
        )


def export(module, inputs, path):
    """Stores the module as a program, and returns that program's results."""
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    torch.export.save(program, path)
    with torch.no_grad():
        return program.module()(*inputs)


def main(folder):
    torch.manual_seed(0)
    extension.install(emulator.load())
    inputs = tuple(torch.randn(2, 6, WIDTH) for _ in range(3))
    built, states, results = modules(), {}, {}
    fusednorm.patch(built["patched"][0])
    fusednorm.patch(built["patched group"][0])
    fusednorm.fuse(built["fused"][0])
    with torch.no_grad():
        for name, (module, count) in built.items():
            for parameter in module.parameters():
                parameter.normal_()
            states[name], results[name] = module.state_dict(), module(*inputs[:count])
    results["program"] = export(EveryOperator(), inputs, folder / "program.pt2")
    results["stages"] = export(NewerStages(), inputs, folder / "stages.pt2")
    torch.save(built, folder / "modules.pt")
    torch.save({"inputs": inputs, "states": states, "results": results}, folder / "tensors.pt")


if __name__ == "__main__":
    from tests.stored import write  # So that pickles name this module, and not `__main__`.

    write.main(Path(sys.argv[1]))
