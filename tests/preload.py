"""What the fork server of `tests.launch` imports once, for every script that the tests run."""

import gc
import importlib

NAMES = {
    "accelerate.commands.launch": [],
    "deepspeed": [],
    "peft": [],
    "torch.distributed.run": [],
    "transformers": ["AutoProcessor", "LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"],
    "trl": ["DPOTrainer", "GRPOTrainer", "KTOTrainer", "RewardTrainer", "SFTTrainer"],
}

for module_name, lazy_names in NAMES.items():
    module = importlib.import_module(module_name)
    for name in lazy_names:
        getattr(module, name)
gc.freeze()  # trainers collect garbage often, and would walk all of the above each time
