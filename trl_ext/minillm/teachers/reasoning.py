"""Ends a teacher's prompt in the student's thinking mode, whatever its own template would begin an answer with.

A template may open a reasoning block, write a closed one, or leave the choice to the model. A teacher that differs
from the student in this would score an answer as reasoning, or reasoning as an answer.
"""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)

_TAG = r"[\w:]*(?:think|thought|reason)\w*"
# The empty block that a prompt ends with: opened, closed, or both.
_BLOCK = re.compile(rf"(?:<(?P<opens>{_TAG})>\s*)?(?:</(?P<closes>{_TAG})>\s*)?\Z")
_BLOCK_TOKENS = 32  # enough to hold one
_USER = {"role": "user", "content": "a"}


@dataclass
class Template:
    """One model's chat template, known by what it writes. `encode` gives a row's ids, or None without a template."""

    tokenizer: PreTrainedTokenizerBase
    encode: Callable[[dict], list[int] | None]

    def text(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def block(self, ids: list[int]) -> re.Match[str]:
        match = _BLOCK.search(self.text(ids[-_BLOCK_TOKENS:]))
        assert match is not None  # it may be empty
        return match

    @cached_property
    def reasons(self) -> bool:
        """The template of a reasoning model takes the reasoning out of earlier answers, or can turn it off."""
        reasoning = "abcdefg"
        text = self._try(_USER, {"role": "assistant", "content": f"<think>{reasoning}</think>b"}, _USER)
        has_switch = self._try(_USER, enable_thinking=False).count("</think>") > self._try(_USER).count("</think>")
        return has_switch or (bool(text) and reasoning not in text)

    @cached_property
    def answer_header(self) -> str:
        """What the model itself must write before a plain answer, such as gpt-oss's final channel."""
        answer = "abcdefg"
        asked, answered = self._try(_USER), self._try(_USER, {"role": "assistant", "content": answer})
        if not (answered.startswith(asked) and answered.endswith(answer)):
            return ""
        header = answered[len(asked) : -len(answer)]
        return header if header.strip() else ""

    def _try(self, *messages: dict, **options: bool) -> str:
        try:
            return self.text(self.encode({"prompt": list(messages), "chat_template_kwargs": options}) or [])
        except (TemplateError, TypeError, ValueError):
            return ""


@dataclass
class ThinkingMode:
    student: Template
    teacher: Template
    _has_warned: bool = False

    def matched(self, ids: list[int], student_ids: list[int], options: Mapping[str, object]) -> list[int]:
        """The teacher's `ids` for a chat, with a new ending if they need one. `options` are the templates'."""
        block = self.teacher.block(ids)
        ending = self._ending(block, self.student.block(student_ids), options.get("enable_thinking"))
        if ending == block[0]:
            return ids
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"The teacher's prompts will end with {ending!r} in place of {block[0]!r}, so that it reads in the "
                "student's thinking mode."
            )
        text = self.teacher.text(ids).removesuffix(block[0]) + ending
        return self.teacher.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _ending(self, block: re.Match[str], of_student: re.Match[str], enable_thinking: object) -> str:
        is_open = block["opens"] and not block["closes"]
        if of_student["opens"] and not of_student["closes"]:  # the student begins inside its reasoning
            return block[0] if is_open else of_student[0]
        is_turned_off = bool(of_student["closes"]) or enable_thinking is False
        if not is_turned_off and (enable_thinking or self.student.reasons):  # it opens the block itself
            return ""
        if is_open:
            return block[0] + ("\n</{}>\n\n" if block[0].endswith("\n") else "</{}>").format(block["opens"])
        if block["closes"]:
            return block[0]
        if self.teacher.reasons:  # left to choose, it teaches a plain student to reason
            return "<think>\n\n</think>\n\n" if is_turned_off else ""
        return "" if self.student.answer_header and not of_student[0] else self.teacher.answer_header
