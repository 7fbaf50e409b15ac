"""The tables, as a list of migrations. A released migration is never edited."""

from importlib.resources import files
from typing import NamedTuple

from postroom.model.errors import Unavailable
from postroom.store.database import Database, Transaction


class Migration(NamedTuple):
    file: str
    """Each kind of database has a script of this name."""
    stops_older: bool = False
    """The release before it cannot run on the new schema."""
    only_for: str | None = None
    """The one kind of database whose script does anything."""

    def stops_older_on(self, db: Transaction) -> bool:
        return self.stops_older and self.only_for in (None, db.dialect)


MIGRATIONS = (
    Migration("001_outbox.sql"),
    Migration("002_counts.sql"),
    Migration("003_cheaper_writes.sql", stops_older=True, only_for="sqlite"),
)


def read_script(dialect: str, migration: Migration) -> str:
    return (files(f"postroom.store.{dialect}") / "migrations" / migration.file).read_text("utf-8")


def prepare(database: Database, create: bool) -> None:
    # Opening a store that is up to date takes no lock, so it works during a long transaction.
    found = database.read(version)
    if not found and not create:
        raise missing(database.name)
    if found < len(MIGRATIONS):
        database.write(lambda db: migrate(db, may_stop_older=database.is_upgraded_in_place))


def missing(name: str) -> Unavailable:
    return Unavailable(f"there is no store at {name}; check the `store` setting")


def version(db: Transaction) -> int:
    """0 for a database that has no store. Refuses one that this release cannot use."""
    if not db.has_schema():
        return 0
    [(found, steps_back)] = db.rows("SELECT version, steps_back FROM postroom_schema")
    _refuse_newer(found, steps_back)
    return int(found)


def require_writable(db: Transaction, name: str) -> None:
    """Asked in every transaction, since a store is migrated or copied under running processes."""
    state = db.state
    if db.is_behind:
        state = db.apart(lambda latest: latest.state)
    _refuse_newer(state.version, state.steps_back)
    if state.copied_to is not None:
        raise Unavailable(
            f"the store {name} is locked, since it was copied to {state.copied_to}; use that one,"
            " or run `postroom store unlock`"
        )


def migrate(db: Transaction, may_stop_older: bool) -> tuple[int, int]:
    """Returns the version before and after. Processes that start together migrate once."""
    db.lock("schema")
    found = version(db)
    pending = MIGRATIONS[found:]
    if not pending:
        return found, found
    if found and not may_stop_older and any(each.stops_older_on(db) for each in pending):
        raise Unavailable(
            f"the store has schema version {found}, and older nodes cannot run on version"
            f" {len(MIGRATIONS)}; stop them, then run `postroom store migrate`"
        )
    for migration in pending:
        # sqlite3's executescript would commit first, and could leave half a schema behind.
        for statement in read_script(db.dialect, migration).split(";\n"):
            if statement.strip():
                db.change(statement)
    oldest = max((n for n, each in enumerate(MIGRATIONS, 1) if each.stops_older_on(db)), default=1)
    latest = len(MIGRATIONS)
    db.change("UPDATE postroom_schema SET version = ?, steps_back = ?", latest, latest - oldest)
    return found, latest


def _refuse_newer(found: int, steps_back: int) -> None:
    if found - steps_back > len(MIGRATIONS):
        raise Unavailable(
            f"the store has schema version {found}, which is newer than this release of Postroom"
            f" can read ({len(MIGRATIONS)}); upgrade Postroom"
        )
