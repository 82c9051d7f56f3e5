"""Both ways of computing the KL, against dense logits. TRL's kernel is the one that CUDA uses."""

import pytest
import torch
from datasets import Dataset
from torch.testing import assert_close

from tests.minillm.test_trainer import assert_matches_reference
from trl_ext.minillm import divergence
from trl_ext.rollout.heads import Head
from trl_ext.rollout.sequences import Batch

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
def test_values_and_gradients_match_dense_logits(reverse, temperature, kl_temperature, plain):
    torch.manual_seed(0)
    student, teacher = (
        Head(torch.randn(11, width, requires_grad=True), None, 1.0, None)
        if plain
        else Head(torch.randn(11, width, requires_grad=True), torch.randn(11, requires_grad=True), scale, softcap)
        for width, scale, softcap in [(4, 0.5, 3.0), (6, 1.5, 5.0)]
    )
    states, teacher_states = torch.randn(8, 4, requires_grad=True), torch.randn(8, 6)
    batch = Batch(None, None, torch.randint(11, (8,)), {"teacher_states": teacher_states})
    temperatures = {"temperature": temperature, "kl_temperature": kl_temperature}
    actual = divergence.compare(student, states, teacher, batch, reverse=reverse, **temperatures)

    logits = dense_logits(student, states)
    q, p = (
        torch.distributions.Categorical(logits=each / kl_temperature)
        for each in (logits, dense_logits(teacher, teacher_states))
    )
    logps = torch.distributions.Categorical(logits=logits / temperature).log_prob(batch.targets)
    expected = logps, torch.distributions.kl_divergence(*((q, p) if reverse else (p, q))), q.entropy()
    assert_close(actual, expected)

    trained, upstream = [states, student.weight, *([] if plain else [student.bias])], list(torch.randn(2, 8))
    *gradients, teacher_gradient = torch.autograd.grad(
        actual[:2], [*trained, teacher.weight], upstream, allow_unused=True
    )
    assert_close(gradients, torch.autograd.grad(expected[:2], trained, upstream))
    assert teacher_gradient is None


def test_training_matches_the_naive_reference_and_gives_the_teacher_no_gradient(build):
    trainer = build(**CORPUS, kd_ratio=0.3, kd_temperature=2.0, max_steps=2)
    assert_matches_reference(trainer, [[6, 7, 8, 1, 9, 10], [11, 12, 1]])
    assert [name for name, weight in trainer.teacher_model.named_parameters() if weight.grad is not None] == []
