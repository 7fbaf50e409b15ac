"""An attempt: what a worker claims, what it gives a transport, and what it reports back."""

import hashlib
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, Protocol

from postroom.model.delivery import Delivery, Mark, MessageMeta, Step
from postroom.model.dsn import DsnRequest
from postroom.model.message import Message, OnUnknown
from postroom.model.provider import ProviderEvent, Reference
from postroom.model.repeats import RepeatTerms, SafeCopy
from postroom.model.results import Result
from postroom.model.values import Instant, Rate, Span, read_only

EVERYWHERE = "*"
"""The name under which an operator pauses all destinations."""


class SenderRewriter(Protocol):
    """Makes and reads SRS addresses, with the secret that the store keeps."""

    def rewrite(self, sender: str, domain: str, give_up: Span) -> str | None:
        """The sender's address in `domain`. None if that domain's name leaves no room for one."""

    def reverse(self, address: str, at: Instant) -> str | None:
        """Where a bounce to it goes, or None if it was not a valid address of ours at that time."""


@dataclass(frozen=True, slots=True)
class FollowUpCause:
    """The steps of one message that call for forwards or a bounce, and that message's content."""

    steps: Sequence[Step]
    trace: bytes
    body: bytes | None = field(repr=False)
    now: Instant
    srs: SenderRewriter


@dataclass(frozen=True, slots=True)
class DeliveryPolicy:
    """The retry policy and the other settings by which the store moves a worker's deliveries."""

    retry_min: Span
    retry_max: Span
    give_up: Span
    max_attempts: int | None
    lease: Span
    on_unknown: OnUnknown
    retry_rejected: bool
    queue_of: Callable[[Delivery], str]
    random: Callable[[], float]
    follow_up: Callable[[FollowUpCause], list[Message]]
    """Writes the forwards, bounces and delay warnings that are to commit with a move."""
    give_up_by_domain: Mapping[str, Span] = field(default_factory=dict)
    is_governed: Callable[[Delivery], bool] = lambda delivery: True
    """Whether the suppression list applies to a delivery."""
    suppress_for: Span | Literal["auto"] | None = "auto"
    """None is for ever."""
    warn_after: Span = 0
    """0 is never."""
    return_path: Callable[[Delivery, str], str | None] | None = None
    """Gives a delivery its own envelope sender (VERP) at a destination, if it is to have one."""


@dataclass(frozen=True, slots=True)
class Pause:
    """A destination that gets no mail: held by an operator, paused by failures, or both."""

    destination: str
    held: bool = False
    probe_at: Instant | None = None
    """When one mail may test it. None unless failures have paused it."""
    failures: int = 0
    flagged: bool = False
    """It refuses our account, so someone must act."""
    reason: str | None = None
    revision: str | None = None
    """A hash of the route's settings when it failed. Changed settings are tried at once."""


@dataclass(frozen=True, slots=True)
class Slowdown:
    """A destination or a family that has throttled us, and whose attempts are spaced out."""

    destination: str
    reason: str
    since: Instant
    throttled_at: Instant
    """When it last throttled us."""
    refusals: int
    """How many times in a row it has. While there are any, one mail at a time tests it."""
    gap: Span
    """The time from one attempt to the next."""
    next_at: Instant
    kept_until: Instant


@dataclass(frozen=True, slots=True)
class QueueSnapshot:
    """What there is to do, as far as the store knows."""

    queues: Mapping[str, Instant]
    """The queues that hold mail, each with its earliest due time."""
    pauses: Mapping[str, Pause]
    throttled: Mapping[str, Instant]
    """Meters that have used up their rate, and when they have room again."""
    review_at: Instant | None
    slowdowns: Mapping[str, Slowdown] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class ConnectionShare:
    """A worker's use of a destination whose connections are limited across processes."""

    limit: int
    busy: int
    open: int
    pool: str | None = None
    """The name under which they are counted, if it is not the destination's."""


@dataclass(frozen=True, slots=True)
class ClaimRequest:
    """A worker's request for up to `count` attempts from one queue."""

    worker: str
    queue: str
    destination: str
    count: int
    marks: int = 0
    """How many of them may be marked at once, since a connection is idle for each."""
    has_can_send: bool = False
    revision: str | None = None
    rate: Rate | None = None
    share: ConnectionShare | None = None
    due_by: Instant | None = None
    """Leave mail that fell due later than this."""
    only: str | None = None
    """Take only the message with this id, even while it is reserved for its sender."""
    meter: str | None = None
    """The name under which `rate` is counted, if it is not the destination's."""
    slowdown: str | None = None
    """The name under which the destination is thought to be slowed."""


