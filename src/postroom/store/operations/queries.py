"""Reads for people and programs: receipts, events and content."""

from collections import defaultdict
from collections.abc import Sequence

from postroom.model.attempt import sound_content
from postroom.model.errors import NotFound
from postroom.model.receipt import Event, Receipt
from postroom.model.store import Query
from postroom.store import rows
from postroom.store.database import Transaction
from postroom.store.operations import searching


def no_such_mail(id: str) -> NotFound:
    return NotFound(f"no mail has the id {id!r}")


def number_of(db: Transaction, id: str) -> int:
    number: int | None = db.value("SELECT number FROM postroom_messages WHERE id = ?", id)
    if number is None:
        raise no_such_mail(id)
    return number


def receipts(db: Transaction, messages: Sequence[int]) -> dict[int, Receipt]:
    if not messages:
        return {}
    among = rows.to_json(list(messages))
    recipients = defaultdict(list)
    for number, *recipient in db.rows(
        f"""SELECT d.message, {rows.RECIPIENT_COLUMNS} FROM postroom_deliveries d
            WHERE d.message {db.IN_NUMBERS} ORDER BY d.message, d.position""",
        among,
    ):
        recipients[number].append(recipient)
    return {
        number: rows.read_receipt(message, recipients[number])
        for number, *message in db.rows(
            f"""SELECT m.number, {rows.MESSAGE_COLUMNS} FROM postroom_messages m
                WHERE m.number {db.IN_NUMBERS}""",
            among,
        )
    }


def find(db: Transaction, query: Query) -> list[Receipt]:
    after = None if query.after is None else number_of(db, query.after)
    numbers = searching.page(db, query, after)
    by_number = receipts(db, numbers)
    return [by_number[number] for number in numbers]


def events(
    db: Transaction, id: str | None, after: int, limit: int, account: str | None
) -> list[Event]:
    # Subqueries leave the planner no choice of order, and `+ 0` keeps it from the index of ids.
    about, turn = "<> 0", "e.id"
    if id is not None:
        about, turn = f"= {number_of(db, id):d}", "e.id + 0"
    only = () if account is None else (account,)
    is_owned = "AND (SELECT account FROM postroom_messages WHERE number = e.message) = ?"
    found = db.rows(
        f"""SELECT e.id, e.type, e.at, (SELECT id FROM postroom_messages WHERE number = e.message),
                   {rows.EVENT_FACTS}
            FROM postroom_events e WHERE e.message {about} AND {turn} > ? {is_owned * len(only)}
            ORDER BY {turn} LIMIT ?""",
        *(after, *only, limit),
    )
    return list(map(rows.read_event, found))


def content(db: Transaction, id: str) -> bytes | None:
    stored = db.rows(
        f"""SELECT b.sha256, CAST(b.data AS {db.BYTES}), m.trace
            FROM postroom_messages m JOIN postroom_bodies b ON b.number = m.body WHERE m.id = ?""",
        id,
    )
    return sound_content(*stored[0]) if stored else None
