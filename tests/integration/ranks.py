"""One rank of the distributed tests: `python -m tests.integration.ranks BACKEND RANK SIZE FILE`.

Each check compares with the same computation on one device.
"""

import copy
import datetime
import functools
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.testing import assert_close

import fusednorm
from fusednorm._build import extension as build
from fusednorm.compat.liger import LigerRMSNorm
from tests.fuse.checks import Layer, count_fused
from tests.integration.calls import as_function, differentiate, small_call
from tests.patch.norms import Llama
from tests.recompute.checks import Stack, assert_changes_nothing
from tests.support import compare
from tests.support.calls import FUSIONS, make_group_call
from tests.support.launches import kernels_must_run


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = fusednorm.LayerNorm(16)
        self.linear = nn.Linear(16, 16)
        self.rms = fusednorm.RMSNorm(16, weight_offset=1.0)
        self.gated = fusednorm.GatedRMSNorm(16, group_size=8)
        self.ada = fusednorm.AdaLayerNorm(16, elementwise_affine=True)

    def forward(self, x):
        normed, summed = self.rms(self.linear(self.layer(x)), x)
        return self.ada(self.gated(normed, summed), summed, x)


def randomised(module, device):
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.to(device)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same_gradients(parallel, single):
    for got, expected in zip(parallel.parameters(), single.parameters(), strict=True):
        assert_close(whole(got.grad), expected.grad)


def assert_data_parallel(parallel, single, mesh):
    x, upstream = torch.randn(2, mesh.size(), 3, 5, 16, device=mesh.device_type)
    with kernels_must_run():
        (parallel(x[dist.get_rank()]) * upstream[dist.get_rank()]).mean().backward()
    (single(x.flatten(0, 1)) * upstream.flatten(0, 1)).mean().backward()
    assert_same_gradients(parallel, single)


def check_ddp(mesh):
    single = randomised(Model(), mesh.device_type)
    assert_data_parallel(nn.parallel.DistributedDataParallel(copy.deepcopy(single)), single, mesh)


def check_fsdp2_from_meta(mesh):
    with torch.device("meta"):
        model = Model()
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
        module.set_force_sum_reduction_for_comms(True)  # In torch 2.8, gloo sums for an average.
    model.to_empty(device=mesh.device_type)
    for module in model.children():
        module.reset_parameters()
    assert torch.equal(whole(model.layer.weight).cpu(), torch.ones(16))
    assert torch.equal(whole(model.rms.weight).cpu(), torch.zeros(16))
    single = randomised(Model(), mesh.device_type)
    state = single.state_dict()
    model.load_state_dict(
        {name: distribute_tensor(state[name], mesh, [Shard(0)]) for name in state}
    )
    assert_data_parallel(model, single, mesh)


def check_fuse_before_or_after_sharding(mesh):
    for wrap in (
        nn.parallel.DistributedDataParallel,
        lambda model: [fully_shard(module, mesh=mesh) for module in (*model, model)][-1],
    ):
        for fuse_first in (True, False):
            single = randomised(nn.Sequential(Layer(16), Layer(16)), mesh.device_type)
            model = copy.deepcopy(single)
            report = fusednorm.fuse(model) if fuse_first else None
            wrapped = wrap(model)
            report = report or fusednorm.fuse(model)
            for module in model.modules():
                getattr(module, "set_force_sum_reduction_for_comms", bool)(True)
            assert_data_parallel(wrapped, single, mesh)
            assert (report.fused, report.missed) == ({"add_rms_norm": 1}, {})


def check_ddp_with_blocks_larger_than_its_first_bucket(mesh):
    model = nn.Sequential(Layer(512), Layer(512)).to(mesh.device_type)
    wrapped, report = nn.parallel.DistributedDataParallel(model), fusednorm.fuse(model)
    for _ in range(3):
        with kernels_must_run() as launches:
            wrapped(torch.randn(3, 512, device=mesh.device_type)).sum().backward()
    assert (count_fused(launches), report.fused_calls, report.patched_calls) == (2, 6, 0)


