"""`postroom unsubscribe`: the list of who has left which topic."""

from collections.abc import Iterator, Sequence

import click

from postroom.cli.common import (
    format_time,
    json_option,
    open_existing,
    open_or_create,
)
from postroom.cli.exits import naming_flags
from postroom.cli.terminal import only_printing, print_json_array, print_result, print_table, say
from postroom.model.address import parse_addresses
from postroom.model.errors import NotFound
from postroom.model.receipt import Unsubscription
from postroom.outbox.arguments import MAX_PAGE_SIZE, parse_topic
from postroom.outbox.outbox import Outbox

_FLAGS = {"address": "ADDRESS", "topic": "--topic"}

_topic_option = click.option("--topic", required=True, help="The topic, such as newsletter.")


@click.group()
def unsubscribe() -> None:
    """Keep the list of who has unsubscribed from which topic."""


@unsubscribe.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)
@_topic_option
@json_option
def add(addresses: Sequence[str], topic: str, as_json: bool) -> None:
    """Unsubscribe addresses from a topic. Its queued mail to them is refused too."""
    with naming_flags(**_FLAGS):
        typed, topic = parse_addresses(addresses, "ADDRESS"), parse_topic(topic)
    with open_or_create() as outbox:
        added = [outbox.unsubscribe(each, topic) for each in typed]
    if as_json:
        print_json_array(each.to_dict() for each in added)
    else:
        for each in added:
            say(f"Unsubscribed {each.address} from {each.topic}.")


@unsubscribe.command()
@click.argument("address")
@_topic_option
@json_option
def remove(address: str, topic: str, as_json: bool) -> None:
    """Let an address get a topic's mail again."""
    with open_existing() as outbox, naming_flags(**_FLAGS):
        if not (found := outbox.unsubscribes(address, topic)):
            raise NotFound(f"{address} has not unsubscribed from {topic}")
        outbox.resubscribe(address, topic)
    [had] = found
    print_result(as_json, had.to_dict(), f"{had.address} can get {had.topic} again.")


@unsubscribe.command("list")
@click.argument("address", required=False)
@click.option("--topic", help="Only those who have left this topic.")
@json_option
@only_printing()
def list_unsubscribes(address: str | None, topic: str | None, as_json: bool) -> None:
    """List who has unsubscribed, or one address's topics."""
    with open_existing() as outbox, naming_flags(**_FLAGS):
        found = _all(outbox, address, topic)
        if as_json:
            print_json_array(each.to_dict() for each in found)
        elif rows := [[each.address, each.topic, format_time(each.created_at)] for each in found]:
            print_table(["address", "topic", "since"], rows, whole=3)
        else:
            say("Nobody has unsubscribed." if address is topic is None else "No entry matches.")


def _all(outbox: Outbox, address: str | None, topic: str | None) -> Iterator[Unsubscription]:
    after = None
    while page := outbox.unsubscribes(address, topic, after=after, limit=MAX_PAGE_SIZE):
        yield from page
        after = page[-1].address, page[-1].topic
