"""DDP, FSDP2 and DTensor. The checks themselves are in ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("backend", "size"),
    [
        pytest.param("gloo", 2, marks=pytest.mark.emulator),
        pytest.param("nccl", 1, marks=pytest.mark.gpu),
    ],
)
def test_ranks_agree_with_one_device(extension, tmp_path, backend, size):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    logs, ranks = [tmp_path / f"rank{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            arguments = [backend, str(rank), str(size), str(tmp_path / "rendezvous")]
            with log.open("w") as output:
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-m", "tests.integration.ranks", *arguments],
                        cwd=Path(__file__).parents[2],
                        env=environment | {"OMP_NUM_THREADS": "1"},
                        stdout=output,
                        stderr=subprocess.STDOUT,
                    )
                )
        codes = [process.wait(timeout=600) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    printed = "\n".join(log.read_text() for log in logs)
    checks = Path(__file__).with_name("ranks.py").read_text().count("\ndef check_")
    assert codes == [0] * size, printed
    assert printed.count("passed check_") == checks * size, printed
