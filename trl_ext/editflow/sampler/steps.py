"""One step of a sample: read the rates, choose the edits, project only the places that need a token, and edit."""

from typing import Any

import torch
from torch import Tensor

from trl_ext.editflow.paths import BLANK, INSERT, SUBSTITUTE
from trl_ext.editflow.sampler.canvas import Canvas
from trl_ext.editflow.sampler.corrector import overshoot, withdraw
from trl_ext.editflow.sampler.draws import Draws, force, greedy_edits, random_edits
from trl_ext.editflow.sampler.grids import TIME_GRIDS
from trl_ext.editflow.sampler.options import Options
from trl_ext.editflow.sampler.reader import Reader

# An unchanged row's rates drift by about the share of the way that it has gone, so reusing them misplaces about that
# share of its expected edits. That none of many expected edits came is news to the network too.
MOST_MISPLACED = 0.004
MOST_EXPECTED = 0.5


class Walk:
    """Follows the model's path with random edits. Each row keeps its own time.

    Args:
        capacity: How long each completion may grow.
        only_inserts: The rows start empty, and the model never learned another kind of edit.
    """

    def __init__(
        self,
        config: Any,
        reader: Reader,
        draws: Draws,
        options: Options,
        canvas: Canvas,
        capacity: Tensor,
        only_inserts: bool,
    ) -> None:
        self.config, self.reader, self.draws, self.options = config, reader, draws, options
        self.canvas, self.capacity, self.only_inserts = canvas, capacity, only_inserts
        self.time = torch.zeros(len(capacity), dtype=torch.float64)  # on the CPU, since not every device has float64
        self.changed = torch.ones_like(capacity, dtype=torch.bool)  # in the last step
        self.gone, self.expected = torch.zeros(2, len(capacity), device=capacity.device)  # since each row's last pass
        self.kept_share = torch.ones_like(self.gone)  # of each row's length, at one insertion a step in each gap

    def finished(self) -> Tensor:
        """The rows that no edit can change."""
        canvas = self.canvas
        grows = canvas.extendable.any(1) & (canvas.lengths < self.capacity)
        return ~grows if self.only_inserts and not self.options.corrector else ~grows & ~canvas.editable.any(1)

    def step(self, steps_left: int) -> tuple[Tensor, Tensor] | None:
        """Edit the canvas, and return the edits and their tokens; or `None` if every row is finished."""
        canvas, reuses = self.canvas, self.options.reuse_rates
        active = ~self.finished() if reuses else torch.ones_like(self.changed)
        if not active.any():
            return None
        drifted = (self.gone * self.expected > MOST_MISPLACED) | (self.expected > MOST_EXPECTED)
        stale = active & (self.changed | drifted) if reuses else active
        log_rates = self.reader.log_rates(canvas.tokens, self.time.to(self.gone), stale)
        self.gone, self.expected = self.gone.masked_fill(stale, 0), self.expected.masked_fill(stale, 0)
        overdue = canvas.holds(self.config.mask_token_id if steps_left == 1 else None)  # no mask may be left over
        fired, written = self._choose(log_rates, canvas.permitted & active[:, None, None], overdue, steps_left)
        fired[..., INSERT] &= canvas.within(self.capacity, fired)
        fired[..., SUBSTITUTE] &= written[..., SUBSTITUTE] != canvas.tokens
        self.changed = fired.flatten(1).any(1)
        if self.changed.any():
            self.canvas = canvas.apply(fired, written)
        return fired, written

    def _choose(self, log_rates: Tensor, permitted: Tensor, overdue: Tensor, steps_left: int) -> tuple[Tensor, Tensor]:
        path, width = self.config.path, log_rates.shape[1]
        rates = log_rates.exp().masked_fill(~permitted, 0)
        insertions = rates[..., INSERT] * (self.canvas.lengths < self.capacity)[:, None]
        step = TIME_GRIDS[self.options.time_grid](path, self.time, steps_left, insertions.amax(1).to(self.time))
        if self.options.corrector:
            chance, back = overshoot(path, self.time, step, self.options.corrector)
        else:
            chance, back = path.step_chance(self.time, step.end), None
        self.time, chance = step.end, chance.to(rates)
        self.gone, self.expected = self.gone + chance, self.expected + chance * rates.sum((1, 2))
        # The network takes a text that fell behind for a shorter one, so the losses multiply.
        due, gaps = chance[:, None] * insertions, 1 + self.canvas.lengths
        self.kept_share *= (gaps + due.clamp(max=1).sum(1)) / (gaps + due.sum(1))

        fired = random_edits(log_rates, chance, self.draws.uniform(width, 3))
        if back is not None:
            fired = withdraw(fired, back.to(rates), self.draws.uniform(width, 2))
        fired = force(fired, log_rates, overdue) & permitted
        written = torch.full_like(fired, BLANK, dtype=torch.long)
        for place, logits in self._project(fired):
            written[place] = self.draws.tokens(logits)
        return fired, written

    def _project(self, fired: Tensor) -> list[tuple[tuple[Tensor, Tensor, int], Tensor]]:
        """The places of the edits that write a token, and their logits, for each kind that has any."""
        places = {kind: fired[..., kind].nonzero(as_tuple=True) for kind in (SUBSTITUTE, INSERT)}
        return [((row, at, kind), self.reader.logits(kind, row, at)) for kind, (row, at) in places.items() if len(row)]


class Revision(Walk):
    """Makes the edits that are likely to help, in rounds at equal steps of t."""

    def finished(self) -> Tensor:
        """Also the rows that a round has left as they were, unless they still hold a mask."""
        return super().finished() | (~self.changed & ~self.canvas.holds(self.config.mask_token_id).any(1))

    def _choose(self, log_rates: Tensor, permitted: Tensor, overdue: Tensor, steps_left: int) -> tuple[Tensor, Tensor]:
        self.time = self.time + 1 / self.options.steps
        self.expected.fill_(torch.inf)  # the same rates would choose the same edits

        def helpful(confidence: Tensor) -> Tensor:
            return force(greedy_edits(log_rates, confidence, self.options.threshold), log_rates, overdue) & permitted

        # Until its token is known, an edit is judged as if that token were certain.
        confidence, written = torch.ones_like(log_rates), torch.full_like(log_rates, BLANK, dtype=torch.long)
        for place, logits in self._project(helpful(confidence)):
            confidence[place], written[place] = logits.softmax(-1).max(-1)
        return helpful(confidence), written
