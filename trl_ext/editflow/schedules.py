"""Schedules κ(t): the share of edits that are done at time t, rising from κ(0) = 0 to κ(1) = 1."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

MAX_TIME = 0.999


class Schedule(NamedTuple):
    kappa: Callable[[Tensor], Tensor]
    derivative: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], Tensor]

    def hazard(self, time: Tensor) -> Tensor:
        """w(t) = κ'(t) / (1 - κ(t)): the rate at which each pending edit happens."""
        return self.derivative(time) / (1 - self.kappa(time) + 1e-6)


SCHEDULES = {
    "linear": Schedule(lambda t: t, torch.ones_like, lambda kappa: kappa),
    "cosine": Schedule(
        lambda t: 1 - torch.cos(math.pi / 2 * t),
        lambda t: math.pi / 2 * torch.sin(math.pi / 2 * t),
        lambda kappa: 2 / math.pi * torch.acos(1 - kappa),
    ),
    "cubic": Schedule(lambda t: t**3, lambda t: 3 * t**2, lambda kappa: kappa ** (1 / 3)),
}
