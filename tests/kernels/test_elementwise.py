"""The kernels that finish a convolution, and that add gradients in fp32."""

import pytest
import torch

from tests.support import elementwise
from tests.support.calls import BF16, DTYPES, FP16
from tests.support.launches import compiled_kernels, recorded_launches


@pytest.mark.parametrize("dtype", DTYPES)
def test_epilogues(extension, dtype):
    own = {k.name for k in compiled_kernels(extension) if k.is_epilogue and k.format == dtype}
    assert set(elementwise.check_epilogues(extension, dtype)) == own


@pytest.mark.parametrize("dtype", [FP16, BF16])
def test_wide_sums(extension, dtype):
    assert len(elementwise.check_wide_sums(extension, dtype)) == 7


def test_tensors_that_are_no_runs_of_vectors_are_declined(extension, device):
    x, bias = torch.randn(2, 16, 8, 8, device=device), torch.randn(16, device=device)
    shifted = torch.randn(x.numel() + 1, device=device)[1:].view_as(x)
    for tensors in (
        (x[:, :, ::2], bias, None),
        (shifted, bias, None),
        (x[..., :3, :3].contiguous(), bias, None),
        (x, bias[:8], None),
        (x, bias.half(), None),
        (x, bias, x.mT),
        (x, bias, x[:1]),
    ):
        assert extension.finish_convolution(*tensors, "none", 0.0, None) is None


def test_other_gradients_are_added_in_fp32_by_torch(extension, device):
    x = torch.randn(8, 8, device=device).bfloat16()
    for terms in ([x, x.mT], [x[:3, :3], x[1:4, :3]], [x] * 9):
        with recorded_launches() as names:
            found = elementwise.wide_sum(extension, terms)
        assert not names and torch.equal(found, sum(term.float() for term in terms))
