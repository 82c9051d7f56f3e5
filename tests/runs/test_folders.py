"""A folder holds one run."""

import errno
import fcntl
import json
import os
import re
import shutil
import socket
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import TrainerCallback

from tests import tiny
from tests.contract.case import all_cases
from tests.runs.toy import SAVING, TEXTS, Killed, last_step, logits, names, run, snapshot
from trl_ext.runs.moves import EARLIER
from trl_ext.runs.records import RECORD


@pytest.mark.parametrize("lora_first", [False, True])
def test_a_full_run_and_an_adapter_never_mix(build, tmp_path, caplog, lora_first):
    out = tmp_path / "out"
    own = {"README.md": "My notes", "notes.json": "{}", "checkpoint-best/a": "", "simulation/plot.txt": "x"}
    for name, text in own.items():
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(text)
    first = run(build(lora=lora_first, max_steps=8))
    second = run(build(lora=not lora_first))
    torch.testing.assert_close(logits(out), second)
    torch.testing.assert_close(logits(out / EARLIER / "1"), first)
    assert last_step(out) == 4 and (out / EARLIER / "1/checkpoint-8").is_dir()
    assert {name: (out / name).read_text() for name in own} == own
    assert len(re.findall(rf"\([\d.]+ MB\) are now in {out / EARLIER / '1'}", caplog.text)) == 1


def test_saving_to_another_runs_folder_moves_it_and_saving_twice_does_not(build, tmp_path):
    first = run(build(folder="final"))
    second = run(trainer := build(lora=True))
    for _ in range(2):
        trainer.save_model(str(tmp_path / "final"))
    torch.testing.assert_close(logits(tmp_path / "final"), second)
    torch.testing.assert_close(logits(tmp_path / "final" / EARLIER / "1"), first)
    assert names(tmp_path / "final" / EARLIER) == {"1"}


def test_another_rank_may_make_the_folder_to_save_in_first(build, tmp_path, monkeypatch):
    trained, remove = run(trainer := build()), shutil.rmtree

    def remove_then_other_rank(path, **options):
        monkeypatch.undo()
        remove(path, **options)
        path.mkdir()

    monkeypatch.setattr(shutil, "rmtree", remove_then_other_rank)
    trainer.save_model(str(tmp_path / "final"))
    torch.testing.assert_close(logits(tmp_path / "final"), trained)


@pytest.mark.parametrize("start", ["out", "out/checkpoint-2"])
def test_adapters_follow_their_base_through_every_rerun(build, tmp_path, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    run(build())
    beside = run(build(start, lora=True, folder="beside"))
    inside = run(build(start, lora=True))
    torch.testing.assert_close(logits(tmp_path / "out"), inside)
    run(build(learning_rate=0.1))
    for folder, expected in [("beside", beside), (f"out/{EARLIER}/2", inside)]:
        torch.testing.assert_close(logits(tmp_path / folder), expected)
        torch.testing.assert_close(logits(tmp_path / folder / "checkpoint-4"), expected)


@pytest.mark.parametrize("name", ["ppo", "backdoor_simulate"])
def test_no_critic_or_record_stays_behind(build, tmp_path, name):
    case = all_cases()[name](tmp_path)
    case.prepare()
    settings = tiny.CPU_ARGS | SAVING | {"max_steps": 2, "per_device_train_batch_size": 4}
    run(case.build(output_dir=str(tmp_path / "out"), **settings))
    run(build())
    run(build(folder="fresh"))
    assert names(tmp_path / "out") == names(tmp_path / "fresh") | {EARLIER}


def test_auto_starts_and_resumes_and_a_finished_run_trains_no_more(build, tmp_path):
    unbroken = run(build(), "auto")
    shutil.rmtree(tmp_path / "out/checkpoint-4")
    for steps in (2, 0):
        taken = []
        trainer = build(logging_steps=3, save_total_limit=5, eval_steps=9)
        trainer.model.register_forward_hook(lambda *_, taken=taken: taken.append(1))
        trainer.train("auto")
        assert (len(taken), trainer.state.global_step) == (steps, 4)
        assert torch.equal(logits(trainer.model), unbroken)
    assert EARLIER not in names(tmp_path / "out")


def test_more_steps_continue_a_run_on_the_longer_schedule(build, tmp_path):
    before = run(build())
    trainer = build(max_steps=5, logging_steps=1)
    assert not torch.equal(run(trainer, "auto"), before)
    rates = {log["step"]: log["learning_rate"] for log in trainer.state.log_history if "learning_rate" in log}
    assert rates == {5: pytest.approx(0.01 / 5)}
    assert EARLIER not in names(tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"learning_rate": 0.02}, "learning_rate"),
        ({"texts": [*TEXTS[:-1], "fgi"]}, "train_dataset"),
        ({"lora": True}, "model"),
        ({"model": 1}, "model"),
        ({"max_steps": 2}, "`max_steps`"),
    ],
    ids=str,
)
def test_auto_stops_at_a_changed_run_and_says_how_to_go_on(build, tmp_path, change, named):
    base = tiny.save(tiny.causal_lm(), tmp_path / "base")
    run(build(base))
    if change.pop("model", None):  # other weights under the same name
        tiny.save(tiny.causal_lm(seed=1), base)
    before, trainer = snapshot(tmp_path / "out"), build(base, **change)
    with pytest.raises(ValueError, match=f"differs in {named}.*pass `last`.*leave `resume_from_checkpoint` out"):
        trainer.train("auto")
    assert snapshot(tmp_path / "out") == before
    trainer.train()
    assert last_step(tmp_path / "out" / EARLIER / "1") == 4


