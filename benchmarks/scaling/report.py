"""The table, the fitted k and the plot. Each takes, for each contender, its figures at each seed."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from trl_ext.parscale.monitor import FIGURES

Results = dict[str, list[dict[str, float]]]
SIZES, STREAMS = ("p1", "p1-1.23x", "p1-1.46x"), ("p2", "p4")
PAIRS = [("p1-1.46x", "p1-1.23x"), ("p2", "p2-tied"), ("p4", "p2-tied"), ("p4", "p2"), ("p2-cross", "p2-self")]
PAPER_K = (0.33, 0.39)


def column(results: Results, name: str, figure: str = "loss") -> np.ndarray:
    return np.array([run[figure] for run in results[name]])


def change(results: Results, name: str, other: str = "p1") -> tuple[float, float]:
    """The mean difference in loss, seed by seed, and half the width of its 95% t interval."""
    differences = column(results, name) - column(results, other)
    return differences.mean(), stats.t.ppf(0.975, len(differences) - 1) * stats.sem(differences)


def loss_per_log_size(results: Results) -> float:
    sizes = [results[name][0]["parameters"] for name in SIZES]
    return np.polyfit(np.log(sizes), [column(results, name).mean() for name in SIZES], 1)[0]


def fit_k(results: Results) -> float:
    """The paper's k: P streams are worth 1 + k ln P times the parameters.

    Over so short a range, the P = 1 loss is taken as linear in ln N. That turns each P's gain into a multiple of N,
    and k is fitted to those by least squares.
    """
    gains = np.array([column(results, name).mean() - column(results, "p1").mean() for name in STREAMS])
    log_streams = np.log([results[name][0]["streams"] for name in STREAMS])
    return np.expm1(gains / loss_per_log_size(results)) @ log_streams / (log_streams @ log_streams)


def verdict_on_k(results: Results) -> str:
    if any(sum(change(results, name)) >= 0 for name in SIZES[1:]):
        return "The P = 1 sizes do not separate, so k is not fitted."
    seeds = len(results["p1"])
    draws = np.random.default_rng(0).integers(seeds, size=(2000, seeds))
    fits = [fit_k({name: [runs[seed] for seed in draw] for name, runs in results.items()}) for draw in draws]
    low, high = np.percentile(fits, [2.5, 97.5])
    return f"k = {fit_k(results):.2f}, with a 95% bootstrap interval over the seeds of {low:z.2f} to {high:.2f}."


def table(results: Results) -> str:
    def interval(*names: str) -> str:
        return "{:+.4f} ± {:.4f}".format(*change(results, *names))

    titles = ["Contender", "Parameters", "Held-out loss", "Change, 95% interval", *FIGURES, "CPU seconds"]
    lines = [titles, ["---"] * len(titles)]
    for name, runs in results.items():
        means = {figure: column(results, name, figure).mean() for figure in runs[0]}
        cells = [name, f"{means['parameters']:,.0f}", f"{means['loss']:.4f}", interval(name) if name != "p1" else ""]
        cells += [f"{means[figure]:.3f}" if figure in means else "" for figure in FIGURES]
        lines.append([*cells, f"{means['seconds']:.0f}"])
    pairs = [f"- {name} against {other}: {interval(name, other)}" for name, other in PAIRS]
    return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *pairs, "", verdict_on_k(results)])


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(7.5, 3.6), layout="constrained")
    axes, names = figure.subplots(), list(results)[1:]
    for row, name in enumerate(names):
        seeds = column(results, name) - column(results, "p1")
        mean, half_width = change(results, name)
        axes.plot(seeds, [row] * len(seeds), ".", color="silver", label="One seed" if row == 0 else None)
        axes.errorbar(mean, row, xerr=half_width, fmt="oC0", label="Mean, 95% interval" if row == 0 else None)
    for name in STREAMS:
        law = loss_per_log_size(results) * np.log1p(np.multiply(PAPER_K, np.log(results[name][0]["streams"])))
        label = "The paper's k, {} to {}".format(*PAPER_K) if name == STREAMS[0] else None
        axes.barh(names.index(name), np.ptp(law), 0.6, law.min(), color="C1", label=label)
    axes.axvline(0, color="grey", linestyle=":")
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="Held-out loss minus that of p1 at the same seed, in nats per character")
    axes.invert_yaxis()
    figure.legend(fontsize=8, loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=90)
