"""The client's side of an SMTP or LMTP session, without I/O.

Each step of a session is an *exchange*: a generator that queues commands, yields to wait for a
reply, and returns a result. `transports/connection.py` moves the bytes to and from a socket.
"""

import re
from base64 import b64encode
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeAlias, TypeVar

from postroom.model.dsn import DsnRequest
from postroom.model.errors import InvalidInput
from postroom.model.repeats import KEYWORD, RepeatOffer
from postroom.model.results import Phase
from postroom.model.values import SECOND, read_only

# Parsing the server's replies, and masking any credentials that they echo.

# RFC 5321 §4.5.3.1.5 allows a line 512 bytes, but servers append diagnostics well past that.
MAX_LINE_BYTES = 4096
MAX_LINES = 100
MAX_REPLY_BYTES = 16384

MASK = "***"

# RFC 5321 §4.2: the text may be missing, and a hyphen says that more lines follow.
_LINE = re.compile(r"([2-5][0-9][0-9])(?:([ -])(?:([245]\.[0-9]{1,3}\.[0-9]{1,3})(?: |$))?(.*))?")

# Shorter pieces of a secret could be ordinary words, which masking would give away.
_FRAGMENT_LENGTH = 8


@read_only
class Response:
    """A server's reply or, when `code` is None, the reason why there is none."""

    phase: Phase
    code: int | None
    status: str | None
    text: str

    @property
    def positive(self) -> bool:
        return self.code is not None and self.code < 400

    def __str__(self) -> str:
        return " ".join(str(part) for part in (self.code, self.status, self.text) if part)


class ReplySyntaxError(Exception):
    """The bytes are not an SMTP reply. `line` is the one at fault, if it is worth showing."""

    def __init__(self, problem: str, line: str = "") -> None:
        super().__init__(problem)
        self.line = line


class ResponseParser:
    """Takes bytes in pieces of any size, and gives whole replies."""

    def __init__(self) -> None:
        self.has_unread = False
        """Whether anything has arrived beyond the replies already read, if only a byte."""
        self._buffer = b""
        # The reply that is being read.
        self._code = ""
        self._status: str | None = None
        self._lines: list[str] = []
        self._size = 0

    def feed(self, data: bytes) -> None:
        if data:
            self._buffer += data
            self.has_unread = True

    def read(self, phase: Phase) -> Response | None:
        """The next whole reply, or None until more arrives. Raises ReplySyntaxError."""
        while end := self._buffer.find(b"\n", 0, MAX_LINE_BYTES) + 1:
            self._size += end
            if self._size > MAX_REPLY_BYTES:
                raise ReplySyntaxError(f"a reply of more than {MAX_REPLY_BYTES} bytes")
            line = self._buffer[:end].rstrip(b"\r\n").decode("utf-8", "replace")
            self._buffer = self._buffer[end:]
            if self._add_line(line):
                text = "\n".join(self._lines)
                self._lines, self._size, self.has_unread = [], 0, bool(self._buffer)
                return Response(phase, int(self._code), self._status, text)
            if len(self._lines) == MAX_LINES:
                raise ReplySyntaxError(f"a reply of more than {MAX_LINES} lines")
        if len(self._buffer) >= MAX_LINE_BYTES:
            raise ReplySyntaxError(f"a line of more than {MAX_LINE_BYTES} bytes")
        return None

    def _add_line(self, line: str) -> bool:
        """Returns whether it is the last line of its reply."""
        match = _LINE.fullmatch(line)
        if match is None:
            raise ReplySyntaxError("something that is not SMTP", _without_controls(line))
        code, separator, status, text = match.groups("")
        if status and status[0] != code[0]:
            # A status of another class than its code would mislead whoever reads it.
            status, text = "", line[4:]
        if not self._lines:
            self._code, self._status = code, status or None
        elif code != self._code:
            # RFC 5321 §4.2.1: every line of a reply has the same code.
            problem = "a reply whose lines have different codes"
            raise ReplySyntaxError(problem, _without_controls(line))
        elif status and self._status is None:
            # Cyrus gives the status on the last line only.
            self._status = status
        self._lines.append(_without_controls(text).strip())
        return separator != "-"


