import math

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from trl_ext.rollout.returns import OwnTokens, discounted_sums, whiten


def test_long_discounted_sums_stay_finite():
    sums = discounted_sums(torch.ones(1, 512), torch.ones(1, 512, dtype=torch.bool), 0.5)
    assert sums[0, -2:].tolist() == [1.5, 1.0]
    assert sums.isfinite().all() and sums[0, 0] == 2


def test_padding_adds_nothing_to_a_sum():
    rewards, mask = torch.tensor([[3.0, 1, 9, torch.nan]]), torch.tensor([[True, True, False, False]])
    assert discounted_sums(rewards, mask, 1.0).tolist() == [[4, 1, 0, 0]]


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=40), st.sampled_from([0.0, 0.3, 0.95, 1.0]))
def test_doubling_equals_the_definition(rewards, discount):
    expected = [sum(discount**k * r for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    given_rewards = torch.tensor([rewards], dtype=torch.float64)
    sums = discounted_sums(given_rewards, torch.ones_like(given_rewards, dtype=torch.bool), discount)
    assert_close(sums[0], torch.tensor(expected, dtype=torch.float64))


def test_whitening_uses_real_tokens_only():
    values, mask = torch.tensor([[1.0, 2, 50], [6, 70, 80]]), torch.tensor([[1, 1, 0], [1, 0, 0]]).bool()
    deviation = math.sqrt((4 + 1 + 9) / 3)  # the mean is 3
    assert_close(whiten(values, mask), torch.tensor([[-2.0, -1, 0], [3, 0, 0]]) / deviation)
    assert_close(whiten(values, mask, centre=False), torch.tensor([[1.0, 2, 0], [6, 0, 0]]) / deviation)


def test_returns_skip_the_tokens_of_a_tool():
    own = OwnTokens(torch.tensor([[True, False, False, True, True], [True, True, False, False, False]]))
    rewards = own.gather(torch.tensor([[1.0, 9, 9, 2, 4], [8, 2, 9, 9, 9]]))
    assert own.scatter(discounted_sums(rewards, own.mask, 0.5)).tolist() == [[3, 0, 0, 4, 4], [9, 2, 0, 0, 0]]
