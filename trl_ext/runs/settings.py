"""Inherited config fields that a trainer does not read: refused, or accepted with a warning.

Call both before the parent's `__post_init__`, which fills in fields that the user left alone.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, fields
from typing import Any


def refuse_changed(config: Any, names_by_reason: Mapping[str, str]) -> None:
    """Raise a `ValueError` for a field that is not at its default. The names of one reason are separated by spaces."""
    for setting, reason in _changed(config, names_by_reason):
        raise ValueError(f"`{setting}` cannot be honoured: {reason}.")


def warn_unused(config: Any, names_by_reason: Mapping[str, str]) -> None:
    """As `refuse_changed`, with a `UserWarning`: for fields that programs in use may already set."""
    for setting, reason in _changed(config, names_by_reason):
        warnings.warn(f"`{setting}` has no effect: {reason}.", stacklevel=2)


def _changed(config: Any, names_by_reason: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    reasons = {name: reason for reason, names in names_by_reason.items() for name in names.split()}
    for field in fields(config):
        if field.name in reasons:
            value = getattr(config, field.name)
            if value != (field.default if field.default_factory is MISSING else field.default_factory()):
                yield f"{field.name}={value!r}", reasons[field.name]
