"""A short cut through `settling`, for how nearly every attempt ends: all were accepted, no more."""

from collections.abc import Iterator, Sequence
from typing import Any

from postroom.model.attempt import Settlement, Stop
from postroom.model.delivery import REPORTS, Change, Delivery, Mark, Step
from postroom.model.outcome import Outcome
from postroom.model.status import Status
from postroom.model.time import Instant
from postroom.policy.settling import evidence

_ACCEPTED, _SENT, _UNMARKED = Outcome.ACCEPTED, Status.SENT, Mark.NONE


def is_plainly_sent(settlement: Settlement) -> bool:
    """It holds only if the attempt still has its lease, and its deliveries no doubts."""
    attempt, ending = settlement.attempt, settlement.ending
    is_news = attempt.probe or settlement.trip is not None or attempt.destination == REPORTS
    if is_news or isinstance(ending, Stop):
        return False
    for leased in attempt.deliveries:
        result = ending[leased.address]
        has_more = result.forwards or result.dropped or result.provider_id is not None
        if result.outcome is not _ACCEPTED or has_more or leased.terms.sensitive:
            return False
    return True


class PlainlySent(Sequence[Change]):
    """Its changes. They are made when they are first read, since no commit need wait for them."""

    __slots__ = ("_made", "_now", "_settlement")

    def __init__(self, settlement: Settlement, now: Instant) -> None:
        self._settlement, self._now = settlement, now
        self._made: list[Change] = []

    def __len__(self) -> int:
        return len(self._settlement.attempt.deliveries)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def __iter__(self) -> Iterator[Change]:
        if not self._made:
            self._made = list(map(self._change, self._settlement.attempt.deliveries))
        return iter(self._made)

    def _change(self, d: Delivery) -> Change:
        assert not isinstance(self._settlement.ending, Stop)
        result = self._settlement.ending[d.address]
        sent = Delivery(
            d.message, d.position, d.address, d.terms, _SENT, d.due_at, d.first_due_at, None, None,
            d.destination, None, _UNMARKED, d.doubts, d.pinned, d.attempts + 1, self._now, None,
            d.provider_id, result.reply, d.suppressed_until,
        )  # fmt: skip
        return Change(d, [Step(sent, _SENT, evidence(self._settlement, result))])
