"""Bodies, shared by hash, so that neither storing nor erasing one waits for a transaction."""

from collections.abc import Collection, Iterator, Mapping

from postroom.store.database import Transaction
from postroom.store.postgres import batches
from postroom.store.rows import to_json

BYTES_AT_ONCE = 16 * 1024 * 1024

# A stored copy is used only if it is sound, and can be locked against erasure at once.
_STORE = f"""
    WITH given AS MATERIALIZED (
        SELECT decode(r->>0, 'hex') AS sha256,
               substring(?::bytea FROM (r->>1)::integer FOR (r->>2)::integer) AS data
        FROM {batches.GIVEN}),
    kept AS MATERIALIZED (
        SELECT g.sha256, b.number FROM given g, LATERAL
            (SELECT number FROM postroom_bodies WHERE sha256 = g.sha256 AND data = g.data AND ?
             LIMIT 1 FOR KEY SHARE SKIP LOCKED) b),
    added AS (
        INSERT INTO postroom_bodies (sha256, data)
        SELECT sha256, data FROM given WHERE sha256 NOT IN (SELECT sha256 FROM kept)
        RETURNING sha256, number)
    SELECT sha256, number FROM kept UNION ALL SELECT sha256, number FROM added"""


def store(db: Transaction, contents: Mapping[bytes, bytes]) -> dict[bytes, int]:
    # Locking a row that was erased after its snapshot would fail the caller's transaction.
    may_share = not db.is_behind
    return {
        bytes(sha256): number
        for places, joined in _in_parts(contents)
        for sha256, number in db.rows(_STORE, joined, to_json(places), may_share)
    }


def _in_parts(contents: Mapping[bytes, bytes]) -> Iterator[tuple[list[object], bytes]]:
    """Bodies end to end, each with its hash, its start and its length."""
    places: list[object] = []
    parts, size = [], 0
    for sha256, data in contents.items():
        places.append((sha256.hex(), size + 1, len(data)))
        parts.append(data)
        size += len(data)
        if size >= BYTES_AT_ONCE or len(parts) == batches.ROWS_AT_ONCE:
            yield places, b"".join(parts)
            places, parts, size = [], [], 0
    if parts:
        yield places, b"".join(parts)


def drop(db: Transaction, numbers: Collection[int]) -> None:
    rows = db.rows(
        f"SELECT number FROM postroom_bodies WHERE number {db.IN_NUMBERS} FOR UPDATE SKIP LOCKED",
        to_json(list(numbers)),
    )
    locked = [number for (number,) in rows]
    # A statement of its own, so that it sees whoever held the lock before us.
    db.change(
        f"""DELETE FROM postroom_bodies b WHERE number {db.IN_NUMBERS}
            AND NOT EXISTS ({db.users_of_body()})""",
        to_json(locked),
    )
    if in_use := set(numbers).difference(locked):
        db.change(
            f"""INSERT INTO postroom_loose_bodies
                SELECT number FROM postroom_bodies WHERE number {db.IN_NUMBERS}""",
            to_json(list(in_use)),
        )


def drop_loose(db: Transaction) -> None:
    if loose := db.rows("DELETE FROM postroom_loose_bodies RETURNING number"):
        drop(db, {number for (number,) in loose})
