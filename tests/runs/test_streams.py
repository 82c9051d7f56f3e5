"""A stream resumes exactly in any pass, and processes share one without waiting for each other."""

import pytest
import torch
from datasets import Dataset

from tests import tiny
from tests.contract.case import all_cases
from trl_ext.runs.streams import shared_stream


@pytest.fixture
def build(tmp_path, name):
    case = all_cases()[name](tmp_path)
    case.prepare()

    def build(folder, **settings):
        settings = {"save_strategy": "steps", "learning_rate": 0.01, "lr_scheduler_type": "constant"} | settings
        settings["accelerator_config"] = {"dispatch_batches": False}  # as a trainer sets it for a stream
        trainer = case.build(output_dir=str(tmp_path / folder), **tiny.CPU_ARGS | settings)
        trainer.train_dataset = trainer.train_dataset.to_iterable_dataset(num_shards=2)
        return trainer

    return build


@pytest.mark.parametrize(
    ("name", "settings", "steps"),
    [
        ("minillm", {"per_device_train_batch_size": 4, "save_steps": 2}, [4, 6, 8]),
        ("ppo", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "save_steps": 2}, [6]),
        # A pass is three batches, so every second step is a short one.
        ("editflow", {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 2, "save_steps": 1}, [2, 7]),
        ("backdoor_sft", {"per_device_train_batch_size": 3, "save_steps": 1}, [5]),
    ],
)
def test_a_stream_resumes_in_any_pass(build, tmp_path, settings, steps):
    unbroken = build("unbroken", max_steps=10, **settings)
    unbroken.train()
    build("longer", max_steps=steps[0], **settings).train()
    for resume in ["auto", *(str(tmp_path / f"unbroken/checkpoint-{step}") for step in steps)]:
        resumed = build("longer", max_steps=10, **settings)
        resumed.train(resume)
        torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_processes_take_shards_of_their_own_only_where_there_are_many():
    rows = Dataset.from_dict({"n": range(9)})
    endless = shared_stream(rows.to_iterable_dataset(8), 2, by_shard=True)
    assert [row["n"] for row in endless.shard(2, 1).take(6)] == [5, 6, 7, 8, 5, 6]
    for shards, by_shard in [(3, True), (8, False)]:
        whole = shared_stream(rows.to_iterable_dataset(shards), 2, by_shard=by_shard)
        assert not hasattr(whole, "shard") and list(whole) == list(rows)
