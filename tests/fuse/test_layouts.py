"""Between norms and convolutions the channels stay last, and no other code can tell."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusednorm
from fusednorm._fuse import layout
from tests.fuse.checks import Block, assert_no_worse, fused_and_original

WIDTH = 16
FORMATS = {2: torch.channels_last, 3: torch.channels_last_3d}

NORMS = [F.group_norm, fusednorm.group_norm]
BOTH = {"group_norm": 2}


class Residual(nn.Module):
    def __init__(self, rank=2, groups=1, leaks=False, norm=F.group_norm):
        super().__init__()
        convolution = nn.Conv2d if rank == 2 else nn.Conv3d
        self.first = convolution(WIDTH, WIDTH, 3, padding=1, groups=groups)
        self.second = convolution(WIDTH, WIDTH, 3, groups=groups)
        self.weight = nn.Parameter(torch.ones(WIDTH))
        self.padding, self.leaks, self.norm = (1, 1) * rank, leaks, norm

    def forward(self, x):
        first = F.silu(self.norm(x, 4, self.weight))
        second = F.dropout(F.silu(self.norm(self.first(first), 4, self.weight)), 0.0)
        out = self.second(F.pad(second, self.padding))
        seen = (first, second) if self.leaks else ()
        return x + out, *seen


@pytest.fixture
def converted(monkeypatch):
    """For each converted convolution, whether it hands its channels-last result on as it is."""
    found, convert = [], layout._channels_last

    def spy(convolve, order):
        found.append(order is None)
        return convert(convolve, order)

    monkeypatch.setattr(layout, "_channels_last", spy)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return found


def run(block, device, rank=2, is_last=False, **options):
    x = torch.randn(2, WIDTH, *[6] * rank, device=device)
    if is_last:
        block, x = (each.to(memory_format=FORMATS[rank]) for each in (block, x))
    fused, original, report = fused_and_original(block, device, **options)
    assert_no_worse(fused, original, [x])
    return report.fused


@pytest.mark.parametrize("rank", [2, 3])
def test_inductor_converts_a_contiguous_block_inside(device, converted, rank):
    assert run(Residual(rank), device, rank, inductor=True) == BOTH
    assert converted == [True, False]


@pytest.mark.parametrize("norm", NORMS)
def test_a_channels_last_block_stays_so(device, converted, norm):
    assert run(Residual(norm=norm), device, is_last=True) == BOTH
    assert converted == [True, True]


def test_a_contiguous_block_is_not_converted_without_inductor(device, converted):
    assert run(Residual(), device) == BOTH
    assert not converted


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("changes", [{"leaks": True}, {"groups": 4}])
def test_other_readers_see_the_originals_strides(device, converted, changes, norm):
    run(Residual(norm=norm, **changes), device, is_last=True)
    assert not converted


def test_inductor_leaves_a_block_whose_norms_are_read_again(device, converted):
    assert run(Residual(leaks=True), device, inductor=True) == BOTH
    assert not converted


VIEWS = {
    "channels last": lambda x: x.movedim(-1, 1),
    "sliced": lambda x: x.movedim(-1, 1)[:, :, ::2],
    "three dimensions": lambda x: x[:, 0].mT,
    "a column": lambda x: x[:, 0].mT.unsqueeze(-1),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("norm", [lambda m, x: m.gn(x), lambda m, x: F.group_norm(x, 4)])
def test_a_group_norm_has_torchs_strides(device, norm, view):
    block = Block(lambda m, x: F.silu(norm(m, VIEWS[view](x))), WIDTH)
    fused, original, _ = fused_and_original(block, device)
    x = torch.randn(2, 6, 10, WIDTH, device=device)
    assert fused(x).stride() == original(x).stride()


def test_a_converted_convolution_of_one_position_has_its_own_strides(device, converted):
    block = Block(lambda m, x: m.conv(F.silu(m.gn(x))), WIDTH)
    fused, original, _ = fused_and_original(block, device, inductor=True)
    x = torch.randn(2, WIDTH, 1, 1, device=device)
    assert fused(x).stride() == original(x).stride()
    assert converted == [False]
