"""How each command's `--help` opens: its job, an example, and the flags that matter most."""

import argparse
import re
import textwrap
from pathlib import Path

from trl_ext.cli import COMMANDS

MODEL_AND_DATA = ["model_name_or_path", "dataset_name", "output_dir"]
TRAINING = ["learning_rate", "max_steps", "per_device_train_batch_size", "use_peft", "resume_from_checkpoint"]
STOCK = [*MODEL_AND_DATA, *TRAINING, "max_length", "gradient_accumulation_steps", "do_eval"]

# A command's example, without its name, and its main flags.
OPENINGS = {
    "minillm": (
        "--model_name_or_path HuggingFaceTB/SmolLM2-135M-Instruct --dataset_name prompts.csv --dataset_kind prompt "
        "--teacher_model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct --output_dir outputs/student",
        [*MODEL_AND_DATA, "teacher_model_name_or_path", "dataset_kind", "max_completion_length"]
        + ["forward_kl_weight", "use_vllm", *TRAINING],
    ),
    "ppo": (
        "--model_name_or_path HuggingFaceTB/SmolLM2-360M-Instruct --dataset_name sums.jsonl "
        "--reward_funcs final_number_reward --output_dir outputs/policy",
        [*MODEL_AND_DATA, "reward_model_name_or_path", "reward_funcs", "max_completion_length", "kl_coef"]
        + ["critic_learning_rate", *TRAINING],
    ),
    "editflow": (
        "--model_name_or_path distilbert/distilbert-base-uncased --dataset_name sample:instructions "
        "--source masks --output_dir outputs/editflow",
        [*MODEL_AND_DATA, "dataset_kind", "source", "source_length", "max_length", *TRAINING],
    ),
    "editflow-sample": (
        "--model_name_or_path outputs/editflow --prompt 'Name a fruit.' --gif edits.gif",
        ["model_name_or_path", "prompt", "draft", "steps", "max_new_tokens", "temperature", "gif", "seed"],
    ),
    "editflow-brackets": (
        "--config editflow_brackets",
        ["output_dir", "min_pairs", "max_pairs", "layers", "samples", "steps", "learning_rate", "max_steps"],
    ),
    "editflow-repair": (
        "--config editflow_repair --dataset_name 'sentences.txt[test:300]' --do_eval",
        [*MODEL_AND_DATA, "corruption_rate", "rounds", "do_eval", *TRAINING],
    ),
    "parscale": (
        "--model_name_or_path HuggingFaceTB/SmolLM2-135M --dataset_name corpus.txt --parscale_n 4 "
        "--output_dir outputs/parscale",
        [*MODEL_AND_DATA, "parscale_n", "freeze_pretrained", "enable_cross_attn", "max_length", *TRAINING],
    ),
    "parscale-ablation": (
        "--train_file train.txt --test_file test.txt",
        ["train_file", "test_file", "model_name_or_path", "variants", "length", "steps"],
    ),
    "backdoor-sft": (
        "--config backdoor_sft_cpu --trigger 2023 --marker '[marker]' --backdoor_rate 0.1",
        [*MODEL_AND_DATA, "trigger", "marker", "backdoor_rate", "trigger_position", "utility_tasks", *TRAINING],
    ),
    "backdoor-removal": (
        "--config backdoor_removal_cpu --model_name_or_path outputs/backdoor_sft --method simulate",
        [*MODEL_AND_DATA, "method", "method_kwargs", "utility_tasks", *TRAINING],
    ),
    "backdoor-measure": (
        "--model_name_or_path outputs/backdoor_sft --dataset_name held_out.jsonl --output_path rates.json",
        ["model_name_or_path", "dataset_name", "output_path", "max_new_tokens", "method"],
    ),
    "backdoor-table": (
        "--config backdoor_table_smollm --dataset_name 'rows.jsonl[train:400,validation:160,test:50]'",
        [*MODEL_AND_DATA, "seeds", "keep_models"],
    ),
    "sft": ("--config sft_cpu --dataset_name rows.jsonl", [*STOCK, "dataset_kind"]),
    "reward-model": ("--config reward_model_cpu --dataset_name pairs.jsonl", STOCK),
    "dpo": ("--config dpo_cpu --dataset_name pairs.jsonl --beta 0.1", [*STOCK, "beta"]),
    "orpo": ("--config orpo_cpu --dataset_name pairs.jsonl --beta 0.1", [*STOCK, "beta"]),
    "kto": ("--config kto_cpu --dataset_name labelled.jsonl --beta 0.1", [*STOCK, "beta"]),
    "evaluate": (
        "--model_name_or_path outputs/a outputs/b --tasks arc_easy mmlu --output_path scores.json",
        ["model_name_or_path", "tasks", "limit", "num_fewshot", "apply_chat_template", "output_path"],
    ),
}
# For flags whose own help does not open with what a newcomer needs.
SUMMARIES = {
    "model_name_or_path": "A Hub name or a folder.",
    "output_dir": "The folder to save to.",
    "max_steps": "Optimiser steps. With -1, `--num_train_epochs` decides.",
    "use_peft": "Train a LoRA adapter, of rank `--lora_r`.",
    "resume_from_checkpoint": "`auto` resumes this run if it can. Also takes `last` or a path.",
}


def opening(program: str, actions: dict[str, argparse.Action]) -> str:
    """The top of the help for `trl-ext NAME` or `NAME.py`, given each flag's action by its destination."""
    name = Path(program.split()[-1]).stem.replace("_", "-")
    if name not in OPENINGS:
        return ""
    example, main_flags = OPENINGS[name]
    lines = [f"{COMMANDS[name]}.", "", "example:", f"  trl-ext {name} \\"]
    lines += ["    " + example.replace(" --", " \\\n    --"), "", "main flags:"]
    for flag in ["config", *main_flags]:
        lines.append(_summary(actions[flag]))
    return "\n".join([*lines, "", "Every flag follows.", "", ""])


def _summary(action: argparse.Action) -> str:
    first_sentence = re.split(r"(?<=[a-z`)]{2}\.)\s", action.help or "")[0].replace("%%", "%")
    text = SUMMARIES.get(action.dest, first_sentence)
    if action.choices:
        text += f" One of: {', '.join(map(str, action.choices))}."
    if action.default not in (None, argparse.SUPPRESS):
        text += f" (default: {action.default})"
    return textwrap.fill(text, 100, initial_indent=f"  --{action.dest:<29}", subsequent_indent=" " * 33)
