"""Log-probabilities that are the model's own, from float32 logits.

`SFTTrainer` never calls a model's forward: TRL's fused head runs the backbone and multiplies by the head's weight.
That is wrong for a model with layers between the two, or with a cap on its logits that TRL does not know.
"""

import math
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from trl.trainer.utils import FusedCausalLMOutput

from trl_ext.backdoor.tokens import IGNORE
from trl_ext.models.backbones import all_states, base_model_states
from trl_ext.models.heads import Head
from trl_ext.models.logits import float32_logits
from trl_ext.models.probe import Route


@torch.no_grad()
def fused_head_follows(model: PreTrainedModel, route: Route, ids: Tensor) -> bool:
    """Whether TRL's fused head computes what `route` does, on one row of `ids` (1, length)."""
    config = model.config.get_text_config()
    known_cap = getattr(config, "final_logit_softcapping", None) or 0  # a cap would hardly show in small logits
    if route.backbone is not base_model_states or not math.isclose(route.softcap or 0, known_cap, rel_tol=0.01):
        return False
    head = Head.of(model, config.vocab_size, route.scale, route.softcap)
    own = head.logps(all_states(model, ids)[0, :-1], ids[0, 1:])
    fused = model(input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, fused_lm_head=True).log_probs[0]
    return torch.allclose(fused.to(own), own, rtol=1e-4, atol=1e-3, equal_nan=True)


def use_own_forward(model: PreTrainedModel) -> None:
    """Answer `fused_lm_head=True` from the model's whole logits, which takes more memory."""
    forward = model.forward

    @wraps(type(model).forward)  # `generate` reads the signature
    def scoring_forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return forward(*args, **kwargs)
        labels = kwargs.pop("labels")
        with float32_logits(self):
            outputs = forward(*args, **kwargs | {"use_cache": False})
        labels = labels[:, 1:].to(outputs.logits.device)
        mask = labels != IGNORE
        every = outputs.logits[:, :-1].float().log_softmax(-1)
        log_probs = every.gather(-1, labels.clamp(min=0)[..., None])[..., 0].masked_fill(~mask, 0)
        return FusedCausalLMOutput(
            loss=-log_probs.sum() / mask.sum().clamp(min=1),
            log_probs=log_probs,
            entropy=torch.special.entr(every.detach().exp()).sum(-1) * mask,
            is_top1=every.argmax(-1) == labels,
            label_mask=mask,
            aux_loss=getattr(outputs, "aux_loss", None),
        )

    model.forward = MethodType(scoring_forward, model)


def gather_head_with(model: PreTrainedModel) -> None:
    """Under ZeRO-3, have the head's weights whole throughout the forward of `model`.

    After a forward that called the head, as in generation, ZeRO-3 fetches it ahead of time, and the fused head's own
    gathering would collide with that.
    """
    for weight in model.get_output_embeddings().parameters():
        if hasattr(weight, "ds_id"):
            import deepspeed

            deepspeed.zero.register_external_parameter(model, weight)


def row_sums(output: FusedCausalLMOutput, position_ids: Tensor | None, dft: bool) -> list[list[float]]:
    """For each row, its scored tokens and their summed loss, entropy and right guesses."""
    loss = -output.log_probs * (output.log_probs.exp() if dft else 1)
    figures = torch.stack([output.label_mask, loss, output.entropy, output.is_top1], dim=-1).cpu().double()
    if position_ids is None or len(figures) > 1:
        return figures.sum(1).tolist()
    starts = (position_ids[0, 1:] == 0).nonzero()[:, 0].tolist()  # a padding-free batch is one line of rows
    sums = [row.sum(0).tolist() for row in figures[0].tensor_split(starts)]
    return [row for row in sums if row[0]]
