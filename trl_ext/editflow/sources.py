"""What a completion starts as, and how that source is aligned with it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from rapidfuzz.distance import Levenshtein
from torch import Tensor

from trl_ext.editflow.paths import BLANK, RANDOM

Row = dict[str, Any]


def align_ends(source: list[int], target: list[int]) -> tuple[list[int], list[int]]:
    """Pad the shorter sequence with blanks on the left, which is a cheapest alignment when they share no token."""
    width = max(len(source), len(target))
    return [BLANK] * (width - len(source)) + source, [BLANK] * (width - len(target)) + target


def align_draft(draft: list[int], target: list[int]) -> tuple[list[int], list[int]]:
    """Insert blanks so that the columns that differ are as few as the edit distance."""
    z0: list[int] = []
    z1: list[int] = []
    for block in Levenshtein.opcodes(draft, target):
        old, new = align_ends(draft[block.src_start : block.src_end], target[block.dest_start : block.dest_end])
        z0 += old
        z1 += new
    return z0, z1


@dataclass(frozen=True)
class Source:
    """A source gives the `tokens` that stand in a completion's place at t = 0."""

    length: int = 0
    mask_token_id: int | None = None
    has_length: ClassVar[bool] = False  # `source_length` applies
    in_row: ClassVar[bool] = False  # each row brings its own, as `draft_ids`
    only_inserts: ClassVar[bool] = False

    def tokens(self) -> list[int]:
        raise NotImplementedError

    def align(self, row: Row) -> tuple[list[int], list[int]]:
        return align_ends(self.tokens(), row["completion_ids"])

    def cut(self, row: Row, room: int) -> Row:
        """The row with the end of its completion cut off, so that the alignment fits `room` columns if it can."""
        return row | {"completion_ids": row["completion_ids"][: max(room, 0)]}


class Empty(Source):
    only_inserts = True

    def tokens(self) -> list[int]:
        return []


class Masks(Source):
    has_length = True

    def tokens(self) -> list[Any]:
        return [self.mask_token_id] * self.length


class RandomTokens(Source):
    has_length = True

    def tokens(self) -> list[int]:
        return [RANDOM] * self.length


class Draft(Source):
    in_row = True

    def tokens(self) -> list[int]:
        raise ValueError("Give `draft_ids`: this model was trained to revise drafts.")

    def align(self, row: Row) -> tuple[list[int], list[int]]:
        return align_draft(row["draft_ids"], row["completion_ids"])

    def cut(self, row: Row, room: int) -> Row:
        while len((aligned := self.align(row))[0]) > room > 0:  # a cut pair may align more widely
            draft, completion = ([token for token in z[:room] if token != BLANK] for z in aligned)
            row = row | {"draft_ids": draft, "completion_ids": completion}
        return row


SOURCES: dict[str, type[Source]] = {"empty": Empty, "masks": Masks, "random": RandomTokens, "draft": Draft}


@dataclass
class EditFlowCollator:
    """Align each row's source with its completion. The prompt stays out of the search, so no edit lands in it.

    Returns the alignments `z0` and `z1`, padded with blanks, with `prompt_length` and `row_id` for each row, and the
    `overlong` counts that a stream's rows carry.
    """

    source: Source

    def __call__(self, rows: list[Row]) -> dict[str, Tensor]:
        aligned = [[row["prompt_ids"] + tail for tail in self.source.align(row)] for row in rows]
        z = np.full((2, len(rows), max(len(z0) for z0, _ in aligned)), BLANK, dtype=np.int64)
        for index, pair in enumerate(aligned):
            z[:, index, : len(pair[0])] = pair
        return {
            "z0": torch.from_numpy(z[0]),
            "z1": torch.from_numpy(z[1]),
            "prompt_length": torch.tensor([len(row["prompt_ids"]) for row in rows]),
            "row_id": torch.tensor([row["row_id"] for row in rows]),
            "overlong": torch.tensor([row.get("overlong", (0, 0)) for row in rows]),
        }
