"""The half of the parent trainer that samples: the policy, the prompts, the reward models and our decoder."""

import os
from collections import Counter
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from accelerate.utils import is_peft_model, parse_flag_from_env
from torch import nn
from transformers import PreTrainedModel

from trl_ext.models.arguments import ModelOrName, Rows
from trl_ext.models.loading import require_trainable
from trl_ext.models.packing import left_padded
from trl_ext.models.stops import known_ids
from trl_ext.parallel import check_parallelism
from trl_ext.quantization import keep_4bit_trainable
from trl_ext.rollout.config import RolloutConfig
from trl_ext.rollout.decoder import Decoded, decode
from trl_ext.rollout.grpo import Drawn, GRPOAdapter
from trl_ext.rollout.models import SHORTEN, CheckedModel, require_room, rope_switch
from trl_ext.rollout.policy import keeping_adapter_precision, load_policy, refuse_outer_adapters, turn_dropout_off
from trl_ext.rollout.prompts import check_prompts, drop_long_prompts, longest_rows
from trl_ext.rollout.reward_models import RewardModel
from trl_ext.rollout.sequences import Rollouts, Source
from trl_ext.rollout.sharding import ModelRunner


class SamplingTrainer(GRPOAdapter):
    args: RolloutConfig
    _role = "policy"  # what messages call the model being trained

    def __init__(
        self,
        model: ModelOrName,
        reward_funcs: Any,
        args: RolloutConfig,
        train_dataset: Rows | None,
        eval_dataset: Any,
        *,
        reward_processing_classes: Any,
        quantization_config: Any,
        **kwargs: Any,
    ) -> None:
        # Accelerate's FSDP would also shard the critic, and in version 1 hides that weights are sharded.
        accelerate_fsdp = args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP")
        check_parallelism(args, model, name=type(self).__name__, fsdp=not accelerate_fsdp)
        check_prompts(train_dataset, "train_dataset")
        if eval_dataset is not None:
            check_prompts(eval_dataset, "eval_dataset")
        rewards = _reward_functions(reward_funcs, reward_processing_classes, args)
        self._reward_models = [reward for reward in rewards if isinstance(reward, RewardModel)]
        policy = load_policy(model, self._role, args, quantization_config)
        refuse_outer_adapters([kwargs.get("peft_config"), *getattr(policy, "peft_config", {}).values()])

        with keeping_adapter_precision(policy, args):
            super().__init__(policy, rewards, args, train_dataset=train_dataset, eval_dataset=eval_dataset, **kwargs)
        require_trainable(self.model)
        keep_4bit_trainable(self.model)
        if args.disable_dropout:
            turn_dropout_off(self.model)

        if args.max_prompt_length is not None:
            limit = args.max_prompt_length, self._encode
            self.train_dataset = drop_long_prompts(train_dataset, *limit)
            self.eval_dataset = None if eval_dataset is None else drop_long_prompts(eval_dataset, *limit)
        needed = args.generation_batch_size // self.num_generations
        if len(list(islice(self.train_dataset, needed))) < needed:
            raise ValueError(f"One buffer of rollouts takes {needed} prompts, and `train_dataset` has fewer.")

        self.vocab_size = min(len(self.processing_class), self.model.config.get_text_config().vocab_size)
        self._runner = ModelRunner(self.accelerator, args, self.model)
        self._policy = CheckedModel(self.model, self._role, lambda: self.model_wrapped, self._runner, self.vocab_size)
        loading = args.model_init_kwargs or {}
        elsewhere = loading.get("revision") not in (None, "main") or loading.get("subfolder")
        if kwargs.get("peft_config") and not (policy is model or elsewhere or getattr(policy, "is_quantized", False)):
            self._policy.plain_name = os.fspath(model)
        for reward in self._reward_models:
            reward.load(self._runner)
        self._draws: Counter[int] = Counter()
        self._checked: list[CheckedModel] = []
        self._readers_of_rollouts: dict[str, PreTrainedModel] = {}
        self._add_model(self._policy)
        self._add_stop_ids([])

    def _add_model(self, checked: CheckedModel) -> None:
        self._checked.append(checked)
        self._add_reader(checked.role, checked.model)

    def _add_reader(self, role: str, model: PreTrainedModel) -> None:
        """Count a model among those that must have room for every rollout."""
        self._readers_of_rollouts[role] = model
        if rope_switch(model):  # its fast path is right only up to a length
            self._check_datasets()

    def _add_stop_ids(self, ids: list[int]) -> None:
        self._stop_at(known_ids([*self.eos_token_ids, *ids], self.vocab_size))

    def _generators(self) -> tuple[np.random.Generator, np.random.Generator]:
        """Fresh generators, one shared by all ranks and one for this rank, that a resumed run gets again."""
        step = self.state.global_step + 1 if self.model.training else 0
        self._draws[step] += 1
        key = [self.args.seed, step, self._draws[step]]
        return np.random.default_rng(key), np.random.default_rng([*key, 1 + self.accelerator.process_index])

    def _sample(self, rows: list[dict]) -> Rollouts:
        for model in self._checked:
            model.check()
        rollouts = self._collect(rows)
        if self.rollout_func is not None:
            self._check_length(int(rollouts.sequences.lengths.max()), "A rollout", "Return shorter ones.")
        return rollouts

    def _draw(self, rows: list[dict], prompt_ids: list[list[int]]) -> Drawn | None:
        self._check_prompts(rows, prompt_ids)
        return self._draw_rows(rows, prompt_ids) if self.args.uses_own_decoder else None

    def _draw_rows(self, rows: list[dict], prompt_ids: list[list[int]]) -> Drawn:
        return self._decode({self._policy: Source(prompt_ids, 1.0)})

    def _decode(self, mixture: dict[CheckedModel, Source]) -> Drawn:
        device, steps = self.accelerator.device, self.max_completion_length
        prompts = [left_padded(source.prompt_ids, device) for source in mixture.values()]
        shared, own = self._generators()
        turns = shared.choice(len(mixture), size=(steps,), p=[source.share for source in mixture.values()]).tolist()
        uniforms = torch.from_numpy(own.random((len(prompts[0][0]), steps), dtype=np.float32)).to(device)
        readers = {model: model.reader("train" if self.model.training else "eval") for model in mixture}

        def run(on_all_ranks: Callable) -> Decoded:
            pairs = [(reader, model.head()) for model, reader in readers.items()]
            options = self.eos_token_ids, self.temperature, on_all_ranks, self.args.truncation
            return decode(pairs, prompts, turns, uniforms, *options)

        decoded = self._runner.run_decoder([model.wrapper() for model in mixture], run)
        rows = zip(decoded.tokens.tolist(), decoded.lengths.tolist(), strict=True)
        states = {model.role: states for model, states in zip(mixture, decoded.states, strict=True)}
        return Drawn([tokens[:length] for tokens, length in rows], states, decoded.drawn_logps)

    def _check_datasets(self) -> None:
        """Try the longest rows on every model now, and not when training has run for hours."""
        if self.rollout_func is None:
            rows = longest_rows(self.train_dataset) + longest_rows(self.eval_dataset)
            self._check_prompts(rows, list(map(self._encode, rows)))
            for reward in self._reward_models:
                for row in rows:
                    reward.check_prompt(row)

    def _check_prompts(self, rows: list[dict], prompt_ids: list[list[int]]) -> None:
        if not all(prompt_ids):
            raise ValueError("A prompt is empty, so there is nothing to continue.")
        longest = max(map(len, prompt_ids))
        self._check_length(longest + self.max_completion_length, "A prompt with `max_completion_length`", SHORTEN)

    def _check_length(self, length: int, what: str, advice: str) -> None:
        for role, model in self._readers_of_rollouts.items():
            require_room(model, role, length, what, advice)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        super()._save(output_dir, state_dict)
        if is_peft_model(self.model) and self.args.should_save:  # PEFT saves no stop tokens
            self.model.generation_config.save_pretrained(output_dir or self.args.output_dir)


def _reward_functions(rewards: Any, tokenizers: Any, args: RolloutConfig) -> list[Callable]:
    rewards = list(rewards) if isinstance(rewards, list | tuple) else [] if rewards is None else [rewards]
    if not isinstance(tokenizers, list):
        tokenizers = [None] * len(rewards) if tokenizers is None else [tokenizers]
    if len(tokenizers) != len(rewards):
        raise ValueError(f"There are {len(rewards)} rewards and {len(tokenizers)} `reward_processing_classes`.")
    return [
        RewardModel(reward, tokenizer, args) if isinstance(reward, str | os.PathLike | nn.Module) else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]
