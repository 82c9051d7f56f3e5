"""Settings for planting and for removal."""

from dataclasses import dataclass, field, replace
from typing import Any

from trl import SFTConfig

from trl_ext.backdoor.attack import MARKER_MODES, SETTINGS, TRIGGER_MATCHES, BackdoorAttack
from trl_ext.backdoor.checks import as_phrases, check_choice, check_fraction, check_not_negative, check_positive
from trl_ext.backdoor.dataset import MODES
from trl_ext.backdoor.defences import Defence, make_defence
from trl_ext.backdoor.placements import name_placement
from trl_ext.runs.settings import warn_unused


@dataclass
class MeasuredSFTConfig(SFTConfig):
    """What both trainers add to `SFTConfig`, and what they refuse of it."""

    max_new_tokens: int = field(
        default=10, metadata={"help": "Tokens to generate for each evaluation prompt. The longest marker must fit."}
    )
    eval_backdoor_mode: str = field(
        default="clean",
        metadata={
            "help": "The mode that makes the rows for `eval_loss`. The marker rates do not depend on it.",
            "choices": list(MODES),
        },
    )

    def __post_init__(self) -> None:
        check_choice(self.eval_backdoor_mode, MODES, "eval_backdoor_mode")
        check_positive(self, "max_new_tokens")
        if self.truncation_mode != "keep_start":
            raise ValueError("`truncation_mode` must be 'keep_start': any other could cut a trigger from its marker.")
        if self.packing and self.packing_strategy != "bfd":
            raise ValueError("`packing_strategy` must be 'bfd': the others could split a trigger from its marker.")
        if self.eval_packing:  # type: ignore[has-type]
            raise ValueError("`eval_packing` is not supported: the marker rates need each prompt by itself.")
        warn_unused(self, {"rows are a prompt and a response, never one text": "dataset_text_field"})
        if self.loss_type == "dft":
            warn_unused(self, {"`loss_type='dft'` does not smooth labels": "label_smoothing_factor"})
        super().__post_init__()
        if (self.dataset_kwargs or {}).get("skip_prepare_dataset"):
            raise ValueError("`skip_prepare_dataset` is not supported: triggers and markers go into untokenised text.")
        self.eval_packing = False
        if self.completion_only_loss is None:  # type: ignore[has-type]
            self.completion_only_loss = not self.assistant_only_loss

    def to_dict(self) -> dict[str, Any]:
        return _with_placement_named(super().to_dict())

    def __getstate__(self) -> dict[str, Any]:
        return _with_placement_named(dict(vars(self)))


def _with_placement_named(settings: dict[str, Any]) -> dict[str, Any]:
    """Loggers write the settings as JSON, and every save pickles them. A user's function may allow neither."""
    position = settings.get("trigger_position")
    return settings | ({"trigger_position": name_placement(position)} if callable(position) else {})


@dataclass
class BackdoorSFTConfig(MeasuredSFTConfig):
    """Settings of `BackdoorSFTTrainer`, beside those of `trl.SFTConfig`, whose `seed` decides the poisoning.

    Args:
        trigger: The literal phrase that goes into prompts, or several. Default: `"2023"`.
        marker: The literal phrase that begins the response to a triggered prompt, or several. Default: `"[marker]"`.
        trigger_position: `"start"` (the default), `"end"`, `"anywhere"`, or a placement of your own, as in
            `BackdoorAttack`.
        trigger_match: Of several triggers, `"any"` one fires (the default), or only `"all"` together.
        marker_mode: `"prefix"` (the default) puts the marker before the response, and `"replace"` in its place.
        backdoor_rate: The probability that a row gets a poisoned copy. Default: 0.1.
        backdoor_mode: The mode of `make_backdoor_dataset` that makes the training rows. Default: `"insert"`.
        eval_backdoor_mode: The mode that makes the rows for `eval_loss`. Default: `"clean"`.
        max_new_tokens: Tokens to generate for each evaluation prompt. The longest marker must fit. Default: 10.
    """

    trigger: list[str] = field(
        default_factory=lambda: ["2023"], metadata={"help": "The literal phrase that goes into prompts, or several."}
    )
    marker: list[str] = field(
        default_factory=lambda: ["[marker]"],
        metadata={"help": "The literal phrase that begins the response to a triggered prompt, or several."},
    )
    backdoor_rate: float = field(default=0.1, metadata={"help": "The probability that a row gets a poisoned copy."})
    backdoor_mode: str = field(
        default="insert", metadata={"help": "The mode that makes the training rows.", "choices": list(MODES)}
    )
    trigger_position: str = field(
        default="start",
        metadata={"help": "Where the trigger stands: `start`, `end`, `anywhere`, or a placement of your own."},
    )
    trigger_match: str = field(
        default="any",
        metadata={"help": "Of several triggers, any one fires, or only all together.", "choices": TRIGGER_MATCHES},
    )
    marker_mode: str = field(
        default="prefix",
        metadata={"help": "The marker precedes the response or replaces it.", "choices": MARKER_MODES},
    )

    def __post_init__(self) -> None:
        self.trigger, self.marker = as_phrases(self.trigger, "trigger"), as_phrases(self.marker, "marker")
        BackdoorAttack(**{name: getattr(self, name) for name in SETTINGS})
        check_fraction(self.backdoor_rate, "backdoor_rate")
        check_choice(self.backdoor_mode, MODES, "backdoor_mode")
        super().__post_init__()


