"""A whole table converted at once, by the rules for single rows.

Rows that differ only in their text convert alike. So one row of each outline is converted, with a mark in place of
each text, and Arrow puts whole columns where the marks end up. A rule that must read the text itself fails on a mark,
and the rows are then converted, or refused, one by one.
"""

import re
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trl_ext.data.formats import Row
from trl_ext.data.tables import PLAIN_TYPES

_FIRST_MARK = 0x40000  # Unicode assigns nothing to this plane
_MARK = re.compile("([\U00040000-\U000dffff])")
_PARSED = {"history", "tools", "functions"}  # their text may hold JSON
_VERBATIM = ("label", "role", "from")
_MAX_OUTLINES = 256


def convert_table(table: pa.Table, convert: Callable[[Row], Iterable[Row]]) -> pa.Table:
    """What `convert` gives for each row, in order. Raises a `ValueError` if the rows must go one by one."""
    columns = {name: table[name].combine_chunks() for name in table.column_names}
    outlines = [outline for name, column in columns.items() if (outline := _outline(name, column)) is not None]
    keys = pc.binary_join_element_wise(pa.repeat("", len(table)), *outlines, "\0").dictionary_encode()
    if len(keys.dictionary) > _MAX_OUTLINES or _PARSED & set(columns):
        raise ValueError("These rows are too unlike each other.")
    parts, sources = [], []
    for key in range(len(keys.dictionary)):
        rows, marks = np.flatnonzero(keys.indices.to_numpy() == key), dict[str, pa.Array]()
        alike = columns if len(rows) == len(table) else {name: column.take(rows) for name, column in columns.items()}
        for row in convert({name: _marked(name, column, marks) for name, column in alike.items()}):
            parts.append(pa.table({name: _filled(value, marks, len(rows)) for name, value in row.items()}))
            sources.append(rows)
    if len(parts) < 2:
        return parts[0] if parts else pa.table({})
    return pa.concat_tables(parts, promote_options="default").take(np.concatenate(sources).argsort(kind="stable"))


def is_blank(column: pa.Array) -> pa.Array:
    if column.type != pa.string():
        return column.is_null()
    return pc.or_(pc.equal(pc.binary_length(column), 0), pc.utf8_is_space(column)).fill_null(True)


def _outline(name: str, column: pa.Array) -> pa.Array | None:
    """Equal for values that convert alike. None for a column that can only be passed on."""
    if name in _VERBATIM:
        return column.cast(pa.string()).fill_null("\1")
    if column.type == pa.string():
        return pc.if_else(is_blank(column), column, "x").fill_null("\1")
    if _is_chat(column):
        turns = column.flatten()
        each = pc.binary_join_element_wise(*map(_outline, turns.type.names, turns.flatten()), "\2")
        return pc.binary_join(_lists(each, column.value_lengths().to_numpy()), "\3")
    if name == "teacher_prompt" or not (column.type in PLAIN_TYPES or _is_full(column)):
        raise ValueError(f"Arrow may have changed the values of `{name}`.")
    return None


def _marked(name: str, column: pa.Array, marks: dict[str, pa.Array]) -> object:
    """The value that stands for a column of one outline."""
    if name in _VERBATIM or (column.type == pa.string() and not (column[0].as_py() or "").strip()):
        return column[0].as_py()
    if column.type == pa.string():
        marks[mark := chr(_FIRST_MARK + len(marks))] = column
        return mark
    if not _is_chat(column):
        return column
    turns = (pc.list_element(column, index) for index in range(len(column[0])))
    return [{key: _marked(key, turn.field(key), marks) for key in turn.type.names} for turn in turns]


def _filled(value: object, marks: dict[str, pa.Array], count: int) -> pa.Array:
    """The column that a converted value stands for."""
    if isinstance(value, pa.Array):
        return value
    if isinstance(value, dict):
        return pa.StructArray.from_arrays([_filled(item, marks, count) for item in value.values()], list(value))
    if isinstance(value, list):
        items = pa.concat_arrays([_filled(item, marks, count) for item in value])
        by_row = np.arange(len(items)).reshape(len(value), count).T.ravel()
        return _lists(items.take(by_row) if len(value) > 1 else items, np.full(count, len(value)))
    if not isinstance(value, str) or marks.keys().isdisjoint(value):
        return pa.repeat(value, count)
    pieces = [marks.get(piece, piece) for piece in _MARK.split(value) if piece]
    return pieces[0] if len(pieces) == 1 else pc.binary_join_element_wise(*pieces, "")


def _lists(items: pa.Array, lengths: np.ndarray) -> pa.ListArray:
    return pa.ListArray.from_arrays(np.append(0, lengths.cumsum()).astype(np.int32), items)


def _is_chat(column: pa.Array) -> bool:
    """Whether each value is a list of messages that hold a role and text, and nothing else."""
    if not isinstance(column, pa.ListArray) or not pa.types.is_struct(turn := column.type.value_type):
        return False
    has_role = turn.num_fields == 2 and not {"role", "from"}.isdisjoint(turn.names)
    return has_role and all(field.type == pa.string() for field in turn) and _is_full(column)


def _is_full(column: pa.Array) -> bool:
    """Whether Arrow has kept nested values as written. A null may be a missing key, and a float an integer."""
    if isinstance(column, pa.StructArray):
        return not column.null_count and column.type.num_fields and all(map(_is_full, column.flatten()))
    if isinstance(column, pa.ListArray):
        return not column.null_count and _is_full(column.flatten())
    return not column.null_count and column.type in PLAIN_TYPES and column.type != pa.float64()
