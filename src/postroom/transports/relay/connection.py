"""Joins an SMTP client to a socket, and keeps its time-outs."""

import asyncio
import math
import select
import ssl
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from postroom.smtp.client import Client
from postroom.smtp.dialogue import Exchange
from postroom.transports.network_errors import CLOSED, in_words
from postroom.transports.relay.timeouts import Timeouts

T = TypeVar("T")


class Connection(asyncio.Protocol):
    """Network trouble never raises here: it ends the client's dialogue, which says why."""

    def __init__(self, client: Client, timeouts: Timeouts) -> None:
        self.client = client
        self.tls: str | None = None
        self.tls_session: ssl.SSLObject | None = None
        self.tls_failed = False
        """It is in clear text because the STARTTLS that the server offered did not work."""
        self.on_close: Callable[[Connection], None] | None = None
        self._timeouts = timeouts
        self._reply_timeouts = timeouts.for_replies()
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.Transport | None = None
        self._has_input: Callable[[], object] = bool
        self._closed = False
        self._held_body = b""
        self._write_paused = False
        self._reply: asyncio.Future[Any] | None = None
        self._drained: asyncio.Future[None] | None = None
        self._deadline = math.inf
        self._on_idle: Callable[[Connection], object] | None = None
        self._allowed = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf

    def run(self, exchange: Exchange[T]) -> "asyncio.Future[T]":
        """Starts the exchange at once, and gives its result when it has one."""
        reply = self._reply = self._loop.create_future()
        self.client.start(exchange)
        self._carry_on()
        return reply

    def run_soon(self, exchange: Exchange[T]) -> "asyncio.Future[T]":
        """`run`, on the loop's next turn. Writes cost less in a row than amid other work."""
        reply = self._reply = self._loop.create_future()
        self.client.start(exchange)
        self._loop.call_soon(self._carry_on)
        return reply

    async def write_body(self, raw: bytes) -> None:
        for block in self.client.body(raw):
            self._write(block)
            if self._write_paused and not self._closed:
                self._drained = self._loop.create_future()
                self._allow(self._timeouts.data_block)
                await self._drained
                self._deadline = math.inf
            if self._closed:
                return

    def hold_body(self, raw: bytes, is_plain: bool) -> None:
        """Keeps the body back, to go in the same write as the final dot."""
        self._held_body = self.client.whole_body(raw, is_plain)

    def is_behind(self) -> bool:
        """Whether something has reached the socket that the event loop has not yet read."""
        return self._transport is None or self._transport.is_closing() or bool(self._has_input())

    async def catch_up(self) -> None:
        """Takes in what it is behind with."""
        if self._transport is None or self._transport.is_closing():
            self.abort(CLOSED)
            return
        self._allow(self._timeouts.data_block)
        while not self._closed and self.is_behind():
            await asyncio.sleep(0)
        self._deadline = math.inf

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        """Shakes hands after STARTTLS. Unlike the rest, it raises OSError."""
        if self._transport is None or self._transport.is_closing():
            raise ConnectionResetError
        secured = await self._loop.start_tls(
            self._transport,
            self,
            context,
            server_hostname=host,
            ssl_handshake_timeout=self._timeouts.connect,
        )
        if secured is None or self._closed:
            raise ConnectionResetError
        self._transport = secured
        self._note_tls(secured)

    def rest(self, on_idle: "Callable[[Connection], object]") -> None:
        """Calls `on_idle` unless the connection is used again soon."""
        self._allow(self._timeouts.idle, on_idle)

    def quit(self) -> "asyncio.Future[None]":
        """Says QUIT and closes, with little patience for the reply."""
        self._reply_timeouts = dict.fromkeys(self._reply_timeouts, self._timeouts.quit)
        return self.run(self.client.quit())

    def abort(self, problem: str = "the connection was given up") -> None:
        """Closes now. What has not yet been written never will be."""
        if self._closed:
            return
        self._closed = True
        if self._timer is not None:
            self._timer.cancel()
        if self._transport is not None:
            self._transport.abort()
        self.client.end(problem)
        self._carry_on()
        self.resume_writing()
        if self.on_close is not None:
            self.on_close(self)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if self._closed:
            self._transport.abort()
            return
        self._has_input = _input_check(transport.get_extra_info("socket").fileno())
        self._note_tls(transport)
        self._carry_on()

    def data_received(self, data: bytes) -> None:
        # Only a whole reply buys more time, so a server cannot hold us by trickling.
        if self.client.receive(data) or self.client.ending is not None:
            self._carry_on()

    def eof_received(self) -> None:
        self.abort(CLOSED)

    def connection_lost(self, exc: Exception | None) -> None:
        self.abort(f"the connection was lost: {in_words(exc)}" if exc else CLOSED)

    def pause_writing(self) -> None:
        self._write_paused = True

    def resume_writing(self) -> None:
        self._write_paused = False
        if self._drained is not None and not self._drained.done():
            self._drained.set_result(None)

    def _carry_on(self) -> None:
        client = self.client
        if not client.waiting:
            self._deadline = math.inf
            if self._reply is not None and not self._reply.done():
                self._reply.set_result(client.result)
            if client.ending is not None:
                self.abort()
        elif self._transport is not None:
            self._allow(self._reply_timeouts[client.phase])
            if commands := client.data_to_send():
                if self._held_body:
                    commands, self._held_body = self._held_body + commands, b""
                self._write(commands)

    def _write(self, data: bytes | memoryview) -> None:
        if self._transport is None or self._transport.is_closing():
            self.abort(CLOSED)
        else:
            self._transport.write(data)

    def _note_tls(self, transport: asyncio.BaseTransport) -> None:
        if session := transport.get_extra_info("ssl_object"):
            self.tls_session = session
            verified = session.context.verify_mode == ssl.CERT_REQUIRED
            self.tls = f"{session.version()}, {'verified' if verified else 'unverified'}"

    def _allow(
        self, seconds: float, on_idle: "Callable[[Connection], object] | None" = None
    ) -> None:
        self._allowed, self._on_idle = seconds, on_idle
        self._deadline = deadline = self._loop.time() + seconds
        # A timer for each command would cost more than the command. One that is due too early
        # is left to fire, and is then set again.
        if deadline < self._timer_due:
            self._set_timer()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_due = self._deadline
        self._timer = self._loop.call_at(self._deadline, self._check_deadline)

    def _check_deadline(self) -> None:
        due, self._timer_due, self._timer = self._timer_due, math.inf, None
        if self._deadline > due:
            if self._deadline < math.inf:
                self._set_timer()
        elif self._on_idle is not None:
            self._on_idle(self)
        else:
            self._time_out()

    def _time_out(self) -> None:
        what = "did not answer" if self.client.waiting else "took no more of the mail"
        self.abort(f"the server {what} within {self._allowed:g} s")


def _input_check(descriptor: int) -> Callable[[], object]:
    """A call that is true when reading the socket would not wait."""
    if sys.platform == "win32":
        return lambda: select.select([descriptor], [], [], 0)[0]
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return partial(poller.poll, 0)
