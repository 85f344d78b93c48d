"""Where gpufleet keeps its files, and how: private to the user, and never half-written."""

import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from platformdirs.unix import Unix


@dataclass(frozen=True)
class Folders:
    """`state` must survive (journal, leases, pinned host keys); `cache` may be deleted at any time."""

    state: Path
    cache: Path

    @classmethod
    def of_user(cls, *, demo: bool = False) -> "Folders":
        # XDG folders on macOS too, as kubectl's and ssh's users expect.
        user = Unix("gpufleet")
        real = cls(user.user_state_path, user.user_cache_path)
        return real.below("demo") if demo else real

    def below(self, name: str) -> "Folders":
        safe = "".join(c if c.isalnum() or c in "-_" else f"%{ord(c):02x}" for c in name)
        return Folders(self.state / safe, self.cache / safe)


def make_private_folder(folder: Path) -> Path:
    """Create a folder, and any missing parent, for this user alone."""
    if not folder.is_dir():
        make_private_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def write_private_file(path: Path, content: bytes) -> None:
    """Replace a file in one step, so that another copy of gpufleet sees the old content or the new."""
    write_private_parts(path, [content])


def write_private_parts(path: Path, parts: Iterable[bytes]) -> None:
    """The file appears only once it is whole and on disk."""
    descriptor, temporary = tempfile.mkstemp(dir=make_private_folder(path.parent), prefix=".new-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.writelines(parts)
            file.flush()
            os.fsync(descriptor)
        Path(temporary).replace(path)
    except BaseException:
        Path(temporary).unlink(missing_ok=True)
        raise


def set_aside(path: Path) -> Path:
    """Rename a damaged file, so that a fresh one can take its place and nothing is lost."""
    descriptor, kept = tempfile.mkstemp(dir=path.parent, prefix=f"{path.name}.damaged-")
    os.close(descriptor)
    try:
        return path.replace(kept)
    except OSError:
        Path(kept).unlink()
        raise
