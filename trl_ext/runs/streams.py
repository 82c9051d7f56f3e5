"""Training on a stream: resuming in any pass over it, and sharing it among processes."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from datasets import IterableDataset

SHARDS_PER_PROCESS = 4  # with fewer, one short shard would make its process repeat rows far more than the others


def stream_position(state: dict[str, Any], accumulation_steps: int) -> tuple[int, int]:
    """The pass in which a saved trainer state stopped, and the batches that it had read of that pass."""
    # A stream's `epoch` is its whole passes, plus the batches of this pass over those of the whole run.
    passes = max(math.ceil(state["epoch"]) - 1, 0)
    return passes, round((state["epoch"] - passes) * state["max_steps"] * accumulation_steps)


def shared_stream(dataset: Any, processes: int, *, by_shard: bool) -> Any:
    """Accelerate gives each process shards of its own, and the first to run out would leave the rest waiting."""
    if not isinstance(dataset, IterableDataset) or not 1 < processes <= dataset.num_shards:
        return dataset
    if by_shard and dataset.num_shards >= SHARDS_PER_PROCESS * processes:
        return dataset.repeat(None)
    return _Unsharded(dataset)


class _Unsharded(torch.utils.data.IterableDataset):
    """Hides a stream's shards from Accelerate, so that each process reads every row and keeps its share."""

    def __init__(self, stream: IterableDataset) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch)
