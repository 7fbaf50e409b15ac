import pytest

from postroom.model.receipt import TickReport
from postroom.testing import SmtpPeer
from tests.mails import history, mail


@pytest.mark.parametrize(
    ("answer", "end"),
    [
        ("250 Ok", "sent"),
        ("451 4.3.0 Later", "deferred"),
        ("554 5.7.1 No", "rejected"),
        (SmtpPeer.DROP, "unknown"),
    ],
)
def test_a_recipient_that_went_to_the_next_route_counts_once(
    open_outbox, peer, running, answer, end
):
    second = running(SmtpPeer())
    peer.on_mail("530 5.7.0 Authentication required")
    second.on_dot(answer)
    outbox = open_outbox(route=[peer.url, second.url])
    receipt = outbox.send(**mail(to=["a@x.test", "b@x.test"]))
    assert outbox.tick() == TickReport(**{end: 2})
    assert history(outbox, receipt).count("deferred") >= 2


def test_an_unknown_that_waits_for_its_resend_counts_as_unknown(outbox, peer):
    peer.on_dot(SmtpPeer.DROP)
    outbox.send(**mail(on_unknown="resend"))
    assert outbox.tick() == TickReport(unknown=1)
