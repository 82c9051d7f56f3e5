"""Time grids: where a sampler's step ends. Times are float64, one for each row."""

from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.editflow.paths import Path

GROWING_SHARE = 0.5  # of the steps left, those in which the text should reach its length
LEAST_GROWTH = 0.25  # slower growth is hardly more exact, and takes steps from the end
EASING = 2.0  # 1 - κ falls as this power of the steps left


class Step(NamedTuple):
    end: Tensor
    furthest: Tensor  # a forward move beyond this would lose insertions


def uniform(path: Path, time: Tensor, steps_left: int, fullest_gap: Tensor) -> Step:
    """Equal steps of t."""
    return Step(time + (1 - time) / steps_left, torch.ones_like(time))


def adaptive(path: Path, time: Tensor, steps_left: int, fullest_gap: Tensor) -> Step:
    """Steps of κ that shrink towards the end, where no later step can mend a clash between simultaneous edits.

    A step makes at most one insertion in each gap, so it is also cut short while the row's `fullest_gap`, its largest
    insertion rate, holds many tokens. That gap's chance of an insertion is the text's `growth`.
    """
    if steps_left == 1:
        return uniform(path, time, steps_left, fullest_gap)
    needed = (1 + fullest_gap) ** (1 / steps_left) - 1
    growth = ((1 + needed) ** (1 / GROWING_SHARE) - 1).clamp(LEAST_GROWTH, 1).maximum(needed)
    furthest = path.advance(time, growth / fullest_gap.clamp(min=1e-6))
    return Step(torch.minimum(path.advance(time, 1 - (1 - 1 / steps_left) ** EASING), furthest), furthest)


TIME_GRIDS = {"adaptive": adaptive, "uniform": uniform}
