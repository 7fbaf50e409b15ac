import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import trustme

from postroom import Outbox
from postroom.testing import SmtpPeer
from tests.mails import eventually, mail
from tests.servers.ports import free_port

CHECKS = "settings store worker route certificate address mx spf dkim dmarc reverse-dns"
NOW = datetime.now(UTC)


@pytest.fixture
def found(postroom):
    """The lines of one check, each from its verdict on, with single spaces."""

    def found(check, exits=0):
        rows = (line.split() for line in postroom("doctor", exits=exits).stdout.splitlines())
        return "\n".join(" ".join([row[0], *row[2:]]) for row in rows if row[1] == check)

    return found


def test_every_check_has_a_line_and_nothing_is_created_or_sent(postroom, here, peer):
    report = postroom.json("doctor")
    assert report["ok"] is True
    assert [each["check"] for each in report["checks"]] == CHECKS.split()
    assert len(postroom("doctor").stdout.splitlines()) == len(report["checks"])
    assert [path.name for path in here.iterdir()] == ["postroom.toml"]
    assert (peer.connections, peer.envelopes) == (2, [])


@pytest.mark.parametrize(
    ("more", "words"), [("[delivery]\nleese = 1", "did you mean lease?"), ("= 1", "not valid TOML")]
)
def test_broken_settings_are_a_finding(postroom, configure, more, words):
    configure(more)
    first, *others = postroom.json("doctor", exits=1)["checks"]
    assert (first["check"], first["status"]) == ("settings", "fail") and words in first["detail"]
    assert {each["status"] for each in others} == {"skipped"}


def test_dns_checks_are_skipped_without_a_resolver_and_direct_delivery_fails(found, configure):
    configure('[local]\ndomains = ["shop.test"]', route="mx://")
    assert found("spf", exits=1).startswith("skipped dns.server is unset")
    assert found("route", exits=1).startswith("fail mx:// has no resolver")


def test_a_missing_key_fails_alone_even_without_a_resolver(found, configure, postroom):
    postroom.send()
    configure('[[dkim]]\ndomain = "shop.test"\nselector = "s1"\nkey = "s1.pem"')
    assert "s1.pem does not exist" in found("dkim", exits=1)
    assert found("store", exits=1).startswith("ok")


def test_a_store_is_missing_or_damaged_or_cannot_be_made(found, configure, here):
    assert found("store").startswith(f"warn {here}/postroom.db does not exist yet")
    (here / "postroom.db").write_text("This is no database, but is long enough to look like one.")
    assert found("store", exits=1).startswith("fail ")
    configure('store = "postroom.toml/mail.db"')
    assert "cannot be made" in found("store", exits=1)


def test_mail_that_is_due_needs_a_worker(found, postroom):
    postroom.send()
    assert found("worker").startswith("warn none is running. Fix: start one")
    postroom.queue()
    assert found("worker", exits=1).startswith("fail 1 recipient is due, but no worker is running")
    with Outbox() as outbox, outbox.worker():
        eventually(lambda: outbox.stats().workers)
        assert found("worker") == "ok 1 worker running"


def test_a_finding_gives_its_cause_once(found):
    def handler(event):
        raise RuntimeError("broken")

    with Outbox() as outbox:
        outbox.subscribe("orders", handler, ["sent"])
        outbox.send(**mail())
        outbox.tick()
    assert found("worker").count("RuntimeError") == 1


def test_a_relay_is_tried_as_far_as_the_login(found, configure, running, certificates):
    relay = running(SmtpPeer(tls=certificates.valid.context, credentials={"ann": "right"}))
    where = f"127.0.0.1:{relay.port}?ca_file={certificates.ca_file}"
    configure(route=f"smtp+starttls://ann:right@{where}")
    assert found("route").endswith("verified), and takes our login")
    configure(route=f"smtp+starttls://ann:hunter2@{where}")
    refused = found("route", exits=1)
    assert "535" in refused and "Fix: check the route's user name" in refused
    assert "hunter2" not in refused and relay.envelopes == []


def test_a_relay_with_the_wrong_certificate_fails(found, configure, running, certificates):
    relay = running(SmtpPeer(tls=certificates.wrong_name.context))
    configure(route=f"smtp+starttls://127.0.0.1:{relay.port}?ca_file={certificates.ca_file}")
    assert "TLS with 127.0.0.1 failed" in found("route", exits=1)


def test_every_route_has_one_line(found, configure, peer):
    dead = f"127.0.0.1:{free_port()}"
    configure(
        f'[routes]\n"a.test" = ["{peer.url}", "maildir:out"]\n[backup]\n"b.test" = "{dead}"',
    )
    relay, maildir, primary = found("route", exits=1).splitlines()
    assert relay == f"ok {peer.url} answers (no TLS)"
    assert maildir.startswith("ok maildir:")
    assert primary.startswith(f"fail smtp://{dead}: cannot connect")


def test_no_route_is_a_warning(found, configure):
    configure(route=None)
    assert found("route").startswith("warn `route` is unset")


def test_paused_and_flagged_destinations_are_named(found, postroom, configure, running, peer):
    postroom.send()
    postroom("queue", "pause", peer.url)
    assert f"Fix: go on with `postroom queue resume {peer.url}`" in found("route")
    relay = running(SmtpPeer(credentials={"ann": "other"}))
    configure(route=f"smtp://ann:secret@127.0.0.1:{relay.port}")
    postroom.send()
    relay.credentials["ann"] = "secret"
    assert "refuses our account, and 1 recipient is waiting (535" in found("route", exits=1)


