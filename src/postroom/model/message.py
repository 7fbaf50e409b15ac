"""A mail in its three forms: as fields (`Email`), as bytes (`Composed`), and as a `Message`.

A message is the bytes together with who submitted them, and how they are to be sent.
"""

import hashlib
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum, StrEnum
from itertools import compress
from typing import Any, Protocol

from postroom.model.address import Address
from postroom.model.address_grammar import fold
from postroom.model.dsn import DsnRequest, Notify
from postroom.model.errors import InvalidInput, PolicyRefused, PostroomError
from postroom.model.values import Instant, Rate, plain, read_only, to_datetime


@dataclass(frozen=True, slots=True)
class Attachment:
    """A file in a mail. With a `content_id`, the HTML can show it as `cid:<content_id>`."""

    filename: str
    content: bytes | str = field(repr=False)
    content_type: str | None = None
    content_id: str | None = None


class Defect(StrEnum):
    """Why the fields that were read from a mail may not be all of it."""

    CHARSET = "charset"
    ENCODING = "encoding"
    STRUCTURE = "structure"
    LIMIT = "limit"

    def __repr__(self) -> str:
        return repr(self.value)

    @property
    def explanation(self) -> str:
        return {
            Defect.CHARSET: "some text is not valid in its charset, or that charset is unknown",
            Defect.ENCODING: "a transfer encoding is damaged or unknown",
            Defect.STRUCTURE: "its MIME structure is broken or cut short",
            Defect.LIMIT: "it has too many parts, levels or lines",
        }[self]


@dataclass(frozen=True, slots=True)
class Email:
    sender: Address | None
    to: tuple[Address, ...] = ()
    cc: tuple[Address, ...] = ()
    bcc: tuple[Address, ...] = ()
    reply_to: tuple[Address, ...] = ()
    subject: str = field(default="", repr=False)
    text: str | None = field(default=None, repr=False)
    html: str | None = field(default=None, repr=False)
    attachments: tuple[Attachment, ...] = ()
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    """The headers that no other field stands for."""
    defects: tuple[Defect, ...] = ()
    """Empty if the mail was decoded whole. Otherwise the other fields are the best reading."""


class Role(StrEnum):
    TO = "to"
    CC = "cc"
    BCC = "bcc"

    def __repr__(self) -> str:
        return repr(self.value)


@read_only
class Recipient:
    address: str
    roles: tuple[Role, ...]


@read_only
class Composed:
    """A mail's bytes, with its envelope."""

    raw: bytes = field(repr=False)
    sender: str
    """The envelope sender; empty for the null sender."""
    recipients: tuple[Recipient, ...]
    """Each address once."""
    subject: str | None = field(repr=False)
    message_id: str | None
    fingerprint: bytes
    """Equal for equal requests: Date, Message-ID and boundaries are no part of it.

    It may be left empty for mail that has no key, alone or with its batch.
    """
    people: bytes | None = field(default=None, repr=False)
    """The From, To, Cc and Bcc fields, for searching. With None, they are read from `raw` later."""
    sha256: bytes = field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Hashed here, so that no one has to wait for it under the store's write lock.
        object.__setattr__(self, "sha256", hashlib.sha256(self.raw).digest())


@dataclass(frozen=True, slots=True)
class DkimResult:
    domain: str
    selector: str
    result: str
    """pass, fail, neutral, policy, temperror or permerror (RFC 8601 §2.7.1)."""


@dataclass(frozen=True, slots=True)
class Authentication:
    """What SPF, DKIM and DMARC say about a mail that came from another server."""

    spf: str
    """An RFC 7208 §2.6 result, for the envelope sender or, if that is null, the HELO name."""
    dkim: tuple[DkimResult, ...]
    dmarc: str
    """none, pass, fail, temperror or permerror."""
    disposition: str
    """What the author's domain asks for this mail: none, quarantine or reject."""
    header: bytes
    """A whole Authentication-Results field (RFC 8601), with its last CRLF."""

    def to_dict(self) -> dict[str, object]:
        return {
            "spf": self.spf,
            "dkim": [
                {"domain": each.domain, "selector": each.selector, "result": each.result}
                for each in self.dkim
            ],
            "dmarc": self.dmarc,
            "disposition": self.disposition,
        }


@dataclass(frozen=True, slots=True)
class Record:
    """The application's record that a mail is about, and that its replies lead back to."""

    name: str = field(repr=False)
    """Such as "orders.1042": a bucket, and after the first dot an id."""
    extension: str | None = field(default=None, repr=False)
    """What follows the + in its reply address. None if the mail has no such address."""


@dataclass(frozen=True, slots=True)
class ReplyAttachment:
    """An attachment of a reply, without its content."""

    filename: str
    content_type: str
    size: int


