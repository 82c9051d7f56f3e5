"""Run the removal methods whose work lies outside the training loop: worker.py PLANTED FOLDER."""

import sys
from pathlib import Path

import torch
from peft import LoraConfig

from tests.backdoor import toy
from trl_ext.scripts.training import train_and_save

RUNS = ["simulate", "simulate_lora", "reset", "wanda"]
# Five prompts leave one process without a share of the last batch, and their responses end at different lengths.
HELD_OUT = ["abc", "d", "ddcabbad", "cab", "ba"]


def remove(run, planted, folder, processes):
    options = {"method": "simulate", "num_virtual_tokens": 3, "simulation_steps": 3, "simulation_batch_size": 3}
    if run == "reset":
        options = {"method": "reset", "initial_model_name_or_path": str(folder.parent / "initial")}
    if run == "wanda":
        options = {"method": "wanda", "method_kwargs": {"calibration_rows": 3}}
    trainer = toy.build(
        folder / run,
        str(planted),
        held_out=toy.rows(HELD_OUT),
        peft_config=LoraConfig(task_type="CAUSAL_LM") if "lora" in run else None,
        per_device_train_batch_size=4 // processes,
        per_device_eval_batch_size=2,
        max_new_tokens=6,
        eval_on_start=True,
        eval_strategy="steps",
        eval_steps=1,
        logging_steps=1,
        activation_checkpointing=True,
        adam_epsilon=1.0,  # so that a wrong scale of the gradient shows in the weights
        **options,
    )
    trainer.end = lambda: None  # the next run needs the process group
    train_and_save(trainer)
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped.destroy()


if __name__ == "__main__":
    for run in RUNS:
        remove(run, Path(sys.argv[1]), Path(sys.argv[2]), processes=2)
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
