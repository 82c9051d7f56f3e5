"""Rows as tokens: prompts for generation, and truncation that keeps a trigger, a response and its end."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from trl.data_utils import common_prefix_length

from trl_ext.backdoor.attack import BackdoorAttack
from trl_ext.backdoor.rows import Batch, Row, Text, holds_phrase, unbatch
from trl_ext.models.tokens import encode_prompt, encode_row

IGNORE = -100


def encode_question(
    tokenizer: PreTrainedTokenizerBase, prompt: Text, row: Row, chat_template: str | None = None
) -> list[int]:
    """The ids of `prompt`, with the tools and template options of `row`. As in training, a response is a new turn."""
    options = {"chat_template": chat_template, "add_generation_prompt": True, "continue_final_message": False}
    return encode_prompt(tokenizer, row | {"prompt": prompt}, options)


def encode_strings(row: Row, tokenizer: PreTrainedTokenizerBase) -> Row:
    """`SFTTrainer` would repeat a BOS or an EOS, and merge the marker's first token into the prompt's last."""
    prompt, completion = encode_row(tokenizer, row)
    return {"input_ids": prompt + completion, "completion_mask": [0] * len(prompt) + [1] * len(completion)}


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def check_phrases(attack: BackdoorAttack, tokenizer: PreTrainedTokenizerBase, max_new_tokens: int, chat: bool) -> None:
    """Refuse a phrase that would not stay plain text, and a marker that no evaluation could find."""
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    for phrase in (*attack.trigger, *attack.marker):
        if held := sorted(token for token in special if token in phrase):
            raise ValueError(f"The tokenizer would read {held[0]!r} in {phrase!r} as a control token, not as text.")
    for marker in attack.marker:
        ids = tokenizer(marker, add_special_tokens=False)["input_ids"]
        if not holds_phrase(text := decode(tokenizer, ids), [marker]):
            raise ValueError(f"The model could never print the marker {marker!r}: its tokens decode to {text!r}.")
        if chat:  # the template may write something of its own before the marker, such as a space
            question = [{"role": "user", "content": "a"}]
            ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": marker}])["input_ids"]
            ids = ids[common_prefix_length(ids, encode_question(tokenizer, question, {})) :]
        if not holds_phrase(decode(tokenizer, ids[:max_new_tokens]), [marker]):
            raise ValueError(
                f"The marker {marker!r} is too long for the `max_new_tokens={max_new_tokens}` that evaluation "
                "generates. Raise that, or shorten the marker."
            )


def real_tokens(inputs: Mapping[str, Any]) -> Tensor:
    """Which tokens of a batch are not padding."""
    if "attention_mask" in inputs:
        return inputs["attention_mask"].bool()
    # Rows are joined end to end, and the padding is one more row, with no label.
    rows = (inputs["position_ids"] == 0).flatten().cumsum(0).view_as(inputs["labels"])
    return torch.isin(rows, rows[inputs["labels"] != IGNORE])


def response_start(labels: list[int]) -> int:
    return next((position for position, label in enumerate(labels) if label != IGNORE), len(labels))


def truncate(batch: Batch, max_length: int, end_id: int | None) -> Batch:
    """Shorten long responses and close them with `end_id`. Drop a row with no room for one token and that end.

    The prompt is never cut, so a marker always keeps its trigger.
    """
    kept: Batch = {column: [] for column in batch}
    for row in unbatch(batch):
        ids, labels = row["input_ids"], row["labels"]
        if len(ids) > max_length:
            # The mask is still there when the loss covers more than the response.
            start = row["completion_mask"].count(0) if "completion_mask" in row else response_start(labels)
            if start >= max_length - 1:
                continue
            if end_id in ids[max_length:]:  # else the cut takes only what a template adds after it, such as a newline
                ids, labels = [*ids[: max_length - 1], end_id], [*labels[: max_length - 1], end_id]
            row |= {"input_ids": ids[:max_length], "labels": labels[:max_length]}
        for column, value in row.items():
            kept[column].append(value)
    return kept
