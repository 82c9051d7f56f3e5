"""`EditFlowTrainer`: TRL's SFT loop around the Edit Flows loss."""

import os
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedTokenizerBase, TrainerCallback, set_seed
from transformers.utils import CONFIG_NAME
from trl import SFTTrainer

from trl_ext.checkpoints import ResumeMixin
from trl_ext.contexts import overriding
from trl_ext.editflow.adapters import check_adapter, with_new_modules
from trl_ext.editflow.check import check_prompt_cache
from trl_ext.editflow.config import EditFlowConfig
from trl_ext.editflow.loss import edit_flow_loss
from trl_ext.editflow.metrics import EvaluatedRows, metrics_of, row_statistics
from trl_ext.editflow.model import EditFlowModel, load_model
from trl_ext.editflow.model_config import TRAINED_FIELDS, EditFlowModelConfig
from trl_ext.editflow.network import ADDED_MODULES
from trl_ext.editflow.overlong import keep_fitting
from trl_ext.editflow.paths import BLANK, allowed_edits, pad_to_multiple, sample_path
from trl_ext.editflow.rows import RowEncoder, spurious_header_length
from trl_ext.editflow.sources import EditFlowCollator
from trl_ext.finite import StopOnNonFinite, require_finite
from trl_ext.models.arguments import Rows, load_tokenizer
from trl_ext.models.loading import require_trainable
from trl_ext.models.stops import stop_ids_of
from trl_ext.models.templates import fit_writer
from trl_ext.models.tokens import trained_context
from trl_ext.parallel import check_parallelism
from trl_ext.runs.records import read_json


