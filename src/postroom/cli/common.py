"""What several commands share: options, opening the outbox, times, and printing a receipt."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple, TypeVar

import click

from postroom.cli.daemon_settings import daemon_environment
from postroom.cli.exits import naming_flags, stopping_on_signals
from postroom.cli.terminal import print_facts, print_json, say, warn
from postroom.config.load import Layer, load_settings
from postroom.config.settings import Settings
from postroom.config.values import store_file
from postroom.model.delivery import Status
from postroom.model.errors import InvalidInput, Unavailable
from postroom.model.receipt import Receipt, RecipientReceipt
from postroom.model.text import counted
from postroom.outbox.arguments import MAX_PAGE_SIZE
from postroom.outbox.outbox import Outbox, context_of, open_for_command
from postroom.worker.runtime import RuntimeConfig

Decorated = TypeVar("Decorated", bound=Callable[..., Any])

_CONFIG = "postroom.config"
_READ_BYTES = 1024 * 1024


def config_option(*, hidden: bool = True) -> Callable[[Decorated], Decorated]:
    """`--config`. Every command takes it too, since people type `postroom serve --config FILE`."""
    return click.option(
        "--config",
        metavar="FILE",
        hidden=hidden,
        expose_value=False,
        callback=_remember_config,
        help="The settings file. Default: $POSTROOM_CONFIG, ./postroom.toml, "
        "/etc/postroom/postroom.toml.",
    )


def _remember_config(context: click.Context, _: click.Parameter, path: str | None) -> None:
    if path is not None:
        context.meta[_CONFIG] = path


def chosen_config() -> str | None:
    path: str | None = click.get_current_context().meta.get(_CONFIG)
    return path


class Host(NamedTuple):
    """What a host program such as Django passes as Click's `obj`."""

    settings: Callable[[], Mapping[str, object]]
    runtime: Callable[[Settings], RuntimeConfig]
    """Adds the application's handlers, for a command that delivers."""


def host_settings() -> Mapping[str, object]:
    host: Host | None = click.get_current_context().obj
    return {} if host is None else dict(host.settings())


def with_host_handlers(settings: Settings) -> RuntimeConfig:
    host: Host | None = click.get_current_context().obj
    return RuntimeConfig(settings) if host is None else host.runtime(settings)


def with_host_commands(advice: str) -> str:
    """Rewrites the commands in advice as the user must type them, such as through manage.py."""
    context = click.get_current_context()
    if context.obj is None:
        return advice
    return advice.replace("`postroom ", f"`{context.find_root().info_name} ")


def django_advice(settings: Settings) -> str | None:
    """Advice for a user who has left `manage.py` out, and so has another store than the site."""
    file = store_file(settings.store)
    is_default = file is not None and file.name == Settings.model_fields["store"].default
    # Unlike `Path.is_file`, this does not raise in a folder that we may not read.
    if is_default and click.get_current_context().obj is None and os.path.isfile("manage.py"):  # noqa: PTH113
        return "for mail in Django's database, run `python manage.py postroom`, not `postroom`"
    return None


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")

route_option = click.option(
    "--route",
    metavar="URL",
    multiple=True,
    help="Where to deliver, such as maildir:inbox or smtps://user:password@host, in place of the "
    "`route` setting. Repeat it for a spare route.",
)

language_option = click.option(
    "--language", metavar="TAG", help="The template's language, such as nb or pt-BR."
)


# Names with values, and a template's variables.

_MAX_VARIABLES_BYTES = 32 * 1024 * 1024


def variable_options(command: Decorated) -> Decorated:
    one = click.option(
        "--var", metavar="NAME=VALUE", multiple=True, help="A variable for the template, as text."
    )
    many = click.option(
        "--variables", metavar="JSON|FILE", help="A JSON object of variables; `-` is stdin."
    )
    return one(many(command))


