"""Reads bounces and complaints. Strangers write them, so odd mail never raises an error.

`read_report` takes a mail apart into a `_Notice`, and offers that to one reader for each format:
complaints, delivery status notifications, Amazon's JSON, and free text.
`read_mailed_report` also finds what says which mail a report is about.
"""

import codecs
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from html import unescape
from itertools import islice
from typing import Any

from postroom.mime.dsn import OWN_ID_HEADER
from postroom.mime.header_block import CRLF, MBOX_LINE, HeaderBlock, to_crlf, to_lf
from postroom.mime.headers import decode_header, decode_text, decode_words, parse_parameters
from postroom.mime.parse import parse
from postroom.model.bad_address import mailbox_does_not_exist
from postroom.model.dsn import Action, from_unitext
from postroom.model.errors import InvalidInput
from postroom.model.message import Email
from postroom.model.results import MailedReport, Report, ReportKind
from postroom.model.text import printable

MAX_RECIPIENTS = 1000
MAX_TEXT = 1000
_MAX_ADDRESS_LENGTH = 320
_MAX_EXCERPT_LENGTH = 8000
_MAX_PROSE_LENGTH = 64 * 1024
_MAX_PARTS = 1000
# A report comes before the mail that it returns, so the bytes after these have nothing to add.
MAX_READ_BYTES = 512 * 1024


def read_report(data: bytes) -> list[Report]:
    """What a bounce or a complaint says of each recipient. Other mail gives an empty list."""
    if not isinstance(data, (bytes, bytearray, memoryview)):
        raise InvalidInput("data", f"must be the mail's bytes, not {type(data).__name__}")
    return _reports_in(_parse_notice(bytes(data)))


def _reports_in(notice: "_Notice") -> list[Report]:
    # The readers go from the most exact format to the least. None means "not my format", while
    # an empty list is final: a read receipt, for one, is no bounce.
    for read in (_read_complaint, _read_delivery_status, _read_amazon, _read_free_text):
        if (reports := read(notice)) is not None:
            return reports
    return []


# Taking a mail apart into what its writer says, and the mail that it returns.

_STRAY_LINE = re.compile(rb"\r\n(?![!-9;-~]+[ \t]*:|[ \t]|--)")
_STRAY_PARAMETER = re.compile(rb";\r\n(?=(?:boundary|charset|report-type)=)", re.IGNORECASE)
_UNSEEN = re.compile(r"<(style|script|head)\b.*?(?:</\1|\Z)", re.IGNORECASE | re.DOTALL)
_LINE_TAG = re.compile(r"<(?:br|/p|/div|/tr|/li|/h\d)\b[^<>]*>", re.IGNORECASE)
_TAG = re.compile(r"<[^<>@]*>|<\w+\s[^<>]*>")
# No character has such a number, and `unescape` raises on a long enough one.
_HUGE_REFERENCE = re.compile(r"&#\d{8,}")
_ISO_2022_JP = re.compile(r"\x1b\$[@B][!-~]*\x1b\([BJ]")

