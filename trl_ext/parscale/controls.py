"""Controls for experiments: each keeps a ParScale model's cost, and takes away one thing that it might gain from."""

import torch
from torch import nn

from trl_ext.parscale.attention import Prefix
from trl_ext.parscale.streams import CrossReplicaAttention


@torch.no_grad()
def tie_streams(model: nn.Module) -> None:
    """Give every stream the first one's prefixes, and from then on the same gradient. This is plain prefix tuning."""
    for module in model.modules():
        if isinstance(module, Prefix):
            for weight in module.parameters():
                weight[1:] = weight[0]
                weight.register_hook(lambda gradient: gradient.mean(0).expand_as(gradient))


def isolate_streams(model: nn.Module) -> None:
    """Let each stream attend only to itself, which leaves the linear adapter O(V(x)). A save does not record this."""
    for module in model.modules():
        if isinstance(module, CrossReplicaAttention):
            module.num_streams = 1
