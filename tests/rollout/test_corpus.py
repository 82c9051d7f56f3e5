from types import SimpleNamespace

import pytest
from datasets import Dataset

from tests import tiny
from tests.rollout import toy
from trl_ext.rollout.corpus import Corpus

USER, ANSWER = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}


def corpus(dataset, max_length=6):
    args = SimpleNamespace(seed=0, chat_template_kwargs={}, gradient_accumulation_steps=2, world_size=1)
    return Corpus(dataset, "lm_dataset", tiny.tokenizer(), max_length, 5, args)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"text": ["abc", "", "defg"]}, [([6, 7, 8, 1, 9, 10], 1), ([11, 12, 1], 1)]),
        ({"prompt": ["ab", "abcdef"], "completion": ["c", "g"]}, [([6, 7, 8, 1], 2)]),
        ({"prompt": [[USER]], "completion": [[ANSWER]]}, [([3, 6, 1, 4, 7, 1], 4)]),
        ({"messages": [[USER, ANSWER]]}, [([3, 6, 1, 4, 7, 1], 1)]),
    ],
)
def test_rows(columns, expected):
    assert [(row["ids"], row["context"]) for row in corpus(Dataset.from_dict(columns)).rows] == expected


@pytest.mark.parametrize("streaming", [False, True])
def test_a_step_gives_the_same_rows_however_it_was_reached(streaming):
    dataset = toy.corpus().to_iterable_dataset() if streaming else toy.corpus()
    unbroken = corpus(dataset)
    taken = [unbroken.rows_of_step(step) for step in range(5)]  # past the end of the corpus
    assert corpus(dataset).rows_of_step(4) == taken[-1] != taken[0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"input_ids": [[1, 2]]}, "source text"), ({"text": []}, "empty"), ({"text": [" "]}, "No row")],
)
def test_unusable_corpora_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        corpus(Dataset.from_dict(columns))
