"""Asks a server whether it accepts a recipient, and caches the answer.

Such a question is a callout: a session that ends after RCPT, without sending any mail. The
*primary* that is asked is a backup domain's, or an LMTP server.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum, auto

from postroom.model.address_grammar import fold
from postroom.model.results import Phase, Reply, Result
from postroom.model.route import Endpoint, Scheme
from postroom.model.text import printable
from postroom.policy.classify import NextHop
from postroom.smtp.client import check_hostname, fit_envelope
from postroom.transports.connection import Connection, Timeouts, result_of
from postroom.transports.smtp import RelayConnector

log = logging.getLogger("postroom")

PROBE_SECONDS = 20.0
LMTP_SECONDS = 2.0
"""How long an LMTP server's answer stands. Asking is cheap, and users are made and fill up."""
MAX_CACHED = 10_000
"""Addresses, over all primaries. The least recently used one makes room."""
MAX_PROBES = 8
"""Connections to one primary."""
MAX_WAITING = 64
"""Addresses that wait for one of those connections."""


class CalloutStatus(Enum):
    ACCEPTED = auto()
    REFUSED = auto()
    TEMPORARY = auto()
    PRIMARY_DOWN = auto()


@dataclass(frozen=True, slots=True)
class Callout:
    status: CalloutStatus
    reply: Reply | None
    """The primary's own words, always with an SMTP code. None if it said nothing."""

    @property
    def is_verdict(self) -> bool:
        """Whether the server answered about the recipient. False if it could not be asked."""
        return self.status is not CalloutStatus.PRIMARY_DOWN and self != _NOT_ASKED

    @property
    def is_no_such_user(self) -> bool:
        """A full or disabled mailbox is refused too, but its user exists (RFC 3463 §3.2, §3.3)."""
        if self.status is not CalloutStatus.REFUSED:
            return False
        if self.reply is None:
            return True
        status = self.reply.status
        return status.startswith("5.1.") if status else self.reply.code in ("550", "551", "553")


_NOT_ASKED = Callout(CalloutStatus.TEMPORARY, None)
_BY_FIRST_DIGIT = {2: CalloutStatus.ACCEPTED, 4: CalloutStatus.TEMPORARY, 5: CalloutStatus.REFUSED}


@dataclass(frozen=True, slots=True)
class _Cached:
    callout: Callout
    until: float
    usable_until: float = 0.0
    """An expired acceptance still counts until this time, if the server cannot be asked."""


class _Primary:
    def __init__(self, endpoint: Endpoint, hostname: str) -> None:
        self.endpoint = endpoint
        self.is_lmtp = endpoint.scheme is Scheme.LMTP
        # An address that drops packets must leave time for the primary's other addresses.
        timeouts = Timeouts(connect=PROBE_SECONDS / 3)
        self.connector = RelayConnector(endpoint, hostname, None, None, timeouts)
        self.connections = asyncio.Semaphore(MAX_PROBES)
        self.tasks: set[asyncio.Task[None]] = set()
        """One for each probe that is waiting, asking, or saying QUIT."""
        self.unanswered: dict[str, _Probe] = {}
        """By folded address, so that askers share a probe."""
        self.down: _Cached | None = None


class _Probe:
    """One callout in progress."""

    def __init__(self, primary: _Primary, recipient: str, now: float) -> None:
        self.primary = primary
        self.recipient = recipient
        self.result: asyncio.Future[Callout] = asyncio.get_running_loop().create_future()
        self.down_at_start = primary.down
        self.started = now

    def answer(self, callout: Callout) -> None:
        del self.primary.unanswered[fold(self.recipient)]
        self.result.set_result(callout)

    def on_task_done(self, task: asyncio.Task[None]) -> None:
        self.primary.tasks.discard(task)
        if not self.result.done():
            self.answer(_NOT_ASKED)
        if not task.cancelled() and (error := task.exception()):
            log.error("a callout to %s failed", self.primary.endpoint.name, exc_info=error)


