"""Postfix's smtp-sink, which counts mail and throws it away."""

import os
import re
import shutil
import socket
import subprocess
import time

from bench.plan import Spoiled, wait_until
from tests.servers.ports import free_port

HOST = "127.0.0.1"


class Sink:
    def __init__(self, folder, notes_recipients=False):
        self._dump = folder / "dump" / "mail" if notes_recipients else None
        self._counters = folder / "sink.out"
        self.port = free_port()
        self.url = f"smtp://{HOST}:{self.port}"

    def __enter__(self):
        program = shutil.which("smtp-sink") or shutil.which("smtp-sink", path="/usr/sbin")
        if program is None:
            raise Spoiled("smtp-sink is missing; it comes with the package postfix")
        user = ["-u", "nobody"] if os.geteuid() == 0 else []
        dump = []
        if self._dump:
            dump = ["-D", self._dump]
            # It writes as the user nobody.
            self._dump.parent.mkdir()
            self._dump.parent.chmod(0o777)
            self._dump.parent.parent.chmod(0o755)
        # To a file, so that nobody has to be woken to read each count.
        with self._counters.open("wb") as counters:
            command = [program, "-4", "-c", *user, *dump, f"{HOST}:{self.port}", "1024"]
            self._process = subprocess.Popen(command, stdout=counters)
        try:
            wait_until(self._is_listening, "smtp-sink to listen", seconds=10)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self._process.kill()
        self._process.wait()

    def received(self):
        with self._counters.open("rb") as counters:
            counters.seek(max(0, counters.seek(0, os.SEEK_END) - 128))
            counts = re.findall(rb"mesg=(\d+)\r", counters.read())
        return int(counts[-1]) if counts else 0

    def recipients(self):
        """One address for each copy."""
        return re.findall(r"^X-Rcpt-Args: <(.+?)>", self._dump.read_text(), re.MULTILINE)

    def wait_for(self, count):
        """It gives up only when mail stops coming."""
        while (seen := self.received()) < count:
            if count - seen > 1000:
                # Far from the end, looking often would only take processor time from the sender.
                time.sleep(0.05)
            wait_until(lambda: self.received() > seen, f"mail {seen + 1} of {count} at the sink")

    def _is_listening(self):
        with socket.socket() as client:
            return client.connect_ex((HOST, self.port)) == 0
