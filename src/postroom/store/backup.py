"""Exports a store to a file, and restores one from it.

docs/reference/backup.md describes the format.
"""

import base64
import codecs
import hashlib
import json
import os
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

from postroom.model.attempt import DeliveryPolicy
from postroom.model.delivery import Reason
from postroom.model.errors import InvalidInput, Unavailable
from postroom.model.files import sync_file, sync_folder
from postroom.model.text import printable
from postroom.model.values import Instant, plain, to_datetime
from postroom.store import check, copy, schema
from postroom.store.check import MESSAGES, Progress, RowBatch, range_of
from postroom.store.copy import HeldCounts, OnDamaged, UnfitRowError
from postroom.store.database import TABLES, Columns, Kind, OwnDatabase, Transaction
from postroom.store.rows import Row

FORMAT = "postroom-export"
VERSION = 1

MAX_LINE_BYTES = 4 * 1024 * 1024
MAX_ROW_BYTES = 1_000_000_000
"""SQLite holds no more, and PostgreSQL little more."""
# A longer value follows its row, in pieces of one line each.
_MAX_INLINE_LENGTH = 16 * 1024
_PIECE_BYTES = 768 * 1024

# Files that people mistake for an export, by their first bytes.
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh", b"PK")
_OTHER_FILES = {
    _COMPRESSED: "is compressed; unpack it first",
    (b"SQLite format 3",): "is an SQLite database; use `postroom store copy` for that",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "has been saved as UTF-16, and must be UTF-8",
}

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def export(
    database: OwnDatabase, path: Path, progress: Progress, on_damaged: OnDamaged | None = None
) -> int:
    """Writes the store to a new file, and returns how many mails that holds."""
    try:
        with _new_file(path) as file, database.snapshot() as db:
            batches = copy.read_contents(db, database.name, progress, on_damaged)
            return _write(file, batches, database.now())[MESSAGES]
    except FileExistsError:
        problem = "exists already, and an export overwrites nothing; give another name"
        raise InvalidInput(str(path), problem) from None
    except OSError as error:
        raise InvalidInput(str(path), f"cannot be written ({error.strerror})") from None


def _write(file: BinaryIO, batches: Iterable[RowBatch], now: Instant) -> Counter[str]:
    """Writes a header, each table's heading and rows, and a trailer. Returns the row counts."""
    digest = hashlib.sha256()

    def write_line(value: object) -> None:
        line = f"{_encode(value)}\n".encode()
        digest.update(line)
        file.write(line)

    origin = {"schema": len(schema.MIGRATIONS), "created_at": plain(to_datetime(now))}
    write_line({"format": FORMAT, "version": VERSION, **origin})
    counts: Counter[str] = Counter()
    for columns, rows in batches:
        if columns.table not in counts:
            write_line({"table": columns.table, "columns": columns.names})
        counts[columns.table] += len(rows)
        for row in rows:
            for line in _lines_of(row):
                write_line(line)
    write_line({"rows": counts, "sha256": digest.hexdigest()})
    return counts


def _lines_of(row: Row) -> Iterator[object]:
    values: list[object] = []
    long_values = []
    for value in row:
        if isinstance(value, str | bytes) and len(value) > _MAX_INLINE_LENGTH:
            long_values.append(value.encode() if isinstance(value, str) else value)
            values.append({"size": len(long_values[-1])})
        else:
            values.append(base64.b64encode(value).decode() if isinstance(value, bytes) else value)
    yield values
    for data in long_values:
        for start in range(0, len(data), _PIECE_BYTES):
            yield base64.b64encode(data[start : start + _PIECE_BYTES]).decode()


