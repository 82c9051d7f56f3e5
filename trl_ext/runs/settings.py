"""Checks on a config: numbers that must lie in a range, and inherited fields that a trainer cannot honour."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from numbers import Real
from typing import Any


def check_range(
    config: object,
    *names: str,
    above: float | None = None,
    at_least: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    optional: bool = False,
) -> None:
    """Raise a `ValueError` unless each named attribute is a number within the bounds, or `None` if it is `optional`.

    NaN never passes, and infinity only with `at_most=math.inf`.
    """
    bounds = {"above": above, "at least": at_least, "below": below, "at most": at_most}
    wanted = " and ".join(f"{words} {bound}" for words, bound in bounds.items() if bound not in (None, math.inf))
    for name in names:
        value = getattr(config, name)
        if value is None and optional:
            continue
        if not isinstance(value, Real) or not (math.isfinite(value) or value == at_most):
            raise ValueError(f"`{name}` must be a finite number {wanted}".rstrip() + f", got {value!r}.")
        number = float(value)
        too_low = (above is not None and number <= above) or (at_least is not None and number < at_least)
        too_high = (below is not None and number >= below) or (at_most is not None and number > at_most)
        if too_low or too_high:
            raise ValueError(f"`{name}` must be {wanted}, got {value}.")


def refuse_changed(config: Any, names_by_reason: Mapping[str, Sequence[str]]) -> None:
    """Raise a `ValueError` for a listed field that is not at its default.

    Call it before the parent's `__post_init__`, which fills in fields that the user left alone.
    """
    for setting, reason in _changed(config, names_by_reason):
        raise ValueError(f"`{setting}` cannot be honoured: {reason}.")


def warn_unused(config: Any, names_by_reason: Mapping[str, Sequence[str]]) -> None:
    """As `refuse_changed`, with a `UserWarning`: for fields that programs in use may already set."""
    for setting, reason in _changed(config, names_by_reason):
        warnings.warn(f"`{setting}` has no effect: {reason}.", stacklevel=2)


def _changed(config: Any, names_by_reason: Mapping[str, Sequence[str]]) -> Iterator[tuple[str, str]]:
    lists = {reason: names.split() if isinstance(names, str) else names for reason, names in names_by_reason.items()}
    reasons = {name: reason for reason, names in lists.items() for name in names}
    for field in fields(config):
        if field.name in reasons:
            value = getattr(config, field.name)
            if value != (field.default if field.default_factory is MISSING else field.default_factory()):
                yield f"{field.name}={value!r}", reasons[field.name]
