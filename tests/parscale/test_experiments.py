"""The controls, the comparison with LoRA, and the scaling test's arithmetic."""

import math
import sys

import pytest
import torch
from torch.testing import assert_close

from benchmarks.scaling import __main__ as scaling
from benchmarks.scaling import report, runs
from tests.parscale.models import CROSS, both_layouts, scrambled, tokens
from trl_ext.parscale.controls import isolate_streams, tie_streams
from trl_ext.scripts import parscale_ablation


@both_layouts
def test_tied_streams_stay_copies_as_they_train(gate):
    model = scrambled(parscale_prefix_gate=gate)
    tie_streams(model)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    for _ in range(3):
        model(tokens(), labels=tokens()).loss.backward()
        optimizer.step()
    streams = model(tokens(), output_hidden_states=True).hidden_states[1].unflatten(0, (3, -1))
    assert_close(streams, streams[:1].expand_as(streams))


def test_a_stream_that_attends_only_to_itself_gets_a_linear_adapter():
    model, states = scrambled(**CROSS), torch.randn(6, 5, 32)
    isolate_streams(model)
    attention = model.model.layers[1].cross_replica_attn
    values = attention.v_proj(states).unflatten(-1, (2, 8)).repeat_interleave(2, -2).flatten(-2)
    assert_close(attention(states), attention.o_proj(values))


def test_the_comparison_prints_the_streams_figures_and_the_paired_change(tiny_lm_path, tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_text("abcdefghij" * 8)
    files = f"--model_name_or_path {tiny_lm_path} --train_file {text} --test_file {text}"
    sizes = "--length 8 --steps 3 --test_blocks 4 --variants lora-r6 p2-tied p2"
    monkeypatch.setattr(sys, "argv", ["parscale_ablation.py", *files.split(), *sizes.split()])
    parscale_ablation.main()
    printed = capsys.readouterr().out
    rows = {line.split()[1]: line.split("|")[5:8] for line in printed.splitlines() if line.startswith("|")}
    assert [float(cell) for cell in rows["p2-tied"]] == [1, 0.5, 1] and not "".join(rows["lora-r6"]).strip()
    assert "- p2 against p2-tied: " in printed


def test_the_sizes_are_as_named():
    base, *larger = (runs.build(name, 0).model.num_parameters(exclude_embeddings=True) for name in report.SIZES)
    assert [round(size / base, 2) for size in larger] == [1.23, 1.46]


def lawful(k, slope):
    """Results that follow the law exactly, on seeds that differ by far more than the contenders."""
    shapes = {"p1": (100, 1), "p1-1.23x": (123, 1), "p1-1.46x": (146, 1), "p2": (100, 2), "p4": (100, 4)}
    return {
        name: [
            {"loss": seed + slope * math.log(size * (1 + k * math.log(p))), "parameters": size, "streams": p}
            for seed in range(4)
        ]
        for name, (size, p) in shapes.items()
    }


def test_k_is_recovered_and_only_where_the_sizes_separate():
    assert report.verdict_on_k(lawful(0.35, slope=-0.1)).startswith("k = 0.35, ")
    assert report.verdict_on_k(lawful(0.35, slope=-0.1)).endswith("0.35 to 0.35.")
    assert "do not separate" in report.verdict_on_k(lawful(0.35, slope=0.1))


def test_a_paired_interval_by_hand():
    results = {"p1": [{"loss": 10}, {"loss": 20}, {"loss": 30}], "p2": [{"loss": 9}, {"loss": 18}, {"loss": 27}]}
    assert report.change(results, "p2") == pytest.approx((-2, 4.303 / math.sqrt(3)), rel=1e-3)  # t at 2 degrees


def test_the_scaling_test_goes_on_where_it_stopped(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text.txt").write_text("to and fro, " * 3)
    flags = f"--train_file {text} --test_file {text} --output {tmp_path} --seeds 2 --steps 1"
    monkeypatch.setattr(sys, "argv", ["scaling", *flags.split()])
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(scaling.transformers.logging, "set_verbosity_error", lambda: None)
    scaling.main()
    (lost,) = tmp_path.glob("*/p4-1.json")
    lost.unlink()
    first = capsys.readouterr().out
    scaling.main()
    second = capsys.readouterr().out
    assert (first.count(".json"), second.count(".json")) == (16, 1)
    assert first.partition("\n- ")[2] == second.partition("\n- ")[2] != ""
    assert (tmp_path / "scaling.png").exists()
