"""On an issue-bound card, forward asks L2 for rows of x before their blocks start."""

import pytest

from tests.support.calls import BF16, FP32, make_call
from tests.support.compare import assert_same_bits, check
from tests.support.devices import EMULATED_L2_BYTES, OTHER_GPUS, l2_bytes, large_memory, plan_for
from tests.support.launches import kernels_must_run
from tests.support.layouts import LAYOUTS

# Many rows to a tile, with a last tile that is partly empty; one row; and a row to a cluster.
ROWS = [
    ("rms", 128, BF16),
    ("add_rms", 1024, FP32),
    ("gate_after", 768, BF16),
    ("layer", 32768, BF16),
]


def call_beyond(cache_bytes, fusion, width, dtype, device):
    rows = cache_bytes // (3 * width * dtype.itemsize) + 3
    return make_call(fusion, (3, rows, width), dtype, device)


def hinted(extension, call):
    extension.take_hinted()
    with kernels_must_run():
        call()
    return extension.take_hinted()


@pytest.mark.emulator
@pytest.mark.parametrize(("fusion", "width", "dtype"), ROWS)
def test_hints_cover_most_of_x_and_nothing_else(extension, fusion, width, dtype):
    plan_for(extension, **OTHER_GPUS["H200"])
    call = call_beyond(EMULATED_L2_BYTES, fusion, width, dtype, "cpu")
    span, x = hinted(extension, call), call.x
    assert x.data_ptr() < span.start < span.stop <= x.data_ptr() + x.nbytes
    assert len(span) > 0.8 * x.nbytes
    check(call)


# The one that is left out is copied first, and its copy is dense.
@pytest.mark.emulator
@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "transposed"])
def test_no_hints_unless_rows_lie_back_to_back(extension, layout):
    plan_for(extension, **OTHER_GPUS["H200"])
    call = call_beyond(EMULATED_L2_BYTES, "rms", 128, BF16, "cpu")
    assert not hinted(extension, call.mapped(LAYOUTS[layout], ["x"]))


@pytest.mark.emulator
def test_no_hints_where_they_would_gain_nothing(extension):
    plan_for(extension)
    assert not hinted(extension, call_beyond(EMULATED_L2_BYTES, "rms", 128, BF16, "cpu"))
    plan_for(extension, **OTHER_GPUS["H200"])
    assert not hinted(extension, call_beyond(EMULATED_L2_BYTES // 2, "rms", 128, BF16, "cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize(("fusion", "width", "dtype"), ROWS)
def test_hints_change_no_bit(extension, fusion, width, dtype):
    plan_for(extension, multiprocessors=0, **OTHER_GPUS["H200"])
    with large_memory(2):
        call = call_beyond(l2_bytes("cuda"), fusion, width, dtype, "cuda")
        with kernels_must_run():
            assert_same_bits(call(), call.mapped(LAYOUTS["chunk"], ["x"])())
