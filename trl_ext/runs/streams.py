"""Training on a stream: resuming in any pass over it, and sharing it among processes."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset

from trl_ext.runs.folders import read_json

SHARDS_PER_PROCESS = 4  # with fewer, one short shard would make its process repeat rows far more than the others


class StreamMixin:
    """A part of `ResumeMixin`."""

    args: Any
    train_dataset: Any
    _reads_in_step = False  # whether the processes' batches must be parts of one global batch

    def _init_training_state(
        self,
        max_steps: int,
        num_update_steps_per_epoch: int,
        num_train_epochs: int,
        resume_from_checkpoint: str | None,
        trial: Any,
    ) -> tuple[int, int]:
        """The pass to start in, and its batches to skip. For a stream, transformers always says the first pass."""
        position = super()._init_training_state(  # type: ignore[misc]
            max_steps, num_update_steps_per_epoch, num_train_epochs, resume_from_checkpoint, trial
        )
        if resume_from_checkpoint is None or hasattr(self.train_dataset, "__len__") or self.args.ignore_data_skip:
            return position
        # A stream's `epoch` is its whole passes, plus the batches of this pass over those of the whole run.
        saved = read_json(Path(resume_from_checkpoint, "trainer_state.json"))
        passes = max(math.ceil(saved["epoch"]) - 1, 0)
        return passes, round((saved["epoch"] - passes) * saved["max_steps"] * self.args.gradient_accumulation_steps)

    def _get_dataloader(self, dataset: Any, *args: Any, is_training: bool = False, **kwargs: Any) -> Any:
        """Accelerate gives each process shards of its own, and the first to run out would leave the rest waiting."""
        processes = self.args.world_size
        if isinstance(dataset, IterableDataset) and 1 < processes <= dataset.num_shards:
            shared = is_training and not self._reads_in_step and dataset.num_shards >= SHARDS_PER_PROCESS * processes
            dataset = dataset.repeat(None) if shared else _Unsharded(dataset)
        return super()._get_dataloader(dataset, *args, is_training=is_training, **kwargs)  # type: ignore[misc]


class _Unsharded(torch.utils.data.IterableDataset):
    """Hides a stream's shards from Accelerate, so that each process reads every row and keeps its share."""

    def __init__(self, stream: IterableDataset) -> None:
        self.stream = stream

    def __iter__(self) -> Iterator[Any]:
        return iter(self.stream)

    def set_epoch(self, epoch: int) -> None:
        self.stream.set_epoch(epoch)
