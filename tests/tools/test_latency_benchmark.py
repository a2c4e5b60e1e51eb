"""The benchmark of short calls checks what it times."""

import pytest

from benchmarks import latency
from tests.support.launches import recorded_launches


@pytest.mark.parametrize("op", ["rms", "add", "fp8", "addfp8", "rope"])
def test_each_of_our_calls_is_right_and_takes_one_launch(device, op):
    call = latency.checked_call(latency.ours, f"{op}:3x768", device)
    with recorded_launches() as names:
        call()
    assert len(names) == 1


def test_a_wrong_contender_is_refused():
    def unnormalised(inputs):
        return {"rms": lambda: inputs.x}

    with pytest.raises(RuntimeError, match="unnormalised is wrong"):
        latency.checked_call(unnormalised, "rms:3x768", "cpu")
    assert latency.checked_call(unnormalised, "add:3x768", "cpu") is None
