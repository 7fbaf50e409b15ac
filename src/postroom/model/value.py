"""A cheaper frozen dataclass, for the private values of which each mail makes dozens."""

from dataclasses import dataclass, field
from functools import cache
from operator import attrgetter
from typing import TYPE_CHECKING, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def value(cls: type[T]) -> type[T]:
    """Only mypy refuses a change to it: freezing it at run time makes it five times as costly."""
    return dataclass(slots=True, unsafe_hash=True)(cls)


if TYPE_CHECKING:
    from dataclasses import replace as changed
else:

    def changed(original: T, /, **changes: object) -> T:
        """`dataclasses.replace` without its costly checks, for a value of two or more fields."""
        kind = type(original)
        copy = kind(*_fields_of(kind)(original))
        for name, new in changes.items():
            setattr(copy, name, new)
        return copy

    @cache
    def _fields_of(kind: type) -> attrgetter:
        return attrgetter(*kind.__match_args__)


__all__ = ["changed", "value"]
