"""Distil a teacher's use of a tool. The teacher reads the tool's results, and they carry no loss.

accelerate launch examples/programs/minillm_tools.py
"""

import torch
from datasets import Dataset

from trl_ext import MiniLLMConfig, MiniLLMTrainer, save_model


def multiply(a: int, b: int) -> int:
    """Multiply two integers.

    Args:
        a: The first factor.
        b: The second factor.
    """
    return a * b


questions = [f"What is {a} times {b}?" for a in range(311, 320) for b in range(47, 55)]
rows = Dataset.from_dict({"prompt": [[{"role": "user", "content": question}] for question in questions]})
data = rows.train_test_split(test_size=8, seed=0)

has_gpu = torch.cuda.is_available()
args = MiniLLMConfig(
    output_dir="outputs/tool-student",
    max_steps=8,
    per_device_train_batch_size=2,
    max_completion_length=96,  # for the whole exchange: calls, results and the answer
    chat_template_kwargs={"enable_thinking": False},
    learning_rate=2e-5,
    eval_on_start=True,
    use_cpu=not has_gpu,
    bf16=has_gpu,
)
trainer = MiniLLMTrainer(
    model="Qwen/Qwen3-0.6B",  # its chat template must be able to write tool calls
    teacher_model="Qwen/Qwen3-1.7B",
    tools=[multiply],
    args=args,
    train_dataset=data["train"],
    eval_dataset=data["test"],
)

trainer.train()
before = trainer.state.log_history[0]
after = trainer.evaluate()
save_model(trainer)  # unlike trainer.save_model(), this also gathers a sharded model
trainer.accelerator.print(f"Held-out reverse KL: {before['eval_reverse_kl']:.3f} -> {after['eval_reverse_kl']:.3f}")
trainer.accelerator.print(f"Tool calls in each answer: {after['eval_tools/call_frequency']:.2f}")
trainer.end()
