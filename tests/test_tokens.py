import json

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from tests import tiny
from trl_ext.models.tokens import (
    check_context,
    context_limit,
    encode_prompt,
    encode_row,
    encode_scored,
    trained_context,
)

USER, ASSISTANT = {"role": "user", "content": "ab"}, {"role": "assistant", "content": "c"}


def wrapping(layout, letters="abcdefghij"):
    """A tokenizer that wraps each text as `layout` says. `<mask>` stands in for BOS, and `<pad>` for [SEP]."""
    tokenizer = tiny.tokenizer(letters)
    specials = [(token, tokenizer.convert_tokens_to_ids(token)) for token in ("<mask>", "<eos>", "<pad>")]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(layout, special_tokens=specials)
    return tokenizer


def shown(tokenizer, parts):
    return [tokenizer.decode(ids) for ids in parts]


@pytest.mark.parametrize(
    "layout, prompt, scored",
    [
        ("$A", "ab", "abc<eos>"),
        ("<mask> $A", "<mask>ab", "<mask>abc<eos>"),
        ("$A <eos>", "ab", "abc<eos>"),
        ("<mask> $A <eos>", "<mask>ab", "<mask>abc<eos>"),
        ("<mask> $A <pad>", "<mask>ab", "<mask>abc<pad>"),
    ],
)
def test_a_string_is_opened_once_and_closed_only_at_its_end(layout, prompt, scored):
    tokenizer = wrapping(layout)
    for written in ("ab", prompt):
        row = {"prompt": written, "completion": "c"}
        assert shown(tokenizer, [encode_prompt(tokenizer, row), encode_scored(tokenizer, row)]) == [prompt, scored]
        assert shown(tokenizer, encode_row(tokenizer, row)) == [prompt, "c<eos>"]
        assert shown(tokenizer, encode_row(tokenizer, row | {"completion": "c<eos>"})) == [prompt, "c<eos>"]
        assert shown(tokenizer, encode_row(tokenizer, row, end=False)) == [prompt, "c"]
    assert shown(tokenizer, encode_row(tokenizer, {"text": "c"})) == [prompt.removesuffix("ab"), "c<eos>"]


def test_without_an_eos_a_completion_ends_as_the_tokenizer_ends_a_text():
    tokenizer = wrapping("<mask> $A <pad>")
    tokenizer.eos_token = None
    assert shown(tokenizer, encode_row(tokenizer, {"prompt": "a", "completion": "b"})) == ["<mask>a", "b<pad>"]


def test_a_chat_gets_only_what_its_template_writes():
    tokenizer = wrapping("<mask> $A <eos>")
    tokenizer.chat_template = "<mask>" + tiny.CHAT_TEMPLATE
    expected = ["<mask><user>ab<eos><assistant>", "c<eos>"]
    for row in ({"messages": [USER, ASSISTANT]}, {"prompt": [USER], "completion": [ASSISTANT]}):
        assert shown(tokenizer, encode_row(tokenizer, row)) == expected
        assert tokenizer.decode(encode_scored(tokenizer, row)) == "".join(expected)
    assert tokenizer.decode(encode_prompt(tokenizer, {"prompt": [USER, ASSISTANT]})) == expected[0] + "c"


@pytest.mark.parametrize("as_text", [False, True])
def test_tools_and_template_options_are_rendered(as_text):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{{ tools[0].name if tools }}{{ first }}{{ second }}" + tiny.CHAT_TEMPLATE
    tools = [{"name": "d"}]
    row = {"prompt": [USER], "completion": [ASSISTANT], "tools": json.dumps(tools) if as_text else tools}
    row["chat_template_kwargs"] = {"first": "e", "second": None}
    shared = {"first": "j", "second": "f"}
    assert tokenizer.decode(encode_prompt(tokenizer, row, shared)) == "def<user>ab<eos><assistant>"
    assert encode_row(tokenizer, row, shared)[0] == encode_prompt(tokenizer, row, shared)


def test_a_prompt_that_the_template_rewrites_stops_where_the_two_part():
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = tiny.CHAT_TEMPLATE + "{{ 'j' if add_generation_prompt }}"
    parts = encode_row(tokenizer, {"messages": [USER, ASSISTANT]})
    assert shown(tokenizer, parts) == ["<user>ab<eos><assistant>", "c<eos>"]


def test_tokens_do_not_merge_across_the_end_of_a_prompt():
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    )
    assert encode_row(tokenizer, {"prompt": "aba", "completion": "bab"}) == ([2, 0], [1, 2])


def test_a_row_of_mixed_kinds_is_refused():
    with pytest.raises(ValueError, match="both strings or both chats"):
        encode_row(tiny.tokenizer(), {"prompt": [USER], "completion": "c"})


@pytest.mark.parametrize(
    "family, fields, limit",
    [
        ("gpt2", {}, 12),
        ("opt", {"ffn_dim": 8, "word_embed_proj_dim": 32}, 12),
        ("bert", {}, 12),
        ("roberta", {"pad_token_id": 1}, 10),
        ("gptj", {"rotary_dim": 4}, 12),
        ("mpt", {"max_seq_len": 12}, 12),
        ("llama", {}, None),
        ("xglm", {"ffn_dim": 8}, None),
        ("deberta-v2", {"position_biased_input": False, "relative_attention": True}, None),
    ],
)
def test_the_context_limit_is_where_the_model_itself_fails(family, fields, limit):
    model = tiny.causal_lm(family, auto_class=AutoModel, max_position_embeddings=12, **fields)
    assert context_limit(model.config) == limit
    model(torch.full((1, limit or 40), 7))
    if limit:
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.full((1, limit + 1), 7))


@pytest.mark.parametrize(
    "scaling, expected",
    [
        ({"rope_type": "default"}, 64),
        ({"rope_type": "dynamic", "factor": 2.0}, 128),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
    ],
)
def test_rotary_positions_warn_past_their_scaled_length(scaling, expected, recwarn):
    config = AutoConfig.for_model("llama", max_position_embeddings=64, rope_parameters=scaling)
    assert trained_context(config) == expected
    check_context(config, expected, model="the teacher", what="A row")
    assert not recwarn
    with pytest.warns(UserWarning, match=f"{expected} positions that the teacher"):
        check_context(config, expected + 1, model="the teacher", what="A row")


def test_a_table_refuses_and_a_model_without_positions_does_not():
    with pytest.raises(ValueError, match="A row takes 13 tokens, and the policy has only 12 positions"):
        check_context(AutoConfig.for_model("gpt2", n_positions=12), 13, model="the policy", what="A row")
    assert [trained_context(AutoConfig.for_model(family)) for family in ("bloom", "mamba", "xlnet")] == [None] * 3
