"""Takes ready-made mail, and changes no more of it than sending requires.

`prepare_raw` serves `send_raw`, where the headers may have to supply the envelope.
`read_transmitted` serves SMTP and sendmail, where mail comes with its envelope. The trace headers
that go on top of such mail are written here too.
"""

import codecs
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache

from postroom.mime.compose import (
    merge_recipients,
    too_large,
)
from postroom.mime.fingerprint import fingerprint_raw, fingerprint_submitted
from postroom.mime.header_block import (
    CRLF,
    Field,
    HeaderBlock,
    RecipientLimit,
    split_file,
    split_headers,
    to_crlf,
)
from postroom.mime.headers import (
    address_header,
    date_header,
    date_time,
    decode_text,
    decode_words,
    header_addresses,
    header_text,
    parse_address_header,
    refuse_hidden_headers,
)
from postroom.model.address import Address, iter_addresses, parse_address
from postroom.model.address_grammar import domain_of, normalise, to_a_labels
from postroom.model.errors import InvalidInput
from postroom.model.message import Composed, Recipient, Role
from postroom.model.values import SECOND, Instant, read_only, to_datetime

KEY_HEADER = "Resend-Idempotency-Key"

_BLIND = ("bcc", "resent-bcc")


def prepare_raw(
    data: object,
    *,
    sender: object = None,
    to: object = None,
    now: datetime,
    unique: str,
    max_size: int,
    max_recipients: int,
) -> Composed:
    """Removes Bcc, and adds a Date and a Message-ID where they are missing.

    `data` is bytes or an `email.message.Message`. `unique` is the mail's UUID.
    """
    if isinstance(data, (bytes, bytearray, memoryview)):
        headers, rest = comparable = _split_mail(bytes(data), max_size)
    else:
        from postroom.mime.flatten import flatten

        (headers, rest), comparable = (_split_mail(each, max_size) for each in flatten(data))
    envelope_sender = _envelope_sender(sender, headers)
    recipients = _envelope_recipients(to, headers, max_recipients)

    added = "" if headers.first("date") is not None else date_header(now)
    message_id = header_text(headers.first("message-id"))
    if message_id is None:
        message_id = f"<{unique}@{_id_domain(envelope_sender, headers)}>"
        added += f"Message-ID: {message_id}\r\n"
    raw = b"".join((bytes(headers.without(*_BLIND)), added.encode(), rest))
    if len(raw) > max_size:
        raise too_large("data", max_size)
    return Composed(
        raw=raw,
        sender=envelope_sender,
        recipients=recipients,
        subject=header_text(headers.first("subject")),
        message_id=message_id or None,
        fingerprint=fingerprint_raw(
            envelope_sender, recipients, comparable[0].without(*_BLIND), comparable[1]
        ),
        people=headers.people(),
    )


def _split_mail(data: bytes, max_size: int) -> tuple[HeaderBlock, bytes]:
    """Checks that this is a mail, and splits it. A byte order mark or mbox line is dropped."""
    if len(data) > max_size:
        raise too_large("data", max_size)
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in data[:2]:
        raise InvalidInput("data", "is UTF-16 or binary, not a mail; save it as UTF-8")
    headers, rest = split_file(data, b"to|cc|bcc|resent-bcc")
    if not headers.fields:
        problem = "is not a mail: it must start with a header, such as From:"
        raise InvalidInput("data", problem if rest.strip() else "is empty")
    return headers, rest


def _envelope_sender(sender: object, headers: HeaderBlock) -> str:
    if isinstance(sender, str) and sender in ("", "<>"):
        return ""
    if sender is not None:
        return parse_address(sender, "sender").email
    # RFC 5322 §3.6.2: where there is a Sender, it names who sends the mail, and From does not.
    for name in ("sender", "from"):
        for address in header_addresses(headers, name):
            if "@" in address.email:
                return _checked(address, name, "sender").email
    raise InvalidInput("sender", "none was given, and the mail has no address in a From header")


def _envelope_recipients(to: object, headers: HeaderBlock, limit: int) -> tuple[Recipient, ...]:
    counter = RecipientLimit(limit)
    if to is not None:
        fields = [counter.take(iter_addresses(to, "to"), "to")]
    else:
        fields = [counter.take(_named_in(headers, role), "to") for role in Role]
    recipients = merge_recipients(*fields)
    if not recipients:
        where = ", and the mail names none in To, Cc or Bcc" if to is None else ""
        raise InvalidInput("to", f"a recipient is needed{where}")
    return recipients


