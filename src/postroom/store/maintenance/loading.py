"""Fills a store with the contents of another."""

from collections import Counter
from collections.abc import Iterable

from postroom.model.errors import Conflict
from postroom.store.database import Transaction
from postroom.store.maintenance.contents import Batch, carried, weight
from postroom.store.operations import destinations
from postroom.store.rows import Row
from postroom.store.tables import Columns, insert_one

_LARGEST_IN_A_BATCH = 256 * 1024
# A worker that has only looked at an empty store may have written these.
_DISPOSABLE = ("postroom_notes", "postroom_usage", "postroom_pauses", "postroom_webhooks")


class Unfit(Exception):
    """A row cannot be stored. The text quotes none of it."""


def require_empty(db: Transaction, name: str) -> None:
    used = [
        columns.table.removeprefix("postroom_")
        for columns in carried()
        if columns.table not in _DISPOSABLE and db.rows(f"SELECT 1 FROM {columns.table} LIMIT 1")
    ]
    if used:
        what = "other mail" if "messages" in used else " and ".join(used)
        raise Conflict(f"the store {name} holds {what}, and stores are never merged; use a new one")


def replace_contents(db: Transaction, batches: Iterable[Batch], keep_pauses: bool) -> Counter[str]:
    """Counts the rows of each table. `keep_pauses` is for those that an operator has set."""
    pauses = [each for each in destinations.load_pauses(db).values() if each.held and keep_pauses]
    for columns in carried():
        db.change(f"DELETE FROM {columns.table}")
    counts: Counter[str] = Counter()
    for columns, rows in batches:
        if db.dialect == "postgres":
            _refuse_nul(columns, rows)
        try:
            _insert(db, columns, rows)
        except db.BAD_ROW as error:
            # Further lines may quote the row.
            cause = str(error).partition("\n")[0]
            raise Unfit(f"a row does not fit {columns.table} ({cause})") from None
        counts[columns.table] += len(rows)
    for pause in pauses:
        destinations.save_pause(db, pause)
    db.finish_loading()
    db.has_news = True
    return counts


def _insert(db: Transaction, columns: Columns, rows: Iterable[Row]) -> None:
    small: list[Row] = []
    for row in rows:
        if weight(row) <= _LARGEST_IN_A_BATCH:
            small.append(row)
            continue
        # A batch goes to PostgreSQL as JSON, which would take several times its size.
        db.insert(columns, small)
        db.change(insert_one(columns), *row)
        small = []
    db.insert(columns, small)


def _refuse_nul(columns: Columns, rows: Iterable[Row]) -> None:
    for row in rows:
        for name, value in zip(columns.names, row, strict=True):
            if type(value) is str and "\0" in value:
                raise Unfit(
                    f"{columns.table}.{name} has a NUL character where {columns.names[0]} is"
                    f" {row[0]!r}, and PostgreSQL cannot store that; remove it in the SQLite store"
                )
