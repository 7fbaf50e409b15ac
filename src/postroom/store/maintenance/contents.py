"""What a store holds, as a stream of batches that any kind of store can take."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple, TypeAlias

from postroom.model.attempt import sound_content
from postroom.model.errors import Unavailable
from postroom.store.database import Transaction
from postroom.store.maintenance.handover import OWN_NOTES
from postroom.store.operations import schema
from postroom.store.rows import Row, to_json
from postroom.store.tables import TABLES, Columns

ROWS_AT_ONCE = 1000
BYTES_AT_ONCE = 2 * 1024 * 1024

BODIES = "postroom_bodies"
MESSAGES = "postroom_messages"
TRANSIENT = ("postroom_workers", "postroom_connections")
"""These describe running processes, which stay behind."""

Progress: TypeAlias = Callable[[int, int], None]
"""Is told how much is done, and of how much."""


class Batch(NamedTuple):
    columns: Columns
    rows: Sequence[Row]


def carried() -> list[Columns]:
    return [Columns(name, tuple(kinds)) for name, kinds in TABLES.items() if name not in TRANSIENT]


def count_rows(db: Transaction) -> int:
    return sum(db.value(f"SELECT count(*) FROM {columns.table}") for columns in carried())


def require_own_version(db: Transaction, name: str) -> None:
    """A release can run on a newer schema, but would leave its new columns behind."""
    found = schema.version(db)
    if found > len(schema.MIGRATIONS):
        raise Unavailable(
            f"the store {name} has schema version {found}, of which this release of Postroom"
            " knows only a part; upgrade Postroom"
        )


def read(db: Transaction, progress: Progress) -> Iterator[Batch]:
    done, total = 0, count_rows(db)
    twins = _twins(db)
    for columns in carried():
        for rows in in_batches(_portable(db, columns, twins)):
            yield Batch(columns, rows)
            progress(done := done + len(rows), total)


def weight(row: Row) -> int:
    return sum([len(value) for value in row if type(value) is str or type(value) is bytes])


def in_batches(rows: Iterable[Row], weigh: Callable[[Row], int] = weight) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in rows:
        batch.append(row)
        size += weigh(row)
        if len(batch) == ROWS_AT_ONCE or size >= BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def every_row(db: Transaction, columns: Columns) -> Iterator[Row]:
    if columns.table != BODIES:
        order = f"ORDER BY {db.EVENT_ORDER}" if columns.table == "postroom_events" else ""
        yield from db.stream(f"SELECT {', '.join(columns.names)} FROM {columns.table} {order}")
        return
    # Their sizes come first, since a page of bodies could be gigabytes.
    sizes = db.stream(
        f"SELECT number, length(data) FROM {BODIES} b WHERE EXISTS ({db.users_of_body()})"
    )
    names = [f"CAST(data AS {db.BYTES})" if name == "data" else name for name in columns.names]
    for some in in_batches(sizes, lambda row: row[1]):
        yield from db.rows(
            f"SELECT {', '.join(names)} FROM {BODIES} WHERE number {db.IN_NUMBERS}",
            to_json([number for number, _ in some]),
        )


def damaged_bodies(batch: Batch) -> list[int]:
    if batch.columns.table != BODIES:
        return []
    bodies = [dict(zip(batch.columns.names, row, strict=True)) for row in batch.rows]
    return [
        body.get("number", 0)
        for body in bodies
        if hashlib.sha256(body.get("data") or b"").digest() != body.get("sha256")
    ]


def _twins(db: Transaction) -> dict[int, int]:
    """PostgreSQL may hold a hash twice. One is kept, and a sound one if there is any."""
    found = db.stream(
        f"""SELECT sha256, number FROM {BODIES} b WHERE EXISTS ({db.users_of_body()}) AND sha256 IN
                (SELECT sha256 FROM {BODIES} GROUP BY sha256 HAVING count(*) > 1)
            ORDER BY sha256, number"""
    )
    twins: dict[int, int] = {}
    for sha256, group in groupby(found, itemgetter(0)):
        numbers = [number for _, number in group]
        kept = next((each for each in numbers if _is_sound(db, each, sha256)), numbers[0])
        twins |= {number: kept for number in numbers if number != kept}
    return twins


def _is_sound(db: Transaction, number: int, sha256: bytes) -> bool:
    data = db.value(f"SELECT data FROM {BODIES} WHERE number = ?", number)
    return sound_content(sha256, data, None) is not None


def _portable(db: Transaction, columns: Columns, twins: dict[int, int]) -> Iterable[Row]:
    rows, place_of = every_row(db, columns), columns.names.index
    match columns.table:
        case "postroom_bodies":
            number = place_of("number")
            return (row for row in rows if row[number] not in twins)
        case "postroom_messages" if twins:
            body = place_of("body")
            return (_with(row, body, twins.get(row[body], row[body])) for row in rows)
        case "postroom_events":
            return _numbered(rows, place_of("id"))
        case "postroom_notes":
            name = place_of("name")
            return (row for row in rows if row[name] not in OWN_NOTES)
    return rows


def _numbered(events: Iterable[Row], place: int) -> Iterator[Row]:
    latest = 0
    for event in events:
        latest = event[place] or latest + 1
        yield event if event[place] else _with(event, place, latest)


def _with(row: Row, place: int, value: object) -> Row:
    return (*row[:place], value, *row[place + 1 :])
