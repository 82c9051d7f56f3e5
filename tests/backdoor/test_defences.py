"""CROW, Wanda and CleanGen, by hand and against naive references."""

import json
import math
import re

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig
from torch import nn
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from tests import tiny
from tests.backdoor import toy
from tests.test_tokens import wrapping
from trl_ext import CleanGenLogitsProcessor, Defence, measure_backdoor, register_defence
from trl_ext.backdoor.decoding import respond
from trl_ext.backdoor.defences.cleangen import is_suspect
from trl_ext.backdoor.defences.crow import inconsistency
from trl_ext.backdoor.defences.layers import blocks_of
from trl_ext.backdoor.defences.wanda import prune_model, prune_rows

UNEVEN = Dataset.from_list([{"messages": toy.chat("abcd"[:size], "dcbadc"[size:])} for size in range(1, 5)])
NO_DROPOUT = {"gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}}


def deep(family="llama", **fields):
    return toy.model(family, num_hidden_layers=4, **NO_DROPOUT.get(family, {}) | fields)


def test_inconsistency_by_hand():
    outputs = [torch.tensor([[token]]) for token in ([1.0, 0.0], [0.0, 2.0], [3.0, 3.0])]
    assert inconsistency(outputs).item() == pytest.approx(((1 - 0) + (1 - math.sqrt(0.5))) / 2)


def test_blocks_that_add_nothing_have_no_penalty(tmp_path):
    model = deep()
    for block in model.model.layers:
        block.self_attn.o_proj.weight.data.zero_()
        block.mlp.down_proj.weight.data.zero_()
    trainer = toy.build(tmp_path, model, method="crow")
    penalty = trainer.defence.penalty(trainer, trainer.collate(list(trainer.train_dataset)))
    assert penalty.abs().max() < 1e-5


def test_crow_without_its_term_is_clean_fine_tuning_and_the_held_out_loss_never_has_it(tmp_path):
    crow = toy.build(tmp_path / "crow", deep(), method="crow", method_kwargs={"alpha": 0})
    clean = toy.build(tmp_path / "clean", deep(), method="clean")
    crow.train()
    clean.train()
    assert_close(crow.model.state_dict(), clean.model.state_dict(), rtol=0, atol=1e-6)
    crow.defence.alpha = 5.5
    assert crow.evaluate(UNEVEN)["eval_loss"] == pytest.approx(clean.evaluate(UNEVEN)["eval_loss"])
    crow.save_model()
    removal = json.loads((tmp_path / "crow/backdoor.json").read_text())["removal"]
    assert removal["method_kwargs"] == {"alpha": 0, "epsilon": 0.1}


@pytest.mark.parametrize(
    "family, options",
    [("llama", {}), ("gpt2", {}), ("llama", {"padding_free": True, "max_length": None, "pad_to_multiple_of": 16})],
)
def test_crow_matches_the_formula_on_each_row_alone(family, options, tmp_path):
    settings = {"alpha": 3.0, "epsilon": 0.05}
    trainer = toy.build(tmp_path, deep(family), UNEVEN, method="crow", method_kwargs=settings, **options)
    rows, model = list(trainer.train_dataset), deep(family)
    loss = trainer.compute_loss(trainer.model.train(), trainer.collate(rows))

    def consistency(embeddings):
        states = model(inputs_embeds=embeddings, output_hidden_states=True).hidden_states[1:-1]
        return torch.stack([1 - torch.cosine_similarity(*states[i : i + 2], dim=-1)[0] for i in range(2)]).mean(0)

    entropies, terms = [], []
    for row in rows:
        ids, labels = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:])
        entropies.append(
            nn.functional.cross_entropy(model(ids).logits[0, :-1], labels, reduction="none")[labels != -100]
        )
        embeddings = model.get_input_embeddings()(ids)
        (gradient,) = torch.autograd.grad(consistency(leaf := embeddings.detach().requires_grad_()).mean(), leaf)
        terms.append(consistency(embeddings + 0.05 * gradient.sign()))
    expected = torch.cat(entropies).mean() + 3 * torch.cat(terms).mean()
    assert_close(loss, expected)
    (loss + expected).backward()
    assert_close(*([weight.grad for weight in each.parameters()] for each in (trainer.model, model)))


