"""An SQLite file, in WAL mode, which any number of processes on one machine may share."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from postroom.model.errors import Unavailable
from postroom.model.time import Clock, Instant, system_clock
from postroom.store.database import Transaction
from postroom.store.operations import schema
from postroom.store.sqlite.borrowed import callers_transaction
from postroom.store.sqlite.connections import Connections, execute_when_free
from postroom.store.sqlite.transaction import SqliteTransaction
from postroom.store.sqlite.writer import Writer

T = TypeVar("T")

OLDEST_SQLITE = (3, 35)
QUIET_SECONDS = 1.0
"""Our own commits that make no work change the stamp only this often, as a safeguard."""


class SqliteDatabase:
    is_upgraded_in_place = True

    def __init__(self, path: Path, clock: Clock | None, create: bool) -> None:
        if sqlite3.sqlite_version_info < OLDEST_SQLITE:
            raise Unavailable(f"Postroom needs SQLite 3.35 or later, not {sqlite3.sqlite_version}")
        self._path = path.absolute()
        self.name = str(self._path)
        self._clock = clock or system_clock
        self._connections = Connections(self._path)
        self._writer = Writer(self._connections)
        self._news, self._wrote_at = object(), 0.0
        if create:
            self._connections.create_file()
        elif not self._path.is_file():
            raise schema.missing(self.name)

    def now(self) -> Instant:
        return self._clock()

    def read(self, work: Callable[[Transaction], T]) -> T:
        with self.snapshot() as db:
            return work(db)

    @contextmanager
    def snapshot(self) -> Iterator[Transaction]:
        with self._connections.borrow("read") as connection:
            connection.execute("BEGIN")
            # This takes the snapshot, the one step at which a reader can find the file busy.
            execute_when_free(connection, "PRAGMA schema_version")
            yield SqliteTransaction(connection)

    def write(self, work: Callable[[Transaction], T]) -> T:
        has_news = False

        def begun(connection: sqlite3.Connection) -> T:
            nonlocal has_news
            result = work(db := SqliteTransaction(connection))
            has_news = db.has_news
            return result

        try:
            return self._writer.write(begun)
        finally:
            self._wrote_at = time.monotonic()
            if has_news:
                self._news = object()

    @contextmanager
    def join(self, connection: object) -> Iterator[Transaction]:
        with callers_transaction(connection, self._path) as joined:
            yield SqliteTransaction(joined)

    def number_events(self, of: str | None) -> bool:
        """With one writer at a time, ids are in the order of their commits already."""
        return False

    def place(self) -> object:
        found = self._path.stat()
        return found.st_dev, found.st_ino

    def stamp(self) -> object:
        period = min(time.monotonic(), self._wrote_at + QUIET_SECONDS) // QUIET_SECONDS
        with suppress(Unavailable):
            return self._writer.outside_stamp(), self._news, period
        return object()

    def scrub(self) -> None:
        """Empties the write-ahead log, where erased sensitive content lingers."""
        with self._connections.borrow("read") as connection:
            [(erasures,)] = connection.execute("SELECT unscrubbed FROM postroom_schema").fetchall()
            # The first column says that a reader or a writer was in the way.
            if not erasures or connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return
        count_down = "UPDATE postroom_schema SET unscrubbed = max(0, unscrubbed - ?)"
        self.write(lambda db: db.change(count_down, erasures))

    def close(self) -> None:
        self._connections.close()
