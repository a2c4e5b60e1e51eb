"""Times every tile that can run a call, to fill the table and check the rules in row_tuning.cpp.

    python -m benchmarks.tune --out results/tiles.json
    python -m benchmarks.tune --kinds add gate --widths 4096 --dtypes bfloat16

A tile is (vectors, threads, rows, cluster, stages, blocks per multiprocessor).
"""

import argparse
import collections
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

import torch

import fusednorm
from fusednorm._build import extension as build
from fusednorm._op.signature import OPERANDS, Call

from . import timing

Tile = tuple[int, int, int, int, int, int]
TENSOR_BYTES = 128 << 20
COPIES = 3
HEADS = 32  # That share a row of cos and sin.
# Operands beside x ("frame": a scale and shift per frame), and full-size tensors (read, written).
KINDS = {
    "rms": ("weight", (1, 1), (2, 1)),
    "ln": ("weight bias", (1, 1), (2, 1)),
    "add": ("weight residual", (2, 2), (3, 1)),
    "gate": ("weight gate", (2, 1), (3, 2)),
    "ada": ("frame", (1, 1), (2, 1)),
    "ada_token": ("scale shift", (3, 1), (3, 3)),
    "add_ada": ("frame residual branch_scale", (2, 2), (4, 2)),
    "rope": ("weight cos sin", (1 + 2 / HEADS, 1), (2 + 2 / HEADS, 1)),
    "rope_interleaved": ("weight cos sin", (1 + 2 / HEADS, 1), (2 + 2 / HEADS, 1)),
    # Forward only. The FP8 values, at a byte each, are written as well.
    **{f"fp8_{scaling}": ("weight", (1, 0)) for scaling in ("row", "group", "static")},
    **{f"add_fp8_{scaling}": ("weight residual", (2, 1)) for scaling in ("row", "group", "static")},
}


