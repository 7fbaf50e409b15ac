"""Bounces and complaints in a Dovecot mailbox."""

import re
import threading

import pytest

from postroom import Accepted, serve
from postroom.mime.bounces import may_be_report, read_report
from postroom.mime.header_block import HeaderBlock
from postroom.model.piped import PipedMail
from postroom.outbox.outbox import context_of
from postroom.store.store import Store
from postroom.testing import SmtpPeer
from tests.mails import eventually, history, mail, only_recipient, statuses
from tests.replies import bounce, complaint, reply

TAKEN = {"\\Seen", "postroom-recorded"}


@pytest.fixture
def outbox(reading, imap):
    return reading(imap.inbox_url())


@pytest.fixture
def send(capture):
    def send(outbox, **changes):
        receipt = outbox.send(**mail(**changes))
        outbox.tick()
        return receipt, capture.messages[-1].raw

    return send


def pipe(outbox, sender):
    """Sends as `sendmail` does, whose user has no receipt."""
    data = f"From: {sender}\r\nTo: kari@x.test\r\nSubject: Hello\r\n\r\nHi\r\n".encode()
    context_of(outbox).record_piped(PipedMail(data, sender, ("kari@x.test",)))
    outbox.tick()
    return next(each for each in outbox.list() if each.sender == sender)


def test_a_bounce_and_a_complaint_change_the_receipt_once(reading, imap, send, new_location):
    outbox = reading(imap.inbox_url(), store=new_location())
    first, raw = send(outbox, to=["Kari@x.test", "ola@x.test"])
    second, other = send(outbox, to="per@x.test")
    reports = bounce(raw), complaint(other)
    heard = []
    outbox.subscribe("crm", lambda event: heard.append(event.type))
    imap.append(*reports)
    outbox.tick()
    assert sorted(heard) == ["bounced", "complained"]
    assert statuses(outbox, first) == ["bounced", "sent"]
    assert {(each.address.lower(), each.reason) for each in outbox.suppressions()} == {
        ("kari@x.test", "bad_address"),
        ("per@x.test", "complaint"),
    }
    assert imap.flags() == [TAKEN, TAKEN]

    imap.append(*reports, folder="Copies")
    outbox.tick()
    assert len(heard) == 2 and imap.flags("Copies") == [TAKEN, TAKEN]
    assert history(outbox, second) == ["queued", "sent", "complained"]


def test_an_old_bounce_does_not_bounce_the_retry(outbox, imap, send):
    receipt, raw = send(outbox)
    imap.append(report := bounce(raw, status="5.2.2"))
    outbox.tick()
    outbox.retry(receipt.id, force=True)
    outbox.tick()
    imap.append(report)
    outbox.tick()
    assert statuses(outbox, receipt) == ["sent"]


@pytest.mark.parametrize("guessable", ["order-1042", "orderconfirmationmail.2027-01-05.7"])
def test_a_message_id_that_a_stranger_could_guess_proves_nothing(outbox, imap, send, guessable):
    receipt, raw = send(outbox, headers={"Message-ID": f"<{guessable}@f81d4fae7dec11d0a765.test>"})
    imap.append(bounce(raw))
    outbox.tick()
    assert (statuses(outbox, receipt), outbox.suppressions()) == (["sent"], [])


def test_an_old_bounce_does_not_bounce_a_new_mail_with_that_message_id(outbox, imap, send):
    same = {"headers": {"Message-ID": "<f81d4fae7dec11d0a765@example.test>"}}
    first, raw = send(outbox, **same)
    imap.append(report := bounce(raw, status="5.2.2"))
    second, _ = send(outbox, text="Again", **same)
    imap.append(report)
    outbox.tick()
    assert statuses(outbox, first) + statuses(outbox, second) == ["bounced", "sent"]


QMAIL = (
    "Hi. This is the qmail-send program at x.test.\r\n"
    "I'm afraid I wasn't able to deliver your message to the following addresses.\r\n\r\n"
    "<kari@x.test>:\r\n550 5.1.1 No such user\r\n\r\n"
    "--- Below this line is a copy of the message.\r\n\r\nMessage-ID: {}\r\n\r\nHi\r\n"
)


@pytest.mark.parametrize(
    "report",
    [
        lambda id: bounce(f"To: kari@x.test\r\nMessage-Id:\r\n {id.strip('<>')}".encode()),
        lambda id: bounce(
            f"Message-ID: <new@outlook.test>\r\nX-Microsoft-Original-Message-ID: {id}".encode()
        ),
        lambda id: bounce(b"", in_reply_to=id),
        lambda id: bounce(b"", references=f"<earlier@x.test> {id}"),
        lambda id: bounce(f"Message-ID: {id}".encode(), message_id=None),
        lambda id: reply("shop@example.test", QMAIL.format(id), "MAILER-DAEMON@x.test"),
    ],
)
def test_the_ways_in_which_a_report_names_its_mail(outbox, imap, send, report):
    receipt, _ = send(outbox)
    imap.append(report(receipt.message_id))
    outbox.tick()
    assert statuses(outbox, receipt) == ["bounced"]