def check_patch_before_or_after_sharding(mesh):
    device = torch.empty(0, device=mesh.device_type).device
    for shard in (
        lambda model: FullyShardedDataParallel(model, device_id=device, use_orig_params=False),
        lambda model: FullyShardedDataParallel(model, device_id=device, use_orig_params=True),
        lambda model: [fully_shard(module, mesh=mesh) for module in (*model, model)][-1],
    ):
        for patch_first in (True, False):
            single = nn.Sequential(Llama((16,)), nn.Linear(16, 16), nn.LayerNorm(16))
            model = copy.deepcopy(randomised(single, device))
            if patch_first:
                fusednorm.patch(model)
            model = shard(model)
            report = fusednorm.patch(model)
            assert ["[16]" in text for text in report.patched.values()] == [True, True], report
            x = torch.randn(3, 5, 16, device=device).transpose(0, 1)
            with kernels_must_run() as launches:
                assert_close(model(x), single(x))
            assert len(launches) == 2


def check_sequence_parallel(mesh):
    for kind, compiled in ((fusednorm.LayerNorm, False), (fusednorm.RMSNorm, True)):
        single = randomised(kind(16), mesh.device_type)
        parallel = parallelize_module(copy.deepcopy(single), mesh, SequenceParallel())
        if compiled:
            parallel.compile(backend="aot_eager", fullgraph=True)
        x, upstream = torch.randn(2, 3, 8, 16, device=mesh.device_type)
        sharded = distribute_tensor(x, mesh, [Shard(1)]).requires_grad_()
        with kernels_must_run():
            out = parallel(sharded)
        assert out.placements == (Shard(1),)
        with kernels_must_run():
            out.backward(distribute_tensor(upstream, mesh, [Shard(1)]))
        expected = single(x.requires_grad_())
        expected.backward(upstream)
        assert_close((whole(out), whole(sharded.grad)), (expected, x.grad))
        assert_same_gradients(parallel, single)


def check_a_first_block_stays_sharded(mesh):
    x = torch.randn(3, 8, 16, device=mesh.device_type)
    with kernels_must_run():
        outputs = fusednorm.add_rms_norm(distribute_tensor(x, mesh, [Shard(1)]), None, 16)
    assert [out.placements for out in outputs] == [(Shard(1),)] * 2
    assert_close(list(map(whole, outputs)), [fusednorm.rms_norm(x, 16), x])


def check_ligers_norm_gathers_beside_a_plain_weight(mesh):
    single = randomised(LigerRMSNorm(16), mesh.device_type)
    parallel = copy.deepcopy(single)
    x, upstream = torch.randn(2, 3, 8, 16, device=mesh.device_type)
    sharded = distribute_tensor(x, mesh, [Shard(2)]).requires_grad_()
    with kernels_must_run():
        out = parallel(sharded)
    out.backward(distribute_tensor(upstream, mesh, [Shard(2)]))
    expected = single(x.requires_grad_())
    expected.backward(upstream)
    assert_close((out, whole(sharded.grad)), (expected, x.grad))
    assert_same_gradients(parallel, single)


def check_parameter_gradients_stay_partial(mesh):
    for shape in ((16,), (2, 8)):
        norm = fusednorm.LayerNorm(shape).to(mesh.device_type)
        norm = parallelize_module(norm, mesh, SequenceParallel())
        x = distribute_tensor(torch.randn(3, 8, *shape, device=mesh.device_type), mesh, [Shard(1)])
        with CommDebugMode() as communication:
            norm(x).backward(x)
        assert communication.get_total_counts() == 0
        assert norm.weight.grad.placements == norm.bias.grad.placements == (Partial(),)


def check_channels_last_is_kept(mesh):
    x = torch.randn(4, 16, 3, 5, device=mesh.device_type).to(memory_format=torch.channels_last)
    local = x.chunk(mesh.size())[dist.get_rank()]
    sharded = DTensor.from_local(local, mesh, [Shard(0)], shape=x.shape, stride=x.stride())
    out = fusednorm.layer_norm(sharded, 16, dim=1)
    assert out.stride() == out.to_local().stride() == x.stride()
    assert_close(whole(out), fusednorm.layer_norm(x, 16, dim=1))


