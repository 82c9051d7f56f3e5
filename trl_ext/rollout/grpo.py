"""The one file that knows GRPO's private hooks. It turns GRPO's generation and rewards into `Rollouts`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import PreTrainedModel
from trl import GRPOTrainer

from trl_ext.models.arguments import Rows
from trl_ext.models.tokens import encode_prompt
from trl_ext.rollout.prompts import EpochSampler
from trl_ext.rollout.rewards import check_scores, marking_nan
from trl_ext.rollout.sequences import Rollouts, Sequences

# GRPO averages these by batch, repeats included. `logs.py` gives them by row.
_GRPO_METRICS = ["reward", "reward_std", "frac_reward_zero_std", "completions/clipped_ratio"] + [
    f"completions/{statistic}_{kind}length" for statistic in ("mean", "min", "max") for kind in ("", "terminated_")
]


@dataclass
class Drawn:
    """Completions, with what our decoder learned on the way. The fields are those of `Rollouts`."""

    completion_ids: list[list[int]]
    states: dict[str, Tensor] = field(default_factory=dict)
    drawn_logps: Tensor | None = None


@dataclass
class _Call:
    """What GRPO's hooks pass to each other during one `_collect`."""

    rows: list[dict]
    drawn: Drawn = field(default_factory=lambda: Drawn([]))
    prompt_ids: list[list[int]] = field(default_factory=list)
    rewards: Tensor = field(default_factory=Tensor)


