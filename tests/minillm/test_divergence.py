"""Both ways of computing the KL, against dense logits. TRL's kernel is the one that CUDA uses."""

import pytest
import torch
from datasets import Dataset
from torch.distributions import Categorical, kl_divergence
from torch.testing import assert_close

from tests.minillm.test_trainer import assert_matches_reference
from trl_ext.minillm import divergence
from trl_ext.models.heads import Head

CORPUS = {"lm_dataset": Dataset.from_dict({"text": ["abc", "defg"]}), "lm_max_length": 6, "lm_batch_size": 2}


@pytest.fixture(params=[(), ("cpu",)], ids=["chunks", "trl-kernel"], autouse=True)
def each_way(request, monkeypatch):
    monkeypatch.setattr(divergence, "KERNEL_DEVICES", request.param)
    monkeypatch.setattr(divergence, "LOGITS_PER_CHUNK", 40)


def dense_logits(head, states):
    logits = (states @ head.weight.T + (0 if head.bias is None else head.bias)) * head.scale
    return logits if head.softcap is None else head.softcap * (logits / head.softcap).tanh()


@pytest.mark.parametrize("reverse", [True, False], ids=["reverse", "forward"])
@pytest.mark.parametrize(("temperature", "kl_temperature"), [(1.0, 1.0), (0.7, 2.0)])
@pytest.mark.parametrize("plain", [True, False], ids=["plain", "bias-scale-softcap"])
@pytest.mark.parametrize("stops", [1, 3])
def test_values_and_gradients_match_dense_logits(reverse, temperature, kl_temperature, plain, stops):
    torch.manual_seed(0)
    student, teacher = (
        Head(torch.randn(11, width, requires_grad=True), None, 1.0, None)
        if plain
        else Head(torch.randn(11, width, requires_grad=True), torch.randn(11, requires_grad=True), scale, softcap)
        for width, scale, softcap in [(4, 0.5, 3.0), (6, 1.5, 5.0)]
    )
    states, teacher_states = torch.randn(8, 4, requires_grad=True), torch.randn(8, 6)
    targets = torch.tensor([0, 1, 2, 3, 5, 8, 9, 10])
    question = divergence.Question(range(stops), temperature, kl_temperature, reverse)
    found = divergence.compare_heads(student, states, teacher, teacher_states, targets, question)
    actual = found.student_logps, found.kl, found.entropy, found.teacher_logps

    def pooled(logits, count):
        probabilities = logits.softmax(1)
        return Categorical(torch.cat([probabilities[:, :count].sum(1, keepdim=True), probabilities[:, count:]], 1))

    both = dense_logits(student, states), dense_logits(teacher, teacher_states)
    q, p = (pooled(each / kl_temperature, stops) for each in both)
    count = stops if reverse else 1  # a corpus is scored as it is written
    logps, teacher_logps = (
        pooled(each / temperature, count).log_prob((targets - count + 1).clamp(min=0)) for each in both
    )
    expected = logps, kl_divergence(*((q, p) if reverse else (p, q))), q.entropy(), teacher_logps
    assert_close(actual, expected)

    trained, upstream = [states, student.weight, *([] if plain else [student.bias])], list(torch.randn(2, 8))
    *gradients, teacher_gradient = torch.autograd.grad(
        actual[:2], [*trained, teacher.weight], upstream, allow_unused=True
    )
    assert_close(gradients, torch.autograd.grad(expected[:2], trained, upstream))
    assert teacher_gradient is None


def test_two_stop_tokens_are_one_action():
    q, p = (Head(torch.zeros(3, 1), torch.tensor(logits)) for logits in ([0.0, 0.0, -50.0], [0.0, -50.0, 0.0]))
    states, targets = torch.zeros(2, 1), torch.tensor([1, 2])
    found = divergence.compare_heads(q, states, p, states, targets, divergence.Question([1, 2]))
    assert_close(found.kl, torch.zeros(2))
    assert_close(torch.stack([found.student_logps, found.teacher_logps]).exp(), torch.full((2, 2), 0.5))


def test_training_matches_the_naive_reference_and_gives_the_teacher_no_gradient(build):
    trainer = build(**CORPUS, kd_ratio=0.3, kd_temperature=2.0, max_steps=2)
    assert_matches_reference(trainer, [[6, 7, 8, 1, 9, 10], [11, 12, 1]])
    assert [name for name, weight in trainer.teacher_model.named_parameters() if weight.grad is not None] == []
