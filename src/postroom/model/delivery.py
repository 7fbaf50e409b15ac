"""One message for one recipient: its states, and the moves between them."""

from dataclasses import dataclass, fields
from enum import IntEnum, StrEnum
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from postroom.model.dsn import Action, DsnRequest, Notify
from postroom.model.message import OnUnknown, Provenance, Source
from postroom.model.repeats import RepeatTerms
from postroom.model.results import Reply, SuppressionReason
from postroom.model.values import Instant, read_only


class Status(StrEnum):
    QUEUED = "queued"
    SENDING = "sending"
    SENT = "sent"
    UNKNOWN = "unknown"
    REJECTED = "rejected"
    BOUNCED = "bounced"
    CANCELLED = "cancelled"
    EXPIRED = "expired"
    SUPERSEDED = "superseded"
    REFUSED = "refused"
    PARTIAL = "partial"
    """Only a whole receipt is partial: some of its recipients were sent to, and some not."""

    def __repr__(self) -> str:
        return repr(self.value)


DELIVERY_STATUSES: tuple[Status, ...] = tuple(each for each in Status if each is not Status.PARTIAL)

OPEN = (Status.SENDING, Status.QUEUED, Status.UNKNOWN)
"""The statuses that are not final, in the order in which they speak for a whole receipt."""


@dataclass(frozen=True, slots=True)
class Transition:
    source: Status | None
    """None for a delivery that is being recorded."""
    target: Status
    when: str


TRANSITIONS = (
    Transition(None, Status.QUEUED, "accepted"),
    Transition(None, Status.REFUSED, "over the per-recipient cap, suppressed or unsubscribed"),
    Transition(Status.QUEUED, Status.SENDING, "claimed by a worker"),
    Transition(Status.QUEUED, Status.CANCELLED, "withdrawn, or discarded by a filter"),
    Transition(Status.QUEUED, Status.EXPIRED, "send_before passed"),
    Transition(Status.QUEUED, Status.REJECTED, "give_up passed while paused or without a route"),
    Transition(
        Status.QUEUED,
        Status.SENT,
        "an earlier attempt's late answer, a report or a reply; or a filter's forward",
    ),
    Transition(Status.QUEUED, Status.UNKNOWN, "would end while maybe_sent, or was restored"),
    Transition(Status.SENDING, Status.QUEUED, "deferred, or the lease ran out before the mark"),
    Transition(Status.SENDING, Status.SENT, "accepted, or a provider's event says so"),
    Transition(Status.SENDING, Status.REJECTED, "refused for good, or out of time or attempts"),
    Transition(Status.SENDING, Status.UNKNOWN, "no answer after the mark, or was restored"),
    Transition(Status.SENDING, Status.SUPERSEDED, "can_send said no"),
    Transition(Status.SENDING, Status.EXPIRED, "send_before passed before the mark"),
    Transition(Status.SENDING, Status.REFUSED, "suppressed or unsubscribed before the mark"),
    Transition(Status.UNKNOWN, Status.SENT, "a late answer, a report, a reply, or an operator"),
    Transition(Status.UNKNOWN, Status.REJECTED, "a late answer"),
    Transition(Status.UNKNOWN, Status.QUEUED, "a late answer, on_unknown, or an operator"),
    Transition(Status.UNKNOWN, Status.CANCELLED, "an operator abandons it"),
    Transition(Status.UNKNOWN, Status.BOUNCED, "a failure report came back"),
    Transition(Status.SENT, Status.BOUNCED, "a failure report came back"),
    Transition(Status.REJECTED, Status.QUEUED, "an operator forces a retry"),
    Transition(Status.BOUNCED, Status.QUEUED, "an operator forces a retry"),
)

_ALLOWED = frozenset((move.source, move.target) for move in TRANSITIONS)


class IllegalTransitionError(RuntimeError):
    """A bug asked for a move that the table does not have. The store writes nothing."""


def check_transition(source: Status | None, target: Status) -> None:
    if source is not target and (source, target) not in _ALLOWED:
        raise IllegalTransitionError(f"a delivery cannot go from {source} to {target}")


