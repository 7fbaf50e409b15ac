"""A sender who has no receipt hears of a failure, though a provider is the only route."""

from base64 import b64decode
from email import message_from_bytes

import pytest

from postroom import Rejected
from postroom.config.load import load_settings
from postroom.model.message import Source
from postroom.outbox.outbox import open_for_command
from tests.mails import mail
from tests.outbox.site import Site
from tests.servers.providers import Postmark, Resend, SendGrid, Ses

SHOP = "shop@example.test"


@pytest.fixture
def fail(running, store_path, provider, peer):
    """Has a mail from Django refused, and returns the receipt of the report on it."""

    def fail(**more):
        peer.on_rcpt("*", "550 5.1.1 Never heard of her")
        routes = {"route": provider.url, "routes": {"x.test": peer.url}}
        settings = load_settings(None, {"store": store_path, **routes, **more})
        outbox = running(open_for_command(settings, source=Source.DJANGO))
        sent = outbox.send(**mail(sender=SHOP, to="kari@x.test", subject="Hi", text="/s3cret"))
        for _ in range(3):
            outbox.tick()
        [report] = outbox.list(tag={"report_on": sent.id})
        assert len(outbox.list()) == 2
        return report

    return fail


@pytest.mark.parametrize("provider", [Resend, Postmark, SendGrid], indirect=True)
@pytest.mark.parametrize("notify_from", [None, "postroom@example.test"])
def test_a_provider_that_takes_fields_gets_an_ordinary_mail(fail, provider, notify_from):
    report = fail(notify_from=notify_from)
    assert (report.status, report.sender, provider.copies) == (
        "sent",
        notify_from or SHOP,
        [[SHOP]],
    )
    asked = provider.requests[0].body.decode()
    for words in (
        "kari@x.test",
        "550 5.1.1 Never heard of her",
        "Subject: Hi",
        "auto-replied",
        "X-Postroom-Report",
    ):
        assert words in asked
    assert "s3cret" not in asked


@pytest.mark.parametrize("provider", [Ses], indirect=True)
def test_a_provider_that_takes_mime_gets_a_report_from_an_address_that_it_knows(fail, provider):
    assert fail().status == "sent"
    report = message_from_bytes(b64decode(provider.requests[0].json["Content"]["Raw"]["Data"]))
    assert report.get_content_type() == "multipart/report"
    assert report["From"] == f"Mail Delivery System <{SHOP}>"


@pytest.mark.parametrize("provider", [Resend], indirect=True)
def test_no_report_is_made_on_one_that_the_provider_refuses(fail, provider):
    provider.script.append(provider.error(422, "validation_error"))
    assert (fail().status, len(provider.requests)) == ("rejected", 1)


@pytest.mark.parametrize("provider", [Resend], indirect=True)
def test_a_stranger_cannot_have_mail_sent_in_the_name_that_he_gives(
    open_outbox, running, clock, provider
):
    site = Site(open_outbox, running, clock, route=provider.url)
    site.outbox.add_handler("help", lambda outgoing: Rejected("closed"))
    site.receive(to="help@home.test")
    assert [each.status for each in site.outbox.list()] == ["rejected", "rejected"]
    assert provider.requests == []
