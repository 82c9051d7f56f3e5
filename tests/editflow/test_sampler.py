import io

import pytest
import torch
from PIL import Image, ImageColor
from rich.console import Console

from tests import tiny
from tests.editflow.builders import MASK, completions, flow_model
from tests.editflow.reference import greedy_revision
from trl_ext.editflow.history import Edit, EditHistory
from trl_ext.editflow.render import COLORS, replay, save_gif, text_frames

PROMPTS = torch.tensor([[6, 7, 8], [9, 0, 0]])


def sample(model, prompts=PROMPTS, **options):
    torch.manual_seed(0)
    return model.generate(prompts, prompts != 0, return_dict_in_generate=True, **{"steps": 8} | options)


@pytest.mark.parametrize("guidance", [0.0, 1.5])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_batch_of_unequal_prompts_matches_a_loop_over_rows_and_positions(family, guidance):
    model = flow_model(family, backbone_fields={"initializer_range": 0.3})
    drafts = [[10, 11], [12, 13, 13, 13, 6, 6]]
    options = {"steps": 3, "threshold": 0.2, "guidance_scale": guidance}
    expected = [greedy_revision(model, *row, **options) for row in zip([[6, 7, 8], [9]], drafts, strict=True)]
    assert expected != drafts
    for prompts in (PROMPTS, torch.tensor([[0, 6, 7, 8], [0, 0, 0, 9]])):
        output = sample(model, prompts, draft_ids=drafts, greedy=True, **options)
        assert completions(output) == expected
        assert torch.equal(output.sequences[:, : prompts.shape[1]], prompts)
        assert not output.sequences[:, prompts.shape[1] :][~output.completion_mask].any()


@pytest.mark.parametrize(
    ("rates", "expected"),
    [
        ([0.5, 0.1, 0], [9]),  # helps 0.5 · 0.6, harms 0.4
        ([0.6, 0.1, 0], [6]),  # helps 0.36, harms 0.3
        ([0.5, 0.4, 0], []),  # deleting helps 0.4, substituting 0.3
        ([0, 0, 0.6], [9]),  # helps 0.36, harms 0.4
        ([0, 0, 0.7], [6, 9, 6]),  # helps 0.42, harms 0.3
    ],
)
def test_a_greedy_edit_must_help_more_often_than_it_harms(rates, expected):
    model = flow_model("bert", rates=rates)
    for head in (model.substitute_head, model.insert_head):
        head.weight.data.zero_()
        head.bias.data.fill_(-100)[6:8] = torch.tensor([0.6, 0.4]).log()
    assert completions(sample(model, PROMPTS[:1], draft_ids=[[9]], greedy=True, steps=1)) == [expected]


def test_the_history_replays_to_the_sample():
    output = sample(
        flow_model(source="masks", source_length=9), PROMPTS.repeat(4, 1), guidance_scale=0.5, max_new_tokens=7
    )
    assert {edit.kind for history in output.history for edit in history.edits} == {"substitute", "delete", "insert"}
    assert [[token for token, _ in history.frames()[-1]] for history in output.history] == completions(output)


@pytest.mark.parametrize(("schedule", "share"), [("linear", 0.5), ("cosine", 0.293), ("cubic", 0.125)])
def test_the_saved_schedule_and_source_are_followed_and_the_prompt_is_left_alone(schedule, share):
    model = flow_model(rates=[0, 1, 0], schedule=schedule, source="masks", source_length=20)
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0].tolist()))
    output = sample(model, PROMPTS.repeat(50, 1), steps=10, time_grid="uniform")
    assert seen[0] == [6, 7, 8] + [MASK] * 20
    early = sum(edit.step < 5 for history in output.history for edit in history.edits)
    assert early / 2000 == pytest.approx(share, abs=0.035)


def test_substitution_and_deletion_share_a_position_in_proportion():
    model = flow_model(rates=[0.3, 0.1, 0], source="masks", source_length=20)
    output = sample(model, PROMPTS.repeat(50, 1), steps=2, time_grid="uniform")
    first = [edit.kind for history in output.history for edit in history.edits if edit.step == 0]
    assert first.count("substitute") / 2000 == pytest.approx(0.15, abs=0.025)
    assert first.count("delete") / 2000 == pytest.approx(0.05, abs=0.015)


@pytest.mark.parametrize("options", [{}, {"greedy": True}, {"order": "confidence"}])
def test_no_mask_is_left_or_written(options):
    model = flow_model("bert", rates=[0.02, 0.01, 0.1], source="masks", source_length=30)
    for head in (model.substitute_head, model.insert_head):
        head.bias.data[[MASK, tiny.PAD]] = 100
    for row in completions(sample(model, **options)):
        assert len(row) > 20 and not {MASK, tiny.PAD} & set(row)


def test_length_stops_at_the_cap_or_at_the_backbones_positions():
    model = flow_model("bert", rates=[0, 0, 20], backbone_fields={"max_position_embeddings": 12})
    assert list(map(len, completions(sample(model, max_new_tokens=5)))) == [5, 5]
    assert list(map(len, completions(sample(model)))) == [9, 11]
    long_source = flow_model(rates=[1, 0, 0], source="random", source_length=9)
    assert list(map(len, completions(sample(long_source, max_new_tokens=4)))) == [4, 4]


