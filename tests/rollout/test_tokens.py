"""Each model gets the tokens that it was trained on, within its positions, and stops where rollouts stopped."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import processors
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from tests import tiny
from tests.rollout import toy
from trl_ext import merge_adapter
from trl_ext.models.loading import load_model

CLASSIFIER = {"auto_class": AutoModelForSequenceClassification, "num_labels": 1, "initializer_range": 0.2}
OPEN, CLOSE = 3, 4


def wrapping(template, **roles):
    tokenizer = tiny.tokenizer()
    specials = [("<user>", OPEN), ("<assistant>", CLOSE)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=specials)
    for role, token in roles.items():
        setattr(tokenizer, role, token)
    return tokenizer


def mean_score(model, before, after):
    texts = [tiny.tokenizer().encode(prompt + toy.COMPLETIONS[prompt]) for prompt in toy.PROMPTS]
    return pytest.approx(sum(model(torch.tensor([before + ids + after])).logits.item() for ids in texts) / 8, abs=1e-5)


@pytest.mark.parametrize(
    ("family", "fields", "template", "before", "after"),
    [
        ("llama", {}, "<user> $A", [OPEN], [tiny.EOS]),
        ("gpt2", {"pad_token_id": None}, "$A", [], [tiny.EOS]),
        ("gpt2", {"pad_token_id": tiny.EOS}, "$A", [], [tiny.EOS]),
        ("bert", {}, "<user> $A <assistant>", [OPEN], [CLOSE]),
    ],
)
def test_a_reward_model_gets_its_special_tokens(ppo, family, fields, template, before, after):
    model = tiny.causal_lm(family, **CLASSIFIER, **fields)
    expected, sizes = mean_score(model, before, after), []
    model.register_forward_hook(lambda _, __, output: sizes.append(len(output.logits)))
    rewards = {"reward_funcs": model, "reward_processing_classes": wrapping(template)}
    trainer = ppo(rollout_func=toy.fixed_rollouts, per_device_train_batch_size=2, steps_per_generation=4, **rewards)
    assert toy.Recorder(trainer).log["reward"] == expected
    assert max(sizes) <= 2


def test_a_lora_reward_model_loads_by_its_folder(ppo, tiny_lm_path, tmp_path):
    base = AutoModelForSequenceClassification.from_pretrained(tiny_lm_path, num_labels=1)
    model = get_peft_model(base, LoraConfig(target_modules=["v_proj"], init_lora_weights=False, task_type="SEQ_CLS"))
    trainer = ppo(reward_funcs=tiny.save(model, tmp_path / "judge"), rollout_func=toy.fixed_rollouts)
    assert toy.Recorder(trainer).log["rewards/judge/mean"] == mean_score(model.eval(), [], [tiny.EOS])


def test_a_prompt_is_opened_once_and_never_closed(either):
    rows = {"train_dataset": toy.prompts(["ab", "<user>ab"]), "per_device_train_batch_size": 2}
    run = toy.Recorder(either(processing_class=wrapping("<user> $A <assistant>"), **rows))
    assert next(run.rows()) == ([OPEN, 6, 7],) * 2


@pytest.mark.parametrize("remove_unused_columns", [False, True])
def test_tools_and_template_arguments_reach_the_prompt(either, remove_unused_columns):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for tool in tools or [] %}{{ tool.name }}{% endfor %}{{ hint }}" + tiny.CHAT_TEMPLATE
    row = {"prompt": [{"role": "user", "content": "a"}], "chat_template_kwargs": {"hint": "h"}}
    rows = Dataset.from_list([row | {"tools": [{"name": "j"}]}, row | {"tools": None}])
    options = {"per_device_train_batch_size": 2, "remove_unused_columns": remove_unused_columns}
    run = toy.Recorder(either(processing_class=tokenizer, train_dataset=rows, **options))
    assert sorted(map(tokenizer.decode, next(run.rows()))) == [f"{x}<user>a<eos><assistant>" for x in ("h", "jh")]


def biased(stop, bias):
    model = tiny.causal_lm("phi", eos_token_id=stop)
    model.lm_head.bias.data[[tiny.EOS, 5]] = -20.0
    model.lm_head.bias.data[stop] = bias
    return model


def test_a_student_learns_to_stop_from_a_teacher_that_ends_on_another_token(minillm, tmp_path):
    models = {"model": biased(tiny.EOS, -1.0), "teacher_model": biased(5, 2.0)}
    trainer = minillm(max_steps=40, learning_rate=1e-2, eval_dataset=toy.prompts(toy.PROMPTS * 4), **models)
    assert trainer.evaluate()["eval_completions/clipped_ratio"] > 0.6
    trainer.train()
    assert trainer.evaluate()["eval_completions/clipped_ratio"] < 0.2
    trainer.save_model()
    assert AutoModelForCausalLM.from_pretrained(tmp_path).generation_config.eos_token_id == [tiny.EOS, 5]


def test_a_teachers_end_of_turn_is_a_stop(minillm):
    theirs = tiny.tokenizer()
    theirs.chat_template = tiny.CHAT_TEMPLATE.replace("<eos>", "<mask>")
    assert minillm(teacher_processing_class=theirs).eos_token_ids == [tiny.EOS, 5]


@pytest.mark.parametrize("lora", [None, LoraConfig(target_modules=["v_proj"], task_type="CAUSAL_LM")])
def test_a_stop_token_is_saved(ppo, tiny_lm_path, tmp_path, lora):
    trainer = ppo(model=tiny_lm_path, stop_token="j", peft_config=lora)
    trainer.train()
    trainer.save_model()
    assert GenerationConfig.from_pretrained(tmp_path).eos_token_id == [tiny.EOS, 15]
    assert load_model(tmp_path, role="policy").generation_config.eos_token_id == [tiny.EOS, 15]
    whole = tmp_path
    if lora:
        merge_adapter(tmp_path, whole := tmp_path / "merged")
    assert AutoModelForCausalLM.from_pretrained(whole).generation_config.eos_token_id == [tiny.EOS, 15]


def short(family="gpt2", **fields):
    return tiny.causal_lm(family, max_position_embeddings=20, **fields)


LATE_LONG_ROW = {"train_dataset": toy.prompts([*toy.PROMPTS * 9, "a" * 21]), "shuffle_dataset": False}
JUDGE = {"reward_processing_classes": tiny.tokenizer()}
PTX = {"ptx_dataset": toy.corpus(), "ptx_coef": 0.5}


@pytest.mark.parametrize(
    ("options", "role"),
    [
        ({"model": short("opt", ffn_dim=64), **LATE_LONG_ROW}, "policy"),
        ({"ref_model": short(), **LATE_LONG_ROW}, "reference model"),
        ({"value_model": short(**CLASSIFIER), **LATE_LONG_ROW}, "value model"),
        ({"reward_funcs": short("bert", **CLASSIFIER), **JUDGE, **LATE_LONG_ROW}, "reward model"),
        ({"reward_funcs": short("bert", **CLASSIFIER), **JUDGE, "max_completion_length": 99}, "reward model"),
        ({"model": short(), "eval_dataset": toy.prompts(["a" * 12])}, "policy"),
        ({"model": short(), "train_dataset": toy.prompts([*"abcdefg", "a" * 12]).to_iterable_dataset()}, "policy"),
        ({"model": short(), **PTX}, "policy"),
    ],
)
def test_a_row_past_a_models_positions_is_refused_before_any_update(ppo, options, role):
    trainer = ppo(**options)
    with pytest.raises(ValueError, match=f"the {role} has only 20 positions"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_the_teacher_must_have_room_for_rollouts_and_the_corpus(minillm):
    def long_rollouts(prompts, trainer):
        return {"prompt_ids": [[6]] * 8, "completion_ids": [[7] * 30] * 8, "logprobs": None}

    for options in ({"lm_dataset": toy.corpus()}, {"rollout_func": long_rollouts, "teacher_mixed_alpha": 0.0}):
        with pytest.raises(ValueError, match="the teacher has only 20 positions"):
            minillm(teacher_model=short(), **options).train()
