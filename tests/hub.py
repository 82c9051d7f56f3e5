"""Tiny stand-ins for the Hub's models. A local folder wins over a Hub name, so programs and commands run unchanged."""

import re
import string
import zlib
from pathlib import Path

from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from tests import tiny
from trl_ext import assets

HUB_NAME = re.compile(r"\b(?:HuggingFaceTB|Qwen|distilbert|google-bert|openai-community)/[\w.-]*\w|\bdistilgpt2\b")


def save_stand_in(name, folder):
    tokenizer = tiny.tokenizer(string.printable)
    fields = {"vocab_size": len(tokenizer), "seed": zlib.crc32(name.encode())}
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
