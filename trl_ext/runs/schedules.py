"""A resumed run follows the rates that it is given, where transformers would take the checkpoint's."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim.lr_scheduler import LambdaLR

_SETTINGS = ("initial_lr", "weight_decay", "betas", "eps")  # some optimisers keep state under the other keys


@contextmanager
def keeping_given_rates(schedule: object, step: int) -> Iterator[None]:
    """Wrap the loading of an optimiser and its schedule. The schedule goes on from `step`, in its new shape."""
    if not isinstance(schedule, LambdaLR) or not step:
        yield
        return
    peaks = list(schedule.base_lrs)
    given = [{key: group[key] for key in _SETTINGS if key in group} for group in schedule.optimizer.param_groups]
    yield
    schedule.base_lrs = peaks
    for group, settings in zip(schedule.optimizer.param_groups, given, strict=True):
        group.update(settings)
    schedule.last_epoch = (schedule.last_epoch or step) - 1  # a finished folder holds no schedule
    with warnings.catch_warnings(action="ignore"):  # torch expects the optimiser to step first
        schedule.step()
