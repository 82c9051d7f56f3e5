"""What a run's fingerprint costs beside loading the same rows or model, in this process's CPU time."""

import statistics
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pyarrow as pa
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.data import _empty_cache, _write
from benchmarks.harness import Bench
from trl_ext import load_data
from trl_ext.runs.fingerprint import digest

SMOLLM2_360M = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32, "vocab_size": 49152}
SMOLLM2_360M |= {"num_attention_heads": 15, "num_key_value_heads": 5, "tie_word_embeddings": True}
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 32, "num_attention_heads": 2}


def rows_fingerprint(bench: Bench) -> None:
    for form in ("instructions", "messages"):
        with tempfile.TemporaryDirectory() as folder:
            path = _write(Path(folder, "rows.jsonl"), 1000 if bench.size == "tiny" else 1_000_000, form)
            _beside_load(bench, form, partial(_train_rows, path), path, limit=0.1)


def model_fingerprint(bench: Bench) -> None:
    """A bfloat16 checkpoint. In its own dtype it is only mapped, so the hash is the first to read its bytes."""
    config = AutoConfig.for_model("llama", **(TINY if bench.size == "tiny" else SMOLLM2_360M))
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        for dtype in ("float32", "bfloat16"):
            load = partial(AutoModelForCausalLM.from_pretrained, folder, dtype=dtype, device_map=bench.device)
            _beside_load(bench, f"model in {dtype}", load, Path(folder, "model.safetensors"), limit=0.5)


def _train_rows(path: Path) -> object:
    return load_data(path, kind="completion")["train"]


def _beside_load(bench: Bench, name: str, load: Callable[[], object], file: Path, limit: float) -> None:
    rounds = []
    for _ in range(bench.repeats):
        with _empty_cache():
            start = time.process_time()
            loaded = load()
            middle = time.process_time()
            digest(loaded)
            rounds.append((middle - start, time.process_time() - middle))
            extra = _peak_mib(bench, partial(digest, loaded))
            del loaded
    loading, hashing = map(statistics.median, zip(*rounds, strict=True))
    bench.record(
        f"fingerprint beside first load, {name}",
        seconds={"load": loading, "fingerprint": hashing},
        time_ratio=hashing / loading,
        time_ratio_limit=limit,
        mib={"file": file.stat().st_size / 2**20, "extra": extra},
    )


def _peak_mib(bench: Bench, run: Callable[[], object]) -> float:
    """The sum of the peaks of tensors, of Arrow's buffers and of Python's and NumPy's objects."""
    usual = pa.default_memory_pool()
    _POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        return bench.peak_memory(run) + (pool.max_memory() + tracemalloc.get_traced_memory()[1]) / 2**20
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)


_POOLS: list[pa.MemoryPool] = []  # a pool must outlive its buffers
CASES = [rows_fingerprint, model_fingerprint]
