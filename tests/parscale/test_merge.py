"""The merge stays spread, and the callback says whether it does."""

import copy
import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from tests import tiny
from tests.parscale.models import CROSS, all_families, left_padded, scrambled, tokens
from trl_ext import ParScaleCallback, convert_to_parscale, freeze_pretrained
from trl_ext.parscale.monitor import FIGURES, StreamMonitor, token_figures
from trl_ext.parscale.streams import DampedSiLU

TEXTS = ["abc", "defgh", "ij", "bcde"]


def settings(folder, **changes):
    steps = {"max_steps": 2, "logging_steps": 1, "per_device_train_batch_size": 4, "learning_rate": 1e-2}
    return tiny.CPU_ARGS | steps | {"output_dir": str(folder)} | changes


def sft(model, folder, callbacks=(), peft_config=None, **changes):
    rows = {"train_dataset": Dataset.from_dict({"text": TEXTS}), "eval_dataset": Dataset.from_dict({"text": ["jjj"]})}
    config = SFTConfig(**settings(folder, **changes))
    return SFTTrainer(
        model, config, processing_class=tiny.tokenizer(), callbacks=list(callbacks), peft_config=peft_config, **rows
    )


def logged(trainer):
    return [[log[name] for name in FIGURES] for log in trainer.state.log_history if "loss" in log]


@torch.no_grad()
def naive_figures(model, rows):
    """From unpadded rows, one at a time, with a loop over the pairs of streams."""
    seen = []
    hook = model.model.norm.register_forward_hook(lambda _, __, states: seen.append(states))
    for row in rows:
        model(torch.as_tensor(row)[None])
    hook.remove()
    streams = torch.cat(seen, 1)
    weights = model.model.aggregate_layer(streams.permute(1, 2, 0).flatten(1)).softmax(-1)
    cosines = [F.cosine_similarity(a, b) for index, a in enumerate(streams) for b in streams[:index]]
    entropy = -(weights * weights.log()).sum(-1).mean() / math.log(len(streams))
    return [entropy.item(), weights.mean(0).max().item(), torch.stack(cosines).mean().item()]


def test_damping_by_hand():
    # SiLU leaves (30, 40, 0, 0), whose root mean square is 25; then over H = 4.
    assert_close(DampedSiLU()(torch.tensor([30.0, 40.0, 0.0, -50.0])), torch.tensor([0.3, 0.4, 0.0, 0.0]))


def test_figures_by_hand():
    states = torch.tensor([[2.0, 0.0, 3.0], [0.0, 5.0, 0.0]])  # three streams: x, y and x again
    figures = token_figures(states, torch.tensor([2.0, 1.0, 1.0]).log())
    assert_close(figures, torch.tensor([1.5 * math.log(2) / math.log(3), 1 / 3, 0.5, 0.25, 0.25]))


@all_families
def test_a_conversion_starts_even_and_keeps_its_merge_when_saved(family, tmp_path):
    model = convert_to_parscale(tiny.causal_lm(family), parscale_n=4)
    assert naive_figures(model, tokens()) == pytest.approx([1, 0.25, 1])
    model = scrambled(family, parscale_damped_merge=True)
    reloaded = AutoModelForCausalLM.from_pretrained(tiny.save(model, tmp_path))
    assert torch.equal(reloaded(tokens()).logits, model(tokens()).logits)


def test_weights_of_the_published_merge_are_refused_by_a_damped_one():
    with pytest.raises(ValueError, match="parscale_damped_merge=False"):
        scrambled(parscale_damped_merge=True).load_state_dict(scrambled().state_dict(), strict=False)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_the_default_stays_spread_where_the_published_merge_collapses(family, tmp_path):
    base = tiny.causal_lm(family, hidden_size=256, initializer_range=0.05)
    for fields, collapses in [({}, False), ({"parscale_damped_merge": False}, True)]:
        model = freeze_pretrained(convert_to_parscale(base, parscale_n=2, **fields))
        trainer = sft(model, tmp_path, [ParScaleCallback()], max_steps=16, lr_scheduler_type="constant")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer.train()
        assert sum("has collapsed" in str(warning.message) for warning in caught) == collapses
        entropy = logged(trainer)[-1][0]
        assert entropy < 0.1 if collapses else entropy > 0.9


