"""Weigh streams against parameters: `python -m benchmarks.scaling --train_file TEXT --test_file TEXT`.

Each run is saved as it ends, and the same command goes on where it stopped.
"""

import argparse
import zlib
from pathlib import Path

import torch
import transformers

from benchmarks.results import kept
from benchmarks.scaling.report import Results, plot, table
from benchmarks.scaling.runs import CONTENDERS, characters, run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train_file", type=Path, required=True)
    parser.add_argument("--test_file", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("outputs/scaling"))
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--learning_rate", type=float, default=1e-2)
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 1:
        parser.error("An interval needs at least two seeds, and a run at least one step.")

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()  # each conversion would list its new tensors
    texts = characters(args.train_file), characters(args.test_file)
    checksum = zlib.crc32(args.train_file.read_bytes() + args.test_file.read_bytes())  # other text, other results
    folder = args.output / f"{checksum:08x}-{args.steps}steps-{args.learning_rate:g}"
    folder.mkdir(parents=True, exist_ok=True)

    def figures(name: str, seed: int) -> list[dict[str, float]]:
        settings = {"steps": args.steps, "learning_rate": args.learning_rate}
        return kept(folder / f"{name}-{seed}.json", lambda: [run(name, seed, *texts, **settings)])

    results: Results = {name: [] for name in CONTENDERS}
    for seed in range(args.seeds):  # outermost, so that a run cut short leaves whole seeds
        for name in CONTENDERS:
            results[name] += figures(name, seed)
    print(f"\n{table(results)}")
    plot(results, args.output / "scaling.png")


if __name__ == "__main__":
    main()
