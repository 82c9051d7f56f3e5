"""What ParScale adds to a bfloat16 base trains, and is saved and loaded, in float32."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from tests import tiny
from trl_ext import ParScaleCallback, convert_to_parscale, freeze_pretrained
from trl_ext.models.loading import load_model
from trl_ext.quantization import keep_4bit_trainable

IDS = torch.tensor([[6, 7, 8, 9]])


@pytest.fixture
def half_base(tmp_path):
    return tiny.save(tiny.causal_lm().bfloat16(), tmp_path / "base")


@pytest.mark.parametrize("gate", [True, False])
@pytest.mark.parametrize("bf16", [True, False])
def test_small_updates_survive_training_saving_and_loading(half_base, tmp_path, gate, bf16):
    model = convert_to_parscale(half_base, parscale_n=2, parscale_prefix_gate=gate, enable_cross_attn=True)
    freeze_pretrained(model)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    norm = model.model.layers[0].cross_replica_layernorm.weight  # it starts at 1, where bfloat16 steps by 0.004
    args = SFTConfig(tmp_path, max_steps=3, learning_rate=1e-4, **tiny.CPU_ARGS | {"bf16": bf16})
    trainer = SFTTrainer(model, args, None, Dataset.from_dict({"text": ["abcde"] * 8}), None, tiny.tokenizer())
    trainer.train()
    assert 0 < (norm - 1).abs().max() < 1e-3
    trainer.save_model(str(tmp_path / "saved"))
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert loaded.generate(IDS, max_new_tokens=2, min_new_tokens=2).shape == (1, 6)


def test_an_adapter_keeps_its_new_modules_exactly(half_base, tmp_path):
    convert_to_parscale(half_base, parscale_n=2).save_pretrained(tmp_path / "converted")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "converted")
    live = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=model.parscale_modules))
    for weight in live.parameters():
        if weight.requires_grad:
            assert weight.dtype == torch.float32
            weight.data.normal_(std=0.1)
    live.save_pretrained(tmp_path / "adapter")
    assert torch.equal(load_model(tmp_path / "adapter", role="model")(IDS).logits, live.eval()(IDS).logits)


def test_new_weights_are_float32_beside_any_dtype_and_a_cast_is_warned_of(half_base):
    model = convert_to_parscale(half_base, parscale_n=2, dtype="bfloat16")
    assert model.dtype == torch.bfloat16 and model.model.layers[0].self_attn.prefix.prefix_k.dtype == torch.float32
    with pytest.warns(UserWarning, match="round away"):
        model.bfloat16().train()(IDS)


def test_qlora_under_bf16_starts_from_the_saved_prefixes_and_keeps_small_updates(half_base, tmp_path):
    converted = convert_to_parscale(half_base, parscale_n=2, parscale_prefix_gate=False)
    converted.save_pretrained(tmp_path / "converted")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "converted", quantization_config=four_bits)
    keep_4bit_trainable(model)
    adapter = LoraConfig(target_modules=["q_proj"], modules_to_save=model.parscale_modules, task_type="CAUSAL_LM")
    args = SFTConfig(tmp_path, max_steps=2, learning_rate=1e-6, **tiny.CPU_ARGS | {"bf16": True})
    rows = Dataset.from_dict({"text": ["abcde"] * 8})
    trainer = SFTTrainer(model, args, None, rows, None, tiny.tokenizer(), peft_config=adapter)
    trainer.add_callback(ParScaleCallback(trainer))
    start, trained = (each.model.layers[0].self_attn.prefix.prefix_v for each in (converted, model))
    assert trained.requires_grad and torch.equal(trained, start)
    trainer.train()
    assert (trained != start).float().mean() > 0.9 and (trained - start).abs().max() < 1e-5


def test_a_saved_adapter_is_not_converted(half_base, tmp_path):
    get_peft_model(AutoModelForCausalLM.from_pretrained(half_base), LoraConfig()).save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="Merge the model's adapter"):
        convert_to_parscale(tmp_path / "adapter", parscale_n=2)
