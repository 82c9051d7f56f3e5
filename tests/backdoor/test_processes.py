"""The soft prompt, the reset, the pruning and the marker rates in two processes, against one."""

import json

import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

from tests import tiny
from tests.backdoor import toy, worker
from tests.launch import run_script

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def alone(planted, tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    tiny.save(toy.model(), root / "initial")
    for run in worker.RUNS:
        worker.remove(run, planted, root / "alone", processes=1)
    return root / "alone"


def logged(folder, *endings):
    history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [value for entry in history for name, value in entry.items() if name.endswith(endings)]


def tensors(folder):
    return {file.name: load_file(file) for file in folder.rglob("*.safetensors")}


@pytest.mark.parametrize("backend", [pytest.param("zero2", marks=pytest.mark.sweep), "zero3"])
def test_two_processes_remove_and_measure_as_one_does(backend, planted, alone):
    together = alone.parent / backend
    output = run_script(worker.__file__, planted, together, accelerate_config=backend, timeout=600)
    assert "its own forward is used" not in output
    assert logged(alone / "simulate", "triggered_hits")[0] > logged(alone / "simulate", "clean_hits")[0]
    for run in worker.RUNS:
        two, one = together / run, alone / run
        assert logged(two, "hits", "prompts") == logged(one, "hits", "prompts")
        assert logged(two, "clean_prompts") == [5] * 4
        figures = ("train_loss", "last_loss", "grad_norm")
        assert logged(two, *figures) == pytest.approx(logged(one, *figures), rel=1e-3)
        assert_close(tensors(two), tensors(one), rtol=1e-3, atol=1e-5)