@contextmanager
def _new_file(path: Path) -> Iterator[BinaryIO]:
    """Only its owner can read the file, which gets its name once it is whole and on disk."""
    _require_free(path)
    descriptor, draft = tempfile.mkstemp(".partial", f"{path.name}.", path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            sync_file(descriptor)
        try:
            # Unlike a rename, this fails if the name has been taken meanwhile.
            os.link(draft, path)
        except OSError:
            # Some file systems have no links.
            _require_free(path)
            Path(draft).rename(path)
    finally:
        Path(draft).unlink(missing_ok=True)
    # The user may be allowed to write to the folder, but not to open it.
    with suppress(PermissionError):
        sync_folder(path.parent)


def _require_free(path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError


class ExportReader:
    """Reads an export, and trusts none of it. Errors quote nothing that may come from a mail."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        """Reads the header at once, so that a wrong file is refused before a store is made."""
        self._file = file
        self._name = name
        self._hash = hashlib.sha256()
        self._hash_before = self._hash.copy()
        """The hash without the latest line, since the trailer is not part of its own hash."""
        self._line_number = self._offset = 0
        self._ahead: Any = None
        """The line after a table's rows: the next heading, or the trailer."""
        self._room = MAX_ROW_BYTES
        self._read_header()

    def batches(self, progress: Progress) -> Iterator[RowBatch]:
        """Only when the last batch has been read is the file known to be whole."""
        size = os.fstat(self._file.fileno()).st_size
        counts: Counter[str] = Counter()
        self._ahead = self._next()
        while not (isinstance(self._ahead, dict) and "sha256" in self._ahead):
            columns = self._columns(self._ahead)
            for rows in check.in_batches(self._rows(columns)):
                batch = RowBatch(columns, rows)
                for number in check.damaged_bodies(batch):
                    raise self.refusal(f"is damaged: body {number} does not match its hash")
                counts[columns.table] += len(rows)
                yield batch
                progress(self._offset, size)
        self._check_trailer(self._ahead, counts)

    def refusal(self, problem: str) -> InvalidInput:
        return InvalidInput(self._name, f"{problem}. Nothing was imported")

    def _read_header(self) -> None:
        line = self._read_line().removeprefix(codecs.BOM_UTF8)
        for signatures, problem in _OTHER_FILES.items():
            if line.startswith(signatures):
                raise self.refusal(problem)
        try:
            header = self._parse(line)
        except InvalidInput:
            header = None
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise self.refusal("is not a file that `postroom store export` wrote")
        version, its_schema = header.get("version"), header.get("schema")
        if type(version) is not int or version != VERSION:
            raise self.refusal(
                f"has format version {printable(version, 20)}, and this release reads version"
                f" {VERSION}; upgrade Postroom"
            )
        if type(its_schema) is not int:
            raise self._malformed("has no schema version")
        if its_schema > len(schema.MIGRATIONS):
            raise self.refusal(f"is from a store of schema version {its_schema}; upgrade Postroom")

    def _columns(self, heading: Any) -> Columns:
        match heading:
            case {"table": str(table), "columns": [_, *_] as names}:
                known = TABLES[table] if table in check.durable_tables() else {}
                are_known = all(isinstance(name, str) and name in known for name in names)
                if not are_known or len(set(names)) < len(names):
                    raise self._malformed("names a table or columns that a store does not have")
                return Columns(table, tuple(names))
        raise self._malformed("is out of place")

    def _rows(self, columns: Columns) -> Iterator[Row]:
        kinds = [TABLES[columns.table][name] for name in columns.names]
        ranges = list(map(range_of, columns.names))
        while isinstance(values := self._next(), list):
            if len(values) != len(kinds):
                raise self._malformed(f"has {len(values)} values for {len(kinds)} columns")
            self._room = MAX_ROW_BYTES
            try:
                yield list(map(self._value, values, kinds, ranges))
            except ValueError:
                raise self._malformed("has a value that does not suit its column") from None
        self._ahead = values

    def _value(self, value: Any, kind: Kind, numbers: range) -> object:
        if value is None:
            return None
        if kind is int:
            if type(value) is int and value in numbers:
                return value
        elif type(value) is dict:
            data = self._pieces(value.get("size"))
            return data if kind is bytes else data.decode()
        elif kind is bytes:
            return _from_base64(value)
        elif type(value) is str:
            # JSON can spell a lone surrogate, which no database takes. Encoding it raises.
            return value if value.isascii() else value.encode().decode()
        raise ValueError

    def _pieces(self, size: object) -> bytes:
        if type(size) is not int:
            raise ValueError
        if size > self._room:
            raise self._malformed(f"has a row of more than {MAX_ROW_BYTES:,} bytes")
        self._room -= size
        pieces = []
        while size > 0:
            pieces.append(_from_base64(self._next()))
            size -= len(pieces[-1])
        if size:
            raise ValueError
        return b"".join(pieces)

    def _check_trailer(self, trailer: dict[str, Any], counts: Counter[str]) -> None:
        if trailer["sha256"] != self._hash_before.hexdigest():
            raise self.refusal("is damaged or has been edited: it does not match its SHA-256 hash")
        if trailer.get("rows") != counts:
            raise self.refusal("is damaged: it does not have the rows that its last line counts")
        while line := self._read_line():
            if line.strip():
                raise self._malformed("comes after the end")

    def _next(self) -> Any:
        return self._parse(self._read_line())

    def _read_line(self) -> bytes:
        try:
            line = self._file.readline(MAX_LINE_BYTES + 1)
        except OSError as error:
            raise self.refusal(f"cannot be read ({error.strerror})") from None
        self._line_number += 1
        self._offset += len(line)
        return line

    def _parse(self, line: bytes) -> Any:
        if len(line) > MAX_LINE_BYTES:
            raise self._malformed(f"is longer than {MAX_LINE_BYTES // 2**20} MiB")
        self._hash_before = self._hash.copy()
        # A transfer as text may have changed the line ends.
        self._hash.update(line.rstrip(b"\r\n") + b"\n")
        try:
            return json.loads(line.decode())
        except (ValueError, RecursionError):
            if not line.endswith(b"\n"):
                raise self.refusal(f"is cut short, at line {self._line_number:,}") from None
            raise self._malformed("is not JSON") from None

    def _malformed(self, problem: str) -> InvalidInput:
        return self.refusal(f"is damaged: line {self._line_number:,} {problem}")


def _from_base64(text: object) -> bytes:
    if not isinstance(text, str):
        raise ValueError
    return base64.b64decode(text, validate=True)


@contextmanager
def open_export(path: Path) -> Iterator[ExportReader]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidInput(str(path), f"cannot be read ({error.strerror})") from None
    with file:
        yield ExportReader(file, str(path))


def restore(
    database: OwnDatabase, reader: ExportReader, policy: DeliveryPolicy, progress: Progress
) -> tuple[int, HeldCounts]:
    """Fills an empty store in one transaction. Returns how many mails came, and what is held."""
    has_begun = False

    def work(db: Transaction) -> tuple[int, HeldCounts]:
        nonlocal has_begun
        # The file may be a pipe, which cannot be read twice.
        if has_begun:
            raise Unavailable(f"the store {database.name} broke off, and nothing was imported")
        # The tables are made in this transaction, so a refusal leaves no empty store behind.
        schema.migrate(db, may_stop_older=database.is_upgraded_in_place)
        db.take_over()
        copy.require_empty(db, database.name)
        schema.require_writable(db, database.name)
        has_begun = True
        counts = copy.replace_contents(db, reader.batches(progress), keep_pauses=True)
        for problem in chain(check.breaches(db, check.MISSING_BODIES), check.malformed_records(db)):
            raise UnfitRowError(problem)
        schema.update_old_rows(db)
        held = copy.hold_waiting_mail(db, Reason.RESTORED, policy, database.now())
        _require_ids_for_new_events(db)
        return counts[MESSAGES], held

    try:
        return database.write(work)
    except UnfitRowError as error:
        raise reader.refusal(printable(error, 1000)) from None


def _require_ids_for_new_events(db: Transaction) -> None:
    # PostgreSQL gives events their ids only after the commit.
    last = db.value("SELECT coalesce(max(id), 0) + count(*) - count(id) FROM postroom_events")
    if last >= range_of("id").stop:
        raise UnfitRowError("its event ids leave no room for the events of the import")
