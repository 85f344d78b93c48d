"""Reading text files, and the paths written in them."""

import io
import json
from pathlib import Path

from gpufleet.errors import UsageError

MIB = 1024 * 1024
MAX_FILE_BYTES = 16 * MIB


def read_text(path: Path, what: str, *, limit: int = MAX_FILE_BYTES, errors: str = "strict") -> str:
    """A UTF-8 or UTF-16 file's text, with `\\n` line ends and no byte order mark.

    `what` names the file in messages, as in "task file". `errors` is as for `bytes.decode`.
    """
    content = _read_bytes(path, what, limit)
    try:
        # The standard library's rule for telling Unicode's encodings apart. It is not specific to JSON.
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content), errors).read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        cause = f"{path}:{line}: the {what} is not {error.encoding.upper()} text"
        raise UsageError(cause, "Save it as UTF-8.") from None
    if "\0" in text:
        raise UsageError(f"The {what} {path} is not a text file", "Save it as plain UTF-8 text.")
    return text.lstrip("\ufeff")  # Some tools add a mark to a file that has one.


def path_from(text: str, folder: Path) -> Path:
    """`text` as a path, with `~` expanded. A relative one starts from `folder`."""
    if not text.strip() or "\0" in text:
        raise UsageError("the path is empty or has a null character")
    try:
        return folder / Path(text.strip()).expanduser()
    except RuntimeError:
        raise UsageError(f"the home folder in {text!r} is not known", "Write the full path.") from None


def _read_bytes(path: Path, what: str, limit: int) -> bytes:
    try:
        # Reading, rather than asking for the size, also bounds a pipe or a device.
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except (FileNotFoundError, NotADirectoryError):
        raise UsageError(f"The {what} {path} does not exist", "Check the path.") from None
    except IsADirectoryError:
        raise UsageError(f"The {what} {path} is a folder", "Name a file.") from None
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"The {what} {path} cannot be read: {reason}") from None
    if len(content) > limit:
        raise UsageError(
            f"The {what} {path} is larger than the limit of {limit / MIB:g} MiB",
            "Check that it is the right file.",
        )
    return content
