"""The baseline: mask diffusion with a linear schedule. A completion has a fixed length, filled up with EOS."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Trainer

from trl_ext import EditFlowConfig
from trl_ext.editflow.schedules import MAX_TIME


def mask_loss(logits: Tensor, targets: Tensor, masked: Tensor, time: Tensor) -> Tensor:
    """For each row. The weight 1 / (1 - t) has the cap that Edit Flows give it."""
    surprise = F.cross_entropy(logits.mT, targets, reduction="none")
    return (1 / (1 - time)).clamp(max=EditFlowConfig.max_time_weight) * (surprise * masked).sum(1)


def read(model: Any, prompts: Tensor, tail: Tensor) -> Tensor:
    """The logits at each place of `tail`, after prompts that are padded on the left."""
    ids = torch.cat([prompts, tail], dim=1)
    return model(ids, attention_mask=ids != model.config.pad_token_id, logits_to_keep=tail.shape[1]).logits


class MaskTrainer(Trainer):
    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Tensor:
        targets = inputs["targets"]
        time = torch.rand(len(targets)) * MAX_TIME
        masked = torch.rand(targets.shape) >= time[:, None]
        logits = read(model, inputs["prompts"], targets.masked_fill(masked, model.config.mask_token_id))
        return mask_loss(logits, targets, masked, time).mean()


@torch.no_grad()
def unmask(model: Any, prompts: Tensor, length: int, steps: int) -> list[list[int]]:
    """Each mask is filled at a step of its own, drawn evenly. A completion ends at its first EOS."""
    mask, pad, end = model.config.mask_token_id, model.config.pad_token_id, model.config.eos_token_id
    tail = torch.full((len(prompts), length), mask)
    turns = torch.randint(steps, tail.shape)
    for step in turns.unique():
        rows = (due := turns == step).any(1)
        logits = read(model, prompts[rows], tail[rows])[due[rows]]
        logits[:, [mask, pad]] = -torch.inf
        tail[due] = torch.multinomial(logits.softmax(-1), 1).squeeze(1)
    return [row[: [*row, end].index(end)] for row in tail.tolist()]


@torch.no_grad()
def unmask_surest(model: Any, prompts: Tensor, length: int, steps: int) -> list[list[int]]:
    """LLaDA's order: each step fills an even share of the masks, those whose likeliest token is surest."""
    mask, pad, end = model.config.mask_token_id, model.config.pad_token_id, model.config.eos_token_id
    tail = torch.full((len(prompts), length), mask)
    for share in torch.arange(length).tensor_split(min(steps, length)):
        logits = read(model, prompts, tail)
        logits[..., [mask, pad]] = -torch.inf
        confidence, tokens = logits.softmax(-1).max(-1)
        surest = confidence.masked_fill(tail != mask, -1).topk(len(share)).indices
        tail.scatter_(1, surest, tokens.gather(1, surest))
    return [row[: [*row, end].index(end)] for row in tail.tolist()]
