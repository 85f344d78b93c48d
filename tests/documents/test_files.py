import codecs
from pathlib import Path

import pytest

from gpufleet.documents import path_from, read_text
from gpufleet.errors import UsageError

TEXT = "name: café\nrun: ls\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF32_LE, "utf-32-le"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, line_end):
    (tmp_path / "f").write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "f", "file") == TEXT


def test_a_legacy_encoding_is_refused_with_its_line_unless_errors_are_allowed(tmp_path):
    (tmp_path / "f").write_bytes("a\ncafé".encode("cp1252"))
    with pytest.raises(UsageError, match=r"f:2: the key file is not UTF-8 text\. Save it as UTF-8"):
        read_text(tmp_path / "f", "key file")
    assert read_text(tmp_path / "f", "key file", errors="replace") == "a\ncaf\ufffd"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent", "does not exist"),
        ("binary/below", "does not exist"),
        (".", "is a folder"),
        ("binary", "is not a text file"),
        ("loop", "cannot be read"),
        ("x" * 300, "cannot be read"),
        ("/dev/zero", "larger than the limit of 16 MiB"),
    ],
)
def test_what_is_not_a_text_file_is_refused_with_the_cause(tmp_path, name, cause):
    (tmp_path / "binary").write_bytes(b"PK\x03\x04\0\0")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(UsageError, match=f"The task file .*{cause}"):
        read_text(tmp_path / name, "task file")


def test_a_path_starts_from_its_folder_or_from_home(home):
    assert path_from("keys/a", Path("/etc")) == Path("/etc/keys/a")
    assert path_from(" ~/a ", Path("/etc")) == home / "a"
    with pytest.raises(UsageError, match="home folder"):
        path_from("~no-such-user/a", Path("/etc"))
