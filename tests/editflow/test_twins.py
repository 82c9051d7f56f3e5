"""Edits that give the same text are one event, and `order="confidence"` makes the surest first."""

import pytest
import torch

from tests.editflow.builders import completions, flow_model
from tests.editflow.reference import ExactSorter, merge_twins
from trl_ext.editflow.sampler.twins import Runs, merge_tokens, most_insertions


def write(prompts, model=None, **options):
    model = model or ExactSorter(flow_model().config, [])
    generator = torch.Generator().manual_seed(0)
    return model.generate(torch.as_tensor(prompts), generator=generator, return_dict_in_generate=True, **options)


@pytest.mark.parametrize("scale", [0.3, 5])
def test_merged_rates_match_a_loop_over_runs_and_keep_their_totals(scale):
    torch.manual_seed(0)
    tokens, members = torch.randint(3, (20, 9)), torch.arange(9).expand(20, 9) > 0
    insert, (substitute, delete) = scale * torch.rand(20, 9, 4), torch.rand(2, 20, 9) * members
    runs, merged = Runs(tokens, members), insert.clone()
    merge_tokens(runs, tokens, *torch.ones_like(tokens).nonzero(as_tuple=True), merged.view(-1, 4))
    deletions = runs.merge_deletions(substitute, delete)
    torch.testing.assert_close((merged.sum(1), deletions.sum(1)), (insert.sum(1), delete.sum(1)))
    assert (merged.sum(-1) <= most_insertions(runs, insert.sum(-1)) + 1e-5).all()
    for row in range(20):
        merge_twins(tokens[row, 1:].tolist(), substitute[row], delete[row], insert[row])
    torch.testing.assert_close((merged, deletions), (insert, delete))


@pytest.mark.parametrize("options", [{}, {"do_sample": False}, {"greedy": True}, {"order": "confidence"}])
@pytest.mark.parametrize(
    ("answer", "draft"),
    [
        ([6, 7, 7, 8], [6, 7, 8]),  # independent draws are right half of the time, and greedy ones never
        ([7, 7, 7, 7], [7, 7]),
        ([6, 7, 8, 9], [6, 7, 7, 8, 9]),
        ([6, 7, 8, 8], [6, 7, 7, 7, 8]),
    ],
)
def test_one_step_mends_a_run_exactly(answer, draft, options):
    assert completions(write([answer] * 40, draft_ids=[draft] * 40, steps=1, **options)) == [answer] * 40


def test_a_twin_is_drawn_at_its_whole_rate_and_never_twice():
    output = write([[7, 7]] * 1000, draft_ids=[[7]] * 1000, steps=4, time_grid="uniform")
    assert {len(history.edits) for history in output.history} == {1}
    assert sum(history.edits[0].step == 0 for history in output.history) / 1000 == pytest.approx(0.25, abs=0.04)


def test_a_run_is_not_lengthened_inside_a_frozen_span():
    output = write([[7] * 5] * 20, draft_ids=[[7, 7, 7]] * 20, frozen_spans=[[(0, 2)]] * 20, steps=16)
    assert min(edit.position for history in output.history for edit in history.edits) == 1


@pytest.mark.parametrize(("order", "least"), [("random", 0.95), ("confidence", 0.98)])
def test_exact_rates_sort_in_eight_steps(order, least):
    prompts = torch.randint(6, 16, (150, 9), generator=torch.Generator().manual_seed(0))
    written = completions(write(prompts, steps=8, order=order))
    assert sum(text == sorted(row) for text, row in zip(written, prompts.tolist(), strict=True)) / 150 >= least


def test_confidence_makes_the_surest_edit_first_and_warns_when_steps_run_out():
    first = write([[6, 7, 7, 7, 8]], steps=16, order="confidence").history[0].edits[0]
    assert (first.step, first.token) == (0, 7)
    with pytest.warns(UserWarning, match="too few for the length"):
        write([list(range(6, 16))], steps=2, order="confidence")


def test_confidence_fills_masks_and_gives_a_prompt_one_answer_in_any_batch():
    model, prompts = flow_model("bert", source="masks", source_length=5), [[6, 7], [8, 9]]
    model.rate_head.bias.data, model.substitute_head.bias.data[10:12] = torch.tensor([3.0, -9, -9]), 5
    options = {"order": "confidence", "steps": 4, "max_new_tokens": 12}
    together = completions(write(prompts, model, **options))
    assert together == [completions(write([prompt], model, **options))[0] for prompt in prompts]
    assert all(together) and model.config.mask_token_id not in sum(together, [])


def test_confidence_is_refused_on_localised_paths():
    with pytest.raises(ValueError, match="localised"):
        write([[6]], flow_model(propagation_rate=1.0), order="confidence")
