"""Sharded loading and training in bfloat16 give the figures of one process."""

import json

import pytest
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from tests import tiny
from tests.editflow.builders import trainer_for
from tests.editflow.worker import OPTIONS, ROWS
from tests.launch import run_script
from trl_ext import convert_to_parscale
from trl_ext.models.loading import load_model


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["zero3", pytest.param("fsdp", marks=pytest.mark.sweep)])
def test_two_processes_give_the_figures_of_one(backend, tmp_path):
    if backend == "zero3":
        pytest.importorskip("deepspeed")
    base = tiny.save(tiny.causal_lm(initializer_range=0.2, tie_word_embeddings=True).bfloat16(), tmp_path / "base")
    tiny.causal_lm(num_hidden_layers=3).config.save_pretrained(tiny.save(tiny.causal_lm(), tmp_path / "incomplete"))
    convert_to_parscale(base, parscale_n=2).save_pretrained(tmp_path / "parscale")
    lora = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    trainer_for(base, tmp_path / "flow-adapter", peft_config=LoraConfig(**lora)).save_model()
    untied = tiny.save(tiny.causal_lm(initializer_range=0.2), tmp_path / "untied")
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(untied), LoraConfig(task_type="CAUSAL_LM", **lora))
    adapted.get_input_embeddings().weight.data *= 2
    adapted.save_pretrained(tmp_path / "lm-adapter", save_embedding_layers=True)

    run_script(
        "tests/editflow/worker.py", tmp_path, backend, accelerate_config="ddp" if backend == "fsdp" else backend
    )

    for name, found in json.loads((tmp_path / "found.json").read_text()).items():
        if "train_loss" in found:
            args = SFTConfig(tmp_path, max_steps=1, **tiny.CPU_ARGS)
            model = load_model(tmp_path / name, role="model", trainable=True, dtype="float32")
            alone = SFTTrainer(model, args, None, Dataset.from_list([ROWS[7]]), None, tiny.tokenizer()).train()
            assert found["train_loss"] == pytest.approx(alone.training_loss, rel=0.02), name
        else:
            alone = trainer_for(str(tmp_path / name), tmp_path / "out", **OPTIONS).evaluate()
            assert found["eval_pending/insert"] == pytest.approx(alone["eval_pending/insert"])
            assert found["eval_loss"] == pytest.approx(alone["eval_loss"], rel=0.02)