def token_suffix(worker: str) -> str:
    """How all of a worker's tokens end, so that its leases can be found once it is dead."""
    return f".{zlib.crc32(worker.encode()):08x}"


class StoredBody:
    """A mail's bytes. Those from the store are checked at first use, outside any transaction."""

    __slots__ = ("_data", "_sha256", "_trace")

    def __init__(
        self, data: bytes | None, sha256: bytes | None = None, trace: bytes | None = None
    ) -> None:
        self._data, self._sha256, self._trace = data, sha256, trace

    def verified(self) -> bytes | None:
        """The mail with our trace headers, or None if it is not here or does not match its hash."""
        if self._data is not None and self._sha256 is not None:
            is_sound = hashlib.sha256(self._data).digest() == self._sha256
            self._data, self._sha256 = self._data if is_sound else None, None
        if self._data is not None and self._trace:
            self._data, self._trace = self._trace + self._data, None
        return self._data


@dataclass(slots=True)
class Attempt:
    """A lease on deliveries that share a message and a destination."""

    token: str
    queue: str
    destination: str
    deliveries: list[Delivery]
    size: int = 0
    body: StoredBody = field(default=StoredBody(None), repr=False)
    """The mail, if it is small. If this gives no bytes, `Store.content` may."""
    tags: Mapping[str, str] | None = None
    probe: bool = False
    """It tests a destination that is paused."""
    return_path: str | None = None
    """It replaces the envelope sender."""
    stop: "Stop | None" = None
    """Set if its recipients are suppressed or have unsubscribed, so that nothing is to be sent."""
    unsubscribe_key: bytes | None = field(default=None, repr=False)
    """For mail with a topic, which has one recipient in each attempt."""
    repeat_terms: RepeatTerms | None = None
    """Set at the claim for a repeat, and at the final dot for a first attempt that may have one."""
    slowdown: Slowdown | None = None
    """The slowdown that the attempt was claimed under, as it stood before the claim."""

    @property
    def meta(self) -> MessageMeta:
        return self.deliveries[0].meta

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier attempt may have delivered the mail already."""
        return any(each.unconfirmed for each in self.deliveries)

    @property
    def is_marked(self) -> bool:
        """Whether the claim wrote the mark too, even if that has been withdrawn since."""
        return self.deliveries[0].mark is not Mark.NONE


@dataclass(frozen=True, slots=True)
class MarkRequest:
    attempt: Attempt
    recipients: frozenset[str]
    repeat_safe: bool = False


class Stop(Enum):
    """Why an attempt ended with nothing sent, and with no answer from the other side."""

    INTERRUPTED = auto()
    SUPERSEDED = auto()
    SUPPRESSED = auto()
    UNSUBSCRIBED = auto()
    CAN_SEND_FAILED = auto()
    DAMAGED = auto()
    SERVER_CHANGED = auto()
    MAIL_CHANGED = auto()
    """These two call off a repeat, which might have left a second copy."""


class Retry(Enum):
    """What a deferral costs when the fault lies with the destination."""

    BACK_OFF = auto()
    """An attempt is spent, and the mail waits."""
    AT_ONCE = auto()
    """Nothing: the mail keeps its place, for another connection or the next route."""
    AFTER_PAUSE = auto()
    """Nothing: the mail waits for the pause to end."""
    LATER = auto()
    """Nothing, but it stands aside for a while, so that other mail can test the destination."""


@dataclass(frozen=True, slots=True)
class Backoff:
    """Pauses the attempt's destination until a probe gets through."""

    reason: str
    flagged: bool
    revision: str
    wait: Span | None = None
    """How long to leave the destination alone, if not for the usual time."""
    is_tentative: bool = False
    """The refusal may be about the one mail, and not about the destination."""
    is_repeat: bool = False
    """That mail has met it before, so it is no new evidence."""


@dataclass(frozen=True, slots=True)
class Throttling:
    """Slows the attempt's destination down, with the rest of its family."""

    group: str
    reason: str
    is_repeat: bool = False
    """The mail has had this reply before, so it may be about that mail alone."""


@dataclass(frozen=True, slots=True)
class Spare:
    """The queue for the routes in an attempt's list that its mail has not tried yet."""

    queue: str | None
    is_open: bool
    queue_if_unsupported: str | None
    """For mail that this route cannot carry. It may go back to a route that deferred it."""


