"""Checks what a caller passed to `send`. An error names the argument and never shows a body."""

from datetime import UTC, datetime

from postroom.mime.attachments import LEAST_PART_SIZE, read_attachments
from postroom.mime.composer import compose
from postroom.mime.custom_headers import MAX_VALUE_LENGTH, least_length, read_custom_headers
from postroom.mime.envelope import RecipientLimit, too_large
from postroom.mime.header_writer import address_header
from postroom.model.address import Address, iter_addresses, parse_address
from postroom.model.email import Email
from postroom.model.errors import InvalidInput
from postroom.model.text import check_one_line

# No character grows more than this when encoded, and no header, address or part costs more besides.
_MAX_GROWTH = 24
_MAX_FILE_GROWTH = 2
_MAX_OVERHEAD = 32 * 1024

# Stand-ins that are as long as the real ones can be.
_ANY_TIME = datetime(2000, 10, 10, tzinfo=UTC)
_ANY_UUID = "00000000-0000-0000-0000-000000000000"


def read_email(
    *,
    sender: object = None,
    to: object = None,
    cc: object = None,
    bcc: object = None,
    reply_to: object = None,
    subject: object = None,
    text: object = None,
    html: object = None,
    attachments: object = None,
    headers: object = None,
    max_size: int,
    max_recipients: int,
) -> Email:
    """The mail's fields, fit for `compose`, whose result will be at most `max_size` bytes."""
    recipients = RecipientLimit(max_recipients)
    plain, rich = _read_body(text, "text", max_size), _read_body(html, "html", max_size)
    if plain is not None and rich is not None:
        # A client would show an empty version in place of the one that says something.
        plain, rich = (plain or None, rich) if rich else (plain, None)
    email = Email(
        sender=parse_address(sender, "sender"),
        to=_read_addresses(to, "to", recipients),
        cc=_read_addresses(cc, "cc", recipients),
        bcc=_read_addresses(bcc, "bcc", recipients),
        reply_to=_read_addresses(reply_to, "reply_to", RecipientLimit(max_recipients)),
        subject=_read_subject(subject),
        text=plain,
        html=rich,
        attachments=read_attachments(attachments, max_size),
        headers=read_custom_headers(headers),
    )
    if not (email.to or email.cc or email.bcc):
        raise InvalidInput("to", "a recipient is needed, in to, cc or bcc")
    if plain is None and rich is None and not email.attachments:
        raise InvalidInput("text", "a mail needs text, html or attachments")
    _check_size(email, max_size)
    return email


def _read_addresses(value: object, field: str, limit: RecipientLimit) -> tuple[Address, ...]:
    return () if value is None else limit.take(iter_addresses(value, field), field)


def _read_subject(subject: object) -> str:
    if subject is not None and not isinstance(subject, str):
        raise InvalidInput("subject", f"must be a string, not {type(subject).__name__}")
    if not subject or subject.isspace():
        raise InvalidInput("subject", "a subject is needed")
    if len(subject) > MAX_VALUE_LENGTH:
        raise InvalidInput("subject", f"has more than {MAX_VALUE_LENGTH} characters")
    check_one_line(subject, "subject", "a subject")
    return subject


def _read_body(body: object, field: str, max_size: int) -> str | None:
    if body is None:
        return None
    if not isinstance(body, str):
        raise InvalidInput(field, f"must be a string, not {type(body).__name__}")
    if len(body) > max_size:
        raise too_large(field, max_size)
    if "\0" in body:
        raise InvalidInput(field, "may not hold a NUL; send binary data as an attachment")
    if not body.isascii() and not _is_encodable(body):
        raise InvalidInput(field, "holds a lone surrogate, so it was probably decoded wrongly")
    return body


def _is_encodable(text: str) -> bool:
    # The answer is returned, so that no error is chained to one that holds the whole body.
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def _check_size(email: Email, max_size: int) -> None:
    """The limit is on encoded bytes. Only a mail that may be near it is composed to find out."""
    text, html = len(email.text or ""), len(email.html or "")
    files = sum([len(file.content) for file in email.attachments])
    headers = len(email.subject) + sum(map(len, email.headers.values()))
    pieces = 2 + sum(map(len, (email.to, email.cc, email.reply_to, email.attachments)))
    at_most = (
        (text + html + headers) * _MAX_GROWTH
        + files * _MAX_FILE_GROWTH
        + (pieces + len(email.headers)) * _MAX_OVERHEAD
    )
    if at_most <= max_size:
        return
    shares = {
        "text": text,
        "html": html,
        "subject": len(email.subject),
        "attachments": files + len(email.attachments) * LEAST_PART_SIZE,
        "headers": sum(least_length(name, value) for name, value in email.headers.items()),
        "to": _header_length("To", email.to),
        "cc": _header_length("Cc", email.cc),
        "reply_to": _header_length("Reply-To", email.reply_to),
    }
    if (
        sum(shares.values()) > max_size
        or len(compose(email, now=_ANY_TIME, unique=_ANY_UUID).raw) > max_size
    ):
        raise too_large(max(shares, key=shares.__getitem__), max_size)


def _header_length(name: str, addresses: tuple[Address, ...]) -> int:
    return len(address_header(name, addresses)) if addresses else 0
