"""What a newcomer is told after the usual mistakes."""

import click
import pytest

from postroom.cli.program import COMMANDS, main


def test_no_list_of_commands_cuts_a_line_short():
    program = click.Context(main)
    for command in (main, *(main.get_command(program, name) for name in COMMANDS)):
        if isinstance(command, click.Group):
            listed = command.get_help(click.Context(command, terminal_width=78))
            assert "...\n" not in listed.partition("Commands:")[2] + "\n"


@pytest.mark.parametrize(
    ("typed", "ours"), [("mailq", "queue list"), ("status", "queue stats"), ("worker", "serve")]
)
def test_another_programs_word_leads_to_our_command(postroom, typed, ours):
    assert f"Did you mean `postroom {ours}`?" in postroom.error(typed)


def test_body_leads_to_text_and_html(postroom):
    said = postroom.error("send", "--body", "Hi.")
    assert "--text" in said and "--html" in said and "--to" not in said


@pytest.mark.parametrize("command", [("queue", "list"), ("tick",)])
def test_a_missing_store_says_what_makes_one(postroom, command):
    assert "`postroom serve` creates it" in postroom.error(*command, exits=75)


def test_in_a_django_project_the_bare_command_points_to_manage_py(postroom, here, spawn):
    (here / "manage.py").touch()
    assert "run `python manage.py postroom`" in postroom.error("queue", "list", exits=75)
    line = next(each for each in spawn("serve").stderr if "manage.py" in each or "ready" in each)
    assert "run `python manage.py postroom`" in line


def test_a_bare_port_is_answered_with_that_port(postroom, configure):
    configure("http.listen = 8025")
    assert '"127.0.0.1:8025" for this host alone' in postroom.error("queue", "list")


def test_doctor_asks_for_no_resolver_when_there_is_nothing_to_look_up(postroom):
    assert "dns.server" not in postroom("doctor").stdout


def test_doctor_does_not_ask_for_a_route_that_has_just_been_set(postroom, configure):
    configure(route=None)
    postroom.send()
    postroom("tick")
    configure()
    assert "Fix: `route` is set here, so start the worker" in postroom("doctor", exits=1).stdout


@pytest.mark.parametrize(
    "command",
    [
        "suppress add kari@x.test",
        "suppress import addresses.txt",
        "unsubscribe add kari@x.test --topic news",
        "account add shop --sender @x.test",
        "template push templates",
        "store migrate",
        "store import export.jsonl",
        "send --queue-only --from shop@x.test --to kari@x.test --subject Hi --text Hi",
    ],
)
def test_in_a_django_project_no_change_goes_to_a_store_that_the_site_lacks(postroom, here, command):
    (here / "manage.py").touch()
    (here / "addresses.txt").write_text("kari@x.test\n")
    (here / "templates").mkdir()
    (here / "templates/welcome.subject").write_text("Hello")
    (here / "templates/welcome.txt").write_text("Hello")
    assert "run `python manage.py postroom`" in postroom.error(*command.split(), exits=75)
    assert not (here / "postroom.db").exists()
