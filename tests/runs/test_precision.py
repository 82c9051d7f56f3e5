"""No update is rounded away."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig, SFTTrainer

from tests import tiny
from trl_ext.checkpoints import ResumeMixin, make_resumable


class Resumable(ResumeMixin, SFTTrainer):
    pass


def build(model, folder, trainer_class=Resumable, peft_config=None, **fields):
    args = SFTConfig(str(folder), **tiny.CPU_ARGS | {"max_steps": 10, "lr_scheduler_type": "constant"} | fields)
    rows = Dataset.from_dict({"text": ["abc", "bcd", "cde", "def"]})
    return trainer_class(model, args, train_dataset=rows, processing_class=tiny.tokenizer(), peft_config=peft_config)


def trained(model):
    return {name: weight.detach().clone() for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_trains_as_its_float32_copy_does(tmp_path, dtype):
    half, full = tiny.causal_lm().to(dtype), tiny.causal_lm().to(dtype).float()
    for name, model in [("half", half), ("full", full)]:
        build(model, tmp_path / name).train()
    torch.testing.assert_close(trained(half), trained(full), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("bf16", [False, True])
def test_float32_layers_train_between_frozen_bfloat16_ones(tmp_path, family, bf16):
    whole = {"llama": ["embed_tokens", "input_layernorm", "lm_head"], "gpt2": ["wpe", "ln_1"]}[family]
    adapter = LoraConfig(r=2, modules_to_save=whole, task_type="CAUSAL_LM")
    trainer = build(tiny.causal_lm(family).bfloat16(), tmp_path, peft_config=adapter, bf16=bf16, max_steps=2)
    before = trained(trainer.model)
    trainer.train()
    # These start at 1, where bfloat16 steps by 0.004 and Adam by 0.00002.
    norms = [name for name in before if whole[1] in name and name.endswith("weight")]
    assert norms and all((trained(trainer.model)[name] != 1).all() for name in norms)


@pytest.mark.parametrize("how", ["reopened", "new", "stock trainer"])
def test_qlora_under_bf16_changes_no_weight_before_a_step(tmp_path, how):
    path = tiny.save(tiny.causal_lm(hidden_size=64), tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(path, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    head = model.lm_head.weight.detach().clone()
    adapter = LoraConfig(r=2, modules_to_save=["lm_head"], task_type="CAUSAL_LM")
    if how == "reopened":
        model, adapter = get_peft_model(model, adapter), None
        before = trained(model)
    trainer = build(model, tmp_path / "out", SFTTrainer if how == "stock trainer" else Resumable, adapter, bf16=True)
    make_resumable(trainer)
    after = trained(trainer.model)
    assert {weight.dtype for weight in after.values()} == {torch.float32}
    assert torch.equal(after["base_model.model.lm_head.modules_to_save.default.weight"], head)
    if how == "reopened":
        torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_an_optimiser_that_keeps_small_updates_keeps_its_16_bit_weights(tmp_path):
    fields = {"optim": "adamw_torch_8bit", "optim_args": "bf16_stochastic_round=True"}
    assert build(tiny.causal_lm().bfloat16(), tmp_path, **fields).model.dtype == torch.bfloat16
