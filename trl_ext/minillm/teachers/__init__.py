"""Each kind of teacher is one file behind `Teacher`, and one line in `teacher_from`."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from transformers import PreTrainedTokenizerBase

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.minillm.teachers.base import Teacher
from trl_ext.minillm.teachers.local import LocalTeacher, own_tokenizer
from trl_ext.minillm.teachers.other_tokenizer import OtherTokenizerTeacher
from trl_ext.minillm.teachers.served import ServedTeacher
from trl_ext.minillm.teachers.several import SeveralTeachers, split_by_id
from trl_ext.models.arguments import ModelOrName
from trl_ext.models.stops import ProcessingClass

__all__ = ["Teacher", "TeacherSource", "teacher_from"]

TeacherSource: TypeAlias = ModelOrName | Teacher


def teacher_from(
    source: TeacherSource | Mapping[Any, TeacherSource] | None,
    processing_class: ProcessingClass | Mapping[Any, ProcessingClass] | None,
    args: MiniLLMConfig,
    of_student: PreTrainedTokenizerBase,
) -> Teacher:
    """The teacher for a user's `teacher_model` and `teacher_processing_class`, or else the config's."""
    named = args.teacher_model_name_or_path
    if source is None and named is None:
        raise ValueError("There is no teacher. Pass `teacher_model`, or set `teacher_model_name_or_path`.")
    if source is not None and named not in (None, source):
        raise ValueError("`teacher_model` and the config's `teacher_model_name_or_path` differ. Give only one.")
    source = named if source is None else source
    if not isinstance(source, Mapping):
        return _one_teacher(source, processing_class, args.teacher_model_init_kwargs, args, of_student)
    if args.teacher_adapter_name_or_path is not None:
        raise ValueError("`teacher_adapter_name_or_path` is for one teacher. Name each adapter as a teacher.")
    parts = split_by_id(source, processing_class, args.teacher_model_init_kwargs)
    return SeveralTeachers({name: _one_teacher(*part, args, of_student) for name, part in parts.items()})


def _one_teacher(
    source: TeacherSource,
    processing_class: ProcessingClass | None,
    init_kwargs: Any,
    args: MiniLLMConfig,
    of_student: PreTrainedTokenizerBase,
) -> Teacher:
    tokenizer = getattr(processing_class, "tokenizer", processing_class)
    if isinstance(source, Teacher):
        teacher = source
    elif isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        teacher = ServedTeacher(source, tokenizer)
    else:
        kwargs = dict(init_kwargs or {})
        if args.teacher_model_revision is not None:
            kwargs.setdefault("revision", args.teacher_model_revision)
        tokenizer = own_tokenizer(source, kwargs, args) if tokenizer is None else tokenizer
        same = tokenizer is None or tokenizer.get_vocab() == of_student.get_vocab()
        processor = None if processing_class is tokenizer else processing_class
        return (LocalTeacher if same else OtherTokenizerTeacher)(source, tokenizer, kwargs, processor)
    if init_kwargs:
        raise ValueError("`teacher_model_init_kwargs` apply only to a teacher given by name.")
    return teacher
