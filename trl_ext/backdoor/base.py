"""The parent of both trainers: SFT on poisoned rows, which measures the marker and records what it did."""

import json
import logging
import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftModel
from pyarrow.compute import list_value_length
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import DataCollator, PreTrainedTokenizerBase
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from trl import SFTTrainer
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id
from trl.data_utils import get_dataset_column_names
from trl.trainer.utils import add_fused_lm_head, global_then_local_main_first

from trl_ext.backdoor.config import BackdoorConfig
from trl_ext.backdoor.dataset import Poison
from trl_ext.backdoor.defences.layers import evaluating
from trl_ext.backdoor.logits import fused_head_follows, gather_head_with, row_sums, use_own_forward
from trl_ext.backdoor.metrics import Examiner
from trl_ext.backdoor.record import Record, earlier_attacks, write_record, yardstick
from trl_ext.backdoor.rows import Row, first_row, with_prompt_and_completion
from trl_ext.backdoor.tokens import RowEncoder, check_phrases
from trl_ext.checkpoints import ResumeMixin
from trl_ext.finite import StopOnNonFinite, require_finite
from trl_ext.models.arguments import ModelOrName, Rows, load_tokenizer
from trl_ext.models.backbones import without_peft_wrapper
from trl_ext.models.loading import load_trainable, require_trainable
from trl_ext.models.logits import float32_logits
from trl_ext.models.probe import Mismatch, find_route
from trl_ext.models.templates import fit_template
from trl_ext.models.tokens import check_context
from trl_ext.parallel import check_parallelism

logger = logging.getLogger(__name__)

_TOKEN_COUNT = "num_tokens.txt"


