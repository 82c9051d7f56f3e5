"""Compare ways to distil at equal time: `python -m benchmarks.distillation two_ways small_pair --data FOLDER`.

Each run is saved as it ends, and the same command goes on where it stopped.
"""

import argparse
import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.distillation.methods import METHODS
from benchmarks.distillation.report import plot, table
from benchmarks.distillation.runs import Judge, run
from benchmarks.distillation.tasks import TASKS, Task, load
from benchmarks.results import kept


def compare(task: Task, folder: Path, args: argparse.Namespace) -> dict[str, list]:
    """For each contender, one curve for each seed, at the learning rate that did best on the first seed."""
    judge = cache(partial(Judge, task))
    curves = {
        "start": [kept(folder / "start.json", lambda: [judge()(load(task.student))])],
        "teacher": [kept(folder / "teacher.json", lambda: [judge().of_teacher()])],
    }
    budget = f"{args.steps}steps" if args.steps else f"{task.seconds:g}s"
    changes = "".join(f",{name}={value}" for name, value in args.settings.items())

    def curve(method: str, rate: float, seed: int) -> list[dict]:
        settings = {"learning_rate": rate, "seed": seed, **args.settings}
        path = folder / f"{method}{changes}-{budget}-{rate:g}-{seed}.json"
        return kept(path, lambda: run(task, judge(), METHODS[method], args.steps, **settings))

    # The methods take turns, so that a machine whose speed drifts treats them alike.
    methods, rates = args.methods or task.methods or list(METHODS), args.rates or task.rates
    tried = {(method, rate): curve(method, rate, 0)[-1]["reverse_kl"] for rate in rates for method in methods}
    best = {method: min(rates, key=lambda rate: tried[method, rate]) for method in methods}
    for seed in range(args.seeds):
        for method, rate in best.items():
            curves.setdefault(f"{method} ({rate:g})", []).append(curve(method, rate, seed))
    return curves


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="The folder of Dolly's files.")
    parser.add_argument("--output", type=Path, default=Path("outputs/distillation"))
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", help="In place of the task's learning rates.")
    parser.add_argument("--seconds", type=float, help="In place of the task's time for each run.")
    parser.add_argument("--steps", type=int, help="Train for this many steps, however long they take.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Config fields for each method, as JSON.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    results = {}
    for name in args.tasks:
        folder = args.output / name
        folder.mkdir(parents=True, exist_ok=True)
        task = TASKS[name](folder, args.data)
        results[name] = compare(replace(task, seconds=args.seconds or task.seconds), folder, args)
        print(f"\n{name}\n\n{table(results[name])}\n", flush=True)
    if not args.steps:
        plot(results, args.output / "distillation.png")


if __name__ == "__main__":
    main()
