"""The kernel source under ASan and UBSan, and the driver for compute-sanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels import sanitize
from tests.support.launches import kernels

ROOT = Path(__file__).parents[2]
UNDER_SANITIZERS = ("test_property.py", "test_coverage.py")


@pytest.mark.emulator
def test_the_kernels_are_clean_under_asan_and_ubsan():
    from tests import emulator

    files = [str(Path(__file__).with_name(name)) for name in UNDER_SANITIZERS]
    # Without -s, pytest would swallow the report of a sanitizer that aborts.
    options = ["-q", "-x", "-s", "-p", "no:cacheprovider", "--sanitized-emulator"]
    child = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "--property-seed=1", *files],
        cwd=ROOT,
        env=os.environ | emulator.sanitizer_environment(),
        capture_output=True,
        text=True,
    )
    report = child.stdout[-4000:] + child.stderr[:8000]
    assert child.returncode == 0, report
    assert "runtime error" not in child.stderr, report


def test_the_compute_sanitizer_driver_reaches_every_family(extension):
    def families(names):
        return {
            (k.family, k.is_unaligned, k.is_streaming, k.is_segmented, k.holds_slab)
            for k in kernels(names)
        }

    assert families(sanitize.exercise(extension)) == families(extension.kernel_names())
