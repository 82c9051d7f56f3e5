"""A batch's inputs, repeated for each of the P streams. Rows are stream-major: row p·B + b."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

Input = Tensor | BlockMask | Mapping[str, "Input"] | None


def for_each_stream(rows: Input, batch_size: int, num_streams: int) -> Input:
    """Embeddings, positions, a mask, or a mask for each kind of layer, with P·B rows in place of B."""
    if isinstance(rows, Mapping):
        return {name: for_each_stream(mask, batch_size, num_streams) for name, mask in rows.items()}
    if rows is None or num_streams == 1 or rows.shape[0] != batch_size:  # a single row broadcasts
        return rows
    if isinstance(rows, Tensor):
        return torch.cat([rows] * num_streams)

    def is_visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return rows.mask_mod(row % batch_size, head, query, key)

    return create_block_mask(is_visible, num_streams * batch_size, None, *rows.seq_lengths, rows.kv_indices.device)


def document_boundaries(
    given: Mapping[str, Any], position_ids: Tensor | None, batch_size: int, num_streams: int
) -> dict[str, Tensor | int]:
    """Flash attention's arguments for packed rows, over the flattened tokens of all streams. Empty if not packed.

    Collators give them for one stream. Without them, transformers reads the positions only in a batch of one row.
    """
    if given.get("cu_seq_lens_q") is not None:
        return {name: _repeat_lengths(given[name], num_streams) for name in ("cu_seq_lens_q", "cu_seq_lens_k")}
    if position_ids is None or position_ids.shape[1] == 1 or (position_ids.diff() == 1).all():
        return {}
    is_start = F.pad(position_ids.diff() != 1, (1, 0), value=True).expand(batch_size, -1)
    boundaries = F.pad(is_start.flatten(), (0, 1), value=True).nonzero()[:, 0]
    ends, longest = _repeat_lengths(boundaries, num_streams), int(boundaries.diff().max())
    return {"cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "max_length_q": longest, "max_length_k": longest}


def _repeat_lengths(boundaries: Tensor, times: int) -> Tensor:
    return F.pad(boundaries.diff().repeat(times).cumsum(0, dtype=torch.int32), (1, 0))
