"""One run, on a budget of rollouts or of CPU time, and the held-out figures along it."""

import gc
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import Trainer, TrainerCallback, set_seed

from benchmarks.distillation.tasks import Task, load
from benchmarks.distillation.yardsticks import Figures, Judge
from benchmarks.shapes import quiet


def shared_settings(task: Task) -> dict[str, Any]:
    silent = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return {
        "output_dir": tempfile.mkdtemp(),
        "use_cpu": True,
        "bf16": task.bf16,
        "activation_checkpointing": False,
        **silent,
    }


class Clock(TrainerCallback):
    """Lowers the learning rate to 0 over the time allowed, and stops the clock to measure.

    It counts CPU time. On one thread, that is an idle machine's wall time.
    """

    def __init__(self, seconds: float, spent: float, evaluations: int, measure: Callable[[Any], Figures]) -> None:
        self.seconds, self.first, self.spent, self.evaluations = seconds, spent, spent, evaluations
        self.measure, self.curve = measure, []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.last = time.process_time()

    def on_step_begin(self, args: Any, state: Any, control: Any, optimizer: Any, **kwargs: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = args.learning_rate * (self.seconds - self.spent) / (self.seconds - self.first)

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.spent += time.process_time() - self.last
        control.should_training_stop = self.spent >= self.seconds
        if self.spent >= self.seconds * (len(self.curve) + 1) / self.evaluations:
            self.curve.append({"seconds": self.spent, "steps": state.global_step, **self.measure(model)})
        self.last = time.process_time()


def run(task: Task, judge: Judge, method: Callable, steps: int | None = None, **settings: Any) -> list[Figures]:
    """Train for the task's seconds, or else for `steps`."""
    trainer = _trainer(task, judge, method, settings | {"max_steps": steps or 10**6})
    clock = Clock(task.seconds, getattr(trainer, "seconds_spent", 0.0), task.evaluations, judge)
    if steps is None:
        trainer.add_callback(clock)
    trainer.train()
    return clock.curve or [{"steps": steps, **judge(trainer.model)}]


class Stopwatch(TrainerCallback):
    """Counts the CPU time of training, and stops to measure after each equal part of the run."""

    def __init__(self, rollouts: int, parts: int, measure: Callable[[Any], Figures]) -> None:
        self.rollouts, self.parts, self.measure = rollouts, parts, measure
        self.spent, self.curve = 0.0, []

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.last = time.process_time()

    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        self.spent += time.process_time() - self.last
        share = (len(self.curve) + 1) / self.parts
        if state.global_step >= share * state.max_steps:
            spent = {"rollouts": round(share * self.rollouts), "seconds": self.spent, "steps": state.global_step}
            self.curve.append(spent | self.measure(model))
        self.last = time.process_time()


def run_on_rollouts(
    task: Task, judge: Judge, method: Callable, rollouts: int, parts: int = 1, **settings: Any
) -> list[Figures]:
    """One epoch over `rollouts` prompts, so that each is answered once, however often the answer is trained on."""
    rows = task.train.shuffle(settings["seed"])
    task = replace(task, train=rows.select([index % len(rows) for index in range(rollouts)]))
    trainer = _trainer(task, judge, method, {"num_train_epochs": 1, "lr_scheduler_type": task.schedule} | settings)
    trainer.add_callback(stopwatch := Stopwatch(rollouts, parts, judge))
    trainer.train()
    return stopwatch.curve


def _trainer(task: Task, judge: Judge, method: Callable, settings: dict[str, Any]) -> Trainer:
    set_seed(settings["seed"])
    settings = settings | shared_settings(task) | {"per_device_train_batch_size": task.batch}
    trainer = quiet(method(task, load(task.student), judge.teacher, **settings))
    gc.collect()
    return trainer