def parse_pairs(typed: Sequence[str], separator: str, flag: str, example: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for pair in typed:
        name, found, value = (part.strip() for part in pair.partition(separator))
        if not (name and found):
            raise InvalidInput(flag, f'needs a name and a value, as in "{example}"')
        if name in pairs:
            raise InvalidInput(flag, f"{name} is given twice")
        pairs[name] = value
    return pairs


def parse_variables(pairs: Sequence[str], json_or_file: str | None) -> dict[str, object]:
    """Those of `--variables`, with those of `--var` over them."""
    variables = {} if json_or_file is None else _read_variables(json_or_file)
    return variables | parse_pairs(pairs, "=", "--var", example="name=Kari")


def _read_variables(typed: str) -> dict[str, object]:
    is_inline = typed.lstrip().startswith(("{", "["))
    flag = "--variables" if is_inline else f"--variables {typed}"
    data = typed if is_inline else read_file(typed.removeprefix("@"), flag, _MAX_VARIABLES_BYTES)
    if len(data) > _MAX_VARIABLES_BYTES:
        raise InvalidInput(flag, f"is over {_MAX_VARIABLES_BYTES >> 20} MiB")
    try:
        variables = json.loads(data)
    except UnicodeDecodeError:
        raise InvalidInput(flag, "is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(flag, f"is not valid JSON: {error}") from None
    if not isinstance(variables, dict):
        raise InvalidInput(flag, 'must be a JSON object, such as {"name": "Kari"}')
    return variables


def read_file(name: str, flag: str, max_size: int) -> bytes:
    """Reads a file or stdin. It stops soon after `max_size`, for the caller to refuse it."""
    data = bytearray()
    try:
        with click.open_file(name, "rb") as file:
            while len(data) <= max_size and (piece := file.read(_READ_BYTES)):
                data += piece
    except OSError as error:
        raise InvalidInput(flag, f"cannot be read: {error.strerror}") from None
    return bytes(data)


# The settings and the outbox.


def read_settings(
    route: Sequence[str] = (), inherit: Callable[[Layer], Layer | None] = daemon_environment
) -> Settings:
    """`inherit` finds the daemon's own variables, so that a command acts on the daemon's store."""
    flags = {"route": list(route)} if route else {}
    # A host program's daemon has that program's settings, and no others.
    host = host_settings()
    return load_settings(chosen_config(), {**host, **flags}, None if host else inherit)


def open_existing() -> Outbox:
    """Opens the outbox without creating it, so that a mistyped path is not an empty queue."""
    settings = read_settings()
    _require_store(settings)
    return open_for_command(settings, create=False)


def open_or_create() -> Outbox:
    settings = read_settings()
    refuse_store_beside_django(settings)
    return open_for_command(settings)


def refuse_store_beside_django(settings: Settings) -> None:
    """A new store there would take a suppression or a template that the site never sees."""
    if django_advice(settings):
        _require_store(settings)


def _require_store(settings: Settings) -> None:
    """Says what to do if the SQLite file is missing. Opening the store reports any other fault."""
    if (file := store_file(settings.store)) is None:
        return
    with suppress(OSError):
        try:
            file.lstat()
        except FileNotFoundError:
            advice = (
                "`postroom serve` creates it. For a store elsewhere, give --config or set `store`"
            )
            if for_django := django_advice(settings):
                advice = f"{for_django}. Otherwise {advice}"
            raise Unavailable(f"there is no store at {file}; {advice}") from None


@contextmanager
def open_to_deliver(settings: Settings, *, create: bool = True) -> Iterator[Outbox]:
    """Opens the outbox for a command that attempts mail. A signal then stops only the attempts."""
    if not create:
        _require_store(settings)
    with (
        open_for_command(with_host_handlers(settings), create=create) as outbox,
        stopping_on_signals(context_of(outbox).stop_workers),
    ):
        yield outbox


def find_all(
    outbox: Outbox,
    filters: Mapping[str, Any],
    after: str | None = None,
    wanted: int | None = None,
) -> Iterator[Receipt]:
    """Yields matching mail, newest first. `wanted` is how many the caller expects to take."""
    page = min(wanted or MAX_PAGE_SIZE, MAX_PAGE_SIZE)
    while True:
        with naming_flags(**{name: f"--{name.replace('_', '-')}" for name in (*filters, "after")}):
            receipts = outbox.list(**filters, limit=page, after=after)
        yield from receipts
        if len(receipts) < page:
            return
        after = receipts[-1].id


# Times.

# The standard library skips what it does not understand in a mail date, so the shape is checked.
_MAIL_DATE = re.compile(
    r"(?:[A-Z]{3},? )?\d\d? [A-Z]{3,9} \d{4} \d\d?:\d\d(?::\d\d)?"
    r"(?: (?P<zone>[+-]\d{4}|[A-Z]+))?(?: \([^()]*\))?"
)


def parse_time(typed: str) -> datetime:
    """Parses an option's time: ISO 8601 or a mail's Date, with a time zone."""
    text = " ".join(typed.upper().split())
    try:
        moment = _from_mail_date(text) or _from_iso_8601(text)
        if moment.tzinfo:
            return moment.astimezone(UTC)
    except (ValueError, OverflowError):
        problem = "is not a time; write one such as 2027-01-05T10:00Z"
    else:
        local = moment.isoformat(timespec="seconds")
        problem = f"needs a time zone: write {local}Z or {local}+01:00"
    raise click.BadParameter(f'"{typed}" {problem}')


def _from_mail_date(text: str) -> datetime | None:
    match = _MAIL_DATE.fullmatch(text)
    if not match:
        return None
    moment = parsedate_to_datetime(text)
    # RFC 5322 §3.3: -0000 is UTC, from a sender that does not give its own zone.
    return moment.replace(tzinfo=UTC) if match["zone"] == "-0000" else moment


def _from_iso_8601(text: str) -> datetime:
    text = re.sub(r" ?(UTC|GMT|Z)$", "Z", text)
    return datetime.fromisoformat(re.sub(r" (?=[+-][\d:]+$)", "", text))


def format_time(moment: datetime) -> str:
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


# Receipts.


def print_receipt(receipt: Receipt, as_json: bool) -> None:
    if as_json:
        print_json(receipt.to_dict())
        return
    facts = {
        "id": receipt.id,
        "status": receipt.status,
        "key": receipt.key,
        "account": receipt.account,
        "from": receipt.sender or "<>",
        "subject": receipt.subject,
        "tags": ", ".join(f"{name}={value}" for name, value in receipt.tags.items()),
        "recorded": format_time(receipt.created_at),
        "send at": receipt.send_at and format_time(receipt.send_at),
        "before": receipt.send_before and format_time(receipt.send_before),
    }
    print_facts(facts)
    for recipient in receipt.recipients:
        say(f"{','.join(recipient.roles):<9} {recipient.address}: {_describe_state(recipient)}")
        if reply := recipient.reply:
            where = f"{reply.host}, {reply.phase}" if reply.host else reply.phase
            for line in f"{reply} ({where})".split("\n"):
                say(f"{'':<11} {line}")


def _describe_state(recipient: RecipientReceipt) -> str:
    parts = [f"{recipient.status} ({recipient.reason})" if recipient.reason else recipient.status]
    if recipient.maybe_sent:
        parts.append("may have arrived")
    if recipient.attempts:
        parts.append(counted(recipient.attempts, "attempt"))
    if recipient.status is Status.QUEUED and recipient.next_attempt_at:
        parts.append(f"due {format_time(recipient.next_attempt_at)}")
    return ", ".join(parts)


def explain_pauses(outbox: Outbox, receipt: Receipt) -> None:
    """Warns if a pause kept this mail from being attempted."""
    untried = {
        name
        for each in receipt.recipients
        if each.status is Status.QUEUED and each.last_attempt_at is None
        for name in context_of(outbox).route_for(each.address, receipt.sender)
    }
    if not untried:
        return
    with suppress(Unavailable):
        stats = outbox.stats()
        paused = [each.name for each in stats.destinations if each.name in untried]
        for name in ["all delivery"] if stats.paused else paused:
            warn(
                with_host_commands(
                    f"{name} is paused, so the mail waits; see `postroom queue stats`"
                )
            )
