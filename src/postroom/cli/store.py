"""`postroom store`: copies, exports, imports, checks, migrates and unlocks a store."""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import click

from postroom.cli.common import json_option, read_settings, refuse_store_beside_django
from postroom.cli.exits import Exit, exit_with
from postroom.cli.terminal import (
    only_printing,
    print_json,
    print_result,
    remark,
    say,
    showing_progress,
    warn,
)
from postroom.config.values import parse_store
from postroom.model.errors import InvalidInput, Unavailable
from postroom.model.text import counted
from postroom.store import backup, schema
from postroom.store.check import check_store
from postroom.store.copy import (
    HeldCounts,
    copy_store,
    current_lock,
    open_target,
    require_idle,
    unlock_store,
)
from postroom.store.database import OwnDatabase
from postroom.store.sqlite import SqliteDatabase
from postroom.store.store import open_database
from postroom.worker.runtime import RuntimeConfig

_file = click.argument("file", type=click.Path(path_type=Path, readable=False))
_skip_damaged = click.option(
    "--skip-damaged", is_flag=True, help="Take mail whose body is damaged without that body."
)


@click.group()
def store() -> None:
    """Back up, restore, move and check the mail's database."""


@store.command()
@click.argument("origin", metavar="FROM")
@click.argument("goal", metavar="TO")
@_skip_damaged
@json_option
def copy(origin: str, goal: str, skip_damaged: bool, as_json: bool) -> None:
    """Move everything to a new store, and lock the old one.

    FROM and TO are written as the `store` setting is. Stop the workers first. Running it again is
    safe.
    """
    origin, goal = _parse_location(origin, "FROM"), _parse_location(goal, "TO")
    damaged: set[str] = set()
    with _open_existing(origin) as source:
        require_idle(source)
        with (
            open_target(goal) as target,
            _explaining_interruption(source),
            showing_progress("Copying") as progress,
        ):
            mails = copy_store(source, target, progress, damaged.add if skip_damaged else None)
    _warn_of_damaged(damaged)
    if as_json:
        moved = {"mails": mails or 0, "already_copied": mails is None}
        print_json({"from": source.name, "to": target.name, **moved, "damaged": sorted(damaged)})
    elif mails is None:
        say(f"{source.name} has been copied to {target.name} before. Nothing changed.")
    else:
        say(f"Copied {counted(mails, 'mail')} to {target.name}, and locked {source.name}.")
        say("Point the `store` setting at the copy, and start the workers.")


@store.command()
@_file
@_skip_damaged
@json_option
def export(file: Path, skip_damaged: bool, as_json: bool) -> None:
    """Write the store, as it is at one moment, to a new file.

    Workers and senders may go on meanwhile.
    """
    if str(file) == "-":
        raise InvalidInput("FILE", "must be a file's name; an export cannot go to stdout")
    damaged: set[str] = set()
    with (
        _open_existing(read_settings().store) as database,
        showing_progress("Exporting") as progress,
    ):
        mails = backup.export(database, file, progress, damaged.add if skip_damaged else None)
    _warn_of_damaged(damaged)
    facts = {"file": str(file), "mails": mails, "damaged": sorted(damaged)}
    print_result(as_json, facts, f"Exported {counted(mails, 'mail')} to {file}.")


@store.command("import")
@_file
@json_option
def import_(file: Path, as_json: bool) -> None:
    """Restore an export into an empty store.

    Mail that may have left since the export is held as unknown.
    """
    refuse_store_beside_django(settings := read_settings())
    with (
        backup.open_export(file) as reader,
        open_target(settings.store) as database,
        showing_progress("Importing") as progress,
    ):
        mails, counts = backup.restore(database, reader, RuntimeConfig(settings).policy, progress)
    facts = {"mails": mails, **counts._asdict()}
    print_result(as_json, facts, f"Imported {counted(mails, 'mail')} into {database.name}.")
    _report_held(counts, "the store that was exported")


