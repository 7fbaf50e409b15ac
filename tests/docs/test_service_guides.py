"""The guides to providers, replies, webhooks, NATS and suppressions, followed on loopback."""

import re
import smtplib
import threading
from pathlib import Path

import httpx
import pytest
import uvicorn
from click.testing import CliRunner

import postroom
from postroom.cli.program import main
from postroom.config.load import load_settings
from tests.docs.pages import example, prose, rewritten, rows
from tests.docs.test_commands import around_serve, type_in
from tests.mails import eventually, mail
from tests.replies import reply, reply_address
from tests.server.daemon.serving import HOST
from tests.servers.ports import free_port
from tests.servers.provider_events import PostmarkEvents
from tests.servers.providers import Answer, Postmark
from tests.servers.receiver import SECRET

RELAY = "smtps://shop:PASSWORD@relay.example.com"


@pytest.fixture
def serve(running):
    """Writes ./postroom.toml, and does what `postroom serve` would."""

    def serve(settings):
        Path("postroom.toml").write_text(settings)
        outbox = running(postroom.Outbox())
        running(postroom.serve(outbox))
        return outbox

    return serve


def test_a_provider_with_its_events_and_a_spare_route(serve, running, peer):
    page, listen = "guides/providers.md", f"{HOST}:{free_port()}"
    postmark, events = running(Postmark()), PostmarkEvents()
    here = {
        "postmark://SERVER-TOKEN@": postmark.url,
        RELAY: peer.url,
        f"{HOST}:8025": listen,
        "EVENTS-PASSWORD": events.secret,
    }
    outbox = serve(rewritten(example("[provider_events", page), here))
    send, show = around_serve(example("queue show", page))[1].splitlines()

    CliRunner().invoke(main, send.split()[1:])
    eventually(lambda: outbox.get(key="test-1").status == "sent")
    assert "delivered" not in type_in(show)[0]
    call = events.call("delivered", None, postmark.ids[0], "you@example.net")
    url = f"http://{listen}/provider-events/main"
    httpx.post(url, headers=call.headers, content=call.body, trust_env=False).raise_for_status()
    assert "delivered" in type_in(show)[0]

    postmark.script.append(Answer(429))
    outbox.send(**mail())
    peer.wait_for(1)
    assert len(postmark.copies) == 1


def test_secrets_in_variables_give_the_same_settings_as_in_the_file(monkeypatch):
    Path("postroom.toml").write_text(example("[provider_events.main]", "guides/providers.md"))
    in_file = load_settings()
    Path("postroom.toml").write_text("")
    for line in example("POSTROOM_ROUTE", "guides/secrets.md").splitlines():
        monkeypatch.setenv(*line.split("=", 1))
    given = load_settings()
    assert (given.route, given.provider_events) == (in_file.route, in_file.provider_events)
    assert given.inbox.url.server.password == "PASSWORD"


def test_each_providers_route_is_read(monkeypatch):
    for [name], [route, *_], _ in rows(prose("guides/providers.md")):
        monkeypatch.setenv("POSTROOM_ROUTE", route)
        assert load_settings().route[0].name.startswith(name)


def run_the_replies_example():
    exec(example("def on_reply", "guides/replies.md"), {})


def test_a_reply_from_a_mailbox(start_imap, peer, capsys):
    imap = start_imap()
    here = {
        RELAY: peer.url,
        "imaps://shop%40example.com:PASSWORD@imap.example.com": imap.inbox_url(),
    }
    Path("postroom.toml").write_text(rewritten(example("[inbox]", "guides/replies.md"), here))
    run_the_replies_example()
    address = reply_address(peer.messages[0].data)
    assert re.fullmatch(r"shop\+\w+@example\.com", address)

    imap.append(reply(address, "Yes."), reply(address, "Away.", auto_submitted="auto-replied"))
    run_the_replies_example()

    assert capsys.readouterr().out == "orders.1042 kari@x.test Yes.\n"
    assert len(peer.messages) == 1


def test_a_reply_to_our_listener(serve, peer, capsys):
    port = free_port()
    here = {RELAY: peer.url, "0.0.0.0:25": f"{HOST}:{port}"}
    outbox = serve(rewritten(example("[smtp]", "guides/replies.md"), here))
    run_the_replies_example()
    address = reply_address(peer.wait_for(1)[0].data)

    with smtplib.SMTP(HOST, port, "client.test") as client:
        client.sendmail("kari@x.test", address, reply(address, "Yes."))
    eventually(lambda: "replied" in [each.type for each in outbox.events()])
    run_the_replies_example()

    assert capsys.readouterr().out == "orders.1042 kari@x.test Yes.\n"


def test_a_webhook_for_a_refused_address(serve, peer, monkeypatch):
    page, port, printed = "guides/webhooks.md", free_port(), []
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    hooks = {"print": lambda *words: printed.append(" ".join(words))}
    exec(example("FastAPI", page), hooks)
    app = uvicorn.Server(uvicorn.Config(hooks["app"], HOST, port, log_config=None))
    thread = threading.Thread(target=app.run)
    thread.start()
    try:
        eventually(lambda: app.started)
        here = {":8000": f":{port}", "whsec_…": SECRET}
        serve(f'route = "{peer.url}"\n' + rewritten(example("[[webhooks]]", page), here))
        peer.on_rcpt("nobody@example.com", "550 5.1.1 No such user")

        type_in(example("postroom send", page))

        [line] = eventually(lambda: printed)
        assert f"prints `{line}`" in prose(page)
        unsigned = httpx.post(f"http://{HOST}:{port}/hooks/mail", json={}, trust_env=False)
        assert unsigned.status_code == 401
    finally:
        app.should_exit = True
        thread.join()


def test_a_mail_from_a_new_stream(serve, start_nats, peer):
    page, here = "guides/nats.md", {"nats://127.0.0.1:4222": start_nats().url}
    for _ in range(2):
        exec(rewritten(example("add_stream", page), here), {})
    outbox = serve(rewritten(example("[nats]", page), here | {RELAY: peer.url}))

    eventually(lambda: outbox.list(status="sent"))

    assert "sent" in type_in(re.search("`(postroom queue show .*?)`", prose(page))[1])[0]
    assert (len(outbox.list()), peer.envelopes) == (1, [["kari@example.no"]])


def test_keeping_the_suppression_list(running):
    page = "guides/suppressions.md"
    Path("suppressions.csv").write_text("ola@example.no\n")
    _, listed, _ = type_in(example("suppress add", page))
    type_in(example("suppress import", page) * 2)
    assert "She asked by phone" in listed
    assert [each.address for each in running(postroom.Outbox()).suppressions()] == [
        "ola@example.no"
    ]
