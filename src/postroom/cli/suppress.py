"""`postroom suppress`: the list of addresses that get no outbound mail."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import BinaryIO

import click

from postroom.cli.common import (
    format_time,
    json_option,
    open_existing,
    open_or_create,
    parse_time,
)
from postroom.cli.exits import Exit, exit_with, naming_flags
from postroom.cli.terminal import (
    OutputError,
    only_printing,
    print_json_array,
    print_result,
    print_table,
    say,
    warn,
)
from postroom.model.address import parse_addresses
from postroom.model.receipt import Suppression
from postroom.model.results import SuppressionReason
from postroom.outbox.outbox import context_of
from postroom.outbox.suppression_list import SuppressionList
from postroom.web import suppression_csv

_search = click.option(
    "--search", metavar="WORDS", help="Only addresses in which each of these begins a word."
)


@click.group()
def suppress() -> None:
    """Keep the list of addresses that get no outbound mail."""


@suppress.command()
@click.argument("addresses", metavar="ADDRESS...", nargs=-1, required=True)
@click.option("--until", type=parse_time, metavar="TIME", help="When it ends. Default: never.")
@click.option("--note", help="Why, for whoever reads the list.")
@json_option
def add(addresses: Sequence[str], until: datetime | None, note: str | None, as_json: bool) -> None:
    """Suppress addresses. Mail that is already queued for them is refused too."""
    typed = parse_addresses(addresses, "ADDRESS")
    with open_or_create() as outbox, naming_flags(until="--until", note="--note"):
        listed = SuppressionList(context_of(outbox))
        added = [listed.add(each, note, until) for each in typed]
    if as_json:
        print_json_array(each.entry.to_dict() for each in added)
    for each in added:
        if not as_json:
            say(each.warning or f"Suppressed {each.entry.address}.")
        elif each.warning:
            warn(each.warning)


@suppress.command()
@click.argument("address")
@json_option
def remove(address: str, as_json: bool) -> None:
    """Let an address get mail again. What was refused meanwhile stays refused."""
    with open_existing() as outbox, naming_flags(address="ADDRESS"):
        removed = outbox.unsuppress(address)
    print_result(as_json, removed.to_dict(), f"{removed.address} can get mail again.")


@suppress.command("list")
@click.argument("address", required=False)
@_search
@json_option
@only_printing()
def list_suppressions(address: str | None, search: str | None, as_json: bool) -> None:
    """List the suppressed addresses, search them, or look one up."""
    with open_existing() as outbox, naming_flags(address="ADDRESS", search="--search"):
        found = SuppressionList(context_of(outbox)).every(address, search)
        if as_json:
            print_json_array(each.to_dict() for each in found)
        elif rows := list(map(_row, found)):
            print_table(["address", "reason", "since", "until", "note", "by"], rows, whole=4)
        elif search:
            say("No suppressed address matches.")
        else:
            say("No address is suppressed." if address is None else f"{address} is not suppressed.")


def _row(entry: Suppression) -> list[str]:
    until = format_time(entry.expires_at) if entry.expires_at else ""
    note = "; ".join(filter(None, (entry.note, entry.operator_note)))
    return [entry.address, entry.reason, format_time(entry.created_at), until, note, entry.by or ""]


@suppress.command()
@click.argument("file", type=click.File("wb", lazy=True), default="-")
@_search
def export(file: BinaryIO, search: str | None) -> None:
    """Write the list as CSV, to a file or to stdout."""
    with open_existing() as outbox, naming_flags(search="--search"):
        found = SuppressionList(context_of(outbox)).every(search=search)
        try:
            for piece in suppression_csv.export(found):
                file.write(piece)
            file.flush()
        except BrokenPipeError:
            # A reader that leaves, as `head` does, has had all that it wanted.
            return
        except OSError as error:
            raise OutputError(f"cannot write the list: {error.strerror or error}") from None


@suppress.command("import")
@click.argument("file", type=click.File("rb"))
@click.option(
    "--reason",
    type=click.Choice([each.value for each in SuppressionReason], case_sensitive=False),
    default=SuppressionReason.OPERATOR.value,
    show_default=True,
    help="For the rows that give none.",
)
@json_option
def import_(file: BinaryIO, reason: str, as_json: bool) -> None:
    """Add the addresses in a CSV file or a plain list. No entry is shortened.

    It names each line that it cannot read, imports the rest, and then exits with 1.
    """
    data = file.read(suppression_csv.MAX_BYTES + 1)
    with open_or_create() as outbox, naming_flags(file="FILE"):
        listed, now = SuppressionList(context_of(outbox)), datetime.now(UTC)
        report = suppression_csv.import_file(listed, data, SuppressionReason(reason), now)
    for line, problem in report.problems:
        warn(f"line {line}: {problem}")
    print_result(as_json, report.to_dict(), str(report))
    if report.problems:
        exit_with(Exit.FAILED)