@store.command()
@json_option
@only_printing()
def check(as_json: bool) -> None:
    """Look for damage in the store.

    It verifies every body's hash, and that the records agree with each other. It prints a line for
    each problem, and exits 1 if there is one.
    """
    with (
        _open_existing(read_settings().store) as database,
        showing_progress("Checking") as progress,
    ):
        problems = check_store(database, progress)
        if as_json:
            listed = list(problems)
            print_json({"ok": not listed, "problems": listed})
            found = len(listed)
        else:
            found = sum(1 for _ in map(say, problems))
    if not as_json:
        (remark if found else say)(f"Found {counted(found, 'problem')} in {database.name}.")
    exit_with(Exit.FAILED if found else Exit.DONE)


@store.command()
@json_option
def migrate(as_json: bool) -> None:
    """Create the tables, or bring them up to this release's version.

    It also applies the changes that stop nodes of an older release, and rewrites an SQLite file
    that cannot give space back.
    """
    refuse_store_beside_django(settings := read_settings())
    with closing(open_database(settings.store)) as database:
        before, after = database.write(lambda db: schema.migrate(db, may_stop_older=True))
        # Older nodes may have run on since the schema was migrated.
        database.write(schema.update_old_rows)
        if isinstance(database, SqliteDatabase):
            database.rewrite()
    if as_json:
        print_json({"before": before, "after": after})
    elif before == after:
        say(f"{database.name} has schema version {after} already.")
    else:
        say(f"{'Migrated' if before else 'Created'} {database.name}, at schema version {after}.")


@store.command()
@json_option
def unlock(as_json: bool) -> None:
    """Let a store that was copied take mail again.

    Its queued mail may have left from the copy, and so is held as unknown.
    """
    settings = read_settings()
    with _open_existing(settings.store) as database:
        lock, counts = unlock_store(database, RuntimeConfig(settings).policy)
    if as_json:
        facts = {"unlocked": lock is not None, "copied_to": lock and lock.target}
        print_json(facts | counts._asdict())
    elif lock is None:
        say(f"{database.name} is not locked. Nothing changed.")
    elif lock.is_handed_over:
        say(f"Unlocked {database.name}.")
    else:
        say(f"Unlocked {database.name}. Its copy was never completed, so no mail is held.")
    if lock is not None and lock.is_handed_over:
        warn(f"mail that {lock.target} has taken since the copy is not in this store")
        _report_held(counts, lock.target)


def _parse_location(written: str, argument: str) -> str:
    try:
        return parse_store(written, Path.cwd())
    except ValueError as error:
        raise InvalidInput(argument, str(error)) from None


@contextmanager
def _open_existing(location: str) -> Iterator[OwnDatabase]:
    with closing(open_database(location, create=False)) as database:
        schema.prepare(database, create=False)
        yield database


@contextmanager
def _explaining_interruption(source: OwnDatabase) -> Iterator[None]:
    """If a copy breaks off, says whether the old store still takes mail."""
    try:
        yield
    except (Unavailable, KeyboardInterrupt):
        is_locked = True
        with suppress(Unavailable):
            is_locked = source.read(current_lock) is not None
        if is_locked:
            warn(f"{source.name} may be locked; run the same command again to finish the copy")
        else:
            warn(f"nothing was copied, and {source.name} takes mail as before")
        raise


def _warn_of_damaged(ids: set[str]) -> None:
    for id in sorted(ids):
        warn(f"mail {id} is taken without its body, which is damaged, and cannot be sent")


def _report_held(counts: HeldCounts, other: str) -> None:
    """Says which mail `other`, the store that this one was copied to or from, may also send."""
    if counts.held:
        remark(f"Holding mail to {counted(counts.held, 'recipient')} as unknown:")
        remark(f"it may have left from {other}. List it, then settle it:")
        remark("  postroom queue list --status unknown")
        remark("  postroom queue resolve resend --all    # or `sent`, or `abandon`")
    if counts.scheduled:
        remark(f"Scheduled mail to {counted(counts.scheduled, 'recipient')} stays queued.")
        remark(f"Run no worker on {other}, or it will be sent twice.")
