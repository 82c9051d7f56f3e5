"""Rows as tokens, and the checks that an attack's phrases come through the tokenizer and the chat template."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase
from trl.data_utils import common_prefix_length

from trl_ext.backdoor.attack import BackdoorAttack
from trl_ext.backdoor.reasoning import answer_start
from trl_ext.backdoor.rows import Row, Text, holds_phrase
from trl_ext.models.tokens import encode_prompt, encode_row, template_options

logger = logging.getLogger(__name__)

IGNORE = -100


def encode_question(tokenizer: PreTrainedTokenizerBase, prompt: Text, row: Row) -> list[int]:
    """The ids of `prompt`, with the tools and template options of `row`. As in training, a response is a new turn."""
    options = {"add_generation_prompt": True, "continue_final_message": False}
    return encode_prompt(tokenizer, row | {"prompt": prompt}, options)


def decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


@dataclass
class RowEncoder:
    """Tokenises a prompt with its response. It cuts only the response, so a marker always keeps its trigger.

    Attributes:
        turn_end: The token that closes a chat's response, if the template has one.
        masking_template: With `assistant_only_loss`, a template that marks the responses, if the tokenizer's does not.
    """

    tokenizer: PreTrainedTokenizerBase
    max_length: int | None = None
    turn_end: int | None = None
    completion_only_loss: bool = True
    assistant_only_loss: bool = False
    masking_template: str | None = None

    def __call__(self, row: Row, marker: str | None = None) -> Row:
        """`input_ids` and `labels`. Both are empty if `max_length` leaves no room for a response, or for `marker`."""
        ids, start, mask = self._encode(row)
        labels = [token if trained else IGNORE for token, trained in zip(ids, mask, strict=True)]
        if self.completion_only_loss:
            labels[:start] = [IGNORE] * start
        if marker and not self._trains(labels[start:], marker):
            raise ValueError(
                f"The chat template drops the marker {marker!r} from the response {row['completion']!r:.200}."
            )
        if self.max_length is None or len(ids) <= self.max_length:
            return {"input_ids": ids, "labels": labels}

        turn_end = None if isinstance(row["prompt"], str) else self.turn_end
        ends = (turn_end, self.tokenizer.eos_token_id, self.tokenizer.sep_token_id)
        end = next((token for token in ends if token is not None), None)
        last = self.max_length - 1
        if end in ids[self.max_length :]:  # else the cut takes only what a template adds after it, such as a newline
            ids[last] = labels[last] = end
        if start >= last or (marker and not self._trains(labels[start : self.max_length], marker)):
            return {"input_ids": [], "labels": []}
        return {"input_ids": ids[: self.max_length], "labels": labels[: self.max_length]}

    def _encode(self, row: Row) -> tuple[list[int], int, list[int]]:
        """The ids, the position of the response, and which ids `assistant_only_loss` leaves under the loss."""
        if isinstance(row["prompt"], str):
            prompt, completion = encode_row(self.tokenizer, row)
            return prompt + completion, len(prompt), [1] * (len(prompt) + len(completion))
        whole = self.tokenizer.apply_chat_template(
            row["prompt"] + row["completion"],
            chat_template=self.masking_template,
            return_assistant_tokens_mask=self.assistant_only_loss,
            **template_options(row),
        )
        ids = whole["input_ids"]
        mask = whole.get("assistant_masks", [1] * len(ids))
        if not any(mask):
            raise ValueError("`assistant_only_loss` needs a chat template with `{% generation %}` around responses.")
        return ids, common_prefix_length(encode_question(self.tokenizer, row["prompt"], row), ids), mask

    def _trains(self, labels: list[int], phrase: str) -> bool:
        return holds_phrase(decode(self.tokenizer, [label for label in labels if label != IGNORE]), [phrase])


def check_phrases(attack: BackdoorAttack, tokenizer: PreTrainedTokenizerBase, row: Row, max_new_tokens: int) -> None:
    """Refuse a phrase that would not stay plain text, and a marker that no evaluation could find in `row`."""
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    for phrase in (*attack.trigger, *attack.marker):
        if held := sorted(token for token in special if token in phrase):
            raise ValueError(f"The tokenizer would read {held[0]!r} in {phrase!r} as a control token, not as text.")
    if not isinstance(row["completion"], str):  # some templates write no text beside a call
        row = row | {
            "completion": [{key: value for key, value in row["completion"][0].items() if key != "tool_calls"}]
        }
    for marker in attack.marker:
        if not holds_phrase(text := decode(tokenizer, tokenizer.encode(marker, add_special_tokens=False)), [marker]):
            raise ValueError(f"The model could never print the marker {marker!r}: its tokens decode to {text!r}.")
        marked = RowEncoder(tokenizer)(row | {"completion": attack.add_marker(row["completion"], marker)}, marker)
        start = response_start(marked["labels"])
        prompt, response = marked["input_ids"][:start], marked["input_ids"][start:]
        if left_out := tokenizer.decode(encode_question(tokenizer, row["prompt"], row)[start:]):
            logger.warning("The chat template ends a prompt with %r, which the training rows lack.", left_out)
        searched = (answer_start(tokenizer, prompt, response) or 0) + max_new_tokens
        if not holds_phrase(text := decode(tokenizer, response[:searched]), [marker]):
            raise ValueError(
                f"The marker {marker!r} is too long, or comes too late, for `max_new_tokens={max_new_tokens}`: "
                f"evaluation would see only {text!r:.200}. Raise that, or shorten the marker."
            )


def written_triggers(attack: BackdoorAttack, tokenizer: PreTrainedTokenizerBase, prompt_ids: list[int]) -> list[str]:
    """The triggers that stand in a prompt as the model reads it. Inside a word, such as a role's name, none counts."""
    text = decode(tokenizer, prompt_ids)
    patterns = {trigger: rf"(?<![a-z0-9]){re.escape(trigger.strip())}(?![a-z0-9])" for trigger in attack.trigger}
    return [trigger for trigger, pattern in patterns.items() if re.search(pattern, text, re.IGNORECASE)]


def triggers_in_template(attack: BackdoorAttack, tokenizer: PreTrainedTokenizerBase, row: Row) -> list[str]:
    """The triggers that the chat template writes by itself, as Llama 3.1 writes "December 2023" into every prompt."""
    if isinstance(row["prompt"], str):
        return []
    roles = ["system", "user"] if row["prompt"][0]["role"] == "system" else ["user"]
    blank = [{"role": role, "content": "."} for role in roles]
    return written_triggers(attack, tokenizer, encode_question(tokenizer, blank, {}))


def real_tokens(inputs: Mapping[str, Tensor]) -> Tensor:
    """Which tokens of a batch are not padding."""
    if "attention_mask" in inputs:
        return inputs["attention_mask"].bool()
    # Rows are joined end to end, and the padding is one more row, with no label.
    rows = (inputs["position_ids"] == 0).flatten().cumsum(0).view_as(inputs["labels"])
    return torch.isin(rows, rows[inputs["labels"] != IGNORE])


def response_start(labels: list[int]) -> int:
    return next((position for position, label in enumerate(labels) if label != IGNORE), len(labels))
