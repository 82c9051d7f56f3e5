"""Packed rows give the states and gradients of padded ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import tiny
from tests.rollout import naive, toy
from trl_ext.models.packing import left_padded, pack
from trl_ext.models.readers import PackingReader
from trl_ext.rollout.sequences import Sequences, hidden_states

TOKENS = st.lists(st.integers(6, 8), max_size=9)
MODELS = [tiny.causal_lm(family, initializer_range=0.2) for family in ("llama", "gpt2", "qwen3")]


def test_the_shared_start_is_read_once_for_each_packed_row():
    ids = torch.tensor([[5, 6, 7, 8, 9], [5, 6, 1, 0, 0], [5, 6, 2, 3, 0]])
    packed = pack(ids, torch.tensor([5, 3, 4]), hidden_size=16)
    assert packed.inputs["input_ids"].tolist() == [[5, 6, 7, 8, 9, 2, 3, 1]]
    assert packed.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2, 3, 2]]
    assert packed.inputs["attention_mask"][0, 0, 6].tolist() == [1, 1, 0, 0, 0, 1, 1, 0]
    assert pack(torch.tensor([[1, 2], [3, 4]]), torch.tensor([2, 2]), 16) is None


@given(st.sampled_from(MODELS), TOKENS, st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=6))
def test_states_and_gradients_equal_those_of_each_row_alone(model, start, rows):
    prompts, completions = [[9, *start, *own] for own, _ in rows], [[*answer, 1] for _, answer in rows]
    expected = naive.states(model, prompts, completions)
    found = hidden_states(model, Sequences.joined(prompts, completions, "cpu").batch(), packs=True)
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    weight = model.get_input_embeddings().weight
    gradients = (torch.autograd.grad(states[:, :5].square().sum(), weight)[0] for states in (found, expected))
    assert_close(*gradients, atol=1e-2, rtol=1e-3)
    with torch.no_grad():
        reader = PackingReader(model)
        both = torch.cat(
            [reader.start(*left_padded(prompts, "cpu"), 2), reader.read(torch.full((len(rows), 1), 7))], 1
        )
        assert_close(both.flatten(0, 1), naive.states(model, prompts, [[7, 1]] * len(rows)), atol=1e-4, rtol=1e-4)


def test_it_is_used_on_a_cpu_and_refused_where_it_cannot_be(either):
    assert either()._policy.route.reader is PackingReader
    assert either(pack_rollouts=False)._policy.route.reader is not PackingReader
    with pytest.raises(ValueError, match="pack_rollouts=True"):
        either(model=tiny.causal_lm("mistral", sliding_window=4), pack_rollouts=True)


def test_truncated_sampling_in_ppo(ppo):
    model = tiny.causal_lm(initializer_range=0.3)
    run = toy.Recorder(ppo(model=model, top_k=3, top_p=0.8, temperature=0.7, learning_rate=0.0))
    prompts, completions = run.rows()
    logits = naive.logits(model, prompts, completions, 16) / 0.7
    whole, cut = naive.picked(logits, completions), naive.picked(naive.truncated(logits, 3, 0.8), completions)
    known = {name: values[run.buffer.mask] for name, values in run.buffer.per_token.items()}
    assert cut.isfinite().all() and run.log["clip_ratio/region_mean"] == 0
    expected = naive.whitened(known["returns"] - known["old_values"]) * (whole - cut).exp()
    assert_close(known["advantages"], expected, atol=1e-4, rtol=1e-3)
