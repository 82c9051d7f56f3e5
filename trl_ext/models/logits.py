"""Float32 logits from a model's own forward, for callers such as `generate` that cannot use a `Head`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PreTrainedModel


@contextmanager
def float32_logits(model: PreTrainedModel) -> Iterator[None]:
    """Make the model's own forward project in float32. Near −100, where GPT-2's logits lie, bfloat16 steps by 0.5."""

    def project(head: nn.Linear, args: tuple[Tensor], logits: Tensor) -> Tensor:
        if logits.dtype == torch.float32:
            return logits
        with align_module_device(head), torch.autocast(logits.device.type, enabled=False):
            bias = None if head.bias is None else head.bias.float()
            return nn.functional.linear(args[0].to(head.weight.device).float(), head.weight.float(), bias)

    with ExitStack() as hooks:
        for layer in model.get_output_embeddings().modules():  # PEFT may have wrapped it
            if type(layer) is nn.Linear:
                # First, so that ZeRO-3 has not yet released the weight.
                hooks.enter_context(layer.register_forward_hook(project, prepend=True))
        yield
