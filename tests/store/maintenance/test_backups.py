import base64
import codecs
import gzip
import hashlib
from datetime import UTC, datetime

import pytest

from postroom.model.errors import InvalidInput
from postroom.model.message import OnUnknown
from postroom.model.receipt import Conflict
from postroom.model.values import to_instant
from postroom.store.backup import MAX_LINE_BYTES
from tests.store.driver import ACCEPTED, DAY, DEFERRED, GIVE_UP, HOUR, START, ids
from tests.store.maintenance.sites import read_lines, write_lines


@pytest.fixture
def fresh(open_site, tmp_path):
    return open_site(str(tmp_path / "fresh.db"), made=False)


def test_an_export_is_one_moment_of_a_live_store(source, new_site, file):
    id = source.send()
    assert source.export(file, lambda done, total: source.send(body=b"%d" % done)) == 1
    (target := new_site()).restore(file)
    assert len(source.find()) > 1
    assert target.find() == [id] and target.problems() == []


def test_the_file_is_private_and_replaces_nothing(sqlite, file):
    sqlite.export(file)
    assert file.stat().st_mode & 0o777 == 0o600
    with pytest.raises(InvalidInput, match="exists already"):
        sqlite.export(file)
    sqlite.send()
    rival = file.with_name("rival")
    with pytest.raises(InvalidInput, match="exists already"):
        sqlite.export(rival, lambda done, total: rival.write_text("Mine"))
    assert rival.read_text() == "Mine"
    assert sorted(file.parent.iterdir()) == [file, rival]


def test_mail_that_may_have_left_is_held_until_an_operator_decides(source, new_site, file):
    now = source.clock.now
    deferred = source.send(send_at=now)
    source.attempt(DEFERRED)
    source.reschedule(deferred, now + 2 * DAY)
    sending = source.send(on_unknown=OnUnknown.RESEND)
    source.mark(source.start(), repeat_safe=True)
    queued = source.send(on_unknown=OnUnknown.RESEND)
    passed, future = source.send(send_at=now + HOUR), source.send(send_at=now + DAY)
    source.export(file)
    source.clock.advance(HOUR)
    target, held = new_site(), [deferred, sending, queued, passed]
    assert target.restore(file) == (5, (4, 1))
    assert target.claim() == [] and target.problems() == []
    assert target.state(future) == ("queued", False)
    for id in held:
        assert target.state(id) == ("unknown", True)
        event = target.events(id)[-1]
        assert (event.type, event.details) == ("unknown", {"reason": "restored"})
        assert target.resolve(id, "resend").recipients[0].maybe_sent
    assert sorted(ids(target.claim())) == sorted(held)


@pytest.mark.parametrize(("answer", "status"), [(DEFERRED, "unknown"), (ACCEPTED, "sent")])
def test_a_late_refusal_does_not_release_restored_mail(sqlite, fresh, file, answer, status):
    id = sqlite.send()
    sqlite.mark(attempt := sqlite.start())
    sqlite.export(file)
    fresh.restore(file)
    fresh.settle(attempt, answer)
    assert fresh.state(id) == (status, True)


def test_sensitive_mail_from_an_old_export_is_kept_for_give_up_anew(sqlite, fresh, file):
    id = sqlite.send(sensitive=True)
    sqlite.export(file)
    sqlite.clock.advance(2 * GIVE_UP)
    fresh.restore(file)
    fresh.review()
    assert fresh.store.content(id) == b"Hello"
    fresh.wait(GIVE_UP)
    assert fresh.store.content(id) is None


def test_a_store_that_holds_mail_is_refused(source, file):
    source.send()
    source.export(file)
    before = source.tables()
    with pytest.raises(Conflict, match="holds other mail"):
        source.restore(file)
    assert source.tables() == before


def test_line_ends_and_a_mark_that_an_editor_adds_do_no_harm(sqlite, fresh, file):
    sqlite.fill_with_history()
    sqlite.export(file)
    file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    fresh.restore(file)
    assert fresh.tables() == sqlite.tables()


def test_a_file_that_is_cut_anywhere_is_refused(sqlite, target, file):
    sqlite.send()
    sqlite.export(file)
    whole = file.read_bytes()
    ends = [place for place, byte in enumerate(whole) if byte == ord("\n")]
    for length in [*(end + 1 for end in ends[:-1]), *(end - 3 for end in ends[1:])]:
        file.write_bytes(whole[:length])
        with pytest.raises(InvalidInput, match="is cut short"):
            target.restore(file)
    assert not target.exists()


def bytewise(change):
    return lambda file: file.write_bytes(change(file.read_bytes()))


def replacing(old, new):
    return bytewise(lambda data: data.replace(old, new))


def resealed(table, column, value):
    def change(file):
        lines = read_lines(file)
        place = next(
            n for n, line in enumerate(lines) if "table" in line and table in line["table"]
        )
        lines[place + 1][lines[place]["columns"].index(column)] = value
        write_lines(file, lines)

    return change


