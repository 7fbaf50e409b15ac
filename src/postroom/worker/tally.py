"""Counts the recipients of one pass, each once, by how it left them."""

from collections import Counter

from postroom.model.delivery import Delivery
from postroom.model.event_types import DEFERRED
from postroom.model.receipt import TickReport
from postroom.model.status import Status

_ENDS: dict[str, str] = {
    Status.SENT: "sent",
    DEFERRED: "deferred",
    Status.REJECTED: "rejected",
    Status.UNKNOWN: "unknown",
    **dict.fromkeys((Status.EXPIRED, Status.SUPERSEDED, Status.REFUSED), "other"),
}


class Tally:
    def __init__(self) -> None:
        self._final: Counter[str] = Counter()
        self._open: dict[tuple[int, int], str] = {}
        """The next route or a resend may yet bring these to another end."""

    def count(self, event: str, delivery: Delivery) -> None:
        end = _ENDS.get(event)
        if end in ("deferred", "unknown"):
            self._open[delivery.place] = end
        elif end is not None:
            self._open.pop(delivery.place, None)
            self._final[end] += 1

    def report(self) -> TickReport:
        return TickReport(**(self._final + Counter(self._open.values())))