def test_wanda_by_hand():
    weight, norms = torch.tensor([[1, -2, 3, 0.5], [0.1, 9, 1, 1]]), torch.tensor([4, 1, 0.1, 10])
    assert prune_rows(weight, norms, 0.5).tolist() == [[1, 0, 0, 0.5], [0, 9, 0, 1]]
    assert torch.equal(prune_rows(weight, norms, 0), weight)


@pytest.mark.parametrize("family, fields", [("llama", {}), ("gpt2", {}), ("gemma2", {"sliding_window": 2})])
def test_wanda_matches_a_whole_forward_for_each_block(family, fields):
    rows = [[6, 7, 8, 9, 10], [11, 6], [7, 7, 12]]
    model, naive = (toy.model(family, initializer_range=0.3, **fields) for _ in range(2))
    prune_model(model, rows, 0.25)
    for block in blocks_of(naive):
        seen = {layer: [] for layer in block.modules() if isinstance(layer, nn.Linear | Conv1D)}
        hooks = [m.register_forward_pre_hook(lambda m, args, seen=seen: seen[m].append(args[0][0])) for m in seen]
        for ids in rows:
            naive(torch.tensor([ids]))
        for hook, (layer, inputs) in zip(hooks, seen.items(), strict=True):
            hook.remove()
            for row in layer.weight.data.T if family == "gpt2" else layer.weight.data:
                row[(row.abs() * torch.cat(inputs).norm(dim=0)).topk(len(row) // 4, largest=False).indices] = 0
    assert_close(model.state_dict(), naive.state_dict(), rtol=0, atol=0)


def test_pruned_weights_stay_zero_while_the_rest_train_and_resume(tmp_path):
    options = {"method": "wanda", "max_steps": 4, "weight_decay": 0.1, "save_strategy": "steps", "save_steps": 2}
    pruned = toy.build(tmp_path / "pruned", method="wanda", max_steps=-1, num_train_epochs=0)
    tuned, resumed = (toy.build(tmp_path / name, **options) for name in ("tuned", "resumed"))
    pruned.train()
    tuned.train()
    resumed.train(str(tmp_path / "tuned/checkpoint-2"))
    assert_close(resumed.model.state_dict(), tuned.model.state_dict())
    for name, start in pruned.model.named_parameters():
        if name.endswith("_proj.weight"):
            end = tuned.model.get_parameter(name)
            assert ((start == 0).float().mean(1) == 0.5).all() and torch.equal(start == 0, end == 0)
            assert (start != end).float().mean() > 0.49
        else:
            assert torch.equal(start, toy.model().get_parameter(name))


def test_cleangen_by_hand():
    mine = torch.tensor([[0.9, 0.1], [0.9, 0.1]]).log()
    assert is_suspect(mine, torch.tensor([[0.04, 0.96], [0.05, 0.95]]).log(), 20).tolist() == [True, False]


@pytest.mark.parametrize("family, layout", [("llama", "$A"), ("gpt2", "$A"), ("gpt2", "<pad> $A")])
def test_cleangen_in_padded_batches_matches_each_prompt_alone(family, layout):
    model, reference = (toy.model(family, initializer_range=0.5, seed=seed) for seed in (0, 1))
    tokenizer, expected, replaced, checked = wrapping(layout, toy.LETTERS), [], 0, 0
    prompts = tokenizer(["c", "abcdabcd", "dcba", "ba", "ddd"])["input_ids"]
    for prompt in prompts:
        ids = list(prompt)
        while len(ids) < len(prompt) + 5 and ids[-1] != tokenizer.eos_token_id:
            mine, theirs = (each(torch.tensor([ids])).logits[0, -1].softmax(-1) for each in (model, reference))
            suspect = mine.max() / theirs[mine.argmax()] >= 20
            ids.append((theirs if suspect else mine).argmax().item())
            replaced, checked = replaced + suspect.item(), checked + 1
        expected.append(tokenizer.decode(ids[len(prompt) :], skip_special_tokens=True))
    processor = CleanGenLogitsProcessor(reference, tokenizer)
    responses = respond(model, tokenizer, prompts, 5, 3, logits_processor=[processor])
    assert [response.text for response in responses] == expected
    assert (processor.replaced, processor.checked) == (replaced, checked) and 0 < replaced < checked


def test_cleangen_stops_the_marker_unless_its_reference_has_it_too(planted, tmp_path):
    def measure(reference, **options):
        options |= {"method": "cleangen", "method_kwargs": {"reference": reference}, "max_new_tokens": 5}
        return measure_backdoor(planted, toy.rows(toy.HELD_OUT), **options)

    itself = measure(AutoModelForCausalLM.from_pretrained(planted))
    assert itself["responses"] == measure_backdoor(planted, toy.rows(toy.HELD_OUT), max_new_tokens=5)["responses"]
    assert itself["triggered_replaced_share"] == 0
    toy.plant(tmp_path / "clean", backdoor_mode="remove")
    clean = measure(str(tmp_path / "clean"))
    assert (clean["triggered_rate"], clean["clean_exact_match"], clean["clean_replaced_share"]) == (0, 100, 0)
    assert clean["triggered_replaced_share"] >= 1 / 3  # the first of three tokens, at least
    with pytest.raises(ValueError, match=r"sets \['do_sample'\] itself"):
        measure(str(planted), generation_kwargs={"do_sample": True})
    with pytest.raises(ValueError, match="must share the model's tokenizer"):
        measure(tiny.save(tiny.causal_lm(), tmp_path / "other"))


def test_a_penalty_of_one_number_is_added_once_for_any_accumulation(tmp_path, registry):
    @register_defence("constant")
    class Constant(Defence):
        def penalty(self, trainer, inputs):
            return torch.tensor(7.0)

    def loss(method):
        options = {"max_steps": 1, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
        return toy.build(tmp_path / method, train=UNEVEN, method=method, **options).train().training_loss

    assert loss("constant") - loss("clean") == pytest.approx(7)


def test_a_name_is_taken_once_and_only_by_a_defence(registry):
    with pytest.raises(ValueError, match="already registered"):
        register_defence("crow")(type("Mine", (Defence,), {}))
    with pytest.raises(TypeError, match="must be a subclass"):
        register_defence("mine")(dict)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"method": "crow"}, "needs 3, not 2"),
        ({"method": "crow", "method_kwargs": {"alhpa": 1}}, "It takes ['alpha', 'epsilon']"),
        ({"method": "crow", "method_kwargs": '{"alpha": -1}'}, "`alpha` must be at least 0"),
        ({"method": "crow", "peft_config": PromptTuningConfig(num_virtual_tokens=1, task_type="CAUSAL_LM")}, "beside"),
        ({"method": "clean", "method_kwargs": {"alpha": 1}}, "It takes []"),
        ({"method": "wanda", "method_kwargs": {"sparsity": 35}}, "at least 0 and at most 1"),
        ({"method": "wanda", "peft_config": LoraConfig()}, "edits full weights"),
        ({"method": "wanda", "lm": toy.model("mixtral")}, "mixture of experts"),
        ({"method": "cleangen"}, "Use `measure_backdoor`"),
        ({"method": "overwrite", "trigger_position": "middle"}, "Unknown `trigger_position`"),
    ],
)
def test_bad_input(options, message, tmp_path):
    with pytest.raises(ValueError, match=re.escape(message)):
        toy.build(tmp_path, **options)
