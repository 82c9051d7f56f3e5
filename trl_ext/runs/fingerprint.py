"""Digests of a run's model, data and settings. They depend on content, and are equal from one launch to the next."""

import dataclasses
import hashlib
import json
import os
import re
from collections.abc import Mapping
from enum import Enum
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset, IterableDataset
from torch import Tensor, nn

from trl_ext.runs.folders import weight_files

_FILE_PIECES, _PIECE_BYTES = 1024, 4096
_ROW_PIECES, _PIECE_ROWS = 100, 1000
_STREAM_ROWS = 64

# Settings that say how long, where and how visibly a run trains, and not what it learns.
_FREE_SETTINGS = re.compile(
    r"max_steps|num_train_epochs|output_dir|resume_from_checkpoint|restore_callback_states.*|ignore_data_skip"
    r"|(.*_)?eval(_.*)?|do_.*|save_.*|load_best_model_at_end|metric_for_best_model|greater_is_better|utility_.*"
    r"|log_.*|logging_.*|report_to|run_name|project|trackio_.*|disable_tqdm|debug|skip_memory_metrics|include_.*"
    r"|num_completions_to_print|push_to_hub.*|hub_.*|local_rank|ddp_.*|deepspeed|dataset_num_proc|vllm_server_.*"
    r"|dataloader_(pin_memory|prefetch_factor|persistent_workers)|torch_empty_cache_steps|enable_jit_checkpoint"
    r"|(activation|gradient)_checkpointing.*|vllm_group_port|vllm_gpu_memory_utilization"
)
# Of a model's or an adapter's config: what changes when the same one is moved, or read by another version.
_FREE_CONFIG = ("_name_or_path", "base_model_name_or_path", "transformers_version", "peft_version", "inference_mode")


def digest(value: Any) -> str:
    """A short hash of settings, models, datasets or functions, alone or in containers. It gives no secret away."""
    return hashlib.sha256(json.dumps(_plain(value), sort_keys=True).encode()).hexdigest()[:16]


def settings_of(config: Any) -> dict[str, Any]:
    """The fields of a dataclass that decide what a run learns."""
    names = (field.name for field in dataclasses.fields(config))
    return {name: getattr(config, name, None) for name in names if not _FREE_SETTINGS.fullmatch(name)}


def differences(saved: Mapping[str, str], current: Mapping[str, str]) -> list[str]:
    """The parts in which two fingerprints disagree. One that another version did not know of says nothing."""
    return [name for name in current if saved.get(name, current[name]) != current[name]]


def file_digest(path: Path) -> str:
    """Of the whole file up to 4 MB, and beyond that of its size and of pieces spread evenly over it."""
    size = path.stat().st_size
    found = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(size // _FILE_PIECES, _PIECE_BYTES)):
            file.seek(start)
            found.update(file.read(_PIECE_BYTES))
    return found.hexdigest()


def _plain(value: Any) -> Any:
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, nn.Module):
        return _model(value)
    if isinstance(value, Dataset):
        return _rows(value)
    if isinstance(value, IterableDataset):  # `load_data` describes a stream by its sources
        return [value.info.description, _plain(list(islice(value, _STREAM_ROWS)))]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items() if key not in _FREE_CONFIG}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(vars(value))
    if type(value).__module__ == "torch" and not isinstance(value, Tensor):  # a dtype or a device
        return str(value)
    return getattr(value, "__name__", type(value).__name__)  # its `repr` may hold an address


def _model(model: Any) -> Any:
    """Where its weights came from. The live ones include new layers, which may start differently at each launch."""
    name = getattr(model, "name_or_path", "")
    source: Any
    if name and (files := weight_files(Path(name))):
        source = [file_digest(file) for file in files]
    elif not name and hasattr(model, "get_input_embeddings"):
        source = _first_values(model.get_input_embeddings().weight)
    else:
        source = name
    config = model.config.to_diff_dict() if hasattr(model, "config") else None
    # These are zero in a new adapter, and tell one saved adapter from another.
    adapter = [_first_values(weight) for key, weight in model.named_parameters() if "lora_B" in key]
    return _plain([source, config, getattr(model, "peft_config", None), adapter])


def _first_values(weight: Any) -> list[float]:
    own = weight.to_local() if hasattr(weight, "to_local") else getattr(weight, "ds_tensor", weight)
    return [] if own.is_meta else own.detach().flatten()[:512].tolist()


def _rows(dataset: Dataset) -> str:
    """Of every row up to 100,000, and beyond that of their number and of runs spread evenly over them."""
    found, table = hashlib.sha256(str(len(dataset)).encode()), dataset.with_format("arrow")
    # DPO and KTO may have added the reference's log-probabilities, whose last digits vary.
    names = sorted(name for name in dataset.column_names if not name.endswith("_logps"))
    for start in range(0, len(dataset), max(len(dataset) // _ROW_PIECES, _PIECE_ROWS)):
        piece = table[start : start + _PIECE_ROWS]
        for name in names:
            for chunk in _leaves(piece[name].combine_chunks()):
                values = chunk.to_numpy(zero_copy_only=False)
                found.update(ascii(values.tolist()).encode() if values.dtype == object else values.tobytes())
    return found.hexdigest()


def _leaves(array: pa.Array) -> list[pa.Array]:
    if isinstance(array, pa.ExtensionArray):
        return _leaves(array.storage)
    if isinstance(array, pa.StructArray):
        return [leaf for field in array.flatten() for leaf in _leaves(field)]
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return [array.value_lengths(), *_leaves(array.flatten())]
    return [array]
