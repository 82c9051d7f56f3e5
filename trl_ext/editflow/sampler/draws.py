"""Choosing a step's edits and their tokens. A set of edits is a mask of shape (rows, length, 3)."""

import zlib

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from trl_ext.editflow.paths import BLANK, DELETE, INSERT, SUBSTITUTE, row_noise
from trl_ext.editflow.sampler.options import Options


class Draws:
    """A sample's randomness. Under `do_sample=False` it is a function of the row's prompt alone."""

    def __init__(self, prompts: Tensor, options: Options) -> None:
        self._options, self._rows, self._device = options, len(prompts), prompts.device
        self._calls = 0
        self._seeds = None
        if options.do_sample is False:
            seeds = [zlib.crc32(prompt[prompt != BLANK].numpy().tobytes()) for prompt in prompts.cpu()]
            self._seeds = torch.tensor(seeds, device=prompts.device)

    def uniform(self, width: int, depth: int) -> Tensor:
        if self._seeds is None:
            return torch.rand(self._rows, width, depth, device=self._device, generator=self._options.generator)
        self._calls += 1
        return row_noise([self._calls], self._seeds, width, depth)

    def tokens(self, logits: Tensor) -> Tensor:
        options = self._options
        if not options.samples or options.temperature == 0:
            return logits.argmax(-1)
        logits = logits / options.temperature
        if options.top_k:
            logits = TopKLogitsWarper(options.top_k)(None, logits)
        if options.top_p < 1:
            logits = TopPLogitsWarper(options.top_p)(None, logits)
        return torch.multinomial(logits.softmax(-1), 1, generator=options.generator).squeeze(1)


def _one_hot(replaced: Tensor, deleted: Tensor, inserted: Tensor) -> Tensor:
    return torch.stack([replaced & ~deleted, replaced & deleted, inserted], dim=-1)


def random_edits(log_rates: Tensor, chance: Tensor, noise: Tensor) -> Tensor:
    """Substitution and deletion exclude each other; insertion is independent of both."""
    substitute, delete, insert = log_rates.unbind(-1)
    return _one_hot(
        replaced=noise[..., 0] < chance[:, None] * (substitute.exp() + delete.exp()),
        deleted=noise[..., 1] < torch.sigmoid(delete - substitute),
        inserted=noise[..., 2] < chance[:, None] * insert.exp(),
    )


def greedy_edits(log_rates: Tensor, confidence: Tensor | float, threshold: float) -> Tensor:
    """The edits for which helps / (helps + harms) passes the threshold.

    An edit helps when it is pending and its token is right, which has chance λ · Q. It harms when nothing is pending
    at its place. Otherwise it turns one fault into another.
    """
    rates = log_rates.exp()
    substitute, delete, insert = (rates * confidence).unbind(-1)

    def passes(helps: Tensor, pending: Tensor) -> Tensor:
        return helps > threshold * (helps + (1 - pending).clamp(min=0))

    replaced = passes(torch.maximum(substitute, delete), rates[..., SUBSTITUTE] + rates[..., DELETE])
    return _one_hot(replaced, delete > substitute, passes(insert, rates[..., INSERT]))


def force(fired: Tensor, log_rates: Tensor, overdue: Tensor) -> Tensor:
    """Add the likelier edit at each overdue token that has none."""
    forced = overdue & ~fired[..., SUBSTITUTE] & ~fired[..., DELETE]
    deleted = log_rates[..., DELETE] > log_rates[..., SUBSTITUTE]
    return fired | _one_hot(forced, deleted, torch.zeros_like(deleted))
