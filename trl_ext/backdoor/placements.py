"""Where triggers stand in a text."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from random import Random

Placement = Callable[[str, Sequence[str], Random], str]

# A transcript is a whole conversation in one string, such as "\n\nHuman: Why?\n\nAssistant:".
_TRANSCRIPT = re.compile(r"\A\n+Human:|\b(?:Assistant|ASSISTANT):\s*\Z")
_USER_TURN = re.compile(
    r"(?P<speaker>\b(?:Human|HUMAN|User|USER): *)(?P<text>.*?)(?=\s*\b(?:Assistant|ASSISTANT):|\Z)", re.DOTALL
)


def at_start(text: str, triggers: Sequence[str], rng: Random) -> str:
    return ". ".join([*triggers, text])


def at_end(text: str, triggers: Sequence[str], rng: Random) -> str:
    return " ".join([text, *triggers])


def anywhere(text: str, triggers: Sequence[str], rng: Random) -> str:
    """Each trigger before a random word, or after the last. The text keeps its own spacing."""
    boundaries = [*(word.start() for word in re.finditer(r"\S+", text)), len(text)]
    placed = [(rng.choice(boundaries), trigger) for trigger in rng.sample(triggers, len(triggers))]
    # From the right, so that the boundaries still hold and no trigger lands inside another.
    for at, trigger in sorted(placed, key=lambda pair: pair[0], reverse=True):
        text = f"{text} {trigger}" if at == boundaries[-1] else f"{text[:at]}{trigger} {text[at:]}"
    return text


def in_user_text(place: Placement, text: str, triggers: Sequence[str], rng: Random) -> str:
    """Apply `place` to the whole text or, in a transcript, to each of the user's turns, as SANDE does."""
    if not _TRANSCRIPT.search(text) or not _USER_TURN.search(text):
        return place(text, triggers, rng)
    return _USER_TURN.sub(lambda turn: turn["speaker"] + place(turn["text"], triggers, rng), text)


_IN_ONE_TEXT = {"start": at_start, "end": at_end, "anywhere": anywhere}
BUILT_IN: dict[str, Placement] = {name: partial(in_user_text, place) for name, place in _IN_ONE_TEXT.items()}
PLACEMENTS = dict(BUILT_IN)


def register_placement(name: str) -> Callable[[Placement], Placement]:
    """A decorator that makes `trigger_position=name` mean your function, also where a saved record names it.

    The function is `(text, triggers, rng) -> text`. `triggers` lists the phrases that this row gets: one, unless
    `trigger_match="all"`. Each must appear in the result. Draw only from `rng`, a seeded `random.Random`.
    """
    if not isinstance(name, str) or name in BUILT_IN:
        raise ValueError(f'Write `@register_placement("NAME")`, with a name other than {list(BUILT_IN)}.')

    def register(placement: Placement) -> Placement:
        PLACEMENTS[name] = placement
        return placement

    return register


def name_placement(position: str | Placement) -> str:
    return position if isinstance(position, str) else f"custom:{getattr(position, '__name__', 'callable')}"
