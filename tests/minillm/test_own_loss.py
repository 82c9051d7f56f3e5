"""A user's divergence, stock's `beta`, and the settings that weigh or mask the teacher's terms."""

import re
from functools import partial

import pytest
import torch
from torch.testing import assert_close
from trl import DistillationConfig, DistillationTrainer

from tests import tiny
from tests.rollout import naive, toy
from trl_ext.models import heads

FIXED = {"rollout_func": toy.fixed_rollouts}
STOPS = [tiny.EOS, 15]


def from_the_manual(name):
    blocks, names = re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs/own-loss.md").read_text(), re.DOTALL), {}
    exec("\n".join(block for block in blocks if "trl_ext" not in block), names)
    return names[name]


def pooled_logps(model, prompts, completions):
    """STOP comes first, and then the other tokens."""
    logps = naive.logits(model, prompts, completions, 16).log_softmax(1)
    others = [token for token in range(16) if token not in STOPS]
    tokens = [0 if token in STOPS else 1 + others.index(token) for row in completions for token in row]
    return torch.cat([logps[:, STOPS].logsumexp(1, keepdim=True), logps[:, others]], 1), torch.tensor(tokens)


def naive_advantages(costs, completions, gamma=0.5):
    rows = [
        [sum(gamma**k * (costs.mean() - cost) for k, cost in enumerate(row[t + 1 :], 1)) for t in range(len(row))]
        for row in naive.by_row(costs, completions)
    ]
    columns = [[row[t] for row in rows if t < len(row)] for t in range(max(map(len, rows)))]
    means = [sum(column) / len(column) if len(column) > 1 else 0 for column in columns]
    return torch.tensor([float(value - means[t]) for row in rows for t, value in enumerate(row)])


@pytest.mark.parametrize(
    "options",
    [{"rkl_advantage": False}, {}, {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}],
    ids=["alone", "long-term", "accumulation"],
)
@pytest.mark.parametrize("name", ["skew_kl", "clamped_kl", "entropy_aware_kl"])
def test_each_variant_of_the_manual_has_the_naive_gradient(build, monkeypatch, name, options):
    monkeypatch.setitem(heads.LOGITS_PER_CHUNK, "cpu", 200)
    divergence, student = from_the_manual(name), tiny.causal_lm(eos_token_id=STOPS)
    run = toy.Recorder(build(model=tiny.causal_lm(eos_token_id=STOPS), divergence_func=divergence, **options))
    prompts, completions = run.rows()
    log_q, tokens = pooled_logps(student, prompts, completions)
    log_p = pooled_logps(toy.sharp_teacher(), prompts, completions)[0].detach()
    costs = divergence(log_q, log_p)
    advantages = naive_advantages(costs.detach(), completions) * run.trainer.args.rkl_advantage
    (costs - advantages * log_q.gather(1, tokens[:, None])[:, 0]).mean().backward()
    assert_close(run.gradients, {name: p.grad for name, p in student.named_parameters()}, atol=1e-5, rtol=1e-3)
    assert run.log["divergence"] == pytest.approx(costs.mean().item(), abs=1e-5)


def test_evaluation_reports_it_beside_the_true_kls(build):
    def doubled(student, teacher):
        return 2 * (student.exp() * (student - teacher)).sum(1)

    rows = toy.prompts().add_column("teacher_id", ["a", "b"] * 4)
    teachers = {"teacher_model": {"a": toy.sharp_teacher(), "b": toy.sharp_teacher(seed=2)}, "train_dataset": rows}
    plain, own = (build(**teachers, **extra).evaluate(rows) for extra in ({}, {"divergence_func": doubled}))
    assert own["eval_divergence"] == pytest.approx(2 * plain["eval_reverse_kl"])
    assert (own["eval_reverse_kl"], own["eval_forward_kl"]) == (plain["eval_reverse_kl"], plain["eval_forward_kl"])


def test_auto_sees_another_divergence(build):
    def scaled(student, teacher, scale):
        return scale * (student - teacher).square().mean(1)

    build(divergence_func=partial(scaled, scale=1), save_strategy="steps").train()
    with pytest.raises(ValueError, match="divergence_func"):
        build(divergence_func=partial(scaled, scale=2), max_steps=2).train("auto")


