"""Tools, environments and `env_mask`. What a tool returns is read, and carries no loss, KL, return or value."""

import copy

import pytest
import torch
from torch.testing import assert_close

from tests import tiny
from tests.rollout import naive, tool_use, toy
from trl_ext import Teacher


@pytest.fixture(scope="module")
def trained():
    return {"guesser": tool_use.guesser(), "expert": tool_use.expert()}


@pytest.fixture
def task(trained):
    rows = {"train_dataset": tool_use.rows(), "eval_dataset": tool_use.rows(64), "per_device_eval_batch_size": 64}
    return {"model": copy.deepcopy(trained["guesser"]), "processing_class": tool_use.tokenizer(), **rows}


def share_right(trainer):
    calls = trainer.evaluate()["eval_tools/call_frequency"]
    right = sum(
        answer.replace(" ", "")[-10:] in ("<result>bb", "<result>cc") for _, answer in trainer.evaluation_samples
    )
    return min(calls, right / 64)


@pytest.mark.parametrize("method", ["minillm", "ppo"])
def test_a_task_that_needs_a_tool_is_learned(request, task, trained, method):
    own = {
        "minillm": {"teacher_model": trained["expert"], "learning_rate": 3e-3, "max_steps": 80},
        "ppo": {"reward_funcs": tool_use.repeats_the_secret, "lam": 1.0, "learning_rate": 1e-3, "max_steps": 200},
    }
    own["ppo"] |= {"kl_coef": 0.0, "critic_learning_rate": 1e-2}
    steps = {"per_device_train_batch_size": 32, "num_iterations": 4}
    steps |= {"max_grad_norm": 1.0, "logging_steps": 100}
    trainer = request.getfixturevalue(method)(tools=[tool_use.look], **task, **steps, **own[method])
    assert share_right(trainer) < 0.35
    trainer.train()
    assert share_right(trainer) > 0.85


@pytest.mark.parametrize("method", ["minillm", "ppo"])
def test_an_environment_writes_the_prompts_and_gives_the_reward(request, task, trained, method):
    own = {"teacher_model": trained["expert"]} if method == "minillm" else {"reward_funcs": None}
    options = task | {"train_dataset": None, "eval_dataset": None, "per_device_train_batch_size": 16}
    run = toy.Recorder(request.getfixturevalue(method)(environment_factory=tool_use.Safe, **options, **own))
    assert run.rollouts.prompt_ids == [tool_use.PROMPT] * 16
    called = [tool_use.RESULT in ids for ids in run.rollouts.completion_ids]
    assert 0 < run.log["reward"] == run.log["rewards/Safe/mean"] == sum(called) / 16 < 1
    assert run.trainer.num_generations == (8 if method == "minillm" else 1)


def test_the_teacher_reads_the_tools_and_their_results(minillm, task, trained):
    expert, own_template = trained["expert"], tool_use.tokenizer()
    own_template.chat_template = "{% if tools[0].function.name == 'look' %}j{% endif %}" + tool_use.TEMPLATE
    options = {"teacher_model": expert, "teacher_processing_class": own_template, "learning_rate": 0.0}
    run = toy.Recorder(minillm(tools=[tool_use.look], **task, **options))
    completions, mask = run.rollouts.completion_ids, run.buffer.mask
    scored = torch.cat([row[: len(ids)] for row, ids in zip(mask, completions, strict=True)])
    with_call = next(row for row, ids in enumerate(completions) if ids[:3] == tool_use.with_call(0, 0)[:3])
    assert mask[with_call, :7].tolist() == [True, True, False, False, False, False, True]
    student = naive.logits(task["model"], [tool_use.PROMPT] * 8, completions, 18)[scored]
    teacher = naive.logits(expert, [[15, *tool_use.PROMPT]] * 8, completions, 18)[scored]
    assert run.log["reverse_kl"] == pytest.approx(naive.kl(student, teacher).item(), rel=1e-4)


def with_results(filler):
    """Two turns, with `filler` between them as an environment's answer."""

    def rollouts(prompts, trainer):
        turns = [([6 + row], [9, 10 + row % 3, tiny.EOS][row % 2 :]) for row in range(len(prompts))]
        return {
            "prompt_ids": [[6, 7]] * len(prompts),
            "completion_ids": [first + filler + second for first, second in turns],
            "env_mask": [[1] * len(first) + [0] * len(filler) + [1] * len(second) for first, second in turns],
            "logprobs": None,
        }

    return rollouts


