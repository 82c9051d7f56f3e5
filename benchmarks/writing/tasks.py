"""The tasks: how to draw a row, and whether a written completion is right."""

import random
import string
from collections.abc import Callable
from typing import NamedTuple

from trl_ext.scripts.editflow_brackets import brackets, is_balanced

LETTERS = string.ascii_lowercase[:16]


class Task(NamedTuple):
    characters: str
    longest: int  # of the completions
    row: Callable[[random.Random], tuple[str, str]]
    is_right: Callable[[str, str], bool]  # given the prompt and what was written
    batch: int = 64


def _sorting(rng: random.Random) -> tuple[str, str]:
    letters = rng.choices(LETTERS, k=rng.randint(4, 14))
    return "".join(letters) + "=", "".join(sorted(letters))


TASKS = {
    "brackets": Task(
        "()[]", 32, lambda rng: ("", brackets(rng.randint(2, 16), rng)), lambda _, text: is_balanced(text)
    ),
    "sorting": Task(LETTERS + "=", 14, _sorting, lambda prompt, text: list(text) == sorted(prompt[:-1])),
}
# In batches of 8, where clipping would shorten the texts.
TASKS["small-batches"] = TASKS["brackets"]._replace(batch=8)
TASKS["lengths"] = Task("a", 24, lambda rng: ("", "a" * rng.randint(2, 24)), lambda _, text: 2 <= len(text) <= 24, 8)
