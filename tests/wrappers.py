"""Tiny text models inside vision wrappers, saved with a processor's files."""

import json

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests import tiny

TEXT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
TEXT |= {"intermediate_size": 64, "pad_token_id": tiny.PAD, "eos_token_id": tiny.EOS, "bos_token_id": None}
VISION = {"hidden_size": 16, "intermediate_size": 16}
FAMILIES = {
    "gemma3": (
        {},
        {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4},
        {"mm_tokens_per_image": 1},
    ),
    "gemma4": (
        {
            "layer_types": ["sliding_attention", "full_attention"],
            "global_head_dim": 8,
            "hidden_size_per_layer_input": 0,
        },
        {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4},
        {},
    ),
    "qwen3_5": (
        {"layer_types": ["full_attention"] * 2},
        {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4, "patch_size": 2},
        {},
    ),
}
PROCESSOR = {"processor_class": "LlavaProcessor", "image_processor": {"image_processor_type": "CLIPImageProcessor"}}


def save(family, folder, tokenizer=None):
    """The processor is LLaVA's, which opens without torchvision."""
    tokenizer, (text, vision, others) = tokenizer or tiny.tokenizer(), FAMILIES[family]
    text = TEXT | text | {"vocab_size": len(tokenizer)}
    config = AutoConfig.for_model(family, text_config=text, vision_config=VISION | vision, **others)
    torch.manual_seed(0)
    path = tiny.save(AutoModelForImageTextToText.from_config(config), folder, tokenizer)
    (folder / "processor_config.json").write_text(json.dumps(PROCESSOR))
    return path
