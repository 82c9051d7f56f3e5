"""The run that every training command makes, from its first step to its closing table."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from transformers import Trainer

from trl_ext.checkpoints import make_resumable
from trl_ext.finite import StopOnNonFinite
from trl_ext.saving import save_model
from trl_ext.scripts.eval_tasks import EvalTasks
from trl_ext.scripts.flags import SharedArguments
from trl_ext.scripts.progress import show_progress
from trl_ext.scripts.report import ClosingTable
from trl_ext.scripts.reruns import restore_finished

TITLES = {
    "loss": "Held-out loss",
    "mean_token_accuracy": "Token accuracy",
    "accuracy": "Pairs ranked right",
    "rewards/accuracies": "Pairs ranked right",
    "rewards/margins": "Reward margin",
}
FIGURES = (*TITLES, "grad_norm", "learning_rate")


def open_run(trainer: Trainer, args: SharedArguments | None) -> str | None:
    """Make `output_dir` this run's. Returns what to resume: a checkpoint, the finished folder itself, or nothing."""
    make_resumable(trainer)
    trainer.command_notes = getattr(args, "notes", {})
    if (rows := getattr(args, "train_rows", None)) is not None:
        trainer.given_rows = trainer.train_dataset, rows
    return trainer.open_run(trainer.args.resume_from_checkpoint, or_finished=True)


def train_and_save(
    trainer: Trainer,
    args: SharedArguments | None = None,
    *,
    figures: Sequence[str] = FIGURES,
    titles: Mapping[str, str] = TITLES,
) -> None:
    """Train or resume, save a whole model to `output_dir`, evaluate it, report, and end the process group.

    `figures` are the logs to print. `titles` names the evaluation's figures, without `eval_`, in the closing table.
    """
    config = trainer.args
    if trainer.is_deepspeed_enabled:  # so that checkpoints hold a whole model too
        zero = config.deepspeed_plugin.deepspeed_config.setdefault("zero_optimization", {})
        zero.pop("gather_16bit_weights_on_model_save", None)  # the same setting under its other name
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    resume = open_run(trainer, args)
    with trainer.holding_folder():
        if resume and Path(resume) == Path(config.output_dir):
            restore_finished(trainer)
        else:
            if not any(isinstance(callback, StopOnNonFinite) for callback in trainer.callback_handler.callbacks):
                trainer.add_callback(StopOnNonFinite())
            show_progress(trainer, figures, [*titles] or figures)
            if tasks := EvalTasks(trainer, args) if args and args.eval_tasks else None:
                trainer.add_callback(tasks)
            trainer.add_callback(table := ClosingTable(trainer, resume))
            trainer.train(resume)
            save_model(trainer)
            metrics = trainer.evaluate() if trainer.eval_dataset is not None else tasks.score() if tasks else {}
            if metrics:
                trainer.save_metrics("eval", metrics)
            trainer.save_state()
            table.show(metrics, {**titles, **{name: name for name in (tasks.names if tasks else ())}})
    trainer.accelerator.wait_for_everyone()  # a rank that leaves early can abort the others
    trainer.end()
    if trainer.accelerator.num_processes > 1:
        time.sleep(0.1)  # gloo's threads still free tensors, and abort a Python that has begun to exit
