"""Saves the changes that the user makes to a simulated site."""

import fcntl
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from gpufleet.providers.demo.world import World
from gpufleet.sdk import Rejected, write_private_file
from gpufleet.sdk.files import make_private_folder, set_aside

RESET_AFTER_SECONDS = 6 * 3600


class WorldStore:
    """Nothing is stored until the first change, so an untouched demo always opens in its initial state."""

    def __init__(self, folder: Path, initial: Callable[[float], World]) -> None:
        self._path = folder / "world.json"
        self._initial = initial
        self._began_at: float | None = None
        self._lock = threading.Lock()  # On NFS, a file lock does not keep a process's own threads apart.

    def read(self, now: float) -> World:
        try:
            return self._load(now)
        except (OSError, ValueError):
            return self._fresh(now)

    @contextmanager
    def change(self, now: float) -> Iterator[World]:
        """The world, saved if the block raises nothing. It is locked against other processes."""
        try:
            with self._lock, self._file_lock():
                world = self._load_for_change(now)
                yield world
                world.changed_at = now
                write_private_file(self._path, msgspec.json.encode(world))
        except OSError as error:
            raise Rejected(
                f"The demo cannot save {self._path}: {error.strerror}",
                "Make room there, or set XDG_STATE_HOME to a folder that you can write.",
            ) from error

    def _load(self, now: float) -> World:
        world = msgspec.json.decode(self._path.read_bytes(), type=World)
        return world if abs(now - world.changed_at) < RESET_AFTER_SECONDS else self._fresh(now)

    def _load_for_change(self, now: float) -> World:
        try:
            return self._load(now)
        except FileNotFoundError:
            return self._fresh(now)
        except ValueError:
            set_aside(self._path)
            return self._fresh(now)

    def _fresh(self, now: float) -> World:
        if self._began_at is None or abs(now - self._began_at) >= RESET_AFTER_SECONDS:
            self._began_at = now
        return self._initial(self._began_at)

    @contextmanager
    def _file_lock(self) -> Iterator[None]:
        descriptor = os.open(make_private_folder(self._path.parent) / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
