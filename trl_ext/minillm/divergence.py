"""The full-vocabulary KL between a student q and a teacher p, without keeping either one's logits.

All stop tokens count as one action, STOP. Otherwise a student would be punished for ending on its own token where the
teacher ends on another, and would never learn to stop.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

from trl_ext.models.heads import LOGITS_PER_CHUNK, Head, in_float32

KERNEL_DEVICES = ("cuda",)
NEVER = -1e9  # a logit of no probability, that can still be multiplied by 0


@dataclass(frozen=True)
class Question:
    """What to compare.

    Attributes:
        stop_ids: The ids that are pooled.
        temperature: Of the targets' log-probabilities.
        kl_temperature: Of the KL and the entropy.
        reverse: KL(q‖p) on rollouts. Otherwise KL(p‖q) on a corpus, whose targets are scored as they are written.
    """

    stop_ids: Sequence[int] = ()
    temperature: float = 1.0
    kl_temperature: float = 1.0
    reverse: bool = True


class Comparison(NamedTuple):
    """For each token. The student's log-probability and the KL carry gradients."""

    student_logps: Tensor
    teacher_logps: Tensor
    kl: Tensor
    entropy: Tensor  # of q


def in_chunks(compare: Callable[[Tensor, slice], tuple[Tensor, ...]], states: Tensor, vocab_size: int) -> Comparison:
    """Join `compare(states[rows], rows)` over chunks of tokens, so that only one chunk's logits exist at a time."""
    size = max(LOGITS_PER_CHUNK // vocab_size, 1)
    parts = [(part, slice(size * index, size * (index + 1))) for index, part in enumerate(states.split(size))]
    results = [checkpoint(compare, *part, use_reentrant=False, preserve_rng_state=False) for part in parts[:-1]]
    results.append(compare(*parts[-1]))  # the backward pass starts here, so there is nothing to gain by forgetting it
    return Comparison(*map(torch.cat, zip(*results, strict=True)))


def compare_logits(
    student: Head, states: Tensor, teacher_logits: Callable[[slice], Tensor], targets: Tensor, question: Question
) -> Comparison:
    """Dense logits, one chunk of tokens at a time. `teacher_logits(rows)` gives a chunk's, (n, V), afresh."""
    stops = targets.new_tensor(question.stop_ids)

    def chunk(states: Tensor, rows: slice) -> tuple[Tensor, ...]:
        with torch.no_grad():
            teacher_logps, log_p = distribution(teacher_logits(rows).float(), targets[rows], stops, question)
        student_logps, log_q = distribution(student.logits(states), targets[rows], stops, question)
        q = log_q.exp()
        kl = (q * (log_q - log_p) if question.reverse else log_p.exp() * (log_p - log_q)).sum(-1)
        return student_logps, teacher_logps, kl, -(q.detach() * log_q.detach()).sum(-1)

    return in_chunks(chunk, states, len(student.weight))


def distribution(logits: Tensor, targets: Tensor, stops: Tensor, question: Question) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, (n,), and the pooled ones of the KL, (n, V)."""
    logps = _log_softmax(logits, question.kl_temperature)
    sampled = logps if question.temperature == question.kl_temperature else _log_softmax(logits, question.temperature)
    picked = sampled.gather(1, torch.cat([targets[:, None], stops.expand(len(targets), -1)], 1))
    target_logps = _pool_targets(picked[:, 0], picked[:, 1:], targets, stops) if question.reverse else picked[:, 0]
    if len(stops) > 1:
        at_stops = picked[:, 1:] if sampled is logps else logps[:, stops]
        pooled = torch.nn.functional.pad(at_stops.logsumexp(1, keepdim=True), (0, len(stops) - 1), value=NEVER)
        logps = logps.index_copy(1, stops, pooled)
    return target_logps, logps


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def _pool_targets(logps: Tensor, at_stops: Tensor, targets: Tensor, stops: Tensor) -> Tensor:
    return logps if len(stops) < 2 else at_stops.logsumexp(1).where((targets[:, None] == stops).any(1), logps)


def pooled_logps(
    head: Head, states: Tensor, targets: Tensor, stop_ids: Sequence[int], temperature: float, pool: bool = True
) -> tuple[Tensor, Tensor]:
    """The targets' log-probabilities, (N,), and those of the stop ids if there are several, (N, K)."""
    stops = targets.new_tensor(stop_ids)
    logps, at_stops = head.logps_with(states, targets, stops if len(stops) > 1 else None, temperature)
    return _pool_targets(logps, at_stops, targets, stops) if pool else logps, at_stops


def compare_heads(
    student: Head, states: Tensor, teacher: Head, teacher_states: Tensor, targets: Tensor, question: Question
) -> Comparison:
    """Two heads on one device. Without Triton, TRL's kernel makes dozens of passes over each tile, so it is CUDA's."""
    if states.device.type not in KERNEL_DEVICES:
        return compare_logits(student, states, lambda rows: teacher.logits(teacher_states[rows]), targets, question)
    with in_float32(student.weight.device):
        kl, entropy = ChunkedDivergenceFunction.apply(
            *(states.to(student.weight), student.weight, student.bias),
            *(teacher_states.to(teacher.weight), teacher.weight, teacher.bias),
            *(float(question.reverse), question.kl_temperature),
            *(student.scale, student.softcap, teacher.scale, teacher.softcap),
        )
    kl, entropy = kl.to(states.device), entropy.to(states.device)

    def both(temperature: float) -> tuple[Tensor, ...]:
        options = targets, question.stop_ids, temperature, question.reverse
        with torch.no_grad():
            of_teacher = pooled_logps(teacher, teacher_states, *options)
        return *pooled_logps(student, states, *options), *of_teacher

    student_logps, q_stops, teacher_logps, p_stops = both(question.temperature)
    if len(question.stop_ids) > 1:  # the kernel knows nothing of STOP: swap the stop ids' terms for the pooled one
        if question.kl_temperature != question.temperature:
            _, q_stops, _, p_stops = both(question.kl_temperature)
        first, second = (q_stops, p_stops) if question.reverse else (p_stops, q_stops)
        kl = kl + _pooling_gain(first, first) - _pooling_gain(first, second)
        entropy = entropy - _pooling_gain(q_stops, q_stops).detach()
    return Comparison(student_logps, teacher_logps, kl, entropy)


def _pooling_gain(weights: Tensor, values: Tensor) -> Tensor:
    """How much Σ w·log v rises when the K columns of these log-probabilities, (N, K), become one."""
    return (weights.exp() * (values.logsumexp(1, keepdim=True) - values)).sum(1)
