"""Dropping the rows that do not fit, and counting those and the ones that were cut."""

from collections import Counter
from itertools import islice
from typing import Any

from accelerate.logging import get_logger
from datasets import Dataset
from transformers import TrainerCallback

from trl_ext.models.arguments import Rows

logger = get_logger(__name__)

STREAM_PREVIEW = 1000  # a stream is refused if none of its first rows, this many, fits
STREAM_CHUNK = 32
_ADVICE = "Raise `max_length` or lower `source_length`."


def keep_fitting(encoded: Rows, may_cut: bool, max_length: int | None, name: str) -> Rows:
    """The encoded rows that fit. A dataset's counts are logged now, and a stream's travel with its rows."""

    def is_kept(fits: bool, cut: bool) -> bool:
        return fits and (may_cut or not cut)

    if isinstance(encoded, Dataset):
        kept = encoded.filter(is_kept, input_columns=["fits", "cut"])
        cut, dropped = sum(kept["cut"]), len(encoded) - len(kept)
        summary = f"{name}: of {len(encoded)} rows, {cut} were cut and {dropped} dropped"
        summary += f" to fit {max_length} tokens" if max_length else ""
        if not len(kept):
            raise ValueError(f"{summary}, which leaves none. {_ADVICE}")
        (logger.warning if cut or dropped else logger.info)(f"{summary}.")
        return kept

    if not any(is_kept(row["fits"], row["cut"]) for row in islice(encoded, STREAM_PREVIEW)):
        raise ValueError(f"{name}: none of the stream's first rows fits {max_length} tokens. {_ADVICE}")
    unreported = 0

    def drop_and_count(chunk: dict[str, list], indices: list[int]) -> dict[str, list]:
        """A stream may be read in another process, so each kept row reports the dropped ones beside it."""
        nonlocal unreported
        unreported = unreported if indices[0] else 0
        counts: dict[int, list[int]] = {}
        for index, (fits, cut) in enumerate(zip(chunk["fits"], chunk["cut"], strict=True)):
            if is_kept(fits, cut):
                counts[index], unreported = [int(cut), unreported], 0
            else:
                unreported += 1
        if counts:  # the stream may end here
            counts[max(counts)][1] += unreported
            unreported = 0
        columns = {column: [values[index] for index in counts] for column, values in chunk.items()}
        return columns | {"overlong": list(counts.values())}

    return encoded.map(drop_and_count, with_indices=True, batched=True, batch_size=STREAM_CHUNK)


class StreamCounts(TrainerCallback):
    """Says at the end of training how many of a stream's rows were cut or dropped."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()

    def add(self, figures: dict[str, float]) -> None:
        self._totals.update({name: int(figures.get(name, 0)) for name in ("rows_cut", "rows_dropped")})

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        if self._totals.total():
            cut, dropped = self._totals["rows_cut"], self._totals["rows_dropped"]
            logger.warning(f"train: of the stream's rows that this run read, {cut} were cut and {dropped} dropped.")
        self._totals.clear()
