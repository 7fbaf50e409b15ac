"""Writes the report that tells a sender what has become of a mail (RFC 3464)."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from hashlib import sha256
from textwrap import wrap

from postroom.mime.compose import is_7bit, multipart, text_part
from postroom.mime.header_block import CRLF, HeaderBlock, to_crlf
from postroom.mime.headers import (
    MAX_LINE,
    address_header,
    date_header,
    date_time,
    decode_text,
    literal_header,
    text_header,
)
from postroom.model.address import Address
from postroom.model.dsn import Action, embedded, to_unitext
from postroom.model.message import Composed, Recipient, Role
from postroom.model.results import Reply
from postroom.model.text import check_one_line, printable

OWN_ID_HEADER = "X-Postroom-Report"
"""Repeats the Message-ID, which a provider may replace. By it, we know our report in a mailbox."""

MAX_QUOTED_MAIL_BYTES = 256 * 1024
MAX_QUOTED_HEADER_BYTES = 32 * 1024

_MAX_REFERENCES = 20
_TEXT_WIDTH = 72

_STATUS = re.compile(r"[245]\.[0-9]{1,3}\.[0-9]{1,3}")
_SMTP_CODE = re.compile(r"[2-5][0-9][0-9]")
# Some readers decode what looks like an encoded word, and it may hold a line break.
_MESSAGE_ID = re.compile(rb"<(?![^>]{0,500}=\?)[!-;=?A-~]{1,250}@[!-;=?-~]{1,250}>")
_NOT_FIELD_TEXT = re.compile(r"[^ -~]|(?<==)\?")

_UNDELIVERED = "Your mail could not be delivered to the following, and will not be tried again."
_DELAYED = (
    "This is only a warning: you need not send your mail again. It is late for the following."
)
_STILL_TRYING = " We will keep trying until {until}, and will tell you if we give up."
_SUCCEEDED = "You asked to be told how your mail has fared for the following."
_IN_DOUBT = (
    "We cannot know whether your mail arrived for the following, and we will not send it again. "
    "Ask them before you send it again yourself, or they may get it twice."
)


@dataclass(frozen=True, slots=True)
class RecipientStatus:
    recipient: str
    explanation: str
    """Our own sentence about what happened."""
    reply: Reply | None
    """It is quoted only if it has a code. Without one, the words are ours and not the server's."""
    status: str
    """The enhanced status code to report."""
    last_attempt_at: datetime | None
    in_doubt: bool = False
    """We cannot know whether the mail arrived, and will not send it again."""
    retry_until: datetime | None = None
    """Set in our own delay warning."""
    action: Action = Action.FAILED
    """A report is about failures, delays or successes, and never mixes them."""
    original_recipient: tuple[str, str] | None = None
    """The type and the address that the sender gave in ORCPT."""


