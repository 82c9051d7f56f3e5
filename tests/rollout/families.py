"""Every causal LM family of transformers, built tiny: the trainer gives the model's own figures, or refuses it.

python -m tests.rollout.families [FAMILY ...]
"""

import sys
import tempfile
from collections import Counter

import torch
from torch.testing import assert_close
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PrinterCallback, logging
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.rollout import toy
from trl_ext import MiniLLMConfig, MiniLLMTrainer

SIZES = {
    16: "vocab_size vocab_size_per_layer_input head_dim d_head kv_lora_rank q_lora_rank v_head_dim mamba_d_head "
    "linear_key_head_dim linear_value_head_dim mamba_head_dim global_head_dim hidden_size_per_layer_input",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim embed_dim lru_width intermediate_size "
    "ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_intermediate_size shared_expert_intermediate_size intermediate_size_mlp expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size dim_ff attention_hidden_size",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head "
    "n_heads num_heads num_key_value_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads sliding_window",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state state_size "
    "ssm_state_size mamba_chunk_size chunk_size",
    2: "num_experts_per_tok moe_k moe_topk attn_layer_period",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace attn_layer_offset eos_token_id",
    0: "pad_token_id bos_token_id num_kv_shared_layers",
    0.1: "initializer_range",
}
SPECIAL = {
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "falcon_h1": {"mamba_d_ssm": 128},
    "xmod": {"default_language": "en_XX"},
}


def small_config(config_class):
    defaults = config_class().to_dict()
    fields = {name: size for size, names in SIZES.items() for name in names.split() if name in defaults}
    if "qk_rope_head_dim" in fields and "head_dim" in fields:
        fields["head_dim"] = 8
    fields |= {"is_decoder": True} if "is_decoder" in defaults else {}
    for name, value in vars(config_class()).items():
        if name == "text_config":
            fields[name] = small_config(type(value)).to_dict()
        elif name.endswith("_config") and hasattr(value, "to_dict"):  # a tower that text never reaches
            fields[name] = value.to_dict() | {key: 1 for key in ("num_hidden_layers", "depth") if hasattr(value, key)}
    return config_class(**fields | SPECIAL.get(config_class.model_type, {}))


def build(family, seed=0):
    """Raises where the family cannot be built this small, or cannot run so."""
    config = small_config(CONFIG_MAPPING[family])
    with torch.device("meta"):
        if (size := AutoModelForCausalLM.from_config(config).num_parameters()) > 40e6:
            raise ValueError(f"{size:,} parameters")
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    if not own_logps(model, [6, 7], [8, 9]).isfinite().all():
        raise ValueError("its logits are not finite")
    return model


@torch.no_grad()
def own_logps(model, prompt, completion):
    ids = torch.tensor([prompt + completion[:-1]])
    logits = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits
    return logits[0, len(prompt) - 1 :, :16].log_softmax(-1)


def outcome(student, teacher, folder):
    """How the family decodes, or why it is refused. Fails if it is accepted and wrong."""
    options = {"teacher_mixed_alpha": 0.4, "learning_rate": 0.0, "max_completion_length": 10, "long_term": "sampled"}
    try:
        trainer = toy.trainer(MiniLLMTrainer, MiniLLMConfig, folder, model=student, teacher_model=teacher, **options)
    except ValueError as refusal:
        assert type(student).__name__ in str(refusal), refusal
        return f"refused: {refusal}"
    trainer.remove_callback(PrinterCallback)
    run = toy.Recorder(trainer)
    rows = list(zip(*run.rows(), strict=True))
    q, p = (torch.cat([own_logps(model.eval(), *row) for row in rows]) for model in (student, teacher))
    targets = torch.tensor([token for _, completion in rows for token in completion])
    drawn = (0.6 * q.exp() + 0.4 * p.exp()).log().gather(1, targets[:, None])[:, 0]
    assert_close(run.buffer.per_token["old_logps"][run.buffer.mask], drawn, atol=1e-3, rtol=1e-3)
    assert_close(run.log["reverse_kl"], (q.exp() * (q - p)).sum(1).mean().item(), atol=1e-5, rtol=1e-3)
    return f"right: {trainer._policy.route.reader.__name__}"


def main():
    logging.set_verbosity_error()
    counts = Counter()
    for family in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            models = [build(family, seed) for seed in (0, 1)]
        except Exception as error:
            result = f"not built: {error!r}"
        else:
            try:
                with tempfile.TemporaryDirectory() as folder:
                    result = outcome(*models, folder)
            except Exception as error:
                result = f"WRONG: {error!r}"
        counts[result if result.startswith("right") else result.partition(":")[0]] += 1
        print(f"{family:28} {result:.220}", flush=True)
    print(dict(counts))
    sys.exit(bool(counts["WRONG"]))


if __name__ == "__main__":
    main()
