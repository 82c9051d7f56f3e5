"""One EditFlow model for every backbone."""

import copy
import math
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoTokenizer,
    GenerationConfig,
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers import initialization as init
from transformers.utils import ModelOutput

from trl_ext.editflow import backbone as backbones
from trl_ext.editflow.check import checked_against
from trl_ext.editflow.heads import TokenHead, ZeroLinear
from trl_ext.editflow.llada import LLaDAConfig, LLaDAForMaskedLM
from trl_ext.editflow.model_config import FLOW_FIELDS, EditFlowModelConfig
from trl_ext.editflow.paths import INSERT, SUBSTITUTE, PendingEdits, pack
from trl_ext.editflow.sampler import generate
from trl_ext.models import loading
from trl_ext.models.tokens import check_context, trained_context
from trl_ext.shards import gathered

# Trained in full and saved beside an adapter. The rest of the model can be rebuilt from the backbone.
NEW_MODULES = ("conditioning", "rate_head", "substitute_transform", "insert_transform")
ADDED_MODULES = (*NEW_MODULES, "substitute_head", "insert_head")
TIME_FREQUENCIES = 8
INITIAL_RATE_BIAS = -4.0  # λ ≈ 0.02, so that a new model leaves good tokens alone
# What `Trainer` and PEFT read from the outermost model to learn how it was loaded.
_LOADING_MARKS = (
    "hf_device_map",
    "hf_quantizer",
    "is_quantized",
    "quantization_method",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
)


@dataclass
class EditFlowOutput(ModelOutput):
    """`log_rates` (rows, length, 3), `features` (rows, length, width) and, given edits, `token_log_probs` (edits,)."""

    log_rates: Tensor
    features: Tensor | None = None
    token_log_probs: Tensor | None = None


