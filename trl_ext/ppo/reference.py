"""The model that the KL penalty keeps the policy near."""

import torch
from accelerate.utils import is_peft_model
from torch import nn

from trl_ext.models.arguments import ModelOrName
from trl_ext.models.loading import load_model
from trl_ext.ppo.config import PPOConfig
from trl_ext.rollout.frozen import copy_of, frozen_model
from trl_ext.rollout.models import CheckedModel
from trl_ext.shards import is_sharded

ROLE = "reference model"


def load_reference(
    given: ModelOrName | None, source: ModelOrName, policy: CheckedModel, args: PPOConfig
) -> CheckedModel | None:
    """The given model, or else the policy as it starts, which came from `source`. None if nothing needs one."""
    trained = policy.runner.policy
    options = {"role": ROLE, "dtype": trained.dtype, "trust_remote_code": args.trust_remote_code}
    if given is not None:
        reference = load_model(given, **options)
    elif is_peft_model(trained):
        reference = policy.model
    elif args.kl_coef == 0:
        return None
    elif not is_sharded(trained):
        reference = copy_of(trained)
    elif isinstance(source, nn.Module):
        raise ValueError("A sharded policy cannot be copied. Give `model` by name, or pass `ref_model`.")
    else:
        reference = load_model(source, **(options | (args.model_init_kwargs or {})))
    if args.deepspeed_plugin is not None and (args.bf16 or args.fp16) and reference is not policy.model:
        _cast_weights(reference, torch.bfloat16 if args.bf16 else torch.float16)
    return frozen_model(reference, ROLE, policy)


def _cast_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """As DeepSpeed will cast the policy's. Otherwise rounding alone would give a KL at the start."""
    if not (is_sharded(model) or getattr(model, "is_quantized", False)):
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
