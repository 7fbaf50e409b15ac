"""The syntax of an SMTP server's session: commands, logins and mail data in, and replies out.

The parsers follow RFC 5321 §4.1.2, and raise `CommandError` with the reply to send.
"""

import binascii
import re
from dataclasses import dataclass, field

from postroom.model.address_grammar import normalise
from postroom.model.dsn import MAIL_KEYWORDS, RCPT_KEYWORDS, DsnRequest
from postroom.model.errors import InvalidInput
from postroom.model.repeats import KEYWORD
from postroom.model.text import printable
from postroom.model.values import read_only

# RFC 5321 §4.5.3.1.4 asks for 512, and each extension adds to that. The line end counts.
MAX_COMMAND_BYTES = 4096
# RFC 4954 §4.
MAX_AUTH_LINE_BYTES = 12288
# RFC 5321 §4.5.3.1.2.
MAX_HELO_LENGTH = 255
# RFC 5321 §4.5.3.1.5 allows a reply line 512 bytes, with its codes and its line end.
MAX_REPLY_TEXT_LENGTH = 480

_STATUS = re.compile(r"[245]\.[0-9]{1,3}\.[0-9]{1,3}")


class ServerReply:
    """A final reply to a command. Its `line` is one line of ASCII, whatever the text holds."""

    def __init__(self, code: int, status: str, text: str) -> None:
        """`status` is the enhanced status code of RFC 3463, such as "2.1.5"."""
        if code // 100 not in (2, 4, 5):
            raise ValueError("not a final reply")
        if not _STATUS.fullmatch(status) or int(status[0]) != code // 100:
            status = f"{code // 100}.0.0"
        self.code, self.status, self.text = code, status, printable(text, MAX_REPLY_TEXT_LENGTH)
        self.accepts = code < 300
        self.line = f"{code} {status} {self.text}\r\n".encode("ascii", "replace")


class CommandError(Exception):
    """The command is refused with `reply`."""

    def __init__(self, code: int, status: str, text: str) -> None:
        self.reply = ServerReply(code, status, text)


# A pattern searches for two bytes more than twice as fast as `bytes.find` does.
_LEADING_DOT = re.compile(rb"\n\.")
_SEARCH_BYTES = 8192
_END_OF_DATA = b"\r\n.\r\n"


class InputBuffer:
    """Cuts a client's bytes into command lines, chunks and mail data, however they arrive."""

    def __init__(self) -> None:
        self._buffer = b""
        self._position = 0
        self._overlong: bytes | None = None
        """The start of a line that is too long. The rest of that line is dropped as it arrives."""
        self._at_line_start = True

    @property
    def unread(self) -> int:
        return len(self._buffer) - self._position + len(self._overlong or b"")

    def feed(self, data: bytes) -> None:
        self._buffer = self._buffer[self._position :] + data
        self._position = 0

    def clear(self) -> None:
        self._buffer, self._position, self._overlong = b"", 0, None

    def read_line(self) -> bytes | None:
        """Returns a line with its end, or None. An overlong line is cut, but is still too long."""
        if not self._buffer:
            return None
        start = self._position
        end = self._buffer.find(b"\n", start) + 1
        if not end:
            if self._overlong is None and self.unread > MAX_AUTH_LINE_BYTES:
                self._overlong = self._buffer[start : start + MAX_AUTH_LINE_BYTES + 1]
            if self._overlong is not None:
                self._move_to(len(self._buffer))
            return None
        line = self._overlong or self._buffer[start:end]
        self._overlong = None
        self._move_to(end)
        return line

    def read_chunk(self, max_size: int) -> bytes:
        piece = self._buffer[self._position : self._position + max_size]
        self._move_to(self._position + len(piece))
        return piece

    def read_data(self) -> tuple[bytes, bool]:
        """Returns the mail that has arrived after DATA, unstuffed, and whether it has ended.

        RFC 5321 §4.1.1.4: only CRLF ends a line here. A server that takes anything else for the
        end of a mail reads the rest as commands, which lets one mail smuggle a forged second one.
        """
        buffer, start = self._buffer, self._position
        if not buffer:
            return b"", False
        if self._at_line_start and buffer.startswith(b".", start):
            if buffer.startswith(b".\r\n", start):
                self._move_to(start + 3)
                return b"", True
            if buffer[start : start + 3] in (b".", b".\r"):
                return b"", False
            start += 1
        dot = _find_leading_dot(buffer, start)
        end = -1 if dot < 0 else buffer.find(_END_OF_DATA, max(start, dot - 2))
        if end >= 0:
            stop = end + 2
            self._move_to(end + len(_END_OF_DATA))
        else:
            stop = len(buffer) - _undecided(buffer, start)
            self._move_to(stop)
        self._at_line_start = buffer.endswith(b"\r\n", start, stop)
        data = buffer[start:stop]
        if 0 <= dot < stop:
            data = data.replace(b"\r\n.", b"\r\n")
        return data, end >= 0

    def _move_to(self, position: int) -> None:
        if position == len(self._buffer):
            # An idle connection should not keep its last mail in memory.
            self._buffer, position = b"", 0
        self._position = position