def _named_in(headers: HeaderBlock, role: Role) -> Iterator[Address]:
    return (_checked(address, role, "to") for address in header_addresses(headers, role))


def _checked(address: Address, header: str, field: str) -> Address:
    try:
        return Address(normalise(address.email, field))
    except InvalidInput as error:
        raise InvalidInput(
            field,
            f"in the {header.title()} header, {error.problem}. Mend the header, or pass `{field}`",
        ) from None


def _id_domain(sender: str, headers: HeaderBlock) -> str:
    if not sender:
        with suppress(InvalidInput):
            sender = _envelope_sender(None, headers)
    # RFC 2606 §2 reserves .invalid for names that stand for nothing.
    return domain_of(sender) or "postroom.invalid"


class TooManyHopsError(InvalidInput):
    """The mail is in a loop. The SMTP server has a reply of its own for this."""


@read_only
class Transmitted:
    content: Composed
    added: bytes
    """The headers that a submission lacked. They stay apart, so a repeat has the same content."""
    came_with_id: bool
    key: str | None = None


def read_transmitted(
    data: bytes,
    sender: str,
    recipients: Sequence[str],
    *,
    submitted: bool,
    max_hops: int,
    now: Instant,
    spare_id: str,
    spare_author: str,
    takes_key: bool = False,
    own_authserv_id: str | None = None,
) -> Transmitted:
    """Reads mail that came with its envelope. Of relayed mail, only the line ends change.

    A submission (RFC 6409 §8) loses its Bcc and its key header, and gains what RFC 5322 §3.6
    requires. Authentication-Results that claim `own_authserv_id` are forged, and are removed.
    """
    raw = to_crlf(data)
    if own_authserv_id is not None:
        raw = without_our_results(raw, own_authserv_id)
    if not raw.endswith(CRLF):
        raw += CRLF
    headers, length = split_headers(raw)
    names = [field.name for field in headers.fields]
    # RFC 5321 §6.3: a loop is found by counting Received fields.
    if names.count("received") > max_hops:
        problem = f"has passed more than {max_hops} hosts, so it loops (limits.hops)"
        raise TooManyHopsError("data", problem)
    message_id = own_id = header_text(headers.first("message-id"))
    key = header_text(headers.first(KEY_HEADER.lower())) if takes_key else None
    added, people = "", headers.people()
    if submitted:
        refuse_hidden_headers(raw, length)
        unwanted = [*_BLIND] if key is None else [*_BLIND, KEY_HEADER.lower()]
        if not any(headers.values("from")):
            unwanted.append("from")
            added += f"From: {sender or spare_author}\r\n"
        if not set(unwanted).isdisjoint(names):
            headers = headers.without(*unwanted)
            raw, length = bytes(headers) + raw[length:] or CRLF, len(bytes(headers))
        if "date" not in names:
            added += f"Date: {_date_of_second(now // SECOND)}\r\n"
        if message_id is None:
            message_id = spare_id
            added += f"Message-ID: {spare_id}\r\n"
    if not names and not raw.startswith((CRLF, b"From ")):
        # The mail has no headers, and its first line must not be read as a part of ours.
        added += "\r\n"
    envelope = merge_recipients(map(Address, recipients))
    # Without a key, the fingerprint is never compared.
    fingerprint = b"" if key is None else fingerprint_submitted(sender, envelope, raw)
    if submitted and (mended := _with_name_quoted(headers)):
        raw = bytes(mended) + raw[length:]
    subject = header_text(headers.first("subject"))
    content = Composed(raw, sender, envelope, subject, message_id or None, fingerprint, people)
    return Transmitted(content, added.encode(), bool(own_id), key)


def _with_name_quoted(headers: HeaderBlock) -> HeaderBlock | None:
    """Mends `From: Widgets, Inc. <a@b>`, in which readers see two authors. Otherwise None."""
    values = headers.values("from")
    if len(values) != 1 or (b"," not in values[0] and b";" not in values[0]):
        return None
    value = decode_text(values[0])
    if all("@" in address.email for address in parse_address_header(value)):
        return None
    try:
        typed = parse_address(value, "from")
        author = parse_address(Address(typed.email, decode_words(typed.name or "")), "from")
    except InvalidInput:
        return None
    mended = Field("from", address_header("From", [author]).encode())
    return HeaderBlock(tuple(mended if each.name == "from" else each for each in headers.fields))