def test_reports_that_do_not_show_our_mail_change_nothing(reading, imap, send, new_location):
    outbox = reading(imap.inbox_url(), store=new_location())
    receipt, raw = send(outbox)
    later = outbox.send(**mail(to="per@x.test", send_at="2099-01-01T00:00:00Z"))
    id = receipt.message_id
    reports = [
        bounce(b""),
        bounce(b"Message-ID: <guess@example.test>"),
        bounce(b"Message-ID: <%@%>"),
        complaint(b"To: kari@x.test\r\nMessage-ID: <guess@example.test>\r\n\r\nHi"),
        bounce(raw, "ola@x.test"),
        bounce(b"", to=f"bounce-{'a' * 48}@example.test"),
        # It has not left, so nobody can have seen it.
        complaint(f"To: per@x.test\r\nMessage-ID: {later.message_id}\r\n\r\nHi".encode()),
        # These are about a person's own mail, later in the thread.
        bounce(b"Message-ID: <by-hand@example.test>", in_reply_to=id, references=id),
        bounce(b"", references=f"{id} <by-hand@example.test>"),
        reply("shop@example.test", "I am away.", in_reply_to=id, auto_submitted="auto-replied"),
    ]
    imap.append(*reports)
    outbox.tick()
    assert history(outbox, receipt) + history(outbox, later) == ["queued", "sent", "queued"]
    assert outbox.suppressions() == [] and imap.flags() == [set()] * len(reports)
    assert "inbox" not in " ".join(outbox.stats().warnings)


def test_a_return_path_needs_no_message_id_or_recipient(reading, imap, send, capture):
    outbox = reading(imap.inbox_url(), bounces={"domain": "bounce.example.test"})
    first, _ = send(outbox)
    second, _ = send(outbox, to="per@x.test")
    one, two = (each.sender for each in capture.messages)
    redacted = f"Return-Path: <{two}>\r\nTo: redacted@x.test\r\n\r\nHi".encode()
    imap.append(bounce(b"", "alias-target@y.test", to=one), complaint(redacted))
    outbox.tick()
    assert (history(outbox, first)[-1], history(outbox, second)[-1]) == ("bounced", "complained")


def test_a_report_settles_an_unknown(reading, imap, peer):
    peer.on_dot(SmtpPeer.DROP)
    outbox = reading(imap.inbox_url(), route=peer.url)
    receipt = outbox.send(**mail())
    outbox.tick()
    assert statuses(outbox, receipt) == ["unknown"]
    imap.append(bounce(b"", status="4.4.1", action="delayed", in_reply_to=receipt.message_id))
    outbox.tick()
    assert statuses(outbox, receipt) == ["sent"]


def test_a_report_waits_for_the_attempt_to_end(reading, imap, running, monkeypatch, caplog):
    has_waited, record = threading.Event(), Store.record_report

    def noting(*arguments):
        try:
            return record(*arguments)
        finally:
            has_waited.set()

    def transport(outgoing):
        imap.append(bounce(outgoing.raw))
        assert has_waited.wait(30)
        return Accepted()

    monkeypatch.setattr(Store, "record_report", noting)
    outbox = reading(imap.inbox_url(), transport=transport)
    running(serve(outbox))
    receipt = outbox.send(**mail())
    eventually(lambda: history(outbox, receipt) == ["queued", "sent", "bounced"])
    assert "not being read" not in caplog.text


def test_a_sender_without_a_receipt_gets_one_bounce(outbox, imap, capture):
    own, other = pipe(outbox, "shop@example.test"), pipe(outbox, "cron@example.test")
    # The relay has made the account's address the envelope sender of both.
    imap.append(*(bounce(each.raw) for each in capture.messages))
    outbox.tick()
    assert statuses(outbox, own) == statuses(outbox, other) == ["bounced"]
    assert [each.recipients for each in capture.messages[2:]] == [["cron@example.test"]]
    assert imap.flags() == [{"postroom-recorded"}, TAKEN]


def test_our_own_report_of_a_lost_answer_proves_nothing(reading, imap, peer, clock):
    peer.on_dot(SmtpPeer.DROP)
    settings = {"route": peer.url, "routes": {"example.test": imap.url}}
    outbox = reading(imap.inbox_url(), delivery={"on_unknown": "hold"}, **settings)
    receipt = pipe(outbox, "shop@example.test")
    clock.advance(days=6)
    for _ in range(2):
        outbox.tick()
    [ours] = imap.messages("shop")
    assert read_report(ours.as_bytes()) and receipt.message_id in str(ours)
    assert only_recipient(outbox, receipt).status == "unknown" and imap.flags() == [set()]


def test_our_own_warning_proves_nothing_though_a_provider_has_replaced_its_id(
    reading, imap, peer, clock
):
    peer.on_dot(SmtpPeer.DROP, times=1)
    outbox = reading(imap.inbox_url(), route=peer.url, delivery={"on_unknown": "hold"})
    receipt = pipe(outbox, "shop@example.test")
    clock.advance(days=6)
    for _ in range(2):
        outbox.tick()
    ours = re.sub(
        rb"Message-ID: .*>", b"Message-ID: <1@provider.test>", peer.messages[-1].data, count=1
    )
    assert read_report(ours)
    imap.append(ours)
    clock.advance(hours=2)
    outbox.tick()
    assert only_recipient(outbox, receipt).status == "unknown" and imap.flags() == [set()]


@pytest.mark.parametrize(
    ("head", "is_downloaded"),
    [
        ("From: Kari <kari@x.test>\r\nSubject: Delivery failed, where is my parcel?", False),
        ("From: noreply@news.test\r\nSubject: Our offers", False),
        ("From: noreply@x.test\r\nSubject: =?utf-8?q?Undeliverable?=: Hello", True),
        ("From: filter@x.test\r\nReturn-Path: <>", True),
        ("From: filter@x.test\r\nX-Failed-Recipients: kari@x.test", True),
        ("From: staff@hotmail.com", True),
    ],
)
def test_headers_decide_what_is_downloaded(head, is_downloaded):
    assert may_be_report(HeaderBlock.split(f"{head}\r\n\r\n".encode())[0]) == is_downloaded
