"""`postroom account`: the accounts that may submit mail over SMTP and HTTP."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import click

from postroom.cli.common import (
    format_time,
    json_option,
    open_existing,
    open_or_create,
)
from postroom.cli.exits import naming_flags
from postroom.cli.terminal import (
    OutputError,
    only_printing,
    print_json,
    print_json_array,
    print_json_or_fail,
    print_result,
    print_table,
    remark,
    say,
    warn,
)
from postroom.model.errors import PostroomError
from postroom.model.message import Account, Grant
from postroom.model.receipt import Conflict
from postroom.model.values import to_datetime
from postroom.outbox import accounts
from postroom.outbox.arguments import parse_account_name
from postroom.outbox.outbox import context_of

_ONLY_ONCE = "only its hash is stored, so it cannot be shown again."
_GRANTS = "|".join(Grant)
_FLAGS = {
    "account": "NAME",
    "senders": "--sender",
    "grants": "--grant",
    "networks": "--network",
    "limit": "--limit",
}

_listed = partial(click.option, multiple=True)
_name = click.argument("name")
_always_json = click.option(
    "--json", is_flag=True, expose_value=False, help="Changes nothing: the output is always JSON."
)


@click.group()
def account() -> None:
    """Manage the logins for SMTP, HTTP and the dashboard."""


@account.command()
@_name
@_listed(
    "--sender",
    "senders",
    metavar="ADDRESS",
    help="An address or @domain that it may send as, or '*' for any. Repeat it, or use commas.",
)
@_listed(
    "--grant",
    "grants",
    metavar=_GRANTS,
    help="What it may do: send mail, read all mail, operate (read and change all mail), or fetch "
    "metrics. Repeat it, or use commas. Default: send.",
)
@_listed(
    "--network",
    "networks",
    metavar="RANGE",
    help="An IP address or range whose clients act as this account on the submission ports, with "
    "no login. Repeat it, or use commas.",
)
@click.option("--limit", metavar="RATE", help="The most mail that it may send, such as 100/hour.")
@click.option(
    "--take-over",
    is_flag=True,
    help="Give it the mail and templates of a removed account that had this name.",
)
@_always_json
def add(
    name: str,
    senders: Sequence[str],
    grants: Sequence[str],
    networks: Sequence[str],
    limit: str | None,
    take_over: bool,
) -> None:
    """Make an account, and print its token once.

    The token is the account's password for SMTP and the dashboard, and its key for the HTTP API.
    An account that sends needs --sender.
    """
    with (
        open_or_create() as outbox,
        naming_flags(**_FLAGS),
        _showing_token(name, "no account was made") as show,
    ):
        store = context_of(outbox).store
        if not take_over and accounts.would_take_over(store, name):
            raise Conflict(
                f"a removed account was called {name!r}, and the new one would get its mail and"
                " templates; choose another name, or add --take-over"
            )
        granted = _split(grants or [Grant.SEND])
        accounts.add(store, name, _split(senders), granted, limit, show, _split_ranges(networks))
    remark(f"Keep the token now: {_ONLY_ONCE}")


@account.command()
@_name
@_listed("--sender", "senders", metavar="ADDRESS", help="Replace its senders with these.")
@_listed("--add-sender", metavar="ADDRESS", help="Add to its senders.")
@_listed("--remove-sender", metavar="ADDRESS", help="Remove one of its senders.")
@_listed("--grant", "grants", metavar=_GRANTS, help="Replace its grants with these.")
@_listed(
    "--network",
    "networks",
    metavar="RANGE",
    help="Replace its networks with these, or with 'none'.",
)
@_listed("--add-network", metavar="RANGE", help="Add to its networks.")
@_listed("--remove-network", metavar="RANGE", help="Remove one of its networks.")
@click.option("--limit", metavar="RATE", help="Its new limit, such as 100/hour, or 'none'.")
@json_option
def edit(name: str, limit: str | None, as_json: bool, **lists: Sequence[str]) -> None:
    """Change an account's senders, grants, networks or limit.

    It keeps its token.
    """
    if limit is None and not any(lists.values()):
        raise click.UsageError("say what to change: --sender, --grant, --network or --limit")

    def change_of(kind: str, split: Callable[[Sequence[str]], list[str]]) -> accounts.ListEdit:
        given = lists[f"{kind}s"]
        whole = split([each for each in given if not _is_none(each)]) if given else None
        return accounts.ListEdit(whole, split(lists[f"add_{kind}"]), split(lists[f"remove_{kind}"]))

    with open_existing() as outbox, naming_flags(**_FLAGS):
        changed = accounts.edit(
            context_of(outbox).store,
            name,
            senders=change_of("sender", _split),
            networks=change_of("network", _split_ranges),
            grants=_split(lists["grants"]) if lists["grants"] else None,
            limit=... if limit is None else None if _is_none(limit) else limit,
        )
    if as_json:
        print_json(changed.to_dict())
    else:
        _print_accounts([changed])


def _is_none(value: str) -> bool:
    return value.strip().lower() == "none"


def _split_ranges(values: Sequence[str]) -> list[str]:
    """Spaces separate too, so that the value of Postfix's `mynetworks` can be pasted."""
    return _split([word for value in values for word in value.split()])