def piped_origin(uid: int | None) -> str:
    """What our Received header says of mail from sendmail."""
    return f"from localhost (uid {uid})"


def piped_by(trace: bytes) -> str | None:
    """The uid from `piped_origin`, if a mail with this trace of ours began at sendmail."""
    found = re.search(rb"(?m)^Received: from localhost \(uid (\w+)\)", trace)
    return found[1].decode() if found else None


def received(
    origin: str, hostname: str, protocol: str, id: str, to: str | None, now: Instant
) -> bytes:
    """Writes our Received field (RFC 5321 §4.4). `origin` is the whole from-clause, or empty.

    `to` is given only for a sole recipient, as naming several would disclose blind copies (§7.2).
    """
    start = f"{origin}\r\n\t" if origin else ""
    via = f" with {protocol}" if protocol else ""
    recipient = f"\r\n\tfor <{to}>" if to and to.isascii() else ""
    date = _date_of_second(now // SECOND)
    return (
        f"Received: {start}by {hostname} (Postroom){via} id {id}{recipient};\r\n\t{date}\r\n"
    ).encode()


@lru_cache(maxsize=1)
def _date_of_second(second: int) -> str:
    return date_time(to_datetime(second * SECOND))


# Authentication-Results (RFC 8601).

_PLAIN_NAME = re.compile(r"[A-Za-z0-9_.-]{1,253}")
# Lenient readers go on past a broken header line, so this pattern looks there too.
_RESULTS_FIELD = re.compile(
    rb"^authentication-results(?:[ \t]|\r\n[ \t])*+:(.*+(?:\n[ \t].*+)*+)\n?",
    re.IGNORECASE | re.MULTILINE,
)
_COMMENT_MARK = re.compile(r"\\.|[()]|[^\s()\\]+", re.DOTALL)
_AUTHSERV_ID = re.compile(r'"\s*((?:[^"\\]++|\\.)*+)|(\[[^\]]*\]|[^\s;()"/,]*)')


def write_results(hostname: str, results: Iterable[tuple[str, str, Mapping[str, str]]]) -> bytes:
    """Writes our Authentication-Results. Each result is a method, its outcome and its properties.

    A property that is not a plain name is left out, since a sender wrote it.
    """
    # RFC 8601 §2.2: the id is a token or a quoted string, and an address literal is no token.
    lines = [hostname if _PLAIN_NAME.fullmatch(hostname) else f'"{hostname}"']
    for method, outcome, properties in results:
        words = [
            f"{name}={value}" for name, value in properties.items() if _PLAIN_NAME.fullmatch(value)
        ]
        line = [f"{method}={outcome}", *words]
        lines.append((" " if len(" ".join(line)) <= 76 else "\r\n\t\t").join(line))
    return ("Authentication-Results: " + ";\r\n\t".join(lines) + "\r\n").encode()


def without_our_results(raw: bytes, hostname: str) -> bytes:
    """Removes the results that claim to be ours (RFC 8601 §5). Line ends must be CRLF."""
    if raw.startswith(CRLF):
        return raw
    blank = raw.find(CRLF * 2)
    end = len(raw) if blank < 0 else blank + len(CRLF)
    ours = to_a_labels(hostname)
    top = _RESULTS_FIELD.sub(
        lambda field: b"" if ours in _claimed_ids(field[1]) else field[0], raw[:end]
    )
    return raw if len(top) == end else top + raw[end:]


def _claimed_ids(value: bytes) -> set[str]:
    text = decode_text(value.replace(CRLF, b""))
    # No encoded word is allowed here, but mail libraries decode one all the same.
    return {_authserv_id(text), _authserv_id(decode_words(text))}


def _authserv_id(value: str) -> str:
    """The first word outside comments, which names the host that wrote the field."""
    depth = 0
    for mark in _COMMENT_MARK.finditer(value):
        if mark[0] in "()":
            depth = max(0, depth + (1 if mark[0] == "(" else -1))
        elif not depth and (found := _AUTHSERV_ID.match(value, mark.start())):
            written = found[2] or re.sub(r"\\(.)", r"\1", found[1] or "")
            return to_a_labels(written.strip()[:1024])
    return ""
