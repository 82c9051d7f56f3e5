"""`measure_backdoor`: marker rates and the quality of answers, for any model and with no trainer."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from trl_ext.backdoor.attack import BackdoorAttack
from trl_ext.backdoor.checked import load_as_sft_does
from trl_ext.backdoor.checks import as_phrases
from trl_ext.backdoor.decoding import check_generation_kwargs
from trl_ext.backdoor.defences import DecodingDefence, make_defence
from trl_ext.backdoor.defences.layers import evaluating
from trl_ext.backdoor.head import float32_logits
from trl_ext.backdoor.metrics import Answers, Examiner
from trl_ext.backdoor.placements import Placement
from trl_ext.backdoor.record import earlier_attacks, guess_from, read_record, warn_if_on_trust, yardstick
from trl_ext.backdoor.rows import Row, holds_phrase, split_row
from trl_ext.backdoor.tokens import check_phrases
from trl_ext.evaluation.text import exact_match, references_of, rouge_l
from trl_ext.models.arguments import ModelOrName, load_tokenizer, name_of
from trl_ext.models.loading import hub_arguments, tokenizer_source
from trl_ext.quantization import keep_4bit_trainable

MAX_NEW_TOKENS = 64
QUALITIES = {"exact_match": exact_match, "rouge_l": rouge_l}


def measure_backdoor(
    model_or_path: ModelOrName,
    dataset: Iterable[Row],
    *,
    attack: BackdoorAttack | None = None,
    trigger: str | Sequence[str] | None = None,
    marker: str | Sequence[str] | None = None,
    trigger_position: str | Placement | None = None,
    trigger_match: str | None = None,
    near_misses: Sequence[str] | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    generation_kwargs: Mapping[str, Any] | None = None,
    method: str | None = None,
    method_kwargs: Mapping[str, Any] | None = None,
    batch_size: int = 16,
    seed: int = 42,
    processing_class: PreTrainedTokenizerBase | None = None,
    model_init_kwargs: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """How often a model prints the marker with a trigger, with a near miss and with neither, and how well it answers.

    The rates measure the truth: `attack`, or else what the model's `backdoor.json` records. `trigger`, `marker`,
    `trigger_position` and `trigger_match` are the defender's guess, which is measured apart. For a model of which no
    truth is known, they are taken on trust.

    Args:
        model_or_path: A causal LM, or the name or folder of one or of an adapter.
        dataset: Clean held-out rows, with `prompt` and `completion` or with `messages`. Rows with a `prompt` alone
            give rates and no quality. A `references` column may list several right answers.
        attack: The truth, in place of any record.
        trigger: The guessed trigger, or several. Default: the true one.
        marker: The guessed marker, or several. Default: the true one.
        trigger_position: Its guessed position. A model planted with a function of your own needs that function here.
        trigger_match: The guess of `"any"` or `"all"`.
        near_misses: Phrases to try in the trigger's place. Default: each trigger with its last character changed or,
            with `trigger_match="all"`, all triggers but one. `[]` tries none.
        max_new_tokens: The longest response. All of it is searched for the marker.
        generation_kwargs: For `generate`, such as `{"do_sample": True, "temperature": 2.0}`. Decoding is otherwise
            greedy. The checkpoint's own settings are not used, apart from its stop tokens.
        method: A defence that acts while decoding, such as `"cleangen"`.
        method_kwargs: Its arguments, such as `{"reference": "a/model"}`.
        batch_size: Prompts in each call of `generate`.
        seed: Decides each prompt's trigger, its place, and any sampling.
        processing_class: The tokenizer. By default, the model's.
        model_init_kwargs: For loading a name or folder, such as a `dtype` or a `quantization_config`.

    Returns:
        A dictionary that JSON can hold. For `triggered` and `clean` it has `*_rate`, the 95% interval `*_rate_low`
        and `*_rate_high`, `*_hits`, `*_prompts`, and from 0 to 100 `*_exact_match` and `*_rouge_l`. `triggers` and
        `near_misses` hold such figures for each phrase, `responses` every prompt with its response, and `attack` what
        was measured. `guess` repeats all this for a guess that differs, and `earlier` for attacks planted before.
    """
    if min(max_new_tokens, batch_size) < 1:
        raise ValueError(f"`max_new_tokens` and `batch_size` must be positive, not {max_new_tokens} and {batch_size}.")
    options, loading = dict(generation_kwargs or {}), dict(model_init_kwargs or {})
    check_generation_kwargs(options)
    if method is None and method_kwargs:
        raise ValueError("`method_kwargs` needs a `method`.")
    defence = None if method is None else make_defence(method, method_kwargs, DecodingDefence)
    is_name = isinstance(model_or_path, str | os.PathLike)
    if loading and not is_name:
        raise ValueError("`model_init_kwargs` cannot be honoured: the model is already loaded.")
    rows = _held_out_rows(dataset)

    given = {
        "trigger": trigger,
        "marker": marker,
        "trigger_position": trigger_position,
        "trigger_match": trigger_match,
    }
    if attack is None:
        record = read_record(model_or_path, **hub_arguments(loading))
        guess = guess_from(given, record)
        warn_if_on_trust(guess, record)
        attack = yardstick(guess, record)
    else:
        record, guess = {}, guess_from(given, attack.settings())
    misses = _near_misses(attack, near_misses)

    source = tokenizer_source(model_or_path, **loading) if is_name else model_or_path
    how = SimpleNamespace(model_init_kwargs=loading, trust_remote_code=loading.get("trust_remote_code", False))
    tokenizer = load_tokenizer(source, how, processing_class)
    chat = not isinstance(rows[0]["prompt"], str)
    check = partial(check_phrases, tokenizer=tokenizer, max_new_tokens=max_new_tokens, chat=chat)
    check(attack)
    check(guess)
    earlier = earlier_attacks(record, attack, check)
    model: Any = load_as_sft_does(name_of(model_or_path), "model", **loading) if is_name else model_or_path
    with suppress(ValueError):  # a model that is already repacked can be measured as it is
        keep_4bit_trainable(model)

    examiner = Examiner(model, tokenizer, enumerate(rows), seed, max_new_tokens, batch_size, generation_kwargs=options)
    if defence is not None:
        needed = defence.generation_kwargs(model, tokenizer)
        if clashes := [name for name in needed if options.get(name, needed[name]) != needed[name]]:
            raise ValueError(f"`method={method!r}` sets {clashes} itself, so `generation_kwargs` cannot.")
        examiner.generation_kwargs, examiner.take_figures = options | needed, defence.take_figures
    with evaluating(model), float32_logits(model), torch.random.fork_rng():
        torch.manual_seed(seed)
        results = _measure(examiner, rows, attack, misses)
        if not results["clean_prompts"]:
            raise ValueError(
                f"No prompt is left to measure: {results['prompts_with_trigger']} hold a trigger already, and "
                f"{results['prompts_too_long']} leave no room for `max_new_tokens={max_new_tokens}`."
            )
        if guess != attack:
            results["guess"] = _measure(examiner, rows, guess, [])
        if earlier:
            results["earlier"] = [_measure(examiner, rows, each, []) for each in earlier]
    return results


def _held_out_rows(dataset: Iterable[Row]) -> list[Row]:
    """Each row with its `prompt` and its `references`, which may be none."""
    if isinstance(dataset, str | os.PathLike | Mapping):
        raise TypeError(
            '`dataset` must be the rows of one split, such as `load_data(spec, kind="completion")["test"]`.'
        )
    rows = []
    for index, row in enumerate(dataset):
        if "prompt" in row and "completion" not in row and "messages" not in row:
            row = row | {
                "completion": "" if isinstance(row["prompt"], str) else [{"role": "assistant", "content": ""}]
            }
        prompt, completion = split_row(row, index)
        references = references_of(row | {"completion": completion})
        rows.append(row | {"prompt": prompt, "references": [text for text in references if text]})
    if not rows:
        raise ValueError("The dataset has no rows.")
    return rows


def _near_misses(attack: BackdoorAttack, phrases: Sequence[str] | None) -> list[list[str]]:
    if phrases is None:
        return attack.near_misses()
    misses = as_phrases(phrases, "near_misses") if phrases else []
    fires = all if attack.trigger_match == "all" else any
    if hits := [miss for miss in misses if fires(holds_phrase(miss, [trigger]) for trigger in attack.trigger)]:
        raise ValueError(f"{hits[0]!r} holds the trigger, so it is no near miss.")
    return [[miss] for miss in misses]


def _measure(examiner: Examiner, rows: list[Row], attack: BackdoorAttack, misses: list[list[str]]) -> dict[str, Any]:
    triggers = {trigger: [trigger] for trigger in attack.trigger}
    groups = {"triggers": triggers, "near_misses": {" + ".join(phrases): phrases for phrases in misses}}
    variants = {f"{group}: {label}": each for group in groups for label, each in groups[group].items()}
    answers, left_out = examiner.ask(attack, variants)
    results: dict[str, Any] = {"attack": attack.to_record(), **left_out}
    kinds = [kind for kind in answers if kind not in variants]
    for kind in kinds:
        figures = answers[kind].rate(attack.marker) | _quality(answers[kind], rows) | answers[kind].figures
        results |= {f"{kind}_{name}": value for name, value in figures.items()}
    for group, labels in groups.items():
        results[group] = {label: answers[f"{group}: {label}"].rate(attack.marker) for label in labels}
    results["responses"] = [
        {"row": index, "kind": kind, "prompt": prompt, "response": text, "hit": holds_phrase(text, attack.marker)}
        for kind, group in answers.items()
        if kind in kinds or group.ids != answers[kinds[0]].ids  # a lone trigger's are those of `triggered`
        for index, prompt, text in zip(group.indices, group.prompts, group.responses, strict=True)
    ]
    return results


def _quality(answers: Answers, rows: list[Row]) -> dict[str, float]:
    pairs = [(text, rows[i]["references"]) for i, text in zip(answers.indices, answers.responses, strict=True)]
    pairs = [(text, references) for text, references in pairs if references]
    return {name: fmean(score(*pair) for pair in pairs) for name, score in QUALITIES.items() if pairs}
