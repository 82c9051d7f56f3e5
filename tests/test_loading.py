import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig

from tests import tiny
from trl_ext.models.loading import (
    attach_adapter,
    auto_class_of,
    is_adapter,
    load_config,
    load_model,
    require_trainable,
)

IDS = torch.tensor([[6, 7, 8, 9], [9, 8, 1, tiny.PAD]])


def adapted(model, folder, **options):
    """Save a random adapter of `model`, and return the live logits."""
    model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", **options)).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return model(IDS).logits


def drop(file, part):
    save_file({key: value for key, value in load_file(file).items() if part not in key}, file, {"format": "pt"})


@pytest.mark.parametrize("part", ["layers.1.mlp.up_proj", "lm_head"])
@pytest.mark.parametrize("trainable", [False, True])
def test_missing_tensors_are_refused_by_name(tmp_path, part, trainable):
    path = tiny.save(tiny.causal_lm(), tmp_path / "base")
    adapted(load_model(path, role="model"), tmp_path / "adapter")
    drop(f"{path}/model.safetensors", part)
    for name in (path, tmp_path / "adapter"):
        with pytest.raises(ValueError, match=f"The teacher .* lacks 1 .*{part}.weight"):
            load_model(name, role="teacher", trainable=trainable)


def test_only_a_model_that_will_train_gets_a_new_head(tiny_lm_path):
    critic = load_model(tiny_lm_path, AutoModelForSequenceClassification, role="critic", trainable=True, num_labels=1)
    assert critic(IDS).logits.shape == (2, 1)
    assert load_model(critic, role="critic") is critic
    with pytest.raises(ValueError, match=r"reward model .*score\.weight"):
        load_model(tiny_lm_path, AutoModelForSequenceClassification, role="reward model")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("modules_to_save", [None, ["lm_head"]])
def test_padded_embedding_rows_are_kept(tmp_path, family, modules_to_save):
    path = tiny.save(tiny.causal_lm(family, vocab_size=24), tmp_path / "base")
    base = load_model(path, role="model")
    live = adapted(base, tmp_path / "adapter", task_type="CAUSAL_LM", modules_to_save=modules_to_save)
    assert is_adapter(tmp_path / "adapter") and not is_adapter(path)
    assert load_config(tmp_path / "adapter").vocab_size == 24
    torch.testing.assert_close(load_model(tmp_path / "adapter", role="model")(IDS).logits, live)


def test_a_vocabulary_grown_for_training_is_grown_again(tiny_lm_path, tmp_path):
    base = load_model(tiny_lm_path, role="model")
    base.resize_token_embeddings(20, mean_resizing=False)
    live = adapted(base, tmp_path)
    torch.testing.assert_close(load_model(tmp_path, role="model")(IDS).logits, live)


@pytest.mark.parametrize("labels", [1, 3])
def test_a_lora_reward_model_keeps_its_head_and_its_pad_token(tmp_path, labels):
    path = tiny.save(tiny.causal_lm(pad_token_id=None), tmp_path / "base")
    base = AutoModelForSequenceClassification.from_pretrained(path, num_labels=labels, pad_token_id=tiny.PAD)
    live = adapted(base, adapter := tmp_path / "adapter", task_type="SEQ_CLS")
    config = load_config(adapter)
    assert (config.num_labels, config.architectures) == (labels, ["LlamaForSequenceClassification"])
    torch.testing.assert_close(load_model(adapter, auto_class_of(adapter), role="reward model")(IDS).logits, live)
    with pytest.raises(ValueError, match="teacher must be an AutoModelForCausalLM"):
        load_model(adapter, role="teacher")


def test_a_frozen_adapter_is_explained(tiny_lm_path, tmp_path):
    adapted(load_model(tiny_lm_path, role="model"), tmp_path, modules_to_save=["lm_head"])
    require_trainable(load_model(tmp_path, role="model", trainable=True))
    through_peft = PeftModel.from_pretrained(load_model(tiny_lm_path, role="model"), tmp_path)
    for frozen in (through_peft, load_model(tmp_path, role="model")):
        with pytest.raises(ValueError, match="is_trainable=True"):
            require_trainable(frozen)
    with pytest.raises(ValueError, match="Every weight"):
        require_trainable(tiny.causal_lm().requires_grad_(False))


def test_an_adapter_that_does_not_fit_is_refused(tiny_lm_path, tmp_path):
    adapted(load_model(tiny_lm_path, role="model"), tmp_path)
    for other in ({"num_hidden_layers": 1}, {"intermediate_size": 48}):
        with pytest.raises(ValueError, match="does not fit"):
            attach_adapter(tiny.causal_lm(**other), tmp_path)
    with pytest.raises(ValueError, match="not an adapter"):
        attach_adapter(tiny.causal_lm(), tiny_lm_path)
    tiny.save(tiny.causal_lm(), tmp_path)
    with pytest.raises(ValueError, match="both a whole model and an adapter"):
        load_model(tmp_path, role="model")


def test_an_adapter_loads_on_a_quantised_base(tiny_lm_path, tmp_path):
    pytest.importorskip("bitsandbytes")
    options = {"quantization_config": BitsAndBytesConfig(load_in_8bit=True), "device_map": "cpu"}
    live = adapted(AutoModelForCausalLM.from_pretrained(tiny_lm_path, **options), tmp_path)
    loaded = load_model(tmp_path, role="model", **options)
    assert loaded.is_loaded_in_8bit
    torch.testing.assert_close(loaded(IDS).logits, live)
