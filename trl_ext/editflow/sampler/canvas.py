"""The completions while they are edited."""

from typing import NamedTuple

import torch
from torch import Tensor

from trl_ext.editflow.paths import BLANK, DELETE, INSERT, SUBSTITUTE, pack

Spans = list[list[tuple[int, int]]]


class Canvas(NamedTuple):
    """Tensors of shape (rows, 1 + length). Column 0 stands for the last token of the prompt."""

    tokens: Tensor  # padded with blanks
    editable: Tensor  # may be substituted or deleted
    extendable: Tensor  # takes an insertion on its right

    @classmethod
    def of(cls, drafts: list[list[int]], frozen_spans: Spans | None) -> "Canvas":
        tokens = torch.full((len(drafts), 1 + max(map(len, drafts))), BLANK)
        tokens[:, 0] = 0
        for row, draft in enumerate(drafts):
            tokens[row, 1 : 1 + len(draft)] = torch.as_tensor(draft)
        editable, extendable = tokens != BLANK, tokens != BLANK
        editable[:, 0] = False
        for row, spans in enumerate(frozen_spans or []):
            for start, end in spans:
                if not 0 <= start < end <= len(drafts[row]):
                    raise ValueError(
                        f"The frozen span {(start, end)} is not within draft {row}, of {len(drafts[row])} tokens."
                    )
                editable[row, start + 1 : end + 1] = False
                extendable[row, start + (start > 0) : end + (end == len(drafts[row]))] = False
        return cls(tokens, editable, extendable)

    @property
    def lengths(self) -> Tensor:
        return (self.tokens[:, 1:] != BLANK).sum(1)

    @property
    def permitted(self) -> Tensor:
        return torch.stack([self.editable, self.editable, self.extendable], dim=-1)

    def holds(self, token: int | None) -> Tensor:
        """Where this token stands and may be edited."""
        return self.editable & (self.tokens == (BLANK if token is None else token))

    def within(self, capacity: Tensor, fired: Tensor) -> Tensor:
        """False from the first insertion that would make its row too long."""
        room = capacity - self.lengths + fired[..., DELETE].sum(1)
        return fired[..., INSERT].cumsum(1) <= room[:, None]

    def apply(self, fired: Tensor, written: Tensor) -> "Canvas":
        """Give every token a slot on its right for an insertion, then close the gaps."""

        def interleave(own: Tensor, inserted: Tensor) -> Tensor:
            return torch.stack([own, inserted], dim=-1).flatten(1)

        inserted = fired[..., INSERT]
        kept = (self.tokens != BLANK) & ~fired[..., DELETE]
        tokens = torch.where(fired[..., SUBSTITUTE], written[..., SUBSTITUTE], self.tokens)
        keep = interleave(kept, inserted)
        (tokens,) = pack(keep, interleave(tokens, written[..., INSERT]))
        flags = pack(keep, interleave(self.editable, inserted), interleave(self.extendable, inserted), fill=0)
        return Canvas(tokens, *flags)
