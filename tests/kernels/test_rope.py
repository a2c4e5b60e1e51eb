"""A norm, then the rotary position embedding."""

from unittest import mock

import pytest
import torch

import fusednorm
from tests.kernels.test_arguments import assert_refused
from tests.kernels.test_layouts import assert_read_in_place
from tests.support.calls import BF16, DTYPES, FP32, ROPES, Call, make_call, with_heads
from tests.support.compare import assert_same_bits, check, random_upstream, run
from tests.support.families import in_every_family
from tests.support.launches import kernels_must_run
from tests.support.pairs import in_pairs


def packed_heads(device, width, heads_first, table_dtype=BF16, batch=2):
    """Four query heads, packed beside four others, with tables as transformers shapes them."""
    tokens = 512 if device == "cuda" else 5
    x = torch.randn(batch, tokens, 8, width, dtype=BF16, device=device)[:, :, :4]
    cos, sin = torch.randn(2, batch, tokens, 1, width, dtype=table_dtype, device=device)
    weight = torch.randn(width, dtype=BF16, device=device)
    call = Call("rms_norm_rope", {"x": x, "weight": weight, "cos": cos, "sin": sin}, {})
    return call.mapped(lambda t: t.transpose(1, 2), ["x", "cos", "sin"]) if heads_first else call


@in_pairs(
    width=[64, 128, 256],
    table_dtype=[BF16, FP32],
    heads_first=[False, True],
    interleaved=[False, True],
)
def test_packed_heads_are_read_in_place(device, width, table_dtype, heads_first, interleaved):
    call = packed_heads(device, width, heads_first, table_dtype)
    call = call.with_options(interleaved=interleaved)
    outcome = check(call)
    for kernel in (*outcome.forward, outcome.backward[0]):
        assert kernel.rotates and kernel.format == BF16
    assert_read_in_place(call, random_upstream(call))


@pytest.mark.parametrize("heads_first", [False, True])
def test_the_output_keeps_the_order_of_tokens_and_heads(device, heads_first):
    out = check(packed_heads(device, 64, heads_first)).results["out"]
    assert (out.transpose(1, 2) if heads_first else out).is_contiguous()


@pytest.mark.parametrize(
    "index", [(slice(1),), (0,), (0, 0), (0, 0, 0)], ids=["11SD", "1SD", "SD", "D"]
)
def test_tables_of_any_rank_broadcast_over_transposed_heads(device, index):
    call = packed_heads(device, 64, heads_first=True)
    check(call.mapped(lambda t: t[index], ["cos", "sin"]))
    check(call.mapped(lambda t: t[index], ["sin"]).mapped(torch.Tensor.contiguous, ["x"]))


def test_tables_may_broadcast_in_more_patterns_than_the_kernels_address(device):
    cos, sin = torch.randn(2, 2, 1, 2, 1, 2, 16, device=device)
    x = torch.randn(2, 3, 2, 3, 2, 16, device=device)
    check(Call("rms_norm_rope", {"x": x, "cos": cos, "sin": sin}, {}))


@in_pairs(
    fusion=ROPES,
    widths=[
        (128, 64),
        (256, 64),
        (128, 16),
        (128, 8),
        (80, 20),
        (72, 72),
        (120, 120),
        (9, 2),
        (64, 0),
    ],
    dtype=DTYPES,
)
def test_any_even_rotary_width(device, fusion, widths, dtype):
    width, rotary_width = widths
    check(make_call(fusion, (3, 7, width), dtype, device, rotary_width=rotary_width))


