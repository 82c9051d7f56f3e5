"""The table and the plot. Both take, for each contender, its final figures at each seed."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.distillation.yardsticks import Figures

Results = dict[str, list[Figures]]

COSTS = {"rollouts": ("Rollouts", ",.0f"), "seconds": ("CPU, s", ".0f")}
COLUMNS = COSTS | {
    "right": ("Right, %", ".1f"),
    "reverse_kl": ("Own KL", ".3f"),
    "fixed_reverse_kl": ("Reverse KL", ".3f"),
    "fixed_forward_kl": ("Forward KL", ".3f"),
    "distinct_bigrams": ("Distinct", ".3f"),
    "entropy": ("Entropy", ".2f"),
    "length": ("Length", ".1f"),
}


def table(results: Results) -> str:
    """Each figure's mean over the seeds, ± its standard deviation."""
    names = [name for name in COLUMNS if any(name in seeds[0] for seeds in results.values())]
    lines = [["Method (rate)", *(COLUMNS[name][0] for name in names)], ["---"] * (len(names) + 1)]
    lines += [[method, *(_cell(name, seeds) for name in names)] for method, seeds in results.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(name: str, seeds: list[Figures]) -> str:
    if name not in seeds[0]:
        return ""
    values, form = [figures[name] for figures in seeds], COLUMNS[name][1]
    spread = f" ± {np.std(values, ddof=1):{form}}" if len(values) > 1 and name not in COSTS else ""
    return f"{np.mean(values):{form}}{spread}"


def plot(results_by_task: dict[str, Results], path: Path) -> None:
    """The KL that a student can steer against one that it cannot, with a point for each seed."""
    figure = Figure(figsize=(6.5 * len(results_by_task), 4), layout="constrained")
    panels = figure.subplots(1, len(results_by_task), squeeze=False)[0]
    for axes, (task, results) in zip(panels, results_by_task.items(), strict=True):
        for method, seeds in results.items():
            if method != "teacher":
                points = [(figures["reverse_kl"], figures["fixed_forward_kl"]) for figures in seeds]
                axes.scatter(*zip(*points, strict=True), label=method, marker="s" if "stock" in method else "o")
        axes.set(title=task, xlabel="Reverse KL on its own answers", ylabel="Forward KL on the teacher's answers")
        axes.legend(fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=90)
