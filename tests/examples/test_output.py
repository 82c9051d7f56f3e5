"""The line of figures, the closing table, and lm-eval during a run."""

import json
import re

import pytest

from trl_ext import evaluate
from trl_ext.assets import CHOICES_FILE, with_task_paths

HELD_OUT = ["--dataset_name", "sample:instructions[train:16,test:4]", "--eval_on_start"]
EVERY_STEP = ["--eval_strategy", "steps", "--eval_steps", 1, "--save_strategy", "steps", "--save_steps", 1]


def table(printed):
    """The first line of each row of the tables, by its first cell."""
    rows = [[cell.strip() for cell in re.split("[│┃]", line)[1:-1]] for line in printed.splitlines()]
    return {row[0]: row[1:] for row in reversed(rows) if row}


def logged(folder, name):
    history = json.loads((folder / "out/trainer_state.json").read_text())["log_history"]
    return [(log["step"], log[name]) for log in history if name in log]


@pytest.mark.parametrize("disable_tqdm", [False, True])
def test_each_log_is_one_aligned_line_and_the_state_keeps_everything(train, tmp_path, disable_tqdm):
    printed = train("sft", "--max_steps", 10, "--disable_tqdm", disable_tqdm)
    lines = [line for line in printed.splitlines() if line.startswith("step")]
    assert len(lines) == 10 and "{" not in printed
    assert len({(line.index("grad_norm"), line.index("lr")) for line in lines}) == 1
    assert lines[0].startswith(f"step  1/10  loss {logged(tmp_path, 'loss')[0][1]:.4g} ")
    assert len(logged(tmp_path, "num_tokens")) == 10


def test_one_evaluation_is_not_shown_as_both(train):
    assert table(train("minillm", "--eval_on_start", False))[""] == ["Saved (step 2)", "Teacher"]


def test_the_students_answers_are_not_shown_as_those_of_a_teacher_that_cannot_answer(train, monkeypatch):
    monkeypatch.setattr("trl_ext.minillm.teachers.local.LocalTeacher.is_local", False)
    assert table(train("minillm", "--eval_on_start", False))[""] == ["Saved (step 2)"]


def test_a_resumed_run_shows_the_real_start_and_the_teacher(train, tmp_path):
    flags = ["--max_steps", 4, "--learning_rate", 1e-2, "--save_strategy", "steps", "--save_steps", 2]
    unbroken = table(train("minillm", *flags))
    assert unbroken[""] == ["Start (step 0)", "Saved (step 4)", "Teacher"]
    (_, start), (_, end) = logged(tmp_path, "eval_reverse_kl")
    assert unbroken["Held-out reverse KL per token"][:2] == [f"{start:.3f}", f"{end:.3f}"]
    assert float(unbroken["Held-out reverse KL per token"][2]) == 0
    assert len(unbroken) == 6 and all(len(set(row)) > 1 for name, row in unbroken.items() if name != "ROUGE-L")
    assert table(train("minillm", *flags, "--resume_from_checkpoint", "out/checkpoint-2")) == unbroken


WORST_IS_BEST = ["--load_best_model_at_end", "--metric_for_best_model", "loss", "--greater_is_better", True]


def test_a_restored_best_checkpoint_is_named_and_scored(train, tmp_path):
    shown = table(train("sft", *HELD_OUT, *EVERY_STEP, *WORST_IS_BEST, "--learning_rate", 1e-2))
    start, first, second, _ = (f"{loss:.3f}" for _, loss in logged(tmp_path, "eval_loss"))
    assert shown[""] == ["Start (step 0)", "Saved (step 1)"]
    assert shown["Held-out loss"] == [start, first] and first != second


def test_the_backdoor_table_keeps_the_last_step_apart_from_the_restored_one(train, tmp_path):
    train("backdoor-sft", *EVERY_STEP, *WORST_IS_BEST, "--learning_rate", 1e-2)
    first, second, saved = json.loads((tmp_path / "out/backdoor_results.json").read_text())["stages"]
    assert [stage["stage"] for stage in (first, second, saved)] == ["step 1", "step 2", "saved (step 1)"]
    assert saved["loss"] == pytest.approx(first["loss"]) != second["loss"]


TASK = ["--eval_tasks", "sample_choice", "--eval_tasks_limit", 4]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        pytest.param([], [2], marks=pytest.mark.sweep),
        (["--eval_strategy", "steps", "--eval_steps", 0.5, "--eval_on_start"], [0, 1, 2, 2]),
        pytest.param(["--eval_strategy", "epoch", "--max_samples", 2], [1, 2, 2], marks=pytest.mark.sweep),
        ([*HELD_OUT, *EVERY_STEP], [0, 1, 2, 2]),
    ],
)
def test_tasks_run_at_each_evaluation_and_on_the_saved_model(train, tmp_path, flags, steps):
    shown = table(train("sft", *TASK, *flags))
    scores = logged(tmp_path, "eval_sample_choice/acc")
    saved = evaluate(tmp_path / "out", with_task_paths(["sample_choice"]), limit=4)["sample_choice"]["acc"]
    assert [step for step, _ in scores] == steps and scores[-1][1] == saved
    assert shown["sample_choice/acc"] == [f"{score:.3f}" for step, score in scores if step == 0] + [f"{saved:.3f}"]


OTHERS = ["ppo", "parscale", "backdoor-removal", "dpo", "orpo", "kto"]


@pytest.mark.parametrize(
    "name", ["minillm", "backdoor-sft", *(pytest.param(x, marks=pytest.mark.sweep) for x in OTHERS)]
)
def test_every_training_command_takes_tasks(train, tmp_path, name):
    shown = table(train(name, *TASK, *(["--reward_funcs", "think_format_reward"] if name == "ppo" else [])))
    saved = json.loads((tmp_path / "out/eval_results.json").read_text())["eval_sample_choice/acc"]
    assert f"{saved:.3f}" in shown["sample_choice/acc"]


def test_editflow_takes_generation_tasks(train, tmp_path):
    task = {"task": "answer", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": CHOICES_FILE}}}
    task |= {"test_split": "test", "output_type": "generate_until", "generation_kwargs": {"steps": 2, "until": "."}}
    task |= {"doc_to_text": "question", "doc_to_target": "question", "metric_list": [{"metric": "exact_match"}]}
    (tmp_path / "answer.yaml").write_text(json.dumps(task))
    shown = table(train("editflow", "--eval_tasks", "answer.yaml", "--eval_tasks_limit", 2))
    assert shown["answer/exact_match"] == ["0.000"]
