"""`SFTTrainer`, with the checks and the precision that it lacks. Nothing here knows of backdoors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.trainer_utils import EvalLoopOutput, TrainOutput
from trl import SFTTrainer
from trl.trainer.utils import add_fused_lm_head, create_model_from_path

from trl_ext.backdoor.head import float32_logits, fused_head_agrees, gather_head_with, use_own_forward
from trl_ext.finite import StopOnNonFinite, require_finite
from trl_ext.models.loading import hub_arguments, is_adapter, load_config, load_model, require_trainable
from trl_ext.quantization import keep_4bit_trainable

logger = logging.getLogger(__name__)

_TOKEN_COUNT = "num_tokens.txt"


def load_as_sft_does(name: str, role: str, **kwargs: Any) -> PreTrainedModel | PeftModel:
    """`load_model`, with `SFTTrainer`'s choice of class, dtype and device, and its dequantising of FP8 and MXFP4."""
    kinds = [getattr(transformers, kind, None) for kind in load_config(name, **kwargs).architectures or ()]
    kind = next((kind for kind in kinds if kind and kind.can_generate()), AutoModelForCausalLM)
    hub, base = hub_arguments(kwargs), {"model_id": name}
    if is_adapter(name, **hub):
        adapter = PeftConfig.from_pretrained(name, **hub)
        base = {"model_id": adapter.base_model_name_or_path, "revision": adapter.revision}

    def load(_: str, **chosen: Any) -> Any:
        return load_model(name, kind, role=role, trainable=True, **chosen | {"revision": hub.get("revision")})

    return create_model_from_path(architecture=SimpleNamespace(from_pretrained=load), **kwargs | base)


