"""Holds the mail that another store may have sent."""

from collections import Counter
from typing import NamedTuple

from postroom.model.attempt import Rules
from postroom.model.delivery import Change, Reason
from postroom.model.status import Status
from postroom.model.time import Instant
from postroom.policy.restoring import restore
from postroom.store.database import Transaction
from postroom.store.maintenance.contents import ROWS_AT_ONCE
from postroom.store.operations import ledger
from postroom.store.rows import DELIVERY_COLUMNS, read_delivery

_NEXT_PAGE = f"""
    SELECT {DELIVERY_COLUMNS}, m.send_at FROM postroom_deliveries d CROSS JOIN postroom_messages m
    WHERE m.number = d.message AND (d.message, d.position) > (?, ?)
      AND d.status IN ('queued', 'sending')
    ORDER BY d.message, d.position LIMIT {ROWS_AT_ONCE}"""


class Holding(NamedTuple):
    """Counts of recipients."""

    held: int = 0
    scheduled: int = 0
    """Left queued, since their time has not come."""


def hold(db: Transaction, reason: Reason, rules: Rules, now: Instant) -> Holding:
    ends: Counter[Status] = Counter()
    place = (0, -1)
    while rows := db.rows(_NEXT_PAGE, *place):
        changes = [
            Change(delivery, [restore(delivery, row[-1], reason, rules, now)])
            for row in rows
            for delivery in [read_delivery(row)]
        ]
        ledger.save(db, changes, now)
        ends.update(change.after.status for change in changes)
        place = changes[-1].before.place
    return Holding(ends[Status.UNKNOWN], ends[Status.QUEUED])