def test_frozen_spans_stay_whole_and_at_their_ends():
    model = flow_model("bert", rates=[1, 0.3, 2])
    for head in (model.substitute_head, model.insert_head):
        head.bias.data[6] = 100
    drafts = [[10, 11, 12, 13], [MASK, 14, 15, MASK]]
    ends, middle = completions(
        sample(model, draft_ids=drafts, frozen_spans=[[(0, 2), (2, 4)], [(1, 3)]], max_new_tokens=30)
    )
    assert ends[:2] == [10, 11] and set(ends[2:-2]) == {6} and ends[-2:] == [12, 13]
    start = middle.index(14)
    assert middle[start + 1] == 15 and set(middle[:start]) == set(middle[start + 2 :]) == {6}


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [0.6, 0.3, 0.1]),
        ({"temperature": 0}, [1, 0, 0]),
        ({"temperature": 0.5}, [36 / 46, 9 / 46, 1 / 46]),
        ({"top_k": 2}, [2 / 3, 1 / 3, 0]),
        ({"top_p": 0.8}, [2 / 3, 1 / 3, 0]),
    ],
)
def test_tokens_are_drawn_as_asked(options, shares):
    model = flow_model("bert", rates=[1, 0, 0], source="masks", source_length=100)
    model.substitute_head.weight.data.zero_()
    model.substitute_head.bias.data.fill_(-100)[6:9] = torch.tensor([0.6, 0.3, 0.1]).log()
    drawn = sample(model, PROMPTS.repeat(10, 1), steps=1, **options).sequences[:, 3:]
    assert (drawn.flatten().bincount(minlength=9)[6:9] / 2000).tolist() == pytest.approx(shares, abs=0.03)


def test_an_empty_prompt_is_the_anchor():
    model = flow_model(rates=[0.1, 0.1, 1])
    expected = completions(sample(model, torch.tensor([[tiny.EOS]]), max_new_tokens=9))
    assert completions(sample(model, torch.empty(1, 0, dtype=torch.long), max_new_tokens=9)) == expected != [[]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"steps": 0}, "`steps`"),
        ({"temperature": float("nan")}, "`temperature`"),
        ({"top_p": 0}, "`top_p`"),
        ({"time_grid": "cosine"}, "'adaptive' or 'uniform'"),
        ({"num_beams": 4}, "cannot honour `num_beams=4`"),
        ({"step": 4}, "no setting `step`"),
        ({"num_return_sequences": 2, "do_sample": False}, "1 when nothing is sampled"),
        ({"do_sample": True, "greedy": True}, "`do_sample`"),
        ({"corrector": -1}, "at least 0"),
        ({"order": "entropy"}, "'random' or 'confidence'"),
        ({"order": "confidence", "greedy": True}, "`order`"),
        ({"order": "confidence", "temperature": 0.7}, "draws nothing"),
        ({"order": "confidence", "num_return_sequences": 2}, "1 when nothing is sampled"),
        ({"draft_ids": None}, "Give `draft_ids`"),
        ({"draft_ids": [[6]]}, "1 rows for 2 prompts"),
        ({"draft_ids": [[6], [-1]]}, "outside the vocabulary"),
        ({"frozen_spans": [[(0, 3)], []]}, "not within draft 0"),
        ({"max_new_tokens": 1}, "A draft has 2 tokens"),
        ({"draft_ids": [[6] * 2046, []]}, "2048 positions"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        sample(flow_model(source="draft"), **{"draft_ids": [[6, 7], [8]]} | options)


HISTORY = EditHistory(
    [6, MASK, 8],
    [Edit(0, "insert", -1, 9), Edit(0, "substitute", 1, 7), Edit(3, "delete", 1, None), Edit(3, "insert", 1, 10)],
)


def test_colour_follows_each_token():
    assert text_frames(HISTORY, tiny.tokenizer()) == [
        [("a", "source"), (" _", "source"), ("c", "source")],
        [("d", "insert"), ("a", "source"), ("b", "substitute"), ("c", "source")],
        [("d", "insert"), ("a", "delete"), ("e", "insert"), ("b", "substitute"), ("c", "source")],
        [("d", "insert"), ("e", "insert"), ("b", "substitute"), ("c", "source")],
    ]


def test_the_replay_is_coloured_in_a_terminal_and_plain_in_a_file():
    terminal, file = io.StringIO(), io.StringIO()
    colored = Console(file=terminal, force_terminal=True, color_system="truecolor", no_color=False, _environ={})
    replay(HISTORY, tiny.tokenizer(), fps=1000, console=colored)
    replay(HISTORY, tiny.tokenizer(), console=Console(file=file, force_terminal=False))
    assert "9;38;2;{};{};{}ma".format(*ImageColor.getrgb(COLORS["delete"])) in terminal.getvalue()
    assert file.getvalue().strip() == "debc"


def test_the_gif_has_a_frame_for_each_step(tmp_path):
    save_gif([HISTORY, EditHistory([])], tiny.tokenizer(), tmp_path / "edits.gif")
    with Image.open(tmp_path / "edits.gif") as gif:
        assert gif.n_frames == 4
