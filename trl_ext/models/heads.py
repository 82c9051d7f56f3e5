"""An LM head by itself, so that logits exist for one chunk of tokens at a time, and always in float32."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl.kernels.chunked_logprob import _addmm_fp32
from trl.trainer.utils import maybe_gather_lm_head_ctx

LOGITS_PER_CHUNK = {"cpu": 6_500_000, "accelerator": 32_000_000}
HALF_PRECISION = (torch.bfloat16, torch.float16)

# Turns the logits of some tokens, (n, V), and their places among all N tokens into figures for each, (n, ...).
Reduction = Callable[[Tensor, slice], tuple[Tensor, ...]]


def in_float32(device: torch.device) -> AbstractContextManager:
    """Turns autocast off. GPT-2's logits lie near −100, where bfloat16 moves in steps of 0.5."""
    return torch.autocast(device.type, enabled=False)


@dataclass
class Head:
    """An LM head cut to the tokenizer's ids: every distribution is normalised over those, not over padding rows.

    States may be on another device than the head. Results are on the states'.

    Attributes:
        half: The type in which a GPU's tensor cores multiply. They sum in float32. None multiplies in float32.
    """

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float | None = None
    half: torch.dtype | None = None

    @classmethod
    def of(cls, model: PreTrainedModel, vocab_size: int, scale: float = 1.0, softcap: float | None = None) -> "Head":
        """Gradients flow back to the model. Where the weights are sharded, every rank must call this."""
        layer = model.get_output_embeddings()
        weight = _first_rows(layer.weight, vocab_size)
        bias = None if layer.bias is None else _first_rows(layer.bias, vocab_size).float()
        half = _tensor_core_dtype(weight)
        return cls(weight if half else weight.float(), bias, scale, softcap, half)

    def frozen_on(self, device: torch.device) -> "Head":
        bias = None if self.bias is None else self.bias.detach().to(device)
        return replace(self, weight=self.weight.detach().to(device), bias=bias)

    def logits(self, states: Tensor) -> Tensor:
        """(N, H) to (N, V). For a decoding step or a chunk of tokens, never a whole batch."""
        return self.shape(self._project(states.to(self.weight.device))).to(states.device)

    def shape(self, logits: Tensor) -> Tensor:
        """What the model does to its logits after the linear layer."""
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def reduce(self, states: Tensor, reduction: Reduction, width: int = 0) -> tuple[Tensor, ...]:
        """Join `reduction(logits, rows)` over chunks of the tokens. The backward pass computes their logits again.

        `width` is that of any wider table than the logits which the reduction makes for each token.
        """
        budget = LOGITS_PER_CHUNK["cpu" if self.weight.is_cpu else "accelerator"]
        size = max(budget // max(len(self.weight), width), 1)
        chunks = [slice(start, start + size) for start in range(0, max(len(states), 1), size)]
        if torch.is_grad_enabled():
            return _ReduceInChunks.apply(states, self.weight, self.bias, self, reduction, chunks)
        return _joined([reduction(self.logits(states[rows]), rows) for rows in chunks])

    def logps(self, states: Tensor, targets: Tensor, temperature: float = 1.0) -> Tensor:
        """log softmax(logits / temperature)[target], (N,)."""

        def pick(logits: Tensor, rows: slice) -> tuple[Tensor]:
            return (log_softmax(logits, temperature).gather(1, targets[rows, None])[:, 0],)

        return self.reduce(states, pick)[0]

    @cached_property
    def _factor(self) -> tuple[Tensor, Tensor | None]:
        """The weight as it is multiplied, and the mean row if that was taken out of it.

        Rounding a whole GPT-2 head to bfloat16 moves the KL by 6e-3. What its rows share is large, and is added back
        in float32; the rest rounds with an error a thousand times smaller.
        """
        weight = self.weight.detach()
        if self.half in (None, weight.dtype):
            return weight, None
        mean = weight.mean(0, dtype=torch.float32)
        return torch.sub(weight, mean, out=torch.empty_like(weight, dtype=self.half)), mean

    def _project(self, states: Tensor) -> Tensor:
        with in_float32(states.device):
            if self.half is None or torch.is_grad_enabled():
                return nn.functional.linear(states.float(), self.weight.float(), self.bias)
            factor, mean = self._factor
            if mean is None:
                logits = states.new_zeros(len(states), len(factor), dtype=torch.float32)
            else:
                logits = (states * mean).sum(1, keepdim=True).repeat(1, len(factor))
            _addmm_fp32(logits, states.to(self.half), factor.T)
            return logits if self.bias is None else logits.add_(self.bias)


class _ReduceInChunks(torch.autograd.Function):
    """Keeps no logits but the last chunk's, and sums the weight's gradient in one float32 tensor."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, head: Head, reduction: Reduction, chunks: list
    ) -> tuple[Tensor, ...]:
        kind = states.device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def traced(states: Tensor, rows: slice) -> tuple[Tensor, tuple[Tensor, ...]]:
            projected = head._project(states[rows].to(weight.device)).requires_grad_()
            with torch.enable_grad(), torch.autocast(*autocast):
                return projected, reduction(head.shape(projected).to(states.device), rows)

        results = [reduction(head.logits(states[rows]), rows) for rows in chunks[:-1]]
        # The backward pass starts at the last chunk, so there is nothing to gain by forgetting it.
        ctx.kept = [traced(states, chunks[-1])]
        last = ctx.kept[0][1]
        outputs = _joined([*results, last])
        ctx.head, ctx.traced, ctx.chunks = head, traced, chunks
        ctx.save_for_backward(states)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(whole for whole, part in zip(outputs, last, strict=True) if not part.grad_fn))
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        (states,), head = ctx.saved_tensors, ctx.head
        factor, mean = head._factor
        _, trains_weight, trains_bias = ctx.needs_input_grad[:3]
        of_states = factor.new_zeros(states.shape, dtype=torch.float32)
        of_weight = factor.new_zeros(factor.shape, dtype=torch.float32) if trains_weight else None
        of_bias = factor.new_zeros(len(factor), dtype=torch.float32) if trains_bias else None

        def add_chunk(rows: slice, projected: Tensor, outputs: tuple[Tensor, ...]) -> None:
            used = [(output, grad[rows]) for output, grad in zip(outputs, upstream, strict=True) if grad is not None]
            (of_logits,) = torch.autograd.grad([output for output, _ in used], projected, [grad for _, grad in used])
            rounded = of_logits.to(factor.dtype)
            _addmm_fp32(of_states[rows], rounded, factor)
            if mean is not None:
                of_states[rows] += of_logits.sum(1, keepdim=True) * mean
            if of_weight is not None:
                _addmm_fp32(of_weight, rounded.T, states[rows].to(factor))
            if of_bias is not None:
                of_bias.add_(of_logits.sum(0))

        with in_float32(factor.device):
            for rows in reversed(ctx.chunks):
                add_chunk(rows, *(ctx.kept.pop() if ctx.kept else ctx.traced(states, rows)))
        del ctx.head, ctx.traced  # they hold the rounded weight, and the backbone's backward pass needs the room
        return of_states.to(states), of_weight, of_bias, None, None, None


def log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _joined(results: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple(torch.cat(parts) for parts in zip(*results, strict=True))


def _tensor_core_dtype(weight: Tensor) -> torch.dtype | None:
    if not weight.is_cuda:
        return None
    if weight.dtype in HALF_PRECISION:
        return weight.dtype
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _first_rows(parameter: Tensor, count: int) -> Tensor:
    if isinstance(parameter, DTensor):
        return parameter.full_tensor()[:count]
    if not is_deepspeed_zero3_enabled():
        return parameter if len(parameter) == count else parameter[:count]
    with maybe_gather_lm_head_ctx(parameter if hasattr(parameter, "ds_id") else None):
        return parameter[:count].clone()