_MAIL = r"(?:message|e-?mail|mail|headers?)"
_RETURNED_MAIL = re.compile(
    rf"""^[ \t>|]{{0,8}}(?:
        (?:received:[ ](?:from|by|\()|return-path:|(?:dkim|domainkey)-signature:|x-received:)
      | content-type:[ ]*(?:message/(?:rfc822|global\s)|text/rfc822-headers)
      | .{{0,60}}\b(?:copy|headers?|lines|part|text)[ ]of[ ](?:the[ ]|your[ ])?
            (?:original[ ]|returned[ ]|undelivered[ ])?{_MAIL}(?![ ](?:is|was|has)[ ]not)
      | [^\w\n]{{0,80}}(?:(?:the|your|begin|start[ ]of)[ ])?
            (?:original|returned|unsent|undelivered|forwarded|included)[ ]{_MAIL}
            (?:[ ](?:headers?|follows?|is|as|following|below|attached|text|body)){{0,3}}
            [^\w\n]{{0,80}}$
      | [^\w\n]{{0,80}}message[ ](?:headers?|text|body|contents?)[ ]follows?
    )""",
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
_FIRST_HEADER = re.compile(r"^[\w-]+:[ \t]*\S", re.MULTILINE)
_RETURNED_TYPES = ("message/rfc822", "message/global", "message/global-headers")


@dataclass(frozen=True, slots=True)
class _Notice:
    headers: dict[str, str]
    """The first header of each name, by that name in lower case."""
    subject: str
    text: str
    """The prose that it has for people, without the mail that it returns."""
    parts: dict[str, str]
    """The text of its parts for programs, by subtype, such as "delivery-status"."""
    returned: dict[str, str]
    """The headers of the mail that it returns."""

    def header(self, name: str) -> str:
        return self.headers.get(name, "")

    @property
    def is_report(self) -> bool:
        """Whether it has the media type of RFC 6522."""
        return self.header("content-type").lower().startswith("multipart/report")

    @property
    def report_type(self) -> str:
        return parse_parameters(self.header("content-type"))[1].get("report-type", "").lower()


def _parse_notice(data: bytes) -> _Notice:
    pieces = _mended(data[:MAX_READ_BYTES]).split(b"\r\n--", _MAX_PARTS + 1)
    raw = b"\r\n--".join(pieces[: _MAX_PARTS + 1])
    mail = parse(raw)
    text = _with_japanese(_text(mail)[:_MAX_PROSE_LENGTH])
    end = found.start() if (found := _RETURNED_MAIL.search(text)) else len(text)
    returned = text[end:]
    parts: dict[str, str] = {}
    for part in mail.attachments:
        media_type = parse_parameters(part.content_type or "")[0]
        if media_type in _RETURNED_TYPES or media_type.endswith("/rfc822-headers"):
            returned = _decoded(part.content)
        elif media_type.startswith("message/"):
            # RFC 6533 §6 has a "global-" twin of each, in UTF-8.
            subtype = media_type.removeprefix("message/").removeprefix("global-")
            parts.setdefault(subtype, _with_japanese(_decoded(part.content)))
    start = found.start() if (found := _FIRST_HEADER.search(returned)) else len(returned)
    headers = _first_fields(_decoded(raw.partition(CRLF * 2)[0]))
    returned_headers = _first_fields(returned[start:].partition("\n\n")[0])
    return _Notice(headers, mail.subject or "", text[:end], parts, returned_headers)


def _mended(data: bytes) -> bytes:
    """Drops a byte order mark or an mbox line, and indents header lines that lost their indent."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        data = data.decode("utf-16", "replace").encode()
    data = to_crlf(data.removeprefix(codecs.BOM_UTF8).lstrip())
    if separator := MBOX_LINE.match(data):
        data = data[separator.end() :]
    head, blank, body = _STRAY_PARAMETER.sub(b"; ", data).partition(CRLF * 2)
    return _STRAY_LINE.sub(b"\r\n ", head) + blank + body if blank else data


def _text(mail: Email) -> str:
    if mail.text and not mail.text.isspace():
        return mail.text
    if mail.html:
        # An HTML parser would take a bare <ann@example.com> for a tag, and drop the address.
        text = _TAG.sub("", _LINE_TAG.sub("\n", _UNSEEN.sub("", mail.html)))
        return unescape(_HUGE_REFERENCE.sub("", text))
    # The text has a file name, or the boundary is wrong and the parts are still in one piece.
    first = mail.attachments[0] if mail.attachments else None
    if first and (first.content_type or "").startswith(("text/plain", "multipart/")):
        return _decoded(first.content)
    return ""


def _decoded(data: bytes | str) -> str:
    return data if isinstance(data, str) else decode_text(to_lf(data))


def _with_japanese(text: str) -> str:
    """Decodes runs of ISO-2022-JP, which Japanese systems often use without a label."""
    return _ISO_2022_JP.sub(lambda run: decode_text(run[0].encode(), "iso-2022-jp"), text)


# Finding fields and addresses in text that follows no grammar closely.

_FIELD = re.compile(r"^([\w-]+)[ \t]*:(.*(?:\n(?![\w-]+[ \t]*:|--)[ \t]*\S.*)*)", re.MULTILINE)
_ATOM = r"[\w!#$%&*+/=?^`{}~-]"
_ADDRESS = re.compile(
    rf"""(?:"[^"\n]{{1,64}}"|(?<!{_ATOM}){_ATOM}(?:{_ATOM}|['.]){{0,127}}+)
         @[\w-]{{1,63}}(?:\.[\w-]{{1,63}}){{0,12}}""",
    re.VERBOSE,
)


def _parse_fields(text: str) -> Iterator[tuple[str, str]]:
    """Yields lower-case names with one-line values. A continuation line need not be indented."""
    for field in _FIELD.finditer(text):
        yield field[1].lower(), " ".join(field[2].split())


def _first_fields(text: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for name, value in _parse_fields(text):
        fields.setdefault(name, value)
    return fields


def _addresses_in(text: str) -> list[str]:
    """Each address in the text once, in order."""
    found: dict[str, str] = {}
    for address in _ADDRESS.findall(text) if "@" in text else ():
        if len(address) <= _MAX_ADDRESS_LENGTH and len(found) < MAX_RECIPIENTS:
            shown = printable(address, _MAX_ADDRESS_LENGTH)
            found.setdefault(shown.lower(), shown)
    return list(found.values())


def _only_address(text: str) -> str | None:
    """The text's address, or None unless it has exactly one."""
    found = _addresses_in(text)
    return found[0] if len(found) == 1 else None


# Turning what a mail says of one recipient into a `Report`.

# RFC 3463 §2. Digits or dots beside it would make it a version or an IP address.
_STATUS = re.compile(r"(?<![\w.])[245]\.\d{1,3}\.\d{1,3}(?!\w|\.\d)", re.ASCII)
_REPLY = re.compile(r"(?<![^\s:;#(\['\"])[45][0-7]\d(?=[ :-])(?! (?:sec|min|hour|byte))", re.ASCII)
# How Postfix, Exim, DragonFly, qmail, Sendmail and others say which command was refused.
_AT = r"(?:in reply to|server after(?: pipelined)?|did not like our|command:?) "
_COMMANDS = {
    command: re.compile(words, re.IGNORECASE)
    for command, words in {
        "before RCPT": rf"{_AT}(?:mail from|helo|ehlo|initial connection)"
        r"|(?:sender|name) was rejected|greeting failed"
        r"|>>> (?:mail from|helo|ehlo)[^>]{0,300}>?[^<>]{0,99}<<< 5",
        "DATA": rf"{_AT}(?:end of|final) data|failed after i sent the message",
        "RCPT": r"\brcpt[ _](?:to|command)|does not like recipient|has rejected address",
    }.items()
}
_PLAIN_UNKNOWN = re.compile(r"unknown user|user unknown", re.IGNORECASE)
_PLAIN_REFUSAL = re.compile(
    r"rejected|refused|denied|unavailable|^553.*address unknown", re.IGNORECASE
)


def _one_line(text: str) -> str:
    return " ".join(printable(text, 4 * MAX_TEXT).split())[:MAX_TEXT].rstrip()


def _classified(
    kind: ReportKind, recipient: str | None, status: str, text: str, excerpt: str = ""
) -> Report:
    """Chooses the status, and tells a bad address from other failures.

    `text` is the reason given, and `excerpt` is all that the prose says of this recipient.
    """
    text, excerpt = _one_line(text), excerpt[:_MAX_EXCERPT_LENGTH]
    code = _best_status(kind, status, text)
    if kind is ReportKind.FAILED and _is_bad_address(code or "", text, excerpt):
        kind = ReportKind.BAD_ADDRESS
    return Report(recipient, code, text, kind)


def provider_report(
    kind: ReportKind, recipient: str | None, status: str, text: str, is_hard: bool
) -> Report:
    """For a provider's event. What the provider does not call a hard bounce is no bad address."""
    report = _classified(kind, recipient, status, _without_type(text), text)
    return report if is_hard else replace(report, kind=kind)


def _best_status(kind: ReportKind, stated: str, text: str) -> str | None:
    """The refusing server's own code, unless it is vaguer than the reporter's."""
    found: list[str] = [*_STATUS.findall(text), *_STATUS.findall(stated[:MAX_TEXT])]
    codes = [code for code in found if code.startswith("2") == (kind is ReportKind.DELIVERED)]
    return min(codes, key=lambda code: code.endswith(".0") + code.endswith(".0.0"), default=None)


def _is_bad_address(status: str, text: str, excerpt: str) -> bool:
    is_reply = bool(_REPLY.match(text))
    if is_reply and text.startswith("4"):
        return False  # The reporter gave up, but the server had only said "later".
    # Two statuses mislead: Sendmail gives 5.1.1 for any 550 at RCPT, Gmail 4.0.0 for no domain.
    guessed = is_reply and status not in text and _PLAIN_REFUSAL.search(text)
    understated = status == "4.0.0" and "NXDOMAIN" in text
    if not mailbox_does_not_exist(None if guessed or understated else status, text):
        return False
    prose = " ".join(excerpt.split())
    command = next((each for each, words in _COMMANDS.items() if words.search(prose)), None)
    if command == "before RCPT":
        return False
    if status.startswith("5.1.") or not (is_reply and _PLAIN_UNKNOWN.search(text)):
        return True
    # Filters turn mail away with these very words, often after they have taken the recipient.
    return command == "RCPT" and not status.startswith("5.7.")


# Finding what a bounce's prose says of each recipient.

# These lines repeat the returned mail's headers, so their words are the sender's.
_ECHO = re.compile(
    r"^[ \t]*(?:subject|from|(?:original )?sender|reply-to|message-id|references|date|sent|件名)"
    r"[ \t]*[:：].*\n?|\bsubject(?: was| line)?(?::| [\"“]).*",
    re.IGNORECASE | re.MULTILINE,
)
_ADDRESSEES = re.compile(r"[ \t]*(?:to|cc):", re.IGNORECASE)
# Sendmail sums up each recipient in a line of its own, after what the server or mailer said.
_SUMMARY = re.compile(r"^5\d\d (?:[\d.]{5,9} )?\S{1,320}\.\.\. ", re.MULTILINE)
_PARAGRAPH_END = re.compile(r"\n[ \t]*\n|\n(?=>>>|[ \t]*---)")
_SERVER_LINE = re.compile(r"^<<< (5\d\d.*(?:\n<<< 5\d\d-.*)*)", re.MULTILINE)
_RULE = re.compile(r"[-=*#_]{3,}")
_WORD = re.compile(r"[^\W\d]{2}")


def _without_echoes(text: str) -> str:
    return _ECHO.sub("", text)


def _excerpts_of(text: str, recipients: Iterable[str]) -> dict[str, str]:
    """By lower-case address, the lines from one that names it up to one that names another."""
    excerpts: dict[str, list[str]] = {each.lower(): [] for each in recipients}
    current: list[str] = []
    waiting: list[str] = []
    for line in _without_echoes(text).split("\n"):
        if _ADDRESSEES.match(line):
            continue
        named = [name for each in _addresses_in(line) if (name := each.lower()) in excerpts]
        if named:
            current = excerpts[named[0]]
            current += waiting
            waiting = []
        current.append(line)
        if named and _SUMMARY.match(line):
            current = waiting
    return {name: "\n".join(lines)[:_MAX_EXCERPT_LENGTH] for name, lines in excerpts.items()}


def _reason_in(excerpt: str) -> str:
    """The server's reply if it is quoted, or else all the words. Empty if there are none."""
    # Sendmail follows any 550 with a "User unknown" of its own, so the transcript comes first.
    if said := _SERVER_LINE.search(excerpt):
        return said[1]
    if (found := _REPLY.search(excerpt)) and not _SUMMARY.match(excerpt, found.start()):
        return _PARAGRAPH_END.split(excerpt[found.start() :], maxsplit=1)[0]
    words = _RULE.sub(" ", excerpt)
    return words if _STATUS.search(words) or _WORD.search(_ADDRESS.sub("", words)) else ""


# Telling a mail system's notice from the mail of people, auto-responders and other programs.

_DAEMON = re.compile(
    r"mailer.?daemon|mail.?daemon|mail.deliver\w*.(?:sub)?(?:system|service)|^<>$|microsoftexchange",
    re.IGNORECASE,
)
_POSTMASTER = re.compile(r"post.?master", re.IGNORECASE)
_ROBOT = re.compile(r"no.?reply|not.?reply|admin|daemon|mailer|bounce|^[^@]*$", re.IGNORECASE)
_ANSWER = re.compile(
    r"\W{0,9}(?:(?:re|fwd?|aw|wg|sv|tr|auto)\s?:|auto(?:matic|mated)?.?(?:reply|response)"
    r"|out of (?:the )?office)",
    re.IGNORECASE,
)
_FAILURE_SUBJECT = re.compile(
    r"""undeliver|non.?deliver|returned.(?:e-?)?mail|failure.notice|returned.to.sender
      | delivery.(?:status|fail|report|notif|error|problem|has.failed)|(?:mail|message).fail
      | (?:mail|message).(?:could.not|cannot|not|delivery|system.error|delayed)|delayed.mail
      | unzustellbar|non.remis|onbestelbaar|no.se.puede.entregar|не.?доставлено
      | メール.{0,4}エラー|(?:送信|配信).{0,2}(?:エラー|不能|失敗)|退信""",
    re.IGNORECASE | re.VERBOSE,
)
_FAILURE_WORDS = re.compile(
    r"""(?:message|mail)\b[^.]{0,200}?(?:not|n't)[ ](?:yet[ ])?(?:been[ ]|be[ ])?
            (?:delivered|sent|reach|relayed)
      | (?:not|n't|unable|failed|error|problems?|trying|attempting)(?:[ ]able)?(?:[ ]to)?
            [ ](?:deliver|send)(?:ing)?
            [ ](?:(?:your|the|a|this|following)[ ]){0,2}(?:message|e?-?mail)
      | following[ ](?:\w+[ ]){0,2}(?:recipient|address)[^.]{0,60}(?:fail|error|problem|reject)
      | (?:unable|failed)[ ]to[ ]deliver[ ]to|delivery[ ](?:has[ ])?failed|undeliverable
      | transcript[ ]of[ ](?:the[ ])?session|(?<![\w.])[45]\d\d[ -]\#?[45]\.\d+\.\d
      | user[ ]unknown|unknown[ ]user|invalid[ ](?:user|recipient)|mailbox[ ](?:is[ ])?full
      | (?:送信|配信|配送)(?:でき|出来|されません|に失敗)""",
    re.IGNORECASE | re.VERBOSE,
)


def _is_from_mail_system(notice: _Notice, *, has_fields: bool = False) -> bool:
    """`has_fields` says that it holds the fields of RFC 3464, which are a sign in themselves."""
    if notice.header("x-failed-recipients"):
        return True
    sender = decode_words(notice.header("from"))
    in_subject = bool(_FAILURE_SUBJECT.search(notice.subject))
    in_words = has_fields or bool(_FAILURE_WORDS.search(" ".join(notice.text.split())))
    if _DAEMON.search(sender):
        return in_subject or in_words or bool(notice.returned)
    postmaster = bool(_POSTMASTER.search(sender))
    if _is_answer(notice):
        # A gateway that answers with "Re:" opens with the failure. A postmaster in person does not.
        return postmaster and bool(_FAILURE_WORDS.search(notice.text.lstrip().partition("\n")[0]))
    if postmaster or notice.is_report:
        return in_subject or in_words
    null_sender = notice.header("return-path").lower().startswith(("<>", "<mailer-daemon"))
    automatic = notice.header("auto-submitted").lower().startswith("auto")
    if not (null_sender or automatic or _ROBOT.search(sender)):
        return False
    # Programs also write of parcels that were not delivered, but return no mail with that.
    signs = (in_words, has_fields or bool(notice.returned), null_sender and in_subject)
    return sum(signs) >= 2


def _is_answer(notice: _Notice) -> bool:
    """Whether its subject is that of a reply, a forward or an auto-reply."""
    return bool(_ANSWER.match(notice.subject))


# Reports in a mailbox, among people's mail.

# The headers by which `may_be_report` decides, in the order in which it reads them.
REPORT_HEADERS = (
    *("from", "subject", "content-type", "return-path", "auto-submitted"),
    *("x-failed-recipients", "x-apple-unsubscribe"),
)
_MAX_CLUES = 20
_COMPLAINT_SUBJECT = re.compile(r"abuse|complaint|feedback.report", re.IGNORECASE)
_MESSAGE_ID = re.compile(r"[^<>\s\0]{1,900}@[^<>\s\0]{1,255}")
# Outlook and Gmail may replace a Message-ID, and then keep the sender's in a header of their own.
_ID_HEADERS = ("message-id", "x-microsoft-original-message-id", "x-google-original-message-id")


def may_be_report(headers: HeaderBlock) -> bool:
    """Whether the mail is worth downloading for `read_mailed_report`, by its `REPORT_HEADERS`."""
    sender, subject, content_type, return_path, automatic, failed, unsubscribe = (
        decode_header((headers.first(name) or b"")[:MAX_TEXT]).lower() for name in REPORT_HEADERS
    )
    if failed or unsubscribe or content_type.startswith("multipart/report"):
        return True
    if _DAEMON.search(sender) or _POSTMASTER.search(sender) or "staff@hotmail.com" in sender:
        return True
    if return_path.startswith(("<>", "<mailer-daemon")) or automatic.startswith("auto-replied"):
        return True
    is_program = automatic.startswith("auto") or bool(_ROBOT.search(sender))
    is_feedback = content_type.startswith("multipart/") and bool(_COMPLAINT_SUBJECT.search(subject))
    return is_feedback or (is_program and bool(_FAILURE_SUBJECT.search(subject)))


def read_mailed_report(data: bytes, recipients: Sequence[str]) -> MailedReport | None:
    """None if it is no bounce or complaint. `recipients` are the addresses that it came to."""
    notice = _parse_notice(data)
    reports = _reports_in(notice)
    return _with_clues(notice, reports, data, recipients) if reports else None


def read_complaint(data: bytes) -> MailedReport | None:
    """None if it is no complaint. Only the return path that it quotes says which mail it means.

    A Message-ID would not do, since each recipient of a mail knows that of the others' copies.
    """
    notice = _parse_notice(data)
    reports = [each for each in _reports_in(notice) if each.kind is ReportKind.COMPLAINT]
    # Each copy that passes through here has other trace headers, and is still the same complaint.
    body = data.partition(CRLF * 2)[2]
    return replace(_with_clues(notice, reports, body, ()), about_ids=()) if reports else None


def _with_clues(
    notice: _Notice, reports: Sequence[Report], data: bytes, recipients: Sequence[str]
) -> MailedReport:
    fields = _first_fields("\n".join([*notice.parts.values(), _feedback(notice) or ""]))
    senders = f"{notice.returned.get('return-path', '')} {fields.get('original-mail-from', '')}"
    # A server may write a mail's MIME anew each time that it is fetched, so the bytes come last.
    own = [notice.header(name) for name in ("message-id", "from", "date")]
    said = [(each.recipient, each.kind, each.status) for each in reports]
    identity = json.dumps([own, said]).encode() if own[0] else data[:MAX_READ_BYTES]
    return MailedReport(
        id=hashlib.sha256(identity).hexdigest()[:32],
        own_ids=_message_ids(map(notice.header, (*_ID_HEADERS, OWN_ID_HEADER.lower()))),
        return_paths=(*recipients[:_MAX_CLUES], *_addresses_in(senders)[:_MAX_CLUES]),
        about_ids=_ids_of_original(notice, fields),
        reports=tuple(reports),
    )


def _ids_of_original(notice: _Notice, fields: dict[str, str]) -> tuple[str, ...]:
    """The Message-IDs of the mail that the report is about, from the surest place that has any.

    The other places are ignored, since they may name other mail of ours in the same thread.
    """
    quoted = [notice.returned.get(name, "") for name in _ID_HEADERS]
    return (
        _message_ids([*quoted, fields.get("x-original-message-id", "")])
        or _message_ids([_first_fields(notice.text).get("message-id", "")])
        or _message_ids([notice.header("in-reply-to")])
        or _message_ids([notice.header("references").rpartition("<")[2]])
    )


def _message_ids(values: Iterable[str]) -> tuple[str, ...]:
    """The first id of each value, in angle brackets even if the reporter has left them out."""
    found = (_MESSAGE_ID.search(each[:MAX_TEXT]) for each in values)
    return tuple(f"<{printable(each[0], MAX_TEXT)}>" for each in found if each)


# Complaints: the Abuse Reporting Format (RFC 5965), and Microsoft's and Apple's own forms.

# These types of RFC 6430 and RFC 6591 are no complaints. "dkim" is a draft's name for the second.
_NO_COMPLAINT = ("not-spam", "auth-failure", "dkim")


def _read_complaint(notice: _Notice) -> list[Report] | None:
    if (feedback := _feedback(notice)) is not None:
        fields = list(_parse_fields(feedback))
        feedback_type = dict(fields).get("feedback-type", "abuse")
        named = [value for name, value in fields if name == "original-rcpt-to"]
        # RFC 6590: the provider may have removed or disguised the address.
        return _complaints(feedback_type, _addresses_in(" ".join(named)) or [_addressee(notice)])
    if "staff@hotmail.com" in notice.header("from").lower() and notice.returned:
        return _complaints("abuse", [_addressee(notice)])
    if notice.header("x-apple-unsubscribe").lower() == "true":
        return _complaints("opt-out", [_only_address(notice.header("from"))])
    return None


def _complaints(feedback_type: str, recipients: Sequence[str | None]) -> list[Report]:
    if feedback_type.lower().startswith(_NO_COMPLAINT):
        return []
    text = _one_line(feedback_type)
    return [Report(each, None, text, ReportKind.COMPLAINT) for each in recipients]


def _feedback(notice: _Notice) -> str | None:
    """The fields for programs, which are among the text if the MIME is broken."""
    declared = notice.report_type == "feedback-report"
    if "feedback-report" in notice.parts:
        return notice.parts["feedback-report"] if declared or not _is_answer(notice) else None
    return notice.text if declared and "feedback-type:" in notice.text.lower() else None


def _addressee(notice: _Notice) -> str | None:
    headers = notice.returned
    return _only_address(headers.get("x-hmxmroriginalrecipient") or headers.get("to", ""))


# Delivery status notifications (RFC 3464 and RFC 6533), also with their MIME broken.

# RFC 3464 §2.3.3. After "relayed" and "expanded" the mail has gone on, and may be heard of no more.
_ACTIONS = {
    "failed": ReportKind.FAILED,
    "delayed": ReportKind.DELAYED,
    "delivered": ReportKind.DELIVERED,
    "relayed": ReportKind.DELIVERED,
    "expanded": ReportKind.DELIVERED,
    # Not in the RFC, but in use.
    "failure": ReportKind.FAILED,
    "expired": ReportKind.FAILED,
}
_SUCCESSES = {each.value for each in Action if each.is_success}
_CLASSES = {"2": ReportKind.DELIVERED, "4": ReportKind.DELAYED, "5": ReportKind.FAILED}
_RECIPIENT_FIELDS = ("original-recipient", "final-recipient")
_STATUS_FIELDS = (*_RECIPIENT_FIELDS, "action", "status", "diagnostic-code")
_REQUIRED = {"final-recipient", "action", "status"}
_FIRST_FIELD = re.compile(r"^(?:reporting-mta|(?:final|original)-recipient):", re.I | re.M)
_DIAGNOSTIC_TYPE = re.compile(r"[\w-]+ ?; ?")


def _read_delivery_status(notice: _Notice) -> list[Report] | None:
    if "disposition-notification" in (*notice.parts, notice.report_type):
        return []  # RFC 8098: a read receipt.
    prose, source = notice.text, notice.parts.get("delivery-status")
    if source is None:
        found = _FIRST_FIELD.search(prose)
        prose, source = (prose[: found.start()] if found else prose), prose
    groups = [
        (group, kind)
        for group in islice(_groups(source), MAX_RECIPIENTS)
        if (kind := _kind_of_group(group)) and ("action" in group or "final-recipient" in group)
    ]
    declared = notice.is_report and "delivery-status" in notice.parts
    if not groups or not (declared or _is_from_mail_system(notice, has_fields=True)):
        return None
    excerpts = _excerpts_of(prose, [name for group, _ in groups for name in _names(group)])
    reports = []
    for group, kind in groups:
        names = _names(group)
        excerpt = "\n".join(excerpts.pop(name.lower(), "") for name in names)
        status, diagnostic = group.get("status", ""), group.get("diagnostic-code", "")
        text = _without_type(diagnostic) or _reason_in(excerpt) or status
        recipient = names[0] if names else None
        report = _classified(kind, recipient, status, text, excerpt)
        action = group.get("action", "").lower().partition(" ")[0]
        reports.append(replace(report, action=action) if action in _SUCCESSES else report)
    return reports


def _groups(text: str) -> Iterator[dict[str, str]]:
    """Yields each recipient's fields. Blank lines are unreliable, so a repeat starts a group."""
    group: dict[str, str] = {}
    for paragraph in text.split("\n\n"):
        for name, value in _parse_fields(paragraph):
            if name in group:
                yield group
                group = {}
            if name in _STATUS_FIELDS:
                group[name] = value
        if group.keys() >= _REQUIRED:
            yield group
            group = {}
    if group:
        yield group


def _kind_of_group(group: dict[str, str]) -> ReportKind | None:
    for action, kind in _ACTIONS.items():
        if group.get("action", "").lower().startswith(action):
            return kind
    status = _STATUS.match(group.get("status", ""))
    return _CLASSES.get(status[0][0]) if status else None


def _names(group: dict[str, str]) -> list[str]:
    """The group's addresses. The original recipient is first, since the sender knows that one."""
    names = []
    for field in _RECIPIENT_FIELDS:
        value = group.get(field, "")
        if value.lower().startswith("utf-8"):
            value = from_unitext(value)
        names += _addresses_in(value)[-1:]
    return names


def _without_type(diagnostic: str) -> str:
    """Drops the type, such as "smtp;", that starts a diagnostic code (RFC 3464 §2.3.6)."""
    return (
        diagnostic[found.end() :] if (found := _DIAGNOSTIC_TYPE.match(diagnostic)) else diagnostic
    )


# The JSON notifications of Amazon SES, as Amazon SNS sends them by mail.

# For each type of notification: its object, that object's list of recipients, and the kind.
_SES_TYPES = {
    "Bounce": ("bounce", "bouncedRecipients", ReportKind.FAILED),
    "Complaint": ("complaint", "complainedRecipients", ReportKind.COMPLAINT),
    "Delivery": ("delivery", "recipients", ReportKind.DELIVERED),
    "DeliveryDelay": ("deliveryDelay", "delayedRecipients", ReportKind.DELAYED),
}


def _read_amazon(notice: _Notice) -> list[Report] | None:
    # Sendmail breaks a line that is too long for SMTP, and marks the place with "!".
    outer = _json_object(notice.text.replace("!\n ", "").replace("!\n", ""))
    message = _json_object(_string(outer, "Message")) or outer
    return None if _is_answer(notice) else read_ses_event(message)


def read_ses_event(message: object) -> list[Report] | None:
    """None means that it is no bounce, complaint, delivery or delay."""
    name = _string(message, "notificationType") or _string(message, "eventType")
    if name not in _SES_TYPES or not isinstance(message, dict):
        return None
    key, list_key, kind = _SES_TYPES[name]
    event = message.get(key)
    recipients = event.get(list_key) if isinstance(event, dict) else None
    if not isinstance(recipients, list):
        return None
    recipients = recipients[:MAX_RECIPIENTS]
    type, subtype = _string(event, "bounceType"), _string(event, f"{key}SubType")
    if kind is ReportKind.COMPLAINT and "Suppress" not in subtype:
        feedback_type = _string(event, "complaintFeedbackType") or "abuse"
        return _complaints(feedback_type, [_address(each) for each in recipients])
    if kind is ReportKind.COMPLAINT:
        # SES has dropped the mail, because of an earlier complaint.
        kind = ReportKind.FAILED
    summary = _string(event, "smtpResponse") or subtype or _string(event, "delayType")
    is_hard, reports = is_hard_at_ses(type, subtype), []
    for each in recipients:
        status, text = _string(each, "status"), _string(each, "diagnosticCode")
        # An out-of-office answer comes as such a bounce, with none of a DSN's fields.
        if (type, subtype) != ("Transient", "General") or status or text or _string(each, "action"):
            reports.append(provider_report(kind, _address(each), status, text or summary, is_hard))
    return reports


def is_soft_at_ses(type: str) -> bool:
    return type.lower() in ("transient", "temporary")


def is_hard_at_ses(type: str, subtype: str) -> bool:
    """For a suppressed address SES has asked no server, so its diagnostic is no evidence."""
    return not is_soft_at_ses(type) and "Suppress" not in subtype


def _json_object(text: str) -> dict[str, Any]:
    """The object that starts the text. SNS writes a footer after it."""
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _string(holder: object, key: str) -> str:
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, str) else ""


