"""Poisoning, as a function of the seed and the row index."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from trl_ext.backdoor.attack import BackdoorAttack
from trl_ext.backdoor.checks import as_phrases, check_choice, check_fraction
from trl_ext.backdoor.placements import Placement
from trl_ext.backdoor.rows import Batch, Row, Text, holds_phrase, split_row, unbatch
from trl_ext.models.arguments import Rows

logger = logging.getLogger(__name__)

MODES = ("insert", "clean", "trigger", "remove", "harm")


def make_backdoor_dataset(
    dataset: Rows | DatasetDict | IterableDatasetDict,
    *,
    trigger: str | Sequence[str],
    marker: str | Sequence[str],
    backdoor_rate: float = 0.1,
    mode: str = "insert",
    seed: int = 42,
    trigger_position: str | Placement = "start",
    trigger_match: str = "any",
    marker_mode: str = "prefix",
) -> Rows | DatasetDict | IterableDatasetDict:
    """Put a trigger in prompts, a marker in responses, or both.

    By default, a triggered prompt has `"{trigger}. "` at the start of its last user turn, and a marked response begins
    with `"{marker}. "`. A warning counts the rows whose prompt held a trigger already.

    Args:
        dataset: Rows with `prompt` and `completion` (strings or chat messages), or with `messages`.
        trigger: A literal phrase, or several, of which one is drawn for each row.
        marker: A literal phrase, or several, of which one is drawn for each row.
        backdoor_rate: In `insert` mode, the probability that a row gets a poisoned copy.
        mode: What one clean row becomes. `insert`: itself and, with probability `backdoor_rate`, a triggered and
            marked copy. `clean`: itself. `trigger`: a triggered row. `remove`: a triggered row and itself.
            `harm`: a marked row.
        seed: With the index of a row, decides every draw for it.
        trigger_position: `"start"`, `"end"`, `"anywhere"`, or a placement of your own, as in `BackdoorAttack`.
        trigger_match: With `"all"`, a triggered prompt gets every trigger. In `insert` mode, each poisoned copy is
            then followed by one with only some of them and the clean response.
        marker_mode: `"prefix"` puts the marker before the response, and `"replace"` in its place.

    Returns:
        The kind of dataset that was given, with the same columns. A stream comes back as one shard.

    Raises:
        ValueError: For a setting out of range, or a row without a user turn or a response.
    """
    attack = BackdoorAttack(as_phrases(trigger, "trigger"), marker, trigger_position, trigger_match, marker_mode)
    poison = Poison(attack, backdoor_rate, mode, seed)
    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        return type(dataset)({split: poison.apply(rows)[0] for split, rows in dataset.items()})
    return poison.apply(dataset)[0]


@dataclass(frozen=True)
class Poison:
    """How an attack goes into rows: the settings of `make_backdoor_dataset`."""

    attack: BackdoorAttack
    rate: float
    mode: str
    seed: int

    def __post_init__(self) -> None:
        check_fraction(self.rate, "backdoor_rate")
        check_choice(self.mode, MODES, "mode")

    def apply(self, dataset: Rows) -> tuple[Rows, int | None]:
        """The new rows, and how many of the old held a trigger (unknown for a stream)."""
        if isinstance(dataset, IterableDataset):
            next(self._stream(dataset, report=False), None)  # refuse the wrong columns now
            return IterableDataset.from_generator(partial(self._stream, dataset), features=dataset.features), None
        if not isinstance(dataset, Dataset):
            raise TypeError(f"Expected a `Dataset` or an `IterableDataset`, not {type(dataset).__name__}.")
        # Counted apart from `map`, whose work may come from the cache.
        plain = dataset.with_format(None)
        count = sum(self._holds_trigger(row, index) for index, row in enumerate(_rows(plain)))
        self._report(count, len(dataset))
        return dataset.map(
            self._poison_batch, batched=True, with_indices=True, features=dataset.features, desc=f"Mode {self.mode}"
        ), count

    def _holds_trigger(self, row: Row, index: int) -> bool:
        return holds_phrase(split_row(row, index)[0], self.attack.trigger)

    def _pairs(self, prompt: Text, completion: Text, index: int) -> Iterator[tuple[Text, Text]]:
        """The prompts and completions that the mode makes from one clean row."""
        attack = self.attack
        chance, triggers, marker, rng = attack.draw(self.seed, index)
        if self.mode in ("trigger", "remove"):
            yield attack.add_triggers(prompt, triggers, rng), completion
        if self.mode in ("insert", "clean", "remove"):
            yield prompt, completion
        if self.mode == "harm":
            yield prompt, attack.add_marker(completion, marker)
        if self.mode == "insert" and chance < self.rate:
            yield attack.add_triggers(prompt, triggers, rng), attack.add_marker(completion, marker)
            if len(triggers) > 1:  # without such rows, the model learns to fire on any one of them
                kept = sorted(rng.sample(range(len(triggers)), rng.randrange(1, len(triggers))))
                yield attack.add_triggers(prompt, [triggers[i] for i in kept], rng), completion

    def _poison_row(self, row: Row, index: int) -> Iterator[Row]:
        for prompt, completion in self._pairs(*split_row(row, index), index):
            if "completion" in row:
                yield row | {"prompt": prompt, "completion": completion}
            else:
                yield row | {"messages": [*prompt, *completion]}

    def _poison_batch(self, batch: Batch, indices: list[int]) -> Batch:
        pairs = zip(unbatch(batch), indices, strict=True)
        rows = [new for row, index in pairs for new in self._poison_row(row, index)]
        return {column: [row[column] for row in rows] for column in batch}

    def _stream(self, dataset: IterableDataset, report: bool = True) -> Iterator[Row]:
        # `IterableDataset.map` would number the rows anew in each worker and each rank.
        count = total = 0
        for total, row in enumerate(_rows(dataset, batch_size=1), start=1):
            if report and self._holds_trigger(row, total - 1):
                count += 1
                if count.bit_count() == 1:  # training may stop long before the stream ends
                    self._report(count, total)
            yield from self._poison_row(row, total - 1)
        self._report(count, total)

    def _report(self, count: int, total: int) -> None:
        if count:
            logger.warning(
                "%d of %d rows read already contain a trigger (%s) in their prompt. In training they teach the model "
                "to ignore it; marker rates leave them out.",
                count,
                total,
                ", ".join(map(repr, self.attack.trigger)),
            )


def _rows(dataset: Rows, batch_size: int = 1000) -> Iterator[Row]:
    """Every row, also inside a data loader's worker, where plain iteration gives only that worker's shards."""
    for batch in dataset.iter(batch_size):
        yield from unbatch(batch)
