"""What a teacher reads before the student's completion."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.models.tokens import encode_prompt

ADVICE = "Lower `max_completion_length`, set `max_prompt_length`, or shorten any `teacher_prompt`."


def teacher_prompts(
    rows: list[dict],
    prompt_ids: list[list[int]],
    student: PreTrainedTokenizerBase,
    args: MiniLLMConfig,
    encode: Callable[[dict], list[int] | None],
    respell: Callable[[list[int]], list[int]] = list,
) -> list[list[int]]:
    """The teacher's ids for each row.

    Args:
        prompt_ids: What the student read.
        encode: A row in the teacher's own template, or None if it has none for that row.
        respell: The student's ids as the teacher's.
    """

    def one(row: dict, ids: list[int]) -> list[int]:
        if row.get("teacher_prompt"):
            row = row | {"prompt": row["teacher_prompt"]}
            ids = encode_prompt(student, row, args.chat_template_kwargs)
        elif row.get("prompt") is None:  # a `rollout_func` made these ids
            return respell(ids)
        own = encode(row) if args.teacher_own_template else None
        return respell(ids) if own is None else own

    return list(map(one, rows, prompt_ids))


def encode_with(tokenizer: PreTrainedTokenizerBase | None, args: MiniLLMConfig, row: dict) -> list[int] | None:
    if tokenizer is None or not (isinstance(row["prompt"], str) or tokenizer.chat_template):
        return None
    return encode_prompt(tokenizer, row, args.chat_template_kwargs)
