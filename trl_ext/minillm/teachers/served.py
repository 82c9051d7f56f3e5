"""A model on a vLLM server. Its notes on a token are its k likeliest tokens there, and the one that was drawn."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase

from trl_ext.minillm.config import MiniLLMConfig
from trl_ext.minillm.divergence import NEVER, Comparison, KLSettings, distribution, divergences
from trl_ext.minillm.teachers.base import Teacher
from trl_ext.minillm.teachers.prompts import ADVICE, encode_with, teacher_prompts
from trl_ext.minillm.teachers.server import CONNECTIONS, Server
from trl_ext.models.heads import Head
from trl_ext.models.tokens import is_unfinished, template_options
from trl_ext.rollout.frozen import check_same_tokens
from trl_ext.rollout.models import CheckedModel
from trl_ext.rollout.sequences import Batch, Rollouts

ROWS_PER_REQUEST = 4
_FLOOR = 1e-7  # of a tail's mass. Any positive figure for the teacher's leaves the loss unbiased


def top_k_kl(log_q: Tensor, log_p: Tensor, drawn_gap: Tensor, drawn_weight: Tensor) -> Tensor:
    """An estimate of KL(q‖p) whose value and gradient are both unbiased, (n,).

    Args:
        log_q: The student's log-probabilities of the teacher's top tokens, (n, k).
        log_p: The teacher's.
        drawn_gap: log q(y) − log p(y) of the drawn token, (n,).
        drawn_weight: q(y)/m(y), where y was drawn from m, or 0 where y is among the top tokens.
    """
    student_tail, teacher_tail = (1 - each.exp().sum(1) for each in (log_q, log_p))
    tail_gap = (student_tail.clamp(min=_FLOOR) / teacher_tail.clamp(min=_FLOOR)).log().detach()
    top = (log_q.exp() * (log_q - log_p)).sum(1)
    # The last term is 0. It is the gradient of the logarithm in Q·log(Q/P), which the floor would cut off.
    tail = student_tail * tail_gap + (student_tail - student_tail.detach())
    return top + tail + drawn_weight * (drawn_gap - tail_gap).detach()


class ServedTeacher(Teacher):
    settings = ("teacher_top_k", "teacher_timeout", "teacher_retries", "teacher_served_name")

    def __init__(self, url: str, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.url, self.tokenizer = url, tokenizer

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
        self.name, self.room = self.server.model()
        if self.tokenizer is None:
            self._check_vocabulary(tokenizer)
        else:
            check_same_tokens(tokenizer, self.tokenizer, "served teacher")
        self.top_k = args.teacher_top_k or 20
        self.server.score(self.name, [[0, 1]], self.top_k)
        self.stop_ids = self._end_of_turn(tokenizer)

    def _check_vocabulary(self, tokenizer: PreTrainedTokenizerBase) -> None:
        size = len(tokenizer)
        text = tokenizer.decode([*range(0, size, max(size // 200, 1)), *list(tokenizer.added_tokens_decoder)[:50]])
        theirs = self.server.tokenize(model=self.name, prompt=text, add_special_tokens=False)
        if theirs != tokenizer.encode(text, add_special_tokens=False, verbose=False):
            raise ValueError(f"The tokenizers disagree: {self.name} at {self.server.url} must have the student's.")

    def _end_of_turn(self, tokenizer: PreTrainedTokenizerBase) -> list[int]:
        """A server does not tell its stop tokens, but its template shows the one that follows an answer."""
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        try:
            if self.tokenizer is None:
                ids = self.server.tokenize(model=self.name, messages=chat, add_generation_prompt=False)
            else:
                ids = self.tokenizer.apply_chat_template(chat, return_dict=False)
        except (ValueError, TemplateError):
            self.has_template = False
            return []
        self.has_template = True
        last = [token for token in ids if tokenizer.decode(token).strip()][-1:]
        return [token for token in last if token in tokenizer.added_tokens_decoder]

    def load(self, student: CheckedModel) -> None:
        self.student = student

    def identity(self) -> Any:
        return self.name  # a job that is queued again may find it on another host

    def _encode(self, row: dict) -> list[int] | None:
        if self.tokenizer is not None:
            return encode_with(self.tokenizer, self.args, row)
        if isinstance(row["prompt"], str):
            opening = self.server.tokenize(model=self.name, prompt=row["prompt"])
            return opening[1:] if opening[:2] == [self.student_tokenizer.bos_token_id] * 2 else opening
        options, unfinished = template_options(row, self.args.chat_template_kwargs), is_unfinished(row["prompt"])
        request: dict[str, Any] = {"continue_final_message": unfinished, "add_generation_prompt": not unfinished}
        request |= {"messages": row["prompt"], "tools": options.pop("tools", None), "chat_template_kwargs": options}
        return self.server.tokenize(model=self.name, **request) if self.has_template else None

    def prompts(self, rows: list[dict], prompt_ids: list[list[int]]) -> list[list[int]]:
        def one(row: dict, ids: list[int]) -> list[int]:
            return teacher_prompts([row], [ids], self.student_tokenizer, self.args, self._encode)[0]

        return _together(one, rows, prompt_ids)

    def check_rows(self, rows: list[dict], prompt_ids: list[list[int]]) -> None:
        length = max(map(len, self.prompts(rows, prompt_ids))) + (self.args.max_completion_length or 1) + 1
        if self.room is not None and length > self.room:
            raise ValueError(
                f"A prompt with `max_completion_length` takes {length} tokens on the teacher's server, which has room "
                f"for {self.room} (`--max-model-len`). {ADVICE}"
            )

    def read(self, rollouts: Rollouts) -> dict[str, Tensor]:
        # The server scores the id that it is sent, so an answer ends on the teacher's own stop.
        ends = zip(rollouts.completion_ids, rollouts.stopped.tolist(), strict=True)
        completions = [[*ids[:-1], *self.stop_ids] if stopped and self.stop_ids else ids for ids, stopped in ends]
        pairs = list(zip(self.prompts(rollouts.rows, rollouts.prompt_ids), completions, strict=True))

        def ask(start: int) -> list[tuple[Tensor, ...]]:
            group = pairs[start : start + ROWS_PER_REQUEST]
            scores = self.server.score(self.name, [a + b for a, b in group], self.top_k)
            return [self._notes(maps[len(a) :], b) for maps, (a, b) in zip(scores, group, strict=True)]

        rows = [row for group in _together(ask, range(0, len(pairs), ROWS_PER_REQUEST)) for row in group]
        columns = zip(("top_ids", "top_logps", "drawn_logps"), zip(*rows, strict=True), strict=True)
        return {name: pad_sequence(list(column), True).to(self.args.device) for name, column in columns}

    def _notes(self, maps: list[Any], completion: list[int]) -> tuple[Tensor, ...]:
        """Unused places have the id −1. The top tokens must not depend on which one was drawn."""
        k, size, tops = self.top_k, self.student.vocab_size, []
        for entries in maps:
            top = sorted((-entry["logprob"], int(token)) for token, entry in entries.items())[:k]
            top = [(-cost, token) for cost, token in top if token < size]  # a head may have padding rows
            tops.append(top + [(NEVER, -1)] * (k - len(top)))
        table = torch.tensor(tops, dtype=torch.float64)
        drawn = [entries[str(token)]["logprob"] for entries, token in zip(maps, completion, strict=True)]
        return table[..., 1].long(), table[..., 0].float(), torch.tensor(drawn, dtype=torch.float32)

    def compare(self, head: Head, states: Tensor, batch: Batch, settings: KLSettings) -> Comparison:
        notes, targets, stops = batch.per_token, batch.targets, batch.targets.new_tensor(settings.stop_ids)
        ids, log_p = notes["top_ids"], notes["top_logps"]
        # STOP gets a column of its own. It is among the top tokens if any stop id is.
        is_stop, drew_stop = (ids[..., None] == stops).any(-1), (targets[:, None] == stops).any(-1)
        log_p = torch.cat([log_p, log_p.where(is_stop, NEVER).logsumexp(1, keepdim=True)], 1)
        ids = torch.cat([ids.where(~is_stop, -1), stops[:1].where(is_stop.any(1, keepdim=True), -1)], 1)
        log_p, drawn = log_p.where(ids >= 0, NEVER), targets.where(~drew_stop, stops[0])[:, None]
        in_top = (ids == drawn).any(1)
        teacher_logps = log_p.where(ids == drawn, NEVER).amax(1).where(in_top, notes["drawn_logps"])

        def chunk(logits: Tensor, rows: slice) -> Comparison:
            logps, log_q = distribution(logits, targets[rows], stops, settings)
            picked = log_q.gather(1, torch.cat([drawn[rows], ids[rows].clamp(min=0)], 1))
            sampler_logps = notes["sampler_logps"][rows] if "sampler_logps" in notes else logps.detach()
            weight = (picked[:, 0] - sampler_logps).exp() * ~in_top[rows]
            top = picked[:, 1:].where(ids[rows] >= 0, NEVER)
            kl = top_k_kl(top, log_p[rows], picked[:, 0] - teacher_logps[rows], weight)
            # A server gives no more than its top tokens, so all the others count as one for these two.
            _, forward_kl, _, teacher_entropy = divergences(_with_tail(top), _with_tail(log_p[rows]))
            return Comparison(
                logps, teacher_logps[rows], kl, forward_kl, -(log_q.exp() * log_q).sum(1), teacher_entropy
            )

        return Comparison(*head.reduce(states, chunk))


def _with_tail(logps: Tensor) -> Tensor:
    return torch.cat([logps, (1 - logps.exp().sum(1, keepdim=True)).clamp(min=_FLOOR).log()], 1)


def _together(function: Any, *arguments: Any) -> list:
    """`map`, with several requests under way at once. After an error, those that have not started are dropped."""
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        return list(pool.map(function, *arguments))
