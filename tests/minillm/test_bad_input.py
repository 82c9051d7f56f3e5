import pytest
from datasets import Dataset
from peft import PromptTuningConfig

from tests import tiny
from tests.rollout import toy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher_mixed_alpha": 1.5}, r"teacher_mixed_alpha.*at most 1"),
        ({"teacher_mixed_alpha": float("nan")}, "teacher_mixed_alpha"),
        ({"reward_scale": 0}, "reward_scale"),
        ({"use_vllm": True, "teacher_mixed_alpha": 0.2}, "cannot mix"),
        ({"use_transformers_continuous_batching": True, "teacher_mixed_alpha": 0.2}, "cannot mix"),
        ({"rollout_func": toy.fixed_rollouts, "teacher_mixed_alpha": 0.2}, "cannot mix"),
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1.*`min_p`, or `rkl_advantage=False`"),
        ({"max_completion_length": None}, "Give a number"),
        ({"loss_type": "luspo"}, "Use one of dapo"),
        ({"loss_type": "grpo", "rkl_advantage": False}, "loss_type='grpo'.*there are none"),
        ({"forward_kl_weight": 0.5, "single_step_decomposition": False}, "forward_kl_weight"),
        ({"teacher_model_revision": "v2"}, "given by name"),
        ({"teacher_model_name_or_path": "another"}, "Give only one"),
        ({"teacher_model": None}, "no teacher"),
        ({"top_k": -5}, "top_k"),
        ({"top_p": 0.0}, "top_p"),
        ({"teacher_top_k": 5}, "teacher_top_k=5.*another kind of teacher"),
        ({"beta": 1.5}, "beta.*at most 1"),
        ({"beta": 0.5, "forward_kl_weight": 0.5}, "only one of"),
        ({"beta": 0.5, "divergence_func": max}, "only one of"),
        ({"forward_kl_weight": 0.5, "divergence_func": max}, "only one of"),
        ({"beta": 0.5, "single_step_decomposition": False}, "`beta` chooses"),
        ({"divergence_func": max, "teacher_processing_class": tiny.tokenizer("bacdefghij")}, "another tokenizer"),
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "whole optimiser steps"),
        ({"generation_batch_size": 12}, "divisible"),
        ({"reward_funcs": toy.share_of_a, "num_generations": 1}, "cancel"),
        ({"reward_funcs": toy.share_of_a, "per_device_train_batch_size": 4}, "whole groups"),
        ({"lm_coef": 0.5}, "lm_dataset"),
        ({"rkl_advantage": False, "single_step_decomposition": False}, "terms are off"),
        ({"teacher_kl_coef": 0.0}, "`teacher_kl_coef` is 0"),
        ({"teacher_load_in_4bit": True}, "given by name"),
        (
            {"teacher_processing_class": tiny.tokenizer("bacdefghij"), "teacher_mixed_alpha": 0.2},
            "student's vocabulary",
        ),
        ({"teacher_model": toy.sharp_teacher(vocab_size=12)}, "12 token ids"),
        ({"train_dataset": toy.prompts([])}, "empty"),
        ({"train_dataset": toy.prompts(["a"])}, "takes 8 prompts"),
        ({"train_dataset": Dataset.from_dict({"question": ["a"]})}, r"\['question'\].*prompt"),
        ({"peft_config": PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")}, "plain LoRA"),
    ],
)
def test_refused_when_the_trainer_is_built(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(**options)


def test_a_saved_teachers_tokenizer_is_checked(build, tmp_path):
    path = tiny.save(toy.sharp_teacher(), tmp_path / "teacher", tiny.tokenizer("abcdefghik"))
    with pytest.raises(ValueError, match="student's vocabulary"):
        build(teacher_model=path, teacher_mixed_alpha=0.2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_dataset": toy.prompts([""] * 8)}, "prompt is empty"),
        ({"model": tiny.causal_lm("gpt2", n_positions=12)}, "12 positions"),
        ({"divergence_func": lambda q, p: (q - p).sum()}, "a cost for each token"),
        ({"divergence_func": lambda q, p: p.sum(1)}, "student's gradient"),
        ({"model": tiny.causal_lm("mistral"), "use_cuda_graphs": True}, "use_cuda_graphs"),
        ({"reward_funcs": lambda completions, **kwargs: [float("nan")] * 8}, "non-finite"),
    ],
)
def test_refused_before_the_first_update(build, options, message):
    trainer = build(**options)
    with pytest.raises(ValueError, match=message):
        trainer.train()
    assert trainer.state.global_step == 0
