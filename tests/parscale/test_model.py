import copy
import math

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from tests import tiny
from tests.parscale.models import CROSS, all_families, both_backends, both_layouts, left_padded, scrambled, tokens
from trl_ext.parscale.streams import merge_streams, replica_rope

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


def naive_logits(model, row):
    """One row through a Llama with no cross attention, with a loop for each stream, head and position."""
    config, backbone, streams = model.config, model.model, []
    for stream in range(config.parscale_n):
        states = backbone.embed_tokens(row)
        cos, sin = backbone.rotary_emb(states, torch.arange(len(row))[None])
        for layer in backbone.layers:
            attention, prefix, normed = layer.self_attn, layer.self_attn.prefix, layer.input_layernorm(states)
            projections = (attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (project(normed).view(1, len(row), -1, 8).transpose(1, 2) for project in projections)
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            output = torch.zeros(len(row), 4, 8)
            for head in range(4):
                slots = prefix.prefix_k[stream, head // 2], prefix.prefix_v[stream, head // 2]
                for t in range(len(row)):
                    query, seen = q[0, head, t], (k[0, head // 2, : t + 1], v[0, head // 2, : t + 1])
                    if config.parscale_prefix_gate:
                        gate = prefix.prefix_gate[stream, head]
                        output[t, head] = attend(query, *seen) + gate * attend(query, *slots)
                    else:
                        output[t, head] = attend(query, *map(torch.cat, zip(slots, seen, strict=True)))
            states = states + attention.o_proj(output.flatten(1))
            states = states + layer.mlp(layer.post_attention_layernorm(states))
        streams.append(backbone.norm(states))
    stacked = torch.stack(streams, dim=-1)
    weights = 0.99 * backbone.aggregate_layer(stacked.flatten(1)).softmax(-1) + 0.01 / config.parscale_n
    return model.lm_head((stacked * weights[:, None]).sum(-1))


def attend(query, keys, values):
    return (keys @ query / math.sqrt(len(query))).softmax(0) @ values


def gradients(model, inputs):
    model.zero_grad()
    model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.requires_grad}


@both_layouts
@both_backends
def test_logits_and_gradients_match_a_naive_reference(gate, backend):
    model, rows = scrambled(backend=backend, parscale_prefix_gate=gate), tokens(length=4)
    fast, naive = model(rows).logits, torch.stack([naive_logits(model, row) for row in rows])
    assert_close(fast, naive, **CLOSE)
    assert_close(*(torch.autograd.grad(x.square().mean(), model.parameters()) for x in (fast, naive)), **CLOSE)


def test_merge_by_hand():
    def score(features):
        assert features.tolist() == [[[1, 10, 2, 20]]]  # the stream index varies fastest
        return torch.tensor([[[math.log(3), 0]]])

    merged = merge_streams(torch.tensor([[[1.0, 2.0]], [[10.0, 20.0]]]), score, num_streams=2, smoothing=0.2)
    assert_close(merged, torch.tensor([[[3.7, 7.4]]]))  # weights 0.8 · (3/4, 1/4) + 0.1


def test_replica_rope_by_hand():
    states = torch.tensor([[1.0, 1.0, 0.0, 0.0]] * 2)
    cos, sin = math.cos, math.sin
    rotated = [[1, 1, 0, 0], [cos(1), cos(0.01), sin(1), sin(0.01)]]
    published = [[1, 1, 0, 0], [cos(1), cos(1), sin(0.01), sin(0.01)]]
    assert_close(replica_rope(states, interleaved_angles=False), torch.tensor(rotated))
    assert_close(replica_rope(states, interleaved_angles=True), torch.tensor(published))


@all_families
@both_layouts
@both_backends
def test_tokens_see_only_their_own_past(family, gate, backend):
    model, rows = scrambled(family, backend, parscale_prefix_gate=gate, **CROSS), tokens()
    logits = model(rows).logits

    changed = rows.clone()
    changed[:, 4] = 1
    assert_close(model(changed).logits[:, :4], logits[:, :4], **CLOSE)
    assert not torch.allclose(model(changed).logits[:, 5:], logits[:, 5:], atol=1e-3)

    inputs = left_padded(rows)
    padded = model(**inputs, position_ids=(inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)).logits
    assert_close(padded[0, 3:], model(rows[:1, 3:]).logits[0], **CLOSE)
    assert_close(padded[1], logits[1], **CLOSE)

    packed = model(rows, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), use_cache=False).logits
    assert_close(packed, torch.cat([logits[:, :3], model(rows[:, 3:]).logits], dim=1), **CLOSE)


@both_layouts
@both_backends
def test_training_without_a_cache_gives_the_cached_logits(gate, backend):
    model, inputs = scrambled(backend=backend, parscale_prefix_gate=gate, **CROSS), left_padded(tokens())
    cache, pieces = DynamicCache(), []
    with torch.no_grad():
        for start, end in [(0, 4), (4, 5), (5, 7)]:
            ids, mask = inputs["input_ids"][:, start:end], inputs["attention_mask"][:, :end]
            pieces.append(model(ids, mask, cache=cache).logits)
    assert cache.get_seq_length() == 7  # the prefix is no part of the cache
    real = inputs["attention_mask"].bool()
    assert_close(model.train()(**inputs, use_cache=False).logits[real], torch.cat(pieces, dim=1)[real], **CLOSE)
    for name, gradient in gradients(model, inputs).items():
        assert gradient.isfinite().all()
        assert "prefix" not in name or gradient.flatten(1).abs().sum(1).min() > 0  # in every stream


@both_layouts
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("pads", [0, 3])
def test_checkpointing_changes_no_gradient(gate, reentrant, pads):
    model, inputs = scrambled(parscale_prefix_gate=gate, **CROSS).train(), left_padded(tokens(), pads)
    if pads:  # also with the base frozen, where reentrant checkpoints see no input that needs a gradient
        model.model.embed_tokens.requires_grad_(False)
    plain, calls = gradients(model, inputs), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[1].cross_replica_attn.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_close(gradients(model, inputs), plain, **CLOSE)
    assert len(calls) == 2  # cross attention is recomputed too


@all_families
def test_other_forms_of_input_and_output(family):
    model, rows = scrambled(family, "eager", **CROSS), tokens()
    expected = model(rows, output_hidden_states=True, output_attentions=True)
    assert_close(model.lm_head(expected.hidden_states[-1]), expected.logits)
    assert expected.hidden_states[0].shape == (6, 7, 32) and expected.attentions[0].shape == (6, 4, 7, 12)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(rows)).logits, expected.logits)
    assert_close(model.model(rows, return_dict=False)[0], expected.hidden_states[-1])
    causal = torch.full((7, 7), -1e9).triu(1)
    for mask in (causal.expand(1, 1, 7, 7), causal.expand(2, 1, 7, 7)):
        assert_close(model(rows, mask).logits, expected.logits)
    assert_close(copy.deepcopy(model)(rows).logits, expected.logits)
    with pytest.raises(ValueError, match="exactly one"):
        model()


