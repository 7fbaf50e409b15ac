"""A killed worker's journal settles its attempts at once, unless there is reason to doubt it."""

import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from postroom import Accepted
from postroom.config.load import load_from_arguments, load_settings
from postroom.model.piped import PipedMail, submission_header
from postroom.outbox.outbox import context_of
from postroom.testing import SmtpPeer
from postroom.worker import journal
from postroom.worker.state_folder import locate
from tests.mails import eventually, history, mail, only_recipient, statuses
from tests.servers.providers import Postmark

# It stops itself just before the journal says `dot`, just after that, or just after `answered`.
WORKER = """if True:
    import os, signal, sys, time, postroom
    from postroom.worker.journal import Journal

    store, route, moment, then = sys.argv[1:]
    name = "note_answer" if moment == "answered" else "note_dot"
    real = getattr(Journal, name)

    def stop(*arguments):
        if moment != "waiting":
            real(*arguments)
        if then == "fork" and not os.fork():
            os.read(0, 1)
            os._exit(0)
        os.kill(os.getpid(), signal.SIGSTOP if then == "freeze" else signal.SIGKILL)
        real(*arguments)

    setattr(Journal, name, stop)
    way = {"route": route} if route else {"transport": lambda mail: postroom.Accepted("id-1")}
    postroom.Outbox(store=store, hostname="worker.test", delivery={"lease": "1h"}, **way).tick()
"""


@pytest.fixture
def store_path(new_location, monkeypatch, tmp_path):
    monkeypatch.setenv("POSTROOM_STATE_DIR", str(tmp_path / "state"))
    return new_location()


@pytest.fixture
def stop_at(running, store_path, peer):
    def run(moment, route=peer.url, then="die"):
        command = [sys.executable, "-c", WORKER, store_path, route, moment, then]
        process = running(subprocess.Popen(command, stdin=subprocess.PIPE))
        if then == "freeze":
            assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        else:
            assert process.wait(120) == -signal.SIGKILL
        return process

    return run


@pytest.fixture
def journals(store_path):
    location = locate(load_settings(None, {"store": store_path}))
    return lambda: list(location.folder.glob(f"{location.journal_prefix}*"))


@pytest.fixture
def after_the_lease(open_outbox, peer):
    """Another worker, for which the hour of the lease has passed."""
    return open_outbox(route=peer.url, clock=lambda: datetime.now(UTC) + timedelta(hours=2))


@pytest.mark.parametrize("then", ["die", "fork"])
def test_marked_mail_that_never_left_is_sent_at_no_cost(outbox, peer, stop_at, journals, then):
    receipt = outbox.send(**mail())
    stop_at("waiting", then=then)
    assert (statuses(outbox, receipt), len(journals())) == (["sending"], 1)
    outbox.tick()
    recipient = only_recipient(outbox, receipt)
    assert (recipient.attempts, recipient.maybe_sent, len(peer.messages)) == (1, False, 1)
    assert (history(outbox, receipt), journals()) == (["queued", "sent"], [])


def test_mail_at_its_dot_is_unknown_at_once(outbox, stop_at):
    receipt = outbox.send(**mail())
    stop_at("dot")
    assert outbox.tick().unknown == 1
    assert only_recipient(outbox, receipt).maybe_sent


@pytest.mark.parametrize("lmtp", [False, True])
def test_each_recipient_gets_the_answer_that_was_read(open_outbox, running, stop_at, lmtp):
    peer = running(SmtpPeer(lmtp=lmtp))
    peer.on_rcpt("b@x.test", "550 5.1.1 No such user")
    peer.on_rcpt("c@x.test", "451-4.3.0 Ikke\n451 4.3.0 nå")
    outbox = open_outbox(route=peer.url, clock=None)
    receipt = outbox.send(**mail(to=["a@x.test", "b@x.test", "c@x.test"]))
    stop_at("answered", peer.url)
    outbox.tick()
    a, b, _ = outbox.get(receipt.id).recipients
    assert statuses(outbox, receipt) == ["sent", "rejected", "queued"]
    assert (a.reply.code, a.maybe_sent, b.reply.text) == ("250", False, "No such user")
    assert peer.envelopes == [["a@x.test"]]


@pytest.mark.parametrize(("extensions", "reports"), [(["DSN"], 0), (["SIZE"], 1)])
def test_a_success_is_reported_once_unless_the_server_took_that_over(
    open_outbox, running, stop_at, extensions, reports
):
    peer = running(SmtpPeer(extensions=extensions))
    outbox = open_outbox(route=peer.url, clock=None)
    data = submission_header(None, "Ann", "NOTIFY=SUCCESS") + b"Subject: Hi\r\n\r\n"
    context_of(outbox).record_piped(PipedMail(data, "ann@x.test", ("kari@x.test",)))
    stop_at("answered", peer.url)
    outbox.tick()
    outbox.tick()
    assert peer.envelopes == [["kari@x.test"]] + [["ann@x.test"]] * reports


@pytest.mark.parametrize(("moment", "calls"), [("waiting", 1), ("answered", 0)])
def test_a_users_transport_is_covered(open_outbox, stop_at, moment, calls):
    called = []
    outbox = open_outbox(transport=lambda mail: called.append(mail) or Accepted("id-1"), clock=None)
    receipt = outbox.send(**mail())
    stop_at(moment, "")
    outbox.tick()
    recipient = only_recipient(outbox, receipt)
    assert (recipient.status, recipient.provider_id, len(called)) == ("sent", "id-1", calls)


