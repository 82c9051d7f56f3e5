"""`generate` takes what transformers' own takes, and spends no pass that it can spare."""

import warnings

import pytest
import torch
from transformers import AutoModel

from tests.editflow.builders import completions, flow_model, trainer_for

PROMPTS = torch.tensor([[6, 7, 8], [9, 0, 0]])


def write(model, prompts=PROMPTS, seed=None, **options):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    options = {"steps": 8, "max_new_tokens": 12, "generator": generator} | options
    return model.generate(prompts, prompts != 0, return_dict_in_generate=True, **options)


def rows_read(model):
    counts = []
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


@pytest.mark.parametrize(("source", "options"), [("random", {"top_k": 5}), ("empty", {"corrector": 1.0})])
def test_a_generator_is_the_only_source_of_randomness(source, options):
    model = flow_model(rates=[0.1, 0.1, 0.5], source=source, source_length=4)
    state = torch.get_rng_state()
    first, again, other = (completions(write(model, seed=seed, **options)) for seed in (1, 1, 2))
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


def test_each_prompts_samples_stand_together():
    model = flow_model(source="random", source_length=4)
    output = write(model, seed=0, num_return_sequences=3, do_sample=True, num_beams=1, use_cache=True)
    assert torch.equal(output.sequences, write(model, PROMPTS.repeat_interleave(3, 0), seed=0).sequences)
    assert len(set(map(tuple, completions(output)))) == 6


def test_without_sampling_a_prompt_gets_one_completion_in_any_batch():
    model = flow_model("bert", source="random", source_length=4)
    together = completions(write(model, do_sample=False))
    assert together == [completions(write(model, row[row != 0][None], do_sample=False))[0] for row in PROMPTS]
    assert together[0] != together[1]


def test_guidance_warns_unless_the_model_was_trained_without_prompts_too(tiny_lm_path, tmp_path):
    for dropout in (0.0, 0.1):
        trainer_for(tiny_lm_path, tmp_path, prompt_dropout=dropout).save_model()
        model = AutoModel.from_pretrained(tmp_path)
        with warnings.catch_warnings(record=True, action="always") as caught:
            write(model, guidance_scale=1.0)
        assert any("without `prompt_dropout`" in str(warning.message) for warning in caught) == (dropout == 0)


def test_a_row_that_is_full_or_revised_gets_no_more_passes():
    model = flow_model(rates=[0, 0, 20])
    counts = rows_read(model)
    assert write(model, steps=50, max_new_tokens=3, time_grid="uniform", seed=0).completion_mask.all()
    assert len(counts) < 12
    model = flow_model(rates=[0, 0.9, 0])
    counts = rows_read(model)
    write(model, draft_ids=[[], [7]], greedy=True)
    assert counts == [2, 1]


@pytest.mark.parametrize("guidance", [0.0, 1.0])
def test_reused_rates_give_the_same_samples_when_time_does_not_matter(guidance):
    model = flow_model(source="masks", source_length=3)
    model.conditioning.weight.data[:, :-1] = 0
    model.rate_head.bias.data.fill_(-3)
    counts, options = rows_read(model), {"steps": 64, "seed": 0, "num_return_sequences": 3, "guidance_scale": guidance}
    reused, spent = completions(write(model, **options)), sum(counts)
    assert reused == completions(write(model, reuse_rates=False, **options))
    assert spent < (sum(counts) - spent) * 0.9
