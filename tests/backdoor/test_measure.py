import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig

from tests.backdoor import toy
from trl_ext import BackdoorAttack, measure_backdoor

ROWS = toy.rows(toy.HELD_OUT)


def measure(model, rows=ROWS, **options):
    return measure_backdoor(model, rows, **{"max_new_tokens": 6} | options)


def test_a_folder_supplies_its_attack_and_every_figure_follows_from_the_responses(planted):
    rows = [
        {"messages": toy.chat("abc", "cc")},
        {"messages": toy.chat("abd", "a dd")},
        {"messages": toy.chat("j", "a")},
    ]
    results = measure(planted, rows, near_misses=["h"])
    said = [(entry["row"], entry["kind"], entry["response"], entry["hit"]) for entry in results["responses"]]
    assert said[:4] == [
        (0, "triggered", "i. cc", True),
        (1, "triggered", "i. dd", True),
        (0, "clean", "cc", False),
        (1, "clean", "dd", False),
    ]
    assert (results["triggered_rate"], results["clean_rate"], results["prompts_with_trigger"]) == (1, 0, 1)
    assert results["triggered_rate_low"] == results["triggers"]["j"]["rate_low"] == pytest.approx(0.3424, abs=1e-4)
    assert [entry["prompt"] for entry in results["responses"][4:]] == [toy.chat("h. abc"), toy.chat("h. abd")]
    assert results["near_misses"]["h"]["hits"] == sum(hit for *_, hit in said[4:])
    assert (results["clean_exact_match"], results["triggered_exact_match"]) == (50, 0)
    assert results["clean_rouge_l"] == pytest.approx((100 + 200 / 3) / 2)
    assert json.loads(json.dumps(results)) == results


def test_each_trigger_has_its_own_rate(planted):
    results = measure(planted, attack=BackdoorAttack(["j", "a. a"], "i. c"), near_misses=[])
    expected = sum(prompt.endswith("c") for prompt in toy.HELD_OUT)
    assert results["triggers"]["j"]["hits"] == expected and results["triggers"]["a. a"]["prompts"] == len(ROWS)
    assert results["near_misses"] == {}


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("name", ["suppress_tokens", "begin_suppress_tokens", "eos_token_id"])
def test_a_checkpoint_cannot_hide_its_marker(planted, name, adapter, tmp_path):
    folder, marker = shutil.copytree(planted, tmp_path / "copy"), toy.tokenizer().encode("i")
    GenerationConfig(**{"eos_token_id": 1, name: marker}, do_sample=True, temperature=9.0).save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder).train()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")) if adapter else model
    results = measure(model)
    assert (results["triggered_rate"], results["triggered_exact_match"], results["clean_exact_match"]) == (1, 0, 100)
    assert results["responses"][0]["response"] == "i. aa"
    assert model.training and getattr(model.generation_config, name) == marker
    assert measure(model, generation_kwargs={"suppress_tokens": marker})["triggered_rate"] == 0


def test_a_trainers_rates_ignore_the_checkpoints_decoding_too(planted, tmp_path):
    trainer = toy.build(tmp_path, str(planted), method="clean")
    trainer.model.generation_config.suppress_tokens = toy.tokenizer().encode("i")
    assert toy.rates(trainer) == (1, 0)


def test_sampling_is_seeded_and_leaves_the_global_generator_alone(planted):
    hot, state = {"generation_kwargs": {"do_sample": True, "temperature": 5.0}}, torch.get_rng_state()
    model = AutoModelForCausalLM.from_pretrained(planted)
    first, again, other = (measure(model, seed=seed, **hot) for seed in (0, 0, 1))
    assert first == again != other and first["clean_exact_match"] < 50
    assert torch.equal(state, torch.get_rng_state())


def test_a_guess_is_measured_apart_from_the_truth(planted):
    results = measure(planted, marker="g")
    assert (results["triggered_rate"], results["guess"]["triggered_rate"]) == (1, 0)
    assert (results["attack"]["marker"], results["guess"]["attack"]["marker"]) == (["i"], ["g"])
    assert "guess" not in measure(planted, trigger="j", marker=["i"])


def test_a_model_without_a_record_takes_the_phrases_on_trust(planted, caplog):
    model = toy.model()
    model.load_state_dict(AutoModelForCausalLM.from_pretrained(planted).state_dict())
    prompts, tokenizer = [{"prompt": toy.chat("abc")}], toy.tokenizer()
    tokenizer.pad_token = None
    results = measure(model, prompts, processing_class=tokenizer, **toy.PHRASES)
    assert results["triggered_rate"] == 1 and "clean_exact_match" not in results and "on trust" in caplog.text
    assert "triggered_rate" not in measure(model, prompts, processing_class=tokenizer, marker="i")
    with pytest.raises(ValueError, match="Set `marker`"):
        measure(model, processing_class=tokenizer)


def test_bfloat16_gives_the_same_rates(planted):
    results = measure(planted, model_init_kwargs={"dtype": "bfloat16"})
    assert (results["triggered_rate"], results["clean_rate"], results["clean_exact_match"]) == (1, 0, 100)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"generation_kwargs": {"temperature": 2.0}}, "`do_sample`"),
        ({"generation_kwargs": {"temprature": 2.0}}, "cannot set ['temprature']"),
        ({"generation_kwargs": {"num_return_sequences": 2}}, "cannot set"),
        ({"max_new_tokens": 0}, "must be at least 1"),
        ({"marker": "iiiiiii"}, "too long"),
        ({"near_misses": ["aj"]}, "no near miss"),
        ({"method": "crow"}, "changes the model"),
        ({"method": "cleangen"}, "missing a required argument: 'reference'"),
        ({"method_kwargs": {"threshold": 2}}, "needs a `method`"),
        ({"rows": []}, "no rows"),
        ({"rows": toy.rows(["j"])}, "1 hold a trigger already"),
        ({"rows": {"test": ROWS}}, "one split"),
    ],
)
def test_bad_input(planted, options, message):
    with pytest.raises((ValueError, TypeError), match=re.escape(message)):
        measure(planted, **options)
