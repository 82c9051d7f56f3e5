"""Sampling from only the likeliest tokens, by `top_k`, `top_p` and `min_p`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


@dataclass(frozen=True)
class Truncation:
    """False where it cuts nothing."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    def __bool__(self) -> bool:
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    def __call__(self, logits: Tensor) -> Tensor:
        """(N, V), with −inf for the tokens that `generate` would cut."""
        if self.top_k > 0:
            logits = TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p < 1:
            logits = TopPLogitsWarper(self.top_p)(None, logits)
        return MinPLogitsWarper(self.min_p)(None, logits) if self.min_p > 0 else logits

    def logps(self, logits: Tensor, targets: Tensor, temperature: float, pooled: Sequence[int] = ()) -> Tensor:
        """The targets' log-probabilities after the cut, (N,). The ids in `pooled` count as one."""
        logps = self(logits / temperature).log_softmax(1)
        stops, ids = targets.new_tensor(pooled), targets[:, None]
        return logps[:, stops].logsumexp(1).where((ids == stops).any(1), logps.gather(1, ids)[:, 0])


UNCUT = Truncation()
