"""lm-eval's Hugging Face model, with our loading and with float32 logits."""

from functools import partial
from types import SimpleNamespace
from typing import Any

from lm_eval.models.huggingface import HFLM
from torch import Tensor
from transformers import AutoModelForCausalLM

from trl_ext.models.loading import attach_adapter, auto_class_of, is_adapter, load_config, load_model
from trl_ext.models.logits import float32_logits
from trl_ext.models.stops import stop_ids_of


class CausalLM(HFLM):
    """As `HFLM`, but `pretrained` may be an adapter, whose base is never resized to the tokenizer's length."""

    def _get_config(self, pretrained: str, **options: Any) -> None:
        if is_adapter(pretrained, **options):
            self._config = load_config(pretrained, **options)
        else:
            super()._get_config(pretrained, **options)

    def _create_model(self, pretrained: str, peft: str | None = None, **options: Any) -> None:
        auto_class: Any = self.AUTO_MODEL_CLASS  # type: ignore[has-type]
        own = auto_class
        if auto_class is AutoModelForCausalLM:  # which would take the text model out of its vision wrapper
            own = auto_class_of(peft, trust_remote_code=options.get("trust_remote_code", False)) if peft else None
        self.AUTO_MODEL_CLASS = SimpleNamespace(from_pretrained=partial(load_model, auto_class=own, role="model"))
        try:
            super()._create_model(pretrained, **options)
        finally:
            self.AUTO_MODEL_CLASS = auto_class
        if peft:
            self._model: Any = attach_adapter(self._model, peft)
        vars(self._model)["tie_weights"] = lambda: None  # an adapter may have its own copy of a tied head

    def _model_generate(self, *args: Any, **options: Any) -> Tensor:
        return super()._model_generate(*args, **{"eos_token_id": stop_ids_of(self.model, self.tokenizer)} | options)

    def _model_call(self, *args: Any, **kwargs: Any) -> Tensor:
        with float32_logits(self.model):
            return super()._model_call(*args, **kwargs)
