"""ParScale beside its base model at P times the batch, and its latency at batch 1."""

import statistics
from functools import partial
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from benchmarks.harness import Bench
from trl_ext.parscale.monitor import StreamMonitor

FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
# Family, FIELDS and vocabulary: SmolLM2-135M on the CPU, Qwen2.5-1.5B on a GPU.
SHAPES = {
    "tiny": ("llama", (32, 64, 2, 4, 2), 64),
    "cpu": ("llama", (576, 1536, 30, 9, 3), 49152),
    "cuda": ("qwen2", (1536, 8960, 28, 12, 2), 151936),
}
TRAINING = {"tiny": (1, 8), "cpu": (1, 128), "cuda": (2, 1024)}  # batch, length
DECODING = {"tiny": (1, 4, 2), "cpu": (2, 48, 32), "cuda": (8, 128, 64)}  # batch, prompt, new tokens
STREAMS = 4
LAYOUTS = {"gated": {"parscale_prefix_gate": True, "parscale_damped_merge": True}, "published layout": {}}
PEER = "the base model at P times the batch"


def random_model(bench: Bench, **parscale: Any) -> PreTrainedModel:
    family, sizes, vocab_size = SHAPES[bench.size]
    fields = dict(zip(FIELDS, sizes, strict=True), vocab_size=vocab_size, tie_word_embeddings=True, **parscale)
    config = AutoConfig.for_model(f"{family}_parscale" if parscale else family, **fields)
    with torch.device(bench.device):
        dtype = torch.bfloat16 if bench.size == "cuda" else torch.float32
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def random_rows(model: PreTrainedModel, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def train_step(model: PreTrainedModel, batch: int, length: int) -> None:
    rows = random_rows(model, batch, length)
    model.train()(rows, labels=rows, use_cache=False).loss.backward()
    model.zero_grad()


def decode(model: PreTrainedModel, batch: int, prompt: int, new: int) -> None:
    rows = random_rows(model, batch, prompt)
    model.eval().generate(rows, attention_mask=torch.ones_like(rows), max_new_tokens=new, eos_token_id=None)


def beside_the_base(bench: Bench) -> None:
    """The base applies its LM head to P times as many rows, which counts in ParScale's favour."""
    base = random_model(bench)
    for layout, fields in LAYOUTS.items():
        model = random_model(bench, parscale_n=STREAMS, **fields)
        StreamMonitor(model, training_only=True)  # what `ParScaleCallback` adds to each step
        for job, run, sizes in (("training", train_step, TRAINING), ("decoding", decode, DECODING)):
            batch, *lengths = sizes[bench.size]
            bench.compare(
                f"ParScale {job}, P = {STREAMS}, {layout}",
                partial(run, model, batch, *lengths),
                {PEER: partial(run, base, STREAMS * batch, *lengths)},
                {PEER: 1 / 1.2},
            )


def latency_at_batch_one(bench: Bench) -> None:
    """Milliseconds for each generated token, prefill included, in eager `generate`."""
    if bench.size == "cpu":
        return
    _, prompt, new = DECODING[bench.size]
    variants = {"P = 1": {"parscale_n": 1}}
    variants |= {f"P = 8, {name}": {"parscale_n": 8, **fields} for name, fields in LAYOUTS.items()}
    runs = {name: partial(decode, random_model(bench, **fields), 1, prompt, new) for name, fields in variants.items()}
    peaks = {name: bench.peak_memory(run) for name, run in runs.items()}  # doubles as the warm-up
    rounds = [{name: 1000 * bench.time(run) / new for name, run in runs.items()} for _ in range(bench.repeats)]
    for name in runs:
        times = [each[name] for each in rounds]
        figures = {
            "ms_per_token": statistics.median(times),
            "spread": [min(times), max(times)],
            "peak_mib": peaks[name],
        }
        bench.record(f"ParScale latency at batch 1, {name}", **figures)


CASES = [beside_the_base, latency_at_batch_one]
