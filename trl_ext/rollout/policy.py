"""Loads the model to be trained, and undoes what GRPO would do to it wrongly."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, set_seed
from trl import GRPOConfig
from trl.trainer.utils import create_model_from_path, disable_dropout_in_model

from trl_ext.models.arguments import ModelOrName
from trl_ext.models.loading import is_adapter, load_model, require_whole


def load_policy(model: ModelOrName, role: str, args: GRPOConfig, quantization_config: Any) -> PreTrainedModel:
    """With TRL's defaults for a model given by name, and refusing a checkpoint that lacks tensors."""
    if isinstance(model, nn.Module):
        if quantization_config is not None or args.model_init_kwargs:
            raise ValueError("`quantization_config` and `model_init_kwargs` apply only to a model given by name.")
        return model
    kwargs = {"dtype": torch.float32, "trust_remote_code": args.trust_remote_code} | (args.model_init_kwargs or {})
    if quantization_config is not None:
        if "quantization_config" in kwargs:
            raise ValueError("Pass `quantization_config` to the trainer or in `model_init_kwargs`, not both.")
        kwargs["quantization_config"] = quantization_config
    if args.distributed_state.distributed_type in ("MULTI_GPU", "DEEPSPEED"):
        kwargs["device_map"] = None  # "auto" would spread each process over every GPU
    set_seed(args.seed)
    if is_adapter(model, **kwargs):
        return load_model(model, role=role, trainable=True, **kwargs)
    loaded, report = create_model_from_path(os.fspath(model), output_loading_info=True, **kwargs)
    require_whole(report["missing_keys"], os.fspath(model), role)
    return loaded


def refuse_outer_adapters(configs: list[Any]) -> None:
    for adapter in configs:
        if getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None):
            raise ValueError("Prompt-learning and activated adapters act outside the backbone. Use plain LoRA.")


def turn_dropout_off(model: nn.Module) -> None:
    """TRL finds only `nn.Dropout` modules. OPT, attention kernels and routers keep their rates as plain numbers."""
    disable_dropout_in_model(model)
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, float) and any(word in name for word in ("drop", "jitter")):
                setattr(module, name, 0.0)


@contextmanager
def keeping_adapter_precision(model: PreTrainedModel, args: GRPOConfig) -> Iterator[None]:
    """Under `bf16`, GRPO casts the adapter of a quantised model to bfloat16, where small updates round away."""
    applies = getattr(model, "is_quantized", False) and args.bf16 and args.deepspeed_plugin is None
    before = {weight: weight.data for weight in model.parameters() if applies and weight.requires_grad}
    yield
    for weight in model.parameters() if applies else ():
        if weight.requires_grad:
            weight.data = before.get(weight, weight.data).float()
