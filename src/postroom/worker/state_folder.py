"""Where a worker keeps files beside the store, and which files there it may believe."""

import hashlib
import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qsl

from postroom.config.settings import Settings
from postroom.config.values import store_file, store_name
from postroom.store.sqlite_file import make_folder

_NAMING_OPTIONS = ("host", "hostaddr", "port", "dbname", "service", "options")


class Location(NamedTuple):
    """Where the files of one store's workers lie."""

    folder: Path
    journal_prefix: str
    progress_prefix: str
    store: Path | None
    """The SQLite file that they lie beside."""
    is_temporary: bool = False
    """The folder is in the temporary directory, where another user could have made it first."""


def locate(settings: Settings) -> Location:
    if (store := store_file(settings.store)) is not None:
        return Location(store.parent, f"{store.name}-send-", f"{store.name}-progress-", store)
    # A URL's options can name the database too, but they can also hold the password.
    options = parse_qsl(settings.store.partition("?")[2])
    place = store_name(settings.store) + "".join(v for k, v in options if k in _NAMING_OPTIONS)
    name = hashlib.sha256(place.encode()).hexdigest()[:16]
    prefixes = f"send-{name}-", f"{name}-progress-"
    if settings.state_dir is not None:
        return Location(settings.state_dir, *prefixes, None)
    # systemd names a service's state folders, and may give it a new /tmp at every start.
    if folders := os.environ.get("STATE_DIRECTORY"):
        return Location(Path(folders.partition(":")[0]), *prefixes, None)
    # A restore often comes with a reboot, which may empty /tmp and so lose the progress file.
    temporary = os.environ.get("TMPDIR") or (
        "/var/tmp" if os.access("/var/tmp", os.W_OK) else "/tmp"
    )
    user = os.geteuid() if hasattr(os, "geteuid") else ""
    return Location(Path(temporary, f"postroom-{user}"), *prefixes, None, True)


def may_have_written(status: os.stat_result, location: Location) -> bool:
    """Whoever may write to these files can have mail counted as sent, sent again or held."""
    if status.st_uid in (0, os.geteuid()):
        return True
    if location.store is None:
        return os.geteuid() == 0 and status.st_uid == location.folder.stat().st_uid
    store = location.store.stat()
    shares_store = status.st_gid == store.st_gid and bool(store.st_mode & stat.S_IWGRP)
    return status.st_uid == store.st_uid or shares_store


def share(location: Location, descriptor: int) -> None:
    """Opens a file to an SQLite store's users, as SQLite does, or else to the folder's owner."""
    with suppress(OSError):
        status = (location.store or location.folder).stat()
        os.fchown(descriptor, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        if location.store is not None:
            os.fchmod(descriptor, status.st_mode & 0o660)


def make_state_folder(location: Location) -> None:
    if location.store is None:
        if location.is_temporary:
            location.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        else:
            make_folder(location.folder, 0o700)
        check_folder(location)


def check_folder(location: Location) -> None:
    if location.is_temporary and location.folder.lstat().st_uid != os.geteuid():
        raise PermissionError("the folder is another user's")
