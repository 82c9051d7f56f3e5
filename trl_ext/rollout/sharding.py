"""Calls into a model that DDP, DeepSpeed or FSDP may have wrapped and sharded."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from trl.models.utils import prepare_deepspeed, unwrap_model_for_generation

from trl_ext.contexts import evaluating
from trl_ext.models.backbones import without_peft_wrapper
from trl_ext.rollout.config import RolloutConfig
from trl_ext.rollout.sequences import Batch, Sequences
from trl_ext.shards import gather_head_with, is_sharded, uses_zero3

Result = TypeVar("Result")


class ModelRunner:
    def __init__(self, accelerator: Accelerator, args: RolloutConfig, policy: PreTrainedModel) -> None:
        self.accelerator, self.args, self.policy = accelerator, args, policy
        self._unwrap = cache(accelerator.unwrap_model)  # each call would read package metadata, for milliseconds
        self.zero3 = uses_zero3(args)
        gather_head_with(policy, args)

    @property
    def batch_size(self) -> int:
        return self.args.per_device_train_batch_size if self.policy.training else self.args.per_device_eval_batch_size

    @property
    def in_lockstep(self) -> bool:
        """Whether the policy runs only when all ranks run it."""
        return self.zero3 or is_sharded(self.policy)

    def autocast(self, *models: PreTrainedModel) -> AbstractContextManager:
        """DeepSpeed has no autocast: it casts the policy, once training starts. Any other model would stay float32."""
        args = self.args
        is_uncast = args.deepspeed_plugin is not None and any(model.dtype == torch.float32 for model in models)
        if not (is_uncast and (args.bf16 or args.fp16)):
            return self.accelerator.autocast()
        return torch.autocast(self.accelerator.device.type, torch.bfloat16 if args.bf16 else torch.float16)

    def require_finite(self, mask: Tensor, sources: dict[str, Tensor]) -> None:
        """Stop every rank before a buffer is trained on. `sources` are (B, T), named by their model and term."""
        counts = torch.stack([(~values.isfinite() & mask).sum() for values in sources.values()])
        for source, count in zip(sources, self.sum_over_ranks(counts).tolist(), strict=True):
            if count:
                raise ValueError(
                    f"Non-finite rewards on {count} tokens, from {source}; nothing was trained on them. A model "
                    "overflowed or diverged: use bfloat16 or float32, or a lower learning rate."
                )

    def prepare_frozen(self, model: PreTrainedModel) -> PreTrainedModel:
        """Shard a model that is never trained under ZeRO-3; otherwise each rank holds it, where the user put it."""
        if self.zero3:
            return prepare_deepspeed(model, self.accelerator)
        placed = hasattr(model, "hf_device_map") or model.device.type != "cpu" or is_sharded(model)
        if not placed and self.accelerator.device.type != "cpu":
            model.to(self.accelerator.device)
        return model.eval()

    def run(self, wrapped: nn.Module, function: Callable[..., Result], *args: Any) -> Result:
        """`function(*args)`, in place of the model's forward, so that the wrapper's hooks fire around it."""
        inner = model = self._unwrap(wrapped)
        if not isinstance(wrapped, FSDPModule) and isinstance(without_peft_wrapper(model), FSDPModule):
            wrapped = inner = without_peft_wrapper(model)  # native FSDP2's root lies inside the adapter's wrapper
        elif isinstance(wrapped, nn.parallel.DistributedDataParallel) and not torch.is_grad_enabled():
            wrapped = inner  # DDP would wait for the other ranks, which may have nothing to score
        own_forward = inner.forward

        def forward(_: None) -> Result:
            inner.forward = own_forward  # `function` may call it
            return function(*args)

        inner.forward = forward
        with self.autocast(model):
            return wrapped(None)

    @torch.no_grad()
    def score(
        self, wrapped: nn.Module | None, sequences: Sequences, score: Callable[[Batch], Tensor], limit: int | None
    ) -> Tensor:
        """Apply a per-token function to all rows, a batch at a time: (B, T, ...)."""
        scores: Any = None
        # Rows of like lengths need little padding.
        for rows in sequences.lengths.argsort(descending=True, stable=True).split(self.batch_size):
            batch = sequences.batch(rows, self.args.pad_to_multiple_of, limit)
            values = score(batch) if wrapped is None else self.run(wrapped, score, batch)
            if scores is None:
                scores = values.new_zeros(*sequences.mask.shape, *values.shape[1:])
            row, place = sequences.mask[rows].nonzero(as_tuple=True)
            scores[rows[row], place] = values
        return scores

    @torch.no_grad()
    def run_decoder(self, wrapped: Sequence[nn.Module], decode: Callable[[Callable], Result]) -> Result:
        """`decode(on_all_ranks)` in evaluation mode, with whole weights or else in step with other ranks."""
        wrapped = list(dict.fromkeys(wrapped))  # a teacher may be the student without its adapter
        models = list(map(self._unwrap, wrapped))
        with evaluating(models[0]), ExitStack() as stack:
            if self.zero3 and self.args.ds3_gather_for_generation:
                options = {"gradient_checkpointing_kwargs": self.args.gradient_checkpointing_kwargs}
                for model in wrapped:
                    # A weight that was prefetched for a pass which never came would not be gathered.
                    if any("INFLIGHT" in str(getattr(weight, "ds_status", "")) for weight in model.parameters()):
                        model.empty_partition_cache()  # type: ignore[operator]
                    stack.enter_context(unwrap_model_for_generation(model, self.accelerator, **options))
            elif any(map(is_sharded, models)):
                results: list[Result] = []  # the wrappers expect tensors from a forward, so they get nothing
                call = lambda: results.append(decode(self.on_all_ranks))  # noqa: E731
                for model in reversed(wrapped):
                    call = partial(self.run, model, call)
                call()
                return results[0]
            # Autocast casts a frozen weight anew at every token. A GPU may lack the memory to keep the casts.
            for weight in (weight for model in models for weight in model.parameters()):
                if weight.is_cpu and weight.dtype == torch.float32 and not weight.requires_grad:
                    stack.callback(weight.requires_grad_(True).requires_grad_, False)
            with self.autocast(*models):
                return decode(bool)

    def sum_over_ranks(self, values: Tensor) -> Tensor:
        return self.accelerator.reduce(values, reduction="sum")

    def on_all_ranks(self, flag: bool) -> bool:
        return not self.sum_over_ranks(torch.tensor(float(not flag), device=self.accelerator.device))