class Secrets:
    """The credentials that a connection has sent, in each form that they were sent in."""

    def __init__(self) -> None:
        self._secrets: list[str] = []
        self._fragments: set[str] = set()

    def add(self, secret: str) -> None:
        if as_echoed := _without_controls(secret).strip():
            self._secrets.append(as_echoed)
            self._secrets.sort(key=len, reverse=True)
            self._fragments.update(_fragments_of(as_echoed))

    def mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        # A server that quotes a command often cuts it short, or folds it over lines.
        pieces: list[str] = []
        masked_until = 0
        for start, fragment in enumerate(_fragments_of(text)):
            if fragment in self._fragments:
                if start > masked_until or not pieces:
                    pieces += text[masked_until:start], MASK
                masked_until = start + _FRAGMENT_LENGTH
        return "".join(pieces) + text[masked_until:]


def _fragments_of(text: str) -> list[str]:
    starts = range(len(text) - _FRAGMENT_LENGTH + 1)
    return [text[start : start + _FRAGMENT_LENGTH] for start in starts]


def _without_controls(text: str) -> str:
    """The text without anything that could control a terminal or forge a line in a log."""
    if text.isprintable():
        return text
    return "".join(character for character in text.replace("\t", " ") if character.isprintable())


# What a client says to log in, in the SASL mechanisms PLAIN, LOGIN and XOAUTH2.

PASSWORD_MECHANISMS = ("PLAIN", "LOGIN")
"""In order of preference."""


@dataclass(frozen=True, slots=True)
class SaslLogin:
    mechanism: str
    secret: str = field(repr=False)
    answers: tuple[str, ...] = field(repr=False)
    """In base64 and in order. The last one holds the secret."""
    client_first: bool = True
    """Whether the first answer may go with the AUTH command."""


def password_login(username: str, password: str, offered: Set[str]) -> SaslLogin | None:
    """The best of the offered mechanisms, or None if we speak none of them."""
    if "PLAIN" in offered:
        return SaslLogin("PLAIN", password, (_encode(f"\0{username}\0{password}"),))
    if "LOGIN" in offered:
        return SaslLogin(
            "LOGIN", password, (_encode(username), _encode(password)), client_first=False
        )
    return None


def token_login(username: str, token: str) -> SaslLogin:
    return SaslLogin("XOAUTH2", token, (_encode(f"user={username}\1auth=Bearer {token}\1\1"),))


def refuses_mechanism(response: Response) -> bool:
    """Whether a reply to AUTH turns down the mechanism, and so says nothing of the password."""
    # RFC 4954 §4 asks for 504 5.5.4. A 534 is left out: Gmail says it of a password.
    if response.code in (500, 501, 503):
        return response.status in ("5.5.1", "5.5.4", "5.7.4")
    return response.code in (502, 504)


def _encode(text: str) -> str:
    # A password from the environment may hold bytes that are not UTF-8.
    return b64encode(text.encode("utf-8", "surrogateescape")).decode()


# The session.

T = TypeVar("T")

Exchange: TypeAlias = Generator[Phase, Response, T]
Trace: TypeAlias = Callable[[str], None]
"""Is given each line of a session: "> " is sent, "< " is received, and "* " is a remark."""

BLOCK_BYTES = 128 * 1024

# RFC 5321 §4.5.3.1.8: every server has room for this many. Many hang up on a client that goes
# far past their limit, so we look at the replies before naming more.
RECIPIENTS_PER_GROUP = 100

# RFC 5321 §4.5.3.1.4, less the CRLF.
_MAX_COMMAND_LENGTH = 510
_MAX_EXCERPT_LENGTH = 80

# The grammar was checked at submission. This only ensures that nothing in an address can end the
# path or the line: no control characters, and no space or angle bracket outside quotes.
_CONTROL = r"\x00-\x1f\x7f-\x9f\ud800-\udfff"
_PATH = re.compile(rf'(?:[^ <>"{_CONTROL}]++|"(?:[^"\\{_CONTROL}]|\\[^{_CONTROL}])*+")++')

