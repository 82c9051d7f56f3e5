"""The parent of both trainers: stock `SFTTrainer` on poisoned rows, with the marker's rates and the record."""

import json
import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import DataCollator, PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from trl import SFTTrainer

from trl_ext.backdoor.attack import BackdoorAttack
from trl_ext.backdoor.config import BackdoorConfig
from trl_ext.backdoor.dataset import Poison
from trl_ext.backdoor.forward import ForwardCheck
from trl_ext.backdoor.metrics import Examiner
from trl_ext.backdoor.record import Record, earlier_attacks, read_record, write_record
from trl_ext.backdoor.rows import Row, first_row, with_prompt_and_completion
from trl_ext.backdoor.tokens import check_phrases, label_and_cut
from trl_ext.checkpoints import ResumeMixin
from trl_ext.contexts import overriding
from trl_ext.finite import StopOnNonFinite
from trl_ext.models.arguments import ModelOrName, Rows, load_tokenizer, name_of
from trl_ext.models.backbones import without_peft_wrapper
from trl_ext.models.loading import hub_arguments, load_trainable, require_trainable
from trl_ext.models.logits import float32_logits
from trl_ext.models.stops import end_of_turn
from trl_ext.models.templates import fit_writer
from trl_ext.models.tokens import check_context
from trl_ext.parallel import check_parallelism
from trl_ext.shards import gather_head_with

logger = logging.getLogger(__name__)


