from pathlib import Path

import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig

from tests import tiny
from tests.runs.toy import SAVING, TEXTS, Resumable


@pytest.fixture
def build(tmp_path, tiny_lm_path):
    def build(model=tiny_lm_path, lora=False, folder="out", texts=TEXTS, given=None, **fields):
        args = SFTConfig(str(tmp_path / folder), per_device_train_batch_size=2, **tiny.CPU_ARGS | SAVING | fields)
        adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None
        rows = Dataset.from_dict({"text": texts})
        model = str(model) if isinstance(model, Path) else model
        inputs = {"train_dataset": rows, "processing_class": tiny.tokenizer(), "peft_config": adapter}
        return Resumable(model, args, **inputs | (given or {}))

    return build
