"""PPO's rewards, advantages and value loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from trl_ext.models.heads import log_softmax
from trl_ext.rollout.returns import discounted_sums


def logps_and_entropies(logits: Tensor, targets: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """From (n, V) and (n,), both (n,)."""
    logps = log_softmax(logits, temperature)
    return logps.gather(1, targets[:, None])[:, 0], -(logps.exp() * logps).sum(1)


def kl_estimate(logps: Tensor, reference_logps: Tensor, estimator: str) -> Tensor:
    """With d = log π(y) − log π_ref(y): d for "k1", and exp(−d) − 1 + d for "k3"."""
    difference = logps - reference_logps
    return difference if estimator == "k1" else torch.expm1(-difference) + difference


def final_scores(scores: Tensor, stopped: Tensor, clip: float | None, missing_eos_penalty: float | None) -> Tensor:
    """clip(score, ±clip), less the penalty where the completion did not stop. Shapes (B,)."""
    clipped = scores if clip is None else scores.clamp(-clip, clip)
    return clipped - (missing_eos_penalty or 0.0) * ~stopped


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """r_t = −kl_coef · kl_t, plus the score on the last real token. `scores` is (B,), the others (B, T)."""
    is_last = mask.cumsum(1) == mask.sum(1, keepdim=True)
    return (scores[:, None] * is_last - kl_coef * kl).where(mask, 0.0)


def generalized_advantages(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = δ_t + γλ·A_{t+1}, with δ_t = r_t + γ·V_{t+1} − V_t and V = 0 after the end. Shapes (B, T)."""
    values = values.where(mask, 0.0)
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    return discounted_sums(rewards + gamma * next_values - values, mask, gamma * lam)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """½·max((V − R)², (V_clip − R)²) per token, where V_clip stays within `cliprange` of the old value."""
    clipped = values.clamp(old_values - cliprange, old_values + cliprange)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def value_clipped(values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float) -> Tensor:
    """Where the clipped branch of `value_loss` is the larger, so that the value gets no gradient."""
    return value_loss(values, old_values, returns, cliprange) > 0.5 * (values - returns).square()


def explained_variance(values: Tensor, returns: Tensor, sum_over_ranks: Callable[[Tensor], Tensor]) -> float | None:
    """1 − Var(R − V) / Var(R) over all ranks' tokens, (N,). None where the returns do not vary."""
    both = torch.stack([returns - values, returns])
    count = sum_over_ranks(both.new_tensor(len(values)))
    centred = both - sum_over_ranks(both.sum(1, keepdim=True)) / count
    missed, total = sum_over_ranks(centred.square().sum(1)).tolist()
    return 1 - missed / total if total > 1e-12 * count else None
