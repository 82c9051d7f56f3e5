"""A config's fields: which shape training, which must lie in a range, and which a trainer cannot honour."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from numbers import Real
from typing import Any

from trl_ext.runs.secrets import without_secrets

# Settings that say how long, where and how visibly a run trains, and not what it learns.
_FREE_SETTINGS = re.compile(
    r"max_steps|num_train_epochs|output_dir|resume_from_checkpoint|restore_callback_states.*|ignore_data_skip"
    r"|(.*_)?eval(_.*)?|do_.*|save_.*|load_best_model_at_end|metric_for_best_model|greater_is_better|utility_.*"
    r"|log_.*|logging_.*|report_to|run_name|project|trackio_.*|disable_tqdm|debug|skip_memory_metrics|include_.*"
    r"|num_completions_to_print|push_to_hub.*|hub_.*|local_rank|ddp_.*|deepspeed|dataset_num_proc|vllm_server_.*"
    r"|dataloader_(pin_memory|prefetch_factor|persistent_workers)|torch_empty_cache_steps|enable_jit_checkpoint"
    r"|(activation|gradient)_checkpointing.*|vllm_group_port|vllm_gpu_memory_utilization"
)
_FREE_LOADING = ("token", "cache_dir", "local_files_only", "force_download", "device_map", "max_memory", "proxies")


def settings_of(config: Any) -> dict[str, Any]:
    """The fields of a dataclass that decide what a run learns."""
    names = [field.name for field in fields(config) if not _FREE_SETTINGS.fullmatch(field.name)]
    settings = {name: without_secrets(name, getattr(config, name, None)) for name in names}
    for name in names:
        if name.endswith("init_kwargs") and settings[name] is not None:
            settings[name] = {key: value for key, value in settings[name].items() if key not in _FREE_LOADING} or None
    return settings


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
    known = {field.name: field for field in fields(config)}
    for reason, names in names_by_reason.items():
        for field in (known[name] for name in names if name in known):
            value = getattr(config, field.name)
            if value != (field.default if field.default_factory is MISSING else field.default_factory()):
                raise ValueError(f"`{field.name}={value!r}` cannot be honoured: {reason}.")