@pytest.mark.parametrize(
    ("name", "days", "expected"),
    [
        ("here.test", (-10, 80), "ok"),
        ("here.test", (-1, 5), "ok"),
        ("here.test", (-85, 5), "warn .* expires on"),
        ("here.test", (-90, -1), "fail .* expired on"),
        ("here.test", (1, 90), "fail .* is not valid before"),
        ("other.test", (-10, 80), "fail .* is for other.test, not here.test"),
        ("*.here.test", (-10, 80), "fail .* not here.test"),
    ],
)
def test_a_certificate_is_judged_by_its_dates_and_name(found, configure, name, days, expected):
    start, end = (NOW + timedelta(days=each) for each in days)
    issued = trustme.CA().issue_cert(name, not_before=start, not_after=end)
    issued.private_key_and_cert_chain_pem.write_to_path("both.pem")
    configure('[smtp]\ncert = "both.pem"\nkey = "both.pem"')
    assert re.match(expected, found("certificate", exits=int(expected.startswith("fail"))))


def test_a_wildcard_covers_the_host(found, configure, monkeypatch):
    trustme.CA().issue_cert("*.shop.test").private_key_and_cert_chain_pem.write_to_path("both.pem")
    configure('[smtp]\ncert = "both.pem"\nkey = "both.pem"')
    monkeypatch.setenv("POSTROOM_HOSTNAME", "mail.shop.test")
    assert found("certificate").startswith("ok")


def test_a_certificate_needs_its_own_key(found, configure, certificates):
    cert, key = certificates.valid.cert_file, certificates.wrong_name.key_file
    configure(f'[smtp]\ncert = "{cert}"\nkey = "{key}"')
    assert "is not the key of the certificate" in found("certificate", exits=1)


@pytest.mark.parametrize(
    ("more", "listen", "warns"),
    [([], ["127.0.0.1:25"], True), (["maildir:out"], ["127.0.0.1:25"], False), ([], [], False)],
)
def test_a_route_that_carries_no_reports_to_strangers_is_a_warning(
    found, here, more, listen, warns
):
    route = ["resend://re_1@?endpoint=http://127.0.0.1:1", *more]
    (here / "postroom.toml").write_text(f"route = {route}\nsmtp.listen = {listen}")
    assert ("warn `route` carries no failure reports" in found("route")) is warns


@pytest.mark.parametrize(
    ("more", "warns"),
    [
        ("", True),
        ('notify = "ops@x.test"', False),
        ('notify = "off"', False),
        ('local.domains = ["x.test"]', False),
        ('rewrite.local_to = "ops@x.test"', False),
    ],
)
def test_it_warns_if_nobody_would_be_told(found, configure, more, warns):
    configure(more)
    assert found("settings").startswith("warn nobody gets a mail") is warns


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ('route = ["maildir:out", "resend://s3cret@?endpoint=http://127.0.0.1:1"]', "route"),
        (
            '[provider_events.main]\nprovider = "postmark"\nsecret = "s3cret-s3cret-s3cret"',
            "provider_events",
        ),
        (f'[[webhooks]]\nurl = "https://x.test/"\nsecret = "whsec_{"s3cret00" * 5}"', "webhooks"),
        ('route = "maildir:out"\nnotify = "ops@x.test"', None),
        ('local.domains = ["x.test"]\nlocal.rules.secret = "drop"', None),
    ],
)
def test_it_warns_of_a_secret_that_every_user_can_read(found, monkeypatch, settings, named):
    with TemporaryDirectory(dir="/tmp") as name:
        folder, file = Path(name), Path(name, "postroom.toml")
        file.write_text(settings)
        monkeypatch.setenv("POSTROOM_CONFIG", str(file))
        for modes in ((0o755, 0o644), (0o755, 0o640), (0o750, 0o644)):
            folder.chmod(modes[0])
            file.chmod(modes[1])
            said = found("settings")
            warned = re.findall(r"warn every user can read .* secret in (\w+)", said)
            assert warned == ([named] if named and modes == (0o755, 0o644) else [])
            assert "s3cret" not in said


def test_a_rule_that_names_no_account_fails(postroom, configure, found):
    configure('local.domains = ["x.test"]\nlocal.rules.help = "account:shop"')
    missing = "fail mail for help waits, since its rule's account shop does not exist"
    assert missing in found("route", exits=1)
    postroom("account", "add", "other", "--sender", "@x.test")
    assert missing in found("route", exits=1)
    postroom("account", "add", "shop", "--sender", "@x.test")
    assert "account" not in found("route")


def test_it_logs_in_to_the_inbox(found, configure, start_imap):
    imap = start_imap(special={"Junk": "Junk"})
    configure(f'[inbox]\nurl = "{imap.inbox_url()}"')
    assert found("inbox").endswith("takes our login; bounces and complaints are read from INBOX")
    configure(f'[inbox]\nurl = "{imap.inbox_url(password="sesame")}"')
    refused = found("inbox", exits=1)
    assert "it refuses our login" in refused and "sesame" not in refused
