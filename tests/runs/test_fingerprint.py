"""A digest changes with what a run would learn, and with nothing else."""

import functools
import importlib
import json
import logging
import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from datasets import Dataset, Features, Image, IterableDataset, load_dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import SFTConfig
from trl.rewards import get_soft_overlong_punishment

from tests import tiny
from trl_ext import load_data
from trl_ext.models.templates import fit_template
from trl_ext.runs import contents
from trl_ext.runs.fingerprint import UNKNOWN, digest, fingerprint

# Each is a module whose `reward` depends on X.
REWARDS = {
    "constant": "def reward(x): return X * x",
    "global": "SIGN = X\ndef reward(x): return SIGN * x",
    "default": "def reward(x, sign=X): return sign * x",
    "closure": "def make(sign): return lambda x: sign * x\nreward = make(X)",
    "helper": "def one(x): return X if x else one(x)\ndef reward(xs): return [one(x) for x in xs]",
    "cached helper": "@functools.cache\ndef one(x): return X\ndef reward(x): return one(x)",
    "decorated": "def f(x): return x\n@functools.wraps(f)\ndef reward(x): return X * f(x)",
    "partial": "reward = functools.partial(max, X)",
    "attribute": "class R:\n def __call__(self): return self.sign\nreward = R()\nreward.sign = X\nreward.me = reward",
    "parent": "class A:\n @property\n def n(self): return X\nclass B(A):\n def f(self): self.n\nreward = B().f",
    "slots": "class R:\n __slots__ = ['sign']\nreward = R()\nreward.sign = X",
    "pattern": "RULE = re.compile('aX')\nLOG = logging.getLogger()\nL = threading.Lock()\ndef reward(): RULE, LOG, L",
    "set": "def reward(x): return x in {'a', 'b', 'c', 'X'}",
    "arrays": "A = {(1, 2): np.array([X]), 'b': torch.tensor(1)}\ndef reward(): return A",
    "module": "class R(torch.nn.Linear):\n def forward(self): return X\ntorch.manual_seed(0)\nreward = R(1, 1)",
    "trl": "reward = get_soft_overlong_punishment(10, X)",
}
NAMES = {module.__name__: module for module in (functools, re, logging, threading, torch)}
NAMES |= {"np": np, "get_soft_overlong_punishment": get_soft_overlong_punishment, "__name__": "a_script"}


def reward_of(source):
    exec(source, names := dict(NAMES))
    return names["reward"]


@pytest.mark.parametrize("kind", REWARDS)
def test_a_reward_is_known_by_all_that_it_uses(kind):
    one, commented, two = (
        start + REWARDS[kind].replace("X", x) for start, x in [("", "1"), ("# a\n\n", "1"), ("", "2")]
    )
    assert digest(reward_of(one)) == digest(reward_of(commented)) != digest(reward_of(two))


@pytest.mark.parametrize(
    "use", ["import helpers\ndef reward(): return helpers.score()", "def reward():\n from helpers import score"]
)
def test_a_reward_follows_the_users_other_modules(tmp_path, monkeypatch, use):
    monkeypatch.syspath_prepend(tmp_path)
    found = []
    for text in ("def score(): return 1", "def score(): return 1\nUNUSED = 1", "def score(): return -1"):
        (tmp_path / "helpers.py").write_text(text)
        importlib.invalidate_caches()
        found.append(digest(reward_of(use)))
        del sys.modules["helpers"]
    assert found[0] == found[1] != found[2]


def test_a_file_that_a_reward_reads_counts_and_its_log_does_not(tmp_path):
    path = tmp_path / "words.txt"
    sources = [f"def reward(): open({str(path)!r}, 'a+').{verb}" for verb in ("read()", "write('')")]
    path.write_text("good")
    reader, writer = map(digest, map(reward_of, sources))
    path.write_text("bad")
    assert digest(reward_of(sources[0])) != reader and digest(reward_of(sources[1])) == writer


@pytest.mark.sweep
def test_digests_are_equal_in_another_process():
    code = "from tests.runs.test_fingerprint import *; print(json.dumps(every_digest()))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tiny.ROOT, text=True)
    assert json.loads(printed.splitlines()[-1]) == every_digest()


def every_digest():
    parts = {kind: reward_of(source.replace("X", "1")) for kind, source in REWARDS.items()}
    chats = load_data("sample:instructions", kind="completion", streaming=True)["train"]
    stream = fit_template(chats, tiny.tokenizer(), name="rows").shuffle(seed=0).map(dict)
    return fingerprint(parts | {"stream": stream, "model": tiny.causal_lm(), "tokenizer": tiny.tokenizer()})


