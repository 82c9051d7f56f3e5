"""What a teacher reads before the student's completion."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple, cast

from datasets import Dataset
from torch import Tensor
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.minillm.teachers.reasoning import Template, ThinkingMode
from trl_ext.models.arguments import Rows
from trl_ext.models.stops import ProcessingClass, end_of_turn
from trl_ext.models.templates import TemplateCheck
from trl_ext.models.tokens import encode_prompt, prompt_ending, template_options
from trl_ext.rollout import images

ADVICE = "Lower `max_completion_length`, set `max_prompt_length`, or shorten any `teacher_prompt`."
_COLUMNS = ("prompt", "teacher_prompt", "tools", "chat_template_kwargs")
_ANY_TOOL = {"type": "function", "function": {"name": "", "description": "", "parameters": {"properties": {}}}}


class Prompt(NamedTuple):
    ids: list[int]
    vision: dict[str, Tensor]  # what the teacher's processor made of the row's images


class TeacherPrompts:
    """`own` is the teacher's tokenizer, or None if it gives the student's ids. `respell` turns those into its own."""

    def __init__(
        self, args: MiniLLMConfig, student: PreTrainedTokenizerBase, own: PreTrainedTokenizerBase | None
    ) -> None:
        self.args, self.options, self.own = args, args.chat_template_kwargs, own
        self.respell: Callable[[list[int]], list[int]] = list
        self._map: Callable[..., Iterable[Prompt]] = map
        self.student, self.tokenizer = student, own or student
        self.processor: ProcessorMixin | None = None
        self._checked: dict[int, tuple[dict, Prompt]] = {}
        self._set_templates(own if own and own.chat_template else None, student)

    def use_processor(self, processor: ProcessorMixin, of_student: ProcessorMixin) -> None:
        """Read every chat with `processor` from now on, so that its images are seen."""
        self.processor, self.tokenizer = processor, processor.tokenizer
        self._set_templates(processor if processor.chat_template else None, of_student)

    def _set_templates(self, own: ProcessingClass | None, of_student: ProcessingClass) -> None:
        """Take note of what holds each model's chat template."""
        self._own_template, self._student_template = own, of_student
        self._own_check = TemplateCheck(own or of_student, "", self.options, False)
        self._student_check = TemplateCheck(of_student, "", self.options, False)
        student = Template(self.student, partial(self._encode_with, of_student))
        self._mode = ThinkingMode(student, Template(self.tokenizer, self._encode))

    @property
    def uses_own_template(self) -> bool:
        return self._own_template is not None and self.args.teacher_own_template  # a checkpoint may change it

    def end_of_turn(self) -> int | None:
        """The teacher's id with which its own template ends an answer."""
        return end_of_turn(self.tokenizer)

    def check_dataset(self, rows: Rows) -> None:
        """Refuse rows of which the template would lose a part. A stream's are checked as they arrive."""
        if not isinstance(rows, Dataset) or not (self.uses_own_template or "teacher_prompt" in rows.column_names):
            return
        if rows.format["type"] != "custom":  # leave images undecoded
            rows = rows.select_columns([name for name in _COLUMNS if name in rows.column_names])
        for row in rows:
            # The trainer's tools join a row later, and a template may count on them.
            if (loss := self._loss(row)) and (row.get("tools") or self._loss(row | {"tools": [_ANY_TOOL]})):
                raise _refusal(loss, row)

    def check(self, rows: list[dict], prompt_ids: list[list[int]]) -> list[Prompt]:
        """As `read`, which then has these rows ready when their rollouts come."""
        self._checked = {}
        prompts = self.read(rows, prompt_ids)
        self._checked = {id(row): (row, prompt) for row, prompt in zip(rows, prompts, strict=True)}
        return prompts

    def read(self, rows: list[dict], prompt_ids: list[list[int]]) -> list[Prompt]:
        """`prompt_ids` are what the student read."""
        if all(id(row) in self._checked for row in rows):
            return [self._checked[id(row)][1] for row in rows]
        return list(self._map(self._read_row, rows, prompt_ids))

    def _read_row(self, row: dict, student_ids: list[int]) -> Prompt:
        own = self._with_own_options(as_teacher_reads(row))
        if own.get("prompt") is None:  # a `rollout_func` made these ids
            return Prompt(self.respell(student_ids), {})
        if (self.uses_own_template or own is not row) and (loss := self._loss(row)):
            raise _refusal(loss, row)
        is_chat, vision = not isinstance(own["prompt"], str), dict[str, Tensor]()
        if self.processor is not None and (is_chat or images.images_of(row)):
            lent = {} if self.uses_own_template else {"chat_template": self._student_template.chat_template}
            own = own | {"images": images.images_of(row), "image": None}
            ids, vision = images.process(self.processor, own, (self.options or {}) | lent)
        elif self.args.teacher_own_template and (encoded := self._encode(own)) is not None:
            ids = encoded
        else:
            ids = self.respell(student_ids if own is row else self._encode_with(self._student_template, own))
        opens_turn = is_chat and prompt_ending(own["prompt"])["add_generation_prompt"]
        has_own_mode = any("think" in name for name in self.args.teacher_chat_template_kwargs or ())
        if self.uses_own_template and opens_turn and not has_own_mode:
            ids = self._mode.matched(ids, student_ids, template_options(row, self.options))
        return Prompt(ids, vision)

    def _with_own_options(self, row: dict) -> dict:
        if not (own := self.args.teacher_chat_template_kwargs):
            return row
        return row | {"chat_template_kwargs": template_options(row | {"tools": None}) | cast(dict, own)}

    def _encode(self, row: dict) -> list[int] | None:
        """The row's text in the teacher's own template and special tokens, or None if it has none."""
        reader = self.own if isinstance(row["prompt"], str) else self._own_template
        return None if reader is None else self._encode_with(reader, row)

    def _encode_with(self, reader: ProcessingClass, row: dict) -> list[int]:
        if isinstance(reader, ProcessorMixin) and not isinstance(row["prompt"], str):
            return images.process(reader, row, self.options)[0]
        return encode_prompt(getattr(reader, "tokenizer", reader), row, self.options)

    def _loss(self, row: dict) -> str | None:
        """What the teacher would miss of this row. It need not be shown tools that the student is not shown either."""
        asked = {name: row.get(name) for name in _COLUMNS}
        check = self._own_check if self.uses_own_template else self._student_check
        loss = check.loss_in(self._with_own_options(as_teacher_reads(asked)))
        return loss if loss and loss != self._student_check.loss_in(asked) else None


def _refusal(loss: str, row: dict) -> ValueError:
    return ValueError(
        f"The teacher's chat template {loss}, in the prompt {as_teacher_reads(row)['prompt']!s:.200}. Change the "
        "rows, give `teacher_processing_class` a template that writes it, or set `teacher_own_template=False`."
    )


def as_teacher_reads(row: dict) -> dict:
    """The row with any `teacher_prompt` as its prompt. Where the student reads a chat, text is a user's turn."""
    if not (own := row.get("teacher_prompt")):
        return row
    is_turn = isinstance(own, str) and isinstance(row.get("prompt"), list)
    return row | {"prompt": [{"role": "user", "content": own}] if is_turn else own}
