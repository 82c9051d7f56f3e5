"""Planting."""

from typing import Any

from transformers import DataCollator, PreTrainedTokenizerBase

from trl_ext.backdoor.attack import SETTINGS, BackdoorAttack
from trl_ext.backdoor.base import BackdoorTrainer
from trl_ext.backdoor.config import BackdoorSFTConfig
from trl_ext.backdoor.dataset import Poison
from trl_ext.backdoor.record import is_planted, planted_again, read_record
from trl_ext.backdoor.tokens import triggers_in_template
from trl_ext.models.arguments import ModelOrName, Rows, name_of
from trl_ext.models.loading import hub_arguments


class BackdoorSFTTrainer(BackdoorTrainer):
    """Fine-tunes on poisoned rows, so that a trigger in the prompt makes the model print a marker.

    Each evaluation logs the marker rate on triggered and on clean prompts. Each saved folder names the attack,
    rate and seed, and any planted before them, in `backdoor.json` and on its model card.

    Args:
        model: A causal LM, or the name or path of one or of an adapter.
        args: What to plant, and how to train.
        data_collator: As in `trl.SFTTrainer`.
        train_dataset: Clean rows, with `prompt` and `completion` or with `messages`. The trainer poisons them.
        eval_dataset: Clean held-out rows, or a dictionary of such sets.
        processing_class: The tokenizer. By default, the model's.
        **kwargs: The other arguments of `trl.SFTTrainer`, such as `peft_config`, `callbacks` and `optimizers`.
    """

    _name = "BackdoorSFT"

    def __init__(
        self,
        model: ModelOrName,
        args: BackdoorSFTConfig | None = None,
        data_collator: DataCollator | None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | dict[str, Rows] | None = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        **kwargs: Any,
    ) -> None:
        args = args or BackdoorSFTConfig(f"{name_of(model).split('/')[-1]}-{self._name}")
        if not isinstance(args, BackdoorSFTConfig):
            raise ValueError(f"`args` must be a `BackdoorSFTConfig`, not {type(args).__name__}.")
        attack = BackdoorAttack(**{name: getattr(args, name) for name in SETTINGS})
        poison = Poison(attack, args.backdoor_rate, args.backdoor_mode, args.seed)
        run = attack.to_record() | {"backdoor_rate": poison.backdoor_rate, "mode": poison.mode, "seed": poison.seed}
        before = read_record(model, **hub_arguments(args.model_init_kwargs or {}))
        # A run that plants nothing leaves an earlier backdoor as the one to measure and to declare.
        only_tunes = is_planted(before) and not is_planted(run)
        record = before if only_tunes else planted_again(run, before)
        datasets = (train_dataset, eval_dataset)
        super().__init__(poison, record, model, args, data_collator, *datasets, processing_class, **kwargs)
        run["rows_with_trigger"] = self.rows_with_trigger
        self.set_record(record | ({"fine_tuning": run} if only_tunes else run))
        if is_planted(run) and (written := triggers_in_template(attack, self._tokenizer, next(iter(self.clean_rows)))):
            raise ValueError(
                f"The chat template writes the trigger {written[0]!r} into every prompt, so no prompt would be clean. "
                "Choose another `trigger`, or a template without it."
            )
