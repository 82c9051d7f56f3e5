"""Half-precision backbones and autocast, and numbers that are not finite."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModel, BitsAndBytesConfig

from tests import tiny
from tests.editflow.builders import ROWS, flow_model, trainer_for
from trl_ext import EditFlowConfig, EditFlowModel, EditFlowTrainer
from trl_ext.editflow.network import ADDED_MODULES
from trl_ext.editflow.paths import INSERT, pending_edits

IDS = torch.tensor([[6, 7, 8, 9]])
HALF = {"model_init_kwargs": {"dtype": "bfloat16"}}


def added_weights(model):
    return {name: p for name, p in model.named_parameters() if set(name.split(".")) & set(ADDED_MODULES)}


@pytest.mark.parametrize("lora", [False, True])
def test_small_updates_survive_beside_a_bfloat16_backbone(tiny_lm_path, tmp_path, lora):
    peft_config = LoraConfig(target_modules="all-linear") if lora else None
    trainer = trainer_for(tiny_lm_path, tmp_path, peft_config=peft_config, learning_rate=1e-4, bf16=True, **HALF)
    backbone_dtype = torch.bfloat16 if lora else torch.float32  # whatever trains gets float32 masters
    assert trainer.model.get_input_embeddings().weight.dtype == backbone_dtype
    trainer.train()
    trained = added_weights(trainer.model)
    assert {weight.dtype for weight in trained.values()} == {torch.float32}
    assert 0 < (trainer.model.rate_head.bias + 4).abs().max() < 1e-3  # at -4, bfloat16 steps by 0.016
    trainer.save_model()
    loaded = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.get_input_embeddings().weight, trainer.model.get_input_embeddings().weight)
    torch.testing.assert_close(added_weights(loaded), trained, rtol=0, atol=0)


def test_qlora_trains_in_float32_and_reopens_unrounded(tiny_lm_path, tmp_path):
    pytest.importorskip("bitsandbytes")

    def qlora(model, output_dir, **options):
        args = EditFlowConfig(str(output_dir), max_steps=1, **tiny.CPU_ARGS | HALF | {"bf16": True})
        quantization = BitsAndBytesConfig(load_in_4bit=True)
        return EditFlowTrainer(model, args, Dataset.from_list(ROWS), quantization_config=quantization, **options)

    def trained(trainer):
        return {name: weight for name, weight in trainer.model.named_parameters() if weight.requires_grad}

    trainer = qlora(tiny_lm_path, tmp_path / "first", peft_config=LoraConfig(target_modules="all-linear"))
    trainer.train()
    assert {weight.dtype for weight in trained(trainer).values()} == {torch.float32}
    assert 0 < (trainer.model.rate_head.bias + 4).abs().max() < 1e-3
    trainer.save_model()
    reopened = qlora(str(tmp_path / "first"), tmp_path / "second")
    torch.testing.assert_close(trained(reopened), trained(trainer), rtol=0, atol=0)


def test_an_adapter_trained_in_float32_merges_in_float32(tmp_path):
    path = tiny.save(tiny.causal_lm().bfloat16(), tmp_path / "base")
    trainer = trainer_for(path, tmp_path / "adapter", peft_config=LoraConfig(), learning_rate=1e-3)
    trainer.train()
    trainer.save_model()
    merged = AutoModel.from_pretrained(tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(merged(IDS).features, trainer.model.eval()(IDS).features)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_and_rates_are_computed_in_float32(dtype, autocast):
    model = flow_model("bert", rates=[0.0181, 0.0182, 0.0183]).to(dtype).float()
    for head in (model.insert_head, model.substitute_head):
        head.bias.data.fill_(-1024)  # where float16 steps by 1, and bfloat16 by 8
    edits = pending_edits(torch.tensor([[6, -1, 7, 8, 9]]), torch.tensor([[6, 10, 7, 11, 12]]))

    def figures():
        output = model(IDS, edits=edits)
        logits = model.token_head(INSERT, output.features, torch.tensor([0]), torch.tensor([1]))
        return output.token_log_probs, logits.log_softmax(-1), output.log_rates

    expected = figures()
    model.to(torch.float32 if autocast else dtype)
    with torch.autocast("cpu", dtype, enabled=autocast):
        torch.testing.assert_close(figures(), expected, atol=0.01, rtol=0)


def test_a_logit_cap_is_kept_in_training_and_saved(tmp_path):
    source = tiny.causal_lm("gemma2", final_logit_softcapping=0.2, is_causal=False)
    EditFlowModel.from_backbone(tiny.save(source, tmp_path / "base")).save_pretrained(tmp_path / "saved")
    edits = pending_edits(torch.tensor([[6, 7, -1, 8, 9]]), torch.tensor([[6, 7, 10, 8, 9]]))
    found = AutoModel.from_pretrained(tmp_path / "saved")(IDS, edits=edits).token_log_probs
    torch.testing.assert_close(found[0], source(IDS).logits[0, 1].log_softmax(-1)[10])


@pytest.mark.parametrize("term", ["loss", "gradient"])
def test_no_step_is_made_from_a_number_that_is_not_finite(term, tmp_path):
    model = flow_model()
    trainer = trainer_for(model, tmp_path)
    if term == "loss":
        model.rate_head.register_forward_hook(lambda *call: call[-1] * torch.inf)
    else:
        model.rate_head.weight.register_hook(lambda gradient: gradient * torch.nan)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with pytest.raises(FloatingPointError, match=f"{term} .* the EditFlow model"):
        trainer.train()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
