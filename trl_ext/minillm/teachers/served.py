"""A model on a vLLM server. Its notes on a token are its k likeliest tokens there, and the one that was drawn."""

from bisect import bisect_left
from collections.abc import Sequence
from types import MappingProxyType

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from trl_ext.minillm.config import SERVER_SETTINGS, MiniLLMConfig
from trl_ext.minillm.divergence import NEVER, Comparison, KLSettings, distribution, divergences
from trl_ext.minillm.teachers.base import Teacher
from trl_ext.minillm.teachers.prompts import ADVICE, TeacherPrompts
from trl_ext.minillm.teachers.server import Scores, Server
from trl_ext.minillm.teachers.server_prompts import ServerPrompts
from trl_ext.models.arguments import Rows
from trl_ext.models.heads import Head
from trl_ext.models.stops import end_of_turn
from trl_ext.rollout.frozen import check_same_tokens
from trl_ext.rollout.logs import RowRatios
from trl_ext.rollout.models import CheckedModel
from trl_ext.rollout.sequences import Batch, Rollouts, Sequences

LARGEST_K = 256  # by default. The server sends k entries of JSON for each token, the prompt's too
ROWS_PER_REQUEST = 4
_FLOOR = 1e-7  # of the teacher's tail. Any positive figure leaves the reverse KL unbiased
_LARGEST_VOCABULARY = 2**20


