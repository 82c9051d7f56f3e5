"""The decoder that MiniLLM and PPO share."""

from dataclasses import replace

import torch
from torch.nn.attention import sdpa_kernel

from benchmarks.harness import Bench
from benchmarks.shapes import WORKLOADS
from tests.rollout import naive
from trl_ext.models.heads import Head
from trl_ext.models.readers import MaskingReader
from trl_ext.rollout.decoder import ATTENTION_KERNELS, decode
from trl_ext.rollout.graphs import FixedReader


@torch.no_grad()
@sdpa_kernel(ATTENTION_KERNELS)  # spare the peers cuDNN's plan for each new shape, too
def mixed(bench: Bench) -> None:
    work, on_gpu = WORKLOADS[bench.size], bench.size == "cuda"
    student, teacher = models = [work.model(work.student), work.model(work.teacher)]
    prompts, (turns, uniforms) = work.prompts(), work.draws(alpha=0.2)
    ids, mask = naive.left_padded(prompts, work.device)
    pairs = [((FixedReader if on_gpu else MaskingReader)(model), Head.of(model, work.vocab_size)) for model in models]

    def both_on_every_token() -> None:
        naive.states(teacher, prompts, naive.decode(models, prompts, turns, uniforms, [], work.vocab_size))

    def student_alone() -> None:
        options = {"max_new_tokens": work.new_tokens, "do_sample": True, "top_k": 0, "eos_token_id": None}
        output = student.generate(
            ids, attention_mask=mask, cache_implementation="static" if on_gpu else None, **options
        )
        naive.states(teacher, prompts, output[:, work.prompt_length :].tolist())

    both = "both models on every token, then scoring"
    floor = f"the student alone ({'compiled, static cache' if on_gpu else '`generate`'}), then scoring"
    bench.compare(
        "Mixed rollouts",
        lambda: decode(pairs, [(ids, mask)] * 2, turns, uniforms, []),
        {both: both_on_every_token, floor: student_alone},
        {both: 4, floor: 1} if on_gpu else {both: 1.8, floor: 1 / 1.2},
    )


def early_endings(bench: Bench) -> None:
    if bench.size == "cuda":  # graphs keep every row
        return
    work = replace(WORKLOADS[bench.size], batch=64, prompt_length=16)
    student, prompts, (turns, uniforms) = work.model(work.student), work.prompts(), work.draws(alpha=0)
    for row in range(work.batch):
        if row % 4:
            uniforms[row, 7] = 0  # draws token 0, the EOS
    pairs, peer = [(MaskingReader(student), Head.of(student, work.vocab_size))], "every row to the end"
    bench.compare(
        "Rollouts, 3 rows in 4 end at token 8",
        lambda: decode(pairs, [naive.left_padded(prompts)], turns, uniforms, [0]),
        {peer: lambda: naive.decode([student], prompts, turns, uniforms, [0], work.vocab_size)},
        {peer: 1.3},
    )


CASES = [mixed, early_endings]
