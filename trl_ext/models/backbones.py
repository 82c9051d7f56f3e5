"""Two ways to run a causal LM up to its head. Both give the states, (B, S, H), from which the head predicts."""

from collections.abc import Callable
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from trl_ext.shards import is_sharded

Backbone = Callable[..., Tensor]


def without_peft_wrapper(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model. Its LoRA layers stay in place."""
    return model.get_base_model() if isinstance(model, PeftModel) else model


def base_model_states(model: PreTrainedModel, **inputs: Any) -> Tensor:
    """For the usual model, whose head reads what its `base_model` returns."""
    output = model.base_model(**on_device_of(model, inputs))
    return output.last_hidden_state.to(inputs["input_ids"].device)


def head_inputs(model: PreTrainedModel, **inputs: Any) -> Tensor:
    """For a model with more layers before its head, such as RoBERTa."""
    return own_forward(model, **inputs)[0]


def own_forward(model: PreTrainedModel, **inputs: Any) -> tuple[Tensor, ModelOutput]:
    """The states that the head is given, and the model's output with logits for one position only."""
    seen = []

    def intercept(head: nn.Module, arguments: tuple[Tensor, ...]) -> Tensor:
        seen.append(arguments[0])
        return arguments[0][:, :1]

    with model.get_output_embeddings().register_forward_pre_hook(intercept):
        forward = model.forward if is_sharded(model) else model  # its wrapper is already running
        output = forward(**on_device_of(model, inputs))
    return seen[0].to(inputs["input_ids"].device), output


def on_device_of(model: PreTrainedModel, inputs: dict[str, Any]) -> dict[str, Any]:
    """A teacher may sit on another GPU. A model with offloaded weights fetches its inputs by itself."""
    device = model.device
    if device.type == "meta":
        return inputs
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}


def all_states(
    model: PreTrainedModel, input_ids: Tensor, backbone: Backbone = base_model_states, **vision: Tensor
) -> Tensor:
    """One pass over rows that are padded on the right, where no real token can see the padding."""
    inputs = {"input_ids": input_ids, "attention_mask": torch.ones_like(input_ids), "use_cache": False}
    return backbone(without_peft_wrapper(model), **inputs, **vision)