def _find_leading_dot(buffer: bytes, start: int) -> int:
    """Returns the position of the first dot that follows a line feed, or -1."""
    # Most of a large mail is base64, which has no dots. `find` skips that far faster than the
    # pattern can, so the pattern searches only a window after each dot that is found.
    position = start + 1
    while (position := buffer.find(b".", position)) >= 0:
        if match := _LEADING_DOT.search(buffer, position - 1, position + _SEARCH_BYTES):
            return match.start() + 1
        position += _SEARCH_BYTES
    return -1


def _undecided(buffer: bytes, start: int) -> int:
    """Counts the last bytes that may begin a line end or the final dot, and so have to wait."""
    if buffer.endswith(b"\r\n.\r", start):
        return 2
    return 1 if buffer.endswith((b"\r\n.", b"\r"), start) else 0


@read_only
class MailCommand:
    address: str
    """Normalised, or empty for the null sender."""
    utf8: bool = False
    size: int = 0
    """The size that the client declares, if it does."""
    is_repeat: bool = False
    dsn: DsnRequest | None = None


@read_only
class RcptCommand:
    address: str
    """Normalised, and always with a domain."""
    dsn: DsnRequest | None = None
    """Its NOTIFY and ORCPT, if it has either, with the mail's RET and ENVID."""


# Real clients put a space after the colon, and some leave the brackets out.
# RFC 5321 §4.1.1.3: a source route must be accepted, and should be ignored.
_PATH = (
    rb": *+(?:<(?:@(?:[^:<>\[\]\"]|\[[^\[\]<>]*+\])++:(?!>))?"
    rb'((?:[^<>"]++|"(?:[^"\\]|\\.)*+")*+)>|([^<> ]++))(?: ++(.*))?'
)
_FROM = re.compile(rb"FROM" + _PATH, re.IGNORECASE)
_TO = re.compile(rb"TO" + _PATH, re.IGNORECASE)
_CHUNK = re.compile(rb"([0-9]{1,20})( +LAST)?", re.IGNORECASE)
_NO_PARAMETERS = (False, 0, False, None)


def parse_helo(argument: bytes) -> str:
    name = argument.decode("utf-8", "replace")
    if not name or len(name) > MAX_HELO_LENGTH or not name.isprintable():
        raise CommandError(501, "5.5.4", "Give your host name, as in EHLO mail.example.com")
    return name


def parse_mail(argument: bytes) -> MailCommand:
    match = _FROM.fullmatch(argument)
    if match is None:
        raise CommandError(501, "5.5.2", "Write MAIL FROM:<address>")
    utf8, size, is_repeat, dsn = _parse_mail_parameters(match[3]) if match[3] else _NO_PARAMETERS
    path = match[1] or match[2]
    if path and not utf8 and not path.isascii():
        # RFC 6531 §3.5.
        raise CommandError(550, "5.6.7", "An address that is not ASCII needs SMTPUTF8")
    return MailCommand(_parse_address(path, "5.1.7") if path else "", utf8, size, is_repeat, dsn)


def parse_rcpt(
    argument: bytes, utf8: bool, postmaster_domain: str | None, of_mail: DsnRequest | None = None
) -> RcptCommand:
    match = _TO.fullmatch(argument)
    if match is None:
        raise CommandError(501, "5.5.2", "Write RCPT TO:<address>")
    dsn = _parse_rcpt_parameters(match[3], utf8, of_mail) if match[3] else None
    path = match[1] or match[2] or b""
    if path.lower() == b"postmaster":
        # RFC 5321 §4.5.1: the one name that needs no domain.
        if postmaster_domain is None:
            raise CommandError(550, "5.1.1", "This server has no mailboxes of its own")
        return RcptCommand(f"postmaster@{postmaster_domain}", dsn)
    if not utf8 and not path.isascii():
        # RFC 6531 §3.5.
        raise CommandError(553, "5.6.7", "An address that is not ASCII needs SMTPUTF8 after MAIL")
    return RcptCommand(_parse_address(path, "5.1.3"), dsn)


def parse_bdat(argument: bytes) -> tuple[int, bool] | None:
    """RFC 3030 §2: returns the chunk's size and whether it is the last, or None if malformed."""
    match = _CHUNK.fullmatch(argument)
    return None if match is None else (int(match[1]), match[2] is not None)


