"""What the operations take for granted, as queries for the rows of which it is not true."""

from typing import NamedTuple

from postroom.policy.webhook_payloads import MOST_TERMS
from postroom.store.database import Transaction


class Invariant(NamedTuple):
    breach: str
    """What is wrong, with {} for each column of the query."""
    query: str


_OPEN = "('queued', 'sending', 'unknown')"
_ITS_DELIVERIES = "SELECT 1 FROM postroom_deliveries d WHERE d.message = m.number"


def _mail(breach: str, condition: str) -> Invariant:
    query = f"SELECT m.id FROM postroom_messages m WHERE {condition}"
    return Invariant(f"mail {{}}: {breach}", query)


def _recipient(breach: str, condition: str) -> Invariant:
    query = f"""SELECT m.id, d.address, d.status
                FROM postroom_deliveries d CROSS JOIN postroom_messages m
                WHERE m.number = d.message AND ({condition})"""
    return Invariant(f"mail {{}} to {{}}: is {{}}, but {breach}", query)


def _belongs_to_a_message(table: str) -> Invariant:
    query = f"""SELECT message FROM {table} t
                WHERE NOT EXISTS (SELECT 1 FROM postroom_messages WHERE number = t.message)"""
    return Invariant(f"{table}: a row belongs to message {{}}, which does not exist", query)


REFERENCES = (
    *map(_belongs_to_a_message, ("postroom_deliveries", "postroom_keys", "postroom_tags")),
    Invariant(
        "postroom_events: a row belongs to recipient {} of message {}, which does not exist",
        # A purge leaves the last event under message 0, so that its id is not used again.
        """SELECT position, message FROM postroom_events e WHERE message <> 0 AND NOT EXISTS
           (SELECT 1 FROM postroom_deliveries
            WHERE message = e.message AND position = e.position)""",
    ),
    _mail("has no recipients", f"NOT EXISTS ({_ITS_DELIVERIES})"),
)
"""A number that leads nowhere would come to mean a later mail, so these stop a move."""

MISSING_BODIES = _mail(
    "its body is missing",
    "m.body IS NOT NULL AND NOT EXISTS (SELECT 1 FROM postroom_bodies WHERE number = m.body)",
)

STATES = (
    _mail(
        "its body does not have the recorded size",
        "m.size <> (SELECT length(data) FROM postroom_bodies WHERE number = m.body)",
    ),
    _mail(
        "counts as finished, but a recipient is not final",
        f"m.finished_at IS NOT NULL AND EXISTS ({_ITS_DELIVERIES} AND d.status IN {_OPEN})",
    ),
    _mail(
        "every recipient is final, but it does not count as finished",
        f"m.finished_at IS NULL AND NOT EXISTS ({_ITS_DELIVERIES} AND d.status IN {_OPEN})",
    ),
    _mail(
        "is sensitive and needed no more, but is not erased",
        f"""m.sensitive = 1 AND coalesce(m.body, length(m.subject)) IS NOT NULL
            AND NOT EXISTS ({_ITS_DELIVERIES} AND d.review_at IS NOT NULL)""",
    ),
    _mail(
        "its key is not recorded",
        """m.key IS NOT NULL AND NOT EXISTS
           (SELECT 1 FROM postroom_keys WHERE message = m.number AND key = m.key)""",
    ),
    _mail(
        "has a key of another account",
        "EXISTS (SELECT 1 FROM postroom_keys WHERE message = m.number AND account <> m.account)",
    ),
    Invariant(
        "the key {!r} stands for more than one request",
        """SELECT key FROM postroom_keys GROUP BY key, account
           HAVING count(DISTINCT fingerprint) > 1""",
    ),
    _recipient(
        "has no lease",
        "d.status = 'sending' AND (d.token IS NULL OR d.destination IS NULL)",
    ),
    _recipient("has a lease", "d.status <> 'sending' AND d.token IS NOT NULL"),
    _recipient("is marked", "d.status <> 'sending' AND d.mark <> 0"),
    _recipient(
        "is pinned to no destination",
        f"d.status IN {_OPEN} AND d.pinned <> 0 AND d.destination IS NULL",
    ),
    _recipient("stands in a lane", "d.status <> 'queued' AND d.lane IS NOT NULL"),
    _recipient(
        "no worker will ever review it",
        """d.status IN ('queued', 'sending')
           AND (d.review_at IS NULL OR d.priority NOT IN (0, 1, 2) OR d.gated NOT IN (0, 1))""",
    ),
    _recipient("is due for review", f"d.status NOT IN {_OPEN} AND d.review_at IS NOT NULL"),
    _recipient("is not maybe_sent", "d.status = 'unknown' AND d.doubts = ''"),
    _recipient(
        "may have been sent",
        """d.status IN ('rejected', 'expired', 'superseded', 'refused', 'cancelled')
           AND d.doubts <> '' AND coalesce(d.reason, '') <> 'abandoned'""",
    ),
    _recipient(
        "its content is erased",
        # Sensitive content goes when its time is up, though a recipient is still unknown.
        f"""d.status IN {_OPEN} AND m.body IS NULL
            AND (m.sensitive = 0 OR d.review_at < coalesce(m.send_before, d.review_at + 1))""",
    ),
    _recipient(
        "no event says so",
        # A claim makes no event.
        """d.status <> 'sending' AND NOT EXISTS
           (SELECT 1 FROM postroom_events
            WHERE message = d.message AND position = d.position AND type = d.status)""",
    ),
    Invariant(
        "the meter {!r} counts backwards, or not at all",
        "SELECT DISTINCT meter FROM postroom_usage WHERE total_after <= total_before",
    ),
    Invariant(
        "webhook {}: its cursor is beyond the last event, so it will miss some",
        """SELECT endpoint FROM postroom_webhooks
           WHERE collected > (SELECT coalesce(max(id), 0) FROM postroom_events)""",
    ),
    Invariant(
        "webhook {}: its cursor is behind its pending calls, so it cannot go on",
        f"""SELECT endpoint FROM postroom_webhooks w WHERE collected <
            (SELECT max(number) / {MOST_TERMS} FROM postroom_webhook_calls
             WHERE endpoint = w.endpoint)""",
    ),
    Invariant(
        "webhook {}: has pending calls, but no cursor",
        """SELECT DISTINCT endpoint FROM postroom_webhook_calls c
           WHERE NOT EXISTS (SELECT 1 FROM postroom_webhooks WHERE endpoint = c.endpoint)""",
    ),
)


def needless_bodies(db: Transaction) -> Invariant:
    # PostgreSQL may put an erasure off until the next purge.
    is_put_off = "b.number IN (SELECT number FROM postroom_loose_bodies)"
    return Invariant(
        "body {}: no mail needs it, but it is not erased",
        f"""SELECT number FROM postroom_bodies b
            WHERE NOT EXISTS ({db.users_of_body()})
              AND NOT {is_put_off if db.dialect == "postgres" else "FALSE"}""",
    )