# LF rather than CRLF, since some servers take a bare LF for the end of a line.
_LEADING_DOT = re.compile(rb"\n\.")

# The first digit that cannot answer a command. RFC 5321 §4.3.2: only DATA is told to go on (3),
# and it is never told that it is done (2). AUTH may be told either.
_WRONG_CLASS: dict[Phase, int | None] = {**dict.fromkeys(Phase, 3), Phase.DATA: 2, Phase.AUTH: None}

# The server's store and its window in seconds. Later parameters are left for later releases.
_REPEAT_OFFER = re.compile(r"([A-Z0-9]{1,64}) ([1-9][0-9]{0,9})(?: .*)?")

# Stands for the positive replies to MAIL, RCPT and DATA together.
_ALL_ACCEPTED = Response(Phase.DATA, 354, None, "")


@dataclass(frozen=True, slots=True)
class Extensions:
    """What a server offers in its answer to EHLO."""

    pipelining: bool = False
    size: bool = False
    eight_bit: bool = False
    utf8: bool = False
    starttls: bool = False
    mechanisms: frozenset[str] = frozenset()
    repeats: RepeatOffer | None = None
    dsn: bool = False

    @classmethod
    def from_ehlo(cls, text: str) -> Self:
        offered: dict[str, list[str]] = {}
        # RFC 5321 §4.1.1.1: the first line is the server's name, and keywords have no case.
        for line in text.upper().split("\n")[1:]:
            # Some servers write "AUTH=LOGIN", for old clients.
            keyword, *parameters = line.replace("=", " ").split() or [""]
            offered.setdefault(keyword, []).extend(parameters)
        repeats = _REPEAT_OFFER.fullmatch(" ".join(offered.get(KEYWORD, ())))
        return cls(
            pipelining="PIPELINING" in offered,
            size="SIZE" in offered,
            eight_bit="8BITMIME" in offered,
            utf8="SMTPUTF8" in offered,
            starttls="STARTTLS" in offered,
            mechanisms=frozenset(offered.get("AUTH", ())),
            repeats=RepeatOffer(repeats[1], int(repeats[2]) * SECOND) if repeats else None,
            dsn="DSN" in offered,
        )


@dataclass(frozen=True, slots=True)
class Unsendable:
    """Why a recipient cannot even be named to this server."""

    status: str
    text: str


_BAD_SENDER = Unsendable("5.1.7", "the sender's address cannot be written in an SMTP command")
_BAD_RECIPIENT = Unsendable("5.1.3", "the address cannot be written in an SMTP command")
_UTF8_SENDER = Unsendable("5.6.7", "the sender's address needs SMTPUTF8, which the server lacks")
_UTF8_RECIPIENT = Unsendable("5.6.7", "the address needs SMTPUTF8, which the server lacks")


@read_only
class EnvelopeCommands:
    """A mail's envelope, as one server can be told it."""

    mail_command: str
    recipients: list[str]
    """Those who can be named in a RCPT command."""
    unsendable: dict[str, Unsendable]
    parameters: Mapping[str, str] | None = None
    """What follows the address in RCPT, for the recipients that have any."""

    def rcpt_command(self, recipient: str) -> str:
        command = f"RCPT TO:<{recipient}>"
        return command + self.parameters.get(recipient, "") if self.parameters else command


@read_only
class EnvelopeResult:
    """How a server took an envelope. Each recipient is in just one of the first three fields."""

    accepted: list[str]
    """The server now waits for the mail, for these."""
    refused: dict[str, tuple[Response, bool]]
    """Refused at RCPT: the reply, and whether someone had been accepted before it."""
    failed: list[str]
    """Still in the transaction when it failed as a whole."""
    failure: Response | None
    out_of_step: bool = False
    """The replies did not pair up with the commands, so none of them counts."""


def check_hostname(hostname: str) -> None:
    if not re.fullmatch(r"[!-~]{1,255}", hostname):
        raise InvalidInput("hostname", f"{hostname!r} cannot be sent in EHLO; use an ASCII name")


