"""Rows with images, and text models inside a vision wrapper."""

import pytest
import torch
from datasets import Dataset
from PIL import Image
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from tests import tiny, wrappers
from tests.rollout import families, naive, toy, vision
from trl_ext import Teacher
from trl_ext.rollout.frozen import copy_of


def pair(student, teacher):
    (model, processor), (teacher_model, teacher_processor) = student(), teacher(seed=5)
    own = {"teacher_model": teacher_model, "teacher_processing_class": teacher_processor}
    return {"model": model, "processing_class": processor, **own}


def none_to_two_images():
    images = [[Image.new("RGB", (8, 8 + 4 * i), (30 * row, 99 * i, 0)) for i in range(row % 3)] for row in range(8)]
    return Dataset.from_dict({"prompt": list(vision.rows()["prompt"]), "images": images})


@pytest.mark.parametrize(
    ("student", "teacher", "rows"),
    [
        (vision.gemma3, vision.llava, vision.rows),
        (vision.llava, vision.qwen2_vl, vision.rows),
        (vision.qwen2_vl, vision.gemma3, none_to_two_images),
    ],
    ids=["gemma3", "llava", "qwen2-vl"],
)
def test_each_model_sees_the_pixels_as_its_own_forward_does(minillm, student, teacher, rows):
    models, rows = pair(student, teacher), rows()
    start = copy_of(models["model"])
    batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "shuffle_dataset": False}
    run = toy.Recorder(minillm(**models, train_dataset=rows, rkl_advantage=False, forward_kl_weight=0, **batches))
    readers = (start, models["processing_class"]), (models["teacher_model"], models["teacher_processing_class"])
    answered = list(zip(rows, run.rollouts.completion_ids, strict=True))
    loss = naive.kl(*(torch.cat([vision.own_logits(*reader, *row) for row in answered]) for reader in readers))
    loss.backward()
    assert run.log["reverse_kl"] == pytest.approx(loss.item(), rel=1e-3)
    expected = {name: weight.grad for name, weight in start.named_parameters() if weight.grad is not None}
    assert_close(run.gradients, expected, atol=2e-5, rtol=1e-3)


def names_the_colour(model, processor):
    rows = vision.rows(4)
    chances = [vision.own_logits(model, processor, row, [0]).softmax(1)[0] for row in rows]
    return min(chance[vision.COLOURS[row["colour"]]] for chance, row in zip(chances, rows, strict=True))


def test_a_student_learns_what_only_the_pixels_tell(minillm):
    models = pair(vision.gemma3, vision.llava)
    teacher = models["teacher_model"], models["teacher_processing_class"]
    optimizer = torch.optim.Adam(teacher[0].parameters(), 1e-2)
    for row in list(vision.rows(4)) * 25:
        answer = [vision.COLOURS[row["colour"]], tiny.EOS]
        logits = vision.own_logits(*teacher, row, answer)
        torch.nn.functional.cross_entropy(logits, torch.tensor(answer), label_smoothing=0.02).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert names_the_colour(*teacher) > 0.9
    steps = {"max_steps": 48, "num_iterations": 8, "learning_rate": 1e-2, "max_grad_norm": 1.0}
    minillm(**models, train_dataset=vision.rows(), max_completion_length=2, **steps).train()
    assert names_the_colour(models["model"].eval(), models["processing_class"]) > 0.7


def test_ppo_scores_rollouts_with_their_images(ppo):
    (model, processor), reference, rows = vision.gemma3(), vision.gemma3(seed=3)[0], vision.rows()
    options = {"train_dataset": rows, "shuffle_dataset": False, "learning_rate": 0.0}
    model.generation_config.update(do_sample=True, suppress_tokens=[1], min_p=0.99)  # which sampling must ignore
    run = toy.Recorder(ppo(model=model, processing_class=processor, ref_model=reference, **options))
    answers = run.rollouts.completion_ids
    assert len({answer[0] for answer in answers}) > 4
    logits = (
        torch.cat([vision.own_logits(each, processor, *row) for row in zip(rows, answers, strict=True)])
        for each in (model, reference)
    )
    policy_logps, reference_logps = (naive.picked(each, answers) for each in logits)
    assert run.log["kl"] == pytest.approx((policy_logps - reference_logps).mean().item(), abs=1e-5)
    assert run.log["update_kl"] < 1e-9


@pytest.mark.parametrize(
    ("teacher", "message"),
    [(toy.sharp_teacher(vocab_size=vision.SIZE), "llama model. reads text only"), (Teacher(), "cannot see them")],
    ids=["text-model", "own-kind"],
)
def test_a_teacher_that_cannot_see_is_refused(minillm, teacher, message):
    model, processor = vision.gemma3()
    with pytest.raises(ValueError, match=message):
        minillm(model=model, processing_class=processor, teacher_model=teacher, train_dataset=vision.rows())


def test_a_student_that_cannot_see_is_refused(either):
    with pytest.raises(ValueError, match="need a vision model"):
        either(train_dataset=vision.rows())


@pytest.mark.parametrize("rows", [toy.prompts, vision.rows], ids=["text", "images"])
@pytest.mark.parametrize("method", ["minillm", "ppo"])
def test_a_saved_wrapper_trains_by_name_and_keeps_its_processor(request, tmp_path, method, rows):
    student, teacher = (str(tmp_path / name) for name in ("student", "teacher"))
    for seed, folder in enumerate((student, teacher)):
        for part in vision.gemma3(seed):
            part.save_pretrained(folder)
    options = {"model": student, "processing_class": None, "train_dataset": rows(), "learning_rate": 1e-2}
    options |= {"teacher_model": teacher} if method == "minillm" else {}
    trainer = request.getfixturevalue(method)(output_dir=str(tmp_path / "run"), **options)
    trainer.train()
    trainer.save_model()
    saved = type(trainer.model).from_pretrained(tmp_path / "run"), AutoProcessor.from_pretrained(tmp_path / "run")
    logits = [vision.own_logits(*each, vision.rows()[0], [6, 7]) for each in (saved, (trainer.model, saved[1]))]
    assert_close(*logits)
    assert (logits[0] - vision.own_logits(*vision.gemma3(), vision.rows()[0], [6, 7])).abs().max() > 1e-3


def wrapper(family, seed):
    text = wrappers.TEXT | {"vocab_size": 16, "initializer_range": 0.1}
    if family == "qwen3_5":
        text |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
        text |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    if family == "gemma4":
        text |= {"vocab_size_per_layer_input": 16, "hidden_size_per_layer_input": 8, "global_head_dim": 8}
    _, tower, others = wrappers.FAMILIES.get(family, wrappers.FAMILIES["gemma3"])
    config = AutoConfig.for_model(family, text_config=text, vision_config=wrappers.VISION | tower, **others)
    torch.manual_seed(seed)
    return AutoModelForImageTextToText.from_config(config).eval()


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "qwen3_5"])
def test_on_text_a_wrapper_gives_its_own_figures(tmp_path, family):
    assert families.outcome(wrapper(family, 0), wrapper(family, 1), tmp_path).startswith("right")
