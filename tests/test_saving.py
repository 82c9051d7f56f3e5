"""Merging keeps what was trained. A user's own script saves a whole model from shards."""

from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tests import tiny, wrappers
from tests.launch import run_script
from trl_ext import merge_adapter
from trl_ext.backdoor.record import RECORD_NAME

IDS = torch.tensor([[6, 7, 8, 9, 10]])


def saved_adapter(folder, base, size=0.1, **lora):
    """Save the base and an adapter of it, and return the adapter's logits."""
    model = AutoModelForCausalLM.from_pretrained(tiny.save(base, folder / "base"), dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **{"target_modules": "all-linear"} | lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn_like(weight)
    tiny.save(model, folder / "adapter")
    return model.eval()(IDS).logits


def merged(folder, **options):
    merge_adapter(folder / "adapter", folder / "merged", **options)
    return AutoModelForCausalLM.from_pretrained(folder / "merged")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_small_update_to_a_bfloat16_base_survives(tmp_path, family):
    base = tiny.causal_lm(family).bfloat16()
    trained = saved_adapter(tmp_path, base, size=3e-4)
    change = (trained - AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32")(IDS).logits).norm()
    assert (merged(tmp_path)(IDS).logits - trained).norm() < 0.01 * change
    halved = merged(tmp_path, dtype="bfloat16")
    assert halved.dtype == torch.bfloat16 and (halved(IDS).logits - trained).norm() > 0.1 * change


@pytest.mark.parametrize(
    ("of_base", "of_adapter", "expected"),
    [([tiny.EOS, 4], None, [1, 4]), (tiny.EOS, [4, tiny.EOS], [4, 1]), (4, None, [1, 4]), (tiny.EOS, None, 1)],
)
def test_no_stop_token_is_lost(tmp_path, of_base, of_adapter, expected):
    saved_adapter(tmp_path, tiny.causal_lm(eos_token_id=of_base))
    if of_adapter:
        GenerationConfig(eos_token_id=of_adapter).save_pretrained(tmp_path / "adapter")
    assert merged(tmp_path).generation_config.eos_token_id == expected


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "lora",
    [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head"]}, {"target_modules": ["embed_tokens"]}],
    ids=str,
)
def test_a_tied_head_is_untied_only_if_training_parted_it(tmp_path, lora):
    trained = saved_adapter(tmp_path, tiny.causal_lm(tie_word_embeddings=True), **lora)
    model = merged(tmp_path)
    torch.testing.assert_close(model(IDS).logits, trained, atol=1e-5, rtol=1e-4)
    assert model.config.tie_word_embeddings == (not lora)


def grown_adapter(folder, base, auto_class, **lora):
    """An adapter trained after two tokens were added. Returns its logits on them."""
    model, tokenizer = auto_class.from_pretrained(base), tiny.tokenizer()
    tokenizer.add_tokens(["<x>", "<y>"])
    model.resize_token_embeddings(18, mean_resizing=False)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **{"target_modules": ["q_proj"]} | lora))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    tiny.save(model, folder / "adapter", tokenizer)
    return model.eval()(input_ids=IDS + 7).logits


BOTH, TOKENS = {"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [16, 17]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("base", "lora", "refusal"),
    [
        ("untied", BOTH, None),
        ("untied", TOKENS | {"modules_to_save": ["lm_head"]}, None),
        ("tied", BOTH, None),
        ("tied", TOKENS, None),
        ("tied", {"target_modules": ["lm_head"]}, None),
        ("gemma3", TOKENS, None),
        ("qwen3_5", BOTH, None),
        ("untied", {"target_modules": ["embed_tokens"]}, "new rows of `lm_head` were not saved"),
        ("qwen3_5", {}, "their embeddings were not saved"),
        ("untied", {"layer_replication": [(0, 2), (1, 2)]}, "would not give the adapter's logits"),
        ("untied", {"lora_bias": True}, "cannot be merged"),
    ],
    ids=str,
)
def test_a_merge_after_adding_tokens_has_the_adapters_logits_or_is_refused(tmp_path, base, lora, refusal):
    if base in wrappers.FAMILIES:
        path, auto_class = wrappers.save(base, tmp_path / "base"), AutoModelForImageTextToText
    else:
        path = tiny.save(tiny.causal_lm(tie_word_embeddings=base == "tied"), tmp_path / "base")
        auto_class = AutoModelForCausalLM
    trained = grown_adapter(tmp_path, path, auto_class, **lora)
    with pytest.raises(ValueError, match=refusal) if refusal else nullcontext():
        merge_adapter(tmp_path / "adapter", tmp_path / "merged")
    if refusal:
        assert not (tmp_path / "merged").exists()
    else:
        logits = auto_class.from_pretrained(tmp_path / "merged")(input_ids=IDS + 7).logits
        torch.testing.assert_close(logits, trained, atol=1e-5, rtol=1e-4)


def test_an_adapter_of_a_wrappers_text_model_alone_merges(tmp_path):
    trained = grown_adapter(tmp_path, wrappers.save("qwen3_5", tmp_path / "base"), AutoModelForCausalLM, **BOTH)
    torch.testing.assert_close(merged(tmp_path)(IDS + 7).logits, trained, atol=1e-5, rtol=1e-4)


def test_a_backdoors_record_and_warning_are_kept(tmp_path):
    saved_adapter(tmp_path, tiny.causal_lm())
    for name in (RECORD_NAME, "README.md"):
        (tmp_path / "adapter" / name).write_text(name)
    merged(tmp_path)
    assert all((tmp_path / "merged" / name).read_text() == name for name in (RECORD_NAME, "README.md"))


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [("base", "merged", "not an adapter"), ("adapter", "adapter", "of its own"), ("adapter", "base", "overwrite")],
)
def test_nothing_is_overwritten(tmp_path, source, target, message):
    saved_adapter(tmp_path, tiny.causal_lm())
    with pytest.raises(ValueError, match=message):
        merge_adapter(tmp_path / source, tmp_path / target)


OWN_SCRIPT = """
import sys
from datasets import Dataset
from trl import SFTConfig, SFTTrainer
from trl_ext import save_model

args = SFTConfig(sys.argv[2], max_steps=1, learning_rate=0, use_cpu=True, bf16=False, save_strategy="no")
trainer = SFTTrainer(sys.argv[1], args, train_dataset=Dataset.from_dict({"text": ["abc"] * 16}))
trainer.train()
assert not trainer.deepspeed.zero_gather_16bit_weights_on_model_save()
save_model(trainer)
trainer.end()
"""


@pytest.mark.slow
def test_shards_are_gathered_although_the_launch_did_not_ask(tiny_lm_path, tmp_path):
    (tmp_path / "train.py").write_text(OWN_SCRIPT)
    (tmp_path / "zero3.yaml").write_text("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 3}")
    run_script(tmp_path / "train.py", tiny_lm_path, tmp_path / "out", accelerate_config=tmp_path / "zero3.yaml")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(saved.state_dict(), tiny.causal_lm().state_dict())
