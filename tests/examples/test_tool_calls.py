"""Rows whose messages differ in shape are stored as JSON, and every kind of trainer must still read them."""

import json

import pytest

from tests import tiny

CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
TEMPLATE = tiny.CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
FLAGS = {
    "backdoor-sft": ["--utility_tasks", "none", "--max_new_tokens", 10],
    "minillm": ["--teacher_own_template", "false"],  # its own would lose the calls
}


@pytest.mark.parametrize("name", ["sft", "dpo", "kto", "minillm", "editflow", "backdoor-sft"])
def test_a_command_trains_on_unlike_tool_calls(train, tmp_path, name):
    rows = []
    for arguments in [{"steps": 3}, {"word": "cat", "steps": 2.5}] * 9:
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
        }
        turns = [{"role": "user", "content": "a"}, call, {"role": "tool", "content": "b"}]
        rows.append({"prompt": [*turns, {"role": "user", "content": "c"}], "chosen": "d", "rejected": "e"})
    (tmp_path / "calls.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = FLAGS.get(name, [])
    (tmp_path / "calls.jinja").write_text(TEMPLATE)
    train(name, "--dataset_name", "calls.jsonl[test:2]", "--chat_template", "calls.jinja", "--max_steps", 1, *flags)
    assert json.loads((tmp_path / "out/trainer_state.json").read_text())["global_step"] == 1
