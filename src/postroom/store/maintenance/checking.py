"""Finds what is wrong with a store, a line for each problem."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import groupby
from operator import itemgetter

from postroom.model.address import fold
from postroom.model.errors import Conflict, Unavailable
from postroom.store import rows
from postroom.store.database import OwnDatabase, Transaction
from postroom.store.maintenance import contents, invariants
from postroom.store.maintenance.contents import Batch, Progress
from postroom.store.maintenance.ranges import range_of
from postroom.store.maintenance.salvage import OnDamaged, without_damaged_bodies
from postroom.store.operations import accounts, suppressions
from postroom.store.rows import Row
from postroom.store.tables import TABLES

_MISREADINGS = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
# Where the second and the third list of columns begin, in a row that has all three.
_RECIPIENT = len(rows.MESSAGE_COLUMNS.split(","))
_DELIVERY = _RECIPIENT + len(rows.RECIPIENT_COLUMNS.split(","))


def check(database: OwnDatabase, progress: Progress) -> Iterator[str]:
    is_damaged = False
    try:
        with database.snapshot() as db:
            for flaw in db.flaws():
                is_damaged = True
                yield flaw
            yield from _in_every_row(db, progress)
            yield from malformations(db)
            yield from _breaches(db, [*invariants.STATES, invariants.needless_bodies(db)])
            yield from _stale_search_terms(db)
    except Unavailable as error:
        if not is_damaged:
            raise
        yield f"the check could not be finished: {error}"


def sound_contents(
    db: Transaction, name: str, progress: Progress, on_damaged: OnDamaged | None
) -> Iterator[Batch]:
    """Refuses what an import would refuse, so that no export fails only once it is needed.

    With `on_damaged`, a mail whose body is damaged or missing comes without it.
    """

    def refuse_mail(id: str) -> None:
        raise Conflict(
            f"the store {name} is damaged: mail {id}: its body is missing or does not match its"
            " hash; add --skip-damaged to go on without such bodies"
        )

    def refuse(problems: Iterator[str]) -> None:
        for problem in problems:
            raise Conflict(f"the store {name} is damaged: {problem}; see `postroom store check`")

    contents.require_own_version(db, name)
    refuse(_malformed_records(db))
    for batch in without_damaged_bodies(db, contents.read(db, progress), on_damaged or refuse_mail):
        refuse(_wrong_values(batch))
        yield batch


def malformations(db: Transaction) -> Iterator[str]:
    """Rows that lead nowhere, or that the operations could not even read."""
    yield from _breaches(db, [invariants.MISSING_BODIES])
    yield from _malformed_records(db)


def _malformed_records(db: Transaction) -> Iterator[str]:
    yield from _breaches(db, invariants.REFERENCES)
    recipients = db.stream(
        f"""SELECT {rows.MESSAGE_COLUMNS}, {rows.RECIPIENT_COLUMNS}, {rows.DELIVERY_COLUMNS}
            FROM postroom_deliveries d CROSS JOIN postroom_messages m WHERE m.number = d.message"""
    )
    for row in _unreadable(recipients, _read_recipient):
        yield f"mail {row[0]} to {row[_RECIPIENT]}: its record cannot be read"
    events = db.stream(
        """SELECT id, type, at, message, position, node, destination, reply, details
           FROM postroom_events"""
    )
    for row in _unreadable(events, _read_event):
        yield f"an event of message {row[3]} cannot be read"
    names = db.rows("SELECT name FROM postroom_accounts")
    for row in _unreadable(names, lambda row: _read_account(db, row[0])):
        yield f"account {row[0]}: its record cannot be read"
    for row in _unreadable(suppressions.every_row(db), suppressions.read):
        yield f"the suppression of {row[0]}: its record cannot be read"


def _read_recipient(row: Row) -> None:
    receipt = rows.read_receipt(row[:_RECIPIENT], [row[_RECIPIENT:_DELIVERY]])
    _require_texts(*receipt.tags.keys(), *receipt.tags.values())
    if reply := rows.read_delivery(row[_DELIVERY:]).reply:
        _require_reply(reply.to_dict())


def _read_event(row: Row) -> None:
    details = rows.read_event(row).details
    if "reply" in details:
        _require_reply(details["reply"])
    if row[-1]:
        # Python reads NaN, which is not JSON, and which the HTTP API could not write.
        json.dumps(details, allow_nan=False)


def _read_account(db: Transaction, name: str) -> None:
    for account in accounts.load(db, name):
        _require_texts(*account.senders)


def _require_reply(reply: Mapping[str, object]) -> None:
    optional = (reply[name] for name in ("code", "status", "host"))
    _require_texts(reply["text"], reply["phase"], *(each for each in optional if each is not None))
    if type(reply["permanent"]) is not bool:
        raise TypeError


def _require_texts(*values: object) -> None:
    """A column of JSON can hold any kind of value, and the operations do not look."""
    if any(type(value) is not str for value in values):
        raise TypeError


def _unreadable(found: Iterable[Row], read: Callable[[Row], object]) -> Iterator[Row]:
    for row in found:
        try:
            read(row)
        except _MISREADINGS:
            yield row


def _breaches(db: Transaction, rules: Iterable[invariants.Invariant]) -> Iterator[str]:
    for breach, query in rules:
        for row in db.stream(query):
            yield breach.format(*row)


def _in_every_row(db: Transaction, progress: Progress) -> Iterator[str]:
    done, total = 0, contents.count_rows(db)
    for columns in contents.carried():
        for some in contents.in_batches(contents.every_row(db, columns)):
            yield from _wrong_values(batch := Batch(columns, some))
            for number in contents.damaged_bodies(batch):
                for (id,) in db.rows(db.users_of_body(number)):
                    yield f"mail {id}: its body does not match its hash"
            progress(done := done + len(some), total)


def _wrong_values(batch: Batch) -> Iterator[str]:
    table, names = batch.columns.table, batch.columns.names
    # SQLite lets any column hold any kind of value.
    for name, values in zip(names, zip(*batch.rows, strict=True), strict=True):
        if not set(map(type, values)) <= {TABLES[table][name], type(None)}:
            yield f"{table}.{name} holds a value of the wrong type"
        numbers = [value for value in values if type(value) is int]
        if numbers and not (min(numbers) in range_of(name) and max(numbers) in range_of(name)):
            yield f"{table}.{name} holds a number that is out of range"


def _stale_search_terms(db: Transaction) -> Iterator[str]:
    for id, address, folded in db.stream(
        """SELECT m.id, d.address, d.folded
           FROM postroom_deliveries d CROSS JOIN postroom_messages m WHERE m.number = d.message"""
    ):
        if folded != fold(str(address)):
            yield f"mail {id} to {address}: is filed under another address"
    for address, folded in db.stream("SELECT address, folded FROM postroom_suppressions"):
        if folded != fold(str(address)):
            yield f"the suppression of {address}: is filed under another address, and stops nothing"
    tagged = db.stream(
        """SELECT m.id, m.tags, t.name, t.value
           FROM postroom_messages m LEFT JOIN postroom_tags t ON t.message = m.number
           ORDER BY m.number"""
    )
    for (id, shown), group in groupby(tagged, itemgetter(0, 1)):
        filed = {name: value for _, _, name, value in group if name is not None}
        if filed != _tags(shown):
            yield f"mail {id}: is filed under other tags than its own"


def _tags(text: str | None) -> object:
    try:
        return json.loads(text) if text else {}
    except _MISREADINGS:
        return None
