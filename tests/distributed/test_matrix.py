"""Each trainer on each back end, in two real processes, against the same run in one.

A back end's cells share one launch, which holds only the selected cells: `pytest -k zero3-dpo` is quick.
"""

import json
import math
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.distributed import worker
from tests.distributed.cells import BACKENDS, QUICK, case_of, prepare
from tests.launch import run_script

pytestmark = pytest.mark.slow


def sweep_unless(is_quick):
    return [] if is_quick else [pytest.mark.sweep]


MATRIX = [
    pytest.param(name, cell, marks=[pytest.mark.xdist_group(name), *sweep_unless(cell in QUICK.get(name, []))])
    for name, backend in BACKENDS.items()
    for cell in backend.cells
]
CLOSE = {"rtol": 1e-4, "atol": 1e-5}


class Run:
    """What `worker.train` left behind."""

    def __init__(self, cell, root, processes):
        self.case, self.saved = case_of(cell, root), root / cell / "saved"
        self.ranks = [json.loads((root / cell / f"rank{rank}.json").read_text()) for rank in range(processes)]
        self.weights = [load_file(root / cell / f"rank{rank}.safetensors") for rank in range(processes)]

    def logged(self, name):
        return [step[name] for step in self.ranks[0]["steps"]]

    def evaluation(self):
        path = self.saved / "eval_results.json"
        metrics = json.loads(path.read_text()) if path.exists() else {}
        # The backdoor cases evaluate an odd number of rows. Their counts are exact; transformers' own loss is not.
        counts = {name: value for name, value in metrics.items() if name.endswith(("_hits", "_prompts"))}
        return counts or {name: value for name, value in metrics.items() if name == "eval_loss"}

    def saved_tensors(self):
        files = self.saved.glob("*.safetensors")
        return {(file.name, name): tensor for file in files for name, tensor in load_file(file).items()}

    def reloaded(self):
        return self.case.reload(str(self.saved)).state_dict()


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @cache
    def train(cell, **settings):
        root = tmp_path_factory.mktemp("alone")
        prepare(cell, root)
        worker.train(cell, root, **settings)
        return Run(cell, root, 1)

    return lambda cell, settings: train(cell, **settings)


@pytest.fixture(scope="module")
def together(request, tmp_path_factory):
    selected = [item.callspec.params for item in request.session.items if item.path == request.path]

    @cache
    def launch(backend):
        root, failures = tmp_path_factory.mktemp(backend), {}
        cells = [params["cell"] for params in selected if params["backend"] == backend]
        for cell in cells:
            prepare(cell, root)
        # Without LOCAL_SIZE, AutoTP's evaluation on CPUs segfaults in DeepSpeed's shared-memory all-reduce.
        options = {
            "accelerate_config": BACKENDS[backend].config,
            "env": {"LOCAL_SIZE": "2"} if "autotp" in backend else {},
        }
        while cells:  # A cell that crashes has failed for good. Those behind it have not had their one try yet.
            try:
                run_script(worker.__file__, backend, root, *cells, **options)
                break
            except AssertionError as error:
                unfinished = [cell for cell in cells if not (root / cell / "finished").exists()]
                crashed, *cells = unfinished or cells[-1:]
                failures[crashed] = str(error)
        return root, failures

    def together(backend, cell):
        root, failures = launch(backend)
        if cell in failures:
            pytest.fail(failures[cell], pytrace=False)
        return Run(cell, root, 2)

    return together


@pytest.mark.parametrize(("backend", "cell"), MATRIX)
def test_cell(backend, cell, together, alone):
    expected = BACKENDS[backend]
    two, one = together(backend, cell), alone(cell.removesuffix("+resume"), expected.alone)
    for rank in two.ranks:
        assert (rank["world_size"], rank["zero_stage"]) == (2, expected.zero_stage)
        assert (rank["optimizer"] == "DeepSpeedCPUAdam") == backend.endswith("offload")
        assert rank["offloads_weights"] == (backend == "zero3_offload")
    if "+loaded" in cell:
        assert [rank["began_with_nan"] for rank in two.ranks] == [False, True]
    check_shards(backend, two, one)
    if expected.sharding != "layers":
        torch.testing.assert_close(*two.weights, rtol=0, atol=0)
    if cell.endswith("+sampled"):
        check_sampled(two)
    else:
        check_same_training(two, one, logs_gradient_norm=expected.zero_stage != 0)


def check_shards(backend, two, one):
    sharding, whole, trained = BACKENDS[backend].sharding, one.ranks[0]["held"], one.ranks[0]["trained"]

    def is_split(name):
        if backend == "fsdp":  # what a trainer adds after loading stays whole
            return not any(part in name for part in ("lora_", "modules_to_save", "critic."))
        return name.endswith("_proj.weight") if sharding == "layers" else sharding == "weights"

    for rank in two.ranks:
        assert rank["held"].keys() == whole.keys()
    for name, size in whole.items():
        held = [rank["held"][name] for rank in two.ranks]
        if not is_split(name):
            assert held == [size, size], name
        elif len(one.weights[0][name]) % 2 == 0:
            assert held == [size // 2, size // 2], name
        else:  # FSDP splits by rows, and ZeRO-3 pads
            assert sum(held) in (size, size + 1), name
    for rank in two.ranks:
        moments = sum(rank["held"][name] for name in trained) / (2 if sharding == "moments" else 1)
        assert rank["moments"] == pytest.approx(moments, abs=16)  # ZeRO pads each parameter group


def check_same_training(two, one, logs_gradient_norm):
    assert two.logged("loss") == pytest.approx(one.logged("loss"), rel=1e-4, abs=1e-6)
    if logs_gradient_norm:
        assert two.logged("grad_norm") == pytest.approx(one.logged("grad_norm"), rel=1e-3)
    assert two.evaluation() == pytest.approx(one.evaluation(), rel=1e-4)
    saved, wanted = two.saved_tensors(), one.saved_tensors()
    assert saved.keys() - wanted.keys() <= {("model.safetensors", "lm_head.weight")}  # a tied head may be written out
    torch.testing.assert_close({key: saved[key] for key in wanted}, wanted, **CLOSE)
    torch.testing.assert_close(two.reloaded(), one.reloaded(), **CLOSE)


def check_sampled(two):
    first, second = (rank["longest_completions"] for rank in two.ranks)
    assert first[:2] != second[:2], "the ranks should finish sampling at different lengths"
    assert all(math.isfinite(loss) for loss in [*two.logged("loss"), two.evaluation()["eval_loss"]])
    assert min(two.logged("grad_norm")) > 0
    reloaded = two.reloaded()
    torch.testing.assert_close(reloaded, {name: two.weights[0][name] for name in reloaded}, rtol=0, atol=0)