@pytest.mark.parametrize(
    "changes",
    [
        {"activation_checkpointing": False, "eval_on_start": True},
        {"activation_checkpointing": True, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2},
        {"padding_free": True, "max_length": None},
        {"peft_config": "lora", "bf16": True},
    ],
    ids=["evaluation", "accumulation", "padding-free", "lora-bf16"],
)
def test_the_callback_logs_the_figures_of_the_tokens_trained_on(tmp_path, changes):
    model = scrambled(**CROSS)
    expected = naive_figures(model, tiny.tokenizer()([text + "<eos>" for text in TEXTS]).input_ids)
    if "peft_config" in changes:
        changes = changes | {"peft_config": LoraConfig(target_modules=["q_proj"], modules_to_save=["aggregate_layer"])}
    trainer = sft(model, tmp_path, [ParScaleCallback()], **changes)
    trainer.train()
    assert logged(trainer)[0] == pytest.approx(expected, abs=1e-2 if "bf16" in changes else 1e-5)


def test_the_callback_changes_no_weight_and_leaves_no_hook(tmp_path):
    plain = scrambled()
    watched = copy.deepcopy(plain)
    sft(plain, tmp_path).train()
    sft(watched, tmp_path, [ParScaleCallback()]).train()
    assert_close(watched.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert not watched.model.aggregate_layer._forward_hooks and not watched.model._forward_pre_hooks


def test_given_the_trainer_the_figures_reach_earlier_callbacks_such_as_trackers(tmp_path):
    class Tracker(TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            if "loss" in logs:
                tracked.append([logs[name] for name in FIGURES])

    tracked, trainer = [], sft(scrambled(), tmp_path, [Tracker()])
    trainer.add_callback(ParScaleCallback(trainer))
    trainer.train()
    assert len(tracked) == 2 and tracked == logged(trainer)


@pytest.mark.parametrize("method", ["dpo", "grpo"])
def test_the_callback_works_under_other_trainers(tiny_lm_path, tmp_path, method):
    model, shared = convert_to_parscale(tiny_lm_path, parscale_n=2), {"callbacks": [ParScaleCallback()]}
    if method == "dpo":
        rows = Dataset.from_dict({"prompt": TEXTS, "chosen": ["aa"] * 4, "rejected": ["jjj"] * 4})
        trainer = DPOTrainer(model, args=DPOConfig(**settings(tmp_path)), train_dataset=rows, **shared)
    else:
        config = GRPOConfig(**settings(tmp_path), num_generations=4, max_completion_length=4)
        rows = Dataset.from_dict({"prompt": TEXTS})
        trainer = GRPOTrainer(model, lambda completions, **_: list(map(len, completions)), config, rows, **shared)
    trainer.train()
    assert logged(trainer)[0] == pytest.approx([1, 0.5, 1], abs=1e-5)


def test_the_monitor_skips_padding_and_starts_afresh_after_a_reading():
    model, inputs = scrambled(), left_padded(tokens())
    expected = naive_figures(model, [tokens()[0, 3:], tokens()[1]])
    monitor = StreamMonitor(model)
    model(**inputs, position_ids=inputs["attention_mask"].cumsum(1) - 1)
    assert list(monitor.read().values()) == pytest.approx(expected, abs=1e-5)
    assert monitor.read() == {}


def test_a_model_without_streams_is_refused(tmp_path):
    for model in (tiny.causal_lm(), scrambled(parscale_n=1)):
        with pytest.raises(ValueError, match="no streams"):
            sft(model, tmp_path, [ParScaleCallback()]).train()
