"""The contenders, and one run of one: a tiny Llama learns text character by character, under the stock trainer."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedModel, Trainer, TrainingArguments, set_seed

from benchmarks.shapes import quiet
from trl_ext import convert_to_parscale
from trl_ext.parscale.controls import isolate_streams, tie_streams
from trl_ext.parscale.monitor import StreamMonitor

LENGTH, BATCH = 32, 64
# So narrow that its size holds it back, and not its data. Wider ones could not be told apart in this many steps.
SHAPE = {
    "vocab_size": 97,
    "hidden_size": 16,
    "intermediate_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.1,
    "use_cache": False,
}
CROSS = {"enable_cross_attn": True, "enable_replica_rope": True}
# The sizes are those that the paper's law, at k = 0.33, equates with two and four streams.
CONTENDERS: dict[str, dict[str, Any]] = {
    "p1": {"parscale_n": 1},
    "p1-1.23x": {"parscale_n": 1, "hidden_size": 18, "intermediate_size": 57},
    "p1-1.46x": {"parscale_n": 1, "hidden_size": 20, "intermediate_size": 62},
    "p2-tied": {"parscale_n": 2},
    "p2": {"parscale_n": 2},
    "p4": {"parscale_n": 4},
    "p2-self": {"parscale_n": 2, **CROSS},
    "p2-cross": {"parscale_n": 2, **CROSS},
}
CONTROLS = {"p2-tied": tie_streams, "p2-self": isolate_streams}


def characters(path: Path) -> Tensor:
    """A token for each byte: one for each printable ASCII character, one for all below and one for all above."""
    text = path.read_bytes()
    if len(text) < LENGTH:
        raise ValueError(f"{path} holds {len(text)} bytes, and a row needs {LENGTH}.")
    return torch.tensor(list(text)).clamp(31, 127) - 31


def build(name: str, seed: int) -> PreTrainedModel:
    """For one seed, all contenders of one width start from the same shared weights."""
    base = LlamaForCausalLM(LlamaConfig(**SHAPE))
    set_seed(seed)
    model = convert_to_parscale(base, from_scratch=True, parscale_n_tokens=4, **CONTENDERS[name])
    if name in CONTROLS:
        CONTROLS[name](model)
    return model


def run(name: str, seed: int, train: Tensor, test: Tensor, *, steps: int, learning_rate: float) -> dict[str, float]:
    """The held-out figures after training. The seed also sets the order of the rows, which may start anywhere."""
    model, start = build(name, seed), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            learning_rate=learning_rate,
            warmup_steps=0.1,
            seed=seed,
            use_cpu=True,
            remove_unused_columns=False,
            save_strategy="no",
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        quiet(Trainer(model, args, data_collator=_batch, train_dataset=train.unfold(0, LENGTH, 1))).train()

    monitor = StreamMonitor(model) if model.config.parscale_n > 1 else None
    rows = test.unfold(0, LENGTH, LENGTH)
    with torch.no_grad():
        total = sum(model.eval()(part, labels=part).loss.item() * len(part) for part in rows.split(BATCH))
    return {
        "loss": total / len(rows),
        "streams": model.config.parscale_n,
        "parameters": model.model.num_parameters(exclude_embeddings=True),
        "seconds": time.process_time() - start,
        **(monitor.read() if monitor else {}),
    }


def _batch(rows: list[Tensor]) -> dict[str, Tensor]:
    return dict.fromkeys(("input_ids", "labels"), torch.stack(rows))
