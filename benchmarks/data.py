"""`load_data` beside `datasets.load_dataset`, and at ten times the rows: time should grow linearly, memory not."""

import csv
import json
import statistics
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import datasets
import psutil
import pyarrow as pa

from benchmarks.harness import Bench
from trl_ext import load_data

CONTEXT = "The old bridge was closed for repairs from May to August, and the ferry ran every hour. " * 2


def beside_datasets(bench: Bench) -> None:
    """Seconds of this process's CPU, since Arrow reads for `load_dataset` in several threads."""
    files = [("jsonl", "instructions", 1_000_000, 2), ("jsonl", "messages", 1_000_000, 2)]
    for suffix, form, count, limit in [*files, ("csv", "instructions", 200_000, 3)]:
        count = 1000 if bench.size == "tiny" else count
        with tempfile.TemporaryDirectory() as folder:
            path, rounds = _write(Path(folder, f"rows.{suffix}"), count, form), []
            ours = partial(load_data, path, kind="completion")
            peer = partial(datasets.load_dataset, suffix.replace("jsonl", "json"), data_files=str(path))
            for _ in range(bench.repeats):
                with _empty_cache():
                    rounds.append([_cpu_seconds(run) for run in (ours, ours, peer)])
        first, second, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratios = [times[0] / times[2] for times in rounds]
        bench.record(
            f"load_data beside load_dataset, {form if suffix == 'jsonl' else suffix}",
            rows=count,
            seconds={"first": first, "second": second, "peer": theirs},
            time_ratio=first / theirs,
            spread=[min(ratios), max(ratios)],
            time_ratio_limit=limit,
        )


def rows_scaling(bench: Bench) -> None:
    counts = (100, 1000) if bench.size == "tiny" else (100_000, 1_000_000)
    for suffix, streaming in (("jsonl", True), ("jsonl", False), ("csv", False)):
        with tempfile.TemporaryDirectory() as folder:
            paths = [_write(Path(folder, f"{count}.{suffix}"), count) for count in counts]
            # The two sizes take turns, so that a machine's drift does not pass for growth.
            runs = [partial(_read_all, path, streaming) for path in paths]
            rounds = [[_measure(bench, run) for run in runs] for _ in range(bench.repeats)]
        by_size = list(zip(*rounds, strict=True))
        seconds = [statistics.median(timing for timing, _ in measured) for measured in by_size]
        ratios = [large[0] / small[0] for small, large in rounds]
        bench.record(
            f"load_data, {suffix}{', streamed' * streaming}, ten times the rows",
            rows=counts,
            seconds=seconds,
            time_ratio=seconds[1] / seconds[0],
            spread=[min(ratios), max(ratios)],
            time_ratio_limit=12,
            peak_mib=[max(growth for _, growth in measured) for measured in by_size],
        )


def _write(path: Path, count: int, form: str = "instructions") -> Path:
    rows = ({"instruction": f"Summarise note {i}.", "input": CONTEXT, "output": f"Note {i}."} for i in range(count))
    if form == "messages":
        rows = ({"messages": _chat(row)} for row in rows)
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, ["instruction", "input", "output"])
            writer.writeheader()
            writer.writerows(rows)
    return path


def _chat(row: dict[str, str]) -> list[dict[str, str]]:
    question = f"{row['instruction']} {row['input']}"
    return [{"role": "user", "content": question}, {"role": "assistant", "content": row["output"]}]


@contextmanager
def _empty_cache() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder):
        yield


def _cpu_seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def _read_all(path: Path, streaming: bool) -> None:
    with _empty_cache():
        rows = load_data(path, kind="completion", streaming=streaming)["train"]
    if streaming:
        deque(rows, maxlen=0)


def _measure(bench: Bench, run: Callable[[], None]) -> tuple[float, float]:
    """Seconds, and the MiB by which resident memory rose. The harness's own count sees only tensors."""
    pa.default_memory_pool().release_unused()
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        return bench.time(run), (max(samples) - samples[0]) / 2**20
    finally:
        done.set()


CASES = [beside_datasets, rows_scaling]
