"""Every kind of teacher reads what the rows say, in the student's thinking mode, and reads on after a tool."""

import string
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
import trl
from datasets import Dataset
from torch.testing import assert_close

from tests import tiny
from tests.minillm.server import Server
from tests.minillm.vocabularies import byte_level, letters
from tests.rollout import naive, toy, vision
from trl_ext import MiniLLMConfig
from trl_ext.minillm.teachers.prompts import TeacherPrompts
from trl_ext.models.tokens import encode_prompt

KINDS = ["local", "served", "served with its tokenizer", "other tokenizer", "several"]
USER = {"role": "user", "content": "Hi"}
THINKING_OFF = {"enable_thinking": False}
CLOSED = "<think>\n\n</think>\n\n"


def tokenizer_with(template, other=False):
    tokenizer = byte_level() if other else tiny.tokenizer(string.printable + "｜▁")
    shipped = Path(trl.__file__).parent / "chat_templates" / f"{template[:40]}.jinja"
    tokenizer.chat_template = template if "{" in template else shipped.read_text()
    tokenizer.bos_token = "<pad>"
    return tokenizer


@pytest.fixture
def taught(build):
    """Builds a trainer whose teacher is of this kind, and returns it with the teacher's tokenizer."""

    def trainer(kind, student_template, teacher_template, row, **options):
        student, own = tokenizer_with(student_template), tokenizer_with(teacher_template, kind == "other tokenizer")
        teacher = toy.sharp_teacher(vocab_size=len(own))
        if kind.startswith("served"):
            teacher = servers.enter_context(Server(teacher, own, room=2000)).url
        if kind == "several":
            teacher, row = {"x": teacher}, row | {"teacher_id": "x"}
        options |= {"teacher_model": teacher, "teacher_processing_class": None if kind == "served" else own}
        options |= {"model": tiny.causal_lm(vocab_size=len(student)), "processing_class": student}
        rows = Dataset.from_list([row] * 2, on_mixed_types="use_json")
        sizes = {"per_device_train_batch_size": 2, "steps_per_generation": 1, "max_completion_length": 2}
        return build(**{"train_dataset": rows} | sizes | options), own

    with ExitStack() as servers:
        yield trainer


def text_read(trainer, own):
    rows = list(trainer.train_dataset)
    ((teacher, _),) = trainer._teacher.parts(rows).values()
    return own.decode(teacher.prompts(rows, trainer._prompts.read(rows)[0])[0])


@pytest.mark.parametrize("kind", KINDS)
def test_text_is_a_users_turn_and_an_open_block_is_closed(taught, kind):
    row = {"prompt": [USER], "teacher_prompt": "Be  brief."}
    trainer, own = taught(kind, "qwen3", "qwen3_thinking_2507", row, chat_template_kwargs=THINKING_OFF)
    assert text_read(trainer, own) == f"<|im_start|>user\nBe  brief.<|im_end|>\n<|im_start|>assistant\n{CLOSED}"


@pytest.mark.parametrize(
    ("student", "options", "teacher", "ending"),
    [
        ("qwen3", THINKING_OFF, "deepseek_r1_distill", f"<｜Assistant｜>{CLOSED}"),
        ("qwen3", THINKING_OFF, "deepseek_r1_distill_v2", f"<｜Assistant｜>{CLOSED}"),
        ("qwen3", THINKING_OFF, "glm5_3", "<|assistant|><think></think>"),
        ("qwen3", THINKING_OFF, "qwen2_5", "assistant\n"),
        ("qwen3", THINKING_OFF, "qwen3", f"assistant\n{CLOSED}"),
        ("qwen3", {}, "qwen3_thinking_2507", "assistant\n"),  # the student writes `<think>` itself
        ("qwen3_training", {}, "qwen3_5_nothink", "assistant\n"),
        ("qwen3_5_think", {}, "qwen3", "assistant\n<think>\n"),
        ("qwen3_5_think", {}, "qwen3_5_nothink", "assistant\n<think>\n"),
        ("qwen3_5_think", {}, "olmo3_think", "assistant\n<think>"),
        ("qwen3_5_nothink", {}, "qwen3_5_think", f"assistant\n{CLOSED}"),
        ("qwen3_5_nothink", {}, "qwen3", f"assistant\n{CLOSED}"),
        ("llama3", {}, "qwen3_thinking_2507", f"assistant\n{CLOSED}"),
        ("llama3", {"enable_thinking": True}, "qwen3_thinking_2507", "assistant\n"),
        ("llama3", {}, "qwen3", "assistant\n"),
        ("llama3", {}, "gptoss", "assistant<|channel|>final<|message|>"),
        ("gptoss", {}, "gptoss", "<|start|>assistant"),
    ],
    ids=str,
)
def test_the_teacher_thinks_as_the_student_does(tmp_path, student, options, teacher, ending):
    student, own, row = tokenizer_with(student), tokenizer_with(teacher), {"prompt": [USER]}
    prompts = TeacherPrompts(MiniLLMConfig(str(tmp_path), **tiny.CPU_ARGS), student, own)
    (prompt,) = prompts.read([row | {"chat_template_kwargs": options}], [encode_prompt(student, row, options)])
    assert own.decode(prompt.ids).endswith(ending)


