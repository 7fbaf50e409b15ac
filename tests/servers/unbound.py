"""A private unbound on loopback that validates DNSSEC, and knows only the records it is given."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import dns.dnssec
import dns.zone
import trustme
from cryptography.hazmat.primitives.asymmetric import ec

from tests.servers.certificates import ServerCertificate
from tests.servers.ports import free_port

_PATH = os.pathsep.join((os.environ.get("PATH", os.defpath), "/usr/sbin"))
# unbound would answer for these itself.
_BUILT_IN = ("test", "invalid", "localhost", "127.in-addr.arpa", "2.0.192.in-addr.arpa")


def lines_of(records):
    """Each item holds one record or several lines of them."""
    return [line.strip() for item in records for line in item.splitlines() if line.strip()]


def txt(name, text):
    """A TXT record's line, for text of any length."""
    strings = [text[start : start + 255] for start in range(0, len(text) or 1, 255)]
    escaped = (each.replace("\\", "\\\\").replace('"', '\\"') for each in strings)
    return f"{name} TXT " + " ".join(f'"{each}"' for each in escaped)


class Unbound:
    """A context manager. `stop` and `start` restart it on the same ports.

    A record is a zone file's line, such as "good.test MX 10 mx.good.test", with every name in full.
    The zones named in `signed` are signed and validated. Names in `failing`, and all below them,
    give SERVFAIL. Any other name does not exist. `port` speaks TLS, and `plain_port` UDP and TCP.
    """

    host = "127.0.0.1"
    name = "dns.test"

    def __init__(self, *records, signed=(), failing=(), ttl=60):
        self.port, self.plain_port = free_port(), free_port()
        self.folder = None
        self._records = lines_of(records)
        self._signed = sorted(signed, key=len, reverse=True)
        self._failing = list(failing)
        self._ttl = ttl
        self._process = None

    @property
    def ca_file(self):
        return self.folder / "ca.pem"

    @property
    def settings(self):
        """The `dns` section. It allows private addresses, since every test's MX is on loopback."""
        return {
            "server": f"tls://{self.host}:{self.port}",
            "name": self.name,
            "ca_file": str(self.ca_file),
            "allow_private": True,
        }

    @property
    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def why_unavailable(self):
        """Why it cannot run on this machine, or None."""
        installed = shutil.which("unbound", path=_PATH)
        return None if installed else "unbound is not installed (Debian: unbound)"

    def add(self, *records):
        """Restarts it if it runs, as `fail` does. A resolver keeps what it has cached."""
        self._records += lines_of(records)
        self._restart()

    def fail(self, *names):
        self._failing += names
        self._restart()

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="unbound-"))
        try:
            authority = trustme.CA()
            self.ca_file.write_bytes(authority.cert_pem.bytes())
            self._certificate = ServerCertificate(authority, self.folder / "server", self.name)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(self):
        conf = self.folder / "unbound.conf"
        conf.write_text(self._server_section() + "".join(self._zone_sections()))
        with (self.folder / "log").open("wb") as log:
            self._process = subprocess.Popen(
                [shutil.which("unbound", path=_PATH), "-d", "-p", "-c", conf],
                stdin=subprocess.DEVNULL,
                stderr=log,
            )
        deadline = time.monotonic() + 20
        while self._process.poll() is None and time.monotonic() < deadline:
            # It listens before it has read its zones.
            if "start of service" in self.log:
                with suppress(ConnectionError), socket.create_connection((self.host, self.port)):
                    return
            time.sleep(0.01)
        raise RuntimeError(f"unbound did not start:\n{self.log}")

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None

    def _restart(self):
        if self._process:
            self.stop()
            self.start()

    def _server_section(self):
        lines = [
            f"interface: {self.host}@{self.port}",
            f"interface: {self.host}@{self.plain_port}",
            f"tls-port: {self.port}",
            f'tls-service-key: "{self._certificate.key_file}"',
            f'tls-service-pem: "{self._certificate.cert_file}"',
            f'directory: "{self.folder}"',
            *(f'{option}: ""' for option in ("username", "chroot", "pidfile", "logfile")),
            "use-syslog: no",
            "so-reuseport: no",
            "incoming-num-tcp: 100",
            'module-config: "validator iterator"',
            # It asks no other server anything.
            "do-ip6: no",
            f"outgoing-interface: {self.host}",
            "do-not-query-address: 0.0.0.0/0",
            "do-not-query-address: ::/0",
            "trust-anchor-signaling: no",
            "root-key-sentinel: no",
            "qname-minimisation: no",
            *(f'local-zone: "{zone}." nodefault' for zone in _BUILT_IN),
            # No key matches this anchor, so nothing at or below it validates.
            *(f'trust-anchor: "{name}. DS 1 13 2 {"00" * 32}"' for name in self._failing),
        ]
        return "server:\n" + "".join(f"  {line}\n" for line in lines)

    def _zone_sections(self):
        zones = {zone: [] for zone in (*self._signed, "")}
        for record in self._records:
            owner = "." + record.split()[0].removesuffix(".").lower()
            zones[next((z for z in self._signed if owner.endswith(f".{z}")), "")].append(record)
        for zone, records in zones.items():
            apex = [f"{zone}. SOA ns.test. h.test. 1 60 60 60 {self._ttl}", f"{zone}. NS ns.test."]
            text = "\n".join([f"$TTL {self._ttl}", "$ORIGIN .", *apex, *records, ""])
            if zone:
                text, key = _signed(zone, text)
                yield f'server:\n  trust-anchor: "{zone}. DNSKEY {key}"\n'
            path = self.folder / f"{zone or 'root'}.zone"
            path.write_text(text)
            yield (
                f'auth-zone:\n  name: "{zone}."\n  zonefile: "{path}"\n'
                "  for-upstream: yes\n  for-downstream: no\n  fallback-enabled: no\n"
            )


def _signed(name, text):
    zone = dns.zone.from_text(text, f"{name}.", relativize=False)
    private = ec.generate_private_key(ec.SECP256R1())
    public = dns.dnssec.make_dnskey(private.public_key(), "ECDSAP256SHA256", flags=257)
    dns.dnssec.sign_zone(
        zone, keys=[(private, public)], inception=int(time.time()) - 3600, lifetime=2 * 86400
    )
    return zone.to_text(relativize=False), public.to_text(chunksize=0)