@both_layouts
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("pads", [0, 3])
def test_bfloat16_weights_and_autocast_stay_near_float32(gate, device, pads):
    model = scrambled("qwen2", parscale_prefix_gate=gate, **CROSS).to(device)
    inputs = {name: rows.to(device) for name, rows in left_padded(tokens(), pads).items()}
    real = inputs["attention_mask"].bool()
    expected = model(**inputs).logits[real]
    with torch.autocast(device, torch.bfloat16):
        assert_close(model(**inputs).logits[real].float(), expected, atol=0.1, rtol=0.05)
    assert_close(model.bfloat16()(**inputs).logits[real].float(), expected, atol=0.1, rtol=0.05)
    assert all(gradient.isfinite().all() for gradient in gradients(model.train(), inputs).values())


def test_attention_that_was_replaced_as_ulysses_does_is_refused():
    ALL_ATTENTION_FUNCTIONS["sdpa"] = lambda *args, **kwargs: None
    try:
        with pytest.raises(ValueError, match="Ulysses"):
            scrambled()(tokens())
    finally:
        del ALL_ATTENTION_FUNCTIONS["sdpa"]


def test_a_model_built_from_a_config_starts_with_cross_attention_silent():
    layer = tiny.causal_lm("qwen3_parscale", parscale_n=2, **CROSS).model.layers[1]
    assert not layer.cross_replica_attn.o_proj.weight.any()
    assert layer.self_attn.prefix.prefix_k.std().item() == pytest.approx(0.02, rel=0.2)
