"""A versioned SQLite file that is private, safe on NFS, and shared by every running copy."""

import os
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

from gpufleet.errors import FleetError
from gpufleet.storage import make_private_folder, set_aside

R = TypeVar("R")

LOCK_WAIT_SECONDS = 15
_DAMAGED = ("SQLITE_CORRUPT", "SQLITE_NOTADB")


class StateError(FleetError):
    """A state file cannot be read or written."""


class Database:
    """Step N of `migrations` takes the file from format version N to N + 1. A released step never changes."""

    def __init__(
        self, path: Path, migrations: Sequence[Sequence[str]], warn: Callable[[str], None], if_lost: str = ""
    ) -> None:
        self.path = path
        self._if_lost = if_lost
        self._migrations = migrations
        self._warn = warn

    def read(self, query: Callable[[sqlite3.Connection], R]) -> R | None:
        """None if there is no file: reading creates none, so that it works on a read-only home."""
        try:
            self.path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:  # A home that is out of reach, as when an NFS ticket has run out.
            fix = "Check that its folder is mounted, and that you may enter it."
            raise StateError(f"Cannot use {self.path}: {error.strerror}", fix) from error
        return self._transact(query, "DEFERRED")

    def write(self, change: Callable[[sqlite3.Connection], R]) -> R:
        """All of `change` is on disk when this returns, or none of it."""
        return self._transact(change, "IMMEDIATE")

    def _transact(self, work: Callable[[sqlite3.Connection], R], mode: str) -> R:
        try:
            opened = self._create()
            try:
                return self._attempt(work, mode)
            except sqlite3.DatabaseError as error:
                if not getattr(error, "sqlite_errorname", "").startswith(_DAMAGED):
                    raise
            self._set_aside(opened)
            self._create()
            return self._attempt(work, mode)
        except (sqlite3.Error, OSError) as error:
            raise StateError(f"Cannot use {self.path}: {error}", _fix_for(error)) from error

    def _create(self) -> os.stat_result:
        """SQLite would make the file readable by all."""
        if not self.path.exists():
            make_private_folder(self.path.parent)
            self.path.touch(mode=0o600)
        return self.path.stat()

    def _set_aside(self, damaged: os.stat_result) -> None:
        with suppress(FileNotFoundError):  # Another copy may have been quicker, and be using the new file.
            if os.path.samestat(damaged, self.path.stat()):
                kept = set_aside(self.path).name
                self._warn(f"{self.path} was damaged, and is kept as {kept}. {self._if_lost}".strip())

    def _attempt(self, work: Callable[[sqlite3.Connection], R], mode: str) -> R:
        # The default rollback journal, since write-ahead logging needs shared memory and fails on NFS.
        with closing(sqlite3.connect(self.path, timeout=LOCK_WAIT_SECONDS, isolation_level=None)) as database:
            if self._version(database) < len(self._migrations):
                self._migrate(database)
            database.execute(f"BEGIN {mode}")
            result = work(database)
            database.execute("COMMIT")
            return result

    def _version(self, database: sqlite3.Connection) -> int:
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > len(self._migrations):
            raise StateError(f"{self.path} was written by a newer gpufleet", "Upgrade gpufleet.")
        return version

    def _migrate(self, database: sqlite3.Connection) -> None:
        database.execute("BEGIN IMMEDIATE")
        for step in self._migrations[self._version(database) :]:  # Another copy may have been quicker.
            for statement in step:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(self._migrations)}")
        database.execute("COMMIT")


def _fix_for(error: Exception) -> str:
    match getattr(error, "sqlite_errorname", ""):
        case "SQLITE_BUSY":
            return "Another copy of gpufleet holds it: resume or end that one."
        case "SQLITE_ERROR":
            return "It is not as gpufleet left it: move it away, and a new one starts."
    return "Free some space, or point XDG_STATE_HOME at a folder that you can write to."
