"""Weights that ZeRO-3 or FSDP has split among the ranks."""

import os
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel, TrainingArguments
from transformers.integrations import is_fsdp_enabled


def awaits_weights() -> bool:
    """With `fsdp_cpu_ram_efficient_loading`, a node's later processes get their weights only as training starts."""
    return is_fsdp_enabled() and os.environ.get("LOCAL_RANK") != "0"


def load_placeholders(auto_class: Any, name: str, kwargs: dict[str, Any]) -> Any:
    """A model whose weights have memory, as TRL and PEFT expect, which is never written and so costs nothing."""
    model = auto_class.from_pretrained(name, **kwargs | {"device_map": "meta", "use_kernels": False})
    for weight in model.parameters():
        torch.utils.swap_tensors(weight, nn.Parameter(torch.empty_like(weight, device="cpu"), weight.requires_grad))
    with suppress(ValueError):  # as in the first process, unless the Hub's kernels are absent or off
        model.set_use_kernels(kwargs.get("use_kernels") is not False)
    return model


def is_sharded(model: nn.Module) -> bool:
    """Whether this process lacks some of the weights, and so cannot run the model alone."""
    return awaits_weights() or any(hasattr(each, "ds_id") or isinstance(each, DTensor) for each in model.parameters())


def gathered(weights: Iterable[Tensor | None], *, write: bool = False) -> AbstractContextManager:
    """A context in which weights that ZeRO-3 has sharded are whole. With `write`, it keeps the first rank's edits."""
    sharded = [weight for weight in weights if hasattr(weight, "ds_id")]
    if not sharded:
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(sharded, modifier_rank=0 if write else None)


def uses_zero3(args: TrainingArguments) -> bool:
    return args.deepspeed_plugin is not None and args.deepspeed_plugin.zero_stage == 3


def gather_head_with(model: PreTrainedModel, args: TrainingArguments) -> None:
    """Tell ZeRO-3 that the model's forward reads the LM head's weights. Finding out later breaks its prefetching."""
    if uses_zero3(args):
        import deepspeed

        for weight in model.get_output_embeddings().parameters():
            deepspeed.zero.register_external_parameter(model, weight)
