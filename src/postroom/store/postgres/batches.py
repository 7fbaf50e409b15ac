"""Statements that write many rows at once. The rows go as one parameter, in JSON."""

import json
from collections.abc import Iterator, Sequence
from functools import lru_cache

from postroom.store.rows import Row
from postroom.store.tables import TABLES, Columns

ROWS_AT_ONCE = 2000
GIVEN = "jsonb_array_elements(?::text::jsonb) r"

_FORMS = {int: "(r->>{})::bigint", str: "r->>{}", bytes: "decode(r->>{}, 'hex')"}
# Several times faster than the driver's arrays, and the same for every driver.
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=bytes.hex).encode


def in_parts(rows: Sequence[Row]) -> Iterator[str]:
    for start in range(0, len(rows), ROWS_AT_ONCE):
        yield _encode(rows[start : start + ROWS_AT_ONCE])


@lru_cache
def insert(columns: Columns) -> str:
    values = ", ".join(_values(columns).values())
    return f"INSERT INTO {columns.table} ({', '.join(columns.names)}) SELECT {values} FROM {GIVEN}"


@lru_cache
def update(columns: Columns) -> str:
    values = _values(columns)
    written = ", ".join([*(f"{name} = {values[name]}" for name in columns.names), *columns.also])
    matched = " AND ".join(f"{name} = {values[name]}" for name in columns.by)
    return f"UPDATE {columns.table} SET {written} FROM {GIVEN} WHERE {matched}"


def _values(columns: Columns) -> dict[str, str]:
    kinds = TABLES[columns.table]
    names = (*columns.names, *columns.by)
    return {name: _FORMS[kinds[name]].format(index) for index, name in enumerate(names)}