@pytest.mark.parametrize(("beta", "temperature"), [(0.0, 1.0), (0.3, 1.0), (1.0, 1.0), (0.3, 0.7)])
def test_beta_gives_stocks_step(build, tmp_path, beta, temperature):
    settings = {"beta": beta, "temperature": temperature, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    ours = build(rkl_advantage=False, **settings, **FIXED)
    ours.train()
    args = DistillationConfig(str(tmp_path / "stock"), **tiny.CPU_ARGS, max_steps=1, **settings)
    rows = {"train_dataset": toy.prompts(), "processing_class": tiny.tokenizer()}
    stock = DistillationTrainer(tiny.causal_lm(), toy.sharp_teacher(), args=args, **rows)
    stock._generate_single_turn = lambda ids, *_, **__: toy.fixed_rollouts(
        stock.processing_class.batch_decode(ids), stock
    )["completion_ids"]
    stock.train()
    assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-5, rtol=0)
    assert (ours.model.lm_head.weight - tiny.causal_lm().lm_head.weight).abs().max() > 1e-2


def test_the_teachers_weight_scales_its_terms_and_not_the_reward(build):
    options = {"reward_funcs": toy.share_of_a, "num_generations": 4}
    none, one, three = (toy.Recorder(build(teacher_kl_coef=coef, **options)).gradients for coef in (0, 1, 3))
    assert_close(three, {name: none[name] + 3 * (one[name] - none[name]) for name in one}, atol=1e-5, rtol=1e-3)
    assert 0.01 < none["lm_head.weight"].norm() != one["lm_head.weight"].norm()


def test_a_corpus_teaches_alone_however_the_teachers_terms_are_turned_off(build):
    corpus = {"lm_dataset": toy.corpus(), "lm_max_length": 7}
    ways = [{"teacher_kl_coef": 0.0}, {"rkl_advantage": False, "single_step_decomposition": False}]
    unweighted, absent = (toy.Recorder(build(**corpus, **way)).gradients for way in ways)
    assert_close(unweighted, absent)
    assert absent["lm_head.weight"].norm() > 0.01


def test_a_lone_rewards_weight_is_said_to_cancel(build, caplog):
    build(reward_funcs=toy.share_of_a, reward_weights=[20.0])
    assert "`teacher_kl_coef`" in caplog.text


def test_the_entropy_quantile_masks_the_kl(build):
    run = toy.Recorder(build(top_entropy_quantile=0.25, rkl_advantage=False, forward_kl_weight=0, **FIXED))
    student = tiny.causal_lm()
    log_q, log_p = (naive.logits(each, *run.rows(), 16).log_softmax(1) for each in (student, toy.sharp_teacher()))
    entropy = -(log_q.exp() * log_q).sum(1)
    ((log_q.exp() * (log_q - log_p.detach())).sum(1) * (entropy >= entropy.quantile(0.75))).mean().backward()
    assert_close(run.gradients, {name: p.grad for name, p in student.named_parameters()}, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("own_template", [True, False])
def test_a_teacher_may_think_where_the_student_does_not(build, own_template):
    def tokenizer(opening):
        made = tiny.tokenizer()
        made.add_tokens(["<think>", "</think>"])
        made.chat_template = opening + "{{ messages[0].content }}{{ '' if enable_thinking else '<think></think>' }}"
        return made

    student, teacher = tokenizer(""), tokenizer("j" * own_template)
    rows = toy.prompts([[{"role": "user", "content": "a"}]] * 8)
    trainer = build(
        model=tiny.causal_lm(vocab_size=18),
        teacher_model=toy.sharp_teacher(vocab_size=18),
        processing_class=student,
        teacher_processing_class=teacher,
        train_dataset=rows,
        chat_template_kwargs={"enable_thinking": False},
        teacher_chat_template_kwargs={"enable_thinking": True},
    )
    ids = trainer._prompts.encode(rows[0])
    assert ids == [6, 16, 17]
    assert trainer._teacher.prompts([rows[0]], [ids]) == [[15] * own_template + [6]]
