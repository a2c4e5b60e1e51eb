"""The copy that gives a patched norm its original's layout."""

import pytest
import torch

from fusednorm._op.copies import contiguous
from tests.support.calls import DTYPES
from tests.support.launches import kernels, recorded_launches


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 9, 7, 40), (1, 3, 5, 6, 33)], ids=str)
def test_our_kernel_transposes_and_the_gradient_passes_through(device, shape, dtype):
    x = torch.randn(shape, device=device).to(dtype).movedim(-1, 1).requires_grad_()
    with recorded_launches() as names:
        copy = contiguous(x)
    assert [kernel.is_copy for kernel in kernels(names)] == [True]
    assert copy.is_contiguous() and torch.equal(copy, x)
    upstream = torch.randn_like(copy)
    assert torch.equal(torch.autograd.grad(copy, x, upstream)[0], upstream)


def test_any_other_tensor_is_copied_as_torch_would(device):
    x = torch.randn(20, 30, 4, device=device)
    assert contiguous(x) is x
    for view in (x[::2], x.mT, x[:1].expand(3, -1, -1), x.double().mT, x[..., 0].t()._neg_view()):
        assert contiguous(view).is_contiguous() and torch.equal(contiguous(view), view)
    batched = torch.vmap(contiguous, in_dims=2)(x)
    assert torch.equal(batched, x.movedim(2, 0))
