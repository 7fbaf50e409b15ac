"""Turn-taking on a client's connection: which reply answers which command."""

from collections.abc import Callable, Generator
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from postroom.model.outcome import Phase
from postroom.smtp.response import Garbage, Response, ResponseParser
from postroom.smtp.secrets import MASK, Secrets

T = TypeVar("T")

Exchange: TypeAlias = Generator[Phase, Response, T]
"""A few commands and their replies. It yields a phase to wait for the next reply."""

Trace: TypeAlias = Callable[[str], None]

_EXCERPT_LENGTH = 80

# The first digit that cannot answer a command. RFC 5321 §4.3.2: only DATA is told to go on (3),
# and it is never told that it is done (2). AUTH may be told either.
_MISFITS: dict[Phase, int | None] = {**dict.fromkeys(Phase, 3), Phase.DATA: 2, Phase.AUTH: None}

AS_EXPECTED = Response(Phase.DATA, 354, None, "")
"""Stands for all the replies that an exchange said it expected."""


class Dialogue:
    """Runs one exchange at a time: `start` it, then move bytes until it is no longer `waiting`.

    Once the connection is of no more use, `ending` says why. Nothing is sent from then on, and
    every reply that an exchange waits for is that ending, so each exchange always has a result.
    """

    def __init__(self, trace: Trace | None = None) -> None:
        self.phase = Phase.GREETING
        self.waiting = False
        self.result: Any = None
        """What the last exchange returned."""
        self.ending: Response | None = None
        self._in_body = False
        self._out_of_step = False
        """Replies and commands no longer pair up, and may not have done for some time."""
        self._trace = trace
        self._secrets: Secrets | None = None
        self._parser = ResponseParser()
        self._exchange: Exchange[Any]
        self._unsent = ""
        self._expected: bytes | None = None
        """If just these bytes arrive next, the exchange knows what they mean without a parse."""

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
        data = self._unsent.encode()
        self._unsent = ""
        return data

    def receive(self, data: bytes) -> bool:
        """Takes bytes from the server, and says whether they completed a reply."""
        if self.ending is not None:
            return False
        parser = self._parser
        if (expected := self._expected) is not None:
            self._expected = None
            if data == expected and not self._unsent:
                self._resume(AS_EXPECTED)
                return True
        parser.feed(data)
        answered = False
        try:
            while parser.has_unread and self.ending is None:
                response = parser.read(self.phase)
                if response is not None and (self._secrets or self._trace):
                    response = self._masked_and_traced(response)
                if not self.waiting or self._unsent:
                    self._interrupt(response)
                    continue
                if response is None:
                    break
                answered, code = True, response.code or 0
                if code == 421:
                    # RFC 5321 §3.8: the server is closing, so this answers all that is outstanding.
                    self._end(response)
                elif code // 100 == _MISFITS[self.phase]:
                    self._lose_step(f"the server's reply does not fit the command: {response}")
                else:
                    self._resume(response)
        except Garbage as garbage:
            line = self._secrets.mask(garbage.line) if self._secrets else garbage.line
            excerpt = f": {line[:_EXCERPT_LENGTH]}" if line else ""
            self._lose_step(f"the server sent {garbage}{excerpt}")
        return answered

    def end(self, problem: str) -> None:
        """Gives the connection up, because it closed, timed out or cannot be trusted."""
        if self.ending is None:
            self._end(Response(self.phase, None, None, problem))

    def _give_up(self, problem: str) -> Response:
        """`end`, for the exchange that is running, which must then return."""
        self.ending = self.ending or Response(self.phase, None, None, problem)
        return self.ending

    def _say(self, command: str, shown: str | None = None) -> None:
        if self.ending is None:
            self._unsent += command + "\r\n"
            if self._trace:
                self._trace(f"> {shown or command}".rstrip())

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

    def _interrupt(self, response: Response | None) -> None:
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
