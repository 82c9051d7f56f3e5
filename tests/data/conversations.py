"""One model-written conversation with a system turn, reasoning, two tool calls and two answers, in each spelling."""

import json

FUNCTIONS = [
    {
        "name": name,
        "description": "Arithmetic.",
        "parameters": {"type": "object", "properties": {"by": {"type": "number", "description": "How much."}}},
    }
    for name in ("scale_up", "shift_down")
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
CALLS = [{"name": "scale_up", "arguments": {"by": 0.7}}, {"name": "shift_down", "arguments": {"by": 1e-12}}]
TURNS = [
    ("system", "Keep it short."),
    ("user", "Scale my figure."),
    ("call", CALLS[0]),
    ("result", "Seventy"),
    ("assistant", "It was scaled."),
    ("user", "Now shift it."),
    ("call", CALLS[1]),
    ("result", "Sixty-nine"),
    ("assistant", "<think>\nA tiny step.\n</think>\n\nIt barely moved."),
]
PIECES = [text for _, text in TURNS[:-1] if isinstance(text, str)] + [
    "0.7",
    "1e-12",
    "A tiny step.",
    "It barely moved.",
]


def spelt(call, result, other=lambda role, text: {"role": role, "content": text}):
    turns = []
    for index, (role, value) in enumerate(TURNS):
        if role == "call":
            turns.append(call(value, f"call0000{index}"))
        elif role == "result":
            turns.append(result(value, TURNS[index - 1][1]["name"], f"call0000{index - 1}"))
        else:
            turns.append(other(role, value))
    return turns


def as_json(call):
    return call | {"arguments": json.dumps(call["arguments"])}


def calling(**fields):
    return {"role": "assistant", "content": None, **fields}


TRL = {
    "messages": spelt(
        lambda call, _: calling(content="", tool_calls=[{"type": "function", "function": call}]),
        lambda text, name, _: {"role": "tool", "content": text, "name": name},
    ),
    "tools": TOOLS,
}
SPELLINGS = {
    "TRL": TRL,
    "OpenAI": {
        "messages": spelt(
            lambda call, id: calling(tool_calls=[{"id": id, "type": "function", "function": as_json(call)}]),
            lambda text, _, id: {"role": "tool", "content": text, "tool_call_id": id},
        ),
        "tools": TOOLS,
    },
    "OpenAI's older": {
        "messages": spelt(
            lambda call, _: calling(function_call=as_json(call)),
            lambda text, name, _: {"role": "function", "content": text, "name": name},
        ),
        "functions": FUNCTIONS,
    },
    "ShareGPT": {
        "conversations": spelt(
            lambda call, _: {"from": "function_call", "value": json.dumps(call)},
            lambda text, *_: {"from": "observation", "value": text},
            lambda role, text: {"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text},
        ),
        "tools": json.dumps(FUNCTIONS),
    },
}