class GRPOAdapter(GRPOTrainer):
    """A subclass calls `_collect` for rollouts, and supplies `_draw` and `_next_inputs`."""

    _call: _Call | None = None
    vocab_size: int

    def __init__(self, model: PreTrainedModel, reward_funcs: list[Callable], args: Any, **kwargs: Any) -> None:
        self._has_rewards = bool(reward_funcs)
        with _overriding(args, model_init_kwargs=None):  # they have been used, and GRPO would say that they were not
            super().__init__(model, reward_funcs or [_no_reward], args, **kwargs)
        self.reward_funcs: list[Callable] = list(map(marking_nan, self.reward_funcs, self.reward_func_names))
        self.reward_names: list[str] = self.reward_func_names if self._has_rewards else []

    def _stop_at(self, ids: list[int]) -> None:
        """End completions at these ids on every back end, and in the model that will be saved."""
        self.eos_token_ids = ids
        self.model.generation_config.eos_token_id = ids[0] if len(ids) == 1 else list(ids)
        if self.use_vllm:
            self.vllm_generation.generation_kwargs["stop_token_ids"] = ids
        else:
            self.generation_config.eos_token_id = ids

    def _collect(self, rows: list[dict]) -> Rollouts:
        """Sample and reward one completion for each row."""
        call = self._call = _Call(rows)
        try:
            advantages = self._generate_and_score_completions(rows)["advantages"]
        finally:
            self._call = None
        self._drop_grpo_logs()
        completions, device = call.drawn.completion_ids, self.accelerator.device
        sequences = Sequences.joined(call.prompt_ids, completions, device)
        stopped = torch.tensor([bool(ids) and ids[-1] in self.eos_token_ids for ids in completions], device=device)
        if self.mask_truncated_completions:
            sequences.mask &= stopped[:, None]
        rewards = call.rewards.view(-1, len(rows), len(self.reward_funcs))[self.accelerator.process_index]
        scores = (rewards * self.reward_weights.to(device)).nansum(1)
        rewards = rewards[:, : len(self.reward_names)]
        decoded = call.drawn.states, call.drawn.drawn_logps
        return Rollouts(sequences, rows, call.prompt_ids, completions, stopped, rewards, scores, advantages, *decoded)

    def _show_advantages(self, advantages: Tensor) -> None:
        """Replace GRPO's advantages for the last rollouts, (B,), in the table of `log_completions`."""
        if self.log_completions:
            shown, values = self._logs["advantages"], gather_object(advantages.tolist())
            for _ in range(min(len(values), len(shown))):
                shown.pop()
            shown.extend(values)

    def _draw(self, rows: list[dict], prompt_ids: list[list[int]]) -> Drawn | None:
        """Continue these rows' prompts, or return None to leave that to vLLM or continuous batching."""
        raise NotImplementedError

    def _next_inputs(self, rows: list[dict], micro_step: int) -> Any:
        """The inputs of `compute_loss`. The loader repeats one buffer's rows at every micro-step."""
        raise NotImplementedError

    def _count_micro_steps_from(self, micro_step: int) -> None:
        self._step = micro_step

    def _prepare_inputs(self, rows: list[dict]) -> Any:
        return self._next_inputs(rows, self._step)

    def _get_train_sampler(self, dataset: Rows | None = None) -> EpochSampler:
        stock = super()._get_train_sampler(dataset)
        names = ("data_source", "mini_repeat_count", "batch_size", "repeat_count", "shuffle", "seed")
        return EpochSampler(lambda: int(self.state.epoch or 0), **{name: getattr(stock, name) for name in names})

    def _set_signature_columns_if_needed(self) -> None:
        """What `remove_unused_columns` keeps."""
        self._signature_columns = ["prompt", "tools", "chat_template_kwargs", "completion", "references"]
        self._signature_columns += ["teacher_id", "teacher_prompt"]

    def _encode(self, row: dict) -> list[int]:
        return encode_prompt(self.processing_class, row, self.args.chat_template_kwargs)

    def _tokenize_prompts(self, prompts: list) -> tuple[list[list[int]], None, dict]:
        """GRPO passes the prompts alone, and a row's `tools` and `chat_template_kwargs` belong to its prompt too."""
        rows = self._call.rows if self._call else []
        if [row["prompt"] for row in rows] != prompts:  # a `rollout_func` has prompts of its own
            rows = [{"prompt": prompt} for prompt in prompts]
        return list(map(self._encode, rows)), None, {}

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> tuple[list, Any, Any]:
        rows = self._call.rows if self._call and not self.rollout_func else [{}] * len(prompt_ids)
        if (drawn := self._draw(rows, prompt_ids)) is not None:
            if self._call is not None:
                self._call.drawn = drawn
            return drawn.completion_ids, None, None
        # For continuous batching, GRPO would cast the trained weights to half precision, for good.
        with _overriding(self.args, bf16=False, fp16=False), _without_autocast(self.model):
            completions = super()._generate_single_turn(prompt_ids, *args, **kwargs)[0]
        return [self._known_start(ids) for ids in completions], None, None

    def _known_start(self, ids: list[int]) -> list[int]:
        """vLLM also draws from a head's padding rows. What came before such an id is a fair sample, cut short."""
        end = next((index for index, token in enumerate(ids) if token >= self.vocab_size), len(ids))
        return ids[:end] or self.eos_token_ids[:1]

    def _generate(self, prompts: list) -> tuple:
        output = super()._generate(prompts)
        prompt_ids, completion_ids, tool_mask = output[:3]
        if tool_mask is not None:
            raise ValueError("`env_mask` is not supported: every completion token is trained on.")
        if max(map(max, completion_ids)) >= self.vocab_size:
            raise ValueError(f"`rollout_func` returned an id outside the tokenizer's {self.vocab_size}.")
        if self._call is not None:
            # A `rollout_func` may have called our decoder, for other completions than those that it returned.
            self._call.drawn = Drawn(completion_ids) if self.rollout_func else self._call.drawn
            self._call.prompt_ids, self._call.drawn.completion_ids = prompt_ids, completion_ids
        return output

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[None, None, None]:
        """Skip GRPO's scoring pass. The decoder's states replace it."""
        return None, None, None

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        rewards = super()._calculate_rewards(*args, **kwargs)
        check_scores(rewards, self.reward_func_names)
        if self._call is not None:
            self._call.rewards = rewards
        return rewards

    def _drop_unlogged_evaluation(self) -> None:
        """Forget what reward functions logged, so that it does not join the next evaluation's figures."""
        self._metrics["eval"].clear()

    def _drop_grpo_logs(self) -> None:
        own = [f"rewards/{name}/{statistic}" for name in self.reward_func_names for statistic in ("mean", "std")]
        for name in [*_GRPO_METRICS, *own]:
            self._metrics["train" if self.model.training else "eval"].pop(name, None)
        self._metrics["eval"].pop("num_tokens", None)  # it counts the tokens of training
        if not self._has_rewards:
            self._logs["rewards"].clear()


def _no_reward(completions: list, **kwargs: Any) -> list[float]:
    """GRPO demands a reward function."""
    return [0.0] * len(completions)


@contextmanager
def _overriding(owner: Any, **values: Any) -> Iterator[None]:
    saved = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(saved)


def _without_autocast(model: PreTrainedModel) -> Any:
    """Accelerate wraps `forward` in autocast, whose keys would not fit a paged cache in the weights' dtype."""
    return _overriding(model, forward=getattr(model, "_original_forward", model.forward))