def test_a_model_is_known_by_every_live_weight_and_not_by_its_place(tmp_path):
    paths = [tiny.save(tiny.causal_lm(hidden_size=64), tmp_path / name) for name in "ab"]
    for options in ({"dtype": "bfloat16"}, {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}):
        model, same = (AutoModelForCausalLM.from_pretrained(path, **options) for path in paths)
        found = {digest(model), digest(same)}
        assert len(found) == 1
        for weight in model.parameters():
            weight.data.view(-1)[-1] += 1
            found.add(digest(model))
        assert len(found) == 1 + len(list(model.parameters()))


def test_a_new_adapter_is_the_same_however_it_was_drawn_and_a_trained_one_is_not():
    models = [tiny.causal_lm(), tiny.causal_lm()]
    one, other = (get_peft_model(model, LoraConfig(r=2)) for model in models)
    assert digest(one) == digest(other)
    for model in (one, other):
        model.base_model.model.model.layers[0].self_attn.q_proj.lora_B.default.weight.data += 1
    assert digest(one) != digest(other)


def test_rows_are_known_by_content_and_not_by_layout(monkeypatch):
    columns = {"ids": [[1, 2], [3], []], "chat": [[{"role": "a"}], None, [{"role": None}]], "text": ["ab", "c", None]}
    columns |= {"label": [True, None, False], "score": [0.5, None, 1e-12]}
    rows = Dataset.from_dict(columns)
    expected, back = digest(rows), [2, 1, 0]
    assert expected == digest(rows.map(dict, writer_batch_size=1)) == digest(rows.select(back).select(back))
    monkeypatch.setattr(contents, "_PIECE_BYTES", 1)
    assert digest(rows) == expected != digest(rows.select(back))
    changes = {"ids": [[1], [2, 3], []], "chat": [[{"role": "a"}], [], [{"role": None}]], "text": ["a", "bc", None]}
    changes |= {"label": [True, False, None], "score": [0.5, None, 0.0]}
    assert expected not in [digest(Dataset.from_dict(columns | {name: changes[name]})) for name in changes]


def test_one_edit_among_many_rows_is_seen():
    texts = [str(number) for number in range(120_000)]
    before = digest(Dataset.from_dict({"text": texts}))
    texts[61_150] = "edited"
    assert digest(Dataset.from_dict({"text": texts})) != before


def test_an_image_in_a_file_of_its_own_counts(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"one")
    rows = Dataset.from_dict({"image": [str(path)]}, Features({"image": Image()}))
    before = digest(rows)
    path.write_bytes(b"two")
    assert digest(rows) != before


@pytest.mark.parametrize("how", ["load_data", "load_dataset", "generator"])
def test_a_stream_is_known_by_all_its_rows_and_steps(tmp_path, how):
    path = tmp_path / "rows.jsonl"

    def stream(last):
        path.write_text('{"text": "a"}\n' * 2000 + json.dumps({"text": last}) + "\n")
        if how == "load_data":
            return load_data(str(path), kind="text", streaming=True)["train"]
        if how == "generator":
            return IterableDataset.from_generator(lambda: map(json.loads, path.read_text().splitlines()))
        return load_dataset("json", data_files=str(path), streaming=True, split="train")

    first = digest(stream("b"))
    rows = stream("b")
    next(iter(rows))
    steps = [rows, rows.skip(1), rows.skip(2), rows.shuffle(seed=0), rows.shuffle(seed=1)]
    steps += [rows.filter(lambda row: row["text"] != "b"), rows.filter(lambda row: row["text"] != "c")]
    found = list(map(digest, steps))
    assert found[0] == first and len(set(found)) == len(steps)
    assert digest(stream("c")) != first


def test_an_endless_generator_is_unknown():
    def endless():
        while True:
            yield {"text": "a"}

    assert fingerprint({"rows": IterableDataset.from_generator(endless)})["rows"].startswith(UNKNOWN)


def test_tokens_caches_and_the_last_call_change_nothing():
    here = SFTConfig(**tiny.CPU_ARGS, hub_token="a", model_init_kwargs={"token": "a", "cache_dir": "/a"})
    assert digest(here) == digest(SFTConfig(**tiny.CPU_ARGS)) != digest(SFTConfig(**tiny.CPU_ARGS, eos_token="a"))
    used = tiny.tokenizer()
    used(["a", "bc"], padding=True, truncation=True, max_length=1)
    assert digest(used) == digest(tiny.tokenizer()) != digest(tiny.tokenizer("bacdefghij"))