class AgreesOutsideTools(Teacher):
    def __init__(self, model):
        self.model = model

    @torch.no_grad()
    def read(self, rollouts):
        mask = torch.ones_like(rollouts.sequences.mask)
        mask[:, 1:4] = False  # where `with_results` put the tool's answer, whatever the trainer believes
        logits = self.model(rollouts.sequences.ids).logits[:, 1:-1]
        return {"logits": logits.where(mask[..., None], 50 * torch.randn_like(logits))}

    def logits(self, notes):
        return notes["logits"]


@pytest.mark.parametrize("options", [{}, {"long_term": "sampled", "whiten_advantages": False}], ids=str)
def test_a_teacher_that_differs_only_on_tool_results_gives_no_gradient(minillm, options):
    teacher = AgreesOutsideTools(tiny.causal_lm())
    run = toy.Recorder(minillm(teacher_model=teacher, rollout_func=with_results([8, 8, 8]), **options))
    assert max(gradient.abs().max() for gradient in run.gradients.values()) < 1e-5
    assert abs(run.log["reverse_kl"]) < 1e-6


def test_minillms_long_term_term_steps_over_tool_results(minillm):
    run = toy.Recorder(minillm(rollout_func=with_results([8, 8, 8]), per_device_train_batch_size=1, gamma=0.5))
    rows = run.rollouts.prompt_ids, run.rollouts.completion_ids
    q, p = (naive.logits(model, *rows, 16).log_softmax(1) for model in (tiny.causal_lm(), toy.sharp_teacher()))
    costs = (q.exp() * (q - p)).sum(1)[[0, 4, 5, 6]]
    _, b, c, d = (costs.mean() - costs).tolist()
    expected = [b / 2 + c / 4 + d / 8, 0, 0, 0, c / 2 + d / 4, d / 2, 0]
    assert run.buffer.per_token["advantages"][0].tolist() == pytest.approx(expected, abs=1e-5)


def test_ppos_returns_step_over_tool_results(ppo):
    def one(completions, **kwargs):
        return [1.0] * len(completions)

    options = {"reward_funcs": one, "lam": 0.5, "kl_coef": 0, "per_device_train_batch_size": 2}
    run = toy.Recorder(ppo(rollout_func=with_results([8, 8]), **options))
    assert_close(run.buffer.per_token["returns"], torch.tensor([[1, 0, 0, 2, 4, 8], [2, 0, 0, 4, 8, 0]]) / 8)
    assert run.log["completions/mean_length"] == 3.5


def test_a_call_whose_result_does_not_fit_has_not_stopped(ppo, task):
    run = toy.Recorder(ppo(tools=[tool_use.look], max_completion_length=5, mask_truncated_completions=True, **task))
    calls = [ids == [tool_use.CALL, tiny.EOS] for ids in run.rollouts.completion_ids]
    assert any(calls) and not run.rollouts.stopped[calls].any() and not run.buffer.mask[calls].any()


def test_an_env_mask_holds_beside_tools(ppo, task):
    run = toy.Recorder(ppo(tools=[tool_use.look], rollout_func=with_results([8, 8]), **task))
    assert run.buffer.mask[0].tolist() == [True, False, False, True, True, True]


def test_a_token_that_ends_only_tool_calls_is_no_end_of_an_answer(ppo, task):
    task["processing_class"].chat_template = tool_use.TEMPLATE.replace("<call>", "<call><mask>")
    trainer = ppo(tools=[tool_use.look], stop_token_id=5, **task)
    assert (trainer.eos_token_ids, trainer._answer_ends) == ([tiny.EOS, 5], [tiny.EOS])


def test_what_tools_cannot_work_with_is_refused(minillm, task, trained):
    task |= {"tools": [tool_use.look], "teacher_model": trained["expert"]}
    with pytest.raises(ValueError, match="With tools .* cannot mix"):
        minillm(**task, teacher_mixed_alpha=0.2)
    with pytest.raises(ValueError, match="need prompts as chat messages"):
        minillm(**task | {"train_dataset": toy.prompts()})
    thinking = tool_use.rows().map(lambda row: {"chat_template_kwargs": {"enable_thinking": False}})
    with pytest.raises(ValueError, match="must stand in the config"):
        minillm(**task | {"train_dataset": thinking}).train()
    with pytest.raises(ValueError, match="`env_mask` needs"):
        minillm(rollout_func=lambda *args: toy.fixed_rollouts(*args) | {"env_mask": [[1]] * 8}).train()
