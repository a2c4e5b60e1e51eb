"""Real libraries' hooks, wrappers, adapters and kernels leave a model's fusions in place."""

import contextlib
import copy
import functools
import gc
import random
from collections import Counter

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    apply_activation_checkpointing,
)

import fusednorm
from tests.fuse import models
from tests.fuse.checks import assert_agree, assert_same_story, count_fused
from tests.fuse.models import language
from tests.support.launches import kernels, recorded_launches

qwen3 = functools.partial(language, "qwen3")


def stages(names):
    """Counts the stages that ran beside a norm."""
    stages = ("add", "rotate", "modulate", "activate")
    names = [kernel.name for kernel in kernels(names) if not kernel.has_no_norm]
    return +Counter({stage: count_fused(names, stage) for stage in stages})


def step(model, inputs, trains=True):
    """The results, and the stages of the kernels that forward and any recomputation launched."""
    torch.manual_seed(1)
    model.zero_grad()
    with recorded_launches() as names, torch.set_grad_enabled(trains):
        out = models.output_of(model, inputs)
        if trains:
            models.backward(out)
    return (out, trains and models.gradients(model)), stages(names)


def bare_stages(build, device):
    model, inputs = models.on_device(build, device)
    fusednorm.fuse(model)
    step(model, inputs, trains=False)
    found = step(model, inputs, trains=False)[1]
    assert found
    return found


def set_up_twice(build, set_up, device, fuses_first):
    """(fused, stock, inputs, report). `set_up` may return a wrapper."""
    (fused, inputs), (stock, _) = (models.on_device(build, device) for _ in range(2))
    if fuses_first:
        report = fusednorm.fuse(fused)
        step(fused, inputs, trains=False)
    pair = []
    for model in (fused, stock):
        torch.manual_seed(2)
        pair.append(set_up(model) or model)
    return *pair, inputs, report if fuses_first else fusednorm.fuse(pair[0])


def assert_stays_fused(fused, stock, inputs, expected, trains=True):
    wanted, _ = step(stock, inputs, trains)
    for _ in range(3):
        got, launched = step(fused, inputs, trains)
        assert_agree(got, wanted)
    assert launched == expected


def device_of(model):
    return next(model.parameters()).device


def offload_leaves(model):
    model.enable_group_offload(device_of(model), offload_type="leaf_level")


def offload_in_sequence(model):
    pytest.importorskip("accelerate").cpu_offload(model, device_of(model))


