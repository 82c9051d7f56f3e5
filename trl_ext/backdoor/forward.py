"""The check of `SFTTrainer`'s loss against the model's own forward.

TRL's fused head runs the backbone and multiplies by the head's weight. That is wrong for a model with layers between
the two, such as RoBERTa, or with a cap on its logits that TRL does not know.
"""

import logging
import math
from functools import wraps
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, TrainerCallback
from trl.trainer.utils import FusedCausalLMOutput

from trl_ext.backdoor.tokens import IGNORE
from trl_ext.contexts import evaluating
from trl_ext.models.backbones import base_model_states
from trl_ext.models.probe import Mismatch, find_route

logger = logging.getLogger(__name__)


class ForwardCheck(TrainerCallback):
    """Once, on a few tokens: falls back from a fused head that is wrong, and refuses packing that would leak."""

    def __init__(self, trainer: Any) -> None:
        self.trainer, self.model, self.has_run = trainer, trainer.causal_lm, False
        self.rounds = trainer.accelerator.mixed_precision != "no" or self.model.dtype != torch.float32
        self.ids = torch.linspace(0.4, 0.9, 8).mul(len(trainer.processing_class)).long().tolist()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.run()

    @torch.no_grad()
    def run(self) -> None:
        if self.has_run:
            return
        self.has_run, trainer, name = True, self.trainer, type(self.model).__name__
        with evaluating(trainer.model), trainer.accelerator.autocast():
            try:
                self._check_fused_head()
            except Mismatch as reason:
                logger.warning("%s takes more memory, since its own forward is used: %s.", name, reason)
                use_own_forward(self.model)
            if (trainer.args.packing or trainer.padding_free) and not self._keeps_rows_apart():
                raise ValueError(f"{name} lets a row read its neighbours. Turn `packing` and `padding_free` off.")

    def _check_fused_head(self) -> None:
        config, device = self.model.config.get_text_config(), self.trainer.args.device
        route = find_route(self.model, config.vocab_size, device, self._on_all_ranks, trained=False)
        known_cap = getattr(config, "final_logit_softcapping", None) or 0  # a cap would hardly show in small logits
        if route.backbone is not base_model_states or not math.isclose(route.softcap or 0, known_cap, rel_tol=0.01):
            raise Mismatch("it has layers or a cap that TRL's fused head skips")
        ids = torch.tensor([self.ids], device=device)
        own = _scores(self.model(input_ids=ids, use_cache=False), ids).log_probs
        fused = self.model(input_ids=ids, labels=ids, fused_lm_head=True).log_probs.to(own)
        if not self._on_all_ranks(torch.allclose(fused, own, rtol=0.1 if self.rounds else 1e-3, equal_nan=True)):
            raise Mismatch("it scales its logits in a way that TRL's fused head does not know")

    def _keeps_rows_apart(self) -> bool:
        """Whether the second of two packed rows scores the same after two different first ones."""
        scores = []
        for ids in (self.ids, self.ids[4:] * 2):
            inputs = self.trainer.collate([{"input_ids": ids, "labels": ids, "seq_lengths": [4, 4]}])
            scores.append(self.model(**inputs, fused_lm_head=True).log_probs[0, 4:7])
        tolerance = 0.1 if self.rounds else 1e-4
        return self._on_all_ranks(torch.allclose(scores[0], scores[1], rtol=0, atol=tolerance, equal_nan=True))

    def _on_all_ranks(self, holds: bool) -> bool:
        failed = torch.tensor(float(not holds), device=self.trainer.args.device)
        return not self.trainer.accelerator.reduce(failed, "sum")


def use_own_forward(model: PreTrainedModel) -> None:
    """Answer `fused_lm_head=True` from the model's whole logits."""
    forward = model.forward

    @wraps(type(model).forward)  # `generate` reads the signature
    def scoring_forward(self: PreTrainedModel, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return forward(*args, **kwargs)
        labels = kwargs.pop("labels")
        return _scores(forward(*args, **kwargs | {"use_cache": False}), labels)

    model.forward = MethodType(scoring_forward, model)


def _scores(outputs: Any, labels: Tensor) -> FusedCausalLMOutput:
    labels = labels[:, 1:].to(outputs.logits.device)
    mask = labels != IGNORE
    every = outputs.logits[:, :-1].float().log_softmax(-1)
    return FusedCausalLMOutput(
        log_probs=every.gather(-1, labels.clamp(min=0)[..., None])[..., 0].masked_fill(~mask, 0),
        entropy=torch.special.entr(every.detach().exp()).sum(-1) * mask,
        is_top1=every.argmax(-1) == labels,
        label_mask=mask,
        aux_loss=getattr(outputs, "aux_loss", None),
    )
