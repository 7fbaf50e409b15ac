"""A private NATS server with JetStream on loopback, and a producer's view of it."""

import asyncio
import json
import math
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import nats
from nats.js.api import ConsumerConfig

from tests.mails import count_down, eventually
from tests.servers.ports import free_port

SEND, RECEIVED = "portal.mail.send", "portal.mail.received"
_PATH = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin"))


def message(id="orders:9f2c41:shipped", **changes):
    """A mail in the stream's format. None takes a field away."""
    fields = {
        "v": 1,
        "id": id,
        "site": "Example Shop",
        "from": "Example Shop <shop@example.test>",
        "to": "kari@x.test",
        "subject": "Shipped",
        "text": "It is on its way.",
        "html": "<p>It is <b>on its way</b>.</p>",
    }
    return {name: value for name, value in (fields | changes).items() if value is not None}


class Nats:
    """A context manager. `login` has `user` and `password`, or `token`."""

    host = "127.0.0.1"

    def __init__(self, parent=None, **login):
        self.port = free_port()
        self.url = f"nats://{self.host}:{self.port}"
        self._parent = parent
        self._login = login
        self._process = None

    def why_unavailable(self):
        """Why it cannot run on this machine, or None."""
        found = shutil.which("nats-server", path=_PATH)
        return None if found else "NATS is not installed (Debian: nats-server)"

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="nats-", dir=self._parent))
        lines = [f"listen: {self.host}:{self.port}", f'jetstream {{ store_dir: "{self.folder}" }}']
        if self._login:
            lines.append(f"authorization: {json.dumps(self._login)}")
        (self.folder / "nats.conf").write_text("\n".join(lines) + "\n")
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        command = [shutil.which("nats-server", path=_PATH), "-c", self.folder / "nats.conf"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        eventually(self._is_listening)

    def kill(self):
        if self._process is not None:
            self._process.kill()
            self._process.wait()

    def add_stream(self, subjects=(SEND, RECEIVED), **config):
        self.ask(lambda js: js.add_stream(name="mail", subjects=list(subjects), **config))

    def add_consumer(self, name="postroom", **config):
        self.ask(lambda js: js.add_consumer("mail", ConsumerConfig(durable_name=name, **config)))

    def consumer(self, name="postroom"):
        return self.ask(lambda js: js.consumer_info("mail", name))

    def wait_until_answered(self, unacked=0, name="postroom"):
        def unanswered():
            try:
                info = self.consumer(name)
            except nats.js.errors.NotFoundError:
                return math.inf
            return info.num_pending + abs(info.num_ack_pending - unacked)

        count_down(unanswered)

    def publish(self, *messages, headers=None):
        payloads = [m if isinstance(m, bytes) else json.dumps(m).encode() for m in messages]

        async def publish_all(js):
            for start in range(0, len(payloads), 500):
                some = payloads[start : start + 500]
                await asyncio.gather(*(js.publish(SEND, each, headers=headers) for each in some))

        self.ask(publish_all)

    def replies(self):
        """What has been published as a reply, oldest first."""

        async def read(js):
            state, found = (await js.stream_info("mail")).state, []
            for number in range(state.first_seq or 1, state.last_seq + 1):
                stored = await js.get_msg("mail", number)
                if stored.subject == RECEIVED:
                    found.append(json.loads(stored.data))
                    assert stored.headers["Nats-Msg-Id"] == found[-1]["id"]
            return found

        return self.ask(read)

    def ask(self, question):
        """Awaits `question(jetstream)` on a connection of its own."""

        async def run():
            async with await nats.connect(self.url, allow_reconnect=False, **self._login) as client:
                return await question(client.jetstream(timeout=30))

        return asyncio.run(run())

    def _is_listening(self):
        assert self._process.poll() is None, "nats-server did not start"
        with socket.socket() as client:
            return client.connect_ex((self.host, self.port)) == 0