def test_with_images_too(build):
    (model, processor), (teacher, own) = vision.gemma3(), vision.llava()
    for each in (processor, own):
        each.tokenizer.add_tokens(["<think>", "</think>"])
    for each in (model, teacher):
        each.resize_token_embeddings(vision.SIZE + 2, mean_resizing=False)
    own.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    rows = vision.rows().add_column("teacher_prompt", ["abc"] * 8)
    options = {"teacher_model": teacher, "teacher_processing_class": own, "shuffle_dataset": False}
    run = toy.Recorder(build(model=model, processing_class=processor, train_dataset=rows, **options))
    own.chat_template += "</think>"
    row, completion = rows[0] | {"prompt": [{"role": "user", "content": "abc"}]}, run.rollouts.completion_ids[0]
    logits = teacher.lm_head(run.buffer.per_token["teacher_states"][0, : len(completion)])
    assert_close(logits, vision.own_logits(teacher, own, row, completion), atol=1e-5, rtol=1e-4)


def test_text_rows_are_read_in_a_template_that_only_the_processor_has(build):
    (model, processor), (teacher, own) = vision.gemma3(), vision.llava()
    own.chat_template, own.tokenizer.chat_template = "j" + own.chat_template, None
    options = {"teacher_model": teacher, "teacher_processing_class": own, "processing_class": processor}
    trainer = build(model=model, train_dataset=toy.prompts([[{"role": "user", "content": "a"}]] * 8), **options)
    assert text_read(trainer, own.tokenizer) == "j<user>a<eos><assistant>"


NO_SYSTEM = tiny.CHAT_TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
WITH_SYSTEM = [{"role": "system", "content": "Rhyme."}, USER]


@pytest.mark.parametrize("kind", KINDS)
def test_a_template_that_loses_a_turn_is_refused(taught, kind):
    with pytest.raises(ValueError, match=r"teacher's chat template drops the text of turn 1 \('system'\)"):
        taught(kind, "qwen2_5", NO_SYSTEM, {"prompt": WITH_SYSTEM})


def test_only_what_the_teacher_reads_is_checked(taught):
    taught("local", "qwen2_5", NO_SYSTEM, {"prompt": WITH_SYSTEM}, teacher_own_template=False)
    taught("local", "qwen2_5", NO_SYSTEM, {"prompt": WITH_SYSTEM, "teacher_prompt": [USER]})
    with pytest.raises(ValueError, match="drops the text of turn 1"):
        taught("local", NO_SYSTEM, NO_SYSTEM, {"prompt": [USER], "teacher_prompt": WITH_SYSTEM})
    stream = Dataset.from_dict({"prompt": [[USER], WITH_SYSTEM]}).to_iterable_dataset()
    with pytest.raises(ValueError, match="drops the text of turn 1"):
        taught("local", "qwen2_5", NO_SYSTEM, {}, train_dataset=stream)[0].train()


