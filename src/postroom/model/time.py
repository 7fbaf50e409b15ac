"""Time inside Postroom is whole microseconds, which stores compare exactly and cheaply."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import TypeAlias, overload

Instant: TypeAlias = int
"""Microseconds since 1970 began, in UTC."""

Span: TypeAlias = int
"""A length of time in microseconds."""

Clock: TypeAlias = Callable[[], Instant]

SECOND: Span = 1_000_000
MINUTE: Span = 60 * SECOND

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `count` in any stretch of time as long as `period`."""

    count: int
    period: timedelta
    text: str
    """As the operator wrote it, for messages."""


def system_clock() -> Instant:
    return time.time_ns() // 1000


def to_span(length: timedelta) -> Span:
    return length // _MICROSECOND


def to_instant(moment: datetime) -> Instant:
    return (moment - _EPOCH) // _MICROSECOND


@overload
def to_datetime(instant: Instant) -> datetime: ...
@overload
def to_datetime(instant: Instant | None) -> datetime | None: ...
def to_datetime(instant: Instant | None) -> datetime | None:
    return None if instant is None else _EPOCH + instant * _MICROSECOND


def earliest(*instants: Instant | None) -> Instant | None:
    first = None
    for instant in instants:
        if instant is not None and (first is None or instant < first):
            first = instant
    return first
