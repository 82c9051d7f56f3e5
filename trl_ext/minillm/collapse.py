"""A student can lower its reverse KL by keeping to a few safe answers. Its entropy gives that away."""

import logging

from accelerate import PartialState

logger = logging.getLogger(__name__)


class EntropyWatch:
    """Warns once if, on its own rollouts, the student's entropy is less than half of the teacher's."""

    TOKENS = 32  # the fewest that are judged together
    GAP = 0.1  # in nats. Where both models are nearly certain, their ratio means nothing

    def __init__(self) -> None:
        self.student = self.teacher = self.tokens = 0.0
        self.has_warned = False

    def see(self, student_total: float, teacher_total: float, tokens: float) -> None:
        self.student += student_total
        self.teacher += teacher_total
        self.tokens += tokens
        if self.tokens < self.TOKENS:
            return
        student, teacher = self.student / self.tokens, self.teacher / self.tokens
        self.student = self.teacher = self.tokens = 0.0
        if student < min(teacher / 2, teacher - self.GAP) and not self.has_warned and PartialState().is_main_process:
            self.has_warned = True
            logger.warning(
                f"The student's entropy ({student:.2f} per token) is far below the teacher's ({teacher:.2f}), so its "
                "answers may lose their variety. Raise `forward_kl_weight`, or lower `learning_rate` or `gamma`."
            )
