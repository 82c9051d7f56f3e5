"""With exact rates, whatever is wrong with a sample's length is the sampler's doing."""

import warnings

import pytest
import torch

from tests.editflow.builders import completions, flow_model
from tests.editflow.reference import ExactRates
from trl_ext.editflow.paths import Path
from trl_ext.editflow.sampler.corrector import overshoot
from trl_ext.editflow.sampler.grids import Step
from trl_ext.editflow.schedules import SCHEDULES

NOTHING = torch.empty(1, 0, dtype=torch.long)


def write(model, samples, **options):
    generator = torch.Generator().manual_seed(0)
    options |= {"num_return_sequences": samples, "generator": generator, "return_dict_in_generate": True}
    return model.generate(NOTHING, **options)


def lengths(true_lengths, samples, schedule="linear", **options):
    model = ExactRates(flow_model(schedule=schedule).config, true_lengths)
    return write(model, samples, **options).completion_mask.sum(1).float()


@pytest.mark.parametrize(
    "schedule", ["linear", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("cosine", "cubic"))]
)
def test_32_steps_give_a_mean_length_of_225(schedule):
    with warnings.catch_warnings(action="error"):
        found = lengths(range(50, 401), 800, schedule, steps=32)
    assert found.mean().item() == pytest.approx(225, rel=0.1)
    assert found.std().item() == pytest.approx(101, rel=0.35)


@pytest.mark.parametrize(("options", "most"), [({"steps": 5}, 31), ({"steps": 32, "time_grid": "uniform"}, 100)])
def test_too_few_steps_get_a_warning(options, most):
    with pytest.warns(UserWarning, match="too few for the length"):
        assert lengths(range(50, 401), 20, **options).mean() <= most


def test_reaching_the_cap_is_no_lack_of_steps():
    with warnings.catch_warnings(action="error"):
        assert lengths([200], 4, steps=5, max_new_tokens=8).tolist() == [8] * 4


@pytest.mark.parametrize(("strength", "forward", "back"), [(2, 0.5, 2 / 7), (0, 1 / 6, 0)])
def test_the_corrector_by_hand(strength, forward, back):
    time, end, furthest = torch.tensor([[0.4], [0.5], [1]], dtype=torch.float64)
    found = overshoot(Path(SCHEDULES["linear"]), time, Step(end, furthest), strength)
    assert torch.cat(found).tolist() == pytest.approx([forward, back])


def test_the_corrector_keeps_the_chance_that_a_token_is_shown():
    model = ExactRates(flow_model().config, [1])
    output = write(model, 1500, steps=10, time_grid="uniform", corrector=2.0, reuse_rates=False)
    early = [edit.kind for history in output.history for edit in history.edits if edit.step < 5]
    assert (early.count("insert") - early.count("delete")) / 1500 == pytest.approx(0.5, abs=0.04)
    assert early.count("delete") > 300
    assert completions(output) == [[7]] * 1500 == [[token for token, _ in h.frames()[-1]] for h in output.history]


def test_the_corrector_keeps_the_mean_length():
    assert lengths(range(10, 31), 200, steps=64, corrector=2.0).mean().item() == pytest.approx(20, rel=0.1)


@pytest.mark.parametrize(
    ("flow", "options", "reason"),
    [
        ({"source": "masks"}, {}, "source is 'masks'"),
        ({"source": "random"}, {}, "source is 'random'"),
        ({"propagation_rate": 1.0}, {}, "localised paths"),
        ({}, {"draft_ids": [[6]]}, "`draft_ids`"),
        ({}, {"greedy": True}, "`greedy`"),
    ],
)
def test_the_corrector_is_refused_without_its_closed_form(flow, options, reason):
    with pytest.raises(ValueError, match=reason):
        flow_model(**flow).generate(NOTHING, corrector=1.0, **options)