@pytest.mark.parametrize("rotary_dim", [64, 32])
@pytest.mark.parametrize("fusion", ROPES)
def test_tables_may_have_one_entry_a_pair(device, fusion, rotary_dim):
    call = make_call(fusion, (2, 5, 64), BF16, device, rotary_width=rotary_dim // 2)
    pairs = call.with_options(rotary_dim=rotary_dim)
    if fusion != "rope_interleaved":
        columns = pairs.mapped(lambda t: torch.cat([t, t], -1), ["cos", "sin"])
    else:
        columns = pairs.mapped(lambda t: t.repeat_interleave(2, -1), ["cos", "sin"])
    upstream = random_upstream(columns)
    assert_same_bits(run(pairs, upstream).results, check(columns, upstream).results)


@pytest.mark.parametrize(
    ("rotary_dim", "message"),
    [
        (None, "rotary_dim=16 if .* a column, or rotary_dim=32 if .* a pair"),
        (24, "needs 24 entries .* or 12"),
        (15, "even"),
        (66, "at most the head's 64"),
        (16.0, "even int"),
    ],
)
def test_narrow_tables_are_never_guessed_at(device, rotary_dim, message):
    call = make_call("rope", (2, 5, 64), BF16, device, rotary_width=16, rotary_dim=rotary_dim)
    with pytest.raises(ValueError, match=message):
        call()


@in_every_family(*ROPES, rounding=["once", "stepwise"])
def test_the_weight_may_be_offset_or_absent(case, rounding):
    check(case.call(BF16, weight_offset=1.0, rounding=rounding))
    check(case.call(BF16, operands={"weight": None}, rounding=rounding))


@pytest.mark.parametrize("fusion", ROPES)
def test_columns_past_the_rotary_width_ignore_the_tables(device, fusion):
    call = make_call(fusion, (2, 3, 80), FP32, device, rotary_width=20)
    upstream = random_upstream(call)
    clean = run(call, upstream).results["out"]
    dirty = run(call.mapped(lambda t: t * torch.nan, ["cos", "sin"]), upstream).results["out"]
    assert dirty[..., :20].isnan().all()
    assert_same_bits({"out": dirty[..., 20:]}, {"out": clean[..., 20:]})


@pytest.mark.parametrize("fusion", ROPES)
def test_tables_that_train_get_their_gradients(device, fusion):
    call = make_call(fusion, (2, 6, 72), BF16, device)
    assert {"d_cos", "d_sin"} <= check(call, wanted=call.tensors).results.keys()


def test_stepwise_is_qwen3s_norm_and_rotation(device):
    qwen3 = pytest.importorskip("transformers.models.qwen3.modeling_qwen3")
    config = qwen3.Qwen3Config(hidden_size=512, num_attention_heads=4, head_dim=128)
    norm = qwen3.Qwen3RMSNorm(128, eps=1e-6).to(device, BF16)
    torch.nn.init.normal_(norm.weight)
    projected = torch.randn(2, 96, 4, 128, dtype=BF16, device=device)
    positions = torch.randint(30000, (2, 96), device=device)
    cos, sin = qwen3.Qwen3RotaryEmbedding(config).to(device)(projected, positions)
    with torch.no_grad():
        normed = norm(projected).transpose(1, 2)
        expected, _ = qwen3.apply_rotary_pos_emb(normed, normed, cos, sin)

    tensors = {"x": projected.transpose(1, 2), "weight": norm.weight.detach()}
    tensors |= {"cos": cos.unsqueeze(1), "sin": sin.unsqueeze(1)}
    out = check(Call("rms_norm_rope", tensors, {"eps": 1e-6, "rounding": "stepwise"})).results[
        "out"
    ]
    assert (out.dtype, out.stride()) == (expected.dtype, expected.stride())
    assert (out == expected).double().mean() >= 0.999


def test_interleaved_is_fluxs_rotation(device):
    embeddings = pytest.importorskip("diffusers.models.embeddings")
    x = torch.randn(2, 96, 4, 128, dtype=BF16, device=device)
    cos, sin = (t.to(device) for t in embeddings.get_1d_rotary_pos_embed(128, 96, use_real=True))
    normed = torch.nn.functional.rms_norm(x.float(), (128,), eps=1e-6)
    expected = embeddings.apply_rotary_emb(normed, (cos, sin), sequence_dim=1).to(BF16)
    with kernels_must_run():
        out = fusednorm.rms_norm_rope(x, None, cos[:, None], sin[:, None], 1e-6, interleaved=True)
    assert (out == expected).double().mean() >= 0.999


@pytest.mark.parametrize("shape", [(2, 1, 33), (2, 1, 66), (3, 1, 64), (1, 2, 6, 64), ()], ids=str)
def test_tables_that_do_not_fit(device, shape):
    call = make_call("rope", (2, 6, 64), BF16, device)
    assert_refused(
        call.mapped(lambda t: t.new_ones(shape), ["cos", "sin"]), "cos", str(list(shape))
    )


@pytest.mark.parametrize("across", [False, True])
@in_pairs(
    fusion=ROPES,
    sizes=[
        (12, 128, 128),
        (5, 96, 96),
        (40, 80, 32),
        (3, 72, 72),
        (5, 9, 6),
        (1, 64, 64),
        (150, 128, 128),
    ],
    dtype=DTYPES,
)
def test_heads_share_statistics_or_have_their_own_parameters(device, fusion, sizes, dtype, across):
    heads, size, rotary_width = sizes
    call = make_call(fusion, (2, 2, heads * size), dtype, device, rotary_width=rotary_width)
    outcome = check(with_heads(call, heads, across))
    assert outcome.forward[0].is_unaligned == (size == 9)


@in_every_family(*ROPES, combined=True, rounding=["once", "stepwise"])
def test_heads_in_every_family(case, rounding):
    batch, length, width = case.shape
    call = case.call(BF16, (batch, length, width + -width % 5), rounding=rounding)
    check(with_heads(call, 5, across=True))


@pytest.mark.parametrize("contiguous", [False, True])
def test_parameters_broadcast_over_heads_that_come_first(device, contiguous):
    call = with_heads(make_call("rope_layer", (2, 4, 4 * 32), BF16, device), 4, across=False)
    call = call.mapped(lambda t: t.transpose(1, 2), ["x", "cos", "sin"])
    call = call.mapped(lambda t: t[:, None], ["weight", "bias"])
    call = call.mapped(torch.Tensor.contiguous) if contiguous else call
    check(call)
    check(call.mapped(lambda t: t[0, 0], ["bias"]))
    check(call.mapped(lambda t: t[0, 0], ["weight"]))


def test_heads_that_do_not_fit(device):
    across, each = (
        with_heads(make_call("rope_layer", (2, 6, 64), BF16, device), 4, across)
        for across in (True, False)
    )
    assert_refused(across.mapped(lambda t: t.expand(2, 6, 4, 16), ["cos"]), "across_heads")
    assert_refused(across.with_tensors(weight=each.tensors["weight"]), "weight", "[64]")
    assert_refused(each.mapped(lambda t: t[:3], ["weight"]), "weight", "[3, 16]")
    assert_refused(each.mapped(lambda t: t.expand(6, 4, 16), ["bias"]), "bias", "head to head")


def attention_inputs(run_attention, module, name):
    """The queries that a model's own code hands to attention."""
    seen = []

    def record(*arguments, **options):
        seen.extend(a for a in (*arguments, *options.values()) if isinstance(a, torch.Tensor))
        raise StopIteration

    with mock.patch.object(module, name, record), torch.no_grad(), pytest.raises(StopIteration):
        run_attention()
    return seen[0]


def randomised(module, device):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module.to(device).requires_grad_(False)


def test_across_heads_is_wans_norm_and_rotation(device):
    wan = pytest.importorskip("diffusers.models.transformers.transformer_wan")
    attention = randomised(wan.WanAttention(384, 3, 128, processor=wan.WanAttnProcessor()), device)
    video = torch.empty(1, 4, 2, 4, 6, device=device)
    cos, sin = wan.WanRotaryPosEmbed(128, (1, 1, 1), 32).to(device)(video)
    x = torch.randn(2, 48, 384, device=device)
    expected = attention_inputs(
        lambda: attention(x, rotary_emb=(cos, sin)), wan, "dispatch_attention_fn"
    )
    q, norm = attention.to_q(x).unflatten(-1, (3, 128)), attention.norm_q
    with kernels_must_run():
        out = fusednorm.rms_norm_rope(
            q, norm.weight, cos.float(), sin.float(), norm.eps, interleaved=True, across_heads=True
        )
    torch.testing.assert_close(out, expected)


@pytest.mark.parametrize("model", ["Olmo2", "Cohere", "Persimmon"])
def test_other_forms_are_transformers_norms_and_rotations(device, model):
    source = pytest.importorskip(f"transformers.models.{model.lower()}.modeling_{model.lower()}")
    config = getattr(source, f"{model}Config")(
        hidden_size=256, num_attention_heads=4, num_key_value_heads=4, use_qk_norm=True
    )
    config._attn_implementation = "eager"
    attention = randomised(getattr(source, f"{model}Attention")(config, 0), device)
    x, positions = torch.randn(2, 9, 256, device=device), torch.randint(99, (2, 9), device=device)
    tables = getattr(source, f"{model}RotaryEmbedding")(config).to(device)(x, positions)
    expected = attention_inputs(
        lambda: attention(x, position_embeddings=tables, attention_mask=None),
        source,
        "eager_attention_forward",
    ).transpose(1, 2)
    cos, sin = (table[:, :, None] for table in tables)
    if model == "Persimmon":  # A LayerNorm with a bias, and half of each head rotated.
        q, norm = (
            attention.query_key_value(x).view(2, 9, 4, 3, 64)[..., 0, :],
            attention.q_layernorm,
        )
        tensors, options = {"bias": norm.bias}, {"eps": norm.eps, "rotary_dim": 32}
    else:
        q, norm = attention.q_proj(x).view(2, 9, 4, 64), attention.q_norm
        form = "across_heads" if model == "Olmo2" else "interleaved"  # Cohere's weight is [H, D].
        tensors, options = {}, {"eps": norm.variance_epsilon, form: True}
    tensors = {"x": q, "weight": norm.weight.data, "cos": cos, "sin": sin} | tensors
    call = Call("rms_norm_rope" if model == "Olmo2" else "layer_norm_rope", tensors, options)
    torch.testing.assert_close(check(call).results["out"], expected)
