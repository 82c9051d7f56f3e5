"""Each kind of teacher is one file behind `Teacher`, and one line in `teacher_from`."""

from collections.abc import Mapping
from typing import TypeAlias, TypeVar, cast

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.minillm.teachers.base import Teacher
from trl_ext.minillm.teachers.local import LocalTeacher, own_tokenizer
from trl_ext.minillm.teachers.other_tokenizer import OtherTokenizerTeacher
from trl_ext.minillm.teachers.served import ServedTeacher
from trl_ext.minillm.teachers.several import SeveralTeachers
from trl_ext.models.arguments import ModelOrName
from trl_ext.models.stops import ProcessingClass

__all__ = ["Teacher", "TeacherSource", "teacher_from"]

TeacherSource: TypeAlias = ModelOrName | Teacher
TeacherId = TypeVar("TeacherId")  # compared as text, since a file may hold 1 for "1"


def teacher_from(
    source: TeacherSource | Mapping[TeacherId, TeacherSource] | None,
    processing_class: ProcessingClass | Mapping[TeacherId, ProcessingClass] | None,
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
    init_kwargs = cast(dict, args.teacher_model_init_kwargs or {})  # the config has parsed any JSON
    if not isinstance(source, Mapping):
        return _one_teacher(source, processing_class, init_kwargs, args, of_student)
    if args.teacher_adapter_name_or_path is not None:
        raise ValueError("`teacher_adapter_name_or_path` is for one teacher. Name each adapter as a teacher.")
    if not source or any(isinstance(each, Mapping) for each in source.values()):
        raise ValueError("A dict of teachers must map one or more ids to a teacher each.")
    readers = processing_class if isinstance(processing_class, Mapping) else dict.fromkeys(source, processing_class)
    for name, given in {"teacher_processing_class": readers, "teacher_model_init_kwargs": init_kwargs}.items():
        if unknown := [key for key in given if key not in source]:
            raise ValueError(f"With several teachers, the keys of `{name}` are among {list(source)}, not {unknown}.")
    return SeveralTeachers(
        {
            str(key): _one_teacher(each, readers.get(key), init_kwargs.get(key), args, of_student, str(key))
            for key, each in source.items()
        }
    )


def _one_teacher(
    source: TeacherSource,
    processing_class: ProcessingClass | None,
    init_kwargs: dict | None,
    args: MiniLLMConfig,
    of_student: PreTrainedTokenizerBase,
    teacher_id: str | None = None,
) -> Teacher:
    tokenizer = processing_class
    if isinstance(processing_class, ProcessorMixin):  # it may keep the template to itself
        tokenizer = processing_class.tokenizer
        tokenizer.chat_template = tokenizer.chat_template or processing_class.chat_template
    if isinstance(source, Teacher):
        teacher = source
    elif isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        teacher = ServedTeacher(source, tokenizer, teacher_id)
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
