"""Runs a trainer that TRL has removed, in a process that imports the older TRL from `.peers/` (`make peers`)."""

import json
import os
import subprocess
import sys
import weakref
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.harness import Bench
from benchmarks.shapes import Workload, quiet

ROOT = Path(__file__).parent.parent
VERSIONS = {"minillm": "1.14.2", "ppo": "1.12.0"}
_REPLY = "reply:"


class Peer:
    """Calling it trains once and waits. The process ends with this object."""

    def __init__(self, name: str, work: Workload) -> None:
        folder = ROOT / ".peers" / VERSIONS[name]
        if not folder.is_dir():
            raise FileNotFoundError(f"TRL {VERSIONS[name]} is not in {folder}. Run `make peers`.")
        path = os.pathsep.join(filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")]))
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.peers", name, json.dumps(asdict(work))],
            env=os.environ | {"PYTHONPATH": path, "TRL_EXPERIMENTAL_SILENCE": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        # Python keeps a running `Popen` and its pipes alive, so the peer would hold its gigabytes through later cases.
        weakref.finalize(self, self.process.communicate)

    def __call__(self) -> float:
        return self._ask("run")

    def peak_memory(self) -> float:
        return self._ask("weigh")

    def _ask(self, request: str) -> float:
        print(request, file=self.process.stdin, flush=True)
        for line in self.process.stdout or ():
            if line.startswith(_REPLY):
                return float(line.removeprefix(_REPLY))
        raise RuntimeError("The peer's process failed; its error is above.")


def minillm(work: Workload) -> Any:
    from trl.experimental.minillm import MiniLLMConfig, MiniLLMTrainer

    lengths = {"max_completion_length": work.new_tokens, "num_generations": 1, "max_steps": 1}
    return MiniLLMTrainer(
        work.model(work.student),
        work.model(work.teacher),
        args=MiniLLMConfig(**lengths, **work.training_args()),
        train_dataset=work.dataset(),
        processing_class=work.tokenizer(),
    )


def ppo(work: Workload) -> Any:
    from datasets import Dataset
    from transformers import AutoModelForSequenceClassification
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    lengths = {"response_length": work.new_tokens, "total_episodes": work.batch, "num_sample_generations": 0}
    reward, value = (work.model(work.student, AutoModelForSequenceClassification, num_labels=1) for _ in range(2))
    return PPOTrainer(
        PPOConfig(temperature=1.0, **lengths, **work.training_args()),
        work.tokenizer(),
        work.model(work.student),
        None,
        reward,
        Dataset.from_dict({"input_ids": work.prompts()}),
        value,
    )


def main() -> None:
    work = Workload(**json.loads(sys.argv[2]))
    trainer, bench = quiet({"minillm": minillm, "ppo": ppo}[sys.argv[1]](work)), Bench(work.device)
    for request in sys.stdin:
        figure = bench.peak_memory(trainer.train) if request.strip() == "weigh" else bench.time(trainer.train)
        print(f"\n{_REPLY}{figure}", flush=True)


if __name__ == "__main__":
    main()