class ServedTeacher(Teacher):
    """`teacher_id`, its key among several teachers, picks the server's model of that name."""

    settings = ("teacher_chat_template_kwargs", *SERVER_SETTINGS)
    # The reverse KL's sampled tail is noisy, and worse on stale samples. The forward KL has no sampled part.
    defaults = MappingProxyType({"buffer_steps": 1, "forward_kl_weight": 0.5})

    def __init__(self, url: str, tokenizer: PreTrainedTokenizerBase | None, teacher_id: str | None = None) -> None:
        self.url, self.tokenizer, self.teacher_id = url, tokenizer, teacher_id

    def check(self, args: MiniLLMConfig, tokenizer: PreTrainedTokenizerBase) -> None:
        if args.truncation or args.samples_opaquely:
            raise ValueError(
                "A served teacher's loss needs samples from the whole tail. Leave `top_k`, `top_p`, `min_p` "
                "and penalties off."
            )
        if args.kd_temperature != 1:
            raise ValueError("A server scores prompts at temperature 1, so `kd_temperature` must be 1.")
        self.args, self.student_tokenizer = args, tokenizer
        self.server = Server(self.url, args.teacher_timeout, args.teacher_retries)
        self.name, self.room = self._choose_model()
        if self.tokenizer is None:
            self._prompts: TeacherPrompts = ServerPrompts(args, tokenizer, self.server, self.name)
        else:
            check_same_tokens(tokenizer, self.tokenizer, "served teacher")
            self._prompts = TeacherPrompts(args, tokenizer, self.tokenizer)
        self._score([[0]], [[1]], args.teacher_top_k or 1)
        self.top_k = args.teacher_top_k or self._largest_k(min(LARGEST_K, len(tokenizer)))
        # A server does not tell its stop tokens, but its template shows the one that follows an answer.
        stop = self._prompts.end_of_turn()
        self.stop_ids = [] if stop is None else [stop]

    def _choose_model(self) -> tuple[str, int | None]:
        rooms, name = self.server.models(), self.args.teacher_served_name
        if name is None:
            name = next(iter(rooms)) if len(rooms) == 1 else self.teacher_id
        if name not in rooms:
            raise ValueError(f"{self.server.url} serves {list(rooms)}. Set `teacher_served_name` to one of them.")
        return name, rooms[name]

    def _largest_k(self, most: int) -> int:
        def is_refused(k: int) -> bool:
            try:
                self.server.score(self.name, [[0]], [[1]], k)
            except ValueError:
                return True
            return False

        return bisect_left(range(1, most), True, key=is_refused) if is_refused(most) else most

    def load(self, student: CheckedModel) -> None:
        self.student = student

    def pool(self, stop_ids: Sequence[int]) -> None:
        self.student_stops = stop_ids
        # Where both end a turn alike, another stop has a meaning that they share, such as the end of a tool call.
        self._ends_turns_alike = end_of_turn(self.student_tokenizer) in self.stop_ids

    def identity(self) -> object:
        return self.name  # a job that is queued again may find it on another host

    def check_dataset(self, rows: Rows) -> None:
        self._prompts.check_dataset(rows)

    def prompts(self, rows: list[dict], prompt_ids: list[list[int]]) -> list[list[int]]:
        return [prompt.ids for prompt in self._prompts.read(rows, prompt_ids)]

    def check_rows(self, rows: list[dict], prompt_ids: list[list[int]]) -> None:
        longest = max(len(prompt.ids) for prompt in self._prompts.check(rows, prompt_ids))
        self._require_room(longest + (self.args.max_completion_length or 1), "A prompt with `max_completion_length`")

    def _require_room(self, length: int, what: str) -> None:
        if self.room is not None and length >= self.room:  # the server also draws one token
            raise ValueError(
                f"{what} takes {length + 1} tokens on the teacher's server, which has room for {self.room} "
                f"(`--max-model-len`). {ADVICE}"
            )

    def read(self, rollouts: Rollouts) -> dict[str, Tensor]:
        prompts = self.prompts(rollouts.rows, rollouts.prompt_ids)
        completions = list(map(self._with_own_stops, rollouts.completion_ids))
        self._require_room(max(len(a) + len(b) for a, b in zip(prompts, completions, strict=True)), "A rollout")
        size = ROWS_PER_REQUEST if self.top_k <= LARGEST_K // ROWS_PER_REQUEST else 1

        def ask(start: int) -> list[tuple[Tensor, Tensor, Tensor]]:
            return self._score(prompts[start : start + size], completions[start : start + size], self.top_k)

        rows = [row for group in self.server.together(ask, range(0, len(prompts), size)) for row in group]
        ids, logps, drawn = (pad_sequence(list(each), True).to(self.args.device) for each in zip(*rows, strict=True))
        is_known = ids < self.student.vocab_size  # a head may have padding rows
        return {"top_ids": ids.where(is_known, -1), "top_logps": logps.where(is_known, NEVER), "drawn_logps": drawn}

    def _with_own_stops(self, ids: list[int]) -> list[int]:
        """The server scores the id that it is sent, and reads on from it, so a turn ends on the teacher's own stop."""
        swaps = dict.fromkeys(self.student_stops, self.stop_ids[0]) if self.stop_ids else {}
        kept = len(ids) - 1 if self._ends_turns_alike else 0
        return ids[:kept] + [swaps.get(token, token) for token in ids[kept:]]

    def _score(
        self, prompts: list[list[int]], answers: list[list[int]], k: int
    ) -> list[tuple[Tensor, Tensor, Tensor]]:
        """For each answer, the top ids and their log-probabilities, (T, k), and those of its own tokens, (T,)."""
        rows = []
        for scores, answer in zip(self.server.score(self.name, prompts, answers, k), answers, strict=True):
            ids, logps = _top(scores, answer, k)
            self._require_probabilities(logps)
            drawn = [at_token[token] for at_token, token in zip(scores, answer, strict=True)]
            rows.append((ids, logps, torch.tensor(drawn, dtype=torch.float32)))
        return rows

    def _require_probabilities(self, top_logps: Tensor) -> None:
        """Logits sum to more than 1, or like GPT-2's lie so low that no vocabulary could make up the rest."""
        top = top_logps.exp()
        if (top.sum(1) > 1.02).any() or (top.sum(1) + _LARGEST_VOCABULARY * top[:, -1] < 0.98).any():
            raise ValueError(
                f"The teacher at {self.server.url} returns raw logits, not log-probabilities. Start it without "
                "`--logprobs-mode raw_logits` or `processed_logits`."
            )

    def figures(self, sequences: Sequences) -> RowRatios:
        mask, top = sequences.mask, sequences.per_token.get("top_logps")  # among several, it may have had no row
        covered = mask * (0.0 if top is None else top.exp().sum(2))
        return {"teacher_top_k_coverage": (covered.sum(1), mask.sum(1))}

    def compare(self, head: Head, states: Tensor, batch: Batch, settings: KLSettings) -> Comparison:
        """Both KLs are over the top tokens and one class for the rest. The reverse one samples what that misses."""
        notes, targets, stops = batch.per_token, batch.targets, batch.targets.new_tensor(settings.stop_ids)
        ids, log_p = notes["top_ids"], notes["top_logps"]
        # STOP gets a column of its own. It is among the top tokens if any stop id is.
        is_stop, drew_stop = (ids[..., None] == stops).any(-1), (targets[:, None] == stops).any(-1)
        log_p = torch.cat([log_p, log_p.where(is_stop, NEVER).logsumexp(1, keepdim=True)], 1)
        ids = torch.cat([ids.where(~is_stop, -1), stops[:1].where(is_stop.any(1, keepdim=True), -1)], 1)
        log_p, drawn = log_p.where(ids >= 0, NEVER), targets.where(~drew_stop, stops[0])[:, None]
        in_top = (ids == drawn).any(1)
        teacher_logps = log_p.where(ids == drawn, NEVER).amax(1).where(in_top, notes["drawn_logps"])
        log_p = torch.cat([log_p, (1 - log_p.exp().sum(1, keepdim=True)).clamp(min=_FLOOR).log()], 1)

        def chunk(logits: Tensor, rows: slice) -> Comparison:
            logps, all_logps = distribution(logits, targets[rows], stops, settings)
            log_q, drawn_logps = _top_and_rest(all_logps, ids[rows]), all_logps.gather(1, drawn[rows])[:, 0]
            reverse, forward, _, teacher_entropy = divergences(log_q, log_p[rows])
            # With this term, the value and the gradient are both unbiased for the whole vocabulary's KL.
            sampler_logps = notes["sampler_logps"][rows] if "sampler_logps" in notes else logps.detach()
            gap = (drawn_logps - teacher_logps[rows]) - (log_q[:, -1] - log_p[rows, -1])
            reverse = reverse + (drawn_logps - sampler_logps).exp() * ~in_top[rows] * gap.detach()
            entropy = -(all_logps.exp() * all_logps).sum(1)
            return Comparison(logps, teacher_logps[rows], reverse, forward, entropy, teacher_entropy)

        return Comparison(*head.reduce(states, chunk))


def _top(scores: list[Scores], answer: list[int], k: int) -> tuple[Tensor, Tensor]:
    """The k likeliest ids at each position, and their scores. Unused places have the id −1."""
    ids, logps = [], []
    for each, drawn in zip(scores, answer, strict=True):
        # The top must not depend on the draw, even where that ties with the last of them, as is common in bfloat16.
        top = [token for token in each if token != drawn or len(each) <= k]
        top = sorted(top, key=each.__getitem__, reverse=True)[:k]
        ids.append(top + [-1] * (k - len(top)))
        logps.append([each[token] for token in top] + [NEVER] * (k - len(top)))
    return torch.tensor(ids), torch.tensor(logps, dtype=torch.float32)


def _top_and_rest(logps: Tensor, ids: Tensor) -> Tensor:
    """From (n, V), the log-probabilities of `ids`, (n, k), and in one more column that of all other tokens."""
    is_used, places = ids >= 0, ids.clamp(min=0)
    # One less the top's sum would round to 0 for a confident student, just where the forward KL must pull.
    rest = logps.scatter_add(1, places, NEVER * is_used.to(logps)).logsumexp(1, keepdim=True)
    return torch.cat([logps.gather(1, places).where(is_used, NEVER), rest.clamp(min=-80)], 1)
