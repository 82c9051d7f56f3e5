"""Token sequences whose tails are scored, and the batches cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trl_ext.models.backbones import Backbone, all_states, base_model_states, without_peft_wrapper
from trl_ext.models.packing import pack


class Source(NamedTuple):
    """One model's part in sampling."""

    prompt_ids: list[list[int]]  # what it continues
    share: float  # of the tokens


@dataclass
class Batch:
    """Rows for one forward pass. Per-token tensors are flat: N scored tokens, in row order, without padding.

    Rows are padded on the right only, so a causal model needs no masking and no shifted positions.
    """

    input_ids: Tensor  # (B, S)
    predicts: Tensor  # (B, S), true where the next token is scored
    targets: Tensor  # (N,)
    per_token: dict[str, Tensor]  # each (N, ...)


@dataclass
class Sequences:
    """B contexts, each followed by up to T scored tokens."""

    ids: Tensor  # (B, S), context then scored tokens then padding
    context_lengths: Tensor  # (B,)
    mask: Tensor  # (B, T), true on the scored tokens
    per_token: dict[str, Tensor] = field(default_factory=dict)  # each (B, T, ...)

    @classmethod
    def from_lists(cls, rows: Sequence[list[int]], context_lengths: list[int], device: torch.device) -> "Sequences":
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        contexts = torch.tensor(context_lengths)
        scored = torch.tensor([len(row) for row in rows]) - contexts
        mask = torch.arange(int(scored.max())) < scored[:, None]
        return cls(ids.to(device), contexts.to(device), mask.to(device))

    @classmethod
    def joined(cls, prompts: list[list[int]], completions: list[list[int]], device: torch.device) -> "Sequences":
        rows = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        return cls.from_lists(rows, list(map(len, prompts)), device)

    @property
    def lengths(self) -> Tensor:
        return self.context_lengths + self.mask.sum(1)

    def batch(
        self, rows: Tensor | slice = slice(None), pad_to_multiple_of: int | None = None, limit: int | None = None
    ) -> Batch:
        """These rows, only as wide as the longest of them needs. Padding never takes them past `limit`."""
        ends, mask = self.lengths[rows] - 1, self.mask[rows]  # nothing is predicted from the last token
        width = max(int(ends.max()), 1)
        padding = -width % (pad_to_multiple_of or 1)
        width += padding if limit is None or width + padding <= limit else 0
        ids = torch.nn.functional.pad(self.ids[rows], (0, width + 1 - self.ids.size(1)))  # pads or cuts
        columns = torch.arange(width, device=ids.device)
        predicts = (columns >= self.context_lengths[rows, None] - 1) & (columns < ends[:, None])
        per_token = {name: values[rows][mask] for name, values in self.per_token.items()}
        return Batch(ids[:, :-1].contiguous(), predicts, ids[:, 1:][predicts], per_token)

    def unflatten(self, values: Tensor) -> Tensor:
        """(N, ...) to (B, T, ...), with zeros on padding."""
        padded = values.new_zeros(*self.mask.shape, *values.shape[1:])
        padded[self.mask] = values
        return padded


@dataclass
class Rollouts:
    """Sampled completions, with what is known about each of the B rows."""

    sequences: Sequences
    rows: list[dict]  # from the dataset
    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    stopped: Tensor  # (B,), true where the completion ended by itself
    rewards: Tensor  # (B, functions), NaN where a function did not apply
    scores: Tensor  # (B,), their weighted sum
    group_advantages: Tensor  # (B,), GRPO's
    states: dict[str, Tensor]  # (B, T, H) that the decoder left behind, by the model's role
    drawn_logps: Tensor | None  # (B, T), under the model that drew each token, if our decoder did

    def select(self, rows: list[int]) -> "Rollouts":
        """Some rows, only as wide as they need to be, and without what the decoder left behind."""
        own: dict[str, Any] = {}
        for name in ("rows", "prompt_ids", "completion_ids"):
            own[name] = [getattr(self, name)[row] for row in rows]
        for name in ("stopped", "rewards", "scores", "group_advantages"):
            own[name] = getattr(self, name)[rows]
        sequences = Sequences.joined(own["prompt_ids"], own["completion_ids"], self.stopped.device)
        sequences.mask &= self.sequences.mask[rows, : sequences.mask.size(1)]
        return Rollouts(sequences, **own, states={}, drawn_logps=None)


def hidden_states(
    model: PreTrainedModel, batch: Batch, backbone: Backbone = base_model_states, packs: bool = False
) -> Tensor:
    """The states, (N, H), from which `batch.targets` are predicted."""
    if packs:
        ends = (batch.predicts * torch.arange(1, batch.predicts.size(1) + 1, device=batch.predicts.device)).amax(1)
        if packed := pack(batch.input_ids, ends, model.config.hidden_size):
            states = backbone(without_peft_wrapper(model), **packed.inputs, use_cache=False)
            return states.flatten(0, 1)[(packed.rows * states.size(1) + packed.columns)[batch.predicts]]
    return all_states(model, batch.input_ids, backbone)[batch.predicts]