def fit_envelope(
    sender: str,
    recipients: Sequence[str],
    raw: bytes,
    extensions: Extensions,
    is_repeat: bool = False,
    dsn: Mapping[str, DsnRequest] | None = None,
) -> EnvelopeCommands:
    """Writes MAIL with the extensions that the mail needs, and finds who cannot be named."""
    if sender and not _PATH.fullmatch(sender):
        return EnvelopeCommands("", [], dict.fromkeys(recipients, _BAD_SENDER))
    needs_utf8 = not sender.isascii()
    # RFC 6531 §3.2: such an address must not be sent to a server that does not offer SMTPUTF8.
    if needs_utf8 and not extensions.utf8:
        return EnvelopeCommands("", [], dict.fromkeys(recipients, _UTF8_SENDER))

    named: list[str] = []
    unsendable: dict[str, Unsendable] = {}
    for recipient in recipients:
        if not _PATH.fullmatch(recipient):
            unsendable[recipient] = _BAD_RECIPIENT
        elif recipient.isascii():
            named.append(recipient)
        elif extensions.utf8:
            named.append(recipient)
            needs_utf8 = True
        else:
            unsendable[recipient] = _UTF8_RECIPIENT

    command = f"MAIL FROM:<{sender}>"
    if extensions.size and raw:
        command += f" SIZE={len(raw)}"
    # Relayed mail goes as it is even without these extensions: re-encoding breaks signatures.
    if not raw.isascii():
        if extensions.eight_bit:
            command += " BODY=8BITMIME"
        needs_utf8 = needs_utf8 or not _header_block(raw).isascii()
    if has_utf8 := needs_utf8 and extensions.utf8:
        command += " SMTPUTF8"
    if is_repeat and extensions.repeats:
        command += f" {KEYWORD}"
    if not (dsn and extensions.dsn):
        return EnvelopeCommands(command, named, unsendable)
    # RFC 3461 §5.2.1. A mail's recipients all have the same RET and ENVID.
    command += next(iter(dsn.values())).for_mail()
    parameters = {recipient: request.for_rcpt(has_utf8) for recipient, request in dsn.items()}
    return EnvelopeCommands(command, named, unsendable, parameters)


def needs_downgrade(raw: bytes, extensions: Extensions) -> bool:
    """Whether the mail has 8-bit bytes where this server has not offered to take them."""
    # RFC 6152 §3 for the body, and RFC 6531 §3.2 for the headers.
    if not extensions.eight_bit:
        return not raw.isascii()
    return not extensions.utf8 and not _header_block(raw).isascii()


def _header_block(raw: bytes) -> bytes:
    if raw.startswith(b"\r\n"):
        return b""
    end = raw.find(b"\r\n\r\n")
    return raw if end < 0 else raw[:end]