@read_only
class DeliveryResult:
    """How an attempt ended. A probe that has results and no back-off reopens its destination."""

    attempt: Attempt
    results: Mapping[str, Result] | Stop
    retry: Retry = Retry.BACK_OFF
    backoff: Backoff | None = None
    spare: Spare = Spare(None, False, None)
    is_relay: bool = False
    revision: str = ""
    """These three describe the destination, and are set only if some recipient failed."""
    throttling: Throttling | None = None


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """A worker's sign of life, which renews all that it holds."""

    worker: str
    tokens: frozenset[str] = frozenset()
    connections: Mapping[str, int] | None = field(default_factory=dict)
    """By destination, for those whose connections are limited. None leaves them as they are."""
    serving: bool = False
    """The worker stays to take new mail, unlike a tick or a worker that is leaving."""


@dataclass(frozen=True, slots=True)
class JournalEntry:
    """What a send journal proves about one attempt."""

    message: int
    token: str
    results: Mapping[int, Result] | None
    """By the recipient's position. None if the mail never left."""


@dataclass(frozen=True, slots=True)
class Repeatable:
    """An attempt that has come to its final dot, and the terms on which it can be repeated."""

    message: int
    token: str
    terms: RepeatTerms


@dataclass(frozen=True, slots=True)
class DeadWorker:
    name: str
    entries: Sequence[JournalEntry | Repeatable]


@read_only
class OutgoingMessage:
    """One message, for the recipients of one attempt."""

    id: str
    sender: str
    """The envelope sender; empty for the null sender."""
    recipients: tuple[str, ...]
    raw: bytes = field(repr=False)
    """The whole mail. Every line ends in CRLF, the last one too."""
    created_at: Instant
    repeated: bool = False
    """An earlier attempt may have delivered this already."""
    token: str = ""
    """The attempt's own."""
    downgrade: Callable[[], bytes] | None = field(default=None, repr=False, compare=False)
    """Gives the mail in 7 bits, signed anew, and may block. None if `raw` must go as it is."""
    is_copy: bool = False
    """The recipients are mailboxes, and not local names."""
    is_report: bool = False
    """It is a report or digest of our own, about which no report is made."""
    tags: Mapping[str, str] | None = None
    secret: str = field(default="", repr=False)
    repeat_terms: RepeatTerms | None = None
    """Set for a repeat over SMTP, which must not leave on any other terms."""
    dsn: Mapping[str, DsnRequest] | None = None
    """For the recipients that have DSN parameters."""

    @property
    def reference(self) -> str:
        """For a provider to give back in its events. A repeated request has the same one."""
        return str(Reference.make(self.id, self.secret, self.token))

    def as_delivered(self) -> bytes:
        """With the Return-Path that final delivery adds (RFC 5321 §4.4)."""
        return f"Return-Path: <{self.sender}>\r\n".encode() + self.raw


class MarkRefusedError(Exception):
    """The mark was not written, so the mail must not leave."""


class OtherFamilyError(Exception):
    """The domain's MX puts it under other limits than it was claimed under. Nothing was sent."""


class UnsafeRepeatError(Exception):
    """A repeat does not meet its terms. Nothing has been sent."""

    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class CommitToSend(Protocol):
    async def __call__(
        self, recipients: Sequence[str], /, *, repeat_safe: bool | SafeCopy = False
    ) -> None:
        """Returns once the mark for these recipients is on disk, or raises MarkRefusedError.

        `repeat_safe` says that delivering the same message twice leaves one copy. A `SafeCopy`
        says so only of those bytes, at that server, for a time.
        """


class Notes(Protocol):
    """Texts that a transport keeps across restarts and shares with other processes.

    Either call may raise Unavailable.
    """

    async def get(self, name: str) -> str | None:
        """The text that was put last, unless its time is over."""

    async def put(self, name: str, text: str, seconds: int) -> None: ...


class Transport(Protocol):
    """Makes one attempt and never retries."""

    @property
    def open_connections(self) -> int:
        """Connections that the other side sees now, idle ones included."""

    async def deliver(
        self, outgoing: OutgoingMessage, commit_to_send: CommitToSend
    ) -> Mapping[str, Result]:
        """Returns a result for every recipient.

        It awaits `commit_to_send` just before the step that cannot be taken back, and again for
        another host only if that step never came.
        If that raises, or the call is cancelled before it, nothing may leave, and the exception
        passes through. Any result but UNKNOWN is a promise about whether the mail left.
        """

    async def close(self) -> None:
        """Ends idle connections. It is called when no attempt is running."""


class NoConnections:
    """The part of `Transport` for those that never connect."""

    open_connections = 0

    async def close(self) -> None:
        """Nothing is held open."""


class LookupFailedError(Exception):
    """The provider could not be searched. The text is ours, and goes into the timeline."""


class Searchable(Protocol):
    """The transport of a provider that `is_searchable`."""

    async def look_up(self, reference: str) -> ProviderEvent | None:
        """What the provider has under our reference, or None. May raise LookupFailedError."""
