"""Tiny stand-ins for the Hub's models. A local folder wins over a Hub name, so programs and commands run unchanged."""

import re
import string
import zlib
from pathlib import Path

from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification
from trl.chat_template_utils import qwen3_chat_template

from tests import tiny
from trl_ext import assets

HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen|distilbert|google-bert|openai-community)/[\w.-]*\w|\bdistilgpt2\b")


def tool_tokenizer():
    """Qwen3's template, with a whole call as one token, so that a random model calls the example's tool."""
    tokenizer = tiny.tokenizer(string.printable)
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    tokenizer.add_tokens(['<tool_call>\n{"name": "multiply", "arguments": {"a": 6, "b": 7}}\n</tool_call>'])
    tokenizer.chat_template = qwen3_chat_template
    return tokenizer


def save_stand_in(name, folder):
    tokenizer = tool_tokenizer() if name.startswith("Qwen/Qwen3") else tiny.tokenizer(string.printable)
    fields = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "seed": zlib.crc32(name.encode())}
    if "sst-2" in name:
        labels = {0: "NEGATIVE", 1: "POSITIVE"}
        model = tiny.causal_lm("bert", auto_class=AutoModelForSequenceClassification, id2label=labels, **fields)
    elif "bert" in Path(name).name:
        model = tiny.causal_lm("bert", auto_class=AutoModelForMaskedLM, **fields)
    else:
        model = tiny.causal_lm(initializer_range=0.1, **fields)
    tiny.save(model, folder / name, tokenizer)


def save_stand_ins(text, folder):
    """Save one in `folder` for each model that the text names, itself or through a recipe."""
    recipes = [path.read_text() for name, path in assets.shipped("recipes/*.yaml").items() if name in text]
    for name in set(HUB_NAME.findall("\n".join([text, *recipes]))):
        save_stand_in(name, folder)
