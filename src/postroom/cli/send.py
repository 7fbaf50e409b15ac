"""The commands that attempt mail themselves and then exit: `send`, `probe` and `tick`."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import click

from postroom.cli.common import (
    explain_pauses,
    json_option,
    language_option,
    open_to_deliver,
    parse_pairs,
    parse_time,
    parse_variables,
    print_receipt,
    read_file,
    read_settings,
    refuse_store_beside_django,
    route_option,
    variable_options,
)
from postroom.cli.exits import Exit, exit_with, naming_flags
from postroom.cli.terminal import print_json, say, warn
from postroom.config.settings import Settings, hostname
from postroom.config.values import store_file
from postroom.model.address import Address, parse_address
from postroom.model.delivery import Status
from postroom.model.errors import InvalidInput, Unavailable
from postroom.model.message import OnUnknown, Priority, Provenance, Source
from postroom.model.receipt import Receipt
from postroom.model.values import system_clock, to_datetime
from postroom.outbox.context import Context
from postroom.outbox.outbox import Outbox, context_of
from postroom.outbox.submit import MAIL_FIELDS, Options, Submitter
from postroom.policy.routing import Routing
from postroom.worker.runtime import RuntimeConfig

_FLAGS = {
    **{name: f"--{name}" for name in ("to", "cc", "bcc", "subject", "text", "html", "key")},
    **{name: f"--{name}" for name in ("template", "language", "topic", "record")},
    "variables": "--var",
    "sender": "--from",
    "reply_to": "--reply-to",
    "attachments": "--attach",
    "headers": "--header",
    "tags": "--tag",
    "send_at": "--at",
    "send_before": "--before",
}


def _choice(*words: str) -> click.Choice[str]:
    return click.Choice([word.lower() for word in words], case_sensitive=False)


@click.command()
@click.option("--from", "sender", metavar="ADDRESS", help="The sender.")
@click.option("--to", metavar="ADDRESS", multiple=True, help="A recipient, or several with commas.")
@click.option("--cc", metavar="ADDRESS", multiple=True, help="A recipient of a copy.")
@click.option("--bcc", metavar="ADDRESS", multiple=True, help="A recipient that no header shows.")
@click.option("--reply-to", metavar="ADDRESS", multiple=True, help="Where replies should go.")
@click.option("--subject", help="The subject.")
@click.option("--text", help="The body, as plain text.")
@click.option("--html", metavar="HTML", help="The body, as HTML.")
@click.option("--template", metavar="NAME", help="A stored template, for the subject and the body.")
@variable_options
@language_option
@click.option("--topic", help="Add a link to unsubscribe from this topic, such as newsletter.")
@click.option("--attach", metavar="FILE", multiple=True, help="A file to attach.")
@click.option("--header", metavar="'NAME: VALUE'", multiple=True, help="A further header.")
@click.option("--raw", metavar="FILE", help="A ready-made mail, such as an .eml; `-` is stdin.")
@click.option("--tag", metavar="NAME=VALUE", multiple=True, help="A tag to find the mail by.")
@click.option(
    "--record",
    metavar="NAME",
    help="What the mail is about, such as orders.1042. Replies to it carry this name.",
)
@click.option(
    "--key", metavar="KEY", help="Your name for this mail. The same key again sends no second copy."
)
@click.option(
    "--at",
    "send_at",
    type=parse_time,
    metavar="TIME",
    help="Send no earlier than this, such as 2027-01-05T10:00Z.",
)
@click.option(
    "--before", "send_before", type=parse_time, metavar="TIME", help="Expire if not sent by then."
)
@click.option(
    "--priority",
    type=_choice(*Priority.__members__),
    default="normal",
    help="Which mail goes first.",
)
@click.option(
    "--sensitive",
    is_flag=True,
    help="Erase the subject and the content once the mail is sent or has failed.",
)
@click.option(
    "--on-unknown",
    type=_choice(*OnUnknown),
    help="What to do if the server's answer is lost: hold the mail for you to decide, resend it "
    "once, or retry until it is taken. The last two can send extra copies. Here auto means hold.",
)
@route_option
@click.option(
    "--queue-only", is_flag=True, help="Only queue the mail, for `serve` or `tick` to deliver."
)
@json_option
def send(
    route: tuple[str, ...], queue_only: bool, as_json: bool, tag: tuple[str, ...], **flags: Any
) -> None:
    """Queue one mail, try to deliver it, and print its status.

    Give --from, --to, --subject, and --text or --html. A --template can supply some of those. With
    --raw, the mail's own headers give the sender and the recipients, unless --from or --to does.

    Mail that cannot leave at once stays queued, and `serve` or `tick` delivers it later.
    """
    settings = read_settings(route)
    names = ("key", "send_at", "send_before", "priority", "sensitive", "on_unknown")
    options = {name: flags.pop(name) for name in (*names, "record", "topic")}
    options["tags"] = parse_pairs(tag, "=", "--tag", example="order=1042")
    with naming_flags(**_FLAGS, data=f"--raw {flags['raw']}"):
        mail, raw = _read_mail(settings.limits.message_size, **flags)
        # A template can only be in a store that exists.
        may_create = mail.get("template") is None
        if may_create and (file := store_file(settings.store)) and not file.exists():
            _check(settings, mail, raw, options)
        if queue_only:
            refuse_store_beside_django(settings)
        with open_to_deliver(settings, create=may_create) as outbox:
            context = context_of(outbox)
            record = outbox.send if raw is None else partial(outbox.send_raw, raw)
            if queue_only or context.is_left_to_dev:
                receipt = record(**mail, **options)
            else:
                with context.reserving():
                    receipt = record(**mail, **options)
                receipt = _attempt(outbox, receipt)
            print_receipt(receipt, as_json)
            _explain_cancelled(receipt)
            _explain_waiting(context, receipt, bool(route))
            if not queue_only:
                _explain_stop(context, receipt)
                explain_pauses(outbox, receipt)
    statuses = {recipient.status for recipient in receipt.recipients}
    if not statuses <= {Status.SENT, Status.QUEUED, Status.SENDING}:
        exit_with(Exit.REFUSED if statuses == {Status.REFUSED} else Exit.FAILED)


def _check(
    settings: Settings, mail: dict[str, Any], raw: bytes | None, options: dict[str, Any]
) -> None:
    """Validates the mail without a store, so that a refused mail leaves no new file behind."""
    submitter = Submitter(RuntimeConfig(settings), system_clock, Provenance(Source.CLI))
    if raw is None:
        fields = {name: mail[name] for name in MAIL_FIELDS}
        others = {name: value for name, value in mail.items() if name not in fields}
        message = submitter.compose(fields, Options(**options, **others))
    else:
        message = submitter.take_raw(raw, mail["sender"], mail["to"], Options(**options))
    if message.refusal is not None:
        raise message.refusal


def _read_mail(
    max_size: int, raw: str | None, sender: str | None, to: Sequence[str], **flags: Any
) -> tuple[dict[str, Any], bytes | None]:
    """Returns the fields to compose the mail from, or else its envelope and its raw bytes."""
    envelope = {"sender": sender, "to": to or None}
    if raw is None:
        flags["attachments"] = [Path(name) for name in flags.pop("attach")]
        flags["headers"] = parse_pairs(
            flags.pop("header"), ":", "--header", example="X-Order: 1042"
        )
        flags["variables"] = parse_variables(flags.pop("var"), flags["variables"])
        # An empty list would replace the template's.
        flags["reply_to"] = flags["reply_to"] or None
        return {**envelope, **flags}, None
    for name, value in flags.items():
        if value not in (None, ()):
            flag = f"--{name.replace('_', '-')}"
            raise click.UsageError(f"{flag} cannot go with --raw, which is the whole mail")
    return envelope, read_file(raw, f"--raw {raw}", max_size)


def _attempt(outbox: Outbox, receipt: Receipt) -> Receipt:
    try:
        return context_of(outbox).attempt(receipt.id)
    except Unavailable as error:
        # Exit 75 would have the caller run the command again, and so send a second copy.
        warn(f"{error}. The mail is recorded, so do not send it again; a worker will see to it")
    with suppress(Unavailable):
        return outbox.get(receipt.id) or receipt
    return receipt


def _explain_cancelled(receipt: Receipt) -> None:
    if receipt.key is not None and receipt.status is Status.CANCELLED:
        warn("this key's mail was cancelled, so nothing is sent; to send it anew, use another key")


def _explain_waiting(context: Context, receipt: Receipt, route_was_given: bool) -> None:
    waiting = [each.address for each in receipt.recipients if each.status is Status.QUEUED]
    unrouted = [address for address in waiting if not context.route_for(address, receipt.sender)]
    if context.is_left_to_dev:
        warn("the store belongs to `postroom dev`, which captures the mail; no route is used")
    elif unrouted:
        warn(f"no route applies to {unrouted[0]}, so the mail waits; set `route` in the settings")
    elif waiting and route_was_given:
        warn("--route is not recorded: a worker will send this by the routes in its own settings")


def _explain_stop(context: Context, receipt: Receipt) -> None:
    if context.is_stopping and receipt.status is Status.QUEUED:
        warn(
            "the mail is recorded, so do not send it again; a worker will see to it,"
            f" unless you run `postroom queue cancel {receipt.id}`"
        )


# A probe that is deferred must not surprise anyone by arriving days later.
_PROBE_LIFETIME = timedelta(minutes=5)

sender_option = click.option(
    "--from",
    "sender",
    metavar="ADDRESS",
    help="The sender. Default: postmaster at this host's name.",
)


def parse_sender(typed: str | None, host: str) -> Address:
    return parse_address(f"postmaster@{host}" if typed is None else typed, "--from")


@click.command()
@click.argument("address")
@sender_option
@route_option
@json_option
def probe(address: str, sender: str | None, route: tuple[str, ...], as_json: bool) -> None:
    """Send a real test mail, and show the SMTP dialogue.

    The dialogue shows no password. The mail has high priority, and expires if it is not sent
    within five minutes.
    """
    settings = read_settings(route)
    recipient = parse_address(address, "ADDRESS")
    host = hostname(settings)
    author = parse_sender(sender, host)
    chain = Routing(settings).destinations_for(recipient.email, author.email)
    destinations = [each.name for each in chain]
    # This is checked before the store is opened, since opening creates it.
    if not destinations:
        raise InvalidInput("route", f"none applies to {recipient.email}; set one, or give --route")
    dialogue: list[str] = []
    with open_to_deliver(settings) as outbox:
        context = context_of(outbox)
        with context.reserving():
            receipt = outbox.send(
                sender=author,
                to=recipient,
                subject=f"Postroom probe from {host}",
                text="This mail was sent by `postroom probe`, to test a route.\n",
                # RFC 3834 §5: keeps vacation notices from answering.
                headers={"Auto-Submitted": "auto-generated"},
                priority="high",
                send_before=to_datetime(context.store.now()) + _PROBE_LIFETIME,
            )
        if not as_json:
            say(f"* route: {', '.join(destinations)}")
        receipt = context.attempt(receipt.id, trace=dialogue.append if as_json else say)
        explain_pauses(outbox, receipt)
    if as_json:
        print_json({**receipt.to_dict(), "route": destinations, "dialogue": dialogue})
    else:
        say()
        print_receipt(receipt, as_json=False)
    exit_with(Exit.DONE if receipt.status is Status.SENT else Exit.FAILED)


@click.command()
@json_option
def tick(as_json: bool) -> None:
    """Deliver the mail that is due, and exit.

    Run it from cron in place of `serve`. It prints nothing if nothing was due.
    """
    with open_to_deliver(read_settings(), create=False) as outbox:
        report = outbox.tick()
        if as_json:
            print_json(report.to_dict())
        elif ends := [f"{number:,} {end}" for end, number in report.to_dict().items() if number]:
            say(", ".join(ends))
    exit_with(Exit.FAILED if report.rejected or report.unknown else Exit.DONE)