class EditFlowModel(PreTrainedModel):
    """A masked LM, or a causal LM made bidirectional, that predicts substitutions, deletions and insertions.

    Time and a mark on the prompt's tokens are added to the input embeddings. At each position the model gives three
    rates λ, and two distributions Q: over the token to put there, and over the token to insert on its right.

    Args:
        config: The backbone's config and the flow's settings.
        backbone: A loaded language model, which is changed in place. `from_backbone` passes one.
    """

    config_class = EditFlowModelConfig
    base_model_prefix = "backbone"
    supports_gradient_checkpointing = True
    _keep_in_fp32_modules_strict = list(ADDED_MODULES)  # in half precision, small updates would round away
    # The backbone checks these for itself.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(self, config: EditFlowModelConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        if backbone is None:
            backbone = backbones.auto_class_for(config.backbone_config).from_config(config.backbone_config)
        config.backbone_config = backbone.config
        config.lm_head_key = backbones.find_lm_head(backbone, config.lm_head_key)
        self.backbone = backbone
        self.predicts_next_token = not backbones.is_masked_lm(backbone.config)
        if self.predicts_next_token:
            backbones.make_bidirectional(backbone)
        config.logit_cap = config.logit_cap or getattr(backbone.config, "final_logit_softcapping", None)
        weight, bias = backbones.remove_lm_head(backbone, config.lm_head_key)
        with gathered([weight, bias]):
            width = weight.shape[1]
            self.substitute_head = TokenHead(weight, bias)
            self.insert_head = TokenHead(weight, bias)
        self.conditioning = ZeroLinear(2 * TIME_FREQUENCIES + 1, self.get_input_embeddings().embedding_dim)
        self.rate_head = ZeroLinear(width, 3, INITIAL_RATE_BIAS)
        # Residual layers before the token heads, through which a head learns while its large matrix is frozen.
        self.substitute_transform = ZeroLinear(width, width)
        self.insert_transform = ZeroLinear(width, width)
        # `SFTTrainer` writes token ids here.
        self.generation_config = GenerationConfig(pad_token_id=config.pad_token_id, eos_token_id=config.eos_token_id)
        self.post_init()
        embeddings = self.get_input_embeddings()
        self.fsdp_plan = {
            re.sub(r"\.\d+", ".*", name): "free_full_weight"
            for name, module in self.named_modules()
            if module is embeddings or isinstance(module, GradientCheckpointingLayer | TokenHead | ZeroLinear)
        }

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ZeroLinear):
            init.zeros_(module.weight)
            init.constant_(module.bias, module.initial_bias)
        elif isinstance(module, TokenHead):
            init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                init.zeros_(module.bias)

    @classmethod
    def from_backbone(
        cls,
        path: Any,
        *,
        lm_head_key: str | None = None,
        from_scratch: bool = False,
        check: bool = True,
        **kwargs: Any,
    ) -> "EditFlowModel":
        """Start from a language model, whose LM head is copied into both token heads.

        The backbone takes `dtype`. Beside a pretrained one, the layers that are added stay in float32.

        Args:
            path: A Hub name or a folder: LLaDA, a BERT-like masked LM, or a causal LM. Or the config of one, such
                as `LlamaConfig(...)`, which implies `from_scratch`.
            lm_head_key: The name of the LM head, where it is not the one that the model declares.
            from_scratch: Take only the architecture, with random weights. `path` then needs only a config.
            check: Refuse a backbone whose own logits, on a few tokens, the new model does not give.
            **kwargs: Fields of `EditFlowModelConfig` such as `schedule` and
                `source`, and arguments of `from_pretrained` such as `dtype`, `quantization_config` and
                `distributed_config`.
        """
        flow = {"prompt_dropout": 0.0} | {name: kwargs.pop(name) for name in FLOW_FIELDS if name in kwargs}
        is_config = isinstance(path, PreTrainedConfig)
        from_scratch = from_scratch or is_config
        distributed_config = kwargs.pop("distributed_config", None)
        hub = loading.hub_arguments(kwargs)
        backbone_config = _load_config(path, hub)
        if isinstance(backbone_config, EditFlowModelConfig):
            raise ValueError(f"{path} is an EditFlow model already. Load it with `AutoModel.from_pretrained`.")
        if not is_config and loading.is_adapter(path, **hub):
            raise ValueError(f"{path} is an adapter, and a backbone is a whole model. Run `trl-ext merge-lora` first.")
        auto_class = backbones.auto_class_for(backbone_config)
        config = EditFlowModelConfig(backbone_config=backbone_config, lm_head_key=lm_head_key, **flow)
        if config.source == "masks" and config.mask_token_id is None and not is_config:
            with suppress(OSError, ValueError):  # no tokenizer: the check below names what is missing
                tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=False, **hub)
                config.mask_token_id = tokenizer.mask_token_id
        config.check_mask_token()

        if not from_scratch:
            loader = LLaDAForMaskedLM if isinstance(backbone_config, LLaDAConfig) else auto_class
            backbone = loading.load_model(path, loader, role="backbone", **kwargs | {"trust_remote_code": False})
        elif "quantization_config" in kwargs:
            raise ValueError("Quantised weights do not train, so `from_scratch` cannot take a `quantization_config`.")
        else:
            options = {
                name: kwargs[name] for name in ("dtype", "attn_implementation") if kwargs.get(name, "auto") != "auto"
            }
            backbone = auto_class.from_config(backbone_config, **options)
        origin = config.name_or_path = "" if from_scratch else str(path)  # where an adapter will look for its base
        config.dtype = backbone.dtype
        config._attn_implementation = backbone.config._attn_implementation
        if hasattr(backbone.config, "quantization_config"):
            config.quantization_config = vars(backbone.config).pop("quantization_config")
        with checked_against(backbone) if check else nullcontext(lambda _: None) as compare:
            with init.no_init_weights():
                model = cls(config, backbone)
            for name in ADDED_MODULES:
                getattr(model, name).to(backbone.device, config.dtype if from_scratch else torch.float32)
            compare(model)
        for name in _LOADING_MARKS:
            if hasattr(backbone, name):
                setattr(model, name, getattr(backbone, name))
        if distributed_config is not None:  # only loading can shard a model
            model = cls.from_pretrained(
                None, config=config, state_dict=model.state_dict(), distributed_config=distributed_config
            )
            model.name_or_path = model.config.name_or_path = origin
        return model.eval()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a saved EditFlow model. A saved adapter comes back as a `PeftModel` around its rebuilt base."""
        path = pretrained_model_name_or_path
        if path is not None and loading.is_adapter(path, **kwargs):
            for name in ("adapter_kwargs", "_from_auto"):  # these describe the adapter, not its base
                kwargs.pop(name, None)
            return loading.load_model(path, AutoModel, role="EditFlow model", trainable=True, **kwargs)
        model, report = super().from_pretrained(path, *args, **kwargs | {"output_loading_info": True})
        loading.require_whole(report["missing_keys"], path, "EditFlow model")
        return (model, report) if kwargs.get("output_loading_info") else model

    def get_input_embeddings(self) -> nn.Embedding:
        return self.backbone.get_input_embeddings()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        raise ValueError("An EditFlow model's vocabulary is fixed. Add the tokens to the backbone and save it first.")

    @property
    def position_limit(self) -> int | None:
        """The longest sequence that the backbone was made for."""
        return trained_context(self.config.backbone_config)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        time: Tensor | float = 0.0,
        prompt_length: Tensor | int = 1,
        edits: PendingEdits | None = None,
    ) -> EditFlowOutput:
        """Rates at every position, and the log-probabilities of the tokens that `edits` would write.

        Args:
            input_ids: x_t, shape (rows, length), padded on either side.
            attention_mask: Zero at padding.
            time: t in [0, 1), for each row or for all.
            prompt_length: How many of a row's tokens are prompt, for each row or for all.
            edits: Only their positions reach a token head.
        """
        real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
        # With padding moved to the right, positions count from zero in every kind of backbone.
        overlong = input_ids.shape[1] > (self.position_limit or math.inf)
        packed_ids, packed_mask = pack(real, input_ids, real, fill=0, trim=overlong)
        if overlong:
            check_context(self.config.backbone_config, packed_ids.shape[1], model="the backbone", what="A row")
        embeddings = backbones.embed(self.backbone, packed_ids, packed_mask)
        embeddings = embeddings + self._condition(packed_ids, time, prompt_length).to(embeddings.dtype)
        features = self.backbone(inputs_embeds=embeddings, attention_mask=packed_mask).logits
        rows = torch.arange(len(real), device=real.device)[:, None]
        features = features[rows, (real.cumsum(1) - 1).clamp(min=0)]

        scores = self.rate_head(features)
        # log softplus(x) is x far below zero, where softplus itself would underflow.
        log_rates = torch.where(scores < -20, scores, F.softplus(scores.clamp(min=-20)).log())
        token_log_probs = None if edits is None else self._score(features, edits)
        return EditFlowOutput(log_rates=log_rates, features=features, token_log_probs=token_log_probs)

    def token_head(
        self, kind: int, features: Tensor, row: Tensor, position: Tensor, tokens: Tensor | None = None
    ) -> Tensor:
        """The logits of a substitution or an insertion at the given places, or the log-probabilities of `tokens`."""
        if kind == INSERT:
            transform, head = self.insert_transform, self.insert_head
        else:
            transform, head = self.substitute_transform, self.substitute_head
            position = position - int(self.predicts_next_token)
        chosen = features[row, position].float()
        return head(chosen + transform(chosen), tokens, self.config.logit_cap)

    def _condition(self, input_ids: Tensor, time: Tensor | float, prompt_length: Tensor | int) -> Tensor:
        (rows, length), device = input_ids.shape, input_ids.device
        clock = self.config.path.clock(torch.as_tensor(time, device=device).float())
        angles = clock.reshape(-1, 1, 1) * torch.arange(1, TIME_FREQUENCIES + 1, device=device) * (math.pi / 2)
        waves = torch.cat([angles.sin(), angles.cos()], dim=-1).expand(rows, length, -1)
        in_prompt = torch.arange(length, device=device) < torch.as_tensor(prompt_length, device=device).reshape(-1, 1)
        return self.conditioning(torch.cat([waves, in_prompt.expand(rows, length)[..., None]], dim=-1))

    def _score(self, features: Tensor, edits: PendingEdits) -> Tensor:
        log_probs = features.new_zeros(len(edits.kind), dtype=torch.float32)
        length = features.shape[1]
        for kind in (SUBSTITUTE, INSERT):  # both, even with no such edit: the other ranks wait for their gradients
            (index,) = (edits.kind == kind).nonzero(as_tuple=True)
            # Insertions that share a position share one projection, and stand side by side in `tokens`.
            places, place, counts = torch.unique_consecutive(
                edits.row[index] * length + edits.position[index], return_inverse=True, return_counts=True
            )
            slot = torch.arange(len(index), device=index.device) - (counts.cumsum(0) - counts)[place]
            tokens = index.new_full((len(places), int(counts.max()) if len(index) else 1), -1)
            tokens[place, slot] = edits.token[index]
            scored = self.token_head(kind, features, places // length, places % length, tokens)
            log_probs = log_probs.index_put((index,), scored[place, slot].float())
        return log_probs

    generate = generate


def load_model(path: Any, **kwargs: Any) -> Any:
    """Load a saved EditFlow model or adapter, or start one from a backbone."""
    config = _load_config(path, loading.hub_arguments(kwargs))
    if isinstance(path, PreTrainedConfig) or not isinstance(config, EditFlowModelConfig):
        return EditFlowModel.from_backbone(path, **kwargs)
    if kwargs.pop("from_scratch", False):
        raise ValueError(f"`from_scratch` needs a backbone, and {path} is an EditFlow model.")
    kwargs.pop("check", None)
    return EditFlowModel.from_pretrained(path, **kwargs)


def load_adapter_base(path: Any, config: EditFlowModelConfig, **kwargs: Any) -> EditFlowModel:
    """The model that an adapter was trained on: the flow and the precision in `config`, on the weights at `path`."""
    flow = {name: getattr(config, name) for name in (*FLOW_FIELDS, "lm_head_key")}
    dtype = kwargs.pop("dtype", None) or kwargs.pop("torch_dtype", None) or "auto"
    base = load_model(path, check=False, dtype=config.dtype if dtype == "auto" else dtype, **flow | kwargs)
    base.config.eos_token_id, base.config.logit_cap = config.eos_token_id, config.logit_cap
    return base


def _load_config(path: Any, hub: dict[str, Any]) -> PreTrainedConfig:
    if isinstance(path, PreTrainedConfig):
        return copy.deepcopy(path)  # a backbone changes its config
    fields, _ = PreTrainedConfig.get_config_dict(path, **hub)
    is_llada = fields.get("model_type") == LLaDAConfig.model_type
    return backbones.config_from(fields) if is_llada else loading.load_config(path, **hub)


AutoConfig.register(EditFlowModelConfig.model_type, EditFlowModelConfig)
AutoModel.register(EditFlowModelConfig, EditFlowModel)