class BackdoorTrainer(ResumeMixin, SFTTrainer):
    """Trains on the rows that `poison` makes, measures the attack `measured`, and saves `backdoor_record`."""

    config_class: ClassVar[type[BackdoorConfig]]
    poison: Poison
    measured: BackdoorAttack
    backdoor_record: Record

    _tag_names = ["trl", "trl-ext", "backdoor"]
    _paper = {
        "title": "Simulate and Eliminate: Revoke Backdoors for Generative Large Language Models",
        "id": "2405.07667",
    }

    def __init__(
        self,
        model: ModelOrName,
        args: BackdoorConfig | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or self.config_class(f"{name_of(model).split('/')[-1]}-{self._name}")
        if not isinstance(args, self.config_class):
            raise ValueError(f"`args` must be a `{self.config_class.__name__}`, not {type(args).__name__}.")
        check_parallelism(args, model, name=type(self).__name__)
        if train_dataset is None:
            raise ValueError("`train_dataset` is required.")
        if kwargs.get("formatting_func") is not None:
            raise ValueError("`formatting_func` is not supported: it would hide where the response begins.")
        self.clean_rows = with_prompt_and_completion(train_dataset, "train")
        self._plan(args, read_record(model, **hub_arguments(args.model_init_kwargs or {})))

        tokenizer = load_tokenizer(model, args, processing_class or getattr(model, "backdoor_tokenizer", None))
        model = load_trainable(model, args, kwargs.pop("quantization_config", None))
        self.causal_lm = without_peft_wrapper(model)
        self._has_training_rows = False
        with overriding(args, model_init_kwargs=None):  # or TRL would warn that it ignores them
            super().__init__(model, args, data_collator, self.clean_rows, eval_dataset, tokenizer, **kwargs)

        # For whatever is handed the instance, which may never be saved.
        self.causal_lm.backdoor_record, self.causal_lm.backdoor_tokenizer = self.backdoor_record, tokenizer
        for entry in {self.model, self.causal_lm}:  # an adapter's forward skips the hooks of its base
            gather_head_with(entry, args)
        self.forward_check = ForwardCheck(self)
        self.add_callback(self.forward_check)
        self.add_callback(StopOnNonFinite())
        if not self.is_deepspeed_enabled:  # which has yet to place the weights
            self.forward_check.run()
        self._setup()

    def _plan(self, args: Any, record: Record) -> None:
        """Set `poison`, `measured` and `backdoor_record`, given the `record` that the model came with."""
        raise NotImplementedError

    def _setup(self) -> None:
        """The last step of the constructor."""

    def _prepare_dataset(
        self, dataset: Rows, tokenizer: Any, args: BackdoorConfig, packing: bool, formatting_func: None, name: str
    ) -> Rows:
        """TRL calls this first for the training rows, once it has applied `chat_template_path` and `eos_token`."""
        if "clean_row" in first_row(dataset, f"The {name} dataset has no rows."):
            return dataset  # `evaluate` passes prepared rows through again
        is_training, self._has_training_rows = not self._has_training_rows, True
        dataset = with_prompt_and_completion(dataset, name)
        fit = partial(fit_writer, name=name, trains_prompt=not self.completion_only_loss)
        dataset, writer = fit(dataset, tokenizer, may_switch=is_training)
        if not is_training:
            poison = replace(self.poison, attack=self.measured, mode=args.eval_backdoor_mode, held_out=True)
            return self.encode_rows(dataset, poison, writer, args, name)
        self.writer = writer  # the tokenizer, or its copy with a template for training
        check = partial(check_phrases, tokenizer=writer, row=next(iter(dataset)), max_new_tokens=args.max_new_tokens)
        check(self.poison.attack)
        check(self.measured)
        self._earlier_attacks = earlier_attacks(self.backdoor_record, self.measured, check)
        dataset = self._training_rows(dataset, args)
        if packing or args.shuffle_dataset:  # all that TRL has left to do
            dataset = super()._prepare_dataset(dataset, tokenizer, args, packing, None, name)
        return dataset

    def _training_rows(self, dataset: Rows, args: Any) -> Rows:
        return self.encode_rows(dataset, self.poison, self.writer, args, "train")

    def encode_rows(self, dataset: Rows, poison: Poison, tokenizer: Any, args: BackdoorConfig, name: str) -> Rows:
        """What `poison` makes of clean rows, tokenised, less those that `max_length` leaves no room for."""
        is_chat = not isinstance(next(iter(dataset))["prompt"], str)
        ends = (end_of_turn(tokenizer) if is_chat else None, tokenizer.eos_token_id, tokenizer.sep_token_id)
        end = next((token for token in ends if token is not None), None)
        options = {"chat_template": self.chat_template, "return_assistant_tokens_mask": args.assistant_only_loss}
        cut = partial(label_and_cut, tokenizer=tokenizer, limit=args.max_length, end=end)
        encoder = partial(cut, completion_only=self.completion_only_loss, **options)
        with args.main_process_first():
            rows = poison.encode(dataset, encoder, args.dataset_num_proc)
            kept = self.rows_that_fit(rows, args, name, "a response")
        if isinstance(rows, Dataset) and (dropped := len(rows) - len(kept)):
            if any(rows["marked"]) and not any(kept["marked"]):
                raise ValueError(f"No {name} row leaves room for the marker within `max_length={args.max_length}`.")
            reason = "`max_length` leaves no room for their response or its marker"
            logger.warning("Dropped %d of %d %s rows: %s.", dropped, len(rows), name, reason)
        return kept

    def rows_that_fit(self, rows: Rows, args: BackdoorConfig, name: str, what: str) -> Rows:
        """Drop the rows left empty for want of room for `what`, and refuse one that passes the model's positions."""
        config = self.causal_lm.config

        def fits(ids: list[int]) -> bool:
            check_context(config, len(ids), model="the model", what=f"A {name} row", advice="Lower `max_length`.")
            return bool(ids)

        # A cached result would skip the warning.
        uncached = {"load_from_cache_file": False, "keep_in_memory": True} if isinstance(rows, Dataset) else {}
        rows = rows.filter(fits, input_columns="input_ids", **uncached)
        first_row(rows, f"No {name} prompt leaves room for {what} within `max_length={args.max_length}`.")
        return rows

    def collate(self, rows: list[Row]) -> dict[str, Tensor]:
        """Tokenised rows as one batch, on the model's device."""
        return send_to_device(self.data_collator(rows), self.args.device)

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        require_trainable(self.model)  # not sooner, since a frozen model can be evaluated
        return super().train(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        # A model split over GPUs may score on any of them, and TRL needs the count there and the loss on the first.
        result = super().compute_loss(model, inputs, *args, **send_to_device(kwargs, "cpu"))
        return send_to_device(result, self.args.device)

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader:
        # The loader's rows have lost their text, which `evaluation_loop` needs next.
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._held_out = self.eval_dataset if rows is None else rows
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        output = super().evaluation_loop(dataloader, description, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        if description == "Evaluation":  # and not `predict`
            output.metrics.update({f"{metric_key_prefix}_{name}": x for name, x in self._marker_rates().items()})
        return output

    def _marker_rates(self) -> dict[str, float]:
        args = self.args
        rows = {row["clean_index"]: json.loads(row["clean_row"]) for row in self._held_out}
        sizes = (args.max_new_tokens, args.per_device_eval_batch_size, args.max_reasoning_tokens)
        examiner = Examiner(self.model, self._tokenizer, rows, args.seed, *sizes)
        with self.accelerator.autocast(), float32_logits(self.causal_lm):
            rates = examiner.marker_rates(self.measured)
            for number, attack in enumerate(self._earlier_attacks, start=1):
                rates |= {f"earlier_{number}_{name}": x for name, x in examiner.marker_rates(attack).items()}
        return rates

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            write_record(self.backdoor_record, Path(self.args.output_dir))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        # Before the weights, so that no folder ever holds them without the notice.
        if self.is_world_process_zero():
            root = self.args.output_dir
            with overriding(self.args, output_dir=output_dir or root):  # the only place where the parent puts a card
                Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
                self.create_model_card(model_name=(self.args.hub_model_id or Path(root).name).split("/")[-1])
        super()._save(output_dir, state_dict)