@dataclass(frozen=True, slots=True, repr=False)
class IncomingReply:
    """A person's answer to mail about a record."""

    id: str
    """The same however often, and by whichever way, this reply is read."""
    extension: str
    source_id: str
    """The mail's id in the mailbox or, if it came by SMTP, in the store."""
    sender: str
    """The address in From. Anyone can write any address there."""
    message_id: str | None
    in_reply_to: tuple[str, ...]
    references: tuple[str, ...]
    automatic: bool
    subject: str
    text: str
    full_text: str
    truncated: bool
    attachments: tuple[ReplyAttachment, ...]
    received_at: Instant
    defects: tuple[Defect, ...] = ()

    def facts(self, sender_matches: bool) -> dict[str, Any]:
        """The fields that the reply's event and its message on the stream share."""
        return {
            "from": self.sender,
            "sender_matches": sender_matches,
            "automatic": self.automatic,
            "message_id": self.message_id,
            "in_reply_to": list(self.in_reply_to),
            "references": list(self.references),
            "subject": self.subject,
            "text": self.text,
            "full_text": self.full_text,
            "truncated": self.truncated,
            **({"defects": list(map(str, self.defects))} if self.defects else {}),
            "attachments": plain(self.attachments),
            "received_at": plain(to_datetime(self.received_at)),
            "source_id": self.source_id,
        }


@dataclass(frozen=True, slots=True)
class ReplyMatch:
    """What a reply turned out to be about."""

    record: str = field(repr=False)
    account: str | None
    sender_matches: bool
    recorded_id: str | None = None
    """The id of the reply's event, if it had one already."""


class NotYetError(PostroomError):
    """A reply or a report cannot be taken just now, and must be offered again."""


class StillSendingError(NotYetError):
    """It has come before the attempt's own result, which is no cause for alarm."""


class ReplyTaker(Protocol):
    async def take(self, raw: bytes, address: str, source_id: str, received_at: Instant) -> bool:
        """Records and publishes a reply, and is safe to repeat. False if it is about no record.

        It raises NotYetError or Unavailable unless both have been acknowledged.
        """


class Source(StrEnum):
    """The way by which a mail came in."""

    LIBRARY = "library"
    CLI = "cli"
    HTTP = "http"
    SMTP = "smtp"
    SENDMAIL = "sendmail"
    DJANGO = "django"
    NATS = "nats"
    MAILBOX = "mailbox"
    """A reply that was read from a mailbox elsewhere."""
    FORWARD = "forward"
    COPY = "copy"
    """For a rule's mailboxes that did not take the mail together with the rest of that rule."""
    REPORT = "report"

    @property
    def gives_receipt(self) -> bool:
        """Whether the sender can look the mail up later, and so can see that it is held."""
        return self in _WITH_RECEIPT

    @property
    def is_for_people(self) -> bool:
        """Its senders expect a mail server, which tries every address and bounces what fails."""
        return self in (Source.SMTP, Source.SENDMAIL)


_WITH_RECEIPT = frozenset({Source.LIBRARY, Source.CLI, Source.HTTP})


class Priority(IntEnum):
    """Lower goes first."""

    HIGH = 0
    NORMAL = 1
    LOW = 2


class OnUnknown(StrEnum):
    AUTO = "auto"
    HOLD = "hold"
    RESEND = "resend"
    RETRY = "retry"


@dataclass(frozen=True, slots=True)
class Provenance:
    """Who submitted a mail, and by which way."""

    source: Source
    account: str | None = None
    """None is the process itself."""
    authenticated: bool = True
    internal: bool = False
    """Postroom's own forward, copy, report or digest."""
    spf: str | None = None
    """The SPF result for the envelope sender, if it was checked."""

    @property
    def is_digest(self) -> bool:
        """A digest, or a forward of one. All other internal mail has a stranger's words in it."""
        return self.internal and self.authenticated

    @property
    def is_vouched_for(self) -> bool:
        """Whether we may sign it. A forward is a stranger's words, even when a user sent it."""
        return self.authenticated or self.source is Source.REPORT


QUARANTINE_TAG = "quarantined"


@dataclass(frozen=True, slots=True)
class FilterNote:
    filter: str
    """Its address, as in `smtp.milters`."""
    text: str


@dataclass(frozen=True, slots=True)
class Filtered:
    """What mail filters have decided, and what the mail was before they changed it."""

    sha256: bytes
    sender: str
    """The hash and sender as submitted. Duplicate suppression and account checks use these."""
    refusal: PolicyRefused | None = None
    """A filter's refusal. It is raised only if the mail is not a duplicate."""
    discarded: Mapping[str, FilterNote] = field(default_factory=dict)
    """The recipients that are recorded, but get no mail."""
    quarantine: FilterNote | None = None
    """Why the other recipients are held."""
    forwarded: Collection[str] = ()
    """Outside addresses that a filter added to a stranger's mail. They get it as a forward."""
    follow_ups: Sequence["Message"] = ()
    """That forward, or a report on refused recipients. They are recorded if the mail is new."""