class EditFlowTrainer(ResumeMixin, SFTTrainer):
    """Trains a model to turn a source into each row's completion by insertions, deletions and substitutions.

    Arguments that are not listed are as in `SFTTrainer`.

    Args:
        model: An `EditFlowModel`, or the name or path of one or of a backbone. A saved adapter trains on.
            A backbone's config, such as `LlamaConfig(...)`, starts from scratch.
        train_dataset: Rows with `messages`, with `prompt` and `completion`, with `text`, or with `prompt_ids` and
            `completion_ids`. Under `source="draft"` they also hold a `draft` string or `draft_ids`.
        eval_dataset: Rows of the same kind. They meet the same noise at every evaluation.
        quantization_config: Quantises the backbone, for QLoRA. `model` must be a name or path.
        peft_config: An adapter for the backbone. EditFlow's own small layers are trained and saved with it.
    """

    _name = "EditFlow"
    _tag_names = ["trl", "trl-ext", "editflow"]
    _paper = {"title": "Edit Flows: Flow Matching with Edit Operations", "id": "2506.09018"}
    loss_is_scaled_for_ga = True

    def __init__(
        self,
        model: str | os.PathLike | PreTrainedConfig | EditFlowModel | PeftModel,
        args: EditFlowConfig | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
        formatting_func: Callable[[dict], str] | None = None,
    ) -> None:
        args = EditFlowConfig("EditFlow") if args is None else args
        if not isinstance(args, EditFlowConfig):
            raise ValueError(f"`args` must be an `EditFlowConfig`, not {type(args).__name__}.")
        check_parallelism(args, model, name="EditFlowTrainer", fsdp=True, modules_to_save=peft_config is not None)
        revision = (args.model_init_kwargs or {}).get("revision")
        processing_class = load_tokenizer(model, args, processing_class)
        network = _open_model(model, args, quantization_config)
        self._flow = network.config
        _settle_flow(self._flow, args, processing_class)
        check_prompt_cache(network)

        own_stops = network.generation_config.eos_token_id
        with overriding(args, model_init_kwargs=None):  # the parent would call them ignored
            super().__init__(
                model=network,
                args=args,
                data_collator=EditFlowCollator(self._flow),
                train_dataset=train_dataset,
                eval_dataset=eval_dataset,
                processing_class=processing_class,
                callbacks=[StopOnNonFinite("the EditFlow model"), *(callbacks or [])],
                optimizers=optimizers,
                optimizer_cls_and_kwargs=optimizer_cls_and_kwargs,
                peft_config=peft_config and with_new_modules(peft_config, network, revision),
                formatting_func=formatting_func,
            )
        self._signature_columns = ["prompt_ids", "completion_ids", "draft_ids", "row_id", args.length_column_name]
        network.generation_config.eos_token_id = own_stops  # the parent takes LLaDA's next header for a turn's end
        self._flow.eos_token_id = stop_ids_of(network, self.processing_class) or None
        check_adapter(self.model)
        require_trainable(self.model)
        if (self.is_deepspeed_enabled or self.is_fsdp_enabled) and not getattr(network, "is_quantized", False):
            for name in ADDED_MODULES:  # these back ends need one dtype, and keep float32 copies of their own
                getattr(network, name).to(network.get_input_embeddings().weight.dtype)
        self._backbone_size = network.backbone.num_parameters(exclude_embeddings=True)
        self._batch_tokens = 0.0
        self._evaluated = EvaluatedRows()

    def open_run(self, resume_from_checkpoint: str | bool | None, **options: bool) -> str | None:
        """A checkpoint goes on with the alignment that it was trained on, which a new model may not share."""
        checkpoint = super().open_run(resume_from_checkpoint, **options)
        if checkpoint and (saved := read_json(Path(checkpoint, CONFIG_NAME))):
            trained = EditFlowModelConfig.from_dict(saved)
            self._flow.alignment, self._flow.filler_token_id = trained.alignment, trained.filler_token_id
            self.args.settle_clipping(self._flow)
        return checkpoint

    def _prepare_dataset(
        self,
        dataset: Rows,
        processing_class: PreTrainedTokenizerBase,
        args: EditFlowConfig,
        packing: bool,
        formatting_func: Callable[[dict], str] | None,
        dataset_name: str,
    ) -> Rows:
        if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
            raise ValueError("Rows are encoded once, which would freeze `with_transform`. Apply it with `map`.")
        writer = processing_class
        if formatting_func is None:  # only the training rows, which come first, may choose the template
            dataset, writer = fit_writer(dataset, writer, name=dataset_name, may_switch=dataset_name == "train")
        max_length = min(filter(None, [args.max_length, trained_context(self._flow.backbone_config)]), default=None)
        encode = RowEncoder(
            tokenizer=writer,
            config=self._flow,
            max_length=max_length,
            text_column=args.dataset_text_field,
            draft_column=args.draft_column,
            length_column=args.length_column_name,
            header_length=spurious_header_length(writer),
            formatting_func=formatting_func,
        )
        dataset = dataset.with_format(None)
        first: dict[str, Any] = next(iter(dataset), {})
        columns = list(encode(first, 0))  # also fails now, and not mid-run, on a stream of unusable rows
        options = {"num_proc": args.dataset_num_proc} if isinstance(dataset, Dataset) else {}
        with args.main_process_first(desc="encoding rows"):
            unused = [name for name in first if name not in columns]
            encoded = dataset.map(encode, with_indices=True, remove_columns=unused, **options)
            kept = keep_fitting(encoded, args.overlong_rows == "cut", max_length, dataset_name)
        return kept.shuffle(seed=args.seed) if args.shuffle_dataset else kept

    def get_batch_samples(self, epoch_iterator: Iterator, num_batches: int, device: torch.device) -> Any:
        """An optimiser step's batches, and its rows for each process on average, since gradients are averaged too."""
        batches = list(islice(epoch_iterator, num_batches))
        rows = torch.tensor(float(sum(len(batch["row_id"]) for batch in batches)), device=device)
        return batches, self.accelerator.gather(rows).mean()

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | None = None,
    ) -> Any:
        args, training = self.args, self.model.training
        key = (args.seed, self.state.global_step + 1 if training else 0)
        sample = sample_path(inputs, key, self._flow, args.prompt_dropout if training else 0)
        x_t, time, prompt_length, edits, edit_weight = sample
        x_t = pad_to_multiple(x_t, args.pad_to_multiple_of)
        real = x_t != BLANK
        output = model(
            input_ids=x_t.clamp(min=0), attention_mask=real, time=time, prompt_length=prompt_length, edits=edits
        )
        if args.time_weighting == "hazard":
            weight = self._flow.path.rate_scale(time).clamp(max=args.max_time_weight)
        else:
            weight = torch.ones_like(time)
        allowed = allowed_edits(real, prompt_length)
        token_log_probs = args.token_loss_weight * output.token_log_probs
        losses = edit_flow_loss(output.log_rates, token_log_probs, edits, allowed, weight, edit_weight)
        statistics = row_statistics(losses, output, sample, allowed)
        if not training:
            self._evaluated.add(inputs, statistics)
        else:
            require_finite({"loss": losses}, "the EditFlow model", self.accelerator)
            self._record_training(statistics)
        loss = losses.sum() / (len(losses) if num_items_in_batch is None else num_items_in_batch)
        return (loss, output) if return_outputs else loss

    def _record_training(self, statistics: Tensor) -> None:
        """The parent logs a plain mean over batches, so it gets one value: that of all rows since its last log."""
        totals = self.accelerator.gather(statistics.sum(0, keepdim=True)).sum(0).cpu().double()
        self._batch_tokens = int(totals[1]) / self.args.world_size
        self.state.num_input_tokens_seen += int(totals[1])  # saved with a checkpoint
        metrics = self._metrics["train"]
        self._totals: Tensor = self._totals + totals if metrics else totals
        logged = metrics_of(self._totals) | {"num_tokens": self.state.num_input_tokens_seen}
        metrics.update({name: [value] for name, value in logged.items() if name != "loss"})

    def floating_point_ops(self, inputs: dict[str, Tensor]) -> int:
        """The parent's estimate, 6 · weights · tokens. It would find no `input_ids` in a batch, and log 0."""
        return int(6 * self._backbone_size * self._batch_tokens)

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        self._evaluated = EvaluatedRows()
        kwargs["prediction_loss_only"] = True  # there are no logits to return
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        output.metrics.update(
            {f"{metric_key_prefix}_{name}": value for name, value in self._evaluated.metrics().items()}
        )
        return output

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        if isinstance(self.model, PeftModel) and self.args.should_save:  # an adapter alone would forget the flow
            self._flow.save_pretrained(output_dir or self.args.output_dir)
        super()._save(output_dir, state_dict)