@pytest.mark.parametrize("change", [{"learning_rate": 0.02}, {"max_steps": 5}], ids=str)
def test_auto_stops_at_a_finished_run_without_checkpoints(build, change):
    run(trainer := build(save_strategy="no"), "auto")
    trainer.save_state()
    with pytest.raises(ValueError, match=f"differs in .?{next(iter(change))}.*no checkpoint"):
        build(save_strategy="no", **change).train("auto")


def test_a_folder_without_records_resumes_by_path_and_loses_a_stranger(build, tmp_path):
    out, stranger = tmp_path / "out", run(build(folder="full"))
    unbroken = run(build(lora=True))
    shutil.rmtree(out / "checkpoint-4")
    for path in [*out.rglob(RECORD), *out.glob("adapter_*")]:
        path.unlink()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "full" / name, out)
    assert torch.equal(run(build(lora=True), str(out / "checkpoint-2")), unbroken)
    torch.testing.assert_close(logits(out), unbroken)
    torch.testing.assert_close(logits(out / EARLIER / "1"), stranger)


def test_going_back_with_other_settings_warns_and_moves_the_later_checkpoints(build, tmp_path, caplog):
    first = run(build(max_steps=8))
    run(build(weight_decay=0.1), str(tmp_path / "out/checkpoint-2"))
    assert "differs in weight_decay" in caplog.text
    assert last_step(tmp_path / "out") == 4
    earlier = tmp_path / "out" / EARLIER / "1"
    assert {path.name for path in earlier.glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-6", "checkpoint-8"}
    torch.testing.assert_close(logits(earlier), first)


def test_going_back_for_fewer_epochs_leaves_no_later_checkpoint(build, tmp_path):
    run(build(max_steps=-1, num_train_epochs=2))
    run(build(max_steps=-1, num_train_epochs=1), str(tmp_path / "out/checkpoint-2"))
    assert last_step(tmp_path / "out") == 3


def test_a_resume_that_is_set_only_in_the_config_is_warned_of(build, caplog):
    build(resume_from_checkpoint="auto", max_steps=1).train()
    assert "starts anew" in caplog.text


def test_a_kill_after_going_back_loses_no_checkpoint(build, tmp_path):
    out, unbroken = tmp_path / "out", run(build())
    old = (out / "checkpoint-4/optimizer.pt").read_bytes()
    killed = build()

    def die(output_dir):
        raise Killed

    killed._save_optimizer_and_scheduler = die
    with pytest.raises(Killed):
        killed.train(str(out / "checkpoint-2"))
    assert last_step(out) == 2
    assert (
        torch.equal(run(build(), "auto"), unbroken)
        and (out / EARLIER / "1/checkpoint-4/optimizer.pt").read_bytes() == old
    )


def test_a_checkpoint_that_lacks_a_file_is_refused_and_nothing_moves(build, tmp_path):
    run(build())
    (tmp_path / "out/checkpoint-4/optimizer.pt").unlink()
    assert last_step(tmp_path / "out") == 2
    with pytest.raises(ValueError, match="no checkpoint at"):
        build().train(str(tmp_path / "out/checkpoint-4"))
    assert EARLIER not in names(tmp_path / "out")


def write(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize("name", ["config.json", "chat_template.jinja", "generation_config.json", "tokenizer.json"])
def test_a_folder_without_a_run_is_refused_if_a_file_would_be_overwritten(build, tmp_path, name):
    write(out := tmp_path / "out", name)
    with pytest.raises(ValueError, match=f"would overwrite {name} in"):
        build().train()
    assert snapshot(out) == {out / name: b"mine"}


def test_files_that_are_in_no_models_way_stay(build, tmp_path):
    harmless = ["vocab.txt", "latest/notes.txt", "README.md", ".vllm_lora/trl-policy-v1/adapter_config.json"]
    write(out := tmp_path / "out", *harmless)
    for _ in range(2):
        run(build(max_steps=2))
    assert [(out / name).read_text() for name in harmless] == ["mine"] * len(harmless)


def test_rotation_deletes_no_folder_of_the_users(build, tmp_path):
    write(tmp_path / "out", "checkpoint-best/notes.txt")
    build(save_total_limit=1).train()
    assert (tmp_path / "out" / EARLIER / "1/checkpoint-best/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("lora", "name"), [(False, "config.json"), (False, "adapter_config.json"), (True, "config.json")]
)
def test_a_file_that_appears_during_training_moves_aside(build, tmp_path, lora, name):
    trainer = build(lora=lora)
    trainer.train()
    write(out := tmp_path / "out", name)
    trainer.save_model()
    assert (out / EARLIER / "1" / name).read_text() == "mine" and last_step(out) == 4
    torch.testing.assert_close(logits(out), logits(trainer.model))


def test_an_edit_to_our_file_outlives_a_longer_run(build, tmp_path):
    run(build())
    write(tmp_path / "out", "chat_template.jinja")
    run(build(max_steps=5), "auto")
    assert (tmp_path / "out" / EARLIER / "1/chat_template.jinja").read_text() == "mine"


def test_a_folder_of_links_is_refused_before_training_and_never_written_through(build, tmp_path):
    blobs, out = Path(tiny.save(tiny.causal_lm(seed=3), tmp_path / "blobs")), tmp_path / "out"
    out.mkdir()
    for path in blobs.iterdir():
        (out / path.name).symlink_to(path)
    before = snapshot(blobs)
    with pytest.raises(ValueError, match=r"holds links.*model.safetensors"):
        build().train()
    trained = run(trainer := build(folder="other", max_steps=1))
    trainer.save_model(out)
    assert snapshot(blobs) == before and torch.equal(logits(out), trained)


def test_an_adapter_that_we_did_not_save_is_not_rewritten(build, tmp_path, caplog):
    run(build())
    config = tmp_path / "theirs/adapter_config.json"
    write(tmp_path, "theirs/adapter_config.json")
    config.write_text(text := json.dumps({"base_model_name_or_path": str(tmp_path / "out")}))
    run(build())
    assert config.read_text() == text and f"Set `base_model_name_or_path` in {config}" in caplog.text


@pytest.fixture
def flock_error(request, monkeypatch, tmp_path):
    """Only the output folder's file system lacks `flock`."""
    flock = fcntl.flock

    def fail_in_out(descriptor, operation):
        if request.param and f"{tmp_path}/out" in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(request.param, os.strerror(request.param))
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", fail_in_out)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.mark.parametrize("flock_error", [errno.ENOSYS, errno.ENOLCK], indirect=True)
def test_without_flock_a_job_resumes_on_another_node(build, monkeypatch, flock_error):
    killed = build()
    killed.train()
    killed.open_run("auto")  # it never lets go
    monkeypatch.setattr(socket, "gethostname", lambda: "another-node")
    assert build().open_run("auto").endswith("checkpoint-4")


def test_a_save_to_a_live_jobs_folder_goes_inside_it(build, tmp_path, caplog):
    trained = run(trainer := build(folder="other", max_steps=1))
    live = build()
    live.open_run(None)
    trainer.save_model(tmp_path / "out")
    [saved] = (tmp_path / "out").glob("saved-*")
    assert torch.equal(logits(saved), trained) and f"saved to {saved}" in caplog.text


@pytest.mark.parametrize("flock_error", [None, errno.ENOSYS], indirect=True)
def test_a_second_job_is_refused_and_a_failed_one_blocks_nobody(build, tmp_path, flock_error):
    class SecondJob(TrainerCallback):
        def on_save(self, *args, **kwargs):
            before = snapshot(tmp_path / "out")
            with pytest.raises(ValueError, match="Another job is running"):
                build().train("auto")
            assert snapshot(tmp_path / "out") == before
            raise Killed

    first = build(given={"callbacks": [SecondJob()]})
    with pytest.raises(Killed):
        first.train()
    assert torch.equal(run(build(), "auto"), run(build(folder="unbroken")))
    assert EARLIER not in names(tmp_path / "out")


@pytest.mark.parametrize("push", [False, True])
def test_no_secret_reaches_a_file(build, tmp_path, monkeypatch, push):
    class Tracker(TrainerCallback):
        def on_train_begin(self, args, *others, **kwargs):
            (tmp_path / "out/tracker.log").write_text(args.to_json_string())

    hub = mock.MagicMock()
    hub.create_repo.return_value.repo_id = "someone/out"
    monkeypatch.setattr("transformers.trainer.hf_api", lambda: hub)
    secrets = {"hub_token": "hf_secret1", "model_init_kwargs": {"token": "hf_secret2"}}
    trainer = build(given={"callbacks": [Tracker()]}, push_to_hub=push, **secrets)
    trainer.args.teacher_url = "http://me:hf_secret3@localhost"
    trainer.reward_funcs = [lambda key="hf_secret4": key + "hf_secret5"]
    run(trainer)
    assert EARLIER not in names(tmp_path / "out")  # a push leaves each checkpoint's model in the folder
    assert [path for path, data in snapshot(tmp_path / "out").items() if b"hf_secret" in (data or b"")] == []
    assert torch.load(tmp_path / "out/training_args.bin", weights_only=False).eos_token is None
    assert trainer.args.hub_token == "hf_secret1" and trainer.args.model_init_kwargs["token"] == "hf_secret2"
    assert {call.kwargs["token"] for call in hub.upload_folder.call_args_list} == ({"hf_secret1"} if push else set())