def _split(values: Sequence[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


@contextmanager
def _showing_token(name: str, unchanged: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that prints a new token. It runs before the commit.

    If printing fails, nothing changes, and the error says `unchanged`. If the commit fails, the
    token on the screen is worthless, and a warning says so.
    """
    is_shown = False

    def show(token: str) -> None:
        nonlocal is_shown
        print_json_or_fail({"name": parse_account_name(name), "token": token})
        is_shown = True

    try:
        yield show
    except OutputError as error:
        raise OutputError(f"{error}; {unchanged}") from None
    except PostroomError:
        if is_shown:
            warn("do not rely on the token that was printed; run the command again")
        raise


@account.command("list")
@json_option
@only_printing()
def list_accounts(as_json: bool) -> None:
    """List the accounts, without their tokens."""
    with open_existing() as outbox:
        found = context_of(outbox).store.accounts()
    if as_json:
        print_json_array(each.to_dict() for each in found)
    elif found:
        _print_accounts(found)
    else:
        say("There are no accounts. Make one with `postroom account add`.")


def _print_accounts(listed: Sequence[Account]) -> None:
    headings = ["name", "state", "grants", "senders", "networks", "limit", "created"]
    print_table(headings, map(_row, listed), whole=2)


def _row(listed: Account) -> list[str]:
    return [
        listed.name,
        "disabled" if listed.disabled else "enabled",
        ", ".join(listed.grants),
        ", ".join(listed.senders),
        ", ".join(listed.networks),
        listed.limit.text if listed.limit else "",
        format_time(to_datetime(listed.created_at)),
    ]


@account.command()
@_name
@_always_json
def rotate(name: str) -> None:
    """Replace an account's token, and print the new one once."""
    with open_existing() as outbox, _showing_token(name, "the old token still works") as show:
        accounts.rotate(context_of(outbox).store, name, show)
    remark(f"The old token no longer works. Keep the new one now: {_ONLY_ONCE}")


@account.command()
@_name
@json_option
def disable(name: str, as_json: bool) -> None:
    """Refuse an account's new mail, and have its queued mail wait."""
    with open_existing() as outbox:
        changed = accounts.set_disabled(context_of(outbox).store, name, True)
    print_result(as_json, changed.to_dict(), f"Disabled {changed.name}. Its queued mail waits.")


@account.command()
@_name
@json_option
def enable(name: str, as_json: bool) -> None:
    """Let a disabled account send again, with the token that it had."""
    with open_existing() as outbox:
        changed = accounts.set_disabled(context_of(outbox).store, name, False)
    print_result(as_json, changed.to_dict(), f"Enabled {changed.name}.")


@account.command()
@_name
@json_option
def remove(name: str, as_json: bool) -> None:
    """Delete an account. Its receipts stay, and its queued mail waits."""
    with open_existing() as outbox:
        accounts.remove(context_of(outbox).store, name)
    if as_json:
        print_json({"name": name, "removed": True})
    else:
        say(f"Removed {name}. Its queued mail waits; to withdraw that, run:")
        say(f"  postroom queue cancel --all --account {name}")
