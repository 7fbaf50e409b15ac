"""How an attempt ends for one recipient, and the evidence for it."""

from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import Enum, StrEnum, auto

from postroom.model.text import printable
from postroom.model.values import read_only

SENDER_REFUSED = "sender_refused"
"""The code of a deferral that lasts until someone has the sender verified."""
UNSUPPORTED = "unsupported"
"""The code by which a transport says that it cannot carry this kind of mail."""
MISCONFIGURED = "4.3.5"
"""RFC 3463 §3.4. Without a code, it is the status of a failure that lies in our own settings."""


class SuppressionReason(StrEnum):
    BAD_ADDRESS = "bad_address"
    COMPLAINT = "complaint"
    OPERATOR = "operator"

    def __repr__(self) -> str:
        return repr(self.value)


class ReportKind(StrEnum):
    """What a bounce or a complaint says. The most serious comes first."""

    COMPLAINT = "complaint"
    BAD_ADDRESS = "bad_address"
    """The mailbox or its domain does not exist."""
    FAILED = "failed"
    DELAYED = "delayed"
    DELIVERED = "delivered"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, slots=True)
class Report:
    """What a bounce or a complaint says of one recipient."""

    recipient: str | None
    """The recipient that it names. Anyone can write any address here."""
    status: str | None
    """The enhanced status code of RFC 3463, such as "5.1.1"."""
    text: str
    kind: ReportKind
    action: str | None = field(default=None, compare=False)
    """Which success a delivery status notification tells of: delivered, relayed or expanded."""


@dataclass(frozen=True, slots=True)
class MailedReport:
    """A bounce or a complaint from a mailbox, with the clues to the mail that it is about."""

    id: str
    """The same however often, and from whichever folder, it is read."""
    own_ids: tuple[str, ...]
    """Its own Message-ID, and any that a server has replaced by that one."""
    return_paths: tuple[str, ...]
    """The addresses that may have been that mail's envelope sender."""
    about_ids: tuple[str, ...]
    """That mail's Message-ID, and any that a server has replaced by that one."""
    reports: tuple[Report, ...]


class Outcome(Enum):
    ACCEPTED = auto()
    DEFERRED = auto()
    REJECTED = auto()
    UNKNOWN = auto()


class Scope(Enum):
    """What a failure is about."""

    RECIPIENT = auto()
    """An answer about this recipient or this mail. The server itself is well."""
    TRANSACTION = auto()
    """A 421, or a connection lost after the greeting. Another host may do better."""
    DESTINATION = auto()
    """No usable connection: connect, greeting, EHLO or required TLS failed."""
    SENDER = auto()
    """The relay refuses some or all of this sender's mail, until someone has that fixed."""
    CONNECTIONS = auto()
    """The server allows fewer connections at once than we have opened."""
    ROUTE = auto()
    """The relay refuses our own account, so no mail can pass until that changes."""
    OVERFLOW = auto()
    """The transaction had room for no more recipients. Another can follow at once."""
    RATE = auto()
    """The server is throttling us: it wants less mail, whoever that is for."""


class Phase(StrEnum):
    """How far an attempt had come."""

    CONNECT = "connect"
    GREETING = "greeting"
    EHLO = "ehlo"
    TLS = "tls"
    AUTH = "auth"
    MAIL = "mail"
    RCPT = "rcpt"
    DATA = "data"
    """From the DATA command until just before the final dot."""
    END_OF_DATA = "end_of_data"
    TRANSPORT = "transport"
    """A transport that is not SMTP."""
    REPORT = "report"
    """A report that came back after the attempt."""

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True, slots=True)
class Reply:
    """What the other side said or, where it said nothing, what went wrong."""

    code: str | None
    """An SMTP code such as "451", or a transport's own code. None if there was no answer."""
    status: str | None
    """The enhanced status code of RFC 3463, such as "4.7.1"."""
    text: str
    """The words, without the codes. Lines are joined by a newline."""
    permanent: bool
    phase: Phase
    host: str | None

    def to_dict(self) -> dict[str, object]:
        return {
            "code": self.code,
            "status": self.status,
            "text": self.text,
            "permanent": self.permanent,
            "phase": self.phase.value,
            "host": self.host,
        }

    def __str__(self) -> str:
        # A DSN has the status in a field of its own, and usually in the server's words too.
        if self.code is None and self.status and self.status in self.text:
            return self.text
        return " ".join(filter(None, (self.code, self.status, self.text)))


def is_unsupported(reply: Reply) -> bool:
    """Whether the route cannot carry this mail. 5.6.7 means it lacks SMTPUTF8 (RFC 6531)."""
    return reply.code == UNSUPPORTED or (reply.code, reply.status) == (None, "5.6.7")


def quote_reply(reply: Reply, is_sensitive: bool, longest: int = 500) -> str:
    """The reply on one line, for readers who are not allowed to see the mail itself."""
    if not is_sensitive:
        return printable(reply, longest)
    is_accepted = (reply.code or "").startswith("2")
    has_read_it = reply.phase is Phase.REPORT or (reply.phase is Phase.END_OF_DATA and reply.code)
    if has_read_it and not is_accepted:
        # A filter names the link that it objects to, and a report repeats the subject.
        reply = replace(reply, text="(The words are hidden, since they may quote the mail.)")
    return printable(reply, longest)


@read_only
class Result:
    """What a transport reports for one recipient."""

    outcome: Outcome
    reply: Reply | None = None
    scope: Scope = Scope.RECIPIENT
    provider_id: str | None = None
    retry_after: timedelta | None = None
    tls: str | None = None
    """How the connection was protected, such as "TLSv1.3, verified". None for clear text."""
    forwards: tuple[str, ...] = ()
    """Addresses that an accepted mail is to be passed on to."""
    copies: tuple[str, ...] = ()
    """The addresses of mailboxes that are still owed an accepted mail."""
    accounts: tuple[str, ...] = ()
    """The accounts that a local rule gives an accepted mail to."""
    dropped: bool = False
    reports: tuple[Report, ...] = ()
    """What a mail to a return path says."""
    no_fallback: bool = False
    """The next route must not be tried, or whoever can disturb DNS could divert the mail."""
    may_be_about_mail: bool = False
    """For `Scope.ROUTE`: a relay also says this of a single mail or address, as with "relay access
    denied". If it takes other mail meanwhile, the reply rejects this mail.
    """
    passes_dsn: bool = False
    """A request for a report of success goes on with the mail, to a server or its only forward."""


# The next four are what an application's own transport may answer.


@dataclass(frozen=True, slots=True)
class Accepted:
    """The other side has taken the mail."""

    provider_id: str | None = None


@dataclass(frozen=True, slots=True)
class Deferred:
    """It certainly did not leave, and may be tried again. A plain number is seconds."""

    code: str | int
    retry_after: timedelta | float | None = None


@dataclass(frozen=True, slots=True)
class Rejected:
    """It certainly did not leave, and never will."""

    code: str | int


@dataclass(frozen=True, slots=True)
class Unknown:
    """It may have left."""

    code: str | int | None = None
