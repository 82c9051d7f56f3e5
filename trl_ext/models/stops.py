"""The tokens that end a completion."""

from collections.abc import Iterable

from jinja2 import TemplateError
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id


def stop_ids_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Those of the model's generation config, its tokenizer's EOS, and the end of a turn in its chat template."""
    config = getattr(model, "generation_config", None) or model.config
    ids = config.eos_token_id if isinstance(config.eos_token_id, list | tuple) else [config.eos_token_id]
    if tokenizer is not None:
        ids = [*ids, tokenizer.eos_token_id, _end_of_turn(tokenizer)]
    return [token for token in ids if token is not None]


def known_ids(ids: Iterable[int | None], vocab_size: int) -> list[int]:
    """Each once, without those that no model can draw."""
    return [token for token in dict.fromkeys(ids) if token is not None and 0 <= token < vocab_size]


def _end_of_turn(tokenizer: PreTrainedTokenizerBase) -> int | None:
    try:
        return get_chat_template_end_of_turn_token_id(tokenizer) if tokenizer.chat_template else None
    except TemplateError:  # it rejects TRL's trial chat, for want of a system turn or the like
        return None