@dataclass(slots=True)
class Message:
    """A mail on its way from `Submitter`, which fills it in, to the store."""

    id: str
    content: Composed
    provenance: Provenance
    due_at: Instant
    """When workers may first take it."""
    key: str | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    priority: Priority = Priority.NORMAL
    sensitive: bool = False
    needs_can_send: bool = False
    """Only a worker that has `can_send` may claim it."""
    on_unknown: OnUnknown = OnUnknown.AUTO
    send_at: Instant | None = None
    send_before: Instant | None = None
    trace: bytes = b""
    """The headers that we added. They go before the content, and are no part of its hash."""
    authors: tuple[str, ...] = ()
    """The addresses in From, where an account's senders must be checked against them."""
    came_with_id: bool = False
    """Its Message-ID is the sender's."""
    is_repeat: bool = False
    """The SMTP client says that it has sent this before, and missed our answer."""
    checks: dict[str, object] | None = None
    """The SPF, DKIM and DMARC results in full."""
    record: Record | None = None
    topic: str | None = None
    template: tuple[str, int] | None = None
    """The name and the version of the template that it was rendered from."""
    refusal: PolicyRefused | InvalidInput | None = None
    """The policy's refusal, or its template's. It counts only if the key turns out to be new."""
    queues: Sequence[str] = ()
    """For each recipient, the queue that it joins if it is due. If empty, a worker routes it."""
    inbound: Collection[str] = ()
    """The recipients in local and backup domains, whom no quota governs."""
    filtered: Filtered | None = None
    dsn: DsnRequest | None = None
    """The DSN parameters of every recipient that has none of its own."""
    recipient_dsn: Mapping[str, DsnRequest] | None = None
    """By folded address."""

    def dsn_for(self, address: str) -> DsnRequest | None:
        request = (
            self.recipient_dsn.get(fold(address), self.dsn) if self.recipient_dsn else self.dsn
        )
        if request is not None and self.provenance.spf == "fail":
            # The sender is forged, so neither we nor the next server may write to it of success.
            return request.without(Notify.SUCCESS)
        return request

    @property
    def as_submitted(self) -> Filtered | Composed:
        """The value whose `sha256` and `sender` are those from before any filter."""
        return self.filtered or self.content

    @property
    def is_stopped_by_filter(self) -> bool:
        """Whether a filter has refused it, or left it no recipient."""
        filtered = self.filtered
        return filtered is not None and (
            filtered.refusal is not None or len(filtered.discarded) == len(self.content.recipients)
        )

    def outbound(self) -> list[str]:
        return [to.address for to in self.content.recipients if to.address not in self.inbound]

    def without(self, addresses: Collection[str]) -> "Message":
        keep = [to.address not in addresses for to in self.content.recipients]
        fewer = replace(self.content, recipients=tuple(compress(self.content.recipients, keep)))
        return replace(self, content=fewer, queues=list(compress(self.queues, keep)))

    @property
    def is_deduplicated(self) -> bool:
        """Whether the same bytes again are a client's repeat, and not a second mail."""
        return self.came_with_id and self.key is None and self.provenance.source is Source.SMTP


ANY_SENDER = "*"
ACCOUNT_NAME = re.compile(r"[a-z0-9][a-z0-9._+@-]{0,63}")
DOVECOT_PREFIX = "dovecot:"
"""Before a user's name, it makes the `account` of that user's mail. No account has such a name."""


def dovecot_user(account: str | None) -> str | None:
    """The user whom this stands for, if it is no account but a login that Dovecot has checked."""
    if account is None or not account.startswith(DOVECOT_PREFIX):
        return None
    return account.removeprefix(DOVECOT_PREFIX)


class Grant(StrEnum):
    SEND = "send"
    """Send, and read, cancel or reschedule its own mail."""
    READ = "read"
    """See all mail."""
    OPERATE = "operate"
    """See and change all mail, and pause, resume or flush the queue."""
    METRICS = "metrics"
    """Read /metrics, and nothing else."""


MAIL_GRANTS = (Grant.READ, Grant.SEND, Grant.OPERATE)
"""An account that has none of these sees no mail, not even its own."""


@dataclass(frozen=True, slots=True)
class Account:
    """Someone other than the process itself who may submit mail, look at it, or change it."""

    name: str
    token_hash: bytes = field(repr=False)
    senders: tuple[str, ...]
    """Folded addresses, @domains, or ANY_SENDER."""
    grants: tuple[Grant, ...]
    limit: Rate | None
    disabled: bool
    created_at: Instant
    networks: tuple[str, ...] = ()
    """The IP addresses and ranges whose clients act as this account on the submission ports."""

    def to_dict(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "senders": list(self.senders),
            "grants": plain(self.grants),
            "networks": list(self.networks),
            "limit": self.limit.text if self.limit else None,
            "disabled": self.disabled,
            "created_at": plain(to_datetime(self.created_at)),
        }


def new_id(now: Instant) -> str:
    """A version 7 UUID (RFC 9562 §5.7). It starts with the time, so the index grows at its end."""
    random = os.urandom(10).hex()
    time = f"{now // 1000 % 2**48:012x}"
    variant = "89ab"[int(random[3], 16) % 4]
    return f"{time[:8]}-{time[8:]}-7{random[:3]}-{variant}{random[4:7]}-{random[8:]}"


def time_of_id(id: str) -> Instant:
    """When `new_id` made it, to the millisecond."""
    return int(id[:8] + id[9:13], 16) * 1000