def test_tools_reach_a_server_or_are_missed(taught):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    turns = [USER, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "4"}]
    row = {"prompt": turns, "tools": [{"type": "function", "function": {"name": "add"}}]}
    trainer, own = taught("served", "qwen3", "qwen2_5", row)
    assert text_read(trainer, own) == own.decode(encode_prompt(own, row))
    with pytest.raises(ValueError, match="drops the list of `tools`"):
        taught("local", "qwen3", tiny.CHAT_TEMPLATE, row | {"prompt": [USER]})[0].train()


A, B, C, D, STUDENTS_STOP, TEACHERS_STOP = 6, 7, 8, 9, tiny.EOS, 5


def two_turns(ids, scored):
    def rollout_func(prompts, trainer):
        rows = {"prompt_ids": ids[:1], "completion_ids": ids[1:], "env_mask": scored}
        return {name: [list(row) for _ in prompts] for name, row in rows.items()} | {"logprobs": None}

    return rollout_func


@pytest.mark.parametrize("kind", ["local", "served", "other ids", "several"])
def test_a_stop_inside_a_completion_is_the_teachers_own(build, kind):
    """The student ends a turn on `<eos>`. The teacher knows `<pad>` as a stop, and ends its turns on `<mask>`."""
    own, teacher = tiny.tokenizer("abcdefghji" if kind == "other ids" else "abcdefghij"), toy.sharp_teacher()
    own.chat_template, own.eos_token = tiny.CHAT_TEMPLATE.replace("<eos>", "<mask>"), "<mask>"
    teacher.generation_config.eos_token_id = None if kind == "served" else tiny.PAD
    scored = [1, 1, 0, 0, 1, 1]
    options = {"rollout_func": two_turns([A, B, STUDENTS_STOP, C, STUDENTS_STOP, D, STUDENTS_STOP], scored)}
    options |= {"train_dataset": Dataset.from_dict({"prompt": ["a"] * 8, "teacher_id": ["x"] * 8})}
    with Server(teacher, own) as server:
        source = {"served": server.url, "several": {"x": teacher}}.get(kind, teacher)
        trainer = build(teacher_model=source, teacher_processing_class=None if kind == "served" else own, **options)
        rollouts, _ = trainer._roll_out(list(trainer.train_dataset))
        _, costs = trainer._score(rollouts, kl_temperature=1.0)

    def pooled(model, stop):
        shares = naive.logits(model, [[A]], [[B, stop, C, stop, D, stop]], 16).softmax(1)
        stops = shares[:, trainer.eos_token_ids].sum(1)
        return torch.stack([shares[0, B], stops[1], shares[4, D], stops[5]]).log()

    expected = pooled(teacher, TEACHERS_STOP) - pooled(trainer.model, STUDENTS_STOP)
    assert_close(costs.log_ratios[0, [0, 1, 4, 5]], expected, atol=1e-4, rtol=1e-4)


def test_another_tokenizers_chunks_keep_off_a_tools_result(build):
    """The teacher would join the student's "b" to the tool's "c", and the tool's "b" to the student's "c"."""
    student, own = letters(("d", "d")), letters(("b", "c"))
    a, b, c = student.encode("abc")
    teacher, scored = toy.sharp_teacher(vocab_size=len(own)), [1, 1, 0, 0, 1, 1]
    options = {"model": tiny.causal_lm(vocab_size=len(student)), "processing_class": student}
    options |= {"train_dataset": toy.prompts(["a"] * 8), "rollout_func": two_turns([a, a, b, c, b, c, a], scored)}
    trainer = build(teacher_model=teacher, teacher_processing_class=own, **options)
    rollouts, _ = trainer._roll_out(list(trainer.train_dataset))
    drawn, costs = trainer._score(rollouts, kl_temperature=1.0)
    ids = [[a]], [[a, b, c, b, c, a]]
    p, q = (naive.picked(naive.logits(model, *ids, 7), ids[1]) for model in (teacher, trainer.model))
    assert_close(costs.log_ratios[0], (p - q) * torch.tensor(scored), atol=1e-5, rtol=1e-4)
    assert costs.costs[0, 2:4].tolist() == [0, 0]
    assert_close(costs.own_costs[0, 4], costs.costs[0, 4] - drawn.reverse_kl[0, 4])  # nothing of the tool's