def _parse_address(path: bytes, status: str) -> str:
    try:
        # Some hosts write their name as DNS does, with a last dot.
        return normalise(path.decode().removesuffix("."), "address")
    except UnicodeDecodeError:
        raise CommandError(501, status, "The address is not UTF-8") from None
    except InvalidInput as error:
        raise CommandError(501, status, error.problem) from None


def _parse_mail_parameters(parameters: bytes) -> tuple[bool, int, bool, DsnRequest | None]:
    utf8, size, is_repeat, dsn = False, 0, False, []
    for parameter in parameters.split():
        keyword, equals, given = parameter.upper().partition(b"=")
        if keyword == b"SIZE":
            # RFC 1870 §3.
            if not given.isdigit() or len(given) > 20:
                raise CommandError(501, "5.5.4", "SIZE takes a number of bytes")
            size = int(given)
        elif keyword == b"BODY":
            if given not in (b"7BIT", b"8BITMIME"):
                raise CommandError(555, "5.5.4", "BODY is 7BIT or 8BITMIME here")
        elif keyword == b"SMTPUTF8":
            if equals:
                raise CommandError(501, "5.5.4", "SMTPUTF8 takes no value")
            utf8 = True
        elif keyword == KEYWORD.encode() and not equals:
            is_repeat = True
        # RFC 4954 §5: AUTH= is only the client's claim, so it is accepted and ignored.
        elif keyword != b"AUTH":
            dsn.append(parameter)
    return utf8, size, is_repeat, _parse_dsn(dsn, MAIL_KEYWORDS) if dsn else None


def _parse_rcpt_parameters(
    parameters: bytes, utf8: bool, of_mail: DsnRequest | None
) -> DsnRequest | None:
    request = _parse_dsn(parameters.split(), RCPT_KEYWORDS)
    if not utf8 and not request.orcpt.isascii():
        # RFC 6533 §3.
        raise CommandError(501, "5.5.4", "An ORCPT that is not ASCII needs SMTPUTF8 after MAIL")
    if not str(request):
        return None
    return request._replace(ret=of_mail.ret, envid=of_mail.envid) if of_mail else request


def _parse_dsn(parameters: list[bytes], keywords: tuple[str, ...]) -> DsnRequest:
    for parameter in parameters:
        name = parameter.partition(b"=")[0].upper().decode("ascii", "replace")
        if name not in keywords:
            # RFC 5321 §4.1.1.11.
            raise CommandError(555, "5.5.4", f"Unknown parameter {name}")
    try:
        return DsnRequest.parse(each.decode(errors="surrogateescape") for each in parameters)
    except InvalidInput as error:
        # RFC 3461 §5.1.
        raise CommandError(501, "5.5.4", f"{error.field} {error.problem}") from None


@dataclass(frozen=True, slots=True)
class AuthCredentials:
    name: str
    token: str = field(repr=False)


class AuthExchange:
    """One AUTH exchange (RFC 4954 §4). Each step returns the credentials, or a 334 for more."""

    def __init__(self) -> None:
        self._is_plain = False
        self._name: str | None = None

    def begin(self, argument: bytes) -> AuthCredentials | bytes:
        mechanism, _, initial = argument.partition(b" ")
        if mechanism.upper() not in (b"PLAIN", b"LOGIN"):
            raise CommandError(504, "5.5.4", "Use AUTH PLAIN or AUTH LOGIN")
        self._is_plain = mechanism.upper() == b"PLAIN"
        if initial:
            return self.respond(b"" if initial == b"=" else initial)
        # LOGIN's prompts are "Username:" and "Password:" in base64.
        return b"334 \r\n" if self._is_plain else b"334 VXNlcm5hbWU6\r\n"

    def respond(self, line: bytes) -> AuthCredentials | bytes:
        if line == b"*":
            raise CommandError(501, "5.7.0", "Login cancelled")
        try:
            text = binascii.a2b_base64(line, strict_mode=True).decode()
        except ValueError:
            raise CommandError(501, "5.5.2", "The response is not UTF-8 in base64") from None
        if self._is_plain:
            return _parse_plain(text)
        if self._name is None:
            self._name = text
            return b"334 UGFzc3dvcmQ6\r\n"
        return AuthCredentials(self._name, text)


def _parse_plain(text: str) -> AuthCredentials:
    """RFC 4616 §2."""
    if text.count("\0") != 2:
        raise CommandError(501, "5.5.2", "PLAIN takes NUL, the name, NUL and the token")
    acting_as, name, token = text.split("\0")
    if acting_as not in ("", name):
        raise CommandError(535, "5.7.8", "One account cannot act as another")
    return AuthCredentials(name, token)
