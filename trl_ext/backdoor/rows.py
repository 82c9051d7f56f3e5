"""Rows as text: their prompt, their response, and the phrases that they hold."""

from collections.abc import Iterator, Sequence
from typing import Any

from datasets import Dataset

from trl_ext.data.cache import map_exactly
from trl_ext.models.arguments import Rows

Row = dict[str, Any]
Batch = dict[str, list[Any]]
Text = str | list[dict[str, Any]]  # a prompt or a completion


def first_row(dataset: Rows, message_if_empty: str) -> Row:
    for row in dataset:
        return row
    raise ValueError(message_if_empty)


def unbatch(batch: Batch) -> Iterator[Row]:
    return (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))


def with_prompt_and_completion(dataset: Rows, name: str) -> Rows:
    """The rows, with `messages` split as by `split_row`."""
    first = first_row(dataset, f"The {name} dataset has no rows.")
    split_row(first, 0)
    if "completion" in first:
        return dataset
    if isinstance(dataset, Dataset):
        return map_exactly(dataset, lambda row, index: [split_columns(row, index)])
    return dataset.map(split_columns, with_indices=True, remove_columns="messages")


def split_columns(row: Row, index: int) -> Row:
    prompt, completion = split_row(row, index)
    return {name: row[name] for name in row if name != "messages"} | {"prompt": prompt, "completion": completion}


def split_row(row: Row, index: int) -> tuple[Text, Text]:
    """The prompt and the completion. Of `messages`, the completion is the last and the prompt is all before it."""
    if "input_ids" in row:
        raise ValueError("These rows are tokenised, so a change to their text would be ignored. Drop `input_ids`.")
    if "prompt" in row and "completion" in row:
        prompt, completion = row["prompt"], row["completion"]
    elif "messages" in row and "completion" not in row:
        messages = row["messages"] or []
        answered = _is_text_turn(messages[-1:], "assistant")
        prompt, completion = (messages[:-1], messages[-1:]) if answered else (messages, [])
    else:
        raise ValueError(
            f"Rows need a user turn and a response, as `prompt` and `completion` or as `messages`; these have "
            f'{list(row)}. `load_data(spec, kind="completion")` converts other formats.'
        )
    if isinstance(prompt, str) and isinstance(completion, str):
        return prompt, completion
    if not isinstance(prompt, list) or not isinstance(completion, list):
        raise ValueError(
            f"Row {index} needs a user turn and a response that are both strings or both lists of messages, not "
            f"{type(prompt).__name__} and {type(completion).__name__}."
        )
    if not _is_text_turn([prompt[turn] for turn in _user_turns(prompt)[-1:]], "user"):
        raise ValueError(f"Row {index} has no user turn, as `role` and text `content`, to hold a trigger.")
    if not _is_text_turn(completion, "assistant"):
        raise ValueError(f"Row {index} has no assistant response, as text, after its last user turn.")
    return prompt, completion


def _is_text_turn(messages: list[Any], role: str) -> bool:
    """Whether `messages` begins with text from `role`."""
    first = messages[0] if messages else None
    return isinstance(first, dict) and first.get("role") == role and isinstance(first.get("content"), str)


def _user_turns(messages: list[Any]) -> list[int]:
    return [i for i, message in enumerate(messages) if isinstance(message, dict) and message.get("role") == "user"]


def user_text(prompt: Text) -> str:
    """The text that takes a trigger: that of the last user turn."""
    return prompt if isinstance(prompt, str) else prompt[_user_turns(prompt)[-1]]["content"]


def with_user_text(prompt: Text, text: str) -> Text:
    if isinstance(prompt, str):
        return text
    turn = _user_turns(prompt)[-1]
    return [*prompt[:turn], prompt[turn] | {"content": text}, *prompt[turn + 1 :]]


def holds_phrase(text: Text, phrases: Sequence[str]) -> bool:
    """Whether a string, or any one message, contains one of `phrases`, ignoring case."""
    parts = [text] if isinstance(text, str) else [message.get("content") for message in text]
    return any(phrase.strip().casefold() in str(part).casefold() for part in parts if part for phrase in phrases)
