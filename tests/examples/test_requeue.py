"""A command that is killed and queued again with `auto` ends with the unbroken run's weights."""

import pytest
import torch
from safetensors.torch import load_file

from tests.launch import run_script

# The last process dies in the third step, and the launcher ends the others.
JOB = """
import os, signal
from transformers import DefaultFlowCallback
from trl_ext.cli import load

def die(self, args, state, control, **kwargs):
    if state.global_step == 2 and args.process_index == args.world_size - 1:
        os.kill(os.getpid(), signal.SIGKILL)

if "DIE" in os.environ:
    DefaultFlowCallback.on_pre_optimizer_step = die
load("minillm").main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "launch", [pytest.param(None, marks=pytest.mark.sweep), "ddp"], ids=["alone", "two processes"]
)
def test_a_killed_job_is_resumed(tmp_path, text_lm_path, text_teacher_path, launch):
    (script := tmp_path / "job.py").write_text(JOB)
    flags = ["--config", "minillm_cpu", "--model_name_or_path", text_lm_path, "--max_completion_length", 4]
    flags += [
        "--teacher_model_name_or_path",
        text_teacher_path,
        "--dataset_name",
        "sample:instructions[train:32,test:2]",
    ]
    flags += ["--max_steps", 4, "--save_strategy", "steps", "--save_steps", 1, "--per_device_train_batch_size", 2]
    flags += ["--use_peft", "--lora_r", 2, "--resume_from_checkpoint", "auto"]

    def job(folder, **options):
        return run_script(script, *flags, "--output_dir", tmp_path / folder, accelerate_config=launch, **options)

    job("unbroken")
    job("killed", env={"DIE": "1"}, fails=True)
    before = (tmp_path / "killed/checkpoint-2/optimizer.pt").stat().st_mtime_ns
    job("killed")
    assert (tmp_path / "killed/checkpoint-2/optimizer.pt").stat().st_mtime_ns == before
    weights = [load_file(tmp_path / name / "adapter_model.safetensors") for name in ("killed", "unbroken")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
