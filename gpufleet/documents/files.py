"""Text files, whichever editor or system saved them."""

import codecs
from pathlib import Path

from gpufleet.errors import UsageError

MIB = 1024 * 1024
MAX_FILE_BYTES = 16 * MIB

# UTF-32 comes first: its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: Path, what: str, *, limit: int = MAX_FILE_BYTES, fallback: str | None = None) -> str:
    """A file's text with `\\n` line ends and no byte order mark. `what` names it in errors: "task file".

    `fallback` is the encoding to assume for a file that is not Unicode; without one, it is refused.
    """
    content = _read_bytes(path, what, limit)
    encoding = _encoding_of(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        if fallback is None:
            line = content[: error.start].decode(encoding, "replace").count("\n") + 1
            raise UsageError(
                f"{path}:{line}: the {what} is not {encoding.upper()} text", "Save it as UTF-8."
            ) from None
        text = content.decode(fallback, "replace")
    if "\0" in text:
        raise UsageError(f"The {what} {path} is not a text file", "Save it as plain UTF-8 text.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def path_from(text: str, folder: Path) -> Path:
    """The path that someone means by `text` in a file that is in `folder`."""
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


def _encoding_of(content: bytes) -> str:
    for mark, encoding in _MARKS:
        if content.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside an ASCII first character.
    if content[:2].count(0) == 1:
        return "utf-16-le" if content[0] else "utf-16-be"
    return "utf-8"
