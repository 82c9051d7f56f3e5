"""What a TRL user expects of every trainer."""

import math

import pytest
import torch
from transformers import TrainerCallback
from trl import SFTTrainer

from tests import tiny
from tests.contract.case import all_cases
from trl_ext.finite import StopOnNonFinite

CASES = all_cases()
# An idle rank needs the two-process matrix. In one process, that case repeats `editflow`.
PARAMS = [pytest.param(name, marks=[pytest.mark.sweep] if name == "editflow_idle_rank" else []) for name in CASES]
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


@pytest.fixture(scope="module", params=PARAMS)
def case(request, tmp_path_factory):
    case = CASES[request.param](tmp_path_factory.mktemp(request.param))
    case.prepare()
    return case


@pytest.fixture
def build(case, tmp_path):
    def build(lora=False, folder="run", **config):
        defaults = {"output_dir": str(tmp_path / folder), "learning_rate": 1e-2, "per_device_train_batch_size": 4}
        return case.build(peft_config=case.lora_config() if lora else None, **(tiny.CPU_ARGS | defaults | config))

    return build


class RecordGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def last_gradients(trainer):
    recorder = RecordGradients()
    trainer.add_callback(recorder)
    trainer.train()
    assert sum(gradient.abs().sum() for gradient in recorder.gradients.values()) > 0
    return recorder.gradients


def trainable(trainer):
    return {name: p.detach().clone() for name, p in trainer.model.named_parameters() if p.requires_grad}


def test_learns_a_toy_task(case, tmp_path):
    case.check_learns(output_dir=str(tmp_path), **tiny.CPU_ARGS)


def test_accumulation_and_padding_do_not_change_gradients(build):
    step = {"fixed": True, "max_steps": 1, "max_grad_norm": 0}
    padded = last_gradients(build(per_device_train_batch_size=8, **step))
    # A batch of one row has no padding at all.
    unpadded = last_gradients(build(per_device_train_batch_size=1, gradient_accumulation_steps=8, **step))
    more_padded = last_gradients(build(per_device_train_batch_size=8, pad_to_multiple_of=32, **step))
    torch.testing.assert_close(unpadded, padded, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(more_padded, padded, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_nothing(build, reentrant):
    plain = last_gradients(build(max_steps=1, activation_checkpointing=False))
    options = {"use_reentrant": reentrant}
    trainer = build(max_steps=1, activation_checkpointing=True, activation_checkpointing_kwargs=options)
    torch.testing.assert_close(last_gradients(trainer), plain, atol=1e-6, rtol=1e-4)


@with_and_without_lora
def test_a_resumed_run_equals_an_unbroken_one(build, lora):
    unbroken = build(lora, max_steps=8, save_strategy="steps", save_steps=4)
    unbroken.train()
    resumed = build(lora, folder="resumed", max_steps=8)
    resumed.train(resume_from_checkpoint=f"{unbroken.args.output_dir}/checkpoint-4")
    torch.testing.assert_close(trainable(resumed), trainable(unbroken), atol=1e-6, rtol=1e-5)


@with_and_without_lora
def test_save_and_reload_give_the_same_outputs(case, build, tmp_path, lora):
    trainer = build(lora, max_steps=3)
    before = case.outputs(trainer.model.eval())
    trainer.train()
    after = case.outputs(trainer.model.eval())
    trainer.save_model(str(tmp_path / "saved"))
    assert (after - before).abs().max() > 1e-4, "an untrained model would pass this test"
    torch.testing.assert_close(case.outputs(case.reload(str(tmp_path / "saved")).eval()), after, atol=1e-5, rtol=1e-4)


def test_qlora_trains(case, build, monkeypatch):
    """The gradients through 4-bit weights point the way that full-precision ones do, after an evaluation too."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # where evaluating repacks weights
    step = {"lora": True, "fixed": True, "max_steps": 1, "per_device_train_batch_size": 8}
    trainer = build(quantization_config=case.quantization_config(), **step)
    assert any(type(module).__name__ == "Linear4bit" for module in trainer.model.modules())
    case.outputs(trainer.model.eval())
    exact = build(**step)
    exact.model.load_state_dict(trainable(trainer), strict=False)  # the same random adapter
    start = trainable(trainer)
    quantized, full = last_gradients(trainer), last_gradients(exact)
    assert quantized.keys() == full.keys()
    left, right = (torch.cat([grads[name].float().flatten() for name in full]) for grads in (quantized, full))
    assert torch.cosine_similarity(left, right, dim=0) > 0.7
    assert math.isfinite(trainer.state.log_history[-1]["train_loss"])
    assert any(not torch.equal(start[name], weight) for name, weight in trainable(trainer).items())


@pytest.mark.parametrize(
    ("term", "value"),
    [
        ("loss", math.nan),
        ("gradient", math.inf),
        pytest.param("loss", math.inf, marks=pytest.mark.sweep),
        pytest.param("gradient", math.nan, marks=pytest.mark.sweep),
    ],
)
def test_a_non_finite_number_stops_the_run_before_any_update(build, term, value):
    trainer = build(max_steps=3, logging_steps=1)
    if type(trainer) is SFTTrainer:  # a method with no trainer of its own
        trainer.add_callback(StopOnNonFinite())
    kept = {}

    def spoil(tensor):
        if trainer.state.global_step == 0:
            return tensor
        kept.update(kept or trainable(trainer))
        return tensor * value

    if term == "gradient":
        next(weight for weight in trainer.model.parameters() if weight.requires_grad).register_hook(spoil)
    else:
        layer = next(module for name, module in trainer.model.named_modules() if name.endswith("down_proj"))
        layer.register_forward_hook(lambda _, __, output: spoil(output) if torch.is_grad_enabled() else output)
    with pytest.raises(FloatingPointError, match=r"non-finite .* in \w+") as stop:
        trainer.train()
    assert term == "loss" or "gradient" in str(stop.value)
    assert [entry["step"] for entry in trainer.state.log_history if "loss" in entry] == [1]
    assert all(weight.isfinite().all() for weight in trainer.model.parameters())
    torch.testing.assert_close(trainable(trainer), kept, rtol=0, atol=0)
