"""The small pair's teacher, local, served and with another tokenizer, at equal steps.

python -m benchmarks.distillation.teachers --data FOLDER
"""

import argparse
import json
from functools import partial
from itertools import product
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedModel, PreTrainedTokenizerFast, set_seed

from benchmarks.distillation.runs import run
from benchmarks.distillation.tasks import EOS, PAD, Task, load, small_pair, tokenizer_of
from benchmarks.distillation.yardsticks import Judge
from benchmarks.results import kept
from tests.minillm.server import Server
from trl_ext import MiniLLMConfig, MiniLLMTrainer
from trl_ext.minillm.teachers import TeacherSource
from trl_ext.minillm.teachers.other_tokenizer import OtherTokenizerTeacher
from trl_ext.rollout.sequences import Sequences

KINDS = ("local", "served", "other_tokenizer")
MOVING_STEPS = 300


def moved_teacher(task: Task, folder: Path) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """The teacher, trained on into a vocabulary of the prompts alone. Each has tokens that the other lacks."""
    if (folder / "model.safetensors").exists():
        return load(str(folder)), PreTrainedTokenizerFast.from_pretrained(folder)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "special_tokens": [EOS, PAD]}
    trainer = trainers.BpeTrainer(vocab_size=1280, show_progress=False, **alphabet)
    backend.train_from_iterator(list(task.train["prompt"]), trainer)
    tokenizer, old = (
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=EOS, pad_token=PAD),
        tokenizer_of(task),
    )

    set_seed(0)
    model = load(task.teacher)
    inputs, outputs = model.get_input_embeddings().weight.data.clone(), model.lm_head.weight.data.clone()
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for name, token in tokenizer.get_vocab().items():  # a new token starts as the old ones that spell it
        parts = [part.id for part in old.backend_tokenizer.model.tokenize(name)] if token > 1 else [token]
        model.get_input_embeddings().weight.data[token] = inputs[parts[-1]]
        model.lm_head.weight.data[token] = outputs[parts[0]]
    texts = [row["prompt"] + row["completion"] + EOS for row in task.train]
    rows = tokenizer(texts, padding=True, truncation=True, max_length=96, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, MOVING_STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(MOVING_STEPS):
        tokens = rows[torch.randint(len(rows), (16,))]
        model(tokens, labels=tokens.masked_fill(tokens == tokenizer.pad_token_id, -100)).loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return model.eval(), tokenizer


class TextJudge:
    """Both KLs to a teacher with another tokenizer, in nats for each byte of sampled answers."""

    def __init__(self, task: Task, teacher: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
        self.teacher, self.tokenizers, self.new_tokens = teacher, (tokenizer_of(task), tokenizer), task.new_tokens
        self.prompts = sorted([*task.held_out["prompt"]] * 2, key=len)
        self.teacher_answers = self._sample(teacher, tokenizer)

    def __call__(self, student: PreTrainedModel) -> dict[str, float]:
        ours, theirs = self.tokenizers
        own_answers, figures = self._sample(student.eval(), ours), {}
        for name, (texts, own_nats), other in [
            ("reverse_kl", own_answers, (self.teacher, theirs)),
            ("fixed_forward_kl", self.teacher_answers, (student, ours)),
        ]:
            nats = self._nats(*other, other[1](texts).input_ids)
            figures[name] = (nats - own_nats) / len("".join(texts).encode())
        return figures

    def _sample(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> tuple[list[str], float]:
        torch.manual_seed(0)
        answers, eos = [], tokenizer.eos_token_id
        for start in range(0, len(self.prompts), 128):
            batch = tokenizer(
                self.prompts[start : start + 128], padding=True, padding_side="left", return_tensors="pt"
            )
            output = model.generate(**batch, do_sample=True, top_k=0, max_new_tokens=self.new_tokens, use_cache=True)
            answers += output[:, batch.input_ids.size(1) :].tolist()
        answers = [ids[: ids.index(eos) + 1] if eos in ids else ids for ids in answers]
        return tokenizer.decode(answers), self._nats(model, tokenizer, answers)

    @torch.no_grad()
    def _nats(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, answers: list[list[int]]) -> float:
        prompts, total = tokenizer(self.prompts).input_ids, 0.0
        for start in range(0, len(prompts), 32):
            rows = slice(start, start + 32)
            batch = Sequences.joined(prompts[rows], answers[rows], model.device).batch()
            logits = model.lm_head(model.base_model(batch.input_ids).last_hidden_state[batch.predicts])
            total += torch.nn.functional.cross_entropy(logits, batch.targets, reduction="sum").item()
        return total


def distil(
    source: TeacherSource, task: Task, student: PreTrainedModel, _: object, **settings: object
) -> MiniLLMTrainer:
    args = MiniLLMConfig(max_completion_length=task.new_tokens, **settings)
    tokenizer = tokenizer_of(task)
    readers = {"processing_class": tokenizer, "teacher_processing_class": tokenizer}
    return MiniLLMTrainer(student, source, None, args, task.train.select_columns("prompt"), **readers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="The folder of Dolly's files.")
    parser.add_argument("--output", type=Path, default=Path("outputs/distillation"))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--settings", type=json.loads, default={}, help="Config fields, as JSON.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    (folder := args.output / "small_pair").mkdir(parents=True, exist_ok=True)
    task = small_pair(folder, args.data)
    changes, results = "".join(f",{name}={value}" for name, value in args.settings.items()), {}

    def compare(pair: str, judge: Judge | TextJudge, sources: dict[str, TeacherSource]) -> None:
        results[f"{pair} at the start"] = kept(folder / f"{pair}-start.json", lambda: [judge(load(task.student))])
        for seed, kind in product(args.seeds, sorted(sources.keys() & args.kinds)):
            path = folder / f"{pair}-{kind}{changes}-{args.steps}steps-{args.rate:g}-{seed}.json"
            settings = {"learning_rate": args.rate, "seed": seed, **args.settings}
            method = partial(distil, sources[kind])
            results[f"{kind}, seed {seed}"] = kept(path, partial(run, task, judge, method, args.steps, **settings))

    if {"local", "served"} & set(args.kinds):
        with Server(load(task.teacher), tokenizer_of(task), room=256) as server:
            compare("teachers", Judge(task), {"local": load(task.teacher), "served": server.url})
    if "other_tokenizer" in args.kinds:
        moved = moved_teacher(task, folder / "moved_teacher")
        compare("moved", TextJudge(task, *moved), {"other_tokenizer": OtherTokenizerTeacher(*moved, {})})
    for name, curve in results.items():
        print(name, {figure: round(value, 3) for figure, value in curve[-1].items()})


if __name__ == "__main__":
    main()