SPOILT = [
    (replacing(b'"version":1', b'"version":2'), "has format version 2"),
    (replacing(b'"schema":', b'"schema":99'), "upgrade Postroom"),
    (replacing(b"Invoice", b"Invoise"), "does not match its SHA-256"),
    (replacing(b'"postroom_events":1', b'"postroom_events":2'), "rows that its last line counts"),
    (replacing(b'"Invoice"', b"Invoice"), "line 5 is not JSON"),
    (replacing(b'"Invoice"', b"[" * 100_000), "line 5 is not JSON"),
    (replacing(b'"Invoice",', b""), r"line 5 has \d+ values for"),
    (replacing(b"Invoice", b"x" * MAX_LINE_BYTES), "line 5 is longer than 4 MiB"),
    (replacing(b'"postroom_events",', b'"sqlite_master",'), "names a table or columns"),
    (replacing(b'"subject"', b'"subject) --"'), "names a table or columns"),
    (replacing(b'"columns":["', b'"columns":[{},"'), "names a table or columns"),
    (bytewise(lambda data: data + data), "comes after the end"),
    (bytewise(gzip.compress), "is compressed"),
    (bytewise(lambda data: data.decode().encode("utf-16")), "UTF-16"),
    (bytewise(lambda data: b""), "is not a file that"),
    (resealed("bodies", "data", "SmVsbG8="), "body 1 does not match its hash"),
    (resealed("bodies", "data", "Jello!"), "does not suit its column"),
    (resealed("bodies", "data", {"size": 2 * 10**9}), "more than 1,000,000,000 bytes"),
    (resealed("messages", "size", "5"), "does not suit its column"),
    (resealed("messages", "size", 2**63), "does not suit its column"),
    (resealed("messages", "subject", "\ud800"), "does not suit its column"),
    (resealed("messages", "sender", None), "does not fit postroom_messages"),
    (resealed("messages", "body", 7), "its body is missing"),
    (resealed("messages", "door", "window"), "its record cannot be read"),
    (resealed("messages", "number", -1), "does not suit its column"),
    (resealed("events", "id", 2**53 - 1), "no room for the events of the import"),
    (resealed("events", "id", 0), "does not suit its column"),
    (resealed("deliveries", "attempts", 2**63 - 1), "does not suit its column"),
    (resealed("deliveries", "first_due_at", 2**62), "does not suit its column"),
    (resealed("messages", "tags", "[" * 2000), "its record cannot be read"),
    (resealed("messages", "tags", "null"), "its record cannot be read"),
    (resealed("messages", "tags", '{"a":1}'), "its record cannot be read"),
    (resealed("deliveries", "reply", '[1,2,3,4,"rcpt",5]'), "its record cannot be read"),
    (resealed("events", "reply", '[null,null,null,true,"rcpt",null]'), "cannot be read"),
    (resealed("events", "details", '{"reply":1}'), "cannot be read"),
    (resealed("events", "details", '{"a":NaN}'), "cannot be read"),
]


def test_a_spoilt_file_is_refused_whole(sqlite, target, file):
    sqlite.send()
    sqlite.export(file)
    whole = file.read_bytes()
    for spoil, problem in SPOILT:
        spoil(file)
        with pytest.raises(InvalidInput, match=problem) as refusal:
            target.restore(file)
        assert "Invoice" not in str(refusal.value) and not target.exists()
        file.write_bytes(whole)
    assert target.restore(file)[0] == 1


def test_a_refusal_shows_the_files_text_on_one_line(sqlite, fresh, file):
    sqlite.send()
    sqlite.export(file)
    resealed("messages", "id", "a\r\n\x1b[2J")(file)
    resealed("messages", "door", "window")(file)
    with pytest.raises(InvalidInput, match=r"mail a   \[2J to"):
        fresh.restore(file)


def test_the_earliest_and_latest_times_that_a_caller_may_give_are_restored(sqlite, fresh, file):
    for year in (2, 9998):
        moment = to_instant(datetime(year, 12, 31, tzinfo=UTC))
        sqlite.send(send_at=moment, send_before=moment + 1)
    sqlite.store.remember("note", "", 2**62)
    sqlite.export(file)
    assert fresh.restore(file)[0] == 2


def test_version_1_stays_readable_with_fewer_tables_and_columns(target, file):
    def table(name, **row):
        return [{"table": f"postroom_{name}", "columns": list(row)}, list(row.values())]

    def encoded(data):
        return base64.b64encode(data).decode()

    sha256 = encoded(hashlib.sha256(b"Hello").digest())
    message = {"number": 4, "id": "old", "account": "", "door": "library", "sender": "s@x.test"}
    message |= {"authenticated": 1, "internal": 0, "sensitive": 0, "on_unknown": "auto"}
    message |= {"secret": "0123456789abcdef"}
    delivery = {"message": 4, "position": 0, "address": "a@x.test", "folded": "a@x.test"}
    delivery |= {"roles": "to", "priority": 1, "gated": 0, "status": "queued"}
    write_lines(
        file,
        [
            {"format": "postroom-export", "version": 1, "schema": 2},
            *table("bodies", number=9, sha256=sha256, data={"size": 5}),
            *map(encoded, [b"Hel", b"lo"]),
            *table("messages", **message, created_at=START, size=5, body=9),
            *table("deliveries", **delivery, created_at=START, due_at=START, first_due_at=START),
        ],
    )
    assert target.restore(file) == (1, (1, 0))
    assert target.store.content("old") == b"Hello" and target.problems() == []
