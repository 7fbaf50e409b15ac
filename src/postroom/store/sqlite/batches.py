"""Statements that write many rows.

Two costs shape them. Python's sqlite3 binds None six times more slowly than a number. And SQLite
copies the pages that a statement touches if it may have to undo just that one. OR FAIL spares it
that, and leaves nothing half done, since any error rolls all the work back.
"""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, compress, repeat
from operator import is_not

from postroom.store.rows import Row
from postroom.store.tables import Columns

ROWS_AT_ONCE = (16, 4, 1)
"""Only a few sizes, since each is a statement to prepare and to keep."""


def insert(connection: sqlite3.Connection, columns: Columns, rows: Sequence[Row]) -> None:
    """A column that is null in every row is not bound."""
    if len(rows) == 1:
        is_bound = tuple(map(is_not, rows[0], repeat(None)))
        connection.execute(_insert(columns, is_bound, 1), list(compress(rows[0], is_bound)))
        return
    by_column = list(zip(*rows, strict=True))
    is_bound = tuple([each[0] is not None or each.count(None) < len(rows) for each in by_column])
    values = list(chain.from_iterable(zip(*compress(by_column, is_bound), strict=True)))
    left, start = len(rows), 0
    for count in ROWS_AT_ONCE:
        statements, left = divmod(left, count)
        size = count * sum(is_bound)
        for _ in range(statements):
            connection.execute(_insert(columns, is_bound, count), values[start : start + size])
            start += size


@lru_cache
def _insert(columns: Columns, is_bound: tuple[bool, ...], count: int) -> str:
    row = "(" + ", ".join("?" if each else "NULL" for each in is_bound) + ")"
    names = ", ".join(columns.names)
    return f"INSERT OR FAIL INTO {columns.table} ({names}) VALUES {', '.join([row] * count)}"


@lru_cache
def update(columns: Columns) -> str:
    written = ", ".join([*(f"{name} = ?" for name in columns.names), *columns.also])
    matched = " AND ".join(f"{name} = ?" for name in columns.by)
    return f"UPDATE OR FAIL {columns.table} SET {written} WHERE {matched}"
