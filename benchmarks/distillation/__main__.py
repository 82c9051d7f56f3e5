"""Compare ways to distil: `python -m benchmarks.distillation two_ways small_pair --data FOLDER`.

Each run is saved as it ends, and the same command goes on where it stopped.
"""

import argparse
import json
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.distillation.methods import METHODS, STOCK, WITHOUT_ROLLOUTS
from benchmarks.distillation.report import Results, plot, table
from benchmarks.distillation.runs import run, run_on_rollouts
from benchmarks.distillation.tasks import TASKS, Task, load
from benchmarks.distillation.yardsticks import Figures, Judge
from benchmarks.results import kept


def compare(task: Task, folder: Path, args: argparse.Namespace) -> Results:
    """Each contender's figures at each seed, at the learning rate that did best on the first seed."""
    judge = cache(partial(Judge, task, folder))
    results = {
        "start": kept(folder / "start.json", lambda: [judge()(load(task.student))]),
        "teacher": kept(folder / "teacher.json", lambda: [judge().of_teacher()]),
    }
    changes = "".join(f",{name}={value}" for name, value in args.settings.items())

    def curve(method: str, rate: float, seed: int) -> list[Figures]:
        settings = {"learning_rate": rate, "seed": seed, **args.settings}
        if method in WITHOUT_ROLLOUTS:
            path = folder / f"{method}{changes}-{task.seconds:g}s-{rate:g}-{seed}.json"
            return kept(path, lambda: run(task, judge(), METHODS[method], **settings))
        times = task.stock_times if method in STOCK else 1
        # At a constant rate, the start of a long run is a short run, and is judged too.
        budget = {"rollouts": times * task.rollouts, "parts": times if task.schedule == "constant" else 1}
        path = folder / f"{method}{changes}-{budget['rollouts']}-{rate:g}-{seed}.json"
        return kept(path, lambda: run_on_rollouts(task, judge(), METHODS[method], **budget, **settings))

    # The methods take turns, so that a machine whose speed drifts treats them alike.
    methods, rates = args.methods or task.methods or list(METHODS), args.rates or task.rates
    tried = {(method, rate): _total_kl(curve(method, rate, 0)[-1]) for rate in rates for method in methods}
    best = {method: min(rates, key=lambda rate: tried[method, rate]) for method in methods}
    for seed in range(args.seeds):
        for method, rate in best.items():
            *earlier, last = curve(method, rate, seed)
            for figures in earlier:
                results.setdefault(f"{method} ({rate:g}), at {figures['rollouts']}", []).append(figures)
            results.setdefault(f"{method} ({rate:g})", []).append(last)
    return results


def _total_kl(figures: Figures) -> float:
    return figures["reverse_kl"] + figures["fixed_reverse_kl"] + figures["fixed_forward_kl"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--data", type=Path, default=Path("data"), help="The folder of Dolly's files.")
    parser.add_argument("--output", type=Path, default=Path("outputs/distillation"))
    parser.add_argument("--methods", nargs="+", choices=METHODS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", help="In place of the task's learning rates.")
    parser.add_argument("--rollouts", type=int, help="In place of our budget. Stock gets a multiple of it.")
    parser.add_argument("--settings", type=json.loads, default={}, help="Config fields for each method, as JSON.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    results = {}
    for name in args.tasks:
        folder = args.output / name
        folder.mkdir(parents=True, exist_ok=True)
        task = TASKS[name](folder, args.data)
        results[name] = compare(replace(task, rollouts=args.rollouts or task.rollouts), folder, args)
        print(f"\n{name}\n\n{table(results[name])}\n", flush=True)
    plot(results, args.output / "distillation.png")


if __name__ == "__main__":
    main()
