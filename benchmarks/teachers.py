"""A MiniLLM step with each kind of teacher, beside the plain local one. The models are small and random."""

import statistics
from functools import partial
from typing import Any

from transformers import AutoTokenizer

from benchmarks.harness import Bench
from benchmarks.shapes import Workload, quiet
from tests.minillm import vocabularies
from tests.minillm.server import Server
from trl_ext import MiniLLMConfig, MiniLLMTrainer, load_data


def kinds(bench: Bench) -> None:
    tiny = bench.size == "tiny"
    if tiny or bench.size == "cuda":  # no network
        ours, other = vocabularies.byte_level(), vocabularies.sentence_piece()
    else:
        ours, other = map(AutoTokenizer.from_pretrained, ("HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"))
    shape = "tiny" if tiny else "small"
    work, theirs = (Workload(shape, shape, len(each), 8, 0, 4 if tiny else 32, bench.device) for each in (ours, other))
    rows = load_data("sample:instructions", kind="prompt")["train"].take(8)
    rows = rows.map(lambda row: {"prompt": row["prompt"][-1]["content"]}).add_column("teacher_id", ["a", "b"] * 4)
    told = rows.map(lambda row: {"teacher_prompt": f"Answer in one short sentence. {row['prompt']}"})

    def trainer(teacher: Any, rows: Any = rows, **options: Any) -> MiniLLMTrainer:
        args = MiniLLMConfig(max_completion_length=work.new_tokens, max_steps=2, **work.training_args())
        return quiet(MiniLLMTrainer(work.model(shape), teacher, None, args, rows, processing_class=ours, **options))

    local = partial(trainer, teacher_processing_class=ours)
    plain, aligning = local(work.model(shape)), trainer(theirs.model(shape), teacher_processing_class=other)
    with Server(work.model(shape).cpu(), ours, room=512) as server:
        contenders = {
            "A teacher with its own prompt": local(work.model(shape), told),
            "Two teachers": local({name: work.model(shape) for name in "ab"}),
            "A teacher with another tokenizer": aligning,
            "A served teacher": trainer(server.url),
        }
        for name, contender in contenders.items():
            bench.compare(name, contender.train, {"a local teacher": plain.train}, {})

    rollouts, teacher = aligning._roll_out(list(rows))[0], aligning._teacher
    completions = rollouts.completion_ids, rollouts.sequences.mask.tolist()
    aligned, step = (
        statistics.median(bench.time(run) for _ in range(bench.repeats))
        for run in (lambda: list(map(teacher._align_completion, *completions)), aligning.train)
    )
    bench.record("Aligning two tokenizers", share_of_a_buffers_time=aligned / step)


CASES = [kinds]
