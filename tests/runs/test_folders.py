"""A folder holds one run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from tests import tiny
from tests.contract.case import all_cases
from trl_ext.checkpoints import ResumeMixin, last_whole_checkpoint
from trl_ext.runs.fingerprint import digest
from trl_ext.runs.folders import EARLIER, RECORD, claim

TEXTS = ["abc", "bcd", "cde", "def", "efg", "fgh"]
SAVING = {"save_strategy": "steps", "save_steps": 2, "max_steps": 4, "learning_rate": 0.01}


class Resumable(ResumeMixin, SFTTrainer):
    pass


class Killed(BaseException):
    pass


@pytest.fixture
def build(tmp_path, tiny_lm_path):
    def build(model=tiny_lm_path, lora=False, folder="out", texts=TEXTS, **fields):
        args = SFTConfig(str(tmp_path / folder), per_device_train_batch_size=2, **tiny.CPU_ARGS | SAVING | fields)
        adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM") if lora else None
        rows = Dataset.from_dict({"text": texts})
        model = str(model) if isinstance(model, Path) else model
        return Resumable(model, args, train_dataset=rows, processing_class=tiny.tokenizer(), peft_config=adapter)

    return build


def run(trainer, resume=None):
    trainer.train(resume)
    trainer.save_model()
    return logits(trainer.model)


def logits(model):
    model = AutoModelForCausalLM.from_pretrained(model) if isinstance(model, Path) else model
    return model.eval()(input_ids=torch.tensor([[6, 7, 8]])).logits.detach()


def names(folder):
    return {path.name for path in folder.iterdir()}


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
    assert last_whole_checkpoint(out).endswith("checkpoint-4") and (out / EARLIER / "1/checkpoint-8").is_dir()
    assert {name: (out / name).read_text() for name in own} == own
    assert caplog.text.count(str(out / EARLIER / "1")) == 1


def test_saving_to_another_runs_folder_moves_it_and_saving_twice_does_not(build, tmp_path):
    first = run(build(folder="final"))
    second = run(trainer := build(lora=True))
    for _ in range(2):
        trainer.save_model(str(tmp_path / "final"))
    torch.testing.assert_close(logits(tmp_path / "final"), second)
    torch.testing.assert_close(logits(tmp_path / "final" / EARLIER / "1"), first)
    assert names(tmp_path / "final" / EARLIER) == {"1"}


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
        ({"max_steps": 2}, ""),
    ],
    ids=str,
)
def test_auto_leaves_another_runs_checkpoints_alone(build, tmp_path, caplog, change, named):
    base = tiny.save(tiny.causal_lm(), tmp_path / "base")
    run(build(base))
    if change.pop("model", None):  # other weights under the same name
        tiny.save(tiny.causal_lm(seed=1), base)
    results = []
    for folder in ("out", "fresh"):
        torch.manual_seed(0)
        results.append(run(build(base, folder=folder, **change), "auto"))
    assert torch.equal(*results) and (tmp_path / "out" / EARLIER / "1/checkpoint-4").is_dir()
    assert not named or f"differs in {named}" in caplog.text


def test_the_fingerprint_tells_content_and_not_place_or_layout(tmp_path):
    models = [tiny.save(tiny.causal_lm(seed=seed), tmp_path / name) for seed, name in [(0, "a"), (0, "b"), (1, "c")]]
    a, b, c = (digest(AutoModelForCausalLM.from_pretrained(path)) for path in models)
    assert a == b != c and digest(tiny.causal_lm()) == digest(tiny.causal_lm()) != digest(tiny.causal_lm(seed=1))
    rows = Dataset.from_dict({"ids": [[1, 2], [3]], "chat": [[{"role": "a"}], None]})
    assert digest(rows) == digest(rows.map(dict, writer_batch_size=1)) == digest(rows.select([1, 0]).select([1, 0]))
    assert digest(rows) != digest(Dataset.from_dict(rows.to_dict() | {"ids": [[1], [2, 3]]}))


def test_a_folder_without_records_resumes_and_loses_a_stranger(build, tmp_path):
    out, stranger = tmp_path / "out", run(build(folder="full"))
    unbroken = run(build(lora=True))
    shutil.rmtree(out / "checkpoint-4")
    for path in [*out.rglob(RECORD), *out.glob("adapter_*")]:
        path.unlink()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tmp_path / "full" / name, out)
    assert torch.equal(run(build(lora=True), "auto"), unbroken)
    torch.testing.assert_close(logits(out), unbroken)
    torch.testing.assert_close(logits(out / EARLIER / "1"), stranger)


def test_going_back_with_other_settings_warns_and_moves_the_later_checkpoints(build, tmp_path, caplog):
    first = run(build(max_steps=8))
    run(build(weight_decay=0.1), str(tmp_path / "out/checkpoint-2"))
    assert "differs in weight_decay" in caplog.text
    assert last_whole_checkpoint(tmp_path / "out").endswith("checkpoint-4")
    earlier = tmp_path / "out" / EARLIER / "1"
    assert {path.name for path in earlier.glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-6", "checkpoint-8"}
    torch.testing.assert_close(logits(earlier), first)


def test_going_back_for_fewer_epochs_leaves_no_later_checkpoint(build, tmp_path):
    run(build(max_steps=-1, num_train_epochs=2))
    run(build(max_steps=-1, num_train_epochs=1), str(tmp_path / "out/checkpoint-2"))
    assert last_whole_checkpoint(tmp_path / "out").endswith("checkpoint-3")


def test_a_resume_that_is_set_only_in_the_config_is_warned_of(build, caplog):
    build(resume_from_checkpoint="auto", max_steps=1).train()
    assert "starts anew" in caplog.text


def test_a_kill_while_a_checkpoint_is_replaced_loses_neither_half(build, tmp_path):
    out, unbroken = tmp_path / "out", run(build())
    old = (out / "checkpoint-4/optimizer.pt").read_bytes()
    killed = build()

    def die(output_dir):
        raise Killed

    killed._save_optimizer_and_scheduler = die
    with pytest.raises(Killed):
        killed.train(str(out / "checkpoint-2"))
    assert last_whole_checkpoint(out).endswith("checkpoint-2")
    assert torch.equal(run(build(), "auto"), unbroken) and (out / "checkpoint-4/optimizer.pt").read_bytes() == old


def test_a_checkpoint_that_lacks_a_file_is_refused_and_nothing_moves(build, tmp_path):
    run(build())
    (tmp_path / "out/checkpoint-4/optimizer.pt").unlink()
    assert last_whole_checkpoint(tmp_path / "out").endswith("checkpoint-2")
    with pytest.raises(ValueError, match="no checkpoint at"):
        build().train(str(tmp_path / "out/checkpoint-4"))
    assert EARLIER not in names(tmp_path / "out")


def test_a_folder_with_no_run_is_left_alone_and_no_secret_is_recorded(build, tmp_path):
    tiny.tokenizer().save_pretrained(tmp_path / "out")
    assert claim(tmp_path / "out") is None and "tokenizer.json" in names(tmp_path / "out")
    build(model_init_kwargs={"token": "secret"}).open_run(None)
    assert "secret" not in json.dumps(json.loads((tmp_path / "out" / RECORD).read_text()))
