"""Compare Edit Flows' variants with mask diffusion: `python -m benchmarks.writing brackets sorting`.

Each run is saved as it ends, and the same command goes on where it stopped. Delete a run's JSON file to score its
weights again.
"""

import argparse
from pathlib import Path
from statistics import mean, stdev

import datasets
import torch

from benchmarks.results import kept
from benchmarks.writing.runs import METHODS, PASSES, run
from benchmarks.writing.tasks import TASKS


def compare(task: str, args: argparse.Namespace) -> list[dict]:
    """Every seed's records, for each method at the learning rate that did best on the first seed."""

    def records(method: str, rate: float, seed: int) -> list[dict]:
        path = args.output / f"{task}-{method}-{args.steps}-{args.samples}-{rate:g}-{seed}.json"
        weights = path.with_suffix(".safetensors")
        found = kept(path, lambda: run(TASKS[task], method, rate, seed, args.steps, args.samples, weights))
        return [record | {"rate": rate} for record in found]

    def merit(method: str, rate: float) -> float:
        return mean(record["right"] for record in records(method, rate, 0)[: len(PASSES)])  # its first sampler's

    best = {method: max((merit(method, rate), rate) for rate in args.rates)[1] for method in args.methods}
    return [record for seed in range(args.seeds) for choice in best.items() for record in records(*choice, seed)]


def table(records: list[dict]) -> str:
    def values(sampler: str, passes: int, name: str) -> list[float]:
        return [record[name] for record in records if (record["sampler"], record["passes"]) == (sampler, passes)]

    def percent(shares: list[float]) -> str:
        return f"{100 * mean(shares):.0f}" + (f" ± {100 * stdev(shares):.0f}" if len(shares) > 1 else "")

    header = ["", *(f"Right at {passes}, %" for passes in PASSES), "Length", "When right", "Rate"]
    lines = [header, ["---"] * len(header)]
    for sampler in dict.fromkeys(record["sampler"] for record in records):
        middle = [mean(values(sampler, PASSES[1], name)) for name in ("length", "right_length", "rate")]
        shares = [percent(values(sampler, passes, "right")) for passes in PASSES]
        lines.append([sampler, *shares, *map(format, middle, [".1f", ".1f", "g"])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+", choices=TASKS)
    parser.add_argument("--output", type=Path, default=Path("outputs/writing"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["masks", "plain", "cached"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+", default=[1.5e-3, 3e-3], help="The learning rates to try.")
    parser.add_argument("--steps", type=int, default=2000, help="Training steps for each run.")
    parser.add_argument("--samples", type=int, default=500, help="Texts to check, for each sampler and its passes.")
    args = parser.parse_args()

    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    args.output.mkdir(parents=True, exist_ok=True)
    for task in args.tasks:
        print(f"\n{task}\n\n{table(compare(task, args))}\n", flush=True)


if __name__ == "__main__":
    main()