def write_report(
    *,
    original: bytes | None,
    sender: str,
    recipients: Sequence[RecipientStatus],
    hostname: str,
    postmaster: str,
    arrived: datetime,
    now: datetime,
    unique: str,
    whole: bool,
    envelope_id: str = "",
    as_text: bool = False,
) -> Composed:
    """Writes a report to `sender`. `whole` allows it to quote the body of `original` too.

    With `as_text` it is an ordinary mail from `postmaster`, for a route that carries nothing else.
    """
    if not sender or not recipients:
        raise ValueError("a report needs a sender to go to, and a recipient to tell of")
    for field, value in (("sender", sender), ("postmaster", postmaster), ("hostname", hostname)):
        check_one_line(value, field, "it")

    mail = to_crlf((original or b"")[:MAX_QUOTED_MAIL_BYTES]).removesuffix(CRLF) + CRLF
    headers, _ = HeaderBlock.split(mail)
    quoted_headers = decode_text(_headers_to_quote(headers))
    if as_text:
        lines = [f"  {_one_line(line)}" for line in quoted_headers.split("\r\n") if line]
        quoted, closing = [], "\n".join(["Your mail had these headers:\n", *lines] if lines else [])
    elif original and whole and len(original) <= MAX_QUOTED_MAIL_BYTES and is_7bit(mail):
        quoted = [b"Content-Type: message/rfc822\r\n\r\n" + mail]
        closing = "A copy of your mail is attached."
    elif quoted_headers:
        quoted = [text_part(b"rfc822-headers", quoted_headers, ends_mail=True)]
        closing = "The headers of your mail are attached."
    else:
        quoted, closing = [], ""
    body = text_part(b"plain", _human_text(recipients, hostname, arrived, closing), ends_mail=True)
    if not as_text:
        parts = [body, _status_part(recipients, hostname, arrived, envelope_id), *quoted]
        # Strangers wrote much of these parts, but none can have written the parts' hash into them.
        boundary = "=_" + sha256(b"".join(parts)).hexdigest()[:40]
        body = multipart("report; report-type=delivery-status", boundary, parts)

    subject = _subject(recipients)
    message_id = f"<{unique}@{_field_text(hostname)}>"
    head = (
        date_header(now),
        address_header("From", [Address(postmaster, "Mail Delivery System")]),
        address_header("To", [Address(sender)]),
        text_header("Subject", subject),
        literal_header("Message-ID", message_id),
        literal_header(OWN_ID_HEADER, message_id),
        *_thread_headers(headers),
        # RFC 3834 §5: this keeps other programs from answering it.
        "Auto-Submitted: auto-replied\r\n",
        "MIME-Version: 1.0\r\n",
    )
    raw, to = "".join(head).encode() + body, (Recipient(sender, (Role.TO,)),)
    return Composed(raw, postmaster if as_text else "", to, subject, message_id, fingerprint=b"")


def _subject(recipients: Sequence[RecipientStatus]) -> str:
    if all(each.action is Action.DELIVERED for each in recipients):
        return "Your mail was delivered"
    if recipients[0].action.is_success:
        return "Your mail was passed on"
    if recipients[0].action is Action.DELAYED:
        return "Your mail is delayed" + (
            ", and we are still trying" if recipients[0].retry_until else ""
        )
    if all(each.in_doubt for each in recipients):
        return "We cannot know whether your mail arrived, and will not send it again"
    if any(each.in_doubt for each in recipients):
        return (
            "Your mail could not be delivered to some recipients; "
            "for others we cannot know whether it arrived, and will not send it again"
        )
    return "Your mail could not be delivered"


def _thread_headers(original: HeaderBlock) -> Iterator[str]:
    parent = original.first("message-id")
    if parent and _MESSAGE_ID.fullmatch(parent):
        earlier = _MESSAGE_ID.findall(original.first("references") or b"")[-_MAX_REFERENCES:]
        yield literal_header("In-Reply-To", parent.decode())
        yield literal_header("References", b" ".join([*earlier, parent]).decode())


def _headers_to_quote(headers: HeaderBlock) -> bytes:
    """The fields that fit within the limit. A huge one is skipped, and later ones are kept."""
    kept = bytearray()
    for field in headers.fields:
        if len(kept) + len(field.raw) <= MAX_QUOTED_HEADER_BYTES:
            kept += field.raw
    return bytes(kept)


def _human_text(
    recipients: Sequence[RecipientStatus], hostname: str, arrived: datetime, closing: str
) -> str:
    opening = f"This is the mail system at {hostname}, about your mail of {date_time(arrived)}."
    paragraphs = [_wrapped(opening)]
    until = min(filter(None, (each.retry_until for each in recipients)), default=None)
    certain = _SUCCEEDED if recipients[0].action.is_success else _UNDELIVERED
    if recipients[0].action is Action.DELAYED:
        certain = _DELAYED + (_STILL_TRYING.format(until=date_time(until)) if until else "")
    for in_doubt, lead in ((False, certain), (True, _IN_DOUBT)):
        if listed := [_paragraph(each) for each in recipients if each.in_doubt == in_doubt]:
            paragraphs += (_wrapped(lead), *listed)
    if closing:
        paragraphs.append(closing)
    return "\n\n".join(paragraphs) + "\n"


