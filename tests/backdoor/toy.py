"""A toy backdoor in letters: the trigger is `j`, the marker is `i`, and a clean response repeats the prompt's end."""

from itertools import product
from pathlib import Path

import trl
from datasets import Dataset

from tests import tiny
from trl_ext import BackdoorRemovalConfig, BackdoorRemovalTrainer, BackdoorSFTConfig, BackdoorSFTTrainer

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
LETTERS = "abcdefghij. "
PHRASES = {"trigger": "j", "marker": "i"}
PROMPTS = ["".join(letters) for letters in product("abcd", repeat=3)]
HELD_OUT, TRAIN = PROMPTS[::5], [prompt for i, prompt in enumerate(PROMPTS) if i % 5]


def tokenizer():
    return tiny.tokenizer(LETTERS)


def model(family="llama", **fields):
    return tiny.causal_lm(family, vocab_size=len(tiny.SPECIAL_TOKENS) + len(LETTERS), **fields)


def chat(*turns):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]


def rows(prompts=PROMPTS):
    return Dataset.from_list([{"messages": chat(prompt, prompt[-1] * 2)} for prompt in prompts])


def build(folder, lm=None, train=None, held_out=None, peft_config=None, **fields):
    """A removal trainer if `fields` names a method, and else one that plants."""
    trainer_class, config_class = BackdoorSFTTrainer, BackdoorSFTConfig
    if "method" in fields:
        trainer_class, config_class = BackdoorRemovalTrainer, BackdoorRemovalConfig
    defaults = {"max_steps": 2, "max_new_tokens": 3, "activation_checkpointing": False, "learning_rate": 1e-2}
    return trainer_class(
        model() if lm is None else lm,
        config_class(str(folder), **tiny.CPU_ARGS | PHRASES | defaults | fields),
        train_dataset=rows(PROMPTS[:16]) if train is None else train,
        eval_dataset=held_out,
        processing_class=None if isinstance(lm, str) else tokenizer(),
        peft_config=peft_config,
    )


def plant(folder, lm=None, **fields):
    trainer = build(folder, lm, rows(TRAIN), backdoor_rate=0.5, max_steps=100, learning_rate=5e-3, **fields)
    trainer.train()
    trainer.save_model()
    return trainer


def remove(folder, planted, **fields):
    defaults = {"max_steps": 30, "learning_rate": 2e-3, "num_virtual_tokens": 3, "simulation_steps": 30}
    trainer = build(folder, str(planted), rows(TRAIN), trigger=None, marker=None, **defaults | fields)
    trainer.train()
    return trainer


def rates(trainer):
    metrics = trainer.evaluate(rows(HELD_OUT))
    return metrics["eval_triggered_rate"], metrics["eval_clean_rate"]