# The events that tell of something other than a new status.
DEFERRED = "deferred"
DELAY_WARNING = "delay_warning"
LATE_ANSWER = "late_answer"
DUPLICATE = "duplicate"
COMPLAINED = "complained"
DELIVERED = "delivered"
"""A report says that sent mail has reached the recipient's own server."""
LOOKED_UP = "looked_up"
REPLIED = "replied"
UNSUBSCRIBED = "unsubscribed"
RECEIVED = "received"
"""It is not stored. It stands for the `sent` event of mail that is taken in here."""

EVENT_TYPES = (
    *(each.value for each in DELIVERY_STATUSES if each is not Status.SENDING),
    *(DEFERRED, DELAY_WARNING, LATE_ANSWER, DUPLICATE, COMPLAINED, REPLIED, UNSUBSCRIBED, RECEIVED),
    *(DELIVERED, LOOKED_UP),
)

OUTCOME_GROUPS: dict[str, tuple[str, ...]] = {
    "sent": (Status.SENT,),
    "received": (RECEIVED,),
    "deferred": (DEFERRED,),
    "rejected": (Status.REJECTED,),
    "bounced": (Status.BOUNCED,),
    "unknown": (Status.UNKNOWN,),
    "withheld": (Status.REFUSED, Status.EXPIRED, Status.SUPERSEDED, Status.CANCELLED),
    "failed": (Status.REJECTED, Status.BOUNCED),
}
"""The outcomes by which mail is counted and found, each with its types of event."""

WEBHOOK_TYPES = (
    "email.scheduled",
    "email.sent",
    "email.delivered",
    "email.delivery_delayed",
    "email.bounced",
    "email.complained",
    "email.failed",
    "email.suppressed",
    "email.canceled",
    "email.unknown",
    "email.unsubscribed",
    "email.received",
    "reply.received",
)


NO_ROUTE = "(no route)"
"""How the name of a queue begins if the settings send its mail nowhere."""
HELD = "(held)"
"""The same for mail whose account is disabled, or whose only possible route is gone."""
REPORTS = "reports"
"""The queue and the destination of the mail that comes to return paths."""
REPLIES = "replies"
"""The same for the mail that comes to reply addresses."""


class Backlog(StrEnum):
    """A part of the queue."""

    DUE = "due"
    WAITING = "waiting"
    """Due or deferred, but not scheduled for later."""
    LATE = "late"
    """Deferred, and first due over an hour ago."""
    UNTRIED = "untried"
    """First due over an hour ago, and without an attempt."""
    HELD = "held"
    """Its account is disabled or gone."""
    STRANDED = "stranded"
    """It must be repeated on a route that is no longer set."""
    UNROUTED = "unrouted"
    QUARANTINED = "quarantined"


class Mark(IntEnum):
    """Whether the running attempt may have sent its final dot, and so may have delivered."""

    NONE = 0
    SET = 1
    REPEAT_SAFE = 2
    """Set, by a transport that leaves one copy however often it is repeated."""


class Reason(StrEnum):
    """Why a delivery stands as it does, where a server's reply is not the whole story."""

    PER_RECIPIENT = "per_recipient"
    SUPPRESSED = "suppressed"
    UNSUBSCRIBED = "unsubscribed"
    NO_ROUTE = "no_route"
    PAUSED = "paused"
    ROUTE_REFUSED = "route_refused"
    GIVE_UP = "give_up"
    MAX_ATTEMPTS = "max_attempts"
    SEND_BEFORE = "send_before"
    CAN_SEND = "can_send"
    CAN_SEND_FAILED = "can_send_failed"
    DAMAGED = "damaged"
    NO_ANSWER = "no_answer"
    LEASE_EXPIRED = "lease_expired"
    RESTORED = "restored"
    COPIED = "copied"
    REJECTED = "rejected"
    CANCELLED = "cancelled"
    ABANDONED = "abandoned"
    RESOLVED = "resolved"
    DROPPED = "dropped"
    FORWARDED = "forwarded"
    REPORT = "report"
    NOT_A_REPORT = "not_a_report"
    REPLY = "reply"
    QUARANTINED = "quarantined"
    DISCARDED = "discarded"


