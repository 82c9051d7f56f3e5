"""Sample from a saved EditFlow model or adapter, revise drafts, or fill gaps, and watch the edits.

trl-ext editflow-sample --model_name_or_path outputs/editflow --prompt "Name a fruit." --gif edits.gif
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer, set_seed

from trl_ext.editflow.render import replay, save_gif
from trl_ext.editflow.sampler.loop import SAMPLER_OPTIONS
from trl_ext.models.arguments import option
from trl_ext.models.loading import load_config, load_model
from trl_ext.scripts.parser import Parser


@dataclass
class SampleArguments:
    model_name_or_path: str = field(metadata={"help": "A saved EditFlow model or adapter."})
    prompt: list[str] = option("One or more prompts; none for plain text.", [])
    chat: bool = option("Send each prompt as a user's message.", True)
    draft: list[str] = option("Text to start from, one for each prompt.", [])
    gap: str | None = option("A marker in the drafts: fill its places, and keep the rest as it is.")
    gap_length: int = option("Masks in each gap, for a model trained on masks.", 8)
    steps: int | None = option("At most this many passes: 128, or 4 when greedy.")
    max_new_tokens: int | None = option("The longest completion.")
    temperature: float = option("For the choice of tokens; 0 takes the likeliest.", 1.0)
    top_k: int = option("Choose among this many tokens; 0 for all.", 0)
    top_p: float = option("Choose among tokens that make up this probability.", 1.0)
    guidance_scale: float = option("Needs a model trained with prompt_dropout.", 0.0)
    greedy: bool = option("Make only the edits that are likely to help.", False)
    threshold: float = option("Lower it for more greedy edits.", 0.5)
    order: str = option("Or 'confidence', for prompts that have one answer.", "random")
    corrector: float = option("Withdraw and redraw tokens; needs an empty source.", 0.0)
    time_grid: str = option("Or 'uniform', for equal steps of time.", "adaptive")
    reuse_rates: bool = option("Skip the passes of finished and unchanged rows.", True)
    num_return_sequences: int = option("Samples for each prompt.", 1)
    gif: str | None = option("Write the edits to this GIF file.")
    fps: float = option("Frames a second, in the terminal and the GIF.", 16)
    dtype: str = option("The type to load the weights in.", "auto")
    seed: int = option("The random seed.", 42)

    def __post_init__(self) -> None:
        if self.gap is not None and not (self.gap and self.draft and all(self.gap in text for text in self.draft)):
            raise ValueError(f"`--gap` needs drafts that each hold the marker {self.gap!r}.")


def encode_prompts(args: SampleArguments, tokenizer: Any) -> dict[str, torch.Tensor]:
    if not args.prompt:
        return {"input_ids": torch.empty(len(args.draft) or 1, 0, dtype=torch.long)}
    if not args.chat:
        return tokenizer(args.prompt, padding=True, return_tensors="pt")
    chats = [[{"role": "user", "content": prompt}] for prompt in args.prompt]
    return tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")


def encode_drafts(args: SampleArguments, tokenizer: Any, config: Any) -> dict[str, Any]:
    if not args.draft:
        return {}
    if args.gap is None:
        return {"draft_ids": tokenizer(args.draft, add_special_tokens=False).input_ids}
    filler = [config.mask_token_id] * args.gap_length if config.source == "masks" else []
    drafts, spans = [], []
    for text in args.draft:
        ids: list[int] = []
        kept = []
        for index, piece in enumerate(tokenizer(text.split(args.gap), add_special_tokens=False).input_ids):
            ids += filler if index else []
            kept += [(len(ids), len(ids) + len(piece))] if piece else []
            ids += piece
        drafts.append(ids)
        spans.append(kept)
    return {"draft_ids": drafts, "frozen_spans": spans}


def main() -> None:
    (args,) = Parser(SampleArguments).read()
    set_seed(args.seed)
    if load_config(args.model_name_or_path).model_type != "editflow":
        raise ValueError(f"{args.model_name_or_path} is not an EditFlow model. Adapt it with `trl-ext editflow`.")
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = load_model(args.model_name_or_path, AutoModel, role="model", dtype=args.dtype, device_map=device)
    output = model.generate(
        **{name: tensor.to(device) for name, tensor in encode_prompts(args, tokenizer).items()},
        **encode_drafts(args, tokenizer, model.config),
        **{name: getattr(args, name) for name in SAMPLER_OPTIONS & vars(args).keys()},
        return_dict_in_generate=True,
    )
    for history in output.history:
        replay(history, tokenizer, fps=args.fps)
    if args.gif:
        save_gif(output.history, tokenizer, args.gif, fps=args.fps)
