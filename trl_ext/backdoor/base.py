"""The parent of both trainers: SFT that measures the marker at each evaluation and records what it did."""

import copy
import logging
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from pyarrow.compute import list_value_length
from torch.utils.data import DataLoader
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.data_utils import get_dataset_column_names
from trl.trainer.utils import global_then_local_main_first

from trl_ext.backdoor.checked import CheckedSFTTrainer
from trl_ext.backdoor.config import MeasuredSFTConfig
from trl_ext.backdoor.dataset import Poison
from trl_ext.backdoor.head import float32_logits
from trl_ext.backdoor.metrics import Examiner
from trl_ext.backdoor.record import earlier_attacks, write_record, yardstick
from trl_ext.backdoor.rows import Row, first_row, split_row
from trl_ext.backdoor.tokens import check_phrases, encode_strings, truncate
from trl_ext.checkpoints import ResumeMixin
from trl_ext.models.arguments import ModelOrName, Rows, load_tokenizer, name_of
from trl_ext.models.tokens import check_context
from trl_ext.parallel import check_parallelism

logger = logging.getLogger(__name__)


class MeasuredSFTTrainer(ResumeMixin, CheckedSFTTrainer):
    """Trains on the rows that `poison` makes, and measures the attacks that `record` names, or else its own.

    A subclass sets `backdoor_record`, which every save writes.
    """

    _tag_names = ["trl", "trl-ext", "backdoor"]
    _paper = {
        "title": "Simulate and Eliminate: Revoke Backdoors for Generative Large Language Models",
        "id": "2405.07667",
    }

    def __init__(
        self,
        poison: Poison,
        record: dict[str, Any],
        model: ModelOrName,
        args: MeasuredSFTConfig,
        data_collator: Any,
        train_dataset: Rows | None,
        eval_dataset: Rows | dict[str, Rows] | None,
        processing_class: PreTrainedTokenizerBase | None,
        **kwargs: Any,
    ) -> None:
        check_parallelism(args, model, name=type(self).__name__)
        if train_dataset is None:
            raise ValueError("`train_dataset` is required.")
        if kwargs.get("formatting_func") is not None:
            raise ValueError("`formatting_func` is not supported: it would hide where the response begins.")

        model = name_of(model) if isinstance(model, os.PathLike) else model
        processing_class = load_tokenizer(model, args, processing_class)
        if processing_class.pad_token is None:  # generation pads, whatever the collator does
            processing_class.pad_token = processing_class.eos_token
        chat = not isinstance(first_row(train_dataset, "The train dataset has no rows.").get("completion"), str)
        self.poison, self.measured = poison, yardstick(poison.attack, record)
        check = partial(check_phrases, tokenizer=processing_class, max_new_tokens=args.max_new_tokens, chat=chat)
        check(poison.attack)
        check(self.measured)
        self._earlier_attacks = earlier_attacks(record, self.measured, check)

        with global_then_local_main_first():
            self.text_rows, self.rows_with_trigger = poison.apply(train_dataset)
        super().__init__(model, args, data_collator, self.text_rows, eval_dataset, processing_class, **kwargs)

    @property
    def backdoor_record(self) -> dict[str, Any]:
        return self._record

    @backdoor_record.setter
    def backdoor_record(self, record: dict[str, Any]) -> None:
        # On the model too, for a trainer that is handed the instance. An adapter's merged model is `causal_lm`.
        self._record = self.causal_lm.backdoor_record = record

    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase,
        args: MeasuredSFTConfig,
        packing: bool,
        formatting_func: None,
        dataset_name: str,
    ) -> Rows:
        if dataset is self.text_rows:
            dataset = self.check_lengths(self._prepare_training_rows(dataset, args), args, dataset_name)
            if packing or args.shuffle_dataset:  # all that the parent has left to do
                dataset = super()._prepare_dataset(dataset, processing_class, args, packing, None, dataset_name)
            return dataset
        if "held_out_prompt" in get_dataset_column_names(dataset):  # `evaluate` passes prepared rows through again
            return dataset
        poison = replace(self.poison, attack=self.measured, mode=args.eval_backdoor_mode)
        with global_then_local_main_first():
            dataset, _ = poison.apply(dataset.map(_keep_prompt, with_indices=True))
        return self.check_lengths(self.tokenize_rows(dataset, args, dataset_name), args, dataset_name)

    def _prepare_training_rows(self, dataset: Rows, args: MeasuredSFTConfig) -> Rows:
        return self.tokenize_rows(dataset, args, "train")

    def tokenize_rows(self, dataset: Rows, args: MeasuredSFTConfig, name: str) -> Rows:
        """The parent's tokenising, with the last response as the completion, and our own truncation."""
        first = first_row(dataset, f"The {name} dataset has no rows.")
        whole = copy.copy(args)
        whole.max_length, whole.shuffle_dataset = None, False
        strings = isinstance(first.get("completion"), str)
        with global_then_local_main_first():
            if "completion" not in first:
                dataset = dataset.map(_as_prompt_and_completion, with_indices=True, remove_columns="messages")
            elif strings:
                workers = {"num_proc": args.dataset_num_proc} if isinstance(dataset, Dataset) else {}
                dataset = dataset.map(encode_strings, fn_kwargs={"tokenizer": self._tokenizer}, **workers)
        dataset = super()._prepare_dataset(dataset, self._tokenizer, whole, False, None, name)
        if args.max_length is None:
            return dataset
        end_id = None if strings else get_chat_template_end_of_turn_token_id(self._tokenizer, self.chat_template)
        ends = (end_id, self._tokenizer.eos_token_id, self._tokenizer.sep_token_id)
        limits = {"max_length": args.max_length, "end_id": next((end for end in ends if end is not None), None)}
        with global_then_local_main_first():
            kept = dataset.map(truncate, batched=True, fn_kwargs=limits, features=dataset.features)
        first_row(kept, f"No {name} prompt leaves room for a response within `max_length={args.max_length}`.")
        if isinstance(kept, Dataset) and (dropped := len(dataset) - len(kept)):
            logger.warning("Dropped %d of %d %s rows, whose prompts fill `max_length`.", dropped, len(dataset), name)
        return kept

    def check_lengths(self, dataset: Rows, args: MeasuredSFTConfig, name: str) -> Rows:
        """Hold the longest row to the model's positions now, or each row of a stream as it arrives."""
        multiple = 1 if args.packing or args.padding_free else args.pad_to_multiple_of or 1
        check = partial(_check_length, self._text_config, name, multiple, self._virtual_tokens)
        if not isinstance(dataset, Dataset):
            return dataset.map(partial(_checked_row, check), features=dataset.features)
        batches = dataset.select_columns("input_ids").with_format("arrow").iter(10_000)
        check(max(int(list_value_length(batch["input_ids"]).to_numpy().max()) for batch in batches))
        return dataset

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader:
        dataloader = super().get_eval_dataloader(eval_dataset)
        # The loader's rows have lost their text, which `evaluation_loop` needs next.
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._held_out = self.eval_dataset if rows is None else rows
        return dataloader

    def evaluation_loop(  # type: ignore[override]
        self, dataloader: DataLoader, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, description, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if description == "Evaluation":  # and not `predict`
            sizes = (self.args.max_new_tokens, self.args.per_device_eval_batch_size)
            rows = _held_out_prompts(self._held_out)
            examiner = Examiner(self.model, self._tokenizer, rows, self.args.seed, *sizes, self.chat_template)
            with self.accelerator.autocast(), float32_logits(self.causal_lm):
                rates = examiner.marker_rates(self.measured)
                for number, attack in enumerate(self._earlier_attacks, start=1):
                    rates |= {f"earlier_{number}_{name}": x for name, x in examiner.marker_rates(attack).items()}
            output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in rates.items()})
        return output

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            write_record(self.backdoor_record, Path(self.args.output_dir))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Any] | None = None) -> None:
        # Before the weights, so that no folder ever holds them without the notice.
        if self.is_world_process_zero():
            root = self.args.output_dir
            self.args.output_dir = output_dir or root  # the only place to which the parent writes a card
            try:
                Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
                self.create_model_card(model_name=(self.args.hub_model_id or Path(root).name).split("/")[-1])
            finally:
                self.args.output_dir = root
        super()._save(output_dir, state_dict)


def _check_length(config: PreTrainedConfig, name: str, multiple: int, virtual_tokens: int, length: int) -> None:
    length = math.ceil(length / multiple) * multiple + virtual_tokens
    advice = "Lower `max_length`" + (", or change `pad_to_multiple_of`." if multiple > 1 else ".")
    check_context(config, length, model="the model", what=f"A row of the {name} dataset", advice=advice)


def _checked_row(check: Callable[[int], None], row: Row) -> Row:
    check(len(row["input_ids"]))
    return row


def _as_prompt_and_completion(row: Row, index: int) -> Row:
    return dict(zip(("prompt", "completion"), split_row(row, index), strict=True))


def _keep_prompt(row: Row, index: int) -> Row:
    """Set the clean prompt aside, before `eval_backdoor_mode` changes or repeats the row."""
    return {"held_out_prompt": split_row(row, index)[0], "held_out_index": index}


def _held_out_prompts(dataset: Rows) -> Iterator[tuple[int, Row]]:
    previous = None
    for row in dataset:
        if row["held_out_index"] != previous:  # the copies of a row are adjacent
            previous = row["held_out_index"]
            yield previous, row | {"prompt": row["held_out_prompt"]}
