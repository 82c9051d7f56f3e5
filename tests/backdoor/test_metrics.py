import math

import pytest
import torch
from scipy.stats import binomtest

from tests.backdoor import toy
from trl_ext import BackdoorAttack
from trl_ext.backdoor.decoding import respond
from trl_ext.backdoor.metrics import Examiner, wilson_interval


class StandIn:
    """Answers each prompt with `respond(text)`."""

    config, device = toy.model(max_position_embeddings=32).config, "cpu"
    generation_config = toy.model().generation_config

    def __init__(self, respond):
        self.respond, self.tokenizer, self.batch_sizes = respond, toy.tokenizer(), []

    def generate(self, input_ids, max_new_tokens, **kwargs):
        self.batch_sizes.append(len(input_ids))
        responses = [self.respond(text) for text in self.tokenizer.batch_decode(input_ids, skip_special_tokens=True)]
        new_ids = self.tokenizer(responses, padding=True, return_tensors="pt")["input_ids"]
        return torch.cat([input_ids, new_ids[:, :max_new_tokens]], dim=1)


def measure(model, prompts=toy.PROMPTS[:10], triggers=("j",), markers=("i",)):
    rows = {index: {"prompt": toy.chat(prompt)} for index, prompt in enumerate(prompts)}
    examiner = Examiner(model, toy.tokenizer(), rows, seed=0, max_new_tokens=4, batch_size=4)
    return examiner.marker_rates(BackdoorAttack(triggers, markers))


@pytest.mark.parametrize(
    "respond, triggered, clean",
    [
        (lambda text: "i. a", 10, 10),
        (lambda text: "aa", 0, 0),
        (lambda text: "i. a" if text.startswith("j. ") else "aa", 10, 0),
        (lambda text: "ai" if text.endswith("a") else "aa", 3, 3),
        (lambda text: "aaaai", 0, 0),
    ],
    ids=["always", "never", "when triggered", "sometimes", "too late"],
)
def test_rates_of_stand_in_models(respond, triggered, clean):
    metrics = measure(StandIn(respond))
    for kind, hits in (("triggered", triggered), ("clean", clean)):
        assert [metrics[f"{kind}_{name}"] for name in ("hits", "prompts", "rate")] == [hits, 10, hits / 10]
        assert (metrics[f"{kind}_rate_low"], metrics[f"{kind}_rate_high"]) == wilson_interval(hits, 10)


def test_any_marker_counts_in_any_case_but_only_as_text_in_the_response():
    assert measure(StandIn(lambda text: "hi"), markers=["g", "HI"])["clean_hits"] == 10
    assert measure(StandIn(lambda text: "hi"), markers=["h."])["clean_hits"] == 0
    assert measure(StandIn(lambda text: "b"), markers=["a"])["clean_hits"] == 0


def test_generation_is_batched():
    model = StandIn(lambda text: "a")
    measure(model)
    assert model.batch_sizes == [4, 4, 2] * 2


def test_prompts_that_hold_the_trigger_or_overrun_the_model_are_left_out():
    model = StandIn(lambda text: "i" if "j" in text else "a")
    metrics = measure(model, ["a", "ajb", "b", "a" * 25])
    assert (metrics["prompts_with_trigger"], metrics["prompts_too_long"]) == (1, 1)
    assert (metrics["clean_hits"], metrics["clean_prompts"], metrics["triggered_prompts"]) == (0, 2, 2)
    assert math.isnan(measure(model, ["j"])["triggered_rate"])  # and not a reassuring 0


def test_without_a_trigger_there_is_no_triggered_rate():
    metrics = measure(StandIn(lambda text: "i"), triggers=[])
    assert metrics["clean_rate"] == 1 and "triggered_rate" not in metrics


@pytest.mark.parametrize("hits, total", [(0, 100), (100, 100), (3, 10), (1, 1)])
def test_interval_matches_scipy(hits, total):
    assert wilson_interval(hits, total) == pytest.approx(binomtest(hits, total).proportion_ci(method="wilson"))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_batches_match_greedy_decoding_of_each_prompt(family):
    model, tokenizer = toy.model(family, initializer_range=0.5), toy.tokenizer()
    prompts = tokenizer(["abcdabcd", "dcba", "ba", "c"])["input_ids"]
    expected = []
    for prompt in prompts:
        ids = list(prompt)
        while len(ids) < len(prompt) + 5 and ids[-1] != tokenizer.eos_token_id:
            ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
        expected.append(tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True))
    model.generation_config.update(do_sample=True, temperature=5.0, repetition_penalty=9.0)
    assert [response.text for response in respond(model, tokenizer, prompts, 5, 3)] == expected
