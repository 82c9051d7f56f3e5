"""An LM head by itself, so that logits exist for one chunk of tokens at a time, and always in float32."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl.kernels import ChunkedLogProbFunction
from trl.trainer.utils import maybe_gather_lm_head_ctx

LOGITS_PER_CHUNK = 6_500_000


def in_float32(device: torch.device) -> AbstractContextManager:
    """Turns autocast off. GPT-2's logits lie near −100, where bfloat16 moves in steps of 0.5."""
    return torch.autocast(device.type, enabled=False)


@dataclass
class Head:
    """An LM head cut to the tokenizer's ids: every distribution is normalised over those, not over padding rows.

    States may be on another device than the head. Results are on the states'.
    """

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, vocab_size: int, scale: float = 1.0, softcap: float | None = None) -> "Head":
        """Gradients flow back to the model. Where the weights are sharded, every rank must call this."""
        layer = model.get_output_embeddings()
        bias = None if layer.bias is None else _first_rows(layer.bias, vocab_size)
        return cls(_first_rows(layer.weight, vocab_size), bias, scale, softcap)

    def to(self, device: torch.device) -> "Head":
        return replace(self, weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device))

    def logits(self, states: Tensor) -> Tensor:
        """(N, H) to (N, V). For a decoding step or a chunk of tokens, never a whole batch."""
        with in_float32(self.weight.device):
            return self.shape(nn.functional.linear(states.to(self.weight), self.weight, self.bias)).to(states.device)

    def shape(self, logits: Tensor) -> Tensor:
        """What the model does to its logits after the linear layer."""
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def logps(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """log softmax(logits / temperature)[target], (N,)."""
        return self.logps_with(states, targets, None, temperature)[0]

    def logps_with(
        self, states: Tensor, targets: Tensor, others: Tensor | None, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """As `logps`, with those of K other ids at every position, (N, K), from the same pass."""
        device = self.weight.device
        tile = 32768 if self.weight.is_cuda else 2048  # on a CPU, tiles that stay in cache are quicker
        ids = None if others is None else others.to(device).repeat(len(targets), 1)
        arguments = (self.weight, self.bias, targets.to(device), temperature, tile, self.softcap, self.scale)
        with in_float32(device):
            logps, *_, other_logps = ChunkedLogProbFunction.apply(states.to(self.weight), *arguments, (), None, ids)
        return logps.to(states.device), (logps[:, None][:, :0] if ids is None else other_logps).to(states.device)


def _first_rows(parameter: Tensor, count: int) -> Tensor:
    if isinstance(parameter, DTensor):
        return parameter.full_tensor()[:count].float()
    if not is_deepspeed_zero3_enabled():
        return (parameter if len(parameter) == count else parameter[:count]).float()
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    with maybe_gather_lm_head_ctx(parameter if hasattr(parameter, "ds_id") else None):
        rows = parameter[:count].to(torch.float32, copy=True)
    rows.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]  # or TRL's kernels try to gather it
    return rows