class Callouts:
    """Belongs to one event loop. A network failure is a status, never an exception."""

    def __init__(
        self, hostname: str, ttl: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        check_hostname(hostname)
        self._hostname = hostname
        self._ttl = ttl
        self._clock = clock
        self._cache: OrderedDict[tuple[str, str], _Cached] = OrderedDict()
        self._primaries: dict[str, _Primary] = {}
        self._closed = False

    async def ask(self, endpoint: Endpoint, recipient: str) -> Callout:
        """A cached answer comes back without suspending."""
        callout = await self._ask(endpoint, recipient)
        if not callout.is_verdict:
            cached = self._cache.get((endpoint.name, fold(recipient)))
            if cached and self._clock() < cached.usable_until:
                return cached.callout
        return callout

    async def ask_about_any(self, endpoint: Endpoint, recipients: Sequence[str]) -> Callout:
        """The most hopeful of the answers about these recipients."""
        refusals = []
        for recipient in recipients:
            callout = await self.ask(endpoint, recipient)
            if callout.status is CalloutStatus.ACCEPTED or not callout.is_verdict:
                return callout
            refusals.append(callout)
        return min(
            refusals, key=lambda each: (each.is_no_such_user, each.status is CalloutStatus.REFUSED)
        )

    async def _ask(self, endpoint: Endpoint, recipient: str) -> Callout:
        name, folded, now = endpoint.name, fold(recipient), self._clock()
        if (cached := self._cache.get((name, folded))) and now < cached.until:
            self._cache.move_to_end((name, folded))
            return cached.callout
        if name not in self._primaries:
            self._primaries[name] = _Primary(endpoint, self._hostname)
        primary = self._primaries[name]
        if primary.down and now < primary.down.until:
            return primary.down.callout
        if folded not in primary.unanswered:
            if self._closed or len(primary.tasks) >= MAX_PROBES + MAX_WAITING:
                return _NOT_ASKED
            probe = primary.unanswered[folded] = _Probe(primary, recipient, now)
            task = asyncio.create_task(self._wait_and_run(probe))
            primary.tasks.add(task)
            task.add_done_callback(probe.on_task_done)
        return await asyncio.shield(primary.unanswered[folded].result)

    async def close(self) -> None:
        """Ends all probes and starts no more. Their askers are told TEMPORARY."""
        self._closed = True
        tasks = [task for primary in self._primaries.values() for task in primary.tasks]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    async def _wait_and_run(self, probe: _Probe) -> None:
        primary = probe.primary
        try:
            # The wait outlasts a probe, so as to learn from those ahead that the primary is silent.
            async with asyncio.timeout(PROBE_SECONDS * 1.5):
                await primary.connections.acquire()
        except TimeoutError:
            return
        try:
            if primary.down and primary.down is not probe.down_at_start:
                probe.answer(primary.down.callout)
            else:
                await self._run(probe)
        finally:
            primary.connections.release()

    async def _run(self, probe: _Probe) -> None:
        with ExitStack() as cleanup:
            try:
                async with asyncio.timeout(PROBE_SECONDS):
                    connection = await probe.primary.connector.connect()
                    if isinstance(connection, Result):
                        self._note_down(probe, connection.reply)
                        return
                    cleanup.callback(connection.abort)
                    await self._try_recipient(probe, connection)
            except TimeoutError:
                self._note_down(probe, None)
                return
            # The askers have their answer by now, and do not wait for this.
            await connection.quit()

    async def _try_recipient(self, probe: _Probe, connection: Connection) -> None:
        client = connection.client
        envelope = fit_envelope("", [probe.recipient], b"", client.extensions)
        if envelope.unsendable:
            # The primary lacks SMTPUTF8, so mail accepted for this address could only bounce.
            self._note_answer(probe, Callout(CalloutStatus.REFUSED, None))
            return
        response = await connection.run(client.try_recipient(envelope))
        host = probe.primary.endpoint.host
        reply = result_of(response, host, connection.tls, NextHop.INTERNAL).reply
        if response.phase is Phase.RCPT and response.code:
            self._note_answer(probe, Callout(_BY_FIRST_DIGIT[response.code // 100], reply))
        else:
            self._note_down(probe, reply)

    def _note_answer(self, probe: _Probe, callout: Callout) -> None:
        key = probe.primary.endpoint.name, fold(probe.recipient)
        now = self._clock()
        usable_until = now + self._ttl if callout.status is CalloutStatus.ACCEPTED else 0.0
        self._cache[key] = _Cached(callout, now + self._ttl_at(probe.primary), usable_until)
        self._cache.move_to_end(key)
        if len(self._cache) > MAX_CACHED:
            self._cache.popitem(last=False)
        probe.answer(callout)

    def _note_down(self, probe: _Probe, reply: Reply | None) -> None:
        primary, now = probe.primary, self._clock()
        seconds = self._ttl_at(primary)
        if primary.is_lmtp:
            # A server that hangs must not make every client wait as long again.
            seconds = max(seconds, round(now - probe.started))
        if primary.down is probe.down_at_start:
            log.warning(
                "the %s %s is down, so its recipients go unchecked for %g s: %s",
                "server" if primary.is_lmtp else "primary",
                primary.endpoint.name,
                seconds,
                printable(reply or f"no verdict within {PROBE_SECONDS:g} s"),
            )
        callout = Callout(CalloutStatus.PRIMARY_DOWN, reply if reply and reply.code else None)
        primary.down = _Cached(callout, now + seconds)
        probe.answer(callout)

    def _ttl_at(self, primary: _Primary) -> float:
        return min(self._ttl, LMTP_SECONDS) if primary.is_lmtp else self._ttl