def assert_sharding_changes_nothing(call, mesh, placement):
    def distributed(*tensors):
        return tuple(whole(out) for out in as_function(call)(*map(distribute, tensors)))

    def distribute(tensor):
        replica = DTensor.from_local(tensor, mesh, [Replicate()])
        if tensor.shape != call.x.shape:
            return replica.redistribute(placements=[Shard(tensor.dim() - 1)])
        if placement.is_partial():
            return DTensor.from_local(tensor / mesh.size(), mesh, [Partial()]) * 1
        return replica.redistribute(placements=[placement])

    upstream = compare.random_upstream(call)
    with kernels_must_run():
        if placement.is_partial():
            results = dict(zip(upstream, distributed(*call.tensors.values()), strict=True))
        else:
            results = differentiate(distributed, call, upstream)
    compare.assert_matches_formula(call, upstream, results)


def check_recomputing_under_ddp_and_fsdp2(mesh):
    """Each layer ends in a norm, whose weight FSDP2 has freed during the next layer's backward."""

    def shard(model):
        return [fully_shard(module, mesh=mesh) for module in (*model.layers, model)][-1]

    def story(switch, wrap, recomputes):
        model, x = Stack.with_input(mesh.device_type, norms_last=True)
        switch(model, recompute=recomputes)
        wrapped = wrap(model)
        for _ in range(2):
            loss = wrapped(x * (1 + dist.get_rank())).square().sum()
            assert model.count_freed() == 4 * recomputes
            loss.backward()
        return [whole(parameter.grad) for parameter in model.parameters()]

    for switch in (fusednorm.patch, fusednorm.fuse):
        for wrap in (nn.parallel.DistributedDataParallel, shard):
            assert_changes_nothing(functools.partial(story, switch, wrap))


def check_every_fusion_under_every_sharding(mesh):
    # Neither the batch nor the length divides evenly between two ranks.
    calls = [small_call(fusion, mesh.device_type, shape=(3, 9, 24)) for fusion in FUSIONS]
    calls.append(small_call("gate_first", mesh.device_type, shape=(3, 9, 24), group_size=8))
    two_dims = {"operands": {"weight": "LC", "bias": "LC"}, "normalized_shape": (9, 24)}
    calls.append(small_call("layer", mesh.device_type, shape=(3, 9, 24), **two_dims))
    for call in calls:
        for placement in (Shard(0), Shard(1), Shard(2), Replicate(), Partial()):
            assert_sharding_changes_nothing(call, mesh, placement)


def check_group_norm_under_every_sharding(mesh):
    operands = ("weight", "bias", "pre_bias", "scale", "shift")
    call = make_group_call((3, 12, 10), 3, torch.float32, mesh.device_type, operands)
    for placement in (Shard(0), Shard(1), Shard(2), Replicate()):
        assert_sharding_changes_nothing(call, mesh, placement)


def check_mixing_plain_tensors_is_refused(mesh):
    x = distribute_tensor(torch.ones(4, 8, device=mesh.device_type), mesh, [Shard(0)])
    with pytest.raises(RuntimeError, match="weight is a plain tensor"):
        fusednorm.rms_norm(x, 8, torch.ones(8, device=mesh.device_type))


def main(backend, rank, size, rendezvous):
    if backend == "nccl":
        torch.cuda.set_device(rank)
        extension = build.get(torch.device("cuda", rank))
    else:
        from tests import emulator

        extension = emulator.load()
        build.install(extension)
    extension.record_launches(True)
    timeout = datetime.timedelta(minutes=3)
    dist.init_process_group(backend, f"file://{rendezvous}", timeout, size, rank)
    mesh = init_device_mesh(extension.device_type, (size,))
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(mesh)
            print("passed", name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
