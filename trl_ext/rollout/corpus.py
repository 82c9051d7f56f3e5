"""A text corpus for the language-modelling term, read in an order that depends on the step alone."""

from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import pyarrow.compute
from datasets import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase
from trl import GRPOConfig

from trl_ext.models.tokens import encode_row

Row = dict[str, Any]


class Corpus:
    """`text` rows get an EOS and are packed into blocks. `messages` rows are scored whole, and `prompt` and
    `completion` rows on the completion; both are cut at `max_length`.

    Each row comes out as `ids` and `context`, the number of leading tokens that are not scored.
    """

    def __init__(
        self,
        dataset: Dataset | IterableDataset,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        max_length: int,
        args: GRPOConfig,
    ) -> None:
        columns = list(next(iter(dataset), ()))
        if not columns:
            raise ValueError(f"`{name}` is empty.")
        accepted = (["prompt", "completion"], ["messages"], ["text"])
        used = next((names for names in accepted if set(names) <= set(columns)), None)
        if used is None:
            raise ValueError(
                f"`{name}` has the columns {columns}. It needs source text: `text`, `messages`, "
                "or `prompt` and `completion`."
            )
        options = {"tokenizer": tokenizer, "max_length": max_length}
        encode = _pack if used == ["text"] else partial(_label, template_kwargs=args.chat_template_kwargs or {})
        used += [column for column in ("tools", "chat_template_kwargs") if column in columns]
        self.rows = dataset.select_columns(used).map(encode, batched=True, remove_columns=used, fn_kwargs=options)
        if next(iter(self.rows), None) is None:
            raise ValueError(f"No row of `{name}` has a token to predict within its first {max_length}.")
        self._stream: Iterator[Row] = iter(())
        self._position: int | None = None
        self._seed = args.seed

    def longest(self) -> int:
        """The most tokens in a row. Of a stream, only the first row is seen."""
        if isinstance(self.rows, IterableDataset):
            return len(next(iter(self.rows))["ids"])
        return pyarrow.compute.max(pyarrow.compute.list_value_length(self.rows.data.column("ids"))).as_py()

    def take(self, position: int, size: int) -> list[Row]:
        """`size` rows from this position of the endlessly reshuffled corpus."""
        if position != self._position:  # the first call, or a resumed run
            endless = (row for epoch in count() for row in self.rows.shuffle(seed=self._seed + epoch))
            self._stream = islice(endless, position, None)
        self._position = position + size
        return list(islice(self._stream, size))


def _pack(rows: dict[str, list], tokenizer: PreTrainedTokenizerBase, max_length: int) -> dict[str, list]:
    documents = (encode_row(tokenizer, {"text": text}) for text in rows["text"] if text and text.strip())
    stream = [token for opening, body in documents for token in opening + body]
    blocks = [stream[start : start + max_length] for start in range(0, len(stream) - 1, max_length)]
    return {"ids": blocks, "context": [1] * len(blocks)}


def _label(
    rows: dict[str, list], tokenizer: PreTrainedTokenizerBase, max_length: int, template_kwargs: dict[str, Any]
) -> dict[str, list]:
    labelled: dict[str, list] = {"ids": [], "context": []}
    for values in zip(*rows.values(), strict=True):
        prompt, completion = encode_row(tokenizer, dict(zip(rows, values, strict=True)), template_kwargs)
        ids, context = (prompt + completion)[:max_length], 1 if "messages" in rows else max(len(prompt), 1)
        if len(ids) > context:
            labelled["ids"].append(ids)
            labelled["context"].append(context)
    return labelled
