"""Where a response's reasoning ends and its answer begins. The marker opens the answer."""

from bisect import bisect_left
from functools import partial

from transformers import PreTrainedTokenizerBase

# What opens the reasoning and what opens the answer after it, in the chat templates that TRL ships.
_DELIMITERS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|channel|>analysis<|message|>": "<|channel|>final<|message|>",
    "<|content_thinking|>": "<|content_text|>",
    "to=self<|message|>": "to=user<|message|>",
}
_LONGEST_OPENING = max(map(len, _DELIMITERS))


def split_reasoning(response: str) -> tuple[str, str]:
    """All that comes before the answer, which is any reasoning and white space, and the answer."""
    end = max(
        (response.rfind(closing) + len(closing) for closing in _DELIMITERS.values() if closing in response), default=0
    )
    answer = response[end:].lstrip()
    return response[: len(response) - len(answer)], answer


def answer_start(tokenizer: PreTrainedTokenizerBase, prompt: list[int], response: list[int]) -> int | None:
    """How many tokens of `response` come before its answer: 0 without reasoning, and None if that has not ended."""
    as_written = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    prompt_end, text = as_written(prompt[-2 * _LONGEST_OPENING :]).rstrip(), as_written(response).lstrip()
    for opening, closing in _DELIMITERS.items():
        # A template may open the reasoning itself, and a short response may hold only a part of the opening.
        if prompt_end.endswith(opening) or (text and opening.startswith(text[: len(opening)])):

            def reaches_answer(last: int, closing: str = closing) -> bool:
                return bool(as_written(response[: last + 1]).partition(closing)[2].strip())

            return bisect_left(range(len(response)), True, key=reaches_answer) if closing in text else None
    return 0