@pytest.mark.parametrize("moment", ["waiting", "answered"])
def test_a_provider_is_covered(open_outbox, running, stop_at, moment):
    postmark = running(Postmark())
    outbox = open_outbox(route=postmark.url, clock=None)
    receipt = outbox.send(**mail())
    stop_at(moment, postmark.url)
    outbox.tick()
    assert (history(outbox, receipt), len(postmark.copies)) == (["queued", "sent"], 1)


def test_mail_that_was_only_claimed_does_not_wait_for_the_lease(outbox, peer, stop_at):
    outbox.send_many([mail() for _ in range(20)])
    stop_at("waiting")
    assert (outbox.tick().sent, len(peer.messages)) == (20, 20)


@pytest.mark.parametrize("moment", ["waiting", "answered"])
def test_it_is_a_late_answer_if_another_node_came_first(
    outbox, after_the_lease, peer, stop_at, monkeypatch, moment
):
    receipt = outbox.send(**mail())
    stop_at(moment)
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(journal, "find_dead", lambda location: {})
        assert after_the_lease.tick().unknown == 1
    after_the_lease.tick()
    after_the_lease.tick()
    recipient = only_recipient(outbox, receipt)
    assert (recipient.status, recipient.attempts, recipient.maybe_sent) == ("sent", 1, False)
    assert len(peer.messages) == 1


def test_a_frozen_workers_journal_proves_nothing(outbox, after_the_lease, peer, stop_at):
    receipt = outbox.send(**mail())
    frozen = stop_at("waiting", then="freeze")
    try:
        assert after_the_lease.tick().unknown == 1
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert frozen.wait(60) == 0
    assert (statuses(outbox, receipt), len(peer.messages)) == (["sent"], 1)


def rewrite(path, change):
    # A copy that is put back within this time cannot have missed a dot and a crash.
    eventually(lambda: time.time_ns() > path.stat().st_ctime_ns + 3 * journal.MAX_WRITE_NS)
    path.write_bytes(change(path.read_bytes()))


def replace_with_copy(path):
    copy = shutil.copy2(path, path.with_name("copy"))
    copy.replace(path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path, patch: path.unlink(),
        lambda path, patch: rewrite(path, lambda data: data[: journal.SLOT_BYTES + 20]),
        lambda path, patch: rewrite(path, lambda data: data),
        lambda path, patch: rewrite(path, lambda data: os.urandom(len(data))),
        lambda path, patch: replace_with_copy(path),
        lambda path, patch: (path.unlink(), os.mkfifo(path)),
        lambda path, patch: patch.setattr(journal, "boot_id", lambda: "another"),
        lambda path, patch: patch.setattr(journal, "boot_id", lambda: None),
    ],
    ids=["missing", "truncated", "put back", "garbage", "copied", "fifo", "rebooted", "no boot id"],
)
def test_the_mark_decides_if_the_journal_is_in_doubt(
    outbox, after_the_lease, peer, stop_at, journals, monkeypatch, spoil
):
    receipt = outbox.send(**mail())
    stop_at("waiting")
    spoil(*journals(), monkeypatch)
    outbox.tick()
    assert statuses(outbox, receipt) == ["sending"]
    after_the_lease.tick()
    assert (statuses(outbox, receipt), peer.messages) == (["unknown"], [])


def test_a_journal_holds_no_content_and_goes_with_its_worker(outbox, peer, journals):
    seen = []
    peer.on_dot(lambda: seen.extend(each.read_bytes() for each in journals()))
    outbox.send(**mail())
    outbox.tick()
    [data] = seen
    assert b"dot" in data
    assert not any(words in data for words in (b"kari", b"shop@", b"invoice", b"Thank"))
    assert journals() == []


@pytest.mark.parametrize("state", [b"waiting", b"dot", b"answered", b"["])
def test_mail_goes_once_though_the_journal_cannot_be_written(
    outbox, peer, monkeypatch, caplog, state
):
    real = os.pwrite

    def pwrite(descriptor, data, offset):
        if data[18:].startswith(state):
            raise OSError(28, "No space left on device")
        return real(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", pwrite)
    outbox.send_many([mail() for _ in range(10)])
    assert (outbox.tick().sent, len(peer.messages)) == (10, 10)
    assert caplog.text.count("cannot keep a send journal") == 1


def test_postgres_needs_no_state_dir(new_database, open_outbox, peer, monkeypatch, tmp_path):
    monkeypatch.delenv("POSTROOM_STATE_DIR")
    monkeypatch.delenv("STATE_DIRECTORY", raising=False)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    seen = []
    peer.on_dot(lambda: seen.extend(tmp_path.glob("postroom-*/send-*")))
    outbox = open_outbox(store=new_database(), route=peer.url)
    outbox.send(**mail())
    outbox.tick()
    assert [each.parent.stat().st_mode & 0o777 for each in seen] == [0o700]


def test_the_default_state_folder_outlasts_a_reboot(monkeypatch):
    for name in ("STATE_DIRECTORY", "TMPDIR"):
        monkeypatch.delenv(name, raising=False)
    settings = load_from_arguments({"store": "postgresql://127.0.0.1/mail"})
    assert locate(settings).folder.parent == Path("/var/tmp")
