"""Prints our largest error against the float64 formula beside eager PyTorch's, as Markdown.

python -m benchmarks.accuracy [--rows 4096] [--width 4096]
"""

from __future__ import annotations

import argparse

import torch

from fusednorm._build import extension as build
from tests.support.calls import DTYPES, make_call, short_name
from tests.support.compare import errors_beside_pytorch

# A title, the tests' name for the fusion, and the parameter whose gradient is shown.
CASES = (
    ("`layer_norm`", "layer", "weight"),
    ("`rms_norm`", "rms", "weight"),
    ("`add_rms_norm`", "add_rms", "weight"),
    ("`adaln_modulate`", "ada_sample", "scale"),
    ("`gated_rms_norm`", "gate_after", "weight"),
    ("`layer_norm(dim=1)`", "channel_layer", "weight"),
)


def table(rows: int, width: int, device: str) -> str:
    lines = [
        "| Function | dtype | Output | Input gradient | Weight or scale gradient |",
        "|---|---|---|---|---|",
    ]
    torch.manual_seed(0)
    for title, fusion, parameter in CASES:
        for dtype in DTYPES:
            errors = errors_beside_pytorch(make_call(fusion, (1, rows, width), dtype, device))
            pairs = (errors[name] for name in ("out", "d_x", f"d_{parameter}"))
            cells = " | ".join(f"{ours:.1e} ({theirs:.1e})" for ours, theirs, _ in pairs)
            lines.append(f"| {title} | {short_name(dtype)} | {cells} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=4096)
    parser.add_argument("--width", type=int, default=4096)
    arguments = parser.parse_args()
    device = torch.device("cuda")
    if reason := build.why_not(device):
        raise SystemExit(f"The kernels cannot run here: {reason}")
    build.get(device).record_launches(True)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    print(f"Largest absolute error on {arguments.rows} x {arguments.width}: ours (PyTorch's)\n")
    print(table(arguments.rows, arguments.width, "cuda"))


if __name__ == "__main__":
    main()