def stuffed(raw: bytes, block_size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The mail with its leading dots doubled (RFC 5321 §4.5.2), and without the final dot.

    It comes in blocks, so that a large mail is never copied whole.
    """
    starts_line = True
    for start in range(0, len(raw), block_size):
        block = raw[start : start + block_size]
        if starts_line and block[:1] == b".":
            yield b"."
        starts_line = block[-1:] == b"\n"
        # Finding one byte is far quicker than finding two, and base64 has no dots at all.
        if _LEADING_DOT.search(block, 0, block.rfind(b".") + 1):
            block = block.replace(b"\n.", b"\n..")
        yield block
    if raw and not raw.endswith(b"\r\n"):
        yield b"\r\n"


class SmtpClient:
    """One session. `start` an exchange, then move bytes until the client is no longer `waiting`.

    The exchanges, in order, are `greet`, `start_tls` with `hello`, and `log_in`; then for each mail
    `offer` and `finish` (in LMTP, `finish_each`), with the body between them; and last `quit`.

    Once the connection is of no more use, `ending` says why. Nothing is sent from then on, and
    every reply that an exchange waits for is that ending, so each exchange always has a result.
    """

    def __init__(self, hostname: str, trace: Trace | None = None, *, lmtp: bool = False) -> None:
        check_hostname(hostname)
        self.lmtp = lmtp
        self.extensions = Extensions()
        self.phase = Phase.GREETING
        self.waiting = False
        self.result: Any = None
        """What the last exchange returned."""
        self.ending: Response | None = None
        self.gave_secret = False
        """Whether the last login came as far as the password or token."""
        self._hostname = hostname
        self._trace = trace
        self._secrets: Secrets | None = None
        self._parser = ResponseParser()
        self._exchange: Exchange[Any]
        self._unsent = ""
        self._in_body = False
        self._needs_reset = False
        self._out_of_step = False
        """Replies and commands no longer pair up, and may not have done for some time."""
        self._reads = 0
        self._last_read = b""
        self._usual_acceptance: bytes | None = None
        """The bytes with which the server last accepted MAIL, one RCPT and DATA."""
        self._expected: bytes | None = None
        """If the next read is exactly these bytes, it means `_ALL_ACCEPTED`."""

    def start(self, exchange: Exchange[Any]) -> None:
        if self.waiting:
            raise RuntimeError("an exchange is already under way")
        self._exchange = exchange
        try:
            self.phase = next(exchange)
        except StopIteration as stop:
            self.result = stop.value
            return
        self.waiting = True
        if self.ending is not None:
            self._end(self.ending)

    def data_to_send(self) -> bytes:
        """The commands to write now. Only what arrives after this call can answer them."""
        data, self._unsent = self._unsent, ""
        return data.encode()

    def receive(self, data: bytes) -> bool:
        """Takes bytes from the server, and says whether they completed a reply."""
        if self.ending is not None:
            return False
        expected, self._expected = self._expected, None
        if data == expected and not self._unsent:
            self._resume(_ALL_ACCEPTED)
            return True
        self._reads += 1
        self._last_read = data
        self._parser.feed(data)
        answered = False
        try:
            while self._parser.has_unread and self.ending is None:
                response = self._parser.read(self.phase)
                if response is not None and (self._secrets or self._trace):
                    response = self._masked_and_traced(response)
                if not self.waiting or self._unsent:
                    self._spoke_out_of_turn(response)
                    break
                if response is None:
                    break
                answered, code = True, response.code or 0
                if code == 421:
                    # RFC 5321 §3.8: the server is closing, so this answers all that is outstanding.
                    self._end(response)
                elif code // 100 == _WRONG_CLASS[self.phase]:
                    self._lose_step(f"the server's reply does not fit the command: {response}")
                else:
                    self._resume(response)
        except ReplySyntaxError as error:
            line = self._secrets.mask(error.line) if self._secrets else error.line
            excerpt = f": {line[:_MAX_EXCERPT_LENGTH]}" if line else ""
            self._lose_step(f"the server sent {error}{excerpt}")
        return answered

    def end(self, problem: str) -> None:
        """Gives the connection up, because it closed, timed out or cannot be trusted."""
        if self.ending is None:
            self._end(Response(self.phase, None, None, problem))

    def greet(self) -> Exchange[Response]:
        greeting = yield Phase.GREETING
        if not greeting.positive:
            return greeting
        return (yield from self.hello())

    def hello(self) -> Exchange[Response]:
        # RFC 2033 §4.1: LHLO replaces both EHLO and HELO.
        self._say(f"{'LHLO' if self.lmtp else 'EHLO'} {self._hostname}")
        response = yield Phase.EHLO
        if response.positive:
            self.extensions = Extensions.from_ehlo(response.text)
        elif response.code is not None and response.code >= 500 and not self.lmtp:
            # RFC 5321 §3.2: a server that does not know EHLO may still know HELO.
            self._say(f"HELO {self._hostname}")
            response = yield Phase.EHLO
        return response

    def start_tls(self) -> Exchange[Response]:
        """Asks for TLS. Any byte between a positive reply and the handshake ends the session."""
        self._say("STARTTLS")
        response = yield Phase.TLS
        if response.positive:
            # RFC 3207 §4.2: forget all that was learnt in clear.
            self.extensions = Extensions()
        return response

    def log_in(self, login: SaslLogin) -> Exchange[Response]:
        self._secrets = self._secrets or Secrets()
        self._secrets.add(login.secret)
        self._secrets.add(login.answers[-1])
        command = f"AUTH {login.mechanism}"
        answers = list(login.answers)
        # RFC 4954 §4: an initial response must not take the command past the line limit.
        if login.client_first and len(f"{command} {answers[0]}") <= _MAX_COMMAND_LENGTH:
            self._say(f"{command} {answers.pop(0)}", shown=f"{command} {MASK}")
        else:
            self._say(command)
        self.gave_secret = not answers
        response = yield Phase.AUTH
        # XOAUTH2 describes a refusal in one more challenge, and refuses after an empty answer.
        for answer in (*answers, ""):
            if response.code != 334:
                break
            self._say(answer, shown=answer and MASK)
            self.gave_secret = self.gave_secret or answer == login.answers[-1]
            response = yield Phase.AUTH
        if response.positive and response.code != 235:
            return self._give_up("the server kept asking for more after it had the credentials")
        return response

    def offer(
        self, envelope: EnvelopeCommands, is_full: Callable[[Response], bool]
    ) -> Exchange[EnvelopeResult]:
        """MAIL, RCPT and DATA. `is_full` recognises the reply "too many recipients"."""
        recipients = envelope.recipients
        if self._needs_reset:
            self._say("RSET")
            reset = yield Phase.MAIL
            if not reset.positive:
                return EnvelopeResult(
                    [], {}, recipients, self._give_up(f"the server refused RSET: {reset}")
                )
        self._needs_reset = True

        pipelining = self.extensions.pipelining
        is_one_write = pipelining and len(recipients) == 1 and not self._trace
        if is_one_write:
            self._say(f"{envelope.mail_command}\r\n{envelope.rcpt_command(recipients[0])}\r\nDATA")
            # Most servers accept these in the same words each time, which spares three parses.
            self._expected = None if self._parser.has_unread else self._usual_acceptance
            said = 2
        else:
            self._say(envelope.mail_command)
            # How many of the RCPT commands and the DATA after them have been said.
            said = self._say_group(envelope, 0) if pipelining else 0
        first_read = self._reads + 1
        mail = yield Phase.MAIL
        if mail is _ALL_ACCEPTED:
            self.phase, self._in_body = mail.phase, True
            return EnvelopeResult(recipients, {}, [], None)

        accepted: list[str] = []
        refused: dict[str, tuple[Response, bool]] = {}
        response = mail
        for index, recipient in enumerate(recipients):
            if index == said:
                if not mail.positive:
                    break
                if accepted and is_full(response):
                    refused.update(dict.fromkeys(recipients[index:], (response, True)))
                    break
                said = self._say_group(envelope, index)
            response = yield Phase.RCPT
            if response.positive:
                accepted.append(recipient)
            else:
                refused[recipient] = (response, bool(accepted))

        data = None
        if said > len(recipients):
            data = yield Phase.DATA
        elif accepted and mail.positive:
            self._say("DATA")
            data = yield Phase.DATA

        if self._out_of_step:
            return EnvelopeResult([], {}, recipients, self.ending, out_of_step=True)
        if data is not None and data.positive:
            if accepted and mail.positive:
                self._in_body = True
                if is_one_write and self._reads == first_read and not self._parser.has_unread:
                    self._usual_acceptance = self._last_read
                return EnvelopeResult(accepted, refused, [], None)
            yield from self._leave_data(anyone_accepted=bool(accepted))
        if not mail.positive:
            return EnvelopeResult([], {}, recipients, mail)
        return EnvelopeResult([], refused, accepted, data if accepted else None)

    def try_recipient(self, envelope: EnvelopeCommands) -> Exchange[Response]:
        """MAIL and one RCPT, with no mail to follow. Gives the last reply."""
        [recipient] = envelope.recipients
        self._needs_reset = True
        self._say(envelope.mail_command)
        response = yield Phase.MAIL
        if response.positive:
            self._say(envelope.rcpt_command(recipient))
            response = yield Phase.RCPT
        return response

    def body(self, raw: bytes) -> Iterator[bytes]:
        """The blocks to write after an accepted offer. They never hold the final dot."""
        if self._trace:
            self._trace(f"> ({len(raw)} bytes of mail)")
        return stuffed(raw)

    def finish(self) -> Exchange[Response]:
        """The final dot. If the session has ended, none is sent and the phase stays DATA."""
        self._in_body = False
        self._say(".")
        response = yield Phase.END_OF_DATA
        self._needs_reset = not response.positive
        return response

    def finish_each(self, accepted: int) -> Exchange[list[Response]]:
        """`finish` for LMTP: a reply for each accepted recipient, in order (RFC 2033 §4.2)."""
        if self.ending is not None:
            return [self.ending] * accepted
        self._in_body = False
        self._say(".")
        responses: list[Response] = []
        while len(responses) < accepted and self.ending is None:
            responses.append((yield Phase.END_OF_DATA))
        self._needs_reset = not all(response.positive for response in responses)
        last = responses[-1]
        if last.code is not None:
            # A 421 answers for one recipient. The mail may be in the others' mailboxes already.
            problem = f"the server left without an answer for this recipient: {last}"
            last = Response(Phase.END_OF_DATA, None, None, problem)
        return responses + [last] * (accepted - len(responses))

    def quit(self) -> Exchange[None]:
        self._say("QUIT")
        yield Phase.EHLO
        self._give_up("the session is over")

    def _say(self, command: str, shown: str | None = None) -> None:
        if self.ending is None:
            self._unsent += command + "\r\n"
            if self._trace:
                self._trace(f"> {shown or command}".rstrip())

    def _say_group(self, envelope: EnvelopeCommands, start: int) -> int:
        """Says the next RCPTs, and DATA if it can follow them. Returns how many are said so far."""
        recipients, pipelining = envelope.recipients, self.extensions.pipelining
        end = start + (RECIPIENTS_PER_GROUP if pipelining else 1)
        for recipient in recipients[start:end]:
            self._say(envelope.rcpt_command(recipient))
        if pipelining and end >= len(recipients):
            self._say("DATA")
            return len(recipients) + 1
        return end

    def _leave_data(self, anyone_accepted: bool) -> Exchange[None]:
        """Gets out of a DATA that the server accepted though no mail may follow."""
        if anyone_accepted:
            # A dot could deliver an empty mail to them.
            self._give_up("the server refused the sender but took a recipient")
        elif self.lmtp:
            # RFC 2033 §4.2: DATA must fail here, and a dot would have no reply to wait for.
            self._give_up("the server asked for the mail though it took no recipient")
        else:
            # RFC 2920 §3.1: DATA may be accepted though no recipient was; send a single dot.
            self._say(".")
            yield Phase.END_OF_DATA

    def _masked_and_traced(self, response: Response) -> Response:
        if self._secrets:
            # A challenge is base64, in which an echo cannot be recognised.
            text = MASK if response.code == 334 else self._secrets.mask(response.text)
            if text != response.text:
                response = replace(response, text=text)
        if self._trace:
            lines = response.text.split("\n")
            status = f"{response.status} " if response.status else ""
            for number, line in enumerate(lines, 1):
                separator = " " if number == len(lines) else "-"
                self._trace(f"< {response.code}{separator}{status}{line}".rstrip())
        return response

    def _spoke_out_of_turn(self, response: Response | None) -> None:
        if response is None:
            self._lose_step("the server spoke out of turn")
        elif response.code == 421 or (self._in_body and not response.positive):
            # A server may refuse a mail that it is still being sent, such as one too large.
            self._end(response)
        else:
            self._lose_step(f"the server spoke out of turn: {response}")

    def _lose_step(self, problem: str) -> None:
        self._out_of_step = True
        self.end(problem)

    def _give_up(self, problem: str) -> Response:
        """`end`, for use inside the running exchange, which must then return."""
        self.ending = self.ending or Response(self.phase, None, None, problem)
        return self.ending

    def _end(self, ending: Response) -> None:
        self.ending = ending
        self._unsent = ""
        while self.waiting:
            self._resume(ending)

    def _resume(self, response: Response) -> None:
        try:
            self.phase = self._exchange.send(response)
        except StopIteration as stop:
            self.result = stop.value
            self.waiting = False
