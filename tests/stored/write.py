"""Stores what users store, with the results it gave: `python -m tests.stored.write FOLDER`.

Run it on a release whose format is new, with the oldest supported torch, and never again for that
folder. format1 was written by commit 093a316.
"""

import sys
from pathlib import Path

import torch
from torch import nn

import fusednorm
from fusednorm._build import extension
from fusednorm.compat import apex, liger, sana, unicore
from tests import emulator

WIDTH = 16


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


def main(folder):
    torch.manual_seed(0)
    extension.install(emulator.load())
    inputs = tuple(torch.randn(2, 6, WIDTH) for _ in range(3))
    built, states, results = modules(), {}, {}
    fusednorm.patch(built["patched"][0])
    with torch.no_grad():
        for name, (module, count) in built.items():
            for parameter in module.parameters():
                parameter.normal_()
            states[name], results[name] = module.state_dict(), module(*inputs[:count])
    program = torch.export.export(EveryOperator(), inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the writer's paths.
    with torch.no_grad():
        results["program"] = program.module()(*inputs)
    torch.export.save(program, folder / "program.pt2")
    torch.save(built, folder / "modules.pt")
    torch.save({"inputs": inputs, "states": states, "results": results}, folder / "tensors.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
