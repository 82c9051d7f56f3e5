"""Tiny vision models of three families, with processors, and rows that only their pixels tell apart."""

import torch
import transformers
from datasets import Dataset
from PIL import Image

from tests import tiny

COLOURS = {"red": 6, "blue": 7}  # and the token that names each
TEMPLATE = (
    "{% for m in messages %}{{ '<assistant>' if m.role == 'assistant' else '<user>' }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<eos>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
START, IMAGE, END, VIDEO, SIZE = 16, 17, 18, 19, 20
_TEXT = {"vocab_size": SIZE, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_VISION |= {"image_size": 8, "patch_size": 4}


def _tokenizer():
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<start>", "<image>", "<end>", "<video>"]})
    names = {"boi_token": "<start>", "image_token": "<image>", "eoi_token": "<end>", "video_token": "<video>"}
    tokenizer._set_model_specific_special_tokens(names)
    return tokenizer


def _template(image):
    return TEMPLATE.replace("IMAGE", repr(image))


def _model(config, seed):
    torch.manual_seed(seed)
    return transformers.AutoModelForImageTextToText.from_config(config).eval()


def gemma3(seed=0):
    """One token for an image, which needs token types."""
    ids = {"boi_token_index": START, "image_token_index": IMAGE, "eoi_token_index": END, "eos_token_id": 1}
    config = transformers.Gemma3Config(text_config=_TEXT, vision_config=_VISION, mm_tokens_per_image=4, **ids)
    model = _model(config, seed)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.3)
    images = transformers.Gemma3ImageProcessorPil(size={"height": 8, "width": 8})
    return model, transformers.Gemma3Processor(images, _tokenizer(), _template("<start>"), image_seq_length=4)


def llava(seed=1):
    text, tower = {"model_type": "llama", **_TEXT}, {"model_type": "clip_vision_model", **_VISION, "image_size": 12}
    config = transformers.LlavaConfig(text_config=text, vision_config=tower, image_token_index=IMAGE)
    config.vision_feature_layer = -1
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = transformers.LlavaProcessor(images, _tokenizer(), chat_template=_template("<image>"), **options)
    return _model(config, seed), processor


class _Qwen2VLProcessor(transformers.Qwen2VLProcessor):
    def check_argument_for_proper_class(self, name, argument):
        """Its video processor would need torchvision."""


def qwen2_vl(seed=2):
    """Any number of patches for an image, and positions in three dimensions."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    tower = {"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "vision_start_token_id": START}
    config = transformers.Qwen2VLConfig(text_config=_TEXT | {"rope_parameters": rope}, vision_config=tower, **ids)
    images = transformers.Qwen2VLImageProcessorPil(patch_size=2, min_pixels=16, max_pixels=256)
    processor = _Qwen2VLProcessor(images, _tokenizer(), None, chat_template=_template("<start><image><end>"))
    return _model(config, seed), processor


def rows(count=8):
    colours = [list(COLOURS)[row % 2] for row in range(count)]
    prompts = [[{"role": "user", "content": "j" * (1 + row // 2 % 2)}] for row in range(count)]
    images = [Image.new("RGB", (8, 8 + 4 * (row % 3)), colour) for row, colour in enumerate(colours)]
    return Dataset.from_dict({"prompt": prompts, "image": images, "colour": colours})


def own_logits(model, processor, row, completion):
    """By the model's own forward, on one row: (tokens, vocabulary)."""
    images = row.get("images") or ([row["image"]] if row.get("image") else [])
    text = {"type": "text", "text": row["prompt"][0]["content"]}
    messages = [{"role": "user", "content": [*({"type": "image", "image": image} for image in images), text]}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = dict(processor.apply_chat_template(messages, **options))
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([completion[:-1]], dtype=torch.long)], 1)
    for name in inputs.keys() & {"attention_mask", "token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(completion) - 1), value=name == "attention_mask")
    return model(**inputs, use_cache=False).logits[0, -len(completion) :]
