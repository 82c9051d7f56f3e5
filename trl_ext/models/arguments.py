"""The arguments that every trainer takes in the same way: a model or its name, rows, and an optional tokenizer."""

import os
from typing import Any, TypeAlias

from datasets import Dataset, IterableDataset
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from trl_ext.data import ensure_chat_template

ModelOrName: TypeAlias = str | os.PathLike | PreTrainedModel
Rows: TypeAlias = Dataset | IterableDataset


def name_of(model: ModelOrName) -> str:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else getattr(model, "name_or_path", "")


def load_tokenizer(model: ModelOrName, args: Any, given: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    """The given tokenizer or else the model's, with a chat template."""
    if given is None:
        if not name_of(model):
            raise ValueError("Pass `processing_class`: this model does not come from a folder or the Hub.")
        revision = (args.model_init_kwargs or {}).get("revision")
        given = AutoTokenizer.from_pretrained(
            name_of(model), revision=revision, trust_remote_code=args.trust_remote_code
        )
    if not isinstance(given, PreTrainedTokenizerBase):
        raise TypeError("`processing_class` must be a tokenizer: this trainer reads text only.")
    ensure_chat_template(given)
    return given