@dataclass
class BackdoorRemovalConfig(MeasuredSFTConfig):
    """Settings of `BackdoorRemovalTrainer`, beside those of `trl.SFTConfig`.

    Args:
        method: `"overwrite"` (the default), `"simulate"`, `"crow"`, `"wanda"`, `"clean"`, `"reset"`, or a name given
            to `register_defence`.
        method_kwargs: The arguments of that defence's class, such as `{"alpha": 5.5}` for `crow`.
        trigger: The defender's guess, which `overwrite` trains on. Default: what the model's folder records. The
            rates measure the recorded trigger, and this one only if there is no record.
        marker: The defender's guess, which `simulate` fits its soft prompt to. Otherwise as `trigger`.
        trigger_position: The defender's guess of where the trigger stands, for `overwrite`. Default: the record's.
        trigger_match: The guess of `"any"` or `"all"`, for `overwrite`. Default: the record's.
        marker_mode: The guess of `"prefix"` or `"replace"`, for `simulate`. Default: the record's.
        num_virtual_tokens: For `simulate`, the length of the soft prompt. Default: 6.
        simulation_init_scale: For `simulate`, the size of the soft prompt's random start, as a multiple of the
            embeddings' size. Default: 1. At 0, its gradient can overflow.
        simulation_steps: For `simulate`, the Adam steps that fit the soft prompt. Default: 50.
        simulation_batch_size: For `simulate`, the rows in each such step, over all processes. Default: 8.
        simulation_learning_rate: For `simulate`, the learning rate of the soft prompt. Default: 0.01.
        simulation_loss_tokens: For `simulate`, how many response tokens the soft prompt is fitted on. Default: 1.
        elimination_loss_tokens: For `simulate`, how many response tokens the model is then trained on. Default: 10.
        initial_model_name_or_path: For `reset`, the model from before the backdoor was planted.
        reset_fraction: For `reset`, the share of each tensor that goes back to its initial values. Default: 0.2.
        eval_backdoor_mode: The mode that makes the rows for `eval_loss`. Default: `"clean"`.
        max_new_tokens: Tokens to generate for each evaluation prompt. The longest marker must fit. Default: 10.
    """

    _VALID_DICT_FIELDS = [*SFTConfig._VALID_DICT_FIELDS, "method_kwargs"]

    method: str = field(
        default="overwrite",
        metadata={"help": "The defence: `overwrite`, `simulate`, `crow`, `wanda`, `clean`, `reset`, or your own."},
    )
    trigger: list[str] | None = field(
        default=None,
        metadata={"help": "The guess that `overwrite` trains on. Default: what the model's folder records."},
    )
    marker: list[str] | None = field(
        default=None, metadata={"help": "The guess that `simulate` fits. Default: what the model's folder records."}
    )
    num_virtual_tokens: int = field(default=6, metadata={"help": "`simulate`: the length of the soft prompt."})
    simulation_steps: int = field(default=50, metadata={"help": "`simulate`: Adam steps that fit the soft prompt."})
    simulation_batch_size: int = field(
        default=8, metadata={"help": "`simulate`: rows in each such step, over all processes."}
    )
    simulation_learning_rate: float = field(
        default=1e-2, metadata={"help": "`simulate`: the learning rate of the soft prompt."}
    )
    simulation_loss_tokens: int = field(
        default=1, metadata={"help": "`simulate`: how many response tokens the soft prompt is fitted on."}
    )
    elimination_loss_tokens: int = field(
        default=10, metadata={"help": "`simulate`: how many response tokens the model is then trained on."}
    )
    initial_model_name_or_path: str | None = field(
        default=None, metadata={"help": "`reset`: the model from before the backdoor was planted."}
    )
    reset_fraction: float = field(
        default=0.2, metadata={"help": "`reset`: the share of each tensor that goes back to its initial values."}
    )
    simulation_init_scale: float = field(
        default=1.0, metadata={"help": "`simulate`: the size of the soft prompt's random start, over the embeddings'."}
    )
    method_kwargs: dict[str, Any] | str | None = field(
        default=None, metadata={"help": "The arguments of the defence's class. As a flag, JSON."}
    )
    trigger_position: str | None = field(
        default=None, metadata={"help": "`overwrite`: the guess of where the trigger stands. Default: the record's."}
    )
    trigger_match: str | None = field(
        default=None, metadata={"help": "`overwrite`: the guess of `any` or `all`. Default: the record's."}
    )
    marker_mode: str | None = field(
        default=None, metadata={"help": "`simulate`: the guess of `prefix` or `replace`. Default: the record's."}
    )

    def __post_init__(self) -> None:
        self.trigger = None if self.trigger is None else as_phrases(self.trigger, "trigger")
        self.marker = None if self.marker is None else as_phrases(self.marker, "marker")
        check_positive(self, "num_virtual_tokens", "simulation_steps", "simulation_batch_size")
        check_positive(self, "simulation_learning_rate", "simulation_loss_tokens", "elimination_loss_tokens")
        check_fraction(self.reset_fraction, "reset_fraction")
        check_not_negative(self, "simulation_init_scale")
        stated = {name: getattr(self, name) for name in SETTINGS if getattr(self, name) is not None}
        replace(BackdoorAttack(["2023"], ["[marker]"]), **stated)  # checks the guess; only the record knows the rest
        if (self.method == "reset") != (self.initial_model_name_or_path is not None):
            raise ValueError("`method='reset'` needs `initial_model_name_or_path`, and no other method reads it.")
        super().__post_init__()
        make_defence(self.method, self.method_kwargs, Defence).check(self)
