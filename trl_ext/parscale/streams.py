"""How the streams meet: attention across them, and their merge. Rows are stream-major: row p·B + b."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import rotate_half


class UnquantizedLinear(nn.Linear):
    """A linear layer that stays trainable under QLoRA: bitsandbytes replaces only the exact type `nn.Linear`."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True, starts_at_zero: bool = False):
        super().__init__(in_features, out_features, bias=bias)
        self.starts_at_zero = starts_at_zero

    def forward(self, states: Tensor) -> Tensor:
        # Under QLoRA, TRL and PEFT give trained and frozen weights different dtypes.
        return super().forward(states.to(self.weight.dtype)).to(states.dtype)


class DampedSiLU(nn.Module):
    """SiLU, scaled so that the sizes of a token's H features add up to at most 1.

    Adam moves every weight by about the learning rate, however small its gradient, so one step moves a score by that
    rate times this sum. Undamped, the sum grows with H and as the layer before learns. The softmax then saturates
    within a few steps, and no gradient brings it back.
    """

    def forward(self, states: Tensor) -> Tensor:
        size = states.shape[-1]
        return (F.rms_norm(F.silu(states.float()), (size,), eps=1e-6) / size).to(states.dtype)


def merge_streams(streams: Tensor, score: nn.Module, num_streams: int, smoothing: float) -> Tensor:
    """Σ_p ((1 − ε) w_p + ε/P) h_p with w = softmax(score(z)), from (P·B, S, H) to (B, S, H).

    In z the stream index varies fastest, z[j·P + p] = h_p[j], as the published weights expect.
    """
    states = streams.unflatten(0, (num_streams, -1))
    weights = score(states.permute(1, 2, 3, 0).flatten(2)).float().softmax(-1)
    weights = (1 - smoothing) * weights + smoothing / num_streams
    return (states * weights.permute(2, 0, 1)[..., None]).sum(0).to(streams.dtype)


def replica_rope(states: Tensor, interleaved_angles: bool) -> Tensor:
    """RoPE with the stream index as the position, on states of shape (P, ..., d).

    With `interleaved_angles`, the two members of a pair get different angles. That is not a rotation, but it is what
    parscale-xattn computes, so its checkpoints need it.
    """
    num_streams, size = states.shape[0], states.shape[-1]
    frequencies = 10000.0 ** -(torch.arange(0, size, 2, device=states.device) / size)
    frequencies = frequencies.repeat_interleave(2) if interleaved_angles else frequencies.repeat(2)
    angles = torch.arange(num_streams, device=states.device).view(-1, *[1] * (states.ndim - 1)) * frequencies
    return states * angles.cos().to(states.dtype) + rotate_half(states) * angles.sin().to(states.dtype)


class CrossReplicaAttention(nn.Module):
    """At each position, the P streams attend to each other. No position sees another, so it needs no mask or cache."""

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.num_streams = config.parscale_n
        self.num_key_value_heads = config.num_key_value_heads
        self.head_dim = config.hidden_size // config.num_attention_heads
        self.dropout = config.attention_dropout
        self.use_rope = config.enable_replica_rope
        self.interleaved_angles = config.interleaved_replica_angles
        query_size, key_size = config.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        self.q_proj = UnquantizedLinear(config.hidden_size, query_size)
        self.k_proj = UnquantizedLinear(config.hidden_size, key_size)
        self.v_proj = UnquantizedLinear(config.hidden_size, key_size)
        self.o_proj = UnquantizedLinear(query_size, config.hidden_size, bias=False, starts_at_zero=True)

    def forward(self, streams: Tensor) -> Tensor:
        # Axes: streams p and q, token t, key/value head h, query head within its group g, feature d.
        heads = (self.num_streams, streams.shape[:2].numel() // self.num_streams, self.num_key_value_heads)
        query = self.q_proj(streams).view(*heads, -1, self.head_dim)
        key, value = self.k_proj(streams).view(*heads, -1), self.v_proj(streams).view(*heads, -1)
        if self.use_rope:
            query, key = replica_rope(query, self.interleaved_angles), replica_rope(key, self.interleaved_angles)
        # Written out because fused attention kernels would pad each P × P problem to a whole tile.
        scores = torch.einsum("pthgd,qthd->thpgq", query, key) * self.head_dim**-0.5
        weights = F.dropout(scores.float().softmax(-1).to(value.dtype), self.dropout, self.training)
        return self.o_proj(torch.einsum("thpgq,qthd->pthgd", weights, value).reshape(*streams.shape[:2], -1))
