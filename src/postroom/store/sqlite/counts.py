"""The counts that spare the figures a scan. Triggers take care of rows that are deleted."""

from collections import Counter
from collections.abc import Iterator, Sequence

from postroom.model.time import MINUTE
from postroom.store.database import Transaction
from postroom.store.rows import Row

_OUTCOMES = f"""SELECT type, at - at % {MINUTE}, count(*) FROM postroom_events
                WHERE type <> 'queued' GROUP BY 1, 2"""
_SENT = "SELECT count(*) FROM postroom_deliveries WHERE status = 'sent'"


def add_outcomes(db: Transaction, events: Sequence[Row]) -> None:
    if outcomes := [event[2:4] for event in events if event[2] != "queued"]:
        for (type, at), count in Counter(outcomes).items():
            db.change(
                f"""INSERT INTO postroom_outcomes VALUES (?1, ?2 - ?2 % {MINUTE}, ?3)
                    ON CONFLICT (type, at) DO UPDATE SET events = events + ?3""",
                *(type, at, count),
            )


def add_sent(db: Transaction, recipients: int) -> None:
    db.change("UPDATE postroom_sent SET recipients = recipients + ?", recipients)


def flaws(db: Transaction) -> Iterator[str]:
    advice = "`store copy` or an import counts anew"
    if db.rows(db.SENT) != db.rows(_SENT):
        yield f"the count of sent recipients is wrong; {advice}"
    kept = "SELECT type, at, events FROM postroom_outcomes"
    if any(db.rows(f"{a} EXCEPT {b} LIMIT 1") for a, b in ((kept, _OUTCOMES), (_OUTCOMES, kept))):
        yield f"the counts of outcomes are wrong; {advice}"


def count_anew(db: Transaction) -> None:
    db.change("DELETE FROM postroom_outcomes")
    db.change(f"INSERT INTO postroom_outcomes {_OUTCOMES}")
    db.change(f"UPDATE postroom_sent SET recipients = ({_SENT})")
