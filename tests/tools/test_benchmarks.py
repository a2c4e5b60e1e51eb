"""The benchmarks' cases, checks and reports. No test here depends on a measured time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("benchmarks.cases", reason="these tests were copied away from benchmarks/")

from benchmarks import operations, report, runner, scaling, suites, timing, widths
from benchmarks.cases import Case
from benchmarks.contenders import CONTENDERS, Contender
from benchmarks.measure import ALLOWED_FP8_ERROR, Stopwatch, Workload
from tests.support.launches import kernels_must_run

SMALL = [
    "gn:2x64x6x4",
    "gnL:2x64x6x4",
    "gnT:2x64x6x4",
    "l2:2x16x6x4",
    "drop:1024x64",
    "in:2x8x6x4",
    "rms:6x64",
    "ln:6x33:fp32",
    "lnT:1x3x4x32:fp16",
    "lnP:2x32x4x5",
    "lnG:2x20x32",
    "lnA:6x64",
    "half:6x64",
    "path:3x2x64",
    "qk:3x4x64",
    "add:6x64",
    "add32:6x64",
    "gate:6x64",
    "swiglu:6x64",
    "geglu:6x64",
    "rotate:3x4x64",
    "ada:2x3x5x64",
    "addada:2x3x5x64",
    "token:2x5x64",
    "chan:2x16x3x4x5:fp16",
    *(f"{kind}:3x4x64" for kind in operations.OPS if "rope" in kind),
    *(f"{kind}:6x256" for kind in operations.OPS if "fp8" in kind),
]
ENVIRONMENT = {"card": "Card", "versions": {"torch": "2"}, "command": "command"}


def make_results(benchmark="compare", gpu=None, host=None):
    tables = {"gpu": gpu or {}, "host": host or {}}
    return {"benchmark": benchmark, "environment": ENVIRONMENT, "notes": [], **tables}


def times(forward, backward, **more):
    return {"forward": forward, "backward": backward, **more}


@pytest.mark.parametrize("text", SMALL)
def test_ours_and_eager_compute_the_same_case(device, text):
    workload = Workload(Case.parse(text), device)
    allowed = ALLOWED_FP8_ERROR if "fp8" in text else 1e-2
    assert workload.check(CONTENDERS["eager"], workload.case.op.eager) < allowed
    with kernels_must_run():
        assert workload.check(CONTENDERS["ours"], workload.case.op.ours) < allowed


def test_every_listed_case_parses_and_every_operation_is_tested():
    listed = [*suites.STANDARD, *suites.HOST, *scaling.CASES]
    assert set(suites.BESIDE) <= set(suites.STANDARD)
    assert [str(Case.parse(text)) for text in listed] == listed
    assert {Case.parse(text).kind for text in SMALL} == set(operations.OPS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rms", "is not OP:SIZES"),
        ("rms:0x8", "is not OP:SIZES"),
        ("batch:8x8", "'batch' is not one of rms"),
        ("rms:8x8:fp8", "'fp8' is not one of bf16"),
        ("ada:8x8", "BATCH FRAMES TOKENS WIDTH"),
        ("qk:8x8x8x8", "TOKENS HEADS WIDTH"),
    ],
)
def test_a_bad_case_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        Case.parse(text)


def test_traffic_counts_each_tensor_in_its_own_dtype():
    assert Case.parse("rms:10x10").traffic() == [(200, 200), (400, 200)]
    assert Case.parse("add32:10x10").traffic() == [(600, 600), (1000, 600)]
    assert Case.parse("rope32:10x5x2").traffic() == [(360, 200), (560, 200)]
    assert Case.parse("addfp8group:10x128").traffic() == [(5120, 3880)]


@pytest.mark.parametrize(
    ("text", "dtype", "strides"),
    [
        ("lnP:2x3x5", torch.bfloat16, (15, 3, 1)),
        ("lnG:2x3x5", torch.bfloat16, (15, 1, 3)),
        ("lnA:2x3x5:fp16", torch.float16, (15, 5, 1)),
        ("gnL:2x3x5", torch.bfloat16, (15, 1, 3)),
    ],
)
def test_a_gradient_has_the_layout_that_its_case_is_about(text, dtype, strides):
    _, [gradient] = Workload(Case.parse(text), "cpu").sample()
    assert (gradient.dtype, gradient.stride()) == (dtype, strides)


def test_the_limit_moves_as_many_bytes_as_the_case(monkeypatch):
    def bytes_moved(length, inputs, dtype, copies):
        return length * (inputs + 1) * dtype.itemsize

    monkeypatch.setattr(timing, "_elementwise_us", bytes_moved)
    for read, written in Case.parse("gate:32768x1001").traffic():
        assert timing.limit_us(read, written, torch.bfloat16, 3) == pytest.approx(read + written)


def test_the_sweep_keeps_the_tensor_size():
    for case in widths.make_cases(["rms"], list(operations.DTYPES), widths.WIDTHS):
        assert case.input_bytes == pytest.approx(128 << 20, rel=0.005)


def stopwatch_with_bad_peers():
    """This runs in the worker, so its changes end with that process."""

    def refuses(case):
        raise RuntimeError("no plan\nand a long story")

    def has_a_wrong_gradient(case):
        return lambda x, weight: operations.rms(x.detach(), weight) + 0 * x

    def spoils_the_device(case):
        torch.randn = None  # Neither the check of the device nor another case can now run.
        raise RuntimeError("illegal access")

    CONTENDERS.update(
        liger=Contender("Liger", refuses),
        quack=Contender("Quack", has_a_wrong_gradient),
        cudnn=Contender("cuDNN", lambda case: None),
        dies=Contender("Dies", lambda case: os._exit(1)),
        faults=Contender("Faults", spoils_the_device),
    )
    for name in ("replay_us", "limit_us", "host_us", "peak_bytes"):
        setattr(timing, name, lambda *arguments: 2.0)
    return Stopwatch("cpu")


def race_bad_peers(folder, names, host_cases=()):
    path, case = folder / "results.json", Case.parse("rms:6x64")
    runner.measure_all(make_results(), path, [case], host_cases, names, stopwatch_with_bad_peers)
    return json.loads(path.read_text())


def test_failures_are_recorded_and_the_rest_go_on(tmp_path, capsys):
    saved = race_bad_peers(tmp_path, ["liger", "quack", "cudnn", "ours"], [Case.parse("rms:6x64")])
    row = saved["gpu"]["rms:6x64"]
    assert row["liger"] == {"failure": "RuntimeError: no plan"}
    assert "wrong result" in row["quack"]["failure"]
    assert row["cudnn"] is None
    assert row["ours"]["backward"] == saved["host"]["rms:6x64"]["eager"]["training"] == 2.0
    assert not runner.we_failed(saved)
    assert "| `rms:6x64` | 2.0 / 2.0 | 100 / 100 | fails | fails |" in report.render(saved)
    assert "broke its process" not in capsys.readouterr().out


def test_a_crash_or_a_spoilt_device_costs_one_entry(tmp_path):
    row = race_bad_peers(tmp_path, ["dies", "faults", "ours"])["gpu"]["rms:6x64"]
    assert row["dies"] == {"failure": "the process died"}
    assert row["faults"] == {"failure": "RuntimeError: illegal access"}
    assert row["ours"]["backward"] == 2.0


def test_the_summary_takes_the_best_peer_in_each_direction():
    limit = times(10, 20)
    gpu = {
        "rms:4096x4096": {
            "limit": limit,
            "ours": times(10, 20),
            "eager": times(20, 100),
            "liger": times(80, 40),
        },
        "ln:8192x768": {"limit": limit, "ours": times(40, 80), "eager": times(20, 100)},
        "rms:32x4096": {"limit": limit, "ours": times(900, 900)},
    }
    text = report.render(make_results(gpu=gpu))
    assert "2 bandwidth-bound core cases: fusednorm 50.0%, eager 25.0%, best peer 35.4%." in text
    assert "Slower than the best peer: `ln:8192x768` forward (100%)." in text


def test_backward_beside_another_kernel_is_a_multiple_of_its_time_alone():
    row = {"limit": times(8, 8), "ours": times(9, 10, beside=15), "eager": times(20, 20)}
    gpu = {"rms:8x64": row, "rms:8x32": row | {"ours": times(9, 10)}}
    assert report.render(make_results(gpu=gpu)).endswith("|---|\n| `rms:8x64` | 1.50 | – |")


def test_the_sweep_names_its_cliffs():
    row = {"limit": times(8, 8), "ours": times(10, 10)}
    gpu = {f"rms:8x{width}": row for width in (32, 1001, 1024)}
    assert report.render(make_results("widths", gpu)).endswith(": rms bf16 1024 (80.0%).")


def test_scaling_divides_the_large_case_by_the_small():
    gpu = {
        "rms:4x8": {"ours": times(1, 2, peak_bytes=100)},
        "rms:40x8": {"ours": times(9, 24, peak_bytes=1000)},
    }
    text = report.render(make_results("scaling", gpu))
    assert "| `rms:4x8` | fusednorm | 9.00 | 12.00 | 10.00 |\n\nThe largest is 12.00." in text


@pytest.mark.parametrize("kind", ["compare", "widths"])
def test_a_plot_is_drawn_from_the_json(tmp_path, kind):
    pytest.importorskip("matplotlib")
    row = {"limit": times(8, 8), "ours": times(9, 9), "eager": {"failure": "no"}}
    path = tmp_path / "results.json"
    path.write_text(json.dumps(make_results(kind, {"rms:8x64": row, "rms:8x33": row})))
    report.publish(path)
    assert path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_every_replay_beside_another_kernel_finishes():
    counter = torch.zeros((), device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        timing.replay_beside_us([lambda: counter.add_(1)], 10.0)
        assert counter.item() == 2 + 2 * 17


@pytest.mark.gpu
def test_the_command_measures_a_users_own_case(tmp_path):
    path = tmp_path / "results.json"
    command = ["-m", "benchmarks.compare", "ln:64x256:fp16", "--impls=ours,eager", f"--out={path}"]
    root = Path(operations.__file__).parents[1]
    subprocess.run([sys.executable, *command, "--host"], cwd=root, check=True)
    results = json.loads(path.read_text())
    assert results["environment"]["card"] == torch.cuda.get_device_name()
    row = results["gpu"]["ln:64x256:fp16"]
    assert all(report.timed(row, name) for name in ("limit", "ours", "eager")), row
