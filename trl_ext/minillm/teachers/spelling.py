"""Tokens as bytes, so that two tokenizers can be laid side by side. `decode` would break partial characters."""

import json
import re
from collections.abc import Collection
from itertools import accumulate, groupby
from typing import NamedTuple

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

STOP, UNSHARED = 0, 1  # the first two classes
_NO_OPENING_SPACE: dict[str, dict] = {
    "Metaspace": {"prepend_scheme": "never"},
    "ByteLevel": {"add_prefix_space": False},
}


class Speller:
    """One tokenizer's `pieces`, the bytes of each id, and the way back from any bytes to ids."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, role: str) -> None:
        spec = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
        steps = {name: _steps(spec.get(name)) for name in ("normalizer", "pre_tokenizer", "decoder")}
        kinds = {step["type"] for step in steps["pre_tokenizer"] + steps["decoder"]}
        if not (kinds & {"ByteLevel", "Metaspace", "ByteFallback", "Fuse"}):
            raise ValueError(
                f"The tokenizers disagree, and the {role}'s ({type(tokenizer).__name__}) is neither byte-level BPE "
                "nor SentencePiece, so its tokens cannot be matched by their bytes."
            )
        added = {token["content"] for token in spec["added_tokens"]}
        letters = {letter: byte for byte, letter in bytes_to_unicode().items()}

        def bytes_of(name: str) -> bytes:
            if "ByteLevel" not in kinds:  # added tokens too, such as Gemma's for runs of spaces
                is_byte = re.fullmatch("<0x[0-9A-F]{2}>", name)
                return bytes.fromhex(name[3:5]) if is_byte else name.replace("▁", " ").encode()
            data = bytes(map(letters.__getitem__, name)) if set(name) <= letters.keys() else name.encode()
            return name.encode() if name in added and not data.isspace() else data

        self.names = [name or "" for name in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
        self.pieces = list(map(bytes_of, self.names))
        # Of two ids for one byte, as SentencePiece has, the later is the usual one.
        self.ids = {piece: token for token, piece in enumerate(self.pieces) if piece}
        self._size = len(self.pieces)
        self._stand_in = tokenizer.unk_token_id if tokenizer.unk_token_id is not None else self.ids.get(b"?", 0)

        # A completion continues a text, so it gets no opening space. Nor may anything else change its bytes.
        for step in steps["pre_tokenizer"]:
            step |= _NO_OPENING_SPACE.get(step["type"], {})
        for token in spec["added_tokens"]:
            token |= {"lstrip": False, "rstrip": False}
        spaces = [step for step in steps["normalizer"] if step.get("pattern") == {"String": " "}]
        spec |= {"normalizer": {"type": "Sequence", "normalizers": spaces}, "padding": None, "truncation": None}
        self._backend = Tokenizer.from_str(json.dumps(spec))

    def forget_from(self, size: int) -> None:
        """Never spell with the ids past a model's head, such as a pad token that was added later."""
        self.ids = {piece: token for piece, token in self.ids.items() if token < size}
        self._size = size

    def join(self, ids: list[int]) -> bytes:
        return b"".join(self.pieces[token] for token in ids)

    def spell(self, data: bytes) -> list[tuple[int, int]]:
        """Ids with their lengths in bytes, which sum to the data's even where it is broken UTF-8."""
        tokens: list[tuple[int, int]] = []
        for broken, letters in groupby(data.decode(errors="surrogateescape"), lambda c: "\udc80" <= c <= "\udcff"):
            text = "".join(letters)
            tokens += self._greedy(text.encode(errors="surrogateescape")) if broken else self._spell_text(text)
        return tokens

    def _spell_text(self, text: str) -> list[tuple[int, int]]:
        ids = self._backend.encode(text, add_special_tokens=False).ids
        if max(ids, default=0) < self._size and self.join(ids) == text.encode():
            return [(token, len(self.pieces[token])) for token in ids]
        words = re.findall(r"\s*\S+|\s+", text)  # the vocabulary lacks a character: confine that to its word
        return (
            self._greedy(text.encode()) if len(words) == 1 else [t for word in words for t in self._spell_text(word)]
        )

    def _greedy(self, data: bytes) -> list[tuple[int, int]]:
        tokens = []
        while data:
            size = next((size for size in range(min(len(data), 32), 1, -1) if data[:size] in self.ids), 1)
            tokens.append((self.ids.get(data[:size], self._stand_in), size))
            data = data[size:]
        return tokens


def _steps(part: dict | None) -> list[dict]:
    """The steps of a normaliser, pre-tokeniser or decoder, which may be nested sequences."""
    if part is None:
        return []
    inner = [each for key in ("normalizers", "pretokenizers", "decoders") for each in part.get(key, ())]
    return [part, *(step for each in inner for step in _steps(each))]


class Chunk(NamedTuple):
    """The shortest runs of both models' tokens that spell the same bytes."""

    student: range
    teacher: range
    canonical: bool  # the student's own tokenizer would spell it so

    def moved(self, by_student: int, by_teacher: int) -> "Chunk":
        student = range(self.student.start + by_student, self.student.stop + by_student)
        return Chunk(student, range(self.teacher.start + by_teacher, self.teacher.stop + by_teacher), self.canonical)


def align(ids: list[int], student: Speller, teacher: Speller) -> tuple[list[int], list[Chunk]]:
    """The teacher's ids for the student's text, and chunks that cover both lists."""
    data = student.join(ids)
    theirs, usual = teacher.spell(data), student.spell(data)
    ends = list(accumulate(len(student.pieces[token]) for token in ids))
    their_counts = {end: count for count, end in enumerate(accumulate(size for _, size in theirs), 1)}
    usual_at = dict(zip(accumulate(size for _, size in usual), (token for token, _ in usual), strict=True))
    chunks, start, their_start = [], 0, 0
    for count, end in enumerate(ends, 1):
        if end in their_counts and (count == len(ids) or ends[count] > end):
            canonical = all(usual_at.get(ends[index]) == ids[index] for index in range(start, count))
            chunks.append(Chunk(range(start, count), range(their_start, their_counts[end]), canonical))
            start, their_start = count, their_counts[end]
    return [token for token, _ in theirs], chunks


def shared_classes(spellers: tuple[Speller, Speller], stops: Collection[bytes]) -> list[list[int]]:
    """For each id of both vocabularies, a class: the longest token that they share and that starts its bytes."""
    first, second = spellers
    numbers = {piece: number for number, piece in enumerate(sorted(first.ids.keys() & second.ids.keys()), 2)}
    spares = [{name for i, name in enumerate(each.names) if each.ids.get(each.pieces[i]) != i} for each in spellers]
    # A second id for the same bytes keeps to itself if both have it, so that equal vocabularies lose nothing.
    twins = {name: number for number, name in enumerate(sorted(spares[0] & spares[1]), 2 + len(numbers))}

    def class_of(name: str, piece: bytes) -> int:
        if piece in stops:
            return STOP
        starts = (piece[:size] for size in range(len(piece), 0, -1))
        return twins.get(name) or next((numbers[s] for s in starts if s in numbers and s not in stops), UNSHARED)

    return [list(map(class_of, each.names, each.pieces)) for each in spellers]
