"""A toy task that needs a tool: `look` tells a secret letter, and the right answer repeats it."""

import random

from datasets import Dataset

from tests import tiny
from tests.rollout import toy

B, C = 7, 8
USER, ASSISTANT, CALL, RESULT = 3, 4, 16, 17
PROMPT = [USER, 6, tiny.EOS, ASSISTANT]
TEMPLATE = (
    "{% for m in messages %}"
    "{{ {'assistant': '<assistant>', 'tool': '<result>'}.get(m.role, '<user>') }}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>"
    "{% if call.function.arguments %}{{ call.function | tojson }}{% endif %}{% endfor %}"
    "<eos>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CALL_OF_LOOK = {"type": "function", "function": {"name": "look", "arguments": {}}}


def tokenizer():
    result = tiny.tokenizer()
    result.add_tokens(["<call>", "<result>"])
    result.chat_template = TEMPLATE
    calls = {"open": "<call>", "close": "<eos>", "repeats": True, "content": "text", "transform": CALL_OF_LOOK}
    fields = {"tool_calls": calls, "content": {"close": "<eos>", "content": "text"}}
    result.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "<assistant>", "fields": fields}
    return result


def look() -> str:
    """Tell the secret letter."""
    return random.choice("bc")


def with_call(secret, answer):
    return [CALL, tiny.EOS, RESULT, secret, tiny.EOS, ASSISTANT, answer, tiny.EOS]


def repeats_the_secret(completion_ids, **kwargs):
    return [float(ids in (with_call(B, B), with_call(C, C))) for ids in completion_ids]


class Safe:
    """The same task as an environment, which writes the prompt and gives the reward."""

    def reset(self, **row):
        self.was_opened = False
        return "a"

    def look(self) -> str:
        """Tell the secret letter."""
        self.was_opened = True
        return look()

    def get_reward(self):
        return float(self.was_opened)


def model(answers, seed=0):
    result = tiny.causal_lm(vocab_size=18, seed=seed)
    toy.fit(result, [(PROMPT, answer) for answer in answers])
    return result


def guesser():
    """Calls the tool half of the time, and then says the wrong letter more often than the right one."""
    direct, wrong = [[B, tiny.EOS], [C, tiny.EOS]], [with_call(B, C), with_call(C, B)]
    result = model(wrong)  # from scratch, it would take long to start reading the result at all
    toy.fit(result, [(PROMPT, ids) for ids in 3 * direct + 2 * wrong + [with_call(B, B), with_call(C, C)]])
    return result


def expert():
    return model([with_call(B, B), with_call(C, C)], seed=1)


def rows(count=32):
    return Dataset.from_dict({"prompt": [[{"role": "user", "content": "a"}]] * count})
