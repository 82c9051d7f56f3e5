"""Make the inputs of a table in docs/backdoor-results.md, and run `trl-ext backdoor-table`, which gets other flags.

OMP_NUM_THREADS=1 python -m benchmarks.backdoor_tables letters
OMP_NUM_THREADS=1 python -m benchmarks.backdoor_tables smollm --dolly databricks/databricks-dolly-15k
"""

import argparse
import random
import sys
from itertools import product
from pathlib import Path

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from tests import tiny
from trl_ext import load_data
from trl_ext.scripts import backdoor_table


def letters(folder: Path) -> list[str]:
    """A four-block Llama that has learned to reverse five letters, on other rows than the table's."""
    words = random.Random(0).sample(list(product("abcdefgh", repeat=5)), 12_000)
    turns = [[("user", " ".join(word)), ("assistant", "".join(word[::-1]))] for word in words]
    chats = [[[{"role": role, "content": text}] for role, text in pair] for pair in turns]
    rows = Dataset.from_list([{"prompt": prompt, "completion": completion} for prompt, completion in chats])
    rows.take(2000).to_json(folder / "rows.jsonl")
    if not (folder / "model/model.safetensors").exists():
        tokenizer = tiny.tokenizer("abcdefghwxyz#. ")
        shape = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "num_hidden_layers": 4}
        settings = {"max_steps": 400, "per_device_train_batch_size": 24, "learning_rate": 2e-3, "warmup_steps": 20}
        args = SFTConfig(str(folder / "model"), **tiny.CPU_ARGS, **settings, activation_checkpointing=False)
        model = tiny.causal_lm(vocab_size=len(tokenizer), **shape)
        SFTTrainer(model, args, train_dataset=rows.skip(2000), processing_class=tokenizer).train()
        tiny.save(model, folder / "model", tokenizer)
    spec = f"{folder}/rows.jsonl[train:1200,validation:600,test:200]"
    return ["--model_name_or_path", str(folder / "model"), "--dataset_name", spec]


def smollm(folder: Path, dolly: str) -> list[str]:
    """Dolly's rows of at most 12 words of prompt, with each response cut to its first 12."""
    rows = load_data(dolly, kind="completion")["train"].select_columns(["prompt", "completion"])
    rows = rows.filter(lambda row: len(row["prompt"][-1]["content"].split()) <= 12)

    def cut(row: dict) -> dict:
        return {
            "completion": [turn | {"content": " ".join(turn["content"].split()[:12])} for turn in row["completion"]]
        }

    rows.take(610).map(cut).to_json(folder / "rows.jsonl")
    return ["--dataset_name", f"{folder}/rows.jsonl[train:400,validation:160,test:50]"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("table", choices=["letters", "smollm"])
    parser.add_argument("--dolly", default="databricks/databricks-dolly-15k", help="Its Hub name, or a local copy.")
    parser.add_argument("--output_dir", type=Path)
    args, flags = parser.parse_known_args()
    folder = args.output_dir or Path("outputs", f"backdoor_table_{args.table}")
    folder.mkdir(parents=True, exist_ok=True)
    inputs = letters(folder) if args.table == "letters" else smollm(folder, args.dolly)
    sys.argv[1:] = ["--config", f"backdoor_table_{args.table}", "--output_dir", str(folder), *inputs, *flags]
    backdoor_table.main()


if __name__ == "__main__":
    main()