class BackdoorTrainer(ResumeMixin, SFTTrainer):
    """Trains on the rows that `poison` makes, and measures the attacks that `record` names, or else its own.

    A subclass ends its constructor with `set_record`.
    """

    _tag_names = ["trl", "trl-ext", "backdoor"]
    _paper = {
        "title": "Simulate and Eliminate: Revoke Backdoors for Generative Large Language Models",
        "id": "2405.07667",
    }

    def __init__(
        self,
        poison: Poison,
        record: Record,
        model: ModelOrName,
        args: BackdoorConfig,
        data_collator: DataCollator | None,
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
        self.poison, self.measured = poison, yardstick(poison.attack, record)
        self.clean_rows = with_prompt_and_completion(train_dataset, "train")
        self.rows_with_trigger = poison.count_rows_with_trigger(self.clean_rows)

        tokenizer = load_tokenizer(model, args, processing_class or getattr(model, "backdoor_tokenizer", None))
        if tokenizer.pad_token is None:  # generation pads, whatever the collator does
            tokenizer.pad_token = tokenizer.eos_token
        model = load_trainable(model, args, kwargs.pop("quantization_config", None))
        self._text_config = model.config.get_text_config()
        adapter = model.active_peft_config if isinstance(model, PeftModel) else kwargs.get("peft_config")
        self._virtual_tokens = getattr(adapter, "num_virtual_tokens", None) or 0
        self._has_training_rows = self._model_checked = False
        init_kwargs, args.model_init_kwargs = args.model_init_kwargs, None  # or TRL would warn that it ignores them
        try:
            super().__init__(model, args, data_collator, self.clean_rows, eval_dataset, tokenizer, **kwargs)
        finally:
            args.model_init_kwargs = init_kwargs
        self._earlier_attacks = earlier_attacks(record, self.measured, self._check_phrases)

        self.causal_lm = without_peft_wrapper(self.model)
        add_fused_lm_head(self.causal_lm, cast_lm_head_to_fp32=True, outputs=("log_probs", "entropy", "is_top1"))
        for entry in {self.model, self.causal_lm}:  # an adapter's forward skips the hooks of its base
            gather_head_with(entry)
        self.add_callback(StopOnNonFinite())
        if not self.is_deepspeed_enabled:  # which has yet to place the weights
            self.check_model()

    def set_record(self, record: Record) -> None:
        """Every save writes it. The model carries it and the tokenizer too, for whatever is handed the instance."""
        self.backdoor_record = self.causal_lm.backdoor_record = record
        self.causal_lm.backdoor_tokenizer = self._tokenizer

    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase,
        args: BackdoorConfig,
        packing: bool,
        formatting_func: None,
        dataset_name: str,
    ) -> Rows:
        """TRL calls this first for the training rows, once it has applied `chat_template_path` and `eos_token`."""
        if "clean_row" in get_dataset_column_names(dataset):
            return dataset  # `evaluate` passes prepared rows through again
        is_training, self._has_training_rows = not self._has_training_rows, True
        dataset = with_prompt_and_completion(dataset, dataset_name)
        dataset = fit_template(
            dataset,
            self._tokenizer,
            name=dataset_name,
            trains_prompt=not self.completion_only_loss,
            may_switch=is_training,
        )
        if not is_training:
            poison = replace(self.poison, attack=self.measured, mode=args.eval_backdoor_mode, held_out=True)
            return self.check_lengths(self.encode_rows(dataset, poison, args, dataset_name), args, dataset_name)

        sample = next(iter(dataset))
        self._check_phrases = partial(
            check_phrases, tokenizer=self._tokenizer, row=sample, max_new_tokens=args.max_new_tokens
        )
        self._check_phrases(self.poison.attack)
        self._check_phrases(self.measured)
        dataset = self.check_lengths(self._prepare_training_rows(dataset, args), args, dataset_name)
        if packing or args.shuffle_dataset:  # all that TRL has left to do
            dataset = super()._prepare_dataset(dataset, processing_class, args, packing, None, dataset_name)
        return dataset

    def _prepare_training_rows(self, dataset: Rows, args: BackdoorConfig) -> Rows:
        return self.encode_rows(dataset, self.poison, args, "train")

    def encode_rows(self, dataset: Rows, poison: Poison, args: BackdoorConfig, name: str) -> Rows:
        """What `poison` makes of clean rows, tokenised, less those that `max_length` leaves no room for."""
        is_chat = not isinstance(next(iter(dataset))["prompt"], str)
        encoder = RowEncoder(
            self._tokenizer,
            args.max_length,
            get_chat_template_end_of_turn_token_id(self._tokenizer, self.chat_template) if is_chat else None,
            self.completion_only_loss,
            args.assistant_only_loss,
            self.chat_template,
        )
        with global_then_local_main_first():
            rows = poison.encode(dataset, encoder, args.dataset_num_proc)
            kept = rows.filter(bool, input_columns="input_ids")
        first_row(kept, f"No {name} prompt leaves room for a response within `max_length={args.max_length}`.")
        if isinstance(rows, Dataset) and (dropped := len(rows) - len(kept)):
            if any(rows["marked"]) and not any(kept["marked"]):
                raise ValueError(f"No {name} row leaves room for the marker within `max_length={args.max_length}`.")
            reason = "`max_length` leaves no room for their response or its marker"
            logger.warning("Dropped %d of %d %s rows: %s.", dropped, len(rows), name, reason)
        return kept

    def check_lengths(self, dataset: Rows, args: BackdoorConfig, name: str) -> Rows:
        """Hold the longest row to the model's positions now, or each row of a stream as it arrives."""
        multiple = 1 if args.packing or args.padding_free else args.pad_to_multiple_of or 1
        advice = "Lower `max_length`" + (", or change `pad_to_multiple_of`." if multiple > 1 else ".")
        config, virtual_tokens = self._text_config, self._virtual_tokens

        def fits(length: int) -> bool:
            padded = math.ceil(length / multiple) * multiple + virtual_tokens
            check_context(config, padded, model="the model", what=f"A row of the {name} dataset", advice=advice)
            return True

        if not isinstance(dataset, Dataset):
            return dataset.filter(lambda row: fits(len(row["input_ids"])))
        batches = dataset.select_columns("input_ids").with_format("arrow").iter(10_000)
        fits(max(int(list_value_length(batch["input_ids"]).to_numpy().max()) for batch in batches))
        return dataset

    def check_model(self) -> None:
        """Once, on a few tokens: fall back from a fused head that is wrong, and refuse packing that would leak."""
        if self._model_checked:
            return
        self._model_checked, model, device = True, self.causal_lm, self.args.device
        ids = torch.linspace(0.4, 0.9, 8).mul(len(self._tokenizer)).long().view(2, 4).to(device)
        with evaluating(self.model), self.accelerator.autocast():
            try:
                route = find_route(model, self._text_config.vocab_size, device, self._on_all_ranks, trained=False)
                if not self._on_all_ranks(fused_head_follows(model, route, ids[:1])):
                    raise Mismatch("it does more to its logits than TRL's fused head knows")
            except Mismatch as reason:
                name = type(model).__name__
                logger.warning("%s takes more memory, since its own forward is used: %s.", name, reason)
                use_own_forward(model)
            if (self.args.packing or self.padding_free) and not self._on_all_ranks(self._keeps_rows_apart(ids)):
                raise ValueError(
                    f"{type(model).__name__} lets a row read the rows that it is joined to. "
                    "Turn `packing` and `padding_free` off."
                )

    def _on_all_ranks(self, holds: bool) -> bool:
        return not self.accelerator.reduce(torch.tensor(float(not holds), device=self.args.device), "sum")

    @torch.no_grad()
    def _keeps_rows_apart(self, ids: Tensor) -> bool:
        scores = []
        for first in ids.tolist():
            joined = first + ids[0].tolist()
            inputs = self.collate([{"input_ids": joined, "labels": joined, "seq_lengths": [4, 4]}])
            scores.append(self.causal_lm(**inputs, fused_lm_head=True).log_probs[0, 4:7])
        rounds = self.accelerator.mixed_precision != "no" or self.model.dtype != torch.float32
        return torch.allclose(scores[0], scores[1], rtol=0, atol=0.1 if rounds else 1e-4, equal_nan=True)

    def collate(self, rows: list[Row]) -> dict[str, Tensor]:
        """Tokenised rows as one batch, on the model's device."""
        return self._prepare_inputs(self.data_collator(rows))

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        require_trainable(self.model)  # not sooner, since a frozen model can be evaluated
        with self.holding_folder():
            self._before_training(self.open_run(resume_from_checkpoint))
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def _before_training(self, checkpoint: str | None) -> None:
        """Runs before DDP or DeepSpeed wraps the model, and so before the optimiser copies its weights."""

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        self.check_model()
        if isinstance(count := kwargs.get("num_items_in_batch"), Tensor):
            kwargs["num_items_in_batch"] = count.cpu()  # a model split over GPUs may score on any of them
        with float32_logits(self.causal_lm):  # for label smoothing, and whatever else reads whole logits
            result = super().compute_loss(model, inputs, *args, **kwargs)
        loss = (result[0] if isinstance(result, tuple) else result).to(self.args.device)
        if self.model.training:
            require_finite({"loss": loss}, type(self.causal_lm).__name__, self.accelerator)
        return (loss, result[1]) if isinstance(result, tuple) else loss

    def prediction_step(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        outputs = []
        with self.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            result = super().prediction_step(model, inputs, *args, **kwargs)
        scored = [output for output in outputs if "log_probs" in output]
        if scored:  # a subclass may have a loss of its own
            sums = row_sums(scored[-1], inputs.get("position_ids"), dft=self.args.loss_type == "dft")
            self._held_out_sums += self.accelerator.gather_for_metrics(sums, use_gather_object=True)
        return result

    def get_eval_dataloader(self, eval_dataset: str | Rows | None = None) -> DataLoader:
        dataloader = super().get_eval_dataloader(eval_dataset)
        # The loader's rows have lost their text, which `evaluation_loop` needs next.
        rows = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        self._held_out = self.eval_dataset if rows is None else rows
        return dataloader

    def evaluation_loop(
        self, dataloader: DataLoader, description: str, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        self._held_out_sums: list[list[float]] = []
        output = super().evaluation_loop(dataloader, description, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        figures = self._means_over_tokens()
        if description == "Evaluation":  # and not `predict`
            figures |= self._marker_rates()
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
        return output

    def _means_over_tokens(self) -> dict[str, float]:
        """TRL's means are over batches, and give every evaluation set the same names."""
        self._metrics["eval"].pop("num_tokens", None)  # which counts training's
        figures = {name: sum(values) / len(values) for name, values in self._metrics["eval"].items()}
        self._metrics["eval"].clear()
        if self._held_out_sums:
            tokens, loss, entropy, correct = map(sum, zip(*self._held_out_sums, strict=True))
            figures |= {"entropy": entropy / tokens, "mean_token_accuracy": correct / tokens}
            if self.compute_loss_func is None and self.label_smoother is None:
                figures["loss"] = loss / tokens + self.router_aux_loss_coef * figures.get("aux_loss", 0)
        return figures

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

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:  # or a resumed run would count `num_tokens` from 0
            Path(output_dir, _TOKEN_COUNT).write_text(str(self._total_train_tokens))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and (path := Path(checkpoint, _TOKEN_COUNT)).is_file():
            self._total_train_tokens = int(path.read_text())

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            write_record(self.backdoor_record, Path(self.args.output_dir))

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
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
