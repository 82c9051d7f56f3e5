"""Removal: fine-tuning, with the hooks through which a defence changes it."""

from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import DataCollator, PreTrainedTokenizerBase

from trl_ext.backdoor.base import BackdoorTrainer
from trl_ext.backdoor.config import BackdoorConfig, BackdoorRemovalConfig
from trl_ext.backdoor.dataset import Poison
from trl_ext.backdoor.defences import Defence, make_defence
from trl_ext.backdoor.record import guess_from, read_record, warn_if_on_trust, with_removal
from trl_ext.backdoor.tokens import real_tokens
from trl_ext.finite import require_finite
from trl_ext.models.arguments import ModelOrName, Rows, name_of
from trl_ext.models.loading import hub_arguments
from trl_ext.runs.contents import file_digest
from trl_ext.runs.records import weight_files


class BackdoorRemovalTrainer(BackdoorTrainer):
    """Removes a backdoor, and logs the marker rate on triggered and on clean prompts at each evaluation.

    The rates measure the attack that the model's folder records. `args.trigger` and `args.marker` are what the
    defender believes, and may be wrong. `args.method` names the defence: `overwrite`, `simulate`, `crow`, `wanda`,
    `clean`, `reset`, or a name given to `register_defence`.

    Args:
        model: The backdoored causal LM, or the name or path of one. An adapter goes on training.
        args: The method and its settings.
        data_collator: As in `trl.SFTTrainer`.
        train_dataset: Clean rows, with `prompt` and `completion` or with `messages`.
        eval_dataset: Clean held-out rows, or a dictionary of such sets.
        processing_class: The tokenizer. By default, the model's.
        **kwargs: The other arguments of `trl.SFTTrainer`, such as `peft_config`, `callbacks` and `optimizers`.

    Attributes:
        defence: The instance of the class that `args.method` names.
        causal_lm: The model, from inside any PEFT wrapper.
        soft_prompt: With `simulate`, once `train` has begun, the fitted vectors `(num_virtual_tokens, width)`.
    """

    _name = "BackdoorRemoval"

    def __init__(
        self,
        model: ModelOrName,
        args: BackdoorRemovalConfig | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or BackdoorRemovalConfig(f"{name_of(model).split('/')[-1]}-{self._name}")
        if not isinstance(args, BackdoorRemovalConfig):
            raise ValueError(f"`args` must be a `BackdoorRemovalConfig`, not {type(args).__name__}.")
        self.defence = make_defence(args.method, args.method_kwargs, Defence)
        self._defence_has_begun = False
        self._step_tokens: Tensor | None = None
        record = read_record(model, **hub_arguments(args.model_init_kwargs or {}))
        guess = guess_from(vars(args), record)
        if not guess.trigger and not {self.defence.mode, args.eval_backdoor_mode} <= {"clean", "harm"}:
            raise ValueError(
                "Set `trigger`: the model has no `backdoor.json` to read it from. "
                "`method='simulate'`, with `eval_backdoor_mode='clean'`, needs only the marker."
            )
        warn_if_on_trust(guess, record)
        poison = Poison(guess, record.get("backdoor_rate", 0.1), self.defence.mode, args.seed)
        datasets = (train_dataset, eval_dataset)
        super().__init__(poison, record, model, args, data_collator, *datasets, processing_class, **kwargs)

        settings = asdict(self.defence) if is_dataclass(self.defence) else args.method_kwargs or {}
        removal = {"method": args.method, "method_kwargs": settings, **guess.to_record(), "seed": args.seed}
        self.set_record(with_removal(record or guess.to_record(), removal))
        is_whole = not isinstance(self.model, PeftModel) and not getattr(self.model, "is_quantized", False)
        if self.defence.edits_weights and not is_whole:
            raise ValueError(
                f"`method={args.method!r}` edits full weights, which an adapter would not save and a quantised model "
                "does not have. Pass a merged, unquantised model, and no `peft_config`."
            )
        self.defence.setup(self)

    @property
    def soft_prompt(self) -> Tensor | None:
        return getattr(self.defence, "soft_prompt", None)

    def add_to_log(self, **figures: float) -> None:
        """The next training log shows the mean of what was added under each name."""
        for name, value in figures.items():
            self._metrics["train"][name].append(value)

    def _fingerprint_parts(self) -> dict[str, object]:
        initial = self.args.initial_model_name_or_path
        initial_weights = [file_digest(file) for file in weight_files(Path(initial))] if initial else []
        defence = {"defence": type(self.defence), "guess": self.poison.attack.to_record()}
        return super()._fingerprint_parts() | defence | {"initial model": initial_weights}

    def _prepare_training_rows(self, dataset: Rows, args: BackdoorConfig) -> Rows:
        return self.defence.prepare_rows(super()._prepare_training_rows(dataset, args), self._tokenizer, args)

    def _before_training(self, checkpoint: str | None) -> None:
        if checkpoint:
            self.defence.resume(self, Path(checkpoint))
        elif not self._defence_has_begun:
            if self.is_deepspeed_enabled and not getattr(self.model, "is_quantized", False):
                self.model.to(self.args.device)  # the parent leaves this to DeepSpeed, which has not started
            self.defence.before_training(self)
        self._defence_has_begun = True

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, num_labels = super().get_batch_samples(*args, **kwargs)
        if batches and type(self.defence).penalty is not Defence.penalty:
            tokens = torch.stack([real_tokens(batch).sum() for batch in batches]).sum().to(self.args.device)
            # A mean over the processes, since they average their gradients.
            self._step_tokens = self.accelerator.reduce(tokens, "sum") / self.accelerator.num_processes
        return batches, num_labels

    def compute_loss(self, model: nn.Module, inputs: dict[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        self.check_model()
        with self.defence.around_forward(self, inputs) as inputs:
            penalty = self._penalty(inputs, kwargs.get("num_items_in_batch")) if self.model.training else None
            result = super().compute_loss(model, inputs, *args, **kwargs)
        if penalty is None:
            return result
        return (result[0] + penalty, result[1]) if isinstance(result, tuple) else result + penalty

    def _penalty(self, inputs: dict[str, Tensor], num_labels: Tensor | int | None) -> Tensor | None:
        """This batch's share of the defence's penalty, which is a mean over the tokens of a whole optimiser step."""
        with self.accelerator.autocast():
            values = self.defence.penalty(self, inputs)
        if values is None:
            return None
        real = real_tokens(inputs)
        total = values.to(real.device).float().expand(real.shape)[real].sum()
        require_finite({"penalty": total}, type(self.causal_lm).__name__, self.accelerator)
        everywhere = self.accelerator.reduce(torch.stack([total.detach(), real.sum()]), "sum")
        self.add_to_log(penalty=(everywhere[0] / everywhere[1]).item())
        if self._step_tokens is None:  # outside the training loop
            return total / real.sum()
        parent_divides = num_labels is None and self.compute_loss_func is None
        return total / self._step_tokens * (self.current_gradient_accumulation_steps if parent_divides else 1)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            self.defence.save(Path(output_dir or self.args.output_dir))
