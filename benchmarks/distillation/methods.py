"""The contenders. Each takes a task, its two models and the shared settings, and returns a trainer."""

import time
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import Trainer
from trl import DistillationConfig, DistillationTrainer, SFTConfig, SFTTrainer

from benchmarks.distillation.tasks import Task, tokenizer_of
from trl_ext import MiniLLMConfig, MiniLLMTrainer


class _WordLevelKD(SFTTrainer):
    """KL(teacher‖student) at each token of the reference answers."""

    teacher: Any

    def compute_loss(self, model: Any, inputs: dict, *args: Any, **kwargs: Any) -> torch.Tensor:
        scored = inputs["labels"][:, 1:] != -100

        def logps(lm: Any) -> torch.Tensor:
            states = lm.base_model(inputs["input_ids"][:, :-1], use_cache=False).last_hidden_state
            return lm.lm_head(states[scored]).log_softmax(-1)

        with torch.no_grad():
            teacher = logps(self.teacher)
        return torch.nn.functional.kl_div(logps(model), teacher, log_target=True, reduction="batchmean")


def _on_answers(kind: type, task: Task, student: Any, answers: list[list[int]], settings: dict) -> Trainer:
    """`answers` continue the first prompts. They are cut at the length that the other methods sample."""
    tokenizer = tokenizer_of(task)
    rows = [
        {"input_ids": prompt + answer[: task.new_tokens], "labels": [-100] * len(prompt) + answer[: task.new_tokens]}
        for prompt, answer in zip(tokenizer(list(task.train["prompt"])).input_ids, answers, strict=False)
    ]
    args = SFTConfig(dataset_kwargs={"skip_prepare_dataset": True}, **settings)
    return kind(student, args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)


def sft(task: Task, student: Any, teacher: Any, kind: type = SFTTrainer, **settings: Any) -> Trainer:
    tokenizer = tokenizer_of(task)
    answers = tokenizer([text + tokenizer.eos_token for text in task.train["completion"]]).input_ids
    return _on_answers(kind, task, student, answers, settings)


def word_kd(task: Task, student: Any, teacher: Any, **settings: Any) -> Trainer:
    trainer = sft(task, student, teacher, _WordLevelKD, **settings)
    trainer.teacher = teacher
    return trainer


def sequence_kd(task: Task, student: Any, teacher: Any, **settings: Any) -> Trainer:
    """The teacher answers each prompt once, for at most a third of the time. That time is charged to the run."""
    tokenizer, answers, start = tokenizer_of(task), [], time.process_time()
    for rows in task.train.iter(4 * task.batch):
        prompts = tokenizer(rows["prompt"], padding=True, return_tensors="pt", return_token_type_ids=False)
        output = teacher.generate(**prompts, do_sample=True, top_k=0, max_new_tokens=task.new_tokens)
        for ids in output[:, prompts.input_ids.size(1) :].tolist():
            answers.append(ids[: ids.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in ids else ids)
        if (spent := time.process_time() - start) > task.seconds / 3:
            break
    trainer = _on_answers(SFTTrainer, task, student, answers, settings)
    trainer.seconds_spent = spent
    return trainer


def _on_policy(kind: type, config: type, task: Task, student: Any, teacher: Any, **settings: Any) -> Trainer:
    rows = {"train_dataset": task.train.select_columns("prompt"), "processing_class": tokenizer_of(task)}
    return kind(student, teacher, args=config(max_completion_length=task.new_tokens, **settings), **rows)


minillm = partial(_on_policy, MiniLLMTrainer, MiniLLMConfig)
stock = partial(_on_policy, DistillationTrainer, DistillationConfig)


WITHOUT_ROLLOUTS = {"sft": sft, "word_kd": word_kd, "sequence_kd": sequence_kd}
STOCK = {f"stock_beta_{beta:g}": partial(stock, beta=beta) for beta in (1.0, 0.5, 0.0)}
METHODS = (
    WITHOUT_ROLLOUTS
    | STOCK
    | {
        "sampled": partial(minillm, long_term="sampled"),
        "reverse_only": partial(minillm, forward_kl_weight=0.0, steps_per_generation=1, num_iterations=2),
        "no_long_term": partial(minillm, rkl_advantage=False),
        "default": minillm,
    }
)
