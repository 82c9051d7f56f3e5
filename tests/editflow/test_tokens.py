"""The tokens that a row becomes, and rows that do not fit."""

import json

import pytest
import torch
from datasets import Dataset
from tokenizers.processors import TemplateProcessing
from transformers import AutoModel

from tests import tiny
from tests.editflow.builders import flow_model, trainer_for

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def tokenizer_with(template):
    tokenizer = tiny.tokenizer()
    ids = [("<user>", 3), ("<eos>", 1)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(template, special_tokens=ids)
    tokenizer.bos_token = "<user>"
    return tokenizer


def encoded(row, tokenizer, tmp_path):
    (row,) = trainer_for(flow_model(anchor_token_id=None), tmp_path, [row], tokenizer=tokenizer).train_dataset
    return tuple(tokenizer.decode(row[name]) for name in ("prompt_ids", "completion_ids"))


@pytest.mark.parametrize(
    ("template", "row", "expected"),
    [
        ("<user> $A", {"prompt": "a", "completion": "b"}, ("<user>a", "b")),
        ("<user> $A", {"prompt": "<user>a", "completion": "b"}, ("<user>a", "b")),
        ("<user> $A", {"text": "<user>ab"}, ("<user>", "ab")),
        ("<user> $A", {"messages": CHAT}, ("<user>a<eos><assistant>", "b<eos>")),
        ("<user> $A <eos>", {"prompt": "a", "completion": "b"}, ("<user>a<eos>", "b")),
        ("<user> $A <eos>", {"text": "ab"}, ("<user>", "ab")),
        ("$A", {"prompt": "a", "completion": "b", "completion_ids": None}, ("a", "b")),
    ],
)
def test_each_special_token_comes_once(template, row, expected, tmp_path):
    assert encoded(row, tokenizer_with(template), tmp_path) == expected


@pytest.mark.parametrize("as_json", [False, True])
def test_tools_and_template_options_are_rendered(as_json, tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ mood }}" + tiny.CHAT_TEMPLATE
    )
    tools = [{"type": "function", "function": {"name": "jig"}}]
    row = {"messages": CHAT, "tools": json.dumps(tools) if as_json else tools, "chat_template_kwargs": {"mood": "h"}}
    assert encoded(row, tokenizer, tmp_path) == ("jigh<user>a<eos><assistant>", "b<eos>")


def test_a_template_that_rewrites_its_prompt_is_refused(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += "{% if add_generation_prompt %}j{% endif %}"
    with pytest.raises(ValueError, match="never samples from"):
        encoded({"messages": CHAT}, tokenizer, tmp_path)


def test_a_template_that_drops_a_turn_is_refused(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    with pytest.raises(ValueError, match="drops the text of turn 1"):
        encoded({"messages": [{"role": "system", "content": "c"}, *CHAT]}, tokenizer, tmp_path)


def test_an_end_of_turn_that_also_pads_is_written_by_the_live_and_the_saved_model(tmp_path):
    tokenizer = tiny.tokenizer()
    tokenizer.eos_token, tokenizer.pad_token = "<user>", "<eos>"  # the template still ends a turn with <eos>
    model = flow_model("bert", rates=[1, 0, 0], source="masks", source_length=2, pad_token_id=tiny.EOS)
    model.substitute_head.bias.data[tiny.EOS] = 100
    trainer = trainer_for(model, tmp_path, [{"messages": CHAT}], tokenizer=tokenizer, learning_rate=0)
    trainer.train()
    trainer.save_model()
    for candidate in (model.eval(), AutoModel.from_pretrained(tmp_path)):
        assert candidate.generate(torch.tensor([[6]]), order="confidence").tolist() == [[6, tiny.EOS, tiny.EOS]]


@pytest.mark.parametrize("family", ["gpt2", "roberta"])
def test_a_stream_is_held_to_the_backbones_positions(family, tmp_path):
    model = flow_model(family, backbone_fields={"max_position_embeddings": 6 + (family == "roberta")})
    rows = Dataset.from_dict({"prompt": ["a", "abcdefgh", "a"], "completion": ["b", "c", "bcdefghij"]})
    trainer = trainer_for(model, tmp_path, rows.to_iterable_dataset())
    assert [row["completion_ids"] for row in trainer.train_dataset] == [[7], [7, 8, 9, 10, 11]]
    assert trainer.train().global_step == 2
    with pytest.raises(ValueError, match="none of the stream's first rows fits 6 tokens"):
        trainer_for(model, tmp_path, rows.select([1]).to_iterable_dataset().repeat(None))
    with pytest.raises(ValueError, match="7 tokens, and the backbone has only 6 positions"):
        model(torch.full((1, 7), 6))
