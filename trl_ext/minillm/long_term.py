"""The two long-term terms, by `long_term`. Each gives every token of a buffer an advantage, (B, T)."""

from collections.abc import Callable

import torch
from torch import Tensor

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.minillm.loss import centre_by_position, later_savings, returns, token_rewards
from trl_ext.minillm.teachers.base import TokenCosts
from trl_ext.rollout.returns import OwnTokens, whiten

SumOverRanks = Callable[[Tensor], Tensor]


def advantages(costs: TokenCosts, mask: Tensor, args: MiniLLMConfig, sum_over_ranks: SumOverRanks) -> Tensor:
    own = OwnTokens(mask)
    term = _exact if args.long_term == "exact" else _sampled
    return own.scatter(term(TokenCosts(*map(own.gather, costs)), own.mask, args, sum_over_ranks))


def _exact(tokens: TokenCosts, mask: Tensor, args: MiniLLMConfig, sum_over_ranks: SumOverRanks) -> Tensor:
    total, count = sum_over_ranks(torch.stack([tokens.costs.where(mask, 0.0).sum(), mask.sum()]))
    savings = later_savings(tokens.costs, mask, args.gamma, total / count.clamp(min=1)) - tokens.own_costs
    return centre_by_position(savings, mask, sum_over_ranks)


def _sampled(tokens: TokenCosts, mask: Tensor, args: MiniLLMConfig, sum_over_ranks: SumOverRanks) -> Tensor:
    rewards = token_rewards(tokens.log_ratios, args.reward_scale, args.reward_clip)
    gains = returns(rewards, mask, args.gamma, args.length_normalization)
    return whiten(gains, mask, sum_over_ranks) if args.whiten_advantages else gains
