"""What differs between a store in a folder and one in PostgreSQL."""

import os
import re
import sqlite3
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from gpufleet.fleet.store.database import StateError
from gpufleet.secret import Secret
from gpufleet.storage import make_private_folder

FILE_NAME = "store.db"
WRITE_LOCK = 0x67707566  # PostgreSQL's advisory lock, which stands for SQLite's write lock


class Full(StateError):
    """It can be read, and not written."""


class Backend(Protocol):
    place: str  # for messages
    marker: str  # of a parameter
    begin_read: tuple[str, ...]
    begin_write: tuple[str, ...]
    before_schema: tuple[str, ...]
    after_schema: tuple[str, ...]

    def connect(self, seconds: float) -> Any:
        """A context manager for a connection that commits nothing by itself. Failures are `StateError`s."""

    def has_tables(self, connection: Any) -> bool: ...


class Folder:
    marker = "?"
    begin_read: tuple[str, ...] = ("BEGIN",)
    begin_write: tuple[str, ...] = ("BEGIN IMMEDIATE",)
    before_schema: tuple[str, ...] = ()
    after_schema: tuple[str, ...] = ()

    def __init__(self, folder: Path, *, private: bool) -> None:
        self.path, self._private = folder / FILE_NAME, private
        self.place = str(self.path)

    @contextmanager
    def connect(self, seconds: float) -> Iterator[sqlite3.Connection]:
        try:
            if self._private:
                make_private_folder(self.path.parent)
            self._provide_files()
            with closing(sqlite3.connect(self.path, timeout=seconds, isolation_level=None)) as connection:
                # The journal stays, with its group: after a crash, a teammate must be able to roll it back.
                connection.execute("PRAGMA journal_mode = TRUNCATE")
                connection.execute("PRAGMA cache_size = -256")  # KiB. The system caches the file anyway.
                yield connection
            self._provide_files()
        except (sqlite3.Error, OSError) as error:
            kind = Full if getattr(error, "sqlite_errorname", "") == "SQLITE_FULL" else StateError
            raise kind(str(getattr(error, "strerror", error)), self._fix_for(error)) from error

    def has_tables(self, connection: Any) -> bool:
        return bool(connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'meta'").fetchall())

    def _provide_files(self) -> None:
        """As open as their folder, whatever the user's umask and own group."""
        folder = self.path.parent.stat()
        mode = 0o600 if self._private else stat.S_IMODE(folder.st_mode) & 0o666
        for path in (self.path, self.path.with_name(f"{FILE_NAME}-journal")):
            # Opening and closing one that exists would drop the locks of this process's other threads.
            with suppress(FileExistsError, PermissionError):
                os.close(os.open(path, os.O_CREAT | os.O_EXCL, mode))
            with suppress(FileNotFoundError, PermissionError):
                if (own := path.lstat()).st_uid == os.getuid() and stat.S_ISREG(own.st_mode):
                    if stat.S_IMODE(own.st_mode) != mode:
                        path.chmod(mode)
                    if own.st_gid != folder.st_gid:
                        os.chown(path, -1, folder.st_gid)

    def _fix_for(self, error: Exception) -> str:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return "Restore it, or move it away to start a new one."
        if name.startswith("SQLITE_BUSY"):
            return "Another copy of gpufleet holds it: resume or end that one."
        if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")) or self._private:
            return "Free some space there."
        return "Check that its folder exists, is mounted, and that your group may write to it."


class Postgres:
    marker = "%s"
    begin_read: tuple[str, ...] = ("BEGIN ISOLATION LEVEL REPEATABLE READ",)
    begin_write: tuple[str, ...] = ("BEGIN", f"SELECT pg_advisory_xact_lock({WRITE_LOCK})")
    before_schema: tuple[str, ...] = ("CREATE SCHEMA IF NOT EXISTS gpufleet",)
    # Teammates log in as members of the role that owns the database.
    after_schema: tuple[str, ...] = (
        "GRANT ALL ON SCHEMA gpufleet TO pg_database_owner",
        "GRANT ALL ON ALL TABLES IN SCHEMA gpufleet TO pg_database_owner",
    )

    def __init__(self, url: Secret) -> None:
        self._url = url
        self.place = "PostgreSQL at " + re.sub(r"^\w+://(.*@)?|\?.*", "", url.reveal())

    @contextmanager
    def connect(self, seconds: float) -> Iterator[Any]:
        try:
            import psycopg
        except ImportError:
            raise StateError(
                "psycopg is not installed",
                "Run `pip install 'gpufleet[postgres]'` in gpufleet's environment.",
            ) from None
        # A client that is suspended or cut off must not keep the write lock.
        limits = ("statement_timeout", "idle_in_transaction_session_timeout")
        settings = "".join(f"SET {name} = {round(seconds * 1000)}; " for name in limits)
        try:
            url, wait = self._url.reveal(), max(2, round(seconds))
            with closing(psycopg.connect(url, autocommit=True, connect_timeout=wait)) as connection:
                connection.execute(f"{settings}SET search_path = gpufleet".encode())
                yield connection
        except psycopg.Error as error:
            cause = str(error).strip().partition("\n")[0]
            kind = Full if isinstance(error, psycopg.errors.DiskFull) else StateError
            raise kind(cause, "Check the server, and `team.store` in the config.") from error

    def has_tables(self, connection: Any) -> bool:
        return connection.execute("SELECT to_regclass('gpufleet.meta')").fetchone()[0] is not None