@read_only
class MessageMeta:
    """The facts about a message that are needed to decide on its deliveries."""

    id: str
    sender: str
    provenance: Provenance
    sensitive: bool
    on_unknown: OnUnknown
    created_at: Instant
    send_before: Instant | None
    suspended: bool = False
    """Its account is disabled or gone."""
    secret: str = ""
    """Proves that a return path is one of this mail's."""
    topic: str | None = None
    message_id: str | None = None

    @property
    def gets_reports(self) -> bool:
        """A sender without a receipt learns of failure by mail. A null sender never does."""
        provenance = self.provenance
        # A report has a sender only for a smarthost or a provider. A report on it could loop.
        is_own = provenance.is_digest or provenance.source is Source.REPORT
        return bool(self.sender) and not (provenance.source.gives_receipt or is_own)


@dataclass(slots=True)
class Delivery:
    """Only leasing changes one in place. Every other move makes a copy."""

    message: int
    """The message's number in the store."""
    position: int
    address: str
    meta: MessageMeta
    status: Status
    due_at: Instant
    first_due_at: Instant
    """`give_up` counts from here."""
    review_at: Instant | None
    """When time alone changes something: it falls due, expires, or its lease runs out."""
    queue: str | None = None
    """The queue that it waits in while it is due. There is one for each list of destinations."""
    destination: str | None = None
    """Where the latest attempt went."""
    token: str | None = None
    """The attempt that holds the lease."""
    mark: Mark = Mark.NONE
    unconfirmed: tuple[str, ...] = ()
    """The tokens of attempts that may have delivered it, but got no answer."""
    same_route: bool = False
    """It awaits an idempotent retry, which is harmless only at the same destination."""
    attempts: int = 0
    last_attempt_at: Instant | None = None
    reason: str | None = None
    provider_id: str | None = None
    reply: Reply | None = None
    suppressed_until: Instant | None = None
    """Until when the suppression list bars the address for this mail, as of loading."""
    has_unsubscribed: bool = False
    """From this mail's topic, as of loading."""
    repeat_terms: RepeatTerms | None = None
    """The terms for repeating one SMTP attempt. They hold only for that attempt and its repeats."""
    dsn: DsnRequest | None = None

    def copy(self) -> "Delivery":
        """Several times as fast as `replace`, for the moves that every mail makes."""
        return Delivery(*_fields_of(self))

    def wants(self, occasion: Notify) -> bool:
        """Whether its sender is to get a report by mail on this occasion."""
        is_asked = occasion is not Notify.SUCCESS if self.dsn is None else self.dsn.wants(occasion)
        return is_asked and self.meta.gets_reports

    @property
    def is_quarantined(self) -> bool:
        return self.reason == Reason.QUARANTINED

    @property
    def place(self) -> tuple[int, int]:
        return self.message, self.position


_fields_of = attrgetter(*(each.name for each in fields(Delivery)))


class Step(NamedTuple):
    """A delivery after one move, and the event that tells of the move, if any does."""

    delivery: Delivery
    event: str | None = None
    details: dict[str, object] | None = None
    forwards: tuple[str, ...] = ()
    report: bool = False
    """Forwards, and a report to the sender, are new mail that commits with this move."""
    suppress: SuppressionReason | None = None
    """The move is evidence that the address should get no more mail."""
    warn: bool = False
    """The sender is due a warning that the mail is late."""
    copies: tuple[str, ...] = ()
    """Mailboxes that get the mail as a new one, which commits with this move."""
    accounts: tuple[str, ...] = ()
    """Accounts that may read the mail from now on."""
    notice: Action | None = None
    """The sender has asked to hear of this success, or of this delay at a later server."""

    @property
    def makes_mail(self) -> bool:
        return self.report or bool(self.forwards or self.copies or self.notice)


class Change(NamedTuple):
    """The moves that one transaction makes on one delivery."""

    before: Delivery
    steps: list[Step]

    @property
    def after(self) -> Delivery:
        return self.steps[-1].delivery


Steps: TypeAlias = list[Step]