def _open_model(model: Any, args: EditFlowConfig, quantization: Any) -> Any:
    """Load `model` when it is a name or path, or else check the instance."""
    asked = {"lm_head_key": args.lm_head_key, "from_scratch": args.from_scratch, "quantization_config": quantization}
    loading = {name: value for name, value in asked.items() if value}
    loading = dict(**loading, **args.model_init_kwargs or {})  # a setting that is given twice is an error
    if isinstance(model, str | os.PathLike | PreTrainedConfig):
        set_seed(args.seed)
        return load_model(model, **{"dtype": torch.float32, "lazy": True} | loading)
    if not isinstance(model.get_base_model() if isinstance(model, PeftModel) else model, EditFlowModel):
        raise ValueError(f"Pass a path or `EditFlowModel.from_backbone(path)`, not a {type(model).__name__}.")
    if loading:
        raise ValueError(f"{sorted(loading)} can only be applied as a model loads, and `model` is loaded already.")
    return model


def _settle_flow(config: EditFlowModelConfig, args: EditFlowConfig, tokenizer: PreTrainedTokenizerBase) -> None:
    """Write the trainer's settings and the tokenizer's ids into the model's config, where `generate` reads them."""
    if len(tokenizer) > config.num_tokens:
        raise ValueError(f"The tokenizer has {len(tokenizer)} tokens, and the model only {config.num_tokens}.")
    for name in TRAINED_FIELDS:
        if getattr(args, name) is not None:
            setattr(config, name, getattr(args, name))
    args.settle_clipping(config)
    config.prompt_dropout = max(config.prompt_dropout or 0.0, args.prompt_dropout)
    if args.source_length is not None and config.source not in ("masks", "random"):
        raise ValueError(f"`source_length` counts masks or random tokens, and the source is {config.source!r}.")
    starts = [tokenizer.bos_token_id, tokenizer.cls_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id]
    for name, choices in [
        ("mask_token_id", [tokenizer.mask_token_id]),
        ("pad_token_id", [tokenizer.pad_token_id, tokenizer.eos_token_id]),
        ("anchor_token_id", starts),
    ]:
        setattr(config, name, next((id for id in [getattr(config, name), *choices] if id is not None), None))
    config.check_mask_token()
    if config.anchor_token_id is None:
        raise ValueError("The tokenizer has no BOS, CLS, EOS or pad token to start a text with. Give it one.")
    if tokenizer.mask_token is None and config.mask_token_id is not None:  # LLaDA's names it only in the config
        tokenizer.mask_token = tokenizer.convert_ids_to_tokens(config.mask_token_id)
