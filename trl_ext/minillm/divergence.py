"""The full-vocabulary KLs between a student q and a teacher p, without keeping either one's logits.

All stop tokens count as one action, STOP. Otherwise a student would be punished for ending on its own token where the
teacher ends on another, and would never learn to stop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.models.heads import Head, log_softmax

NEVER = -1e9  # a logit of no probability, that can still be multiplied by 0


@dataclass(frozen=True)
class KLSettings:
    """How to compare the two models.

    Attributes:
        stop_ids: The ids that are pooled.
        temperature: Of the targets' log-probabilities.
        kl_temperature: Of the KLs and the entropies.
        on_corpus: The targets are a corpus, and are scored as they are written, with no pooling.
    """

    stop_ids: Sequence[int] = ()
    temperature: float = 1.0
    kl_temperature: float = 1.0
    on_corpus: bool = False


class Comparison(NamedTuple):
    """For each token. The student's figures and the KLs carry gradients."""

    student_logps: Tensor
    teacher_logps: Tensor
    reverse_kl: Tensor  # KL(q‖p)
    forward_kl: Tensor  # KL(p‖q)
    entropy: Tensor
    teacher_entropy: Tensor


def compare_logits(
    student: Head, states: Tensor, teacher_logits: Callable[[slice], Tensor], targets: Tensor, settings: KLSettings
) -> Comparison:
    """Dense logits, one chunk of tokens at a time. `teacher_logits(rows)` gives a chunk's, (n, V), afresh."""
    stops = targets.new_tensor(settings.stop_ids)

    def compare(logits: Tensor, rows: slice) -> Comparison:
        with torch.no_grad():
            teacher_logps, log_p = distribution(teacher_logits(rows).float(), targets[rows], stops, settings)
        student_logps, log_q = distribution(logits, targets[rows], stops, settings)
        return Comparison(student_logps, teacher_logps, *divergences(log_q, log_p))

    return Comparison(*student.reduce(states, compare))


def divergences(log_q: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """KL(q‖p), KL(p‖q), and the entropies of q and p, (n,), from log-probabilities, (n, V)."""
    q, p, gap = log_q.exp(), log_p.exp(), log_q - log_p
    return (q * gap).sum(1), -(p * gap).sum(1), -(q * log_q).sum(1), -(p * log_p).sum(1)


def distribution(logits: Tensor, targets: Tensor, stops: Tensor, settings: KLSettings) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, (n,), and the pooled ones of the KL, (n, V)."""
    logps = log_softmax(logits, settings.kl_temperature)
    sampled = logps if settings.temperature == settings.kl_temperature else log_softmax(logits, settings.temperature)
    if len(stops) < 2:
        return sampled.gather(1, targets[:, None])[:, 0], logps
    picked = sampled.gather(1, torch.cat([targets[:, None], stops.expand(len(targets), -1)], 1))
    target_logps, at_stops = picked[:, 0], picked[:, 1:]
    if not settings.on_corpus:
        target_logps = at_stops.logsumexp(1).where((targets[:, None] == stops).any(1), target_logps)
    if sampled is not logps:
        at_stops = logps[:, stops]
    pooled = torch.nn.functional.pad(at_stops.logsumexp(1, keepdim=True), (0, len(stops) - 1), value=NEVER)
    return target_logps, logps.index_copy(1, stops, pooled)
