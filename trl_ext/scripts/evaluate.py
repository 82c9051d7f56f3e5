"""Score saved models on lm-eval tasks, side by side.

trl-ext evaluate --config evaluate_cpu
trl-ext evaluate --model_name_or_path outputs/a outputs/b --tasks arc_easy mmlu --output_path scores.json
"""

from dataclasses import dataclass, field

from trl_ext import evaluate
from trl_ext.models.arguments import as_list, option
from trl_ext.scripts.parser import Parser, json_object


@dataclass
class EvaluateArguments:
    model_name_or_path: list[str] = field(metadata={"help": "Models or LoRA adapters: names or folders."})
    tasks: list[str] = field(metadata={"help": "Names of lm-eval tasks, or task YAML files."})
    include_path: str | None = option("A folder of task files, to use by name.")
    output_path: str | None = option("The JSON file to write.")
    tokenizer_name_or_path: str | None = option("Default: each model's own.")
    limit: int | None = option("Score only this many rows of each task.")
    num_fewshot: int | None = option("Solved examples put before each question.")
    apply_chat_template: bool = option("Ask each question as a chat turn.", False)
    batch_size: str = option("A number, or `auto`.", "8")
    device: str | None = option("Default: the GPU, if there is one.")
    model_args: str = option('For lm-eval\'s model, as JSON: {"dtype": "float32"}.', "{}")
    gen_kwargs: str = option('For generation tasks, as JSON: {"max_gen_toks": 64}.', "{}")


def main() -> None:
    (args,) = Parser(EvaluateArguments).read()
    evaluate(
        as_list(args.model_name_or_path),
        as_list(args.tasks),
        tokenizer=args.tokenizer_name_or_path,
        include_path=args.include_path,
        output_path=args.output_path,
        device=args.device,
        limit=args.limit,
        num_fewshot=args.num_fewshot,
        apply_chat_template=args.apply_chat_template,
        batch_size=int(args.batch_size) if str(args.batch_size).isdigit() else args.batch_size,
        model_args=json_object(args.model_args, "model_args"),
        gen_kwargs=json_object(args.gen_kwargs, "gen_kwargs") or None,
    )
