import subprocess
from datetime import timedelta

import pytest

from postroom import Conflict
from postroom.testing import SmtpPeer
from tests.mails import count_down, eventually, mail

SECRET = mail(subject="Code 918273", text="Your code is 918273.", sensitive=True, key="k")


@pytest.fixture
def on_disk(store_path):
    # A child process reads, since closing a file here would drop SQLite's locks on it.
    def search(text):
        files = list(store_path.parent.glob(f"{store_path.name}*"))
        return subprocess.run(["grep", "-q", text, *files]).returncode == 0

    return search


def test_sensitive_mail_survives_a_deferral_and_a_restart_and_is_then_erased(
    open_outbox, peer, clock, on_disk
):
    peer.on_dot("451 4.3.0 Later", times=1)
    before = open_outbox(route=peer.url)
    receipt = before.send(**SECRET)
    before.tick()
    before.close()
    assert on_disk("code is 918273")

    after = open_outbox(route=peer.url)
    clock.advance(minutes=1)
    after.tick()
    assert b"Your code is 918273." in peer.messages[0].data
    assert after.get(receipt.id).subject is None
    assert not on_disk("ode.*918273")
    assert after.send(**SECRET).id == receipt.id


def test_a_running_worker_leaves_no_trace_of_sensitive_mail(outbox, peer, on_disk):
    with outbox.worker():
        outbox.send(**SECRET)
        peer.wait_for(1)
        eventually(lambda: not on_disk("ode.*918273"))


def test_sensitive_mail_is_kept_until_every_recipient_is_final(outbox, peer):
    peer.on_rcpt("b@x.test", "451 4.7.1 Later")
    receipt = outbox.send(**{**SECRET, "to": ["a@x.test", "b@x.test"]})
    outbox.tick()
    assert outbox.get(receipt.id).subject == "Code 918273"
    assert outbox.cancel(receipt.id).subject is None


@pytest.mark.parametrize("kept", [timedelta(minutes=10), timedelta(days=5)])
def test_unknown_sensitive_mail_is_kept_until_its_time_is_up(outbox, peer, clock, kept):
    peer.on_dot(SmtpPeer.DROP)
    receipt = outbox.send(**SECRET, send_before=None if kept.days else clock() + kept)
    outbox.tick()
    assert outbox.get(receipt.id).subject == "Code 918273"
    assert outbox.next_due() == clock.advance(kept)
    outbox.tick()
    erased = outbox.get(receipt.id)
    assert (erased.status, erased.subject) == ("unknown", None)
    with pytest.raises(Conflict, match="erased"):
        outbox.resolve(receipt.id, "resend")


def test_content_goes_first_and_the_key_lives_as_long_as_the_receipt(outbox, peer, clock):
    peer.on_rcpt("*", "550 5.1.1 No")
    receipt = outbox.send(**mail(key="k"))
    outbox.tick()
    clock.advance(days=7)
    assert outbox.purge().to_dict() == {"contents": 1, "receipts": 0}
    with pytest.raises(Conflict, match="erased"):
        outbox.retry(receipt.id, force=True)
    assert outbox.send(**mail(key="k")).id == receipt.id
    clock.advance(days=83)
    outbox.tick()
    assert (outbox.list(), outbox.events()) == ([], [])
    assert outbox.send(**mail(key="k")).id != receipt.id


def test_receipts_can_be_kept_forever(open_outbox, capture, clock):
    outbox = open_outbox(transport=capture, retention={"receipts": "forever"})
    outbox.send(**mail())
    outbox.tick()
    clock.advance(days=36500)
    assert outbox.purge().to_dict() == {"contents": 1, "receipts": 0}


def test_old_mail_is_purged_while_new_mail_leaves_and_the_file_stops_growing(
    open_outbox, capture, clock, store_path
):
    def finish(outbox, batch, count):
        late = clock() - timedelta(seconds=1)
        outbox.send_many([mail(key=f"{batch}-{n}", send_before=late) for n in range(count)])
        outbox.tick()

    outbox = open_outbox(transport=capture)
    finish(outbox, "old", 20_000)
    outbox.close()
    size = store_path.stat().st_size

    outbox = open_outbox(transport=capture)
    clock.advance(days=90)
    fresh = outbox.send(**mail())
    with outbox.worker():
        eventually(lambda: outbox.get(fresh.id).status == "sent")
        assert outbox.stats().recipients["expired"] > 0
        count_down(lambda: outbox.stats().recipients["expired"])
        assert not outbox.list(status="expired", limit=1)
    finish(outbox, "new", 5_000)
    outbox.close()
    assert store_path.stat().st_size <= size * 1.01