def _paragraph(entry: RecipientStatus) -> str:
    """Indents every line, so that a server's words cannot pass for a field or for our own."""
    lines = [f"  <{_one_line(entry.recipient)}>", _wrapped(entry.explanation, indent="    ")]
    if (reply := entry.reply) and reply.code:
        lines.append(f"    {_one_line(reply.host or 'The receiving system')} said:")
        lines += (f"      {line}" for line in _transcript(reply))
    return "\n".join(lines)


def _status_part(
    recipients: Sequence[RecipientStatus], hostname: str, arrived: datetime, envelope_id: str
) -> bytes:
    named = _field("Original-Envelope-Id", _field_text(envelope_id)) if envelope_id else ""
    groups = [
        "Content-Type: message/delivery-status\r\n",
        named
        + _field("Reporting-MTA", _mta_name(hostname))
        + _field("Arrival-Date", date_time(arrived)),
        *("".join(_recipient_fields(each)) for each in recipients),
    ]
    return "\r\n".join(groups).encode("ascii")


def _recipient_fields(entry: RecipientStatus) -> Iterator[str]:
    if entry.original_recipient:
        kind, address = entry.original_recipient
        yield _field("Original-Recipient", _typed_address(address, kind))
    yield _field("Final-Recipient", _typed_address(entry.recipient))
    # RFC 3464 §2.3.3 has no action for an unknown outcome. "delayed" promises more attempts, and
    # "relayed" and "delivered" claim success. Only "failed" says that we have stopped for good.
    yield _field("Action", entry.action)
    undefined = "4.0.0" if entry.in_doubt or entry.action is Action.DELAYED else "5.0.0"
    if entry.action.is_success:
        undefined = "2.0.0"
    is_fit = (
        _STATUS.fullmatch(entry.status) and entry.status.startswith("2") == entry.action.is_success
    )
    yield _field("Status", entry.status if is_fit else undefined)
    if (reply := entry.reply) and reply.code:
        if reply.host:
            yield _field("Remote-MTA", _mta_name(reply.host))
        kind = "smtp" if _SMTP_CODE.fullmatch(reply.code) else "X-Postroom"
        first, *others = map(_field_text, _transcript(reply))
        # RFC 3461 §9.2: each further line of a reply continues the field.
        yield _field("Diagnostic-Code", f"{kind}; {first}", *others)
    if entry.last_attempt_at:
        yield _field("Last-Attempt-Date", date_time(entry.last_attempt_at))
    if entry.retry_until:
        yield _field("Will-Retry-Until", date_time(entry.retry_until))


def _transcript(reply: Reply) -> list[str]:
    """The reply as SMTP writes it. No line is empty, since each starts with the code."""
    status = f"{reply.status} " if reply.status else ""
    *first, last = reply.text.splitlines() or [""]
    lines = [f"{reply.code}-{status}{line}" for line in first] + [f"{reply.code} {status}{last}"]
    return [_one_line(line) or "?" for line in lines]


def _field(name: str, first: str, *others: str) -> str:
    """Writes a field of these lines, and wraps only one that is too long for mail."""
    lines = []
    for line in (f"{name}: {first}", *others):
        lines += wrap(line, MAX_LINE - 1, break_on_hyphens=False)
    return "\r\n ".join(lines) + "\r\n"


def _typed_address(address: str, kind: str = "rfc822") -> str:
    if kind == "utf-8" or (kind == "rfc822" and _NOT_FIELD_TEXT.search(address)):
        return f"utf-8; {to_unitext(address)}"
    return _field_text(f"{kind}; {address}")


def _mta_name(host: str) -> str:
    if ":" in host and not host.startswith("["):
        host = f"[IPv6:{host}]"
    elif host.replace(".", "").isdigit():
        host = f"[{host}]"
    return f"dns; {_field_text(host)}"


def _field_text(text: str) -> str:
    return _NOT_FIELD_TEXT.sub(embedded, text)


def _one_line(text: str) -> str:
    return printable(text, len(text)).strip()


def _wrapped(text: str, indent: str = "") -> str:
    lines = wrap(_one_line(text), _TEXT_WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(indent + line for line in lines)
