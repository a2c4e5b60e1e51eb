"""A convolution's bias, norms that are only concatenated, and a residual after a norm."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests.fuse.checks import WIDTH, Block, check, fused_and_original
from tests.fuse.spellings import X
from tests.support.calls import BF16, FP32
from tests.support.launches import kernels, recorded_launches
from tests.support.memory import pytorch_activity

IMAGE = (2, WIDTH, 3, 8)


def gated(y, activation, gate=1, dim=1):
    halves = y.chunk(2, dim)
    return halves[1 - gate] * activation(halves[gate])


def with_a_bias_that_changes(m, x, r):
    bias = m.conv.bias + m.gamma
    y = F.conv2d(x, m.conv.weight, bias)
    bias *= 3
    return y + r


def inferred(function, inputs, device, dtype=FP32):
    """Compares three calls without gradients. Returns the last one's kernels and torch's work."""
    fused, original, _ = fused_and_original(Block(function), device, dtype)
    inputs = [each.to(device, dtype) for each in inputs]
    tolerance = 4 * torch.finfo(dtype).eps + 1e-5
    with torch.no_grad():
        expected = original(*inputs)
        for _ in range(3):
            with recorded_launches() as names, pytorch_activity(device) as activity:
                found = fused(*inputs)
            assert_close(found, expected, rtol=tolerance, atol=4 * tolerance, check_stride=True)
    return kernels(names), activity.work


EPILOGUES = {
    "SiLU": lambda m, x, r: F.silu(m.conv(x)),
    "written out": lambda m, x, r: (y := m.conv(x)) * y.sigmoid(),
    "ReLU in place": lambda m, x, r: F.relu(m.conv(x), inplace=True),
    "leaky": lambda m, x, r: F.leaky_relu(m.conv(x), 0.2),
    "GLU": lambda m, x, r: gated(m.conv(x), F.silu),
    "gate first": lambda m, x, r: gated(m.conv(x), torch.sigmoid, gate=0),
    "residual": lambda m, x, r: (r + m.conv(x)) / 1.0,
    "after a norm": lambda m, x, r: m.conv(F.silu(m.gn(x.contiguous()))) + r.contiguous(),
}
NO_EPILOGUES = {
    "used again": lambda m, x, r: (F.silu(y := m.conv(x)), y),
    "halves of the rows": lambda m, x, r: gated(m.conv(x), F.silu, dim=3),
    "halves of the batch": lambda m, x, r: gated(m.conv(x), F.silu, dim=0),
    "both halves activated": lambda m, x, r: gated(m.conv(x).tanh(), F.silu),
    "a bias that changes": with_a_bias_that_changes,
    "a difference": lambda m, x, r: r - m.conv(x),
    "a product": lambda m, x, r: r * m.conv(x) + r,
    "a broadcast term": lambda m, x, r: m.conv(x) + r[:1],
    "another layout": lambda m, x, r: r.mT.contiguous().mT + m.conv(x),
}


@pytest.mark.parametrize(
    ("dtype", "layout"), [(FP32, "contiguous_format"), (BF16, "channels_last")]
)
@pytest.mark.parametrize("name", EPILOGUES)
def test_a_convolutions_bias_joins_what_follows(device, name, dtype, layout):
    inputs = [torch.randn(IMAGE).to(memory_format=getattr(torch, layout)) for _ in range(2)]
    launched, work = inferred(EPILOGUES[name], inputs, device, dtype)
    assert sum(kernel.is_epilogue for kernel in launched) == 1
    assert not {"aten::add", "aten::add_", "aten::mul", "aten::div"} & {*work}


@pytest.mark.parametrize("name", NO_EPILOGUES)
def test_look_alikes_keep_their_bias(device, name):
    launched, _ = inferred(NO_EPILOGUES[name], [torch.randn(IMAGE) for _ in range(2)], device)
    assert not any(kernel.is_epilogue for kernel in launched)


def test_an_image_of_odd_size_takes_the_formula(device):
    inferred(EPILOGUES["GLU"], [torch.randn(2, WIDTH, 3, 5) for _ in range(2)], device)


@pytest.mark.parametrize("shape", [(2, WIDTH, 4, 1), (2, WIDTH, 1, 4)])
def test_the_channels_stay_last_in_an_image_of_one_row_or_column(device, shape):
    def function(m, x):
        return m.conv(m.ln(x.movedim(1, -1)).movedim(-1, 1))

    check(function, [shape], device)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("name", ["residual", "after a norm", "GLU"])
def test_convolutions_in_training(device, name, dtype):
    report = check(EPILOGUES[name], [IMAGE, IMAGE], device, dtype)
    assert ("a convolution's bias" in report.places.values()) == (name != "GLU")


def heads(x):
    return x.unflatten(-1, (2, WIDTH // 2)).transpose(1, 2)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x, y: torch.cat([m.ln(x), m.llama(y)], 1),
        lambda m, x, y: torch.cat([m.head(heads(x)), m.head(heads(y))], 2),
    ],
)
def test_norms_write_into_their_concatenation(device, function):
    shapes = [(2, 6, WIDTH), (2, 3, WIDTH)]
    launched, work = inferred(function, [torch.randn(shape) for shape in shapes], device)
    assert len(launched) == 2 and work == ["aten::split_with_sizes"]
    check(function, shapes, device)


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    "function", [lambda m, x, r: r + m.llama(x), lambda m, x, r: F.silu(m.ln(x + m.gamma))]
)
def test_a_residual_after_a_norm_and_a_bias_before_it(device, function, dtype):
    _, work = inferred(function, [torch.randn(X) for _ in range(2)], device, dtype)
    assert "aten::add" not in work
    check(function, [X, X], device, dtype)


def test_a_sum_between_two_norms_goes_to_the_second(device):
    report = check(lambda m, x, r: m.rms(r + m.llama(x)), [X, X], device)
    assert report.fused == {"add_rms_norm": 1}
