"""A bias that is added before the statistics."""

import pytest
import torch

from tests.support import oracle
from tests.support.calls import BF16, FP32, Call, make_call, make_group_call
from tests.support.compare import check
from tests.support.families import in_every_family


@pytest.mark.parametrize("pre_bias_dtype", [BF16, FP32])
@in_every_family("rms", "channel_layer")
def test_stepwise_rounds_the_sum_as_eager_does(case, pre_bias_dtype):
    call = case.call(BF16, operands={"pre_bias": "C"}, rounding="stepwise")
    call = call.mapped(lambda t: t.to(pre_bias_dtype), ["pre_bias"])
    assert (check(call).results["out"] == oracle.eager(call)["out"]).float().mean() >= 0.999


@pytest.mark.parametrize("kind", ["layer", "channel_layer", "group", "channels_last"])
def test_backward_differentiates_at_the_rounded_sum(device, kind):
    if "layer" in kind:
        call = make_call(kind, (2, 16, 24), BF16, device, operands={"pre_bias": "C"})
    else:
        operands, last = ("weight", "pre_bias"), kind == "channels_last"
        call = make_group_call((2, 24, 16), 3, BF16, device, operands, last)
    # A step of bf16 is then as large as the spread.
    check(call.with_tensors(x=call.x + 200).with_options(rounding="stepwise"))


def test_it_has_the_shape_of_several_normalised_dimensions(device):
    x, pre_bias = torch.randn(3, 5, 4, 6, device=device), torch.randn(4, 6, device=device)
    check(Call("layer_norm", {"x": x, "pre_bias": pre_bias}, {"normalized_shape": (4, 6)}))
