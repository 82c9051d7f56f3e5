"""Under `cache_prompt`, sampling reads the prompt once, and exactly."""

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModel, LlamaModel

from tests.editflow.builders import CAUSAL_LMS, MASKED_LMS, completions, flow_model, trainer_for
from trl_ext import EditFlowModel
from trl_ext.editflow.sampler.reader import Reader

PROMPTS = torch.tensor([[6, 7, 8, 9, 10, 11], [9, -1, -1, -1, -1, -1], [8, 7, 6, -1, -1, -1], [8, 7, 6, -1, -1, -1]])
CANVAS = torch.tensor([[0, 12, 13, -1], [0, 6, 7, 8], [0, -1, -1, -1], [0, 9, -1, -1]])
WINDOWS = {"mistral": {"sliding_window": 2}, "gemma2": {"sliding_window": 2}, "modernbert": {"local_attention": 4}}
FAMILIES = [family for family in MASKED_LMS + CAUSAL_LMS if family != "esm"]


def cached_model(family="llama", **fields):
    fields |= {"initializer_range": 0.1} | WINDOWS.get(family, {})
    return flow_model(family, cache_prompt=True, backbone_fields=fields)


@pytest.mark.parametrize(("family", "attention"), [(family, None) for family in FAMILIES] + [("llama", "eager")])
@torch.no_grad()
def test_cached_rates_and_logits_are_the_uncached_ones(family, attention):
    model = cached_model(family, attn_implementation=attention)
    real, found = CANVAS >= 0, []
    for use_cache in (True, False):
        reader = Reader(model, PROMPTS, 1.5, use_cache)
        reader.log_rates(CANVAS, torch.zeros(4), torch.ones(4, dtype=torch.bool))
        rates = reader.log_rates(CANVAS, torch.tensor([0.1, 0.3, 0.5, 0.7]), torch.tensor([False, True, False, True]))
        found.append((rates[real], reader.logits(*real.nonzero(as_tuple=True), 2)))
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", WINDOWS)
def test_a_backbone_keeps_its_sliding_window(family):
    model = cached_model(family)
    masked = model(PROMPTS[:1], time=0.3).features  # a prompt of one token has no prefix
    model.config.cache_prompt = False
    torch.testing.assert_close(masked, model(PROMPTS[:1], time=0.3).features)


def test_only_the_prompts_last_token_sees_the_completion_and_the_time():
    model = cached_model()
    first = model(torch.tensor([[6, 7, 8, 9]]), time=0.2, prompt_length=3).features[0]
    for ids, time in [([6, 7, 8, 10], 0.2), ([6, 7, 8, 9], 0.6)]:
        change = (model(torch.tensor([ids]), time=time, prompt_length=3).features[0] - first).abs().amax(1)
        assert (change > 1e-6).tolist() == [False, False, True, True]
    other = model(torch.tensor([[6, 9, 8, 9]]), time=0.2, prompt_length=3).features[0]
    assert ((other - first).abs().amax(1) > 1e-6).all(), "the prompt is read in both directions"


@pytest.mark.parametrize("options", [{"guidance_scale": 1.0}, {"draft_ids": [[7], [], [8, 9], [6]]}])
def test_generate_writes_the_same_and_reads_each_prompt_once(options):
    model, read, written = cached_model(), [], []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0]))
    prompts = torch.cat([torch.full((4, 20), 15), PROMPTS], dim=1)
    options = options | {"steps": 6, "max_new_tokens": 8, "num_return_sequences": 2, "return_dict_in_generate": True}
    for use_cache in (False, True):
        read.clear()
        torch.manual_seed(0)
        written.append(completions(model.generate(prompts.clamp(min=0), prompts >= 0, use_cache=use_cache, **options)))
    assert written[0] == written[1] and any(written[0])
    assert len(read[0]) == 3 + ("guidance_scale" in options), "one for each distinct prompt"
    assert [ids.shape[1] > 9 for ids in read] == [True] + [False] * (len(read) - 1)


@pytest.mark.parametrize("lora", [False, True])
def test_the_setting_is_trained_with_and_saved(lora, tiny_lm_path, tmp_path):
    options = {"peft_config": LoraConfig() if lora else None, "activation_checkpointing": True, "prompt_dropout": 0.5}
    trainer = trainer_for(tiny_lm_path, tmp_path, cache_prompt=True, learning_rate=0.05, **options)
    trainer.train()
    trainer.save_model()
    loaded, inputs = AutoModel.from_pretrained(tmp_path), {"input_ids": PROMPTS[:1], "do_sample": False, "steps": 4}
    assert loaded.config.cache_prompt and trainer_for(str(tmp_path), tmp_path / "more").model.config.cache_prompt
    torch.testing.assert_close(*(m.eval()(PROMPTS[:1], prompt_length=4).features for m in (loaded, trainer.model)))
    assert torch.equal(loaded.generate(**inputs), trainer.model.generate(**inputs, use_cache=False))


def test_a_backbone_that_cannot_be_cached_is_refused(tiny_lm_path, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="depend on the whole row"):
        trainer_for(flow_model("esm"), tmp_path, cache_prompt=True)
    flash = flow_model()
    flash.backbone.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match="attn_implementation='sdpa'"):
        trainer_for(flash, tmp_path, cache_prompt=True)
    forward = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda self, position_ids=None, **kwargs: forward(self, **kwargs))
    cached_model().backbone.config.save_pretrained(tmp_path / "shape")
    with pytest.raises(ValueError, match="reads a cached prompt differently"):
        EditFlowModel.from_backbone(tmp_path / "shape", from_scratch=True, cache_prompt=True)
