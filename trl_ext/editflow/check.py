"""A new EditFlow model must give its backbone's own logits, ignore padding, and read in both directions."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from trl_ext.contexts import evaluating
from trl_ext.editflow.backbone import is_masked_lm, make_bidirectional
from trl_ext.editflow.network import EditFlowNetwork
from trl_ext.editflow.paths import INSERT
from trl_ext.quantization import keep_4bit_trainable
from trl_ext.shards import is_sharded

_LENGTH, _PADDING = 4, 2
_FAILURES = (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError)


@torch.no_grad()
def own_logits(backbone: PreTrainedModel) -> Tensor:
    """What `backbone` gives while it has its LM head, for `check_logits`."""
    keep_4bit_trainable(backbone)
    if not is_masked_lm(backbone.config):
        make_bidirectional(backbone)
    ids = _two_rows(backbone)
    with _runnable(backbone):
        return backbone.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits


@contextmanager
def _runnable(backbone: PreTrainedModel) -> Iterator[None]:
    """A model that is still on the CPU cannot run an attention kernel that needs a GPU."""
    attention = backbone.config._attn_implementation
    if attention not in ("eager", "sdpa") and backbone.device.type == "cpu":
        backbone.config._attn_implementation = "eager"
    yield
    backbone.config._attn_implementation = attention


def _two_rows(backbone: PreTrainedModel) -> Tensor:
    """Tokens from the middle of the vocabulary, away from special ones. The rows differ in their last."""
    size = backbone.config.vocab_size
    ids = torch.arange(_LENGTH, device=backbone.device).repeat(2, 1) + size // 2
    ids[1, -1] += 1
    return ids % size


@torch.no_grad()
def check_logits(model: EditFlowNetwork, expected: Tensor) -> None:
    def refuse(reason: str) -> NoReturn:
        name = type(model.backbone).__name__
        raise ValueError(f"This {name} cannot be an EditFlow backbone: {reason}.")

    ids = _two_rows(model.backbone)
    padding = min(_PADDING, (model.position_limit or _LENGTH + _PADDING) - _LENGTH)
    try:
        with _runnable(model.backbone):
            features = model.eval()(F.pad(ids, (0, padding)), F.pad(torch.ones_like(ids), (0, padding))).features
        logits = model.token_head(INSERT, features, *torch.ones_like(ids).nonzero(as_tuple=True))
    except _FAILURES as error:
        refuse(f"it does not run on input embeddings and without its LM head ({error})")
    if not _agree(model, logits, expected.flatten(0, 1).to(logits)):
        refuse("given input embeddings and padding, it no longer gives its own logits")
    first, second = features[:, _LENGTH - 2].float()
    if (first - second).norm() < 1e-6 * first.norm():
        refuse("it stays causal: a token does not see those on its right")


@torch.no_grad()
def check_prompt_cache(model: EditFlowNetwork) -> None:
    """Under `cache_prompt`, refuse a backbone that reads a cached prompt otherwise than a whole row."""
    if not model.config.cache_prompt or is_sharded(model):
        return
    refusal = f"`cache_prompt` cannot be honoured with this {type(model.backbone).__name__}"
    if model.backbone.config.model_type == "esm":
        raise ValueError(f"{refusal}: its embeddings depend on the whole row.")
    keep_4bit_trainable(model)
    ids, split = _two_rows(model.backbone), _LENGTH // 2
    try:
        with evaluating(model):
            whole = model(ids, prompt_length=split + 1).features[:, split:]
            cache = model.read_prefixes(ids[:, :split], ids[:, :split] >= 0)
            cached = model(ids[:, split:], prompt_cache=cache).features
    except _FAILURES as error:
        raise ValueError(f"{refusal}: {error}") from error
    if not _agree(model, cached, whole):
        raise ValueError(f"{refusal}: it reads a cached prompt differently.")


def _agree(model: EditFlowNetwork, found: Tensor, expected: Tensor) -> bool:
    exact = model.backbone.dtype.itemsize >= 4 and not getattr(model.backbone, "is_quantized", False)
    tolerance = (2e-3 if exact else 0.1) * expected.norm()
    return found.shape == expected.shape and not (found - expected).norm() > tolerance
