"""The queue's figures. No row is read to count it."""

from collections.abc import Sequence
from itertools import chain, pairwise

from postroom.model.status import DELIVERY_STATUSES, Status
from postroom.model.store import GAP_NOTES, Census, RefusedSender
from postroom.model.time import Instant, earliest
from postroom.store.database import Transaction
from postroom.store.operations import destinations, lanes, notes, webhooks

MOST_REFUSED_SENDERS = 20


def census(db: Transaction, now: Instant) -> Census:
    firsts = lanes.occupied(db, has_can_send=True)
    lengths = {lane: _count(db, "postroom_deliveries WHERE lane = ?", lane) for lane in firsts}
    [(unreviewed, first_unreviewed)] = db.rows(
        """SELECT count(*), min(due_at) FROM postroom_deliveries
           WHERE priority IN (0, 1, 2) AND review_at <= ?
             AND status = 'queued' AND lane IS NULL AND due_at <= ?""",
        now,
        now,
    )
    living = db.rows("SELECT worker FROM postroom_workers WHERE alive_until > ?", now)
    return Census(
        recipients=_by_status(db),
        due=sum(lengths.values()) + unreviewed,
        oldest_due_at=earliest(first_unreviewed, *firsts.values()),
        oldest_queued_at=_oldest_queued_at(db),
        oldest_unknown_at=_oldest_unknown_at(db),
        lanes=lengths,
        workers=sorted(name for (name,) in living),
        pauses=destinations.load_pauses(db),
        refused_senders=_refused_senders(db),
        webhooks=webhooks.failing(db, now),
        gaps=notes.starting_with(db, GAP_NOTES, now),
    )


def trend(db: Transaction, types: Sequence[str], bounds: Sequence[Instant]) -> dict[str, list[int]]:
    one = f"({db.OUTCOMES} type = ? AND at >= ? AND at < ?)"
    query = "SELECT " + ", ".join([one] * (len(bounds) - 1))
    return {
        type: list(db.rows(query, *chain(*[(str(type), *span) for span in pairwise(bounds)]))[0])
        for type in types
    }


def _count(db: Transaction, source: str, *parameters: object) -> int:
    return int(db.value(f"SELECT count(*) FROM {source}", *parameters))


def _by_status(db: Transaction) -> dict[Status, int]:
    """`queued` can grow large, and is what is left over, since a whole index is counted faster."""
    unsent = "postroom_deliveries WHERE status <> 'sent'"
    counts = dict.fromkeys(DELIVERY_STATUSES, 0)
    for status in counts.keys() - {Status.QUEUED, Status.SENT}:
        counts[status] = _count(db, f"{unsent} AND status = ?", status.value)
    counts[Status.QUEUED] = _count(db, unsent) - sum(counts.values())
    counts[Status.SENT] = int(db.value(db.SENT))
    return counts


def _oldest_queued_at(db: Transaction) -> Instant | None:
    first = db.rows(
        """SELECT created_at FROM postroom_deliveries
           WHERE status = 'queued' AND status <> 'sent' ORDER BY message LIMIT 1"""
    )
    return first[0][0] if first else None


def _oldest_unknown_at(db: Transaction) -> Instant | None:
    since: Instant | None = db.value(
        """SELECT min((SELECT max(at) FILTER (WHERE position = d.position AND type = 'unknown')
                       FROM postroom_events WHERE message = d.message))
           FROM postroom_deliveries d WHERE status = 'unknown' AND status <> 'sent'"""
    )
    return since


def _refused_senders(db: Transaction) -> list[RefusedSender]:
    """Their queued mail is the record, so nothing goes stale."""
    # The first condition is an index's own, and `|| ''` keeps the status index from leading.
    rows = db.rows(
        f"""SELECT (SELECT sender FROM postroom_messages WHERE number = d.message) AS sender,
                   destination, count(*)
            FROM postroom_deliveries d
            WHERE {db.HAS_REFUSED_SENDER} AND status || '' = 'queued'
            GROUP BY sender, destination ORDER BY count(*) DESC, sender
            LIMIT {MOST_REFUSED_SENDERS}"""
    )
    return [RefusedSender(*row) for row in rows]
