"""LLaDA without remote code: a stock Llama with bidirectional attention and other tensor names."""

import re
from typing import Any

from transformers import AutoConfig, AutoModelForMaskedLM, LlamaConfig, LlamaForCausalLM
from transformers.loss.loss_utils import ForMaskedLMLoss

from trl_ext.models.loading import require_whole

_LLAMA_FIELDS = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "mlp_hidden_size": "intermediate_size",
    "embedding_size": "vocab_size",
    "max_sequence_length": "max_position_embeddings",
    "init_std": "initializer_range",
}
# The values under which LLaDA's architecture is Llama's.
_REQUIRED_VALUES: dict[str, Any] = {
    "block_type": "llama",
    "activation_type": "silu",
    "layer_norm_type": "rms",
    "block_group_size": 1,
    "embedding_dropout": 0,
    "residual_dropout": 0,
    "clip_qkv": None,
    **dict.fromkeys(["rope", "rope_full_precision", "layer_norm_with_affine"], True),
    **dict.fromkeys(["weight_tying", "alibi", "include_bias", "include_qkv_bias", "bias_for_layer_norm"], False),
    **dict.fromkeys(["attention_layer_norm", "input_emb_norm", "scale_logits", "multi_query_attention"], False),
}
_BLOCK_TENSORS = {
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
PUBLISHED_LM_HEAD = "model.transformer.ff_out"
_KEY_MAPPING = {
    "^model.transformer.wte": "model.embed_tokens",
    "^model.transformer.ln_f": "model.norm",
    f"^{PUBLISHED_LM_HEAD}": "lm_head",
    **{rf"^model.transformer.blocks.(\d+).{old}": rf"model.layers.\1.{new}" for old, new in _BLOCK_TENSORS.items()},
}


def published_name(name: str) -> str:
    """What LLaDA's own code calls the module that is `name` here."""
    if block := re.fullmatch(r"model\.layers\.(\d+)\.(.+)", name):
        leaf = next((old for old, new in _BLOCK_TENSORS.items() if new == block[2]), None)
        return name if leaf is None else f"model.transformer.blocks.{block[1]}.{leaf}"
    return {"model.embed_tokens": "model.transformer.wte", "model.norm": "model.transformer.ln_f"}.get(name, name)


class LLaDAConfig(LlamaConfig):
    """A `LlamaConfig` that also reads LLaDA's published field names."""

    model_type = "llada"

    bos_token_id: int | None = None
    mask_token_id: int | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        for name, required in _REQUIRED_VALUES.items():
            found = kwargs.pop(name, required)
            if found != required and (found or required):  # null stands for false
                raise ValueError(
                    f"This LLaDA config has {name}={found!r}. Only the architecture of LLaDA-8B is implemented, "
                    f"which has {name}={required!r}."
                )
        if "d_model" in kwargs and not kwargs.get("mlp_hidden_size"):
            kwargs["mlp_hidden_size"] = kwargs.get("mlp_ratio", 4) * kwargs["d_model"]
        for old, new in _LLAMA_FIELDS.items():
            if (value := kwargs.pop(old, None)) is not None:
                setattr(self, new, value)
        kwargs.pop("auto_map", None)  # a saved copy must not point at code that it does not hold
        self.use_cache = False
        super().__post_init__(**kwargs | {"is_causal": False})


class LLaDAForMaskedLM(LlamaForCausalLM):
    """LLaDA as a masked LM: the logits at a position predict the token at that position."""

    config_class = LLaDAConfig

    def __init__(self, config: LLaDAConfig) -> None:
        super().__init__(config)
        self.loss_function = ForMaskedLMLoss

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        options = {"key_mapping": _KEY_MAPPING} | kwargs | {"output_loading_info": True}
        model, report = super().from_pretrained(pretrained_model_name_or_path, *args, **options)
        # Other models share this `model_type` and not its tensors, such as those with a mixture of experts.
        require_whole(report["missing_keys"], pretrained_model_name_or_path, "LLaDA model")
        return (model, report) if kwargs.get("output_loading_info") else model

    @classmethod
    def can_generate(cls) -> bool:
        return False

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("LLaDA does not decode left to right. Adapt it with `EditFlowTrainer` to sample.")


class _DefaultLLaDAConfig(LLaDAConfig):
    """Gives `AutoConfig` an `LLaDAConfig`, unless the user asks for LLaDA's own code with `trust_remote_code=True`.

    A registered class overrides that request, except when its module's name says that it is built in.
    """

    __module__ = f"transformers.{__name__}"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return LLaDAConfig(*args, **kwargs)


AutoConfig.register(LLaDAConfig.model_type, _DefaultLLaDAConfig)
AutoModelForMaskedLM.register(LLaDAConfig, LLaDAForMaskedLM)