def make_calls(
    extension: ModuleType, kind: str, width: int, dtype: torch.dtype
) -> tuple[timing.Call | int, ...]:
    """One call in each direction on fresh tensors, and the bytes of x."""
    names = KINDS[kind][0].split()
    rows = TENSOR_BYTES // (width * dtype.itemsize)
    frames = 21 if "frame" in names else 1
    shape = (frames, rows // frames, width)
    if "cos" in names:
        shape = (rows // HEADS, HEADS, width)
    random = functools.partial(torch.randn, dtype=dtype, device="cuda")
    shapes = {"weight": (width,), "bias": (width,), "branch_scale": (frames, 1, width)}
    shapes |= dict.fromkeys(("cos", "sin"), (shape[0], 1, width))
    tensors = {name: random(shapes.get(name, shape)) for name in ("x", *names) if name != "frame"}
    if "frame" in names:
        tensors.update(scale=random(frames, 1, width), shift=random(frames, 1, width))
    x, weight, residual = tensors["x"], tensors.get("weight"), tensors.get("residual")
    if "fp8" in kind:
        static = torch.full((), 0.04, device="cuda") if "static" in kind else None
        options = {
            "residual": residual,
            "scale": static,
            "group_size": 128 if "group" in kind else None,
        }
        return functools.partial(fusednorm.rms_norm_fp8, x, width, weight, **options), x.nbytes

    call = Call(**tensors)._replace(
        centre="bias" in tensors or "scale" in tensors,
        eps=1e-6,
        scale_offset=1.0,
        step_dtype=dtype if "scale" in tensors or kind == "rope" else None,
        out_dtype=dtype,
        summed_dtype=dtype,
        interleaved=kind == "rope_interleaved",
    )
    forward = functools.partial(extension.forward, call, False)
    _, stats, summed = forward()
    kept = call._replace(x=x if summed is None else summed, residual=None, shift=None)
    upstream = (random(shape), None if summed is None else random(shape))
    wanted = [dtype if n in tensors and not o.by_formula else None for n, o in OPERANDS.items()]
    backward = functools.partial(extension.backward, kept, *upstream, stats, x, wanted)
    return forward, backward, x.nbytes


def row_tiles(vectors_in_row: int, backward: bool) -> Iterator[Tile]:
    most_threads = 512 if backward else 1024
    clusters = range(1, 9) if vectors_in_row > 1024 else (1,)
    for cluster, vectors in itertools.product(clusters, (1, 2, 3, 4, 5, 6, 7, 8, 12, 16)):
        needed = math.ceil(vectors_in_row / (cluster * vectors))
        threads = 1 << (needed - 1).bit_length() if needed <= 32 else math.ceil(needed / 32) * 32
        idle = threads * vectors * cluster / vectors_in_row
        if threads > most_threads or idle > 1.7 or (cluster > 1 and threads < 128):
            continue
        if not backward:
            for block in (64, 128, 256) if threads <= 32 else (threads,):
                for stages in (0, 1):
                    yield vectors, threads, block // threads, cluster, stages, 1
        elif vectors <= 4:
            unit = max(threads, 32)
            blocks = {max(size // unit, 1) * unit for size in (128, 192, 256, 320, 384, 512)}
            for block, stages, resident in itertools.product(blocks, (2, 3, 4), (1, 2, 3, 4)):
                if block * resident <= 512:
                    yield vectors, threads, block // threads, cluster, stages, resident


def time_tiles(
    extension: ModuleType, calls: Sequence[timing.Call], tiles: Sequence[Tile | None], rounds: int
) -> dict[Tile | None, float]:
    """Microseconds per call for each tile that can run. The host stays well ahead of the GPU."""
    outputs: collections.deque[object] = collections.deque(maxlen=COPIES)
    events = {}
    for tile in tiles:
        extension.force_tile(tile)
        try:
            outputs.append(calls[-1]())
        except RuntimeError as error:
            if "forced tile" not in str(error):
                raise
            continue
        events[tile] = began, ended = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        began.record()
        outputs.extend(call() for _ in range(rounds) for call in calls)
        ended.record()
    extension.force_tile(None)
    torch.cuda.synchronize()
    count = rounds * len(calls)
    return {
        tile: 1000 * began.elapsed_time(ended) / count for tile, (began, ended) in events.items()
    }


def sweep(extension: ModuleType, kind: str, width: int, dtype: torch.dtype) -> Iterator[dict]:
    """For each direction: every tile's percentage of the limit, and the planner's own."""
    *directions, sizes = zip(
        *(make_calls(extension, kind, width, dtype) for _ in range(COPIES)), strict=True
    )
    for backward, calls in enumerate(directions):
        read, written = (count * sizes[0] for count in KINDS[kind][1 + backward])
        written += sizes[0] // dtype.itemsize if "fp8" in kind else 0
        limit = timing.limit_us(read, written, dtype, COPIES)
        vectors = math.ceil(width * dtype.itemsize / 16)
        tiles = row_tiles(vectors, backward)
        times = time_tiles(extension, calls, list(tiles), 1)
        finalists = sorted(times, key=times.__getitem__)[:6]
        times |= time_tiles(extension, calls, [*finalists, None], 4)
        shares = {tile: round(100 * limit / time, 1) for tile, time in times.items()}
        yield {
            "kind": kind,
            "width": width,
            "dtype": str(dtype).removeprefix("torch."),
            "direction": "backward" if backward else "forward",
            "planned": shares.pop(None),
            "tiles": sorted(shares.items(), key=lambda item: -item[1]),
        }


def main(show: Callable[[str], None] = print) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=["rms", "ln"])
    parser.add_argument("--widths", nargs="+", type=int, default=fusednorm.TUNED_HIDDEN_SIZES)
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--out", type=Path, default=Path("results/tiles.json"))
    arguments = parser.parse_args()
    timing.start()
    extension = build.get(torch.device("cuda"))

    results = []
    for kind, dtype, width in itertools.product(
        arguments.kinds, arguments.dtypes, arguments.widths
    ):
        for result in sweep(extension, kind, width, getattr(torch, dtype)):
            results.append(result)
            best = "{1}% with {0}".format(*result["tiles"][0]) if result["tiles"] else "none"
            show(
                f"{kind} {dtype} {width} {result['direction']}: "
                f"planned {result['planned']}%, best {best}"
            )
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(
        json.dumps({"device": torch.cuda.get_device_name(), "sweeps": results})
    )


if __name__ == "__main__":
    main()