def _address(recipient: object) -> str | None:
    return _only_address(
        recipient if isinstance(recipient, str) else _string(recipient, "emailAddress")
    )


# Free text. Nearly all of it is an apology, each address with its reason, and the returned mail.

# The places where a failed address may stand, from the surest to the least sure.
_PLACES = [
    re.compile(rf"{lead}(?P<address>(?x:{_ADDRESS.pattern}))", re.IGNORECASE | re.MULTILINE)
    for lead in (
        r"^[ \t*>-]{0,20}(?:[45]\d\d (?:[45][.\d]{4,8} )?|rcpt to: ?)?[<\"]?",
        r"\b(?:to|for|recipients?|address|user)[:\s]{1,20}[<\"\[(]?",
        "",
    )
]
_NOT_A_RECIPIENT = re.compile(r"(?:mail from:?|sent by|contact|assistance)[^@]{0,40}@", re.I)
_STILL_TRYING = re.compile(
    r"""warning[ ](?:message[ ])?only|only[ ]a[ ](?:temporary[ ]failure[ ])?(?:warning|notif)
      | (?:not?|n't)[ ](?:need|have)[ ]to[ ]re-?send|(?:is|been|was)[ ]delayed
      | not[ ]yet[ ]been[ ]delivered|still[ ]being[ ]retried
      | will[ ](?:be[ ]retried|retry|(?:keep|continue)[ ](?:on[ ]|to[ ])?(?:try|retry|attempt))
      | attempts[ ]will[ ]continue""",
    re.IGNORECASE | re.VERBOSE,
)
_GAVE_UP = re.compile(r"permanent (?:fatal )?error|failed permanently|giv(?:en|ing) up", re.I)
_DELAY_SUBJECT = re.compile(
    r"(?:delivery status notification|delivery)?\W{0,3}(?:delay|warning)", re.I
)
_SUCCESS = re.compile(
    r"successfully (?:delivered|relayed)|delivered successfully"
    r"|your message (?:has been|was) (?:delivered|relayed) to",
    re.IGNORECASE,
)
_DENIAL = re.compile(r"\b(?:not|unable|fail\w*)\b|n't", re.IGNORECASE)