def store_in_fp8(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def add_and_remove_hooks(model):
    hooks = pytest.importorskip("diffusers.hooks")
    for module in model.modules():
        registry = hooks.HookRegistry.check_if_exists_or_initialize(module)
        registry.register_hook(hooks.ModelHook(), "idle")
        registry.remove_hook("idle", recurse=False)


def quantise(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def adapters(**options):
    def set_up(model):
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    return set_up


def output_hidden_states(model):
    model.config.output_hidden_states = True


def output_router_logits(model):
    model.config.output_router_logits = True


def ligers_kernels(model):
    liger = pytest.importorskip("liger_kernel.transformers")
    for layer in model.model.layers:
        layer.mlp.__class__ = liger.LigerSwiGLUMLP


def experts():
    return language("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


# Each has a model, what is done to it, and whether it can still train.
SET_UPS = {
    "leaf offloading": (models.wan, offload_leaves, False),
    "sequential offloading": (models.flux, offload_in_sequence, False),
    "layerwise casting": (models.wan, store_in_fp8, False),
    "removed hooks": (models.wan, add_and_remove_hooks, True),
    "torchao": (qwen3, quantise, False),
    "LoRA": (qwen3, adapters(lora_dropout=0.1), True),
    "DoRA": (qwen3, adapters(use_dora=True), True),
    "hidden states": (qwen3, output_hidden_states, True),
    "router logits": (experts, output_router_logits, True),
    "Liger": pytest.param(qwen3, ligers_kernels, True, marks=pytest.mark.gpu),
}


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize(("build", "set_up", "trains"), SET_UPS.values(), ids=SET_UPS)
def test_a_set_up_keeps_every_fusion(device, build, set_up, trains, fuses_first):
    fused, stock, inputs, _ = set_up_twice(build, set_up, device, fuses_first)
    assert_stays_fused(fused, stock, inputs, bare_stages(build, device), trains)


@pytest.mark.gpu
def test_ligers_rotation_costs_only_its_own_place(device, monkeypatch):
    liger = pytest.importorskip("liger_kernel.transformers")
    fused, stock, inputs, _ = set_up_twice(qwen3, ligers_kernels, device, fuses_first=True)
    name = f"{type(fused).__module__}.apply_rotary_pos_emb"
    monkeypatch.setattr(name, liger.liger_rotary_pos_emb)
    assert_stays_fused(fused, stock, inputs, {"add": 2})


def bytes_kept(model, inputs):
    """Of the tensors that a forward pass hands to autograd outside of any checkpoint."""
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        out = models.output_of(model, inputs)
    for parameter in model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    assert out.requires_grad
    return sum(sizes.values())


def checkpoints(reentrant):
    options = {"use_reentrant": reentrant}
    return lambda model: model.train().gradient_checkpointing_enable(options)


def wrap_layers(model):
    layers = set(model.model.layers)
    apply_activation_checkpointing(model, check_fn=layers.__contains__)


deep_qwen3 = functools.partial(qwen3, num_hidden_layers=4, use_cache=False)
CHECKPOINTS = {
    "transformers": (deep_qwen3, checkpoints(reentrant=False)),
    "transformers, reentrant": (deep_qwen3, checkpoints(reentrant=True)),
    "Bloom's dropout": (lambda: language("bloom", hidden_dropout=0.1), checkpoints(reentrant=True)),
    "GPT-2's dropout": (lambda: language("gpt2", n_inner=96), checkpoints(reentrant=True)),
    "checkpoint_wrapper": (deep_qwen3, wrap_layers),
    "diffusers": (models.wan, lambda model: model.enable_gradient_checkpointing()),
}


@pytest.mark.parametrize("fuses_first", [False, True])
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpointing_keeps_its_saving_and_both_passes_run_fused(device, name, fuses_first):
    build, set_up = CHECKPOINTS[name]
    fused, stock, inputs, _ = set_up_twice(build, set_up, device, fuses_first)
    unchecked = bytes_kept(*models.on_device(build, device))
    assert bytes_kept(fused, inputs) <= bytes_kept(stock, inputs) < unchecked / 2
    twice = Counter({stage: 2 * count for stage, count in bare_stages(build, device).items()})
    assert_stays_fused(fused, stock, inputs, twice - Counter(modulate=build is models.wan))


def test_hidden_states_are_asked_for_between_the_passes(device):
    fused, stock, inputs, _ = set_up_twice(deep_qwen3, checkpoints(False), device, True)

    def story(model):
        out = models.output_of(model, inputs)
        with torch.no_grad():
            states = model(**inputs, output_hidden_states=True).hidden_states
        models.backward(out)
        return states, models.gradients(model)

    assert_same_story(fused, stock, story)


def first_block_cache(model):
    model.enable_cache(pytest.importorskip("diffusers").FirstBlockCacheConfig(threshold=0.0))


def skip_a_layer(model):
    diffusers = pytest.importorskip("diffusers")
    diffusers.apply_layer_skip(model, diffusers.LayerSkipConfig([1], fqn="transformer_blocks"))


@pytest.mark.parametrize("set_up", [first_block_cache, skip_a_layer])
def test_diffusers_finds_its_blocks_by_their_classes(device, set_up):
    fused, stock, inputs, report = set_up_twice(lambda: models.flux(2), set_up, device, True)

    def story(model):
        with model.cache_context("one"), torch.no_grad():
            return models.output_of(model, inputs)

    before = report.fused_calls
    assert_same_story(fused, stock, story)
    assert report.fused_calls > before


@pytest.mark.parametrize("repeated", [False, True])
@pytest.mark.parametrize("build", [models.flux, models.wan])
def test_a_fused_model_compiles_into_one_graph(device, build, repeated):
    def compiled(model):
        method = model.compile_repeated_blocks if repeated else model.compile
        method(fullgraph=True, backend="eager")

    fused, stock, inputs, _ = set_up_twice(build, compiled, device, fuses_first=True)
    with recorded_launches() as names:
        got = step(fused, inputs, trains=False)[0]
    assert_agree(got, step(stock, inputs, trains=False)[0])
    assert not stages(names)
    torch.compiler.reset()


@pytest.mark.parametrize("build", [models.dc_ae, models.mochi_decoder, models.wan_vae])
def test_an_autoencoder_is_fused(device, build):
    fused, stock, inputs, report = set_up_twice(build, torch.nn.Module.eval, device, False)
    for _ in range(2):
        assert_agree(*(step(model, inputs, trains=False)[0] for model in (fused, stock)))
    assert report.fused and report.fused_calls > report.patched_calls


def test_frames_tiles_and_resolutions_need_no_new_programs(device, programs):
    fused, stock, _, report = set_up_twice(models.wan_vae, torch.nn.Module.eval, device, False)

    def decode(frames, height, width):
        z, before = torch.randn(1, 4, frames, height, width, device=device), report.fused_calls
        with torch.no_grad():
            assert_agree(fused.decode(z).sample, stock.decode(z).sample)
        assert report.fused_calls > before

    for _ in range(2):
        decode(4, 5, 6)
    learned = len(programs)
    for size in [(2, 5, 5), (1, 7, 5), (2, 6, 9), (3, 8, 6)]:
        decode(*size)
    for model in (fused, stock):
        model.enable_tiling(28, 28, 24, 24)
    decode(2, 12, 11)
    assert len(programs) == learned


def test_a_server_stops_capturing_and_goes_on_fusing(device, programs):
    peft, choose = pytest.importorskip("peft"), random.Random(0)
    model, _ = models.on_device(functools.partial(qwen3, num_hidden_layers=1), device)
    fusednorm.fuse(model.eval())
    for request in range(200):
        if request % 10 == 0:
            targets = ["q_proj", "k_proj", "o_proj"]
            config = peft.LoraConfig(r=request // 10 + 1, target_modules=targets)
            model.add_adapter(config, f"adapter_{request}")
        if request == 100:
            programs.clear()
        ids = torch.randint(64, (choose.randint(1, 4), choose.randint(2, 40)), device=device)
        assert step(model, {"input_ids": ids}, trains=False)[1] == {"add": 1, "rotate": 1}
    assert not programs


def test_a_training_run_with_a_cache_and_changing_inputs(device):
    fused, stock, _, _ = set_up_twice(qwen3, torch.nn.Module.train, device, fuses_first=False)
    choose = random.Random(0)
    for _ in range(12):
        ids = torch.randint(1, 64, (choose.randint(1, 3), choose.randint(2, 12)), device=device)
        mask = choose.choice([None, torch.ones_like(ids).tril(ids.shape[1] - 2)])
        inputs, trains = {"input_ids": ids, "attention_mask": mask}, choose.random() < 0.7
        got, launched = step(fused.train(trains), inputs, trains)
        assert_agree(got, step(stock.train(trains), inputs, trains)[0])
        assert launched == {"add": 2, "rotate": 2}


def test_a_drop_path_rate_for_each_layer(device):
    def build():
        options = {"depth": 10, "img_size": 32, "embed_dim": 48, "drop_path_rate": 0.5}
        model = pytest.importorskip("timm").create_model("vit_tiny_patch16_224", **options)
        return model, {"x": torch.randn(4, 3, 32, 32)}

    fused, stock, inputs, _ = set_up_twice(build, torch.nn.Module.train, device, False)
    assert_stays_fused(fused, stock, inputs, {"add": 10, "modulate": 9})


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation_needs_no_more_programs_for_more_layers(device, programs, cache):
    counts = []
    for depth in (2, 12):
        build = functools.partial(qwen3, num_hidden_layers=depth)
        fused, stock, _, report = set_up_twice(build, torch.nn.Module.eval, device, False)
        programs.clear()
        for shape in [(2, 9), (2, 5), (1, 7)]:
            options = {"do_sample": False, "max_new_tokens": 3, "disable_compile": True}
            options |= {"input_ids": torch.randint(1, 64, shape, device=device)}
            options |= {"cache_implementation": cache}
            assert torch.equal(fused.generate(**options), stock.generate(**options))
        assert report.fused["qk_norm_rope"] == 1
        counts.append(len(programs))
    assert counts[0] == counts[1]


def test_a_prefill_marks_a_static_cache_for_cuda_graphs(device):
    transformers = pytest.importorskip("transformers")
    fused, stock, inputs, report = set_up_twice(qwen3, torch.nn.Module.eval, device, False)

    def marks(model):
        cache = transformers.StaticCache(config=model.config, max_cache_len=16)
        with torch.no_grad():
            model(**inputs, past_key_values=cache)
        return [vars(layer.keys) for layer in cache.layers]

    assert marks(fused) == marks(stock) != [{}, {}]
    assert report.fused_calls


@contextlib.contextmanager
def peak_bytes():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, peak = torch.cuda.memory_allocated(), []
    yield peak
    peak.append(torch.cuda.max_memory_allocated() - before)


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_the_first_call_needs_no_more_memory_than_stock(device, trains):
    build = functools.partial(qwen3, hidden_size=1024, intermediate_size=2048, head_dim=128)
    stock, _ = models.on_device(build, device)
    inputs = {"input_ids": torch.randint(1, 64, (8, 1024), device=device), "use_cache": False}
    step(fused := copy.deepcopy(stock), inputs, trains)  # This allocates cuBLAS's workspaces.
    fusednorm.fuse(fused)
    peaks = []
    for model in (fused, stock):
        model.zero_grad()
        with peak_bytes() as peak:
            step(model, inputs, trains)
        peaks += peak
    assert peaks[0] <= 1.1 * peaks[1]