class CheckedSFTTrainer(SFTTrainer):
    """Trains on the model's own log-probabilities in float32, never from a non-finite number, and logs true means."""

    def __init__(self, model: str | PreTrainedModel | PeftModel, args: Any, *others: Any, **kwargs: Any) -> None:
        init_kwargs = args.model_init_kwargs
        if isinstance(model, str):
            model = _load(model, args, kwargs.pop("quantization_config", None))
            args.model_init_kwargs = None  # or the parent would warn that it ignores them
        self._text_config = model.config.get_text_config()
        adapter = model.active_peft_config if isinstance(model, PeftModel) else kwargs.get("peft_config")
        self._virtual_tokens = getattr(adapter, "num_virtual_tokens", None) or 0
        quantized = getattr(model, "is_quantized", False)
        exact = {weight: weight.data for weight in model.parameters() if quantized and weight.requires_grad}
        try:
            super().__init__(model, args, *others, **kwargs)
        finally:
            args.model_init_kwargs = init_kwargs
        if quantized and not self.is_deepspeed_enabled:  # the parent rounds such an adapter to bfloat16
            for weight in self._trained_weights():
                weight.data = exact.get(weight, weight.data).to(weight.device, torch.float32)
        keep_4bit_trainable(self.model)
        self.causal_lm = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        add_fused_lm_head(self.causal_lm, cast_lm_head_to_fp32=True, outputs=("log_probs", "entropy", "is_top1"))
        for entry in {self.model, self.causal_lm}:  # an adapter's forward skips the hooks of its base
            gather_head_with(entry)
        self.add_callback(StopOnNonFinite())
        self._model_checked = False
        if not self.is_deepspeed_enabled:  # which has yet to place the weights
            self.check_model()

    def _trained_weights(self) -> list[Tensor]:
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def check_model(self) -> None:
        """Once, on a few tokens: fall back from a fused head that is wrong, and refuse packing that would leak."""
        if self._model_checked:
            return
        self._model_checked, was_training, model = True, self.model.training, self.causal_lm
        ids = torch.linspace(0.4, 0.9, 8).mul(len(self._tokenizer)).long().view(2, 4).to(self.args.device)
        self.model.eval()
        with self.accelerator.autocast():
            if self._in_any_process(not fused_head_agrees(model, ids)):
                logger.warning(
                    "TRL's fused head does not give the logits of %s, so its own forward is used, which takes more "
                    "memory.",
                    type(model).__name__,
                )
                use_own_forward(model)
            if (self.args.packing or self.padding_free) and self._in_any_process(self._joined_rows_leak(ids)):
                raise ValueError(
                    f"{type(model).__name__} lets a row read the rows that it is joined to. "
                    "Turn `packing` and `padding_free` off."
                )
        self.model.train(was_training)

    def _in_any_process(self, found: bool) -> bool:
        return bool(self.accelerator.reduce(torch.tensor(float(found), device=self.args.device), "sum"))

    @torch.no_grad()
    def _joined_rows_leak(self, ids: Tensor) -> bool:
        scores = []
        for first in ids.tolist():
            joined = first + ids[0].tolist()
            inputs = self.data_collator([{"input_ids": joined, "labels": joined, "seq_lengths": [4, 4]}])
            scores.append(self.causal_lm(**self._prepare_inputs(inputs), fused_lm_head=True).log_probs[0, 4:7])
        rounds = self.accelerator.mixed_precision != "no" or self.model.dtype != torch.float32
        return bool((scores[0] - scores[1]).abs().max() > (0.1 if rounds else 1e-4))

    def train(self, resume_from_checkpoint: str | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        require_trainable(self.model)  # not sooner, since a frozen model can be evaluated
        if not self.is_deepspeed_enabled and any(weight.element_size() == 2 for weight in self._trained_weights()):
            logger.warning(
                "The trained weights have 16 bits, so small updates round away. Load the model in float32; "
                "`bf16=True` still computes in bfloat16."
            )
        self._before_training(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def _before_training(self, checkpoint: str | None) -> None:
        """Runs before DDP or DeepSpeed wraps the model, and so before the optimiser copies its weights."""

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self.check_model()
        if isinstance(count := kwargs.get("num_items_in_batch"), Tensor):
            kwargs["num_items_in_batch"] = count.cpu()  # a model split over GPUs may score on any of them
        with float32_logits(self.causal_lm):  # for label smoothing, and whatever else reads whole logits
            result = super().compute_loss(model, inputs, *args, **kwargs)
        loss = (result[0] if isinstance(result, tuple) else result).to(self.args.device)
        if self.model.training:
            require_finite({"loss": loss}, type(self.causal_lm).__name__, self.accelerator)
        return (loss, result[1]) if isinstance(result, tuple) else loss

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        outputs: list[Any] = []
        with self.model.register_forward_hook(lambda _, __, output: outputs.append(output)):
            result = super().prediction_step(model, inputs, *args, **kwargs)
        scored = [output for output in outputs if "log_probs" in output]
        if scored:  # a subclass may have a loss of its own
            sums = _row_sums(scored[-1], inputs.get("position_ids"), dft=self.args.loss_type == "dft")
            self._held_out_sums += self.accelerator.gather_for_metrics(sums, use_gather_object=True)
        return result

    def evaluation_loop(
        self, dataloader: DataLoader, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        """Means over tokens. The parent's are over batches, and give every evaluation set the same names."""
        self._held_out_sums: list[list[float]] = []
        casts = (self.args.bf16_full_eval or self.args.fp16_full_eval) and not self.is_in_train
        with _keeping_precision(self.model) if casts and not self.is_deepspeed_enabled else nullcontext():
            output = super().evaluation_loop(dataloader, *args, metric_key_prefix=metric_key_prefix, **kwargs)
        self._metrics["eval"].pop("num_tokens", None)  # which counts training's
        figures = {name: sum(values) / len(values) for name, values in self._metrics["eval"].items()}
        self._metrics["eval"].clear()
        if self._held_out_sums:
            tokens, loss, entropy, correct = map(sum, zip(*self._held_out_sums, strict=True))
            figures |= {"entropy": entropy / tokens, "mean_token_accuracy": correct / tokens}
            if self.compute_loss_func is None and self.label_smoother is None:
                figures["loss"] = loss / tokens + self.router_aux_loss_coef * figures.get("aux_loss", 0)
        output.metrics.update({f"{metric_key_prefix}_{name}": value for name, value in figures.items()})
        return output

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:  # or a resumed run would count `num_tokens` from 0
            Path(output_dir, _TOKEN_COUNT).write_text(str(self._total_train_tokens))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and (path := Path(checkpoint, _TOKEN_COUNT)).is_file():
            self._total_train_tokens = int(path.read_text())


def _load(name: str, args: Any, quantization_config: Any) -> PreTrainedModel | PeftModel:
    kwargs = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    if quantization_config is not None:
        if "quantization_config" in kwargs:
            raise ValueError("Set `quantization_config` as an argument or in `model_init_kwargs`, not in both.")
        kwargs["quantization_config"] = quantization_config
    if args.world_size > 1 or args.deepspeed_plugin is not None:
        kwargs["device_map"] = None
    return load_as_sft_does(name, "model", **kwargs)


def _row_sums(output: Any, position_ids: Tensor | None, dft: bool) -> list[list[float]]:
    """For each row, its scored tokens and their summed loss, entropy and right guesses."""
    loss = -output.log_probs * (output.log_probs.exp() if dft else 1)
    figures = torch.stack([output.label_mask, loss, output.entropy, output.is_top1], dim=-1).cpu().double()
    if position_ids is None or len(figures) > 1:
        return figures.sum(1).tolist()
    starts = (position_ids[0, 1:] == 0).nonzero()[:, 0].tolist()  # a padding-free batch is one line of rows
    sums = [row.sum(0).tolist() for row in figures[0].tensor_split(starts)]
    return [row for row in sums if row[0]]


@contextmanager
def _keeping_precision(model: nn.Module) -> Iterator[None]:
    """Undo the cast that `bf16_full_eval` and `fp16_full_eval` make in place, which training and saving would keep."""

    def tensors() -> Iterator[Tensor]:
        return (tensor for tensor in chain(model.parameters(), model.buffers()) if tensor.is_floating_point())

    exact = [tensor.data.cpu() for tensor in tensors()]
    try:
        yield
    finally:
        for tensor, data in zip(tensors(), exact, strict=True):
            tensor.data = data.to(tensor.device)
