"""Small values that every package uses: times, and the JSON form.

Time inside Postroom is whole microseconds, which stores compare exactly and cheaply.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import UTC, datetime, timedelta
from enum import Enum
from typing import Any, TypeAlias, TypeVar, dataclass_transform, overload

Instant: TypeAlias = int
"""Microseconds since 1970 began, in UTC."""

Span: TypeAlias = int
"""A length of time in microseconds."""

Clock: TypeAlias = Callable[[], Instant]

SECOND: Span = 1_000_000
MINUTE: Span = 60 * SECOND
HOUR: Span = 60 * MINUTE
DAY: Span = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def read_only(cls: type[T]) -> type[T]:
    """A frozen dataclass, for an internal class that is made for every mail.

    Only mypy forbids changes to it, since the guard at run time makes each field slow to set.
    """
    return dataclass(slots=True, unsafe_hash=True)(cls)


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


def plain(value: Any) -> Any:
    """A value as it appears in JSON: on the command line, over HTTP and in webhooks."""
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return value.value if isinstance(value, Enum) else value


class JsonForm:
    __slots__ = ()

    def to_dict(self) -> dict[str, Any]:
        """The JSON form, ready for `json.dumps`."""
        form: dict[str, Any] = plain(self)
        return form
