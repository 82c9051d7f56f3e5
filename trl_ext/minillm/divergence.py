"""The full-vocabulary KL between two heads, without keeping either one's logits."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from trl_ext.rollout.heads import Head
from trl_ext.rollout.sequences import Batch

LOGITS_PER_CHUNK = 6_500_000
KERNEL_DEVICES = ("cuda",)


def compare(
    student: Head,
    states: Tensor,
    teacher: Head,
    batch: Batch,
    *,
    reverse: bool,
    temperature: float = 1.0,
    kl_temperature: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Per token, each (N,): log q(target) at `temperature`; then, at `kl_temperature`, KL(q‖p) if `reverse` or else
    KL(p‖q), and the entropy of q. The teacher p is read from `batch.per_token["teacher_states"]`.
    """
    teacher_states = batch.per_token["teacher_states"]
    if states.device.type in KERNEL_DEVICES:
        kl, entropy = ChunkedDivergenceFunction.apply(
            *(states, student.weight, student.bias),
            *(teacher_states, teacher.weight, teacher.bias),
            *(float(reverse), kl_temperature, student.scale, student.softcap, teacher.scale, teacher.softcap),
        )
        return student.logps(states, batch.targets, temperature), kl, entropy

    # Without Triton, TRL's kernel makes dozens of passes over each tile. Recomputing a dense chunk is quicker.
    def dense(states: Tensor, teacher_states: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with torch.no_grad():  # the teacher's weights may still ask for gradients
            log_p = _log_softmax(teacher.logits(teacher_states), kl_temperature)
        logits = student.logits(states)
        log_q = _log_softmax(logits, kl_temperature)
        q = log_q.exp()
        kl = (q * (log_q - log_p) if reverse else log_p.exp() * (log_p - log_q)).sum(-1)
        sampled = log_q if temperature == kl_temperature else _log_softmax(logits, temperature)
        return sampled.gather(1, targets[:, None])[:, 0], kl, -(q.detach() * log_q.detach()).sum(-1)

    rows = max(LOGITS_PER_CHUNK // len(student.weight), 1)
    chunks = zip(states.split(rows), teacher_states.split(rows), batch.targets.split(rows), strict=True)
    results = [checkpoint(dense, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    logps, kl, entropy = map(torch.cat, zip(*results, strict=True))
    return logps, kl, entropy


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)