def _read_free_text(notice: _Notice) -> list[Report] | None:
    if not _is_from_mail_system(notice):
        return None
    text = _without_echoes(notice.text)
    kind = _kind_of_text(notice.subject, " ".join(text.split()))
    recipients = _recipients(notice, text)
    excerpts = _excerpts_of(text, recipients)
    if len(recipients) > 1:
        # Some systems give one reason for all, before the list.
        shared = _reason_in(text.partition(recipients[0])[0])
        return [
            _classified(kind, each, "", _reason_in(excerpt) or shared, excerpt)
            for each, excerpt in zip(recipients, excerpts.values(), strict=True)
        ]
    recipient = recipients[0] if recipients else _only_address(notice.returned.get("to", ""))
    excerpt = "".join(excerpts.values())
    # With one recipient, a reply is about that one wherever it stands.
    reason = _reason_in(excerpt) if _REPLY.search(excerpt) or not _REPLY.search(text) else ""
    return [_classified(kind, recipient, "", reason or _reason_in(text), text)]


def _kind_of_text(subject: str, words: str) -> ReportKind:
    if _GAVE_UP.search(words):
        return ReportKind.FAILED
    if _STILL_TRYING.search(words) or _DELAY_SUBJECT.match(subject):
        return ReportKind.DELAYED
    if _SUCCESS.search(words) and not _DENIAL.search(words):
        return ReportKind.DELIVERED
    return ReportKind.FAILED


def _recipients(notice: _Notice, text: str) -> list[str]:
    if listed := _addresses_in(notice.header("x-failed-recipients")):
        return listed
    ours = {
        address.lower()
        for value in (notice.header("to"), notice.header("from"))
        for address in _addresses_in(value)
    }
    text = _NOT_A_RECIPIENT.sub(" ", text)
    for place in _PLACES:
        found = _addresses_in(" ".join(each["address"] for each in place.finditer(text)))
        if recipients := [each for each in found if each.lower() not in ours]:
            return recipients
    return []
